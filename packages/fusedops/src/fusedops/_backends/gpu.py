"""The GPU back end: cuts a call into tasks, and compiles and launches a program's Triton source."""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from .._compiler.expression import ALL, Address, Value, apply, exp, load, where
from .._compiler.program import Program, Result, flatten
from . import Launch, elementary
from .grid import Grid
from .triton_blocks import MOST_WARPS, Alignment, Blocks, alignment_of, blocks_for
from .triton_source import TritonSource, integers


def _exp(x: Value) -> Value:
    """The hardware's power of two, corrected for the rounding of its argument."""
    x = where(x < -104.0, -104.0, x)
    # Rounded to 20 bits, so that its product with the first four of ln(2) is exact.
    exponent = x * math.log2(math.e) + 3072.0 - 3072.0
    exponent = where(exponent >= 128.0, 128 - 2.0**-12, exponent)  # Only the correction may overflow.
    return apply("exp2", exponent) * (1 + (x - exponent * 0.6875 - exponent * (math.log(2) - 0.6875)))


def _sum_exp(row: Value, peak: Value) -> Value:
    """Following the row's largest number as it rises saves reading a wide row twice."""
    return Value("running_sum_exp", (row,)) * exp(row.max() - peak)


EXPANSIONS = {**elementary.EXPANSIONS, "exp": _exp, "bounded_exp": _exp, "sum_exp": _sum_exp}

_LONGEST_SUM = 128  # blocks that a task adds one after another, so that little error piles up
_SINE_WORDS = 10  # `sin` and `cos` keep a table on the stack for huge arguments, which counts as spilled


def try_out(device: torch.device) -> None:
    def trial() -> bool:
        x = load(Address("x", "float32", ALL))
        program = flatten([Result(Address("y", "float32", ALL), x * x.sum())], has_rest=False, expansions={})
        grid = tile(program, Grid([3], [[16], [16]], [0, 0], 16, 0, 1))
        numbers = torch.arange(48, dtype=torch.float32, device=device).view(3, 16)
        # Built anew, so that a kernel which fails is not kept.
        kernel = _Kernel("trial", program, blocks_for(program, grid), alignment_of(program, grid))
        kernel.launcher(grid, [])([numbers, result := torch.zeros_like(numbers)])
        return torch.equal(result, numbers * numbers.sum(1, keepdim=True))

    # A new thread has none of the caller's modes, such as fake tensors.
    with ThreadPoolExecutor(1) as thread:
        if _is_recent(device) and not thread.submit(trial).result():
            raise RuntimeError("a trial kernel gave a wrong result")


def supports(tensor: Tensor) -> bool:
    return _is_recent(tensor.device)


def _is_recent(device: torch.device) -> bool:
    """Triton needs Ampere or later on NVIDIA."""
    return device.type != "cuda" or bool(torch.version.hip) or _capability(device) >= (8, 0)


_capability = functools.cache(torch.cuda.get_device_capability)


@functools.cache
def _multiprocessors() -> int:
    """Of the largest GPU, so that the order of a sum does not depend on which one is current."""
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return max((device.multi_processor_count for device in devices), default=4)


def tile(program: Program, grid: Grid) -> Grid:
    blocks = blocks_for(program, grid)
    grid = grid._replace(tile=blocks.widest if program.is_elementwise else grid.width, chunk_rows=blocks.rows)
    if not program.accumulates:
        return grid
    # Each chunk writes partial sums, so there are only as many as keep every multiprocessor busy.
    tasks = _multiprocessors() * MOST_WARPS // blocks.warps
    chunks = max(tasks // (grid.rows // grid.span * grid.tiles), 1)
    waves = -(-grid.chunks // (chunks * _LONGEST_SUM))
    return grid._replace(chunk_rows=blocks.rows * -(-grid.chunks // (chunks * waves)))


def transposer(name: str, grid: Grid, itemsize: int, apart: int) -> None:
    return None


def launcher(name: str, program: Program, grid: Grid, options: list[float]) -> Launch:
    kernel = _kernel(name, program, blocks_for(program, grid), alignment_of(program, grid))
    return kernel.launcher(grid, options)


class _Kernel:
    """A program's source, and what it compiled to for each device and alignment of the pointers."""

    def __init__(self, name: str, program: Program, blocks: Blocks, alignment: Alignment) -> None:
        self.name, self.program, self.blocks, self.alignment = name, program, blocks, alignment
        self.function = _jit(TritonSource(name, program, blocks, alignment))
        self.binaries: dict[tuple[int, ...], tuple[Any, Blocks]] = {}

    def launcher(self, grid: Grid, options: list[float]) -> Launch:
        options = [float(option) for option in options]
        if not isinstance(self.function, triton.JITFunction):  # the interpreter
            run = self.function[(grid.tasks,)]
            return lambda operands: run(*map(_real, operands), *options, *integers(grid))

        runners: dict[tuple[int, ...], tuple[Callable[..., None], list[float]]] = {}

        def launch(operands: list[Tensor]) -> None:
            device = operands[0].get_device()
            if device >= 0 and device != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return launch(operands)
            # The kernel is not specialized on its numbers, so this is all that Triton's binder would find.
            pointers = [operand.data_ptr() for operand in operands]
            key = device, *[pointer % 16 == 0 for pointer in pointers]
            if key not in runners:
                if key not in self.binaries:
                    self.binaries[key] = self.compile(operands, [*options, *integers(grid)])
                binary, blocks = self.binaries[key]
                # Smaller blocks leave the chunks as they are, since the partial sums are laid out by them.
                tiled = grid._replace(tile=blocks.widest) if self.program.is_elementwise else grid
                runners[key] = binary[tiled.tasks, 1, 1], [*options, *integers(tiled)]
            run, numbers = runners[key]
            return run(*pointers, *numbers)  # on the current stream

        return launch

    def compile(self, operands: list[Tensor], numbers: list[float]) -> tuple[Any, Blocks]:
        """Step down to smaller blocks while the compiler spills registers."""
        # On AMD, Triton would compile for offsets of 32 bits if it saw that these tensors are small.
        pointers = [triton.reinterpret(tensor, tensor.dtype) for tensor in map(_real, operands)]
        allowed = _SINE_WORDS if self.program.ops & {"sin", "cos"} else 0
        function, blocks = self.function, self.blocks
        while True:
            binary = function.warmup(
                *pointers, *numbers, grid=(1,), num_warps=blocks.warps, enable_fp_fusion=True
            )
            binary[1, 1, 1]  # loads it, which counts the spills
            if binary.n_spills <= allowed or not (smaller := blocks.smaller(self.program)):
                return binary, blocks
            function, blocks = _kernel(self.name, self.program, smaller, self.alignment).function, smaller


_kernel = functools.cache(_Kernel)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _jit(source: TritonSource) -> Any:
    text = source.text()
    # Triton reads a kernel's source back through `inspect`, which looks in the line cache.
    filename = f"<fusedops {source.name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": triton.language}
    exec(compile(text, filename, "exec", dont_inherit=True), namespace)
    return triton.jit(namespace[source.name], do_not_specialize=source.integers)
