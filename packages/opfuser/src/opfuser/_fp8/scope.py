"""`autocast`, and which quantizers each call of an operation gets."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._private import after_backward, in_function_forward, running_node, state_dict_key
from .calls import CallLog
from .history import NAME, Ledger, Row, history_of, rows_of, stored_keys
from .quantizer import QuantizedTensor, Quantizer, scale_for
from .recipes import CurrentScaling, DelayedScaling, Recipe, format_for

if TYPE_CHECKING:
    from ..op import BasicOperation

Quantizers = dict[str, list[Quantizer]]
MODES = ("forward", "backward")
# A tensor that is this many times smaller than its history would lose too many small elements to that scale.
MAX_SHRINKAGE = 16


class _State(threading.local):
    def __init__(self) -> None:
        # Not defaults on the class: torch.compile would guard on those, and miss a thread's own values.
        self.scope: Scope | None = None
        self.is_on = False  # whether there is a scope: torch.compile in 2.11 can guard only on a plain value

    def enter(self, scope: "Scope | None") -> "Scope | None":
        """Return the scope until now."""
        outer, self.scope, self.is_on = self.scope, scope, scope is not None
        return outer


state = _State()
_has_been_used = False
_logs: "weakref.WeakKeyDictionary[nn.Module, CallLog]" = weakref.WeakKeyDictionary()


@contextmanager
def autocast(
    enabled: bool = True, *, recipe: Recipe | None = None, amax_reduction_group: Any = None
) -> Iterator[None]:
    """Run the matrix products of pipelines in FP8. Their backward passes follow, wherever they run.

    Args:
        enabled: False turns FP8 off again within an outer block.
        recipe: `CurrentScaling()` by default.
        amax_reduction_group: A process group whose ranks share the maxima of `DelayedScaling`. They must have
            built their layers in the same order, and each must run at least one of them.
    """
    global _has_been_used
    if not isinstance(enabled, bool) or not isinstance(recipe, Recipe | None):
        raise TypeError(f"autocast takes a bool and recipe=Recipe(), not {enabled!r} and {recipe!r}")
    _has_been_used = True
    scope = Scope(recipe or CurrentScaling(), amax_reduction_group) if enabled else None
    outer = state.enter(scope)
    try:
        yield
    finally:
        state.enter(outer)
    if scope is not None:
        scope.forward.commit()


@contextmanager
def unrecorded() -> Iterator[None]:
    """The same recipe, with maxima that reach no history."""
    outer = state.enter(state.scope and Scope(state.scope.recipe, None))
    try:
        yield
    finally:
        state.enter(outer)


class Scope:
    """One `autocast` block. Delayed scales stay fixed until it ends, or a backward pass inside it does."""

    def __init__(self, recipe: Recipe, group: Any) -> None:
        self.recipe, self.forward, self.backward = recipe, Ledger(group), Ledger(group)
        self._awaits_backward = False

    def quantizers(self, op: "BasicOperation", device: torch.device) -> Quantizers:
        roles = [(mode, index) for mode in MODES for index in range(op.num_quantizers(mode))]
        if not isinstance(self.recipe, DelayedScaling):
            made = [self.recipe.make_quantizer(*role) for role in roles]
        else:
            history = history_of(op.owner, len(roles), self.recipe.amax_history_len, device)
            maxima = history.amax(1)
            least, most = maxima / MAX_SHRINKAGE, maxima * 2**self.recipe.margin
            made = [
                _Delayed(self, mode, (least[index], most[index]), row if op.owner.training else None)
                for index, ((mode, _), row) in enumerate(zip(roles, rows_of(op.owner), strict=True))
            ]
        return {mode: [q for q, role in zip(made, roles, strict=True) if role[0] == mode] for mode in MODES}

    def expect_gradients(self) -> None:
        """Enter the maxima when the running backward pass ends, and not when one nested in it does."""
        if not self._awaits_backward:
            self._awaits_backward = True
            after_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        self._awaits_backward = False
        self.forward.commit()
        self.backward.commit()


class _Delayed(Quantizer):
    """Takes the history's scale for a tensor whose maximum is within `bounds`, and else the tensor's own.

    This has to be checked before the cast. A spoiled cast would mislead the next layer's history, which would
    then spoil the next step, and so on through the model.
    """

    def __init__(self, scope: Scope, mode: str, bounds: tuple[Tensor, Tensor], row: Row | None) -> None:
        super().__init__(format_for(mode))
        self.scope, self._mode, self._bounds, self._row = scope, mode, bounds, row

    def __call__(self, x: Tensor) -> QuantizedTensor:
        amax, (least, most) = _largest_magnitude(x), self._bounds
        is_backward = running_node() is not None
        if self._row is not None and is_backward == (self._mode == "backward"):
            if is_backward:
                self.scope.expect_gradients()
            (self.scope.backward if is_backward else self.scope.forward).record(self._row, amax)
        return self.quantize(
            x, scale_for(torch.where(amax.clamp(least, most) == amax, most, amax), self.dtype)
        )


def _largest_magnitude(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    lowest, highest = torch.aminmax(x.detach())
    return torch.maximum(highest, -lowest).float()


def add_histories(model: nn.Module, recipe: DelayedScaling, *, checkpoint: Any = None) -> dict[str, Tensor]:
    """Make the histories that a first step under `recipe` would, and return all of them by state-dict key.

    Add them to a state dict for a format that stores only its entries, as a distributed checkpoint does.

    Args:
        model: Any module.
        recipe: It gives the histories' length.
        checkpoint: The folder or `StorageReader` of a distributed checkpoint that is about to be loaded. Only
            the histories that it has are returned, since the load fails on a key that it lacks.
    """
    for module in model.modules():
        ops = [op for part in module.parts() for op in part] if hasattr(module, "parts") else []  # type: ignore[operator]
        for op in ops:
            if hasattr(op, "num_quantizers") and (rows := sum(map(op.num_quantizers, MODES))):
                device = next(op.owner.parameters(), next(model.parameters())).device
                history_of(op.owner, rows, recipe.amax_history_len, device)
    layers = model.named_modules(remove_duplicate=False)
    histories = {state_dict_key(name, NAME): getattr(m, NAME) for name, m in layers if NAME in vars(m)}
    stored = histories if checkpoint is None else stored_keys(checkpoint, model)
    return {key: history for key, history in histories.items() if key in stored}


def expect_gradients(quantizers: Quantizers) -> None:
    for quantizer in quantizers["backward"]:
        if isinstance(quantizer, _Delayed):
            quantizer.scope.expect_gradients()


def is_needed() -> bool:
    """Until FP8 is used, only a reentrant checkpoint's calls are noted, lest a later one pass for them."""
    return _has_been_used or (in_function_forward() and running_node() is None)


def quantizers_for(op: "BasicOperation", device: torch.device) -> Quantizers | None:
    """Those of this call, or None without FP8."""
    if (node := running_node()) is not None:  # Activation checkpointing is repeating a call.
        found: Quantizers | None = _logs[op].repeat(node) if op in _logs else None
        if found is not None:
            expect_gradients(found)
        return found
    found = None if state.scope is None else state.scope.quantizers(op, device)
    if op not in _logs:
        _logs[op] = CallLog()
    _logs[op].add(found, state.scope)
    return found
