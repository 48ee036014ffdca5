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
import sys
from collections.abc import Callable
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
from .._compiler.reuse import Reuse, reuse_in
from . import FREED, Table, elementary
from .grid import Grid
from .simd import RowLoop
from .transposition import Transposition

EXPANSIONS = elementary.EXPANSIONS

_TASK_ELEMENTS = 1 << 14
_THREAD_ELEMENTS = 1 << 15  # less work than this is not worth waking a thread for
_STASHED_WIDTH = 1 << 18  # Beyond it, a kept row leaves the cache, and computing it again is as quick.
_MAX_TENSORS = 128  # inputs and outputs together
_HEAD = 14  # the words of a table that come before its sizes
_WORDS = types.CPointer(types.int64)
_ROWS = types.void(_WORDS, _WORDS, _WORDS, types.int64, types.int64, types.int64, types.int64)


def _torch_library() -> ctypes.CDLL:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).with_name("lib") / name
    return ctypes.CDLL(str(bundled) if bundled.exists() else name)


# Part of PyTorch's stable C interface (torch/csrc/stable/c/shim.h). Cached code cannot hold their addresses.
_TORCH_FUNCTIONS = [
    ctypes.cast(getattr(_torch_library(), name), ctypes.c_void_p).value or 0
    for name in (
        "torch_parallel_for",
        "aoti_torch_get_storage_offset",
        "aoti_torch_get_storage_size",
        "aoti_torch_get_data_ptr",
    )
]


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
    columns = max(program.fixed_widths.values(), default=grid.half or grid.width)
    # The number of rows has no say, so that a row gives the same bits in any batch.
    return 8 if columns < 48 and columns % lanes else lanes


def table(program: Program, grid: Grid, extents: list[int]) -> Table:
    item_bytes = [getattr(torch, dtype).itemsize for dtype in program.dtypes]
    reuse = reuse_in(program)
    reuse = reuse if any(reuse) and grid.width <= _STASHED_WIDTH else Reuse()
    rows = _row_function(RowLoop, _lanes(program, grid), program, reuse)
    return _table(rows, item_bytes, extents, grid, len(program.options))


def transposing_table(grid: Grid, itemsize: int, apart: int, extent: int) -> Table | None:
    side = LANES // 2
    if grid.strides[0][-1] != 1 or grid.sizes[-1] < side or grid.width < side:
        return None
    grid = grid._replace(half=apart, chunk_rows=128, tile=128)  # A copy has no pairs, so `half` is free.
    return _table(_row_function(Transposition, side, itemsize), [itemsize] * 2, [extent, 0], grid, 0)


def _table(rows: Any, item_bytes: list[int], extents: list[int], grid: Grid, options: int) -> Table:
    assert len(item_bytes) <= _MAX_TENSORS
    words = [rows.address, len(item_bytes), len(grid.sizes), options, _task_function().address]
    words += [*_TORCH_FUNCTIONS, grid.half, grid.width, grid.tile, grid.chunk_rows, grid.span]
    words += reversed(grid.sizes)
    for strides in [*reversed(list(zip(*grid.strides, strict=True))), grid.chunk_strides]:
        words += map(operator.mul, strides, item_bytes)
    return Table(_start_function()[1], [*words, *item_bytes, *extents])


def _start(table: Any) -> int:
    """Check each tensor's storage and put its address in its place. Run the tasks, here or on the pool."""
    tensors, dims, num_options, walk = table[1], table[2], table[3], table[4]
    parallel_for, get_offset, get_bytes, get_address = table[5], table[6], table[7], table[8]
    width, tile, chunk_rows, span = table[10], table[11], table[12], table[13]
    item_bytes = _advance(table, _HEAD + dims + (dims + 1) * tensors)
    offset = _stack_words()
    size = _advance(offset, 1)
    for tensor in range(tensors):
        handle = _advance(item_bytes, 2 * tensors + num_options + tensor)
        if _call(get_offset, (handle, offset)) or _call(get_bytes, (handle, size)):
            return FREED
        if (offset[0] + item_bytes[tensors + tensor]) * item_bytes[tensor] > size[0]:
            return FREED
        if _call(get_address, (handle, handle)):
            return FREED
    rows = 1
    for dim in range(dims):
        rows *= table[_HEAD + dim]
    tasks = rows // span * ((span + chunk_rows - 1) // chunk_rows) * ((width + tile - 1) // tile)
    grain = _THREAD_ELEMENTS * tasks // (rows * width)
    if grain < tasks:
        return _call(parallel_for, (0, tasks, grain if grain else 1, walk, table))
    _call(walk, (0, tasks, table))
    return 0


def _walk_tasks(begin: int, end: int, table: Any) -> None:
    """Find the rows of each task, and hand each evenly spaced run of them to the row function."""
    function, tensors, dims, num_options = table[0], table[1], table[2], table[3]
    half, width, tile, chunk_rows, span = table[9], table[10], table[11], table[12], table[13]
    chunks, tiles = (span + chunk_rows - 1) // chunk_rows, (width + tile - 1) // tile
    sizes = _advance(table, _HEAD)  # innermost first
    strides = _advance(sizes, dims)
    chunk_strides = _advance(strides, dims * tensors)
    options = _advance(chunk_strides, 3 * tensors)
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
            _call(function, (addresses, strides, options, count, start, stop, half))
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
def _call(typing: Any, address: Any, args: Any) -> Any:
    """Call a C function. The status is meaningless if it returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = cgutils.ir.FunctionType(cgutils.int32_t, [value.type for value in given])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.int32(types.int64, args), generate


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
def _start_function() -> tuple[Any, Callable[[bytes], int]]:
    """The compiled function, which must be kept alive, and the way to call it without the GIL."""
    function = _compile(_start, types.int32(_WORDS), _cache_key())
    return function, ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(function.address)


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
