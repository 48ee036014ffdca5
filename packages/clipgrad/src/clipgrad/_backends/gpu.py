"""Multi-tensor Triton kernels. The host never waits for them, and they can be captured in a CUDA graph."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .._powers import SAFE_SUMS
from .chunks import SMALLEST_FACTOR, Located, cut

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_BLOCK = tl.constexpr(4096)
_LOW, _HIGH = map(tl.constexpr, SAFE_SUMS)
_SMALLEST_FACTOR = tl.constexpr(SMALLEST_FACTOR)
_MAXIMUM = tl.constexpr(0)  # stands for the order infinity
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}  # Triton 3.9 warns unless it is told the second.

_capability = functools.cache(torch.cuda.get_device_capability)
_captured: list[Tensor] = []  # a graph copies its tables from these on every replay


def supports(tensor: Tensor) -> bool:
    # Triton needs Ampere or later on NVIDIA.
    return not tensor.is_cuda or bool(torch.version.hip) or _capability(tensor.device) >= (8, 0)


def norms(located: Located, p: float) -> Tensor:
    first, order = located.first, _MAXIMUM.value if p == math.inf else int(p)
    with torch.cuda.device_of(first):
        addresses, sizes, bounds = _table(located)
        parts, results = (
            first.new_empty(count, dtype=torch.float64) for count in (len(sizes), located.tensors)
        )
        _measure_chunks[(len(sizes),)](addresses, sizes, parts, _DTYPES[first.dtype], order, **_OPTIONS)
        _gather_chunks[(located.tensors,)](parts, bounds, results, order, enable_fp_fusion=True)
    return results


def scale_(located: Located, factor: Tensor) -> None:
    with torch.cuda.device_of(located.first):
        addresses, sizes, _ = _table(located)
        _scale_chunks[(len(sizes),)](addresses, sizes, factor, _DTYPES[located.first.dtype], **_OPTIONS)


def _table(located: Located) -> tuple[Tensor, ...]:
    first = located.first
    key = located.places, first.itemsize, first.device
    if not first.is_cuda:
        return _upload(*key)
    if torch.cuda.is_current_stream_capturing():
        return _upload(*key, keep=_captured)
    return _cached_upload(*key, torch.cuda.current_stream())


@functools.lru_cache(maxsize=32)
def _cached_upload(places: bytes, itemsize: int, device: torch.device, stream: Any) -> tuple[Tensor, ...]:
    """The allocator mostly gives gradients the same addresses at every step."""
    return _upload(places, itemsize, device)


def _upload(
    places: bytes, itemsize: int, device: torch.device, keep: list[Tensor] | None = None
) -> tuple[Tensor, ...]:
    columns = cut(places, itemsize)
    host = torch.from_numpy(np.concatenate(columns))
    host = host.pin_memory() if device.type == "cuda" else host
    if keep is not None:
        keep.append(host)
    return host.to(device, non_blocking=True).split([len(column) for column in columns])


@triton.jit
def _chunk(addresses: tl.tensor, sizes: tl.tensor) -> tl.tuple:
    """This program's elements, and whether they can be moved 16 bytes at a time."""
    address, size = tl.load(addresses + tl.program_id(0)), tl.load(sizes + tl.program_id(0)).to(tl.int32)
    return address, size, (address % 16 == 0) & (size % 8 == 0)


@triton.jit
def _aligned(address: tl.tensor, size: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16), size // 8 * 8


@triton.jit
def _sum_powers(elements: tl.tensor, size: tl.tensor, order: tl.constexpr, wide: tl.constexpr) -> tl.tensor:
    totals = tl.zeros([_BLOCK], tl.int32 if order == _MAXIMUM else wide)
    for start in range(0, size, _BLOCK):
        offsets = start + tl.arange(0, _BLOCK)
        values = tl.abs(tl.load(elements + offsets, offsets < size, other=0).to(tl.float32))
        if order == _MAXIMUM:
            # As integers, magnitudes keep their order and NaN is the largest.
            totals = tl.maximum(totals, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        else:
            totals += values.to(wide) * values.to(wide) if order == 2 else values.to(wide)
    if order == _MAXIMUM:
        return tl.max(totals).to(tl.float32, bitcast=True).to(tl.float64)
    else:  # noqa: RET505 (Triton compiles whatever follows a constant branch)
        return tl.sum(totals).to(tl.float64)


@triton.jit
def _measure_chunks(
    addresses: tl.tensor, sizes: tl.tensor, parts: tl.tensor, dtype: tl.constexpr, order: tl.constexpr
) -> None:
    address, size, is_aligned = _chunk(addresses, sizes)
    if is_aligned:
        elements, whole = _aligned(address, size, dtype)
        total = _sum_powers(elements, whole, order, tl.float32)
    else:
        total = _sum_powers(address.to(tl.pointer_type(dtype)), size, order, tl.float32)
    if order != _MAXIMUM:  # noqa: SIM102 (one is decided when compiling)
        if (total <= _LOW) | (total >= _HIGH):
            total = _sum_powers(address.to(tl.pointer_type(dtype)), size, order, tl.float64)
    tl.store(parts + tl.program_id(0), total)


@triton.jit
def _gather_chunks(parts: tl.tensor, bounds: tl.tensor, results: tl.tensor, order: tl.constexpr) -> None:
    first, last = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    totals = tl.zeros([256], tl.int64 if order == _MAXIMUM else tl.float64)
    for start in range(first, last, 256):
        offsets = start + tl.arange(0, 256)
        values = tl.load(parts + offsets, offsets < last, other=0)
        if order == _MAXIMUM:
            totals = tl.maximum(totals, values.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
        else:
            totals += values
    total = tl.max(totals).to(tl.float64, bitcast=True) if order == _MAXIMUM else tl.sum(totals)
    tl.store(results + tl.program_id(0), tl.sqrt(total) if order == 2 else total)


@triton.jit
def _scale(elements: tl.tensor, size: tl.tensor, factor: tl.tensor) -> None:
    first = tl.where(factor < _SMALLEST_FACTOR, _SMALLEST_FACTOR, factor)
    for start in range(0, size, _BLOCK):
        offsets = start + tl.arange(0, _BLOCK)
        values = tl.load(elements + offsets, offsets < size).to(tl.float32)
        tl.store(
            elements + offsets,
            values * first.to(tl.float32) * (factor / first).to(tl.float32),
            offsets < size,
        )


@triton.jit
def _scale_chunks(addresses: tl.tensor, sizes: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> None:
    factor = tl.load(factors)
    if factor != 1:
        address, size, is_aligned = _chunk(addresses, sizes)
        if is_aligned:
            elements, whole = _aligned(address, size, dtype)
            _scale(elements, whole, factor)
        else:
            _scale(address.to(tl.pointer_type(dtype)), size, factor)
