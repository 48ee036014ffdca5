"""The registered fusions, and the declarative way to write one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

from .op import PASS_METHODS, BasicOperation, FusedOperation, FusibleOperation

FusionFunction = Callable[[list[FusibleOperation]], Sequence[FusibleOperation]]
OpTypes = type[BasicOperation] | UnionType | tuple[type[BasicOperation] | None, ...]


class Fusions(NamedTuple):
    joint: tuple[FusionFunction, ...] = ()
    forward: tuple[FusionFunction, ...] = ()
    backward: tuple[FusionFunction, ...] = ()


# `_fusions` is replaced and never edited, so that a plan can tell by identity whether it is out of date.
_built_in = _users = _fusions = Fusions()


def registered() -> Fusions:
    return _fusions


def has_users_fusions() -> bool:
    return any(_users)


def set_built_in(fusions: Fusions) -> None:
    """These come last, or they would leave few neighbours for a user's fusion to match."""
    global _built_in, _fusions
    _built_in = _fusions = fusions


@dataclass(frozen=True)
class Registration:
    """Takes a fusion out again: call `remove()`, or use it in a `with` statement."""

    kind: str
    function: FusionFunction

    def remove(self) -> None:
        _replace(self.kind, [other for other in getattr(_users, self.kind) if other is not self.function])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _replace(kind: str, functions: Sequence[FusionFunction]) -> None:
    global _users, _fusions
    _users = _users._replace(**{kind: tuple(functions)})
    _fusions = Fusions(*(users + built_in for users, built_in in zip(_users, _built_in, strict=True)))


def _register(kind: str, function: FusionFunction, prepend: bool) -> Registration:
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"a fusion is a Pattern or a function of a list of operations, not {function!r}")
    others = getattr(_users, kind)
    _replace(kind, (function, *others) if prepend else (*others, function))
    return Registration(kind, function)


def register_forward_fusion(op_fusion_func: FusionFunction, prepend: bool = False) -> Registration:
    """Add a fusion of forward passes. It must fill each context as the basic operation would.

    Args:
        op_fusion_func: A `Pattern`, or any function that takes a list of operations and returns it
            with some neighbours replaced by a `FusedOperation` of them.
        prepend: Try it before the fusions registered so far. The built-in ones always come last.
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
        types: A type per basic operation. `A | B` or `(A, B)` takes either, and `A | None` is optional,
            though a match then needs two operations. A subclass that overrides a pass computes something
            else, and does not match.
        fused: Called with the list of matched operations; usually a `FusedOperation` subclass.
        when: Called once per plan with an argument for each of `types`, None where an optional one is
            absent. A false result leaves the operations alone.
    """

    types: Sequence[OpTypes]
    fused: Callable[[list[Any]], FusedOperation]
    when: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        if not self.types:
            raise ValueError("a Pattern needs at least one operation type")
        for kind in (kind for entry in self.types for kind in _alternatives(entry)):
            if kind is not NoneType and not (isinstance(kind, type) and issubclass(kind, BasicOperation)):
                raise TypeError(
                    f"a Pattern lists basic operation types (Linear is BasicLinear, Bias), not {kind!r}"
                )

    def __call__(self, ops: list[FusibleOperation]) -> list[FusibleOperation]:
        result: list[FusibleOperation] = []
        position = 0
        while position < len(ops):
            window = next((found for found, obstacle in self.candidates(ops, position) if not obstacle), None)
            result.append(self.fused(window) if window else ops[position])
            position += len(window) if window else 1
        return result

    def candidates(self, ops: Sequence[Any], start: int) -> Iterator[tuple[list[Any], str]]:
        """Each run from `start` that has the right types, longest first, with what stops it, if anything."""
        for match in _assignments(self.types, ops[start : start + len(self.types)]):
            window = [op for op in match if op is not None]
            if len(window) >= min(2, len(self.types)):
                yield window, self._obstacle(match, window)

    def _obstacle(self, match: list[Any], window: list[Any]) -> str:
        for op, types in zip(match, self.types, strict=True):
            if op is not None and not _behaves_as(op, types):
                return f"{op.display_name} overrides a pass"
        if skips_communication(self.fused, window):
            return "it is tensor-parallel"
        if encloses_skip(window):
            return "no fusion can cover a whole Residual"
        if self.when is not None and not self.when(*match):
            return f"the condition of {getattr(self.fused, '__name__', 'a fusion')} is false"
        return ""


def _assignments(types: Sequence[OpTypes], ops: Sequence[Any]) -> Iterator[list[Any]]:
    if not types:
        yield []
        return
    kinds = _alternatives(types[0])
    if ops and isinstance(ops[0], kinds):
        yield from ([ops[0], *rest] for rest in _assignments(types[1:], ops[1:]))
    if NoneType in kinds:
        yield from ([None, *rest] for rest in _assignments(types[1:], ops))


def skips_communication(fused: object, ops: Sequence[BasicOperation]) -> bool:
    """Whether `fused` would take the place of operations that exchange tensors, without knowing of that."""
    return not getattr(fused, "handles_communication", False) and any(op.communicates for op in ops)


def encloses_skip(ops: Sequence[BasicOperation]) -> bool:
    """Whether a Residual starts and ends within `ops`: their fusion would need its own output."""
    opened = False
    for op in ops:
        if op.is_skip_end:
            if opened and op.num_extra_inputs:
                return True
            opened = op.num_extra_outputs > 0
    return False


def _alternatives(types: OpTypes) -> tuple[Any, ...]:
    listed = types if isinstance(types, tuple) else get_args(types) or (types,)
    return tuple(NoneType if kind is None else kind for kind in listed)


def _behaves_as(op: FusibleOperation, types: OpTypes) -> bool:
    return any(
        isinstance(op, kind) and all(getattr(type(op), name) is getattr(kind, name) for name in PASS_METHODS)
        for kind in _alternatives(types)
    )
