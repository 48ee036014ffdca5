"""A Lightning `Trainer`, from either of the two packages that it comes in."""

from __future__ import annotations

import importlib
from typing import Any

from torch import Tensor

from .._optimizers import if_enabled, tell_scaler
from .attached import Attached
from .wrappers import DEEPSPEED


def attach(trainer: Any, clipper: Attached, library: Any) -> None:
    if isinstance(trainer.strategy, library.strategies.DeepSpeedStrategy):
        raise ValueError(DEEPSPEED)
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, _Callback)]
    trainer.callbacks.insert(0, _callback(library.__name__, clipper))  # before those that read the log


def _callback(library: str, clipper: Attached) -> _Callback:
    base = importlib.import_module(library).Callback
    return type("ClipperCallback", (_Callback, base), {})(library, clipper)


class _Callback:
    state_key = "clipgrad"

    def __init__(self, library: str, clipper: Attached) -> None:
        self._library, self._clipper = library, clipper
        self._norm: Tensor | None = None
        self._has_gradients = False

    def __reduce__(self) -> tuple[Any, ...]:  # for strategies that spawn
        return _callback, (self._library, self._clipper)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if not module.automatic_optimization:
            raise ValueError(
                "under manual optimization the trainer does not clip; call Clipper.step in training_step"
            )
        self._clipper.bind(module)
        # It runs after the module's `on_before_optimizer_step`, and calls `configure_gradient_clipping`.
        trainer.precision_plugin._clip_gradients = self._clip

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        vars(trainer.precision_plugin).pop("_clip_gradients", None)

    on_exception = teardown

    def on_train_batch_start(self, *_: Any) -> None:
        self._norm, self._has_gradients = None, False

    def on_after_backward(self, *_: Any) -> None:
        self._has_gradients = True

    def _clip(self, module: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        scaler = if_enabled(getattr(module.trainer.precision_plugin, "scaler", None))
        if (
            scaler is not None and not self._has_gradients
        ):  # After a `training_step` of None, it steps nothing.
            return
        verdict = self._clipper.prepare(optimizer, scaler, stepped_only=True)
        tell_scaler(scaler, optimizer, "UNSCALED", verdict.finite)
        self._norm = verdict.norm

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self._norm is not None and not trainer.barebones:
            module.log("grad_norm", self._norm)

    def on_load_checkpoint(self, trainer: Any, *_: Any) -> None:
        self._clipper.restart()  # `load_state_dict` follows only if the checkpoint has a state.

    def state_dict(self) -> dict[str, Any]:
        return self._clipper.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clipper.resume(state)
