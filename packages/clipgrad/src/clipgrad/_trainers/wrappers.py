"""The optimizers of Accelerate, Fabric and Lightning, whose `step` also runs a loss scaler of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from .._optimizers import if_enabled, tell_scaler

DEEPSPEED = (
    "DeepSpeed owns the gradients and clips them by itself: set gradient_clipping in its configuration"
)


class Wrapper:
    """What is around an optimizer, which may be nothing. The libraries are known by their attributes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = self.scaler_key = optimizer
        self._is_accelerates = "gradient_state" in vars(optimizer)
        strategy = vars(optimizer).get("_strategy")
        if any("DeepSpeed" in cls.__name__ for each in (optimizer, strategy) for cls in type(each).__mro__):
            raise ValueError(DEEPSPEED)
        self.is_wrapped = self._is_accelerates or strategy is not None
        self.is_accumulating = self._is_accelerates and not optimizer.gradient_state.sync_gradients
        owner = optimizer
        if strategy is not None:
            owner = strategy.precision_plugin if hasattr(strategy, "precision_plugin") else strategy.precision
        self.scaler = if_enabled(getattr(owner, "scaler", None)) if self.is_wrapped else None
        if self.scaler is not None:
            self.scaler_key = optimizer.optimizer

    def step(self, scaler: GradScaler | None, finite: Tensor, proceed: Tensor) -> None:
        """Step on gradients that are unscaled and clipped already, or that have been dropped."""
        if self.scaler is None:
            tell_scaler(scaler, self.scaler_key, "STEPPED", finite)
            if proceed:
                self._optimizer.step()
        else:
            self.tell_scaler(finite)
            # Lightning calls this without asking whether the gradients have been unscaled.
            vars(self.scaler)["unscale_"] = lambda optimizer: None
            try:
                self._optimizer.step()
            finally:
                del vars(self.scaler)["unscale_"]
        self.report(finite, proceed)

    def tell_scaler(self, finite: Tensor) -> None:
        tell_scaler(self.scaler, self.scaler_key, "UNSCALED", finite)

    def report(self, finite: Tensor, proceed: Tensor) -> None:
        """Set `step_was_skipped`, which holds schedulers back. With a scaler, an overflow has set it."""
        if self._is_accelerates and (self.scaler is None or finite):
            self._optimizer._is_overflow = not proceed


def shared_scaler(wrappers: Sequence[Wrapper], given: GradScaler | None) -> GradScaler | None:
    scalers = {wrapper.scaler for wrapper in wrappers if wrapper.is_wrapped} - {None}
    if scalers and given is not None and scalers != {given}:
        raise ValueError("the optimizer has a loss scaler of its own, and scaler is another: leave it out")
    if len(scalers) > 1:
        raise ValueError("the optimizers have different loss scalers, so their gradients have no common norm")
    return scalers.pop() if scalers else given
