"""Moves the values of every dtype, though accelerators have kernels for only some.

Which of `cat`, `fill_`, indexing and strided copies lack a dtype depends on the device and the release.
All have the signed integers, and moving values needs no more than their bits.
"""

import torch
from torch import Tensor

from ._format import FP4

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMMON = {
    *(torch.bool, torch.uint8, *_INTEGERS.values()),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def as_integers(tensor: Tensor) -> Tensor:
    """The bits as signed integers: a view, unless a conjugation or negation is pending."""
    return tensor.resolve_conj().resolve_neg().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def may_lack_kernels(tensor: Tensor) -> bool:
    """The CPU lacks only some for fp4, and is spared a view of each row otherwise."""
    return tensor.dtype is FP4 if tensor.is_cpu else tensor.dtype not in _COMMON


def cat(tensors: list[Tensor], axis: int) -> Tensor:
    if may_lack_kernels(tensors[0]):
        return torch.cat(list(map(as_integers, tensors)), axis).view(tensors[0].dtype)
    return torch.cat(tensors, axis)


def contiguous(tensor: Tensor) -> Tensor:
    if may_lack_kernels(tensor):
        return as_integers(tensor).contiguous().view(tensor.dtype)
    return tensor.contiguous()


def bits(tensor: Tensor) -> Tensor:
    """The elements' bytes in order: a view, if they lie so."""
    flat = contiguous(tensor.detach().resolve_conj().resolve_neg())
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)
