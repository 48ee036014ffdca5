"""The layouts for which a kernel's result is sure to have the strides that PyTorch's elementwise ops give."""

import torch
from torch import Tensor


def is_row_major(tensor: Tensor) -> bool:
    """Whether both results are contiguous, as they are for a slice or an expansion of a contiguous tensor."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_contiguous():
        return True
    strides = [stride for stride in tensor.stride() if stride]
    return strides == sorted(strides, reverse=True) and _has_no_ties(tensor)


def has_one_order(tensor: Tensor) -> bool:
    """Whether both results have their dimensions in the order that the tensor has in memory."""
    return is_row_major(tensor) or (0 not in tensor.stride() and _has_no_ties(tensor))


def _has_no_ties(tensor: Tensor) -> bool:
    """A dimension of one element counts only beside an expanded one, which has no place of its own."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [step for size, step in dims if step and (size != 1 or 0 in tensor.stride())]
    return len(set(strides)) == len(strides)
