"""Writes a straight-line Python function by watching code that works on integers.

A `Size` has its value in the call that is being planned, and a formula for its value in any other. Arithmetic
extends the formula. A comparison answers for this call, and adds a guard that later calls must answer alike.
So the function does what planning afresh would have done, or returns None.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

Polynomial = dict[tuple[str, ...], int]  # the coefficient of each product of variables

_TESTS = {"==": operator.eq, "<": operator.lt, ">": operator.gt}
_OPPOSITES = {"==": "!=", "<": ">=", ">": "<="}


class Script:
    """A function of one tuple, `args`. All of its guards come before any of its work."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._guards: dict[str, None] = {}  # in order, and with the assignments that they need
        self._work: list[str] = []
        self._globals: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._least: dict[str, int] = {}

    def constant(self, value: Any, name: str = "") -> str:
        self._globals[name := name or f"k{len(self._globals)}"] = value
        return name

    def prepare(self, line: str) -> None:
        """Add a line among the guards. It must have no effect."""
        self._guards[line] = None

    def require(self, condition: str) -> None:
        self.prepare(f"if not ({condition}): return None")

    def do(self, line: str) -> None:
        self._work.append(line)

    def variable(self, source: str) -> str:
        """A name for the value of an expression, which is computed once."""
        if source.isidentifier():
            return source
        if source not in self._variables:
            self._variables[source] = f"v{len(self._variables)}"
            self.prepare(f"{self._variables[source]} = {source}")
        return self._variables[source]

    def size(self, source: str, value: int, least: int | None = None) -> int:
        """The integer that `source` gives: `value` now, and never less than `least`."""
        name = self.variable(source)
        if least is not None:
            self.require(f"{name} >= {least}")
            self._least[name] = least
        return _size(self, value, {(name,): 1})

    def compare(self, left: int, test: str, right: int) -> bool:
        result: bool = _TESTS[test](int(left), int(right))
        difference = _terms(left - right)
        if difference and not self._is_positive(difference) and not self._is_positive(_terms(right - left)):
            self.require(f"{left!r} {test if result else _OPPOSITES[test]} {right!r}")
        return result

    def function(self) -> Callable[[Sequence[Any]], Any]:
        source = "\n    ".join(["def launch(args):", *self._guards, *self._work])
        exec(_compiled(source, f"<fusedops {self._name}>"), self._globals)
        return self._globals.pop("launch")

    def _is_positive(self, terms: Polynomial) -> bool:
        """Whether the variables' lower bounds prove it."""
        rises = all(factor > 0 and name in self._least for names, factor in terms.items() for name in names)
        return rises and sum(f * math.prod(map(self._least.__getitem__, n)) for n, f in terms.items()) > 0


@functools.lru_cache(1024)
def _compiled(source: str, filename: str) -> CodeType:
    return compile(source, filename, "exec")


class Size(int):
    """An integer that differs from call to call. `repr` gives its variable, and `int` its value now."""

    script: Script
    terms: Polynomial

    def __repr__(self) -> str:
        products = [
            "*".join([*([str(factor)] if factor != 1 or not names else []), *names])
            for names, factor in sorted(self.terms.items())
        ]
        return self.script.variable(" + ".join(products))

    def __add__(self, other: int) -> int:
        terms = dict(self.terms)
        for names, factor in _terms(other).items():
            terms[names] = terms.get(names, 0) + factor
        return _size(self.script, int(self) + int(other), terms)

    def __mul__(self, other: int) -> int:
        terms: Polynomial = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            names = tuple(sorted(left + right))
            terms[names] = terms.get(names, 0) + a * b
        return _size(self.script, int(self) * int(other), terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return self.script.size(f"{self!r} // {other!r}", int(self) // int(other))

    def __rfloordiv__(self, other: int) -> int:
        return self.script.size(f"{other!r} // {self!r}", int(other) // int(self))

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and self.script.compare(self, "==", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return self.script.compare(self, "<", other)

    def __gt__(self, other: int) -> bool:
        return self.script.compare(self, ">", other)

    def __le__(self, other: int) -> bool:
        return not self > other

    def __ge__(self, other: int) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = None  # type: ignore[assignment]  # A cache would keep this call's value.


def _terms(number: int) -> Polynomial:
    return number.terms if isinstance(number, Size) else {(): number} if number else {}


def _size(script: Script, value: int, terms: Polynomial) -> int:
    terms = {names: factor for names, factor in terms.items() if factor}
    if not any(terms):
        return value
    size = Size(value)
    size.script, size.terms = script, terms
    return size
