"""Lays named entries out as a safetensors file in memory."""

import ctypes
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._devices import CPU, upload
from ._format import (
    ALIGNMENT,
    DTYPE_CODES,
    FIRST_VERSION,
    FP4,
    MAX_HEADER_BYTES,
    METADATA,
    SECOND_VERSION,
    STRUCTURE_KEY,
    VERSION_KEY,
    DType,
    Node,
)
from ._host_copy import HostCopy, tensor_entries
from ._overlap import extent
from ._private import is_wrapper
from ._ragged import Sizes, join_rows
from ._readable import why_unreadable
from ._regions import round_up
from ._views import mark_overwritten

Allocate = Callable[[int, torch.device], Tensor]

# Below this, setting up a PyTorch copy costs more than its threads save.
_MAX_MEMMOVE_BYTES = 128 << 10
_NO_SHAPES = np.empty((0, 0), np.int64)


@dataclass(slots=True)
class _Source:
    """An entry yet to be written: tensors or arrays, end to end."""

    parts: list[Any]
    dtype: DType
    shape: list[int]
    nbytes: int
    shapes: Sizes

    def describe(self, start: int) -> dict[str, Any]:
        code = DTYPE_CODES.get(self.dtype)
        shape = self.shape if code else [*self.shape, self.dtype.itemsize]
        if self.dtype is FP4:
            shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
        return {"dtype": code or "U8", "shape": shape, "data_offsets": [start, start + self.nbytes]}

    def address(self) -> int:
        """Where the entry's bytes lie on the host, just as they will be stored. 0 if they do not."""
        part = self.parts[0]
        if len(self.parts) > 1 or self.nbytes > _MAX_MEMMOVE_BYTES:
            return 0
        if isinstance(part, Tensor):
            is_plain = part.is_cpu and part.is_contiguous() and not part.is_conj() and not part.is_neg()
            return part.data_ptr() if is_plain else 0
        return part.ctypes.data if part.flags.c_contiguous and not part.dtype.names else 0

    def copy_to(self, raw: Tensor) -> None:
        if not isinstance(self.dtype, np.dtype):
            join_rows(self.parts, self.shapes, raw.view(self.dtype))
            return
        if self.dtype.names:
            raw.zero_()  # the gaps between fields would leak old memory
        np.concatenate(self.parts, axis=None, out=raw.numpy().view(self.dtype))

    def overlaps(self, out: Tensor) -> bool:
        if isinstance(self.dtype, np.dtype):
            host = out.numpy() if out.is_cpu else ()
            return any(np.may_share_memory(part, host) for part in self.parts)
        start, stop = out.data_ptr(), out.data_ptr() + len(out)
        storage = out.untyped_storage().data_ptr()
        near = (part for part in self.parts if storage <= part.data_ptr() < stop)
        return any(
            part.device == out.device and part.data_ptr() + extent(part, part.stride()) > start
            for part in near
        )


class Writer:
    """Collects entries, then copies each of them once into a buffer."""

    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._device = CPU
        self.version = FIRST_VERSION

    def add(self, name: str, parts: list[Any], shape: list[int], shapes: Sizes = _NO_SHAPES) -> str:
        """Add an entry, and return the name that it got. Several tensors need their `shapes`."""
        if not name.isascii():
            name = name.encode(errors="replace").decode()  # safetensors refuses lone surrogates
        while name in self._sources or name == METADATA:
            name = f"{name}~{len(self._sources)}"
        first = parts[0]
        if isinstance(first, Tensor) and not first.is_cpu and self._device.type == "cpu":
            self._device = first.device
        if first.dtype is FP4:
            self.version = SECOND_VERSION
        self._sources[name] = _Source(
            parts, first.dtype, shape, math.prod(shape) * first.dtype.itemsize, shapes
        )
        return name

    def add_array(self, name: str, array: np.ndarray[Any, Any]) -> str:
        return self.add(name, [array], list(array.shape))

    def write(self, structure: Node, out: Tensor | Allocate) -> tuple[Tensor, HostCopy]:
        header: dict[str, Any] = {METADATA: {VERSION_KEY: self.version, STRUCTURE_KEY: _dumps(structure)}}
        size = 0
        # safetensors allows no gaps, so entries are aligned by writing those with the roundest sizes first.
        for name in sorted(self._sources, key=lambda name: -math.gcd(self._sources[name].nbytes, ALIGNMENT)):
            header[name] = self._sources[name].describe(size)
            size += self._sources[name].nbytes
        prefix = _frame(header)

        size += len(prefix)
        buffer = out(size, self._device) if callable(out) else self._claim(out, size)
        base = buffer.data_ptr() if buffer.is_cpu else 0
        kept: HostCopy = {}
        if base:
            ctypes.memmove(base, prefix, len(prefix))
        else:
            kept[0] = np.frombuffer(bytearray(prefix), np.uint8)
        direct = self._sources if base else tensor_entries(structure)
        for name, source in self._sources.items():
            if source.nbytes:
                start = len(prefix) + header[name]["data_offsets"][0]
                if base and (address := source.address()):
                    ctypes.memmove(base + start, address, source.nbytes)
                elif name in direct:
                    source.copy_to(buffer[start : start + source.nbytes])
                else:
                    kept[start] = np.empty(source.nbytes, np.uint8)
                    source.copy_to(torch.from_numpy(kept[start]))
        for start, data in kept.items():
            upload(data, buffer.device, out=buffer[start : start + len(data)])
        return buffer, kept

    def _claim(self, out: Tensor, size: int) -> Tensor:
        check_bytes(out, "out")
        if len(out) < size:
            raise ValueError(f"out holds {len(out)} bytes, but the batch needs {size}")
        if out.data_ptr() % 16 or out.storage_offset() % 16:
            raise ValueError("out must start at a multiple of 16 bytes")
        buffer = out[:size]
        for name, source in self._sources.items():
            if source.nbytes and source.overlaps(buffer):
                raise ValueError(f"out shares memory with {name!r}, which packing would overwrite")
        mark_overwritten(buffer)
        return buffer


def check_bytes(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a uint8 tensor, not {type(tensor).__name__}")
    if tensor.dtype != torch.uint8 or tensor.ndim != 1 or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous 1-D uint8 tensor, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    if reason := "it is a wrapper subclass" if is_wrapper(type(tensor)) else why_unreadable(tensor):
        raise ValueError(f"{name} must have memory, but {reason}")


def _frame(header: dict[str, Any]) -> bytes:
    text = _dumps(header).encode()
    size = round_up(8 + len(text), ALIGNMENT) - 8
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"the batch needs a header of {size} bytes and the limit is {MAX_HEADER_BYTES}; "
            "hold its rows in lists rather than under keys of their own"
        )
    return size.to_bytes(8, "little") + text.ljust(size)


_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
