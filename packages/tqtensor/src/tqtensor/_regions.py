"""Many tensors in a few regions of memory."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ._views import tensor_over


def compute_stride(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, that PyTorch gives a contiguous tensor of this shape.

    >>> compute_stride((4, 5, 6))
    (30, 6, 1)
    """
    sizes = [max(size, 1) for size in _sizes(shape)]
    return (*accumulate(sizes[:0:-1], operator.mul, initial=1),)[::-1] if sizes else ()


def get_nbytes(dtypes: Sequence[torch.dtype], shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return the size in bytes of a tensor of each dtype and shape.

    >>> get_nbytes([torch.bfloat16, torch.int64], [(3, 5), ()])
    [30, 8]
    """
    _check_paired(dtypes=dtypes, shapes=shapes)
    return [math.prod(_sizes(shape)) * dtype.itemsize for dtype, shape in zip(dtypes, shapes, strict=True)]


def allocate_empty_tensors(
    dtypes: Sequence[torch.dtype],
    shapes: Sequence[Sequence[int]],
    *,
    device: torch.device | str | int = "cpu",
    pin_memory: bool = False,
    alignment: int = 1,
) -> tuple[list[Tensor], list[int], list[int], list[int]]:
    """Allocate uninitialised contiguous tensors in one region a dtype.

    Args:
        dtypes: The dtype of each tensor. Regions are ordered by their dtype's first appearance.
        shapes: The shape of each tensor.
        device: Where the regions live.
        pin_memory: Whether the regions are page-locked.
        alignment: A power of two that divides every address. The default leaves no gaps.

    Returns:
        The tensors, their addresses, the regions' addresses and the regions' sizes in bytes.

    >>> allocate_empty_tensors([torch.int16, torch.int16], [(3,), (2,)], alignment=64)[3]
    [68]
    """
    if alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"alignment must be a power of two, not {alignment}")
    sizes: dict[torch.dtype, int] = {}
    starts = []
    for dtype, nbytes in zip(dtypes, get_nbytes(dtypes, shapes), strict=False):
        starts.append(round_up(sizes.get(dtype, 0), alignment))
        sizes[dtype] = starts[-1] + nbytes

    regions, bases, offsets = {}, {}, {}
    for dtype, size in sizes.items():
        raw = allocate_bytes(size, torch.device(device), max(alignment, dtype.itemsize), pin_memory)
        regions[dtype], offsets[dtype] = raw.view(dtype), int(raw.storage_offset())
        # An empty tensor's data_ptr() is 0, so addresses come from the storage.
        bases[dtype] = raw.untyped_storage().data_ptr() + offsets[dtype]
    tuples = list(map(tuple, shapes))
    strides = {shape: compute_stride(shape) for shape in set(tuples)}
    tensors = [
        regions[dtype].as_strided(shape, strides[shape], (offsets[dtype] + start) // dtype.itemsize).data
        for dtype, shape, start in zip(dtypes, tuples, starts, strict=True)
    ]  # .data has its own version counter, or a write to one tensor would fail backward through the others.
    ptrs = [bases[dtype] + start for dtype, start in zip(dtypes, starts, strict=True)]
    return tensors, ptrs, list(bases.values()), list(sizes.values())


def merge_contiguous_memory(ptrs: Sequence[int], sizes: Sequence[int]) -> tuple[list[int], list[int]]:
    """Merge the ranges that touch or overlap, and return their addresses and sizes in address order.

    >>> merge_contiguous_memory([64, 0, 8], [4, 16, 16])
    ([0, 64], [24, 4])
    """
    _check_paired(ptrs=ptrs, sizes=sizes)
    starts: list[int] = []
    lengths: list[int] = []
    for ptr, size in sorted(zip(ptrs, _sizes(sizes), strict=True)):
        if starts and ptr <= starts[-1] + lengths[-1]:
            lengths[-1] = max(lengths[-1], ptr + size - starts[-1])
        else:
            starts.append(ptr)
            lengths.append(size)
    return starts, lengths


def allocate_bytes(size: int, device: torch.device, alignment: int = 64, pin_memory: bool = False) -> Tensor:
    """Return `size` uninitialised bytes at an address that `alignment` divides."""
    if size and device.type == "cpu" and not pin_memory:
        # NumPy asks for huge pages where the system has them, which makes first writes several times faster.
        alignment = max(alignment, 64)
        array = np.empty(size + alignment, np.uint8)
        return tensor_over(array[-array.ctypes.data % alignment :][:size])
    spare = torch.empty(size + alignment - 1, dtype=torch.uint8, device=device, pin_memory=pin_memory)
    return spare[-spare.data_ptr() % alignment :][:size]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _sizes(values: Sequence[int]) -> list[int]:
    sizes = list(map(operator.index, values))
    if sizes and min(sizes) < 0:
        raise ValueError(f"sizes must not be negative, but one is {min(sizes)}")
    return sizes


def _check_paired(**lists: Sequence[object]) -> None:
    first, second = map(len, lists.values())
    if first != second:
        raise ValueError(f"{' and '.join(lists)} must have the same length, not {first} and {second}")
