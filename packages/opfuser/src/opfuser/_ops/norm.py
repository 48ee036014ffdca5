"""Normalization over the last dimensions."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from .. import _kernels
from .._kernels import Kernel
from .cheap import CheapOperation
from .checks import check_sizes, check_trailing_shape


class Norm(CheapOperation):
    """The arguments and parameters of RMSNorm and LayerNorm. The result has the input's dtype."""

    parameter_names: tuple[str, ...]
    weight: nn.Parameter

    def __init__(
        self,
        normalized_shape: int | Iterable[int],
        *,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int = 0,
    ) -> None:
        super().__init__()
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Iterable) else (normalized_shape,)
        for size in shape or (0,):
            check_sizes(self, normalized_shape=size)
        if eps is None or not eps >= 0:
            raise ValueError(f"{type(self).__name__}: eps must be a number, zero or more, not {eps!r}")
        self.normalized_shape, self.eps, self.zero_centered_gamma = shape, eps, zero_centered_gamma
        for name in self.parameter_names:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self.parameter_names:
            nn.init.constant_(getattr(self, name), float(name == "weight" and not self.zero_centered_gamma))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"

    def parameter_tensors(self) -> Sequence[Tensor]:
        return [getattr(self, name) for name in self.parameter_names]

    def check(self, x: Tensor) -> None:
        check_trailing_shape(type(self).__name__, x, self.normalized_shape)
        if not x.is_floating_point():
            raise TypeError(f"{type(self).__name__} needs a floating-point input, not {x.dtype}")

    def normalize(self, x: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        operands = [x, *parameters]
        if self.zero_centered_gamma or any(parameter.dtype != x.dtype for parameter in parameters):
            # PyTorch wants one dtype, and `1 + weight` in 16 bits would lose most of the weight.
            wide = torch.promote_types(x.dtype, torch.float32)
            operands = [operand.to(wide) for operand in operands]
        if self.zero_centered_gamma:
            operands[1] = 1 + operands[1]
        return self.normalize(*operands).to(x.dtype)


class RMSNorm(Norm):
    """`x / sqrt(mean(x**2) + eps) * weight`.

    Args:
        normalized_shape: The trailing dimensions to normalize over.
        eps: Added under the square root.
        zero_centered_gamma: Scale by `1 + weight`, and start `weight` at zero.
        sm_margin: Accepted and ignored.
    """

    parameter_names = ("weight",)

    def normalize(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return F.rms_norm(x, list(self.normalized_shape), parameters[0], self.eps)

    def kernel(self, x: Tensor, *parameters: Tensor) -> Kernel | None:
        if len(self.normalized_shape) > 1:
            return None
        return _kernels.rms_norm(x, parameters[0], self.eps, float(self.zero_centered_gamma))


class LayerNorm(Norm):
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`. The arguments are RMSNorm's."""

    parameter_names = ("weight", "bias")
    bias: nn.Parameter

    def normalize(self, x: Tensor, *parameters: Tensor) -> Tensor:
        weight, bias = parameters
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)

    def kernel(self, x: Tensor, *parameters: Tensor) -> Kernel | None:
        if len(self.normalized_shape) > 1:
            return None
        weight, bias = parameters
        return _kernels.layer_norm(
            x, 1 + weight.float() if self.zero_centered_gamma else weight, bias, self.eps
        )
