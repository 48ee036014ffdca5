"""The registered fusions, and the declarative way to write one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .op import PASS_METHODS, BasicOperation, FusedOperation, FusibleOperation

FusionFunction = Callable[[list[FusibleOperation]], Sequence[FusibleOperation]]
OpTypes = type[BasicOperation] | tuple[type[BasicOperation], ...]


class Fusions(NamedTuple):
    joint: tuple[FusionFunction, ...] = ()
    forward: tuple[FusionFunction, ...] = ()
    backward: tuple[FusionFunction, ...] = ()


# Replaced and never edited, so that a plan can tell by identity whether it is out of date.
_fusions = Fusions()


def registered() -> Fusions:
    return _fusions


@dataclass(frozen=True)
class Registration:
    """Takes a fusion out again: call `remove()`, or use it in a `with` statement."""

    kind: str
    function: FusionFunction

    def remove(self) -> None:
        _replace(self.kind, [other for other in getattr(_fusions, self.kind) if other is not self.function])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _replace(kind: str, functions: Sequence[FusionFunction]) -> None:
    global _fusions
    _fusions = _fusions._replace(**{kind: tuple(functions)})


def _register(kind: str, function: FusionFunction, prepend: bool) -> Registration:
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"a fusion is a Pattern or a function of a list of operations, not {function!r}")
    others = getattr(_fusions, kind)
    _replace(kind, (function, *others) if prepend else (*others, function))
    return Registration(kind, function)


def register_forward_fusion(op_fusion_func: FusionFunction, prepend: bool = False) -> Registration:
    """Add a fusion of forward passes. It must fill each context as the basic operation would.

    Args:
        op_fusion_func: A `Pattern`, or any function that takes a list of operations and returns it
            with some neighbours replaced by a `FusedOperation` of them.
        prepend: Try it before the fusions registered so far, the built-in ones included.
    """
    return _register("forward", op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: FusionFunction, prepend: bool = False) -> Registration:
    """Add a fusion of backward passes. It finds each context as the basic operation left it."""
    return _register("backward", op_fusion_func, prepend)


def register_forward_backward_fusion(op_fusion_func: FusionFunction, prepend: bool = False) -> Registration:
    """Add a fusion of both passes, free to save what it likes. These are tried before all others."""
    return _register("joint", op_fusion_func, prepend)


@dataclass(frozen=True)
class Pattern:
    """A fusion given by the types of neighbouring operations and a condition.

    Args:
        types: A type, or a tuple of alternatives, per basic operation. A subclass that overrides a
            pass computes something else, and does not match.
        fused: Called with the list of matched operations; usually a `FusedOperation` subclass.
        when: Called with the matched operations, once per plan. A false result leaves them alone.
    """

    types: Sequence[OpTypes]
    fused: Callable[[list[Any]], FusedOperation]
    when: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        if not self.types:
            raise ValueError("a Pattern needs at least one operation type")
        for kind in (kind for entry in self.types for kind in _alternatives(entry)):
            if not (isinstance(kind, type) and issubclass(kind, BasicOperation)):
                raise TypeError(
                    f"a Pattern lists basic operation types (Linear is BasicLinear, Bias), not {kind!r}"
                )

    def __call__(self, ops: list[FusibleOperation]) -> list[FusibleOperation]:
        result: list[FusibleOperation] = []
        position = 0
        while position < len(ops):
            window = ops[position : position + len(self.types)]
            matched = self._matches(window)
            result.append(self.fused(window) if matched else window[0])
            position += len(window) if matched else 1
        return result

    def _matches(self, window: list[Any]) -> bool:
        return (
            len(window) == len(self.types)
            and all(map(_behaves_as, window, self.types))
            and not encloses_skip(window)
            and (self.when is None or self.when(*window))
        )


def encloses_skip(ops: Sequence[BasicOperation]) -> bool:
    """Whether a Residual starts and ends within `ops`: their fusion would need its own output."""
    opened = False
    for op in ops:
        if op.is_skip_end:
            if opened and op.num_extra_inputs:
                return True
            opened = op.num_extra_outputs > 0
    return False


def _alternatives(types: OpTypes) -> tuple[type[BasicOperation], ...]:
    return types if isinstance(types, tuple) else (types,)


def _behaves_as(op: FusibleOperation, types: OpTypes) -> bool:
    return any(
        isinstance(op, kind) and all(getattr(type(op), name) is getattr(kind, name) for name in PASS_METHODS)
        for kind in _alternatives(types)
    )
