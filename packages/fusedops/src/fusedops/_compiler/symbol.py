"""What a user's function gets in place of its tensors, their sizes and its float arguments.

Each carries Python source that finds the real thing among a call's arguments, `a`. Whatever the function
learns of a value becomes a guard, and the trace serves only calls that pass all of its guards.
"""

from __future__ import annotations

import dataclasses
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .expression import Value, as_value, fixed, in_order
from .rows import ArgumentError
from .rules import ACROSS_COLUMNS

_LIBRARIES = tuple(
    str(Path(file).parents[up] / "_")[:-1] for file, up in ((__file__, 1), (torch.__file__, 0))
)


def refusal(problem: str) -> ArgumentError:
    """An error that names the line of the user's that is being traced."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return ArgumentError(f"fusedops.jit: {problem} ({frame.f_code.co_filename}, line {frame.f_lineno})")


class Recording:
    """What one trace has found, beside its graph."""

    def __init__(self, device: torch.device, *, folds_numbers: bool = False) -> None:
        self.device = device
        self.guards: dict[str, None] = {}
        self.widths: set[str] = set()  # the source of each that has shaped the graph
        self.operations = 0
        self.has_float64 = False
        self._folds_numbers = folds_numbers

    def number(self, number: Any) -> Value:
        """Numbers are read at run time, so that one that changes needs no new kernel."""
        if self._folds_numbers:
            return as_value(number)
        return Value("option", attr=number.source if type(number) is Number else repr(float(number)))


class _Watched:
    """A number that adds a guard when it is looked at."""

    def __init__(self, recording: Recording, source: str, value: Any) -> None:
        self.recording, self.source, self.value = recording, source, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for the user's `isinstance`

    def read(self) -> Any:
        # Among floats, NaN is unequal to itself and the two zeros are equal.
        is_odd = isinstance(self.value, float) and (not self.value or self.value != self.value)
        guard = f"repr({self.source}) == '{self.value}'" if is_odd else f"{self.source} == {self.value}"
        self.recording.guards[guard] = None
        return self.value

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.read(), name)


def plain(number: Any) -> Any:
    return number.read() if issubclass(type(number), _Watched) else number


def _reading(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        if any(isinstance(arg, torch.Tensor) for arg in args):
            return NotImplemented
        return function(*map(plain, args[::-1] if swap else args))

    return method


for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "index"]:
    setattr(_Watched, f"__{_name}__", _reading(getattr(operator, _name)))
for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
    setattr(_Watched, f"__{_name}__", _reading(getattr(operator, _name)))
    setattr(_Watched, f"__r{_name}__", _reading(getattr(operator, _name), swap=True))
for _builtin in bool, int, float, hash, round, repr, format:
    setattr(_Watched, f"__{_builtin.__name__}__", _reading(_builtin))


class Size(_Watched):
    """The size of a dimension."""


class Number(_Watched):
    """A float argument, or arithmetic on such arguments."""

    def __neg__(self) -> Any:
        return self * -1.0  # type: ignore[operator]

    @classmethod
    def __torch_function__(cls, *args: Any) -> Any:
        return NotImplemented  # Having the method lets it through PyTorch's argument parser.


def _arithmetic(name: str, sign: str, *, swap: bool = False) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        second: Any = other
        if type(second) is not Number:
            second = Number(self.recording, repr(float(second)), float(second))
        a, b = (second, self) if swap else (self, second)
        return Number(
            self.recording, f"(({a.source}) {sign} ({b.source}))", getattr(operator, name)(a.value, b.value)
        )

    return method


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}.items():
    setattr(Number, f"__{_name}__", _arithmetic(_name, _sign))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, _sign, swap=True))


def peek(size: Any) -> int:
    """A size, without a guard."""
    return size.value if type(size) is Size else size


def are_equal(a: Any, b: Any) -> bool:
    """If so, they must stay equal, but may change together."""
    sources = [size.source if type(size) is Size else str(size) for size in (a, b)]
    if peek(a) == peek(b) and sources[0] != sources[1]:
        (a if type(a) is Size else b).recording.guards[" == ".join(sources)] = None
    return peek(a) == peek(b)


def broadcast(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    missing = len(a) - len(b)
    sizes = []
    for m, n in zip((1,) * -missing + tuple(a), (1,) * missing + tuple(b), strict=True):
        if peek(m) != peek(n) and 1 not in (peek(m), peek(n)):
            raise refusal(f"shapes {tuple(map(peek, a))} and {tuple(map(peek, b))} do not broadcast")
        size = n if peek(m) == 1 and (peek(n) != 1 or type(n) is Size) else m
        if type(m) is type(n) is Size and m.source != n.source:
            size = Size(m.recording, f"broadcast({m.source}, {n.source})", peek(size))
        elif Size in (type(m), type(n)) and type(size) is not Size:
            plain(m), plain(n)
        sizes.append(size)
    return tuple(sizes)


class Operand(NamedTuple):
    """A tensor argument, or a view of one with more dimensions of size 1."""

    source: str
    position: int
    dtype: torch.dtype
    rank: int
    width: int | None  # None if its last dimension is not the argument's


@dataclasses.dataclass
class Traced:
    """A tensor of the formula. Its last `row_dims` dimensions, which may be none, hold its row."""

    recording: Recording
    value: Value  # a float, or for `torch.bool` a comparison
    dtype: torch.dtype
    sizes: tuple[Any, ...]
    row_dims: int
    is_shared: bool = False  # writing to it in place would also change another tensor

    @property
    def leading(self) -> tuple[Any, ...]:
        return self.sizes[: len(self.sizes) - self.row_dims]

    @property
    def row(self) -> tuple[int, ...]:
        sizes = self.sizes[len(self.sizes) - self.row_dims :]
        self.recording.widths.update(size.source for size in sizes if type(size) is Size)
        return tuple(map(peek, sizes))

    def but(self, **changes: Any) -> Traced:
        result = dataclasses.replace(self, **{"is_shared": False, **changes})
        self.recording.operations += 1
        self.recording.has_float64 |= result.dtype == torch.float64
        return result

    def viewed(self, **changes: Any) -> Traced:
        self.is_shared = True
        return self.but(is_shared=True, **changes)

    def unsqueezed(self, dim: int) -> Traced:
        """Rows are matched by broadcasting, so a new dimension is put into the operands themselves."""
        sizes, after = (*self.sizes[:dim], 1, *self.sizes[dim:]), len(self.leading) - dim + 1
        if after == 1 and not self.row_dims:
            return self.viewed(sizes=sizes, row_dims=1)
        if after < 1 and self.row_dims > 1:
            raise refusal("flatten a row before adding a dimension within it")
        done: dict[Value, Value] = {}
        for node in in_order([self.value]):
            attr = node.attr
            if not after and node.op in ACROSS_COLUMNS:
                raise refusal("a row that was reduced or sliced cannot become a leading dimension")
            if node.op == "load" and attr.rank >= after:
                source, width = f"{attr.source}.unsqueeze({-after - 1})", attr.width if after else None
                attr = attr._replace(source=source, rank=attr.rank + 1, width=width)
            args = tuple(done[arg] for arg in node.args)
            done[node] = Value(node.op, args, attr, node.domain if after else None)
        return self.viewed(value=done[self.value], sizes=sizes)


def domain_of(width: int) -> str | None:
    return None if width == 1 else fixed(width)


def node(op: str, *args: Value, attr: tuple[Any, ...] = ()) -> Value:
    """An operation of `rules` that keeps the width of its operands."""
    return Value(op, args, attr, next((arg.domain for arg in args if arg.domain), None))
