"""What a function reads beside its arguments, so that a trace of it never goes stale."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .tracer import KNOWN

# A function that looks a captured value up, and what it found.
Capture = tuple[Callable[[], Any], Any]

# The function behind each of `jit`'s wrappers.
WRAPPED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

_CONSTANTS = (int, float, str, bytes, type(None), type(...), torch.dtype, torch.device, enum.Enum)
_PURE_BUILTINS = (
    "abs all any bool dict enumerate float int isinstance len list max min pow range reversed round"
)
_PURE = [
    *(getattr(builtins, name) for name in f"{_PURE_BUILTINS} slice sum tuple zip".split()),
    *(torch.Tensor, torch.finfo, torch.is_tensor, torch.promote_types),
]


class OpaqueError(Exception):
    """The function reads an object that could change unseen, so it must be traced at each call."""


def is_constant(value: Any) -> bool:
    """Whether this stays the same, and if it is called, reads nothing but its arguments."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, _CONSTANTS) or (isinstance(value, type) and issubclass(value, Exception)):
        return True
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        library = (value.__module__ or "").partition(".")[0]
        if library in ("math", "_operator") or (library == "torch" and value.__name__ in KNOWN):
            return True
    return any(value is each for each in _PURE)


def captures(value: Any, name: str, seen: set[Any]) -> Iterator[Capture]:
    """All that calling or reading `value` depends on, through the functions that it calls in turn."""
    if is_constant(value):
        return
    function = WRAPPED.get(value, value) if isinstance(value, types.FunctionType) else value
    if not isinstance(function, types.FunctionType):
        raise OpaqueError(name)
    if vars(function).keys() - {"__wrapped__"}:
        raise OpaqueError(f"an attribute of {name}")
    if function in seen:
        return
    seen.add(function)
    for default in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
        yield from captures(default, f"a default of {function.__name__}", seen)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for is_global, (root, *path) in _names(function.__code__):
        if is_global and root not in function.__globals__:
            look_up = functools.partial(getattr, builtins, root)
        elif is_global:
            look_up = functools.partial(function.__globals__.get, root)
        elif root in cells:
            look_up = functools.partial(getattr, cells[root], "cell_contents")
        else:
            continue  # a local of the function, which a nested one reads
        yield from _followed(look_up, [root, *path], seen)


def _followed(look_up: Callable[[], Any], names: list[str], seen: set[Any]) -> Iterator[Capture]:
    path = operator.attrgetter(".".join(names[1:])) if names[1:] else None
    whole = (lambda: path(look_up())) if path else look_up
    try:
        root, found = look_up(), whole()
    except (AttributeError, ValueError):
        raise OpaqueError(".".join(names)) from None
    is_library = isinstance(root, types.ModuleType) and root.__name__.partition(".")[0] in ("torch", "math")
    if not ((is_library or root is getattr(builtins, names[0], None) is not None) and is_constant(found)):
        yield whole, found
        yield from captures(found, ".".join(names), seen)


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> list[tuple[bool, list[str]]]:
    """Each global or enclosed name that is read, with the attributes that are then taken from it."""
    chains: list[tuple[bool, list[str]]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        op = instruction.opname
        if op in ("IMPORT_NAME", "LOAD_NAME", "STORE_GLOBAL"):
            raise OpaqueError(instruction.argval)
        if op in ("LOAD_GLOBAL", "LOAD_DEREF"):
            chains.append((op == "LOAD_GLOBAL", [instruction.argval]))
            is_open = True
        elif op in ("LOAD_ATTR", "LOAD_METHOD") and is_open and not instruction.is_jump_target:
            chains[-1][1].append(instruction.argval)
        elif op != "EXTENDED_ARG":
            is_open = False
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            chains += _names(constant)
    return chains
