"""torch.nn's norms, on the fused kernels. Arguments, state-dict keys and strides are the same."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._backends import backend
from ._compiler.rows import ArgumentError
from ._ops.norm import default_eps, layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, whose result always has the input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        if _is_foreign(x):
            return super().forward(x)
        weight = self.weight
        if may_be_channels_last(x) or _suits_torch(x, weight):
            return super().forward(x).to(x.dtype)
        eps = default_eps(x) if self.eps is None else self.eps
        return _normalize(rms_norm, self.normalized_shape, eps, x, weight)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, whose result always has the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        if _is_foreign(input):
            return super().forward(input)
        weight = self.weight  # A module is slow to find its parameters.
        if _suits_torch(input, weight):
            return super().forward(input).to(input.dtype)
        return _normalize(layer_norm, self.normalized_shape, self.eps, input, weight, self.bias)


def may_be_channels_last(x: Tensor) -> bool:
    """PyTorch's RMSNorm keeps that layout on some devices. Its norms give a contiguous result otherwise."""
    return x.dim() in (4, 5) and not x.is_contiguous() and x.stride(1) <= x.stride(-1)


def _is_foreign(x: object) -> bool:
    """A nested tensor, or a proxy of torch.fx."""
    return not isinstance(x, Tensor) or x.is_nested


def _suits_torch(x: Tensor, weight: Tensor | None) -> bool:
    """Whether there are no kernels, and PyTorch's own op takes these as they are."""
    is_plain = not torch.compiler.is_compiling() and type(x) is Tensor
    return is_plain and backend(x) == "torch" and (weight is None or weight.dtype == x.dtype)


def _normalize(
    norm: Callable[..., Tensor], shape: tuple[int, ...], eps: float, x: Tensor, *affine: Tensor | None
) -> Tensor:
    if len(shape) == 1 and x.dim() and x.shape[-1] == shape[0]:
        return norm(x, *affine, eps=eps).contiguous()
    if x.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"fusedops.{norm.__name__}: x has shape {tuple(x.shape)}, but normalized_shape is {shape}"
        )
    flat = [None if tensor is None else tensor.flatten(-len(shape)) for tensor in (x, *affine)]
    return norm(*flat, eps=eps).contiguous().unflatten(-1, shape)
