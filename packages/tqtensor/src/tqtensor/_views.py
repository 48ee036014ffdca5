"""Tensors over parts of a buffer, each with a storage of its own.

`torch.save`, pickle and the libraries that look for tied weights all go by storages. Tensors that shared the
buffer's would be saved with every other field, or dropped as aliases of one.
"""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._host_copy import HostCopy
from ._private import CAN_SWAP_MEMORY, swap_memory
from ._sharing import attach, mapping_of

# Notes on a buffer's storage: the tensors that were cut from it, and what keeps its memory alive.
_WATCHED, _OWNER = "_tqtensor_views", "_tqtensor_owner"


def tensor_over(array: np.ndarray[Any, Any]) -> Tensor:
    """`torch.from_numpy`, with memory that outlasts a move of the storage, for whatever else views it."""
    tensor = torch.from_numpy(array)
    vars(tensor.untyped_storage())[_OWNER] = array
    return tensor


def tensor_at(memory: memoryview, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A tensor whose storage is just its own bytes of `memory`, and keeps `memory` alive."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory[start : start + size], dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


class Cutter:
    """Cuts tensors and arrays from a buffer. `is_private` ones never reach a user, so any view will do."""

    def __init__(self, buffer: Tensor, is_private: bool = False, kept: HostCopy | None = None) -> None:
        self.buffer, self.is_private, self._kept = buffer, is_private, kept or {}
        self._address = buffer.data_ptr()
        self._host = buffer.numpy() if buffer.is_cpu else None  # which also forbids resizing the buffer
        notes = vars(buffer.untyped_storage())
        self._watched = notes.get(_WATCHED) or notes.setdefault(_WATCHED, _Watched())
        self._memory = self._host.data if self._host is not None and _can_lend(buffer) else None
        self._mapping = None if is_private or self._memory is None else mapping_of(buffer.untyped_storage())

    def tensor(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        is_aligned = not (self._address + start) % dtype.itemsize  # other writers need not align
        if is_aligned and self._memory is not None:
            view = tensor_at(self._memory, start, dtype, shape)
            if self._mapping is not None and view.numel():
                attach(view.untyped_storage(), self._mapping)
            return self._watched.add(view)
        raw = self.buffer[start : start + math.prod(shape) * dtype.itemsize]
        if self.is_private and is_aligned and not raw.storage_offset() % dtype.itemsize:
            return raw.view(dtype).view(shape)
        pins = self._memory is None and self.buffer.is_pinned()
        copy = torch.empty(shape, dtype=dtype, device=raw.device, pin_memory=pins)
        copy.view(-1).view(torch.uint8).copy_(raw)
        return copy

    def array(self, span: slice) -> np.ndarray[Any, Any]:
        if self._host is None:
            return host_bytes(self.buffer, span, self._kept)
        return self._host[span] if self.is_private or self._memory is not None else self._host[span].copy()


def host_bytes(buffer: Tensor, span: slice, kept: HostCopy) -> np.ndarray[Any, Any]:
    """Part of a buffer, which is read back from its device only if the host has kept no copy."""
    if span.start == span.stop:
        return np.empty(0, np.uint8)
    for at in span.start, 0:  # Parts of the header are read one by one.
        if at in kept and span.stop <= at + len(kept[at]):
            return kept[at][span.start - at : span.stop - at]
    return buffer[span].cpu().numpy()


def _can_lend(buffer: Tensor) -> bool:
    """Whether other storages may point into this host buffer, after making that safe where it can be.

    PyTorch moves a storage, freeing its memory, when one of its tensors is sent to another process. And as
    with device memory, it sees that pinned memory is still being copied only through the first storage.
    """
    storage = buffer.untyped_storage()
    if _OWNER in vars(storage) or storage.is_shared():
        return True
    if buffer.is_pinned():  # Asked last, since it may call a driver that a forked child cannot use.
        return False
    if CAN_SWAP_MEMORY:
        alias = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        owner = torch.frombuffer(alias, dtype=torch.uint8).untyped_storage()
        if vars(storage).setdefault(_OWNER, owner) is owner:  # and not another thread's
            swap_memory(storage, owner)
    return CAN_SWAP_MEMORY


class _Watched:
    """Like a WeakSet, at a fifth of the cost of adding."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[Tensor]] = []
        self._limit = 1024

    def add(self, view: Tensor) -> Tensor:
        if len(self.references) > self._limit:
            self.references = [reference for reference in self.references if reference() is not None]
            self._limit = 2 * len(self.references) + 1024
        self.references.append(weakref.ref(view))
        return view


def mark_overwritten(buffer: Tensor) -> None:
    """Tell autograd that the buffer is reused, since each tensor cut from it counts only its own writes."""
    start, stop = buffer.data_ptr(), buffer.data_ptr() + len(buffer)
    noted = vars(buffer.untyped_storage()).get(_WATCHED)
    views = [reference() for reference in noted.references] if noted else []
    torch.autograd.graph.increment_version(
        [view for view in views if view is not None and start - view.nbytes < view.data_ptr() < stop]
    )
