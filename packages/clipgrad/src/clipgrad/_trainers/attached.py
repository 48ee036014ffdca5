"""A Clipper whose optimizer is stepped by a trainer."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from .._arguments import named_tensors
from .._clipper import Clipper
from .._judge import Verdict
from .._optimizers import stepped_by


class Attached(Clipper):
    """It has no model until training starts."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(nn.Module(), *args, **options)
        self._initial_state, self._is_bound = self.state_dict(), False

    def bind(self, model: nn.Module) -> None:
        """Another model starts a new history."""
        if self._is_bound and model is not self.model:
            self.restart()
        self.model, self._is_bound = model, True

    def restart(self) -> None:
        self.load_state_dict(self._initial_state)

    def resume(self, state: Mapping[str, Any]) -> None:
        """People change the policy between runs, and could not take its state out of a checkpoint."""
        try:
            self.load_state_dict(state)
        except ValueError as error:
            warnings.warn(f"clipgrad starts a new history, since {error}", stacklevel=2)

    @torch.no_grad()
    def prepare(self, optimizer: Any, scaler: GradScaler | None, *, stepped_only: bool) -> Verdict:
        """Unscale and clip the gradients, or drop them if the step is to be skipped."""
        if isinstance(optimizer, torch.optim.LBFGS) and self._judge.skip_policy is not None:
            raise ValueError(
                "LBFGS moves the weights between its gradients, so skip_above cannot drop its step"
            )
        named, stepped = named_tensors(self.model), {id(param): param for param in stepped_by(optimizer)}
        known = set(map(id, named.values()))
        if stepped_only:
            named = {name: param for name, param in named.items() if id(param) in stepped}
        outside: list[Tensor] = [param for key, param in stepped.items() if key not in known]
        named |= {f"(optimizer).{index}": param for index, param in enumerate(outside)}
        verdict = self._decide(named, [optimizer], scaler)
        self._finish_for_trainer(verdict)
        return verdict
