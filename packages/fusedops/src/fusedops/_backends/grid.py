"""The walk over a call's rows: as few dimensions as the strides allow, cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    """A task takes one tile of columns from one chunk of rows. No chunk crosses from one span to the next."""

    sizes: list[int]  # outermost first, without the columns
    strides: list[list[int]]  # for each tensor, in elements
    chunk_strides: list[int]  # for each tensor; not zero where chunks have their own partial sums
    width: int
    half: int
    span: int
    chunk_rows: int = 1
    tile: int = 1

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def chunks(self) -> int:
        """Chunks in one span."""
        return -(-self.span // self.chunk_rows)

    @property
    def tiles(self) -> int:
        return -(-self.width // self.tile)

    @property
    def tasks(self) -> int:
        return self.rows // self.span * self.chunks * self.tiles


def coalesce(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Merge neighbouring dimensions that every tensor crosses at one stride. At least one is left."""
    merged: list[tuple[int, list[int]]] = []
    for dim, size in enumerate(sizes):
        steps = [tensor[dim] for tensor in strides]
        if merged and merged[-1][1] == [step * size for step in steps]:
            merged[-1] = merged[-1][0] * size, steps
        elif size != 1:
            merged.append((size, steps))
    merged = merged or [(1, [0] * len(strides))]
    return [size for size, _ in merged], [[steps[i] for _, steps in merged] for i in range(len(strides))]
