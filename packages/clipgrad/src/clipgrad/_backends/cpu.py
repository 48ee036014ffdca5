"""Multi-tensor numba kernels, run on PyTorch's own thread pool.

numba's `parallel=True` would load a second OpenMP runtime, with its own thread count and fork hazards.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import math
import platform
import struct
import sys
from array import array
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import float32, float64, int64, types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from .._powers import SAFE_SUMS
from .chunks import CHUNK, SMALLEST_FACTOR, Located, cut

_THREAD_ELEMENTS = 1 << 16  # less work than this is not worth waking a thread for
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORED = {"float32": _F32, "bfloat16": _I16, "float16": ir.HalfType()}
_LOW, _HIGH = SAFE_SUMS

_name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_bundled = Path(torch.__file__).with_name("lib") / _name
# Part of PyTorch's stable C interface (torch/csrc/stable/c/shim.h).
_parallel_for = ctypes.CDLL(str(_bundled) if _bundled.exists() else _name).torch_parallel_for
_parallel_for.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p

_PROCESSOR = cpu_target.target_context.codegen().magic_tuple()
_CONVERTS_FLOAT16 = "+f16c" in _PROCESSOR[2] or platform.machine().lower() in ("arm64", "aarch64")


def supports(tensor: Tensor) -> bool:
    return tensor.dtype != torch.float16 or _CONVERTS_FLOAT16


def norms(located: Located, p: float) -> Tensor:
    results = _run({2: "squares", 1: "sum", math.inf: "max"}[p], located)
    if len(results) > located.tensors:
        bounds = cut(located.places, located.first.itemsize).bounds
        results = (np.maximum if p == math.inf else np.add).reduceat(results, bounds[:-1])
    return torch.from_numpy(np.sqrt(results) if p == 2 else results)


def norm_on_host(located: Located) -> float:
    return math.sqrt(np.add.reduce(_run("squares", located)))


def scale_(located: Located, factor: Tensor) -> None:
    first = max(factor.item(), SMALLEST_FACTOR)
    _run("scale", located, first, factor.item() / first)


def clamp_(located: Located, limit: float) -> None:
    _run("clamp", located, limit)


def _run(job: str, located: Located, *operands: float) -> NDArray[np.float64]:
    """Without operands, the kernel writes a result for each chunk."""
    places, chunks, elements, first = located
    if elements > CHUNK:
        addresses, sizes, _ = cut(places, first.itemsize)
        places, chunks = addresses.tobytes() + sizes.tobytes(), len(sizes)
    numbers = array("d", operands or bytes(8 * chunks))
    table = struct.pack("2q", chunks, numbers.buffer_info()[0]) + places
    # One position more than there are elements, for empty tensors at the end.
    if _parallel_for(0, elements + 1, _THREAD_ELEMENTS, _kernel(job, first.dtype).address, table):
        raise RuntimeError("PyTorch's thread pool failed")
    return np.frombuffer(numbers)


@functools.cache
def _kernel(job: str, torch_dtype: torch.dtype) -> Any:
    dtype = str(torch_dtype).removeprefix("torch.")
    # Float32 sums restart this often, which bounds their error. 16-bit gradients allow for more.
    block = 256 if dtype == "float32" else 1024
    squares, scales, clamps, maximum = (job == name for name in ("squares", "scale", "clamp", "max"))

    def kernel(begin: int, end: int, table: Any) -> None:
        """Take the chunks that start between two positions, counted over all elements."""
        count, numbers, position = table[0], _doubles_at(table[1]), 0
        for chunk in range(count):
            address, size = table[2 + chunk], table[2 + count + chunk]
            mine = begin <= position < end
            position += size
            if mine and scales:
                first, second = float32(numbers[0]), float32(numbers[1])
                for i in range(size):
                    _store(dtype, address, i, _load(dtype, address, i) * first * second)
            elif mine and clamps:
                limit = float32(numbers[0])
                for i in range(size):
                    value = _load(dtype, address, i)
                    _store(dtype, address, i, limit if value > limit else -limit if value < -limit else value)
            elif mine and maximum:
                # As integers, magnitudes keep their order and NaN is the largest.
                peak = np.int32(0)
                for i in range(size):
                    peak = max(
                        peak, np.int32(np.float32(_load(dtype, address, i)).view(np.int32) & 0x7FFFFFFF)
                    )
                numbers[chunk] = np.int32(peak).view(np.float32)
            elif mine:
                total = 0.0
                for start in range(0, size, block):
                    length = block if start + block < size else size - start
                    part = float32(0)
                    for i in range(length):
                        value = _load(dtype, address, start + i)
                        part = _add(part, value * value if squares else abs(value))
                    if _LOW < part < _HIGH:
                        total += part
                        continue
                    for i in range(length):
                        wide = float64(_load(dtype, address, start + i))
                        total = _add(total, wide * wide if squares else abs(wide))
                numbers[chunk] = total

    return _compile(kernel, f"{job}_{dtype}")


def _compile(kernel: Any, name: str) -> Any:
    # numba writes a cache's index before the code, with no lock, so an index that is shared can point at
    # another kernel's code, or at another processor's. This names the files by all that the code depends on.
    described = repr((_PROCESSOR, numba.__version__, SAFE_SUMS)).encode() + Path(__file__).read_bytes()
    kernel.__qualname__ = f"{name}_{hashlib.sha256(described).hexdigest()[:24]}"
    signature = types.void(int64, int64, types.CPointer(int64))
    compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
    with contextlib.suppress(Exception):  # Unpickling a damaged file can raise anything.
        return compiler(cache=True)(kernel)
    with contextlib.suppress(RuntimeError, OSError):  # No cache folder is writable, or the disk is full.
        FunctionCache(kernel).flush()
        return compiler(cache=True)(kernel)
    return compiler()(kernel)


@intrinsic
def _add(typing: Any, total: Any, value: Any) -> Any:
    """A sum that may be reordered, and so vectorised. Nothing else may, and NaN keeps its meaning."""
    return total(total, total), lambda context, builder, _, args: builder.fadd(
        *args, flags=["reassoc", "nsz"]
    )


@intrinsic
def _doubles_at(typing: Any, address: Any) -> Any:
    pointer = ir.DoubleType().as_pointer()
    return types.CPointer(float64)(int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], pointer
    )


def _element(builder: Any, dtype: str, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _STORED[dtype].as_pointer()), [index], inbounds=True)


@intrinsic(prefer_literal=True)
def _load(typing: Any, dtype: Any, address: Any, index: Any) -> Any:
    """An element as float32. numba has no 16-bit floats of its own."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.load(_element(builder, dtype.literal_value, *args[1:]), align=1)
        if dtype.literal_value == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(stored, _I32), _I32(16)), _F32)
        return builder.fpext(stored, _F32)

    return float32(dtype, int64, int64), generate


@intrinsic(prefer_literal=True)
def _store(typing: Any, dtype: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if dtype.literal_value == "bfloat16":
            # To nearest even. A NaN that came from bfloat16 has no low bits to carry.
            bits = builder.bitcast(args[3], _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            stored = builder.trunc(
                builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16)), _I16
            )
        else:
            stored = builder.fptrunc(args[3], _STORED[dtype.literal_value])
        builder.store(stored, _element(builder, dtype.literal_value, *args[1:3]), align=1)

    return types.void(dtype, int64, int64, float32), generate
