"""A formula's graph as a flat program, without repeated or unused steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .expression import (
    HIGH,
    LOW,
    PAIRS,
    REST,
    Address,
    Part,
    Value,
    as_value,
    bounded_exp,
    in_order,
    pair,
    spread,
    width_of,
)

REDUCTIONS = ("sum", "max", "running_sum_exp")

Expansions = Mapping[str, Callable[..., Value]]


class Step(NamedTuple):
    op: str
    args: tuple[int, ...]
    attr: Any
    domain: str | None
    level: int  # how many sweeps over the row must come first


class Store(NamedTuple):
    address: Address
    step: int
    accumulate: bool  # add to what earlier rows of the chunk left


class Sweep(NamedTuple):
    """One loop over a domain, and the row's numbers that can be computed before it."""

    numbers: list[int]
    domain: str | None  # None after the last loop, where the row's own results are stored
    reductions: list[int]
    stores: list[Store]


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.stores))

    @cached_property
    def ops(self) -> set[str]:
        return {step.op for step in self.steps}

    @cached_property
    def loads(self) -> list[Address]:
        return [step.attr for step in self.steps if step.op == "load"]

    @cached_property
    def addresses(self) -> list[Address]:
        return [*self.loads, *(store.address for store in self.stores)]

    @cached_property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(address.name for address in self.loads))

    @cached_property
    def tensors(self) -> list[str]:
        """Names in the order that a kernel takes them: inputs, then outputs."""
        return list(dict.fromkeys(address.name for address in self.addresses))

    @cached_property
    def dtypes(self) -> list[str]:
        return list({address.name: address.dtype for address in self.addresses}.values())

    @cached_property
    def options(self) -> list[str]:
        return [step.attr for step in self.steps if step.op == "option"]

    @cached_property
    def accumulates(self) -> bool:
        return any(store.accumulate for store in self.stores)

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether a row may be cut at any column."""
        return all(
            step.domain in (None, "all") and step.op not in (*REDUCTIONS, "is_column", "width")
            for step in self.steps
        )

    @cached_property
    def fixed_widths(self) -> dict[str, int]:
        """The domains whose widths are part of the program."""
        domains = (step.domain for step in self.steps if step.domain not in (None, "all", "half", "rest"))
        return {domain: width_of(domain) for domain in domains if domain}

    def widths(self, width: int, half: int) -> dict[str, int]:
        """The columns of every domain, in a row of this width that starts with `half` pairs."""
        return {"all": width, "half": half, "rest": width - 2 * half, **self.fixed_widths}

    def sweeps(self) -> Iterator[Sweep]:
        loops: dict[tuple[int, str | None], Sweep] = {}

        def loop_of(index: int) -> Sweep:
            step = self.steps[index]
            level = step.level if step.domain else len(self.steps)
            return loops.setdefault((level, step.domain), Sweep([], step.domain, [], []))

        numbers = {}
        for index, step in enumerate(self.steps):
            if step.op in REDUCTIONS:
                loop_of(step.args[0]).reductions.append(index)
            elif step.domain is None:
                numbers[index] = step.level
        for store in self.stores:
            loop_of(store.step).stores.append(store)
        for (level, _), sweep in sorted(loops.items(), key=lambda item: item[0][0]):
            sweep.numbers.extend(index for index in numbers if numbers[index] <= level)
            for index in sweep.numbers:
                del numbers[index]
            yield sweep


class Result(NamedTuple):
    """A formula's value and the tensor that it goes to."""

    address: Address
    value: Value | float
    accumulate: bool = False

    def pieces(self) -> list[tuple[Part | None, Value]]:
        value, part = as_value(self.value), self.address.part
        if part is None:
            # The gradient of an operand that was broadcast along the row.
            return [(None, value.sum() if value.domain else value)]
        if value.op == "segments":
            return list(zip(value.attr, value.args, strict=True))
        if value.op != "join":
            return [(part, spread(value, part.domain))]
        first, second, rest = value.args
        if value.attr:
            return [(PAIRS, pair(first, second)), (REST, rest)]
        return [(LOW, first), (HIGH, second), (REST, rest)]


def flatten(results: list[Result], *, has_rest: bool, expansions: Expansions) -> Program:
    """List the steps that the results need. `expansions` spells out functions that a back end lacks."""
    expansions = {"sum_exp": lambda row, peak: bounded_exp(row - peak).sum(), **expansions}
    steps: list[Step] = []
    by_value: dict[Value, int] = {}
    by_content: dict[Step, int] = {}

    def is_empty(value: Value) -> bool:
        return value.op == "sum" and value.args[0].domain == "rest" and not has_rest

    def visit(value: Value) -> int:
        for node in in_order([value], lambda node: () if is_empty(node) else node.args, by_value):
            by_value[node] = add(node)
        return by_value[value]

    def add(value: Value) -> int:
        if value.op in expansions:
            return visit(expansions[value.op](*value.args))
        if is_empty(value):
            return visit(as_value(0.0))
        args = tuple(by_value[arg] for arg in value.args)
        level = max((steps[arg].level for arg in args), default=0) + (value.op in REDUCTIONS)
        step = Step(value.op, args, value.attr, value.domain, level)
        if step not in by_content:
            by_content[step] = len(steps)
            steps.append(step)
        return by_content[step]

    stores = tuple(
        Store(result.address._replace(part=part), visit(value), result.accumulate)
        for result in results
        for part, value in result.pieces()
        if has_rest or part != REST
    )
    return Program(tuple(steps), stores)
