"""Which costly steps a back end should keep a row of, in place of computing them again."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from .expression import in_order
from .program import REDUCTIONS, Program, Sweep

_COSTLY = ("exponent", "significand", "sin", "cos")  # the marks of exponentials, logarithms and sines
_MAX_STEPS = 6


class Reuse(NamedTuple):
    across_rows: tuple[int, ...] = ()  # they follow from weights alone
    across_sweeps: tuple[int, ...] = ()


@functools.lru_cache(1024)
def reuse_in(program: Program) -> Reuse:
    steps, kept = program.steps, list[int]()

    def operands(index: int) -> tuple[int, ...]:
        return steps[index].args if steps[index].domain and index not in kept else ()

    def is_worth_keeping(index: int) -> bool:
        below = (steps[each] for each in in_order([index], operands, kept))
        return _is_float(program, index) and any(step.domain and step.op in _COSTLY for step in below)

    def keep_outermost(sweep: Sweep, candidates: set[int]) -> Iterable[int]:
        """Gives the steps that the sweep then computes."""

        def visit(index: int) -> tuple[int, ...]:
            if index in candidates and len(kept) < _MAX_STEPS and is_worth_keeping(index):
                kept.append(index)
            return operands(index)

        roots = [steps[each].args[0] for each in sweep.reductions] + [store.step for store in sweep.stores]
        return list(in_order(roots, visit))

    shared: set[int] = set()
    for index, step in enumerate(steps):
        if step.attr.is_shared if step.op == "load" else step.op not in REDUCTIONS and shared >= {*step.args}:
            shared.add(index)
    for sweep in program.sweeps():
        keep_outermost(sweep, shared)
    count, earlier = len(kept), set[int]()
    for sweep in program.sweeps():
        earlier.update(keep_outermost(sweep, earlier))
    return Reuse(tuple(kept[:count]), tuple(kept[count:]))


def _is_float(program: Program, index: int) -> bool:
    while program.steps[index].op == "where":
        index = program.steps[index].args[1]
    return program.steps[index].op not in ("lt", "le", "eq", "pair")
