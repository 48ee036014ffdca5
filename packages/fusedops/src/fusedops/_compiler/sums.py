"""Sums over a row, arranged to need few sweeps."""

from __future__ import annotations

import functools
import operator

from .expression import Value, as_value, in_order
from .norm import times

Term = tuple[Value | None, Value | None]  # a row's number times columns; None stands for 1

_MAX_NESTING, _MAX_TERMS = 6, 4


def row_sum(row: Value) -> Value:
    """The sum of `n * v`, where the number `n` is known only after a sweep, is `n` times that of `v`."""
    if row.domain is None:
        return row
    count = Value("count", attr=row.domain)
    totals = (times(v.sum() if v else count, n) for n, v in _terms(row, _MAX_NESTING))
    return min(row.sum(), functools.reduce(operator.add, totals), key=_sweeps)


def _sweeps(value: Value) -> int:
    before: dict[Value, int] = {}
    for node in in_order([value]):
        before[node] = max((before[arg] for arg in node.args), default=0) + (node.op in ("sum", "max"))
    return before[value]


def _terms(row: Value, nesting: int) -> list[Term]:
    if row.domain is None or row.op == "spread":
        return [(row.args[0] if row.domain else row, None)]
    if not nesting or row.op not in ("add", "sub", "neg", "mul", "div"):
        return [(None, row)]
    first, *others = (_terms(arg, nesting - 1) for arg in row.args)
    negated: list[Term] = [(-(n or as_value(1.0)), v) for n, v in (others[0] if others else first)]
    terms: list[Term] = [(None, row)]
    if row.op == "neg":
        terms = negated
    elif row.op == "mul":
        terms = [(_product(m, n), _product(u, v)) for m, u in first for n, v in others[0]]
    elif row.op == "div" and row.args[1].domain is None:
        terms = [((n or as_value(1.0)) / row.args[1], v) for n, v in first]
    # A row less its mean stays whole: the two sums would cancel.
    elif row.op != "div" and all(v for _, v in first + others[0]):
        terms = first + (others[0] if row.op == "add" else negated)
    return terms if len(terms) <= _MAX_TERMS else [(None, row)]


def _product(a: Value | None, b: Value | None) -> Value | None:
    return times(a, b) if a else b
