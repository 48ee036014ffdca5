"""The language that formulas are written in: arithmetic on one row, recorded as a graph.

A value is either one number a row, or spans a *domain*: "all" of the columns, one "half" of the
leading pairs, the "rest" after them, or a fixed number of columns, such as "w64".
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

Node = TypeVar("Node")


class Part(NamedTuple):
    """A stretch of a row in memory."""

    domain: str
    halves_before: int = 0
    paired: bool = False
    offset: int = 0  # columns before it, beside the halves


ALL, LOW, HIGH, REST = Part("all"), Part("half"), Part("half", 1), Part("rest", 2)
PAIRS, COMPLEX = Part("half", paired=True), Part("all", paired=True)
FLOAT8 = {"float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15)}  # bits of fraction, and the exponent's bias


def fixed(width: int) -> str:
    """The domain of so many columns."""
    return f"w{width}"


def width_of(domain: str | None) -> int:
    """The columns of a fixed domain."""
    return int(domain[1:]) if domain else 1


def _binary(op: str, *, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Value:
    """One node of the graph."""

    def __init__(
        self, op: str, args: tuple[Value, ...] = (), attr: Any = None, domain: str | None = None
    ) -> None:
        self.op, self.args, self.attr, self.domain = op, args, attr, domain

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def sum(self) -> Value:
        if self.op == "join":
            return functools.reduce(operator.add, (part.sum() for part in self.args))
        return Value("sum", (self,))

    def mean(self) -> Value:
        return self.sum() / (WIDTH if self.domain == "all" else Value("count", attr=self.domain))

    def max(self) -> Value:
        """The row's largest number. It may pass over a NaN."""
        return Value("max", (self,))

    def sum_exp(self, peak: Value) -> Value:
        """The sum of `exp(self - peak)`, where `peak` is the row's largest number."""
        return Value("sum_exp", (self, peak))

    @property
    def dtype(self) -> str:
        """The dtype that an operand has in memory."""
        return self.attr.dtype if self.op == "load" else self.args[0].dtype

    def rounded(self, dtype: str) -> Value:
        """The value that a tensor of this dtype would hold."""
        return apply("round", self, attr=dtype)

    def equals(self, integer: int) -> Value:
        return apply("equals", self, attr=integer)

    def is_in_range(self) -> Value:
        """Whether this integer names a column."""
        return apply("is_in_range", self)

    def is_column(self) -> Value:
        """True in the one column that this integer names."""
        return Value("is_column", (self,), domain="all")


class Address(NamedTuple):
    """What a load reads. With no part, it reads one number a row."""

    name: str
    dtype: str
    part: Part | None
    is_shared: bool = False  # by all rows, as a weight is


WIDTH = Value("width")


def as_value(value: Value | float) -> Value:
    return value if isinstance(value, Value) else Value("constant", attr=float(value))


def load(address: Address) -> Value:
    return Value("load", attr=address, domain=address.part and address.part.domain)


def spread(value: Value, domain: str) -> Value:
    """Repeat a row's number across a domain."""
    return value if value.domain else Value("spread", (value,), domain=domain)


def apply(op: str, *operands: Value | float, attr: Any = None) -> Value:
    """An elementwise operation. On a joined row it acts on each part."""
    args = tuple(map(as_value, operands))
    for arg in args:
        if arg.op == "join":
            parts = zip(*(split(each, interleaved=arg.attr) for each in args), strict=True)
            return join(*(apply(op, *part, attr=attr) for part in parts), interleaved=arg.attr)
    domains = {arg.domain for arg in args} - {None}
    assert len(domains) <= 1, f"{op} mixes the domains {domains}"
    return Value(op, args, attr, domains.pop() if domains else None)


def split(row: Value, *, interleaved: bool = False) -> tuple[Value, ...]:
    """Cut a row into the first members of its pairs, their second members, and the rest."""
    if row.op == "join":
        assert row.attr == interleaved
        return row.args
    if row.domain is None:
        return row, row, row
    if row.op == "spread":
        return tuple(spread(row.args[0], domain) for domain in ("half", "half", "rest"))
    if row.op == "load":
        low, high, pairs, rest = (load(row.attr._replace(part=p)) for p in (LOW, HIGH, PAIRS, REST))
        return (*unpair(pairs), rest) if interleaved else (low, high, rest)
    parts = zip(*(split(arg, interleaved=interleaved) for arg in row.args), strict=True)
    return tuple(apply(row.op, *part, attr=row.attr) for part in parts)


def join(first: Value, second: Value, rest: Value | float = 0.0, *, interleaved: bool = False) -> Value:
    """The inverse of `split`."""
    parts = spread(first, "half"), spread(second, "half"), spread(as_value(rest), "rest")
    return Value("join", parts, interleaved, "all")


def unpair(pairs: Value) -> tuple[Value, Value]:
    """The members of each pair; for complex numbers, the real and imaginary parts."""
    return apply("member", pairs, attr=0), apply("member", pairs, attr=1)


def in_order(
    roots: Iterable[Node],
    inputs: Callable[[Node], Iterable[Node]] = operator.attrgetter("args"),
    known: Container[Node] = (),
) -> Iterator[Node]:
    """What the roots need and is not known, each after its inputs. Python's stack is too short for this."""
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and node not in known:
                seen.add(node)
                stack.append((node, iter(inputs(node))))
                break
        else:
            finished, _ = stack.pop()
            if stack:
                yield finished


def primitive(op: str) -> Callable[..., Value]:
    return functools.partial(apply, op)


pair = primitive("pair")
where = primitive("where")
copysign = primitive("copysign")
sqrt = primitive("sqrt")
equal = primitive("eq")
floor = primitive("floor")
exp = primitive("exp")
bounded_exp = primitive("bounded_exp")  # quicker, for arguments below 89; it may give 0 for a subnormal
expm1 = primitive("expm1")
log1p = primitive("log1p")
log = primitive("log")
tanh = primitive("tanh")
sigmoid = primitive("sigmoid")
normal_cdf = primitive("normal_cdf")
atan2 = primitive("atan2")
