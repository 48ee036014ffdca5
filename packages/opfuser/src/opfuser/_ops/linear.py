"""The matrix product, the bias, and the layer made of both."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from .._fp8 import products as fp8
from .._fp8.quantizer import Quantizer, plain
from .._memory import add_into
from .._modes import _is_graph_capturing
from .._parallel.group import Group
from .._parallel.parameters import distributed, gate_paired, local, shard_of, with_mesh_of_its_device
from .._parallel.split import WHOLE, unknown_pairing, unpaired_widths
from .._private import Converting, running_node
from .._product import affine, as_matrix, multiply, product_dtype
from ..op import BasicOperation, FusibleOperation, Gradients, OperationContext, Parts
from .borrowed import Borrowed, lent, lent_if_present
from .checks import check_sizes, check_trailing_shape
from .weighted import LinearOptions, Weighted


class BasicLinear(BasicOperation, Weighted):
    """`x @ weight.T`. Saves `(input, weight)`, with None for one that no gradient needs.

    Keyword args:
        device, dtype: Of the weight.
        tensor_parallel_mode: "column" gives each rank a share of the output's features. "row" takes a share
            of the input's, and sums the ranks' results. The sizes are those of the whole layer.
        tensor_parallel_group: A process group or a one-dimensional DeviceMesh. By default, all ranks.
        sequence_parallel: A column's input, or a row's output, is split along its first dimension. With no
            mode, both are, and the gradients of the whole weight are summed over the ranks.
        gated: A column's output goes to a gated activation. Within one pipeline this is noticed anyway.
        rng_state_tracker_function: Returns an object whose `fork()` is the context for the initial values.
        accumulate_into_main_grad: Add the weight's gradient to `weight.main_grad`, as Megatron-LM does, in
            place of `weight.grad`.
    """

    makes_new_gradient = takes_quantized = True

    def __init__(self, in_features: int, out_features: int, **options: Unpack[LinearOptions]) -> None:
        super().__init__()
        self.configure(in_features, out_features, **options)
        self.reset_parameters()

    @property
    def transparent(self) -> bool:  # type: ignore[override]
        return not self.accumulate_into_main_grad and self.parallel is None

    @property
    def tokenwise(self) -> bool:  # type: ignore[override]
        return self.parallel is None or not self.parallel.splits_sequence

    @property
    def communicates(self) -> bool:  # type: ignore[override]
        return self.parallel is not None

    def parameter_tensors(self) -> Sequence[Tensor]:
        if (parallel := self.parallel) is None:
            return (self.weight,)
        if parallel.mode == "row":
            return (shard_of(self.weight, parallel.group, 1, self.in_features),)
        shard = shard_of(self.weight, parallel.group, 0, self.out_features)
        if not self.gated:
            return (shard,)
        if self.accumulate_into_main_grad:
            raise ValueError("accumulate_into_main_grad cannot serve a gated column-parallel Linear")
        return (gate_paired(shard, parallel.group),)

    def num_quantizers(self, mode: str) -> int:
        return 2 if mode == "forward" else 1

    def edge_quantizer(self, ctx: OperationContext, mode: str) -> Quantizer | None:
        """For the neighbour that makes this operation's input, or its output's gradient."""
        if (
            not ctx.quantizers
            or not self.tokenwise
            or (mode == "backward" and ctx.quantizers[mode][0].rowwise)
        ):
            return None
        return ctx.quantizers[mode][0]

    def prepare(self, ctx: OperationContext, x: Tensor) -> None:
        """Check the input and fill `ctx`. A forward fusion calls this too."""
        (weight,) = ctx.parameters
        check_trailing_shape(self, x, weight.shape[1:])
        ctx.input_dtype, ctx.split = x.dtype, self.parallel or WHOLE
        ctx.into_main_grad = self.accumulate_into_main_grad
        ctx.save_for_backward(
            x if ctx.parameters_require_grad[0] else None, weight if ctx.input_requires_grad else None
        )

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        if _is_graph_capturing() or torch.is_grad_enabled():
            self.prepare(ctx, input_)
            return F.linear(input_, ctx.parameters[0])
        return self.project(ctx, input_)

    def project(
        self,
        ctx: OperationContext,
        x: Any,
        bias: Tensor | None = None,
        scale: float = 1.0,
        residual: Any = None,
    ) -> Tensor:
        """The forward pass, as `scale * (x @ weight.T + bias)`, plus `residual(shape, dtype)` of that."""
        self.prepare(ctx, x)
        (weight,), split = ctx.parameters, ctx.split
        if split is not WHOLE or unpaired_widths:
            self._note_pairing(len(weight))
        if split is WHOLE and not ctx.quantizers:
            dtype = product_dtype(x)
            addend = residual and residual((*x.shape[:-1], weight.shape[0]), dtype)
            if not ctx.output_is_unused:
                return affine(x, weight.T, bias, scale, addend)
            dtype = dtype if addend is None else torch.promote_types(dtype, addend.dtype)
            return stand_in(weight, x.shape, dtype)

        whole, early_bias = split.whole_input(x)(), None if split.mode == "row" else bias
        if ctx.quantizers:
            keeps_input = split.gathers_input or (ctx.input_is_kept and isinstance(x, Tensor))
            y = fp8.forward(ctx, whole, keeps_input, early_bias, scale)
        else:
            y = affine(whole, weight.T, early_bias, scale)
        if split.mode == "row":
            y = split.summed(y)()
            y = y if bias is None else add_into(y, (bias * scale).to(y.dtype))
        return y if residual is None else add_into(y, residual(y.shape, y.dtype))

    def _note_pairing(self, width: int) -> None:
        if self.parallel is None or (self.gated is not None and self.parallel.mode == "column"):
            unpaired_widths.discard(width)
        elif self.parallel.mode == "row":
            was_halved = 2 * self.in_features // self.parallel.group.size in unpaired_widths
            unpaired_widths.clear()
            if was_halved:  # as by a gated activation of the user's own
                raise unknown_pairing("the code before a row Linear of half the width")
        elif self.parallel.group.size > 1 and running_node() is None:  # Backward repeats calls out of order.
            unpaired_widths.add(width)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return self.gradients(ctx, grad_output, 1.0, None)

    def gradients(
        self, ctx: OperationContext, grad: Any, scale: float, grad_skip: Tensor | None
    ) -> tuple[Tensor | None, Gradients]:
        """The backward pass of `scale * grad`, with `grad_skip` added to the input's gradient."""
        (x, weight, *scales), split = ctx.saved_tensors, ctx.split
        if split.gathers_gradient:
            grad = split.group.all_gather(plain(grad))()
        products = fp8.Backward(ctx, grad, scale) if scales else _Backward(weight, plain(grad), scale)

        # A column's input is joined during the first product, and its gradient summed during the second.
        joining = split.whole_input(x) if ctx.parameters_require_grad[0] else None
        grad_input = grad_weight = summing = None
        if weight is not None and split.mode == "column":
            summing = split.summed(products.of_input(None))
        elif weight is not None:
            grad_input = products.of_input(grad_skip)
        if joining is not None:
            grad_weight = products.of_weight(joining())
            if ctx.into_main_grad:
                grad_weight = _into_main_grad(self.weight, grad_weight, self.sequence_group)
        if summing is not None:
            grad_input = summing() if grad_skip is None else add_into(summing(), grad_skip)
        return grad_input, (grad_weight,)


class _Backward:
    """As `fp8.Backward`, in the operands' own dtype."""

    def __init__(self, weight: Tensor, grad: Tensor, scale: float) -> None:
        self._weight, self._grad, self._scale = weight, grad, scale

    def of_input(self, grad_skip: Tensor | None) -> Tensor:
        return affine(self._grad, self._weight.conj(), None, self._scale, grad_skip)

    def of_weight(self, x: Tensor) -> Tensor:
        return multiply(as_matrix(self._grad).T, as_matrix(x).conj(), None, self._scale)


def stand_in(weight: Tensor, input_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Takes the place of a product that nothing will read."""
    return weight.new_empty_strided((*input_shape[:-1], len(weight)), [0] * len(input_shape), dtype=dtype)


def _into_main_grad(weight: Any, grad: Tensor, group: Group | None) -> Tensor | None:
    if getattr(weight, "main_grad", None) is None:
        raise RuntimeError("accumulate_into_main_grad=True needs the weight to have a `main_grad` tensor")
    weight.main_grad.add_(grad if group is None else group.all_reduce(grad.contiguous())())
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron-LM's hook has to fire, and learns from the flag that the gradient is already counted.
    weight.grad_added_to_main_grad = True
    return grad.zero_()


class Bias(BasicOperation, Converting):
    """Add a learned vector, at first zero, along the last dimension. The result has the input's dtype."""

    transparent = tokenwise = True

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(self, size=size)
        self.size = size
        self.group, self.gated = Group(tensor_parallel_group) if tensor_parallel else None, gated
        values = torch.zeros(
            self.group.share_of("size", size) if self.group else size, device=device, dtype=dtype
        )
        self.bias = distributed(values, self.group, 0) if self.group else nn.Parameter(values)

    @property
    def communicates(self) -> bool:  # type: ignore[override]
        return self.group is not None

    def converted(self, tensor: Tensor) -> Tensor:
        return with_mesh_of_its_device(tensor, self.group)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"size={len(self.bias)}"

    def parameter_tensors(self) -> Sequence[Tensor]:
        if (group := self.group) is None:
            return (self.bias,)
        shard = shard_of(self.bias, group, 0, self.size)
        return (gate_paired(shard, group) if self.gated else shard,)

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        (bias,) = ctx.parameters
        check_trailing_shape(self, input_, bias.shape)
        if not (input_.is_floating_point() or input_.is_complex()):
            raise TypeError(f"Bias needs a floating-point input, not {input_.dtype}")
        return input_ + bias.to(input_.dtype)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return grad_output, (as_matrix(grad_output).sum(0) if ctx.parameters_require_grad[0] else None,)


def bias_fits(linear: BasicLinear, bias: Bias | None, *others: object) -> bool:
    """A fusion's condition. Otherwise the product might broadcast the bias, where Bias itself raises."""
    return bias is None or bias.bias.shape == linear.weight.shape[:1]


class Linear(FusibleOperation, Weighted):
    """`torch.nn.Linear`, with BasicLinear's arguments. Fusions see a BasicLinear and, if any, a Bias."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, **options: Unpack[LinearOptions]
    ) -> None:
        super().__init__()
        self.configure(in_features, out_features, **options)
        self.bias: nn.Parameter | Any
        self.register_parameter("bias", self.new_bias() if bias else None)
        self.reset_parameters()
        self._halves = halves_of(self)

    def parts(self) -> Parts:
        if self._halves[0].owner is not self:  # a shallow copy, such as DataParallel makes
            self._halves = halves_of(self)
        return self._halves[: 1 if self.bias is None else 2], (), ()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class _Product(Borrowed, BasicLinear):
    display_name = "Linear"
    weight, in_features, out_features = lent("weight"), lent("in_features"), lent("out_features")
    accumulate_into_main_grad, gated = lent_if_present("accumulate_into_main_grad"), lent_if_present("gated")
    parallel = lent_if_present("parallel")


class _Bias(Borrowed, Bias):
    display_name = "Bias"
    bias, gated, parallel = lent("bias"), lent_if_present("gated"), lent_if_present("parallel")
    size = lent("out_features")

    @property
    def group(self) -> Group | None:  # type: ignore[override]
        return self.parallel and self.parallel.group

    @property
    def sequence_group(self) -> Any:
        if (parallel := self.parallel) is None:
            return self.owner.__dict__.get("sequence_group")
        return parallel.group if parallel.gathers_gradient else None

    def parameter_tensors(self) -> Sequence[Tensor]:
        if (parallel := self.parallel) is None:
            return (self.bias,)
        return (local(self.bias),) if parallel.mode == "row" else super().parameter_tensors()


def halves_of(linear: nn.Module) -> tuple[BasicOperation, ...]:
    """The parameters stay with the Linear, under torch.nn's state-dict keys."""
    return _Product(linear), _Bias(linear)
