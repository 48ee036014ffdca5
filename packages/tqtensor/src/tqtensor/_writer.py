"""Lays named entries out as a safetensors file in memory."""

import json
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._format import (
    ALIGNMENT,
    DTYPE_CODES,
    MAX_HEADER_BYTES,
    METADATA,
    STRUCTURE_KEY,
    VERSION,
    VERSION_KEY,
    DType,
    Node,
)
from ._regions import allocate_bytes, round_up
from ._views import mark_overwritten

# torch.cat is a plain memcpy loop only while its output has under 32768 elements. Beyond that each input
# costs over a microsecond, so short rows are joined in runs of about this many elements.
_RUN = 24576


@dataclass(slots=True)
class _Source:
    """An entry yet to be written: tensors that join along their first axis, or arrays."""

    parts: list[Any]
    dtype: DType
    shape: list[int]
    nbytes: int

    def describe(self, start: int) -> dict[str, Any]:
        code = DTYPE_CODES.get(self.dtype)
        shape = self.shape if code else [*self.shape, self.dtype.itemsize]
        return {"dtype": code or "U8", "shape": shape, "data_offsets": [start, start + self.nbytes]}

    def copy_to(self, raw: Tensor) -> None:
        if isinstance(self.dtype, np.dtype):
            host = raw if raw.is_cpu else torch.empty_like(raw, device="cpu")
            if self.dtype.names:
                host.zero_()  # the gaps between fields would leak old memory
            np.concatenate(self.parts, axis=None, out=host.numpy().view(self.dtype))
            raw.copy_(host)
            return
        target = raw.view(self.dtype).view(self.shape)
        if len(self.parts) == 1:
            target.copy_(self.parts[0])
        elif self.parts[0].device == raw.device:
            _concatenate(self.parts, target)
        else:
            target.copy_(torch.cat(self.parts))

    def overlaps(self, out: Tensor) -> bool:
        if isinstance(self.dtype, np.dtype):
            host = out.numpy() if out.is_cpu else ()
            return any(np.may_share_memory(part, host) for part in self.parts)
        start, stop = out.data_ptr(), out.data_ptr() + len(out)
        storage = out.untyped_storage().data_ptr()
        near = (part for part in self.parts if storage <= part.data_ptr() < stop)
        return any(part.device == out.device and _end_address(part) > start for part in near)


class Writer:
    """Collects entries, then copies each of them once into a buffer."""

    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._device = torch.device("cpu")

    def add(self, name: str, parts: list[Any], shape: list[int]) -> str:
        """Add an entry, and return the name that it got."""
        name = name.encode(errors="replace").decode()  # safetensors refuses lone surrogates
        while name in self._sources or name == METADATA:
            name = f"{name}~{len(self._sources)}"
        first = parts[0]
        if isinstance(first, Tensor) and not first.is_cpu and self._device.type == "cpu":
            self._device = first.device
        self._sources[name] = _Source(parts, first.dtype, shape, math.prod(shape) * first.dtype.itemsize)
        return name

    def add_array(self, name: str, array: np.ndarray[Any, Any]) -> str:
        return self.add(name, [array], list(array.shape))

    def write(self, structure: Node, out: Tensor | None) -> Tensor:
        header: dict[str, Any] = {METADATA: {VERSION_KEY: VERSION, STRUCTURE_KEY: _dumps(structure)}}
        size = 0
        # safetensors allows no gaps, so entries are aligned by writing those with the roundest sizes first.
        for name in sorted(self._sources, key=lambda name: -math.gcd(self._sources[name].nbytes, ALIGNMENT)):
            header[name] = self._sources[name].describe(size)
            size += self._sources[name].nbytes
        prefix = _frame(header)

        size += len(prefix)
        buffer = allocate_bytes(size, self._device) if out is None else self._claim(out, size)
        buffer[: len(prefix)].copy_(torch.frombuffer(prefix, dtype=torch.uint8))
        for name, source in self._sources.items():
            if source.nbytes:
                start = len(prefix) + header[name]["data_offsets"][0]
                source.copy_to(buffer[start : start + source.nbytes])
        return buffer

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


def _concatenate(rows: list[Tensor], out: Tensor) -> None:
    if not out.is_cpu or not _RUN < out.numel() < len(rows) * _RUN // 8:
        torch.cat(rows, out=out)
        return
    ends = np.fromiter(map(Tensor.numel, rows), np.int64, len(rows)).cumsum()
    cuts = [0, *(np.flatnonzero(np.diff(ends // _RUN)) + 1).tolist(), len(rows)]
    stops = ends[np.array(cuts[1:-1], int) - 1] // (out.numel() // len(out))
    for (start, stop), target in zip(pairwise(cuts), out.tensor_split(stops.tolist()), strict=True):
        torch.cat(rows[start:stop], out=target)


def _frame(header: dict[str, Any]) -> bytearray:
    text = _dumps(header).encode()
    size = round_up(8 + len(text), ALIGNMENT) - 8
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"the batch needs a header of {size} bytes and the limit is {MAX_HEADER_BYTES}; "
            "hold its rows in lists rather than under keys of their own"
        )
    return bytearray(size.to_bytes(8, "little") + text.ljust(size))


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _end_address(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
