"""Tensors that share part of their memory, such as a fused projection and its slices."""

import torch
from torch import Tensor

from ._bits import bits

# A tensor's index, its bytes from the group's start, and its strides.
Placement = tuple[int, int, tuple[int, ...]]


def overlapping(tensors: dict[int, Tensor]) -> list[list[Placement]]:
    """The groups of tensors whose ranges of addresses run into each other."""
    groups: list[list[Placement]] = []
    start = stop = 0
    for address, index in sorted((t.data_ptr(), index) for index, t in tensors.items() if t.numel()):
        tensor = tensors[index]
        if address >= stop:
            start = address
            groups.append([])
        groups[-1].append((index, address - start, tensor.stride()))
        size = tensor.nbytes if tensor.is_contiguous() else extent(tensor, tensor.stride())
        stop = max(stop, address + size)
    return sorted(group for group in groups if len(group) > 1)


def extent(tensor: Tensor, strides: tuple[int, ...]) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return (last + 1) * tensor.itemsize


def first_conflict(placements: list[Placement], tensors: list[Tensor]) -> int | None:
    """Write `tensors` as they are placed elsewhere, and return the first that another one spoils."""
    size = max(offset + extent(tensors[index], strides) for index, offset, strides in placements)
    memory, slots = torch.empty(size, dtype=torch.uint8), {}
    for index, offset, strides in placements:
        tensor = tensors[index].detach()
        rows = [stride * tensor.itemsize for stride in strides]
        slot = memory.as_strided((*tensor.shape, tensor.itemsize), (*rows, 1), offset)
        slots[index] = slot.copy_(bits(tensor).view(slot.shape))
    return next(
        (i for i, slot in slots.items() if not torch.equal(slot.flatten(), bits(tensors[i]).cpu())), None
    )
