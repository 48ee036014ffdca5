"""The matrix product, the bias, and the layer made of both."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from ..op import BasicOperation, FusibleOperation, Gradients, OperationContext, Parts
from .checks import check_sizes, check_trailing_shape


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Weighted(nn.Module):
    """A weight with torch.nn.Linear's shape and initial values."""

    def _create_weight(
        self, in_features: int, out_features: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        check_sizes(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class BasicLinear(BasicOperation, _Weighted):
    """`x @ weight.T`. Saves `(input, weight)`, with None for one that no gradient needs."""

    transparent = True

    def __init__(
        self, in_features: int, out_features: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self._create_weight(in_features, out_features, device, dtype)
        self.reset_parameters()

    def parameter_tensors(self) -> Sequence[Tensor]:
        return (self.weight,)

    def prepare(self, ctx: OperationContext, x: Tensor) -> None:
        """Check the input and fill `ctx`. A forward fusion calls this too."""
        (weight,) = ctx.parameters
        check_trailing_shape("Linear", x, weight.shape[1:])
        ctx.input_dtype = x.dtype
        ctx.save_for_backward(
            x if ctx.parameters_require_grad[0] else None, weight if ctx.input_requires_grad else None
        )

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        self.prepare(ctx, input_)
        return F.linear(input_, ctx.parameters[0])

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        x, weight = ctx.saved_tensors
        grad_weight = None if x is None else as_matrix(grad_output).T @ as_matrix(x).conj()
        return None if weight is None else grad_output @ weight.conj(), (grad_weight,)


class Bias(BasicOperation):
    """Add a learned vector, at first zero, along the last dimension. The result has the input's dtype."""

    transparent = True

    def __init__(self, size: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        check_sizes(self, size=size)
        self.bias = nn.Parameter(torch.zeros(size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"size={len(self.bias)}"

    def parameter_tensors(self) -> Sequence[Tensor]:
        return (self.bias,)

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        (bias,) = ctx.parameters
        check_trailing_shape("Bias", input_, bias.shape)
        if not (input_.is_floating_point() or input_.is_complex()):
            raise TypeError(f"Bias needs a floating-point input, not {input_.dtype}")
        return input_ + bias.to(input_.dtype)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return grad_output, (as_matrix(grad_output).sum(0) if ctx.parameters_require_grad[0] else None,)


class Linear(FusibleOperation, _Weighted):
    """`torch.nn.Linear`, with the same parameters. Fusions see a BasicLinear and, if any, a Bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._create_weight(in_features, out_features, device, dtype)
        self.bias: nn.Parameter | None
        vector = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", vector)
        self.reset_parameters()
        self._halves = (_LinearProduct(self), _LinearBias(self))

    def parts(self) -> Parts:
        return self._halves[: 1 if self.bias is None else 2], (), ()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class _Half(BasicOperation):
    """Half of a Linear. The parameters stay with the Linear, under torch.nn's state-dict keys."""

    def __init__(self, linear: Linear) -> None:
        BasicOperation.__init__(self)
        self._linear = (linear,)  # The tuple keeps it from becoming a child module.

    @property
    def owner(self) -> Linear:
        return self._linear[0]


def _lent(name: str) -> Any:
    return property(lambda half: getattr(half.owner, name))


class _LinearProduct(_Half, BasicLinear):
    weight, in_features, out_features = _lent("weight"), _lent("in_features"), _lent("out_features")


class _LinearBias(_Half, Bias):
    bias = _lent("bias")
