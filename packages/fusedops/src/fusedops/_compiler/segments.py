"""Rows that are sliced, concatenated or interleaved, as segments that a kernel can loop over.

A cut is moved down through elementwise steps until it reaches the loads, where it is only an offset.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .expression import (
    WIDTH,
    Part,
    Value,
    apply,
    as_value,
    fixed,
    in_order,
    load,
    pair,
    spread,
    unpair,
    where,
    width_of,
)
from .rows import ArgumentError

_PADDING = as_value(0.0)
_NESTED_PAIRS = (
    "fusedops.jit: the formula or its derivative takes pairs of columns from pairs, which is not fused"
)


def cut(row: Value, start: int, length: int, step: int = 1) -> Value:
    return Value("slice", (row,), (start, step), fixed(length))


def concatenated(pieces: Sequence[Value]) -> Value:
    widths = [width_of(piece.domain) for piece in pieces]
    places = list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))
    return Value("cat", tuple(spread(piece, fixed(1)) for piece in pieces), places, fixed(sum(widths)))


def interleaved(first: Value, second: Value) -> Value:
    count = width_of(first.domain)
    return Value("zip", (spread(first, fixed(1)), spread(second, fixed(1))), count, fixed(2 * count))


def padded(piece: Value, domain: str | None, start: int, step: int) -> Value:
    """The inverse of `cut`, with zeros in the other columns."""
    width = width_of(domain)
    if step == 2:
        members = piece, spread(_PADDING, fixed(width_of(piece.domain)))
        piece, start = interleaved(*members[:: -1 if start % 2 else 1]), start - start % 2
        piece = cut(piece, 0, min(width_of(piece.domain), width - start))
    after = width - start - width_of(piece.domain)
    return concatenated([spread(_PADDING, fixed(start)), piece, spread(_PADDING, fixed(after))])


def as_whole_rows(values: Sequence[Value], operands: Mapping[str, Value]) -> list[Value]:
    """For a formula whose rows are uncut and equally wide. Its program then suits any width."""
    done: dict[Value, Value] = {}
    for node in in_order(values):
        args = [done[arg] for arg in node.args]
        if node.op in ("load", "option"):
            done[node] = operands[node.attr]
        elif node.op == "count":
            done[node] = WIDTH if node.attr else as_value(1.0)
        elif node.op == "spread":
            done[node] = spread(args[0], "all")
        elif node.op in ("sum", "max"):
            done[node] = Value(node.op, tuple(args), node.attr) if node.args[0].domain else args[0]
        else:
            done[node] = apply(node.op, *args, attr=node.attr)
    return [done[value] for value in values]


def as_segments(values: Sequence[Value], operands: Mapping[str, Value]) -> list[Value]:
    """For any formula. The widths become part of its program."""
    cutter = _Cutter(operands)
    for node in in_order(values):
        if node.domain is None:
            cutter.numbers[node] = cutter.number(node)
    return [cutter.stored(value) if value.domain else cutter.numbers[value] for value in values]


class _Stretch(NamedTuple):
    row: Value
    start: int
    length: int
    step: int


class _SeamError(Exception):
    """A stretch crosses from one piece to the next, after so many of its columns."""


class _PairsError(Exception):
    """A stretch alternates between two rows."""


class _Cutter:
    def __init__(self, operands: Mapping[str, Value]) -> None:
        self.operands = operands
        self.numbers: dict[Value, Value] = {}
        self.taken: dict[_Stretch, Value] = {}

    def number(self, node: Value) -> Value:
        if node.op in ("load", "option"):
            operand = self.operands[node.attr]
            operand = operand.args[0] if operand.op == "spread" else operand
            return load(operand.attr._replace(part=None)) if node.op == "load" else operand
        if node.op == "count":
            return as_value(width_of(node.attr))
        if node.op not in ("sum", "max"):
            args = tuple(self.numbers[arg] for arg in node.args)
            return Value(node.op, args, node.attr) if args else node
        if node.args[0].domain is None:
            return self.numbers[node.args[0]]
        rows = (member for _, members in self.segments(node.args[0]) for member in members)
        combine = operator.add if node.op == "sum" else lambda a, b: where(a < b, b, a)
        return functools.reduce(combine, (Value(node.op, (row,), node.attr) for row in rows))

    def stored(self, row: Value) -> Value:
        parts, values = [], []
        for start, members in self.segments(row):
            assert members[0].domain
            parts.append(Part(members[0].domain, paired=len(members) == 2, offset=start))
            values.append(pair(*members) if len(members) == 2 else members[0])
        return Value("segments", tuple(values), parts, "all")

    def segments(self, row: Value) -> list[tuple[int, list[Value]]]:
        """Where each starts, and its values: one, or the first and second members of its pairs."""
        found: list[tuple[int, list[Value]]] = []
        start, width = 0, width_of(row.domain)
        length, step = width, 1
        while start < width or not found:
            try:
                members = [self.take(_Stretch(row, start + i, length, step)) for i in range(step)]
            except _SeamError as seam:
                length = seam.args[0]
            except _PairsError:
                if step == 2:
                    raise ArgumentError(_NESTED_PAIRS) from None
                length, step = length // 2, 2
            else:
                found.append((start, members))
                start += length * step
                length, step = width - start, 1
        return found

    def take(self, whole: _Stretch) -> Value:
        for stretch in in_order([whole], self.sources, self.taken):
            self.taken[stretch] = self.build(stretch, [self.taken[each] for each in self.sources(stretch)])
        return self.taken[whole]

    def sources(self, stretch: _Stretch) -> list[_Stretch]:
        row, start, length, step = stretch
        if row.domain is None or row.op == "spread":
            return []
        if row.op == "slice":
            return [_Stretch(row.args[0], row.attr[0] + start * row.attr[1], length, step * row.attr[1])]
        if row.op == "zip":
            if step % 2 and length > 1:
                raise _PairsError
            return [_Stretch(row.args[start % 2], start // 2, length, step // 2 or 1)]
        if row.op == "cat":
            for piece, (first, width) in zip(row.args, row.attr, strict=True):
                if start < first + width:
                    if start + (length - 1) * step >= first + width:
                        raise _SeamError(-(-(first + width - start) // step))
                    return [_Stretch(piece, start - first, length, step)]
            return [_Stretch(spread(_PADDING, fixed(0)), 0, 0, 1)]
        return [stretch._replace(row=arg) for arg in row.args]

    def build(self, stretch: _Stretch, args: list[Value]) -> Value:
        row, domain = stretch.row, fixed(stretch.length)
        if row.domain is None:
            return self.numbers[row]
        if row.op == "spread":
            return spread(self.numbers.get(row.args[0], _PADDING), domain)
        if row.op == "load":
            return self.loaded(stretch)
        if row.op == "add":
            args = [arg for arg in args if arg.args != (_PADDING,)] or args[:1]
            return spread(functools.reduce(operator.add, args), domain)
        is_moved = row.op in ("slice", "cat", "zip")
        return spread(args[0] if is_moved else apply(row.op, *args, attr=row.attr), domain)

    def loaded(self, stretch: _Stretch) -> Value:
        row, start, length, step = stretch
        operand, domain = self.operands[row.attr], fixed(length)
        if operand.op == "spread":
            return spread(operand.args[0], domain)
        if step == 1 or length <= 1:
            return load(operand.attr._replace(part=Part(domain, offset=start)))
        if step > 2:
            raise ArgumentError(_NESTED_PAIRS)
        offset = start - start % 2
        if offset + 2 * length > width_of(row.domain):  # The last column has no partner.
            raise _SeamError(length - 1)
        return unpair(load(operand.attr._replace(part=Part(domain, paired=True, offset=offset))))[start % 2]
