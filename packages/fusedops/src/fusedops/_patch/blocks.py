"""Runs a block's own forward on deferred values, which fuse the arithmetic between its children.

Whatever the block calls, hooks included, sees only ordinary tensors. So does its caller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._torch_private import hooks_of, is_transformed, tables_of
from .deferred import Deferred, Expressions, computed
from .layers import Norm
from .rule import Forward, Probe, Rule, installed_rule, shadowed

_MODULE_NAMES = frozenset(dir(nn.Module()))


def block_rule(effect: str, probe: Probe, check: Callable[[Any], object] = Rule.check) -> Rule:
    return Rule(effect, _deferring, probe, check)


def _deferring(original: Forward) -> Forward:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        pending = Expressions()
        members = tables_of(self)[2] | {name: vars(self)[name] for name in vars(self).keys() - _MODULE_NAMES}
        shadow = shadowed(self, {name: _guarded(member, pending) for name, member in members.items()})
        if "hidden_states" in kwargs:
            kwargs["hidden_states"] = pending.start(kwargs["hidden_states"])
        return computed(original(shadow, *map(pending.start, args[:1]), *args[1:], **kwargs))

    return forward


def _guarded(member: Any, pending: Expressions) -> Any:
    return _Guard(member, pending) if callable(member) else member


class _Guard:
    """Stands before a child or another callable of the block's, and before those that it holds."""

    def __init__(self, target: Any, pending: Expressions) -> None:
        self._target, self._pending = target, pending

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the block's `isinstance`
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        return _guarded(getattr(self._target, name), self._pending)

    def __getitem__(self, key: Any) -> Any:
        return _guarded(self._target[key], self._pending)

    def __iter__(self) -> Iterator[Any]:
        return (_guarded(member, self._pending) for member in self._target)

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target, pending = self._target, self._pending
        is_unhooked = isinstance(target, nn.Module) and not hooks_of(target)
        if (
            is_unhooked
            and len(args) == 1
            and not kwargs
            and (layer := _deferred_layer(target, args[0])) is not None
        ):
            return layer
        args, kwargs = computed(args), computed(kwargs)
        # A module may write to its arguments, and a hook to any tensor that it has seen. torch.func hides
        # which tensors share memory.
        if is_unhooked and not is_transformed():
            pending.compute_readers_of((args, kwargs))
        else:
            pending.compute_all()
        result = target(*args, **kwargs)
        return tuple(map(pending.start, result)) if type(result) is tuple else pending.start(result)


def _deferred_layer(module: nn.Module, x: Any) -> Deferred | None:
    """`module(x)`, if it is a norm or an activation that a kernel can take together with its neighbours."""
    if type(x) is not Deferred or (rule := installed_rule(module)) is None or rule.formula is None:
        return None
    formula = rule.formula(module)
    if isinstance(formula, Norm) and formula.result_dtype(x.dtype, x) != x.dtype:
        return None
    kind = "norm" if isinstance(formula, Norm) else "activation"
    return Deferred(x._pending, kind, module, (x,), x.shape, x.dtype, formula)
