"""A Transformers `Trainer`, which has no hook for clipping or for adding to a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._judge import Verdict
from .attached import Attached
from .wrappers import DEEPSPEED, Wrapper

_KEY = "clipgrad"  # among the callbacks' states in trainer_state.json
_OVERRIDDEN = ("_clip_grad_norm", "_get_grad_norm", "_save_checkpoint")


def attach(trainer: Any, clipper: Attached, library: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise ValueError(DEEPSPEED)
    if missing := [name for name in _OVERRIDDEN if not hasattr(trainer, name)]:
        raise ValueError(f"the Trainer of Transformers {library.__version__} has no {missing[0]}: use 5.27")
    earlier = [each for each in trainer.callback_handler.callbacks if isinstance(each, _Callback)]
    for each in earlier:
        trainer.remove_callback(each)
    save = earlier[0].save if earlier else trainer._save_checkpoint
    callback = type("ClipperCallback", (_Callback, library.TrainerCallback), {})(trainer, clipper, save)
    trainer.add_callback(callback)
    # The Trainer calls the first if `max_grad_norm` is set, and then always the second.
    overrides = lambda model: None, callback.clip, callback.save_checkpoint
    vars(trainer).update(zip(_OVERRIDDEN, overrides, strict=True))


class _Callback:
    def __init__(self, trainer: Any, clipper: Attached, save: Callable[..., None]) -> None:
        self._trainer, self._clipper, self.save = trainer, clipper, save
        self._verdict: Verdict | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._clipper.bind(self._trainer.model)
        self._clipper.restart()  # as the Trainer's own state does
        if saved := state.stateful_callbacks.get(_KEY):
            self._clipper.resume(_map_states(saved, _from_json))

    def clip(self, model: Any, grad_norm: object = None) -> Tensor:
        wrapper = Wrapper(self._trainer.optimizer)
        self._verdict = self._clipper.prepare(wrapper.scaler_key, wrapper.scaler, stepped_only=False)
        wrapper.tell_scaler(self._verdict.finite)
        return self._verdict.norm

    def on_optimizer_step(self, *args: Any, **_: Any) -> None:
        if self._verdict is None:
            raise RuntimeError(
                f"{type(self._trainer).__name__} has a training loop of its own, which never asked clipgrad "
                "to clip; call Clipper.step in that loop"
            )
        Wrapper(self._trainer.optimizer).report(self._verdict.finite, self._verdict.proceed)
        self._verdict = None  # It holds the gradients.

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.state.stateful_callbacks[_KEY] = _map_states(self._clipper.state_dict(), _to_json)
        self.save(*args, **kwargs)


def _map_states(saved: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    converted = saved | {"state": {name: convert(value) for name, value in saved["state"].items()}}
    return converted | {key: _map_states(saved[key], convert) for key in saved.keys() & {"skip_above"}}


def _to_json(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "values": tensor.tolist()}


def _from_json(saved: dict[str, Any]) -> Tensor:
    return torch.tensor(saved["values"], dtype=getattr(torch, saved["dtype"]), device="cpu")
