"""The GPU back end: chooses block sizes, and compiles and launches a program's Triton source."""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from .._compiler.expression import ALL, Address, Value, apply, exp, load, where
from .._compiler.program import Program, Result, flatten
from . import Launch, elementary
from .grid import Grid
from .triton_source import Blocks, TritonSource


def _exp(x: Value) -> Value:
    """The hardware's power of two, corrected for the rounding of its argument."""
    x = where(x < -104.0, -104.0, x)
    exponent = x * math.log2(math.e)
    return apply("exp2", exponent) * (1 + (x - exponent * math.log(2)))


def _sum_exp(row: Value, peak: Value) -> Value:
    """Following the row's largest number as it rises saves reading a wide row twice."""
    return Value("running_sum_exp", (row,)) * exp(row.max() - peak)


EXPANSIONS = {**elementary.EXPANSIONS, "exp": _exp, "sum_exp": _sum_exp}

_BLOCK_ELEMENTS = 2048
_RESIDENT_WIDTH = 16384  # the widest row that is held in registers; half of it beside sums over rows
_LOOP_WIDTH = 4096
_SUMMING_TASKS = 1024  # several for each of a large GPU's multiprocessors


def try_out(device: torch.device) -> None:
    def trial() -> bool:
        x = load(Address("x", "float32", ALL))
        program = flatten([Result(Address("y", "float32", ALL), x * x.sum())], has_rest=False, expansions={})
        grid = tile(program, Grid([3], [[16], [16]], [0, 0], 16, 0, 1))
        numbers = torch.arange(48, dtype=torch.float32, device=device).view(3, 16)
        launcher("trial", program, grid, [])([numbers, result := torch.zeros_like(numbers)])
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


def _blocks(program: Program, grid: Grid) -> Blocks:
    widths = program.widths(grid.width, grid.half)
    used = {step.domain for step in program.steps}
    columns = {domain: triton.next_power_of_2(width) for domain, width in widths.items() if domain in used}
    looped = not program.is_elementwise and grid.width > _RESIDENT_WIDTH // (2 if program.accumulates else 1)
    if looped or program.is_elementwise:
        limit = _LOOP_WIDTH if looped else _BLOCK_ELEMENTS // 2
        columns = {domain: min(width, limit) for domain, width in columns.items()}

    # Triton uses 16-byte accesses only where it can prove that offsets and bounds allow them.
    vectors = {address.name for address in program.addresses if address.part}
    strides = [
        s for name, each in zip(program.tensors, grid.strides, strict=True) if name in vectors for s in each
    ]
    multiple = math.gcd(8, grid.width, grid.half, *strides)
    rows = max(_BLOCK_ELEMENTS // max(columns.values(), default=1), 1)
    return Blocks(rows, columns, looped, multiple, frozenset(vectors))


def tile(program: Program, grid: Grid) -> Grid:
    blocks = _blocks(program, grid)
    grid = grid._replace(tile=blocks.columns.get("all", 1) if program.is_elementwise else grid.width)
    steps = -(-grid.rows * grid.tiles // (_SUMMING_TASKS * blocks.rows)) if program.accumulates else 1
    return grid._replace(chunk_rows=blocks.rows * min(steps, 128))


def transposer(name: str, grid: Grid, itemsize: int, apart: int) -> None:
    return None


def launcher(name: str, program: Program, grid: Grid, options: list[float]) -> Launch:
    blocks = _blocks(program, grid)
    source = TritonSource(name, program, grid, blocks)
    kernel = _compile(name, source.text())[(grid.tasks,)]
    numbers = [*options, *source.integers.values()]
    elements = blocks.rows * max(blocks.columns.values(), default=1)
    warps = min(max(elements // 512, 1), 16)
    paired = [slot for slot, dtype in enumerate(program.dtypes) if dtype == "complex64"]

    def launch(operands: list[Tensor]) -> None:
        for slot in paired:
            operands[slot] = torch.view_as_real(operands[slot])
        with torch.cuda.device_of(operands[0]):
            kernel(*operands, *numbers, num_warps=warps, enable_fp_fusion=True)

    return launch


@functools.cache
def _compile(name: str, text: str) -> Any:
    # Triton reads a kernel's source back through `inspect`, which looks in the line cache.
    filename = f"<fusedops {name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": triton.language}
    exec(compile(text, filename, "exec"), namespace)
    # Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
    counts = re.findall(r"\b(?:tiles|chunks|span|chunk_rows|size\d+)\b", text.partition("\n")[0])
    return triton.jit(namespace[name], do_not_specialize=counts)
