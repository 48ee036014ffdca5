"""`jit`: finds the trace that serves a call, or makes one."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from .._compiler.captures import WRAPPED
from .._compiler.tracer import Symbol
from .._runtime.kernel import ORDINARY
from .._runtime.sharded import is_dtensor
from .._torch_private import are_special
from . import report
from .trace import Trace

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

_MAX_TRACES = 64  # for one mix of dtypes and ranks


class Jitted(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def explain(self, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[..., R_co]: ...


def jit(function: Callable[P, R_co]) -> Jitted[P, R_co]:
    """Make a formula on rows, written in PyTorch, one kernel forward and one backward.

    The result also has `explain`, which takes the same arguments and prints what the kernels would do.

    >>> @jit
    ... def centered(x, gain):
    ...     return (x - x.mean(-1, keepdim=True)) * gain
    >>> centered(torch.tensor([1.0, 3.0]), 5.0)
    tensor([-5.,  5.])
    """
    if not callable(function):
        raise TypeError(f"fusedops.jit takes a function, not {function!r}")
    if isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return cast(Jitted[P, R_co], _jitted(function))

    # A bound method, since `copy.deepcopy` would share a function, and with it the module behind it.
    def call(target: Any, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    call.__name__ = getattr(function, "__name__", type(function).__name__)
    fused = _jitted(call)
    fused.explain = functools.partial(fused.explain, function)
    return cast(Jitted[P, R_co], types.MethodType(fused, function))


def _jitted(function: Callable[..., Any]) -> Any:
    on_items = functools.cache(lambda: _jitted(_taking_items(function)))
    traces: dict[tuple[Any, ...], list[Trace]] = {}
    recent: list[Trace] = []

    def find(a: tuple[Any, ...], keywords: tuple[str, ...]) -> Trace:
        if recent and (trace := recent[0]).keywords == keywords and trace.accepts(a):
            return trace
        key = keywords, *[(arg.dtype, arg.ndim) if isinstance(arg, Tensor) else None for arg in a]
        similar = traces.get(key, [])
        found = next((trace for trace in similar if trace.accepts(a)), None) or Trace(function, a, keywords)
        if not found.opaque:
            recent[:] = [found]
            if found not in similar:
                traces[key] = [found, *similar[: _MAX_TRACES - 1]]
        return found

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _unfused(function, args, kwargs)
        a, keywords = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        for trace in recent:
            if trace.keywords == keywords and (result := trace.attempt(a)) is not None:
                return result

        if any(map(_holds_tensors, a)):
            return on_items()(*_flattened(a, keywords))
        tensors = [arg for arg in a if isinstance(arg, Tensor)]
        others = [tensor for tensor in tensors if type(tensor) not in ORDINARY]
        if any(type(tensor) is Symbol for tensor in others):
            return function(*args, **kwargs)
        if not all(map(is_dtensor, others)) if others else are_special(tensors):
            return _unfused(function, args, kwargs)
        trace = find(a, keywords)
        pairs = zip(trace.kernels, trace.arguments(a), strict=True)
        return trace.result([kernel.on_shards(each) if others else kernel(each) for kernel, each in pairs])

    def explain(*args: Any, **kwargs: Any) -> None:
        a = *args, *kwargs.values()
        if any(map(_holds_tensors, a)):
            on_items().explain(*_flattened(a, tuple(kwargs)))
        else:
            print(*report.lines(find(a, tuple(kwargs)), a), sep="\n")

    fused.explain = explain  # type: ignore[attr-defined]
    WRAPPED[fused] = function
    return fused


def _unfused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function itself, for whatever has to see each of its operations.

    Its operands are not widened, since it may read their dtypes, as in `torch.finfo(x.dtype).min`.
    """
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    device = tensors[0].device.type if tensors else "meta"
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_autocast else contextlib.nullcontext():
        return function(*args, **kwargs)


def _holds_tensors(arg: Any) -> bool:
    return type(arg) in (tuple, list) and any(isinstance(item, Tensor) for item in arg)


def _taking_items(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, on the items of its tuples and lists. `layout` has each argument's type and length."""

    def flat(layout: tuple[tuple[Any, int], ...], keywords: tuple[str, ...], *items: Any) -> Any:
        a = []
        for kind, length in layout:
            a.append(kind(items[:length]) if kind else items[0])
            items = items[length:]
        count = len(a) - len(keywords)
        return function(*a[:count], **dict(zip(keywords, a[count:], strict=True)))

    flat.__name__ = function.__name__
    return flat


def _flattened(a: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Any, ...]:
    layout = tuple((type(arg), len(arg)) if _holds_tensors(arg) else (None, 1) for arg in a)
    return layout, keywords, *[item for arg in a for item in (arg if _holds_tensors(arg) else [arg])]
