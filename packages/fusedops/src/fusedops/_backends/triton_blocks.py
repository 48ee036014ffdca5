"""What a Triton kernel is compiled for beside its program: the size of its blocks, and how its rows align."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from .._compiler.expression import ALL, Address
from .._compiler.program import Program
from .grid import Grid

_BLOCK_ELEMENTS = 2048
_LOOP_COLUMNS = 4096
_FEWEST_COLUMNS = 256
MOST_WARPS = 16
# A task may have 64K registers, and each of its threads 255. A sixth is left for addresses and masks.
_TASK_REGISTERS, _WARP_REGISTERS = 54_000, 6_750


class Blocks(NamedTuple):
    """How much of a task is in registers at once."""

    rows: int
    domains: tuple[tuple[str, int], ...]  # each with its columns
    warps: int
    looped: bool  # rows are too wide for registers, so each sweep reads them again

    @property
    def widest(self) -> int:
        return max((columns for _, columns in self.domains), default=1)

    def cut(self, limit: int) -> Blocks:
        return self._replace(domains=tuple((domain, min(columns, limit)) for domain, columns in self.domains))

    def smaller(self, program: Program) -> Blocks | None:
        """The next best blocks that ask less of each thread, if there are any."""
        if self.rows > 1:
            return self._replace(rows=self.rows // 2)
        if self.looped or program.is_elementwise:
            return self.cut(self.widest // 2) if self.widest > _FEWEST_COLUMNS else None
        if self.warps < min(self.widest // 256, MOST_WARPS):
            return self._replace(warps=2 * self.warps)
        return self.cut(_LOOP_COLUMNS)._replace(warps=min(self.warps, 8), looped=True)

    def may_fit(self, program: Program) -> bool:
        """A guess: a column takes registers for its loads and its sums over rows, and three to work in."""
        held = [*program.loads, *(store.address for store in program.stores if store.accumulate)]
        words = [(each.part, min(_itemsize(each), 4) / 4) for each in held if each.part]
        needs = [
            columns * (3 + sum(size * (1 + part.paired) for part, size in words if part.domain == domain))
            for domain, columns in self.domains
        ]
        # A loop is over one domain at a time.
        registers = self.rows * (max(needs, default=0) if self.looped else sum(needs))
        return registers <= min(_TASK_REGISTERS, self.warps * _WARP_REGISTERS)


def _itemsize(address: Address) -> int:
    dtype: torch.dtype = getattr(torch, address.dtype)
    return dtype.itemsize


def blocks_for(program: Program, grid: Grid) -> Blocks:
    widths = program.widths(grid.width, grid.half).items()
    return _blocks(
        program, tuple([(domain, 1 << max(width - 1, 0).bit_length()) for domain, width in widths])
    )


@functools.lru_cache(4096)
def _blocks(program: Program, domains: tuple[tuple[str, int], ...]) -> Blocks:
    used = {step.domain for step in program.steps}
    blocks = Blocks(1, tuple(each for each in domains if each[0] in used), 1, looped=False)
    if program.is_elementwise:
        blocks = blocks.cut(_BLOCK_ELEMENTS // 2)
    rows = max(_BLOCK_ELEMENTS // blocks.widest, 1)
    blocks = blocks._replace(rows=rows, warps=min(rows * blocks.widest // 512, MOST_WARPS))
    while not blocks.may_fit(program) and (smaller := blocks.smaller(program)):
        blocks = smaller
    return blocks


class Alignment(NamedTuple):
    """What divides a grid's numbers. Triton moves 16 bytes at a time only where it can prove that it may."""

    unit: int  # so many columns are 16 bytes or more in every tensor
    width: int
    half: int  # 0 if there is none
    strides: tuple[tuple[int, ...], ...]  # for each tensor, with its chunks' stride last; 0 for a stride of 0
    peeled: tuple[str, ...]  # tensors whose rows are not whole units, but all start as far into one


def alignment_of(program: Program, grid: Grid) -> Alignment:
    unit, vectors = _vectors(program)
    multiples = [
        tuple([stride and math.gcd(stride, unit if name in vectors else 1) for stride in (*strides, chunk)])
        for name, strides, chunk in zip(program.tensors, grid.strides, grid.chunk_strides, strict=True)
    ]
    width, half = math.gcd(grid.width, unit), grid.half and math.gcd(grid.half, unit)
    peeled = _peeled(program, grid) if width < unit and grid.width > _FEWEST_COLUMNS else ()
    return Alignment(unit, width, half, tuple(multiples), peeled)


@functools.lru_cache(1024)
def _vectors(program: Program) -> tuple[int, frozenset[str]]:
    """The unit, and the tensors that have more than one number a row."""
    vectors = [address for address in program.addresses if address.part]
    itemsize = min(map(_itemsize, vectors), default=16)
    return 16 // itemsize, frozenset(address.name for address in vectors)


def _peeled(program: Program, grid: Grid) -> tuple[str, ...]:
    if any(address.part not in (None, ALL) for address in program.addresses):
        return ()
    unit, vectors = _vectors(program)
    rows = {name: each for name, each in zip(program.tensors, grid.strides, strict=True) if name in vectors}
    # Follow a tensor that changes from row to row, since the others stay in the cache.
    leader = max(rows.values(), key=lambda strides: sum(map(bool, strides)), default=[])
    summed = {store.address.name for store in program.stores if store.accumulate}
    return tuple(
        name
        for name, strides in rows.items()
        if name not in summed and all((a - b) % unit == 0 for a, b in zip(strides, leader, strict=True))
    )
