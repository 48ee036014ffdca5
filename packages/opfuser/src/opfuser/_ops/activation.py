"""Activations, plain and gated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _kernels
from .._memory import empty
from .._modes import _is_graph_capturing, is_direct
from .._parallel.split import unknown_pairing, unpaired_widths
from ..op import BasicOperation, Gradients, OperationContext
from .derive import differentiate

aten = torch.ops.aten


class Function(NamedTuple):
    """An activation in PyTorch's own ops.

    Attributes:
        formula: `f(x)`, differentiable.
        backward: `(grad, x, grad_input=out)`. `out` may be `grad`.
        forward: `(x, out=out)`, where PyTorch has one op for it. `out` may be `x`.
    """

    formula: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]
    forward: Callable[..., Tensor] | None = None

    def into(self, out: Tensor, x: Tensor) -> Tensor:
        """`f(x)`, in `out` if that saves a buffer."""
        return self.formula(x) if self.forward is None else self.forward(x, out=out)


def _gelu(approximate: str) -> Function:
    gelu = partial(F.gelu, approximate=approximate)
    return Function(gelu, partial(aten.gelu_backward.grad_input, approximate=approximate), gelu)


_silu_backward = aten.silu_backward.grad_input

# The keys are also fusedops' names for these functions.
FUNCTIONS = {
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "quick_gelu": Function(
        lambda x: x * torch.sigmoid(1.702 * x), lambda grad, x, **out: _silu_backward(grad, 1.702 * x, **out)
    ),
    "relu": Function(
        torch.relu, partial(aten.threshold_backward.grad_input, threshold=0), partial(torch.clamp_min, min=0)
    ),
    "relu2": Function(
        lambda x: torch.relu(x).square(),
        lambda grad, x, grad_input: torch.mul(grad, torch.relu(x).mul_(2), out=grad_input),
    ),
    "sigmoid": Function(
        torch.sigmoid,
        lambda grad, x, **out: aten.sigmoid_backward.grad_input(grad, torch.sigmoid(x), **out),
        torch.sigmoid,
    ),
    "silu": Function(F.silu, _silu_backward, aten.silu.out),
}


class Activation(BasicOperation):
    """`f(x)`, or if gated `f(a) * b`, where `a` and `b` are the halves of the last dimension.

    Saves `(input,)`. ReLU may save `(None, output)` instead. `cache_quantized_input` is accepted and ignored.
    """

    function: str
    gated = False
    transparent = recomputable = tokenwise = True

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()

    def parameter_tensors(self) -> Sequence[Tensor]:
        return ()

    def prepare(self, ctx: OperationContext, x: Tensor) -> None:
        """Check the input and fill `ctx`. A forward fusion calls this too."""
        if self.gated and (x.ndim == 0 or x.shape[-1] % 2):
            raise ValueError(f"{type(self).__name__} needs an even last dimension, not {tuple(x.shape)}")
        if self.gated and not _is_graph_capturing() and unpaired_widths and x.shape[-1] in unpaired_widths:
            raise unknown_pairing(self.display_name)
        ctx.function, ctx.backend = self.function, _kernels.backend(x)
        if (
            ctx.backend != "torch" and 0 in x.stride()
        ):  # The kernel would order the dimensions in its own way.
            ctx.backend = "torch"
        ctx.save_for_backward(x)

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        return self.activate(ctx, input_, owned=False)

    def activate(self, ctx: OperationContext, x: Tensor, owned: bool) -> Tensor:
        """The forward pass. An `owned` input is overwritten if the backward pass can do without it."""
        self.prepare(ctx, x)
        if ctx.function != "relu" or self.gated or ctx.input_is_kept:
            return self._compute(ctx, x, owned and not ctx.requires_grad)
        # ReLU's backward pass can read the output instead, which the next operation will often keep anyway.
        ctx.backend, ctx.recomputable = "torch", False
        output = self._compute(ctx, x, owned)
        ctx.save_for_backward(None, output)
        return output

    def recompute_output(self, ctx: OperationContext) -> Tensor:
        return self._compute(ctx, ctx.saved_tensors[0], overwrite=False)

    def _formula(self, function: Function, x: Tensor) -> Tensor:
        if not self.gated:
            return function.formula(x)
        gate, value = x.chunk(2, dim=-1)
        return function.formula(gate) * value

    def _compute(self, ctx: OperationContext, x: Tensor, overwrite: bool) -> Tensor:
        if ctx.backend != "torch":
            return _kernels.activation(x, ctx.function, self.gated)
        function = FUNCTIONS[ctx.function]
        if not (is_direct(x) and x.is_floating_point() and x.layout == torch.strided and x.is_contiguous()):
            return self._formula(function, x)
        if not self.gated:
            return function.into(x if overwrite else empty(x, x.shape), x)
        gate, value = x.chunk(2, dim=-1)
        return function.into(empty(x, gate.shape), gate).mul_(value)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        if not ctx.input_requires_grad:
            return None, ()
        x, function = ctx.saved_tensors[-1], FUNCTIONS[ctx.function]
        if ctx.backend != "torch":
            return _kernels.activation_backward(grad_output, x, ctx.function, self.gated), ()
        if not (is_direct(x, grad_output) and x.is_floating_point()):
            return differentiate(partial(self._formula, function), [x], grad_output, [True])[0], ()
        if not self.gated:
            out = grad_output if ctx.owns_grad_output else empty(x, x.shape)
            return function.backward(grad_output, x, grad_input=out), ()
        grad = empty(x, x.shape)
        (gate, value), (grad_gate, grad_value) = x.chunk(2, dim=-1), grad.chunk(2, dim=-1)
        torch.mul(function.into(grad_value, gate), grad_output, out=grad_value)
        function.backward(torch.mul(grad_output, value, out=grad_gate), gate, grad_input=grad_gate)
        return grad, ()


class _Gaussian(Activation):
    def __init__(
        self, *, approximate: Literal["tanh", "none"] = "tanh", cache_quantized_input: bool = False
    ) -> None:
        super().__init__()
        if approximate not in ("tanh", "none"):
            raise ValueError(f"{type(self).__name__}: approximate is 'tanh' or 'none', not {approximate!r}")
        self.approximate = approximate

    @property
    def function(self) -> str:  # type: ignore[override]
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class GELU(_Gaussian):
    """GELU in its tanh form. `approximate="none"` gives torch.nn.GELU's default, the exact one."""


class GEGLU(_Gaussian):
    """`GELU(a) * b`, with GELU's `approximate` argument."""

    gated = True


class QGELU(Activation):
    """Quick GELU: `x * sigmoid(1.702 * x)`."""

    function = "quick_gelu"


class QGEGLU(Activation):
    """`QGELU(a) * b`."""

    function, gated = "quick_gelu", True


class ReLU(Activation):
    """`max(x, 0)`."""

    function = "relu"


class ReGLU(Activation):
    """`ReLU(a) * b`."""

    function, gated = "relu", True


class SReLU(Activation):
    """Squared ReLU: `max(x, 0) ** 2`."""

    function = "relu2"


class SReGLU(Activation):
    """`SReLU(a) * b`."""

    function, gated = "relu2", True


class SiLU(Activation):
    """`x * sigmoid(x)`."""

    function = "silu"


class SwiGLU(Activation):
    """`SiLU(a) * b`."""

    function, gated = "silu", True


class GLU(Activation):
    """`sigmoid(a) * b`. The first half is the gate, where torch.nn.GLU takes the second."""

    function, gated = "sigmoid", True
