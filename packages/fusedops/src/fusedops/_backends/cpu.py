"""The CPU back end: numba functions, run on PyTorch's own thread pool.

numba's `parallel=True` would load a second OpenMP runtime, with its own thread count and fork hazards.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import operator
import platform
import struct
import sys
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from .._compiler.program import Program
from . import Launch, elementary
from .grid import Grid
from .simd import RowLoop
from .transposition import Transposition

EXPANSIONS = elementary.EXPANSIONS

_TASK_ELEMENTS = 1 << 14
_THREAD_ELEMENTS = 1 << 15  # less work than this is not worth waking a thread for
_MAX_TENSORS = 32
_WORDS = types.CPointer(types.int64)
_ROWS = types.void(_WORDS, _WORDS, _WORDS, types.int64, types.int64, types.int64, types.int64)


def _torch_library() -> ctypes.CDLL:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).with_name("lib") / name
    return ctypes.CDLL(str(bundled) if bundled.exists() else name)


# Part of PyTorch's stable C interface (torch/csrc/stable/c/shim.h).
_parallel_for = _torch_library().torch_parallel_for
_parallel_for.argtypes = ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p


_PROCESSOR = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _PROCESSOR[2]
_CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
LANES = 32 if "+avx512bw" in _FEATURES else 16  # one register of 16-bit numbers


def try_out(device: torch.device) -> None:
    _task_function()  # Every launch needs it, and a trial kernel would add a third to the first call.


def supports(tensor: Tensor) -> bool:
    return tensor.dtype != torch.float16 or _CONVERTS_FLOAT16


def tile(program: Program, grid: Grid) -> Grid:
    """Cut by shape alone, so that results do not depend on the number of threads."""
    columns = min(grid.width, _TASK_ELEMENTS) if program.is_elementwise else grid.width
    if program.accumulates:
        # Longer chunks leave fewer partial sums; shorter ones round less and share out better.
        shared = grid.rows * grid.width > _THREAD_ELEMENTS
        return grid._replace(tile=columns, chunk_rows=min(max(grid.rows // 16, 16), 64) if shared else 64)
    return grid._replace(tile=columns, chunk_rows=max(_TASK_ELEMENTS // columns, 1))


def _lanes(program: Program, grid: Grid) -> int:
    # An exponential is a long chain of steps, so it needs more lanes to keep the processor busy.
    lanes = 32 if "exponent" in program.ops else LANES
    columns = grid.half or grid.width
    # The number of rows has no say, so that a row gives the same bits in any batch.
    return 8 if columns < 48 and columns % lanes else lanes


def launcher(name: str, program: Program, grid: Grid, options: list[float]) -> Launch:
    item_bytes = [getattr(torch, dtype).itemsize for dtype in program.dtypes]
    return _launcher(name, _row_function(RowLoop, _lanes(program, grid), program), item_bytes, grid, options)


def transposer(name: str, grid: Grid, itemsize: int, apart: int) -> Launch | None:
    side = LANES // 2
    if grid.strides[0][-1] != 1 or min(grid.sizes[-1], grid.width) < side:
        return None
    grid = grid._replace(half=apart, chunk_rows=128, tile=128)  # A copy has no pairs, so `half` is free.
    return _launcher(name, _row_function(Transposition, side, itemsize), [itemsize] * 2, grid, [])


def _launcher(name: str, rows: Any, item_bytes: list[int], grid: Grid, options: list[float]) -> Launch:
    assert len(item_bytes) <= _MAX_TENSORS
    words = [rows.address, len(item_bytes), len(grid.sizes), len(options)]
    words += [grid.width, grid.half, grid.span, grid.chunk_rows, grid.chunks, grid.tile, grid.tiles]
    words += reversed(grid.sizes)
    for strides in [*reversed(list(zip(*grid.strides, strict=True))), grid.chunk_strides]:
        words += map(operator.mul, strides, item_bytes)
    head = struct.pack(f"{len(words)}q{len(options)}d", *words, *options)
    pack = struct.Struct(f"{len(item_bytes)}Q").pack
    tasks, walk = grid.tasks, _task_function().address
    grain = max(_THREAD_ELEMENTS * tasks // (grid.rows * grid.width), 1)

    def launch(operands: list[Tensor]) -> None:
        if _parallel_for(0, tasks, grain, walk, head + pack(*map(Tensor.data_ptr, operands))):
            raise RuntimeError(f"fusedops.{name}: PyTorch's thread pool failed")

    return launch


def _walk_tasks(begin: int, end: int, table: Any) -> None:
    """Find the rows of each task, and hand each evenly spaced run of them to the row function."""
    function, tensors, dims, num_options = table[0], table[1], table[2], table[3]
    width, half, span, chunk_rows = table[4], table[5], table[6], table[7]
    chunks, tile, tiles = table[8], table[9], table[10]
    sizes = _advance(table, 11)  # innermost first
    strides = _advance(sizes, dims)
    chunk_strides = _advance(strides, dims * tensors)
    options = _advance(chunk_strides, tensors)
    pointers = _advance(options, num_options)
    addresses = _stack_words()
    for task in range(begin, end):
        chunk = task // tiles
        start = (task - chunk * tiles) * tile
        stop = start + tile if start + tile < width else width
        group = chunk // chunks
        row = group * span + (chunk - group * chunks) * chunk_rows
        last = row + chunk_rows if row + chunk_rows < (group + 1) * span else (group + 1) * span
        for tensor in range(tensors):
            # A chunk's partial sums start at zero.
            first, size = start * 4, chunk_strides[tensor]
            if size:
                _zero(
                    pointers[tensor] + chunk * size + first, (stop * 4 if stop * 4 < size else size) - first
                )
        while row < last:
            for tensor in range(tensors):
                addresses[tensor] = pointers[tensor] + chunk * chunk_strides[tensor]
            outer, count = row, last - row
            for dim in range(dims):
                index = outer
                outer //= sizes[dim]
                index -= outer * sizes[dim]
                if dim == 0 and sizes[0] - index < count:
                    count = sizes[0] - index
                for tensor in range(tensors):
                    addresses[tensor] += index * strides[dim * tensors + tensor]
            _call_rows(function, addresses, strides, options, count, start, stop, half)
            row += count


@intrinsic
def _advance(typing: Any, words: Any, count: Any) -> Any:
    return _WORDS(_WORDS, types.int64), lambda context, builder, signature, args: builder.gep(
        args[0], args[1:]
    )


@intrinsic
def _zero(typing: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _stack_words(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.int64), size=_MAX_TENSORS)

    return _WORDS(), generate


@intrinsic
def _call_rows(typing: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, *_ROWS.args), generate


_emitters: dict[str, tuple[Any, tuple[Any, ...]]] = {}


@intrinsic(prefer_literal=True)
def _emit(typing: Any, key: Any, args: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emitter, settings = _emitters[key.literal_value]
        emitter(builder, *settings, *cgutils.unpack_tuple(builder, values[1])).emit()

    return types.void(key, args), generate


@functools.cache
def _task_function() -> Any:
    return _compile(_walk_tasks, types.void(types.int64, types.int64, _WORDS), _cache_key())


@functools.cache
def _package_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _cache_key(*settings: Any) -> str:
    """Covers all that the machine code depends on, so that a cache file only ever holds one thing.

    numba notices changes to this file alone. It also writes an index before the code, with no lock, so an
    index that is shared can point at another program's code, or at another processor's.
    """
    described = repr((settings, _PROCESSOR, numba.__version__)).encode()
    return hashlib.sha256(described + _package_digest()).hexdigest()[:24]


@functools.cache
def _row_function(emitter: type, *settings: Any) -> Any:
    key = _cache_key(emitter, settings)
    _emitters[key] = emitter, settings

    def rows(addresses: Any, steps: Any, options: Any, count: int, start: int, stop: int, half: int) -> None:
        _emit(key, (addresses, steps, options, count, start, stop, half))

    return _compile(rows, _ROWS, key)


def _compile(function: Any, signature: Any, key: str) -> Any:
    function.__qualname__ = f"{function.__name__}_{key}"  # names its cache files
    compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
    with contextlib.suppress(Exception):  # Unpickling a damaged file can raise anything.
        return compiler(cache=True)(function)
    with contextlib.suppress(RuntimeError, OSError):  # No cache folder is writable, or the disk is full.
        FunctionCache(function).flush()
        return compiler(cache=True)(function)
    return compiler()(function)
