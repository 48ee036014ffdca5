"""Clipping and stepping as one call of a training loop."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ._arguments import checked_limit, checked_norm_type, unique_tensors
from ._core import clip_factor, measure
from ._layout import ParamSet, make_plan
from ._local import scale_gradients_
from ._optimizers import can_fold, loss_scale, parameters_of, step_all, tell_scaler
from ._partial import settle_
from ._policies import AGC, FixedNorm, Policy
from ._report import agreed_names, module_norms
from ._units import clip_units_, sort_by_groups

_FORMAT = 1


class _Verdict(NamedTuple):
    norm: Tensor
    finite: Tensor
    factor: Tensor  # still to be applied to the gradients


class Clipper:
    """Clips a model's gradients by a policy, and steps the optimizer unless they are not finite.

    Args:
        model: This rank's model. Its parameters are looked up at each step.
        policy: A `Policy`, or a number for a fixed norm.
        norm_type, pp_group: As for `grad_norm`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> clipper = clipgrad.Clipper(model, 1.0)
        >>> clipper.step(torch.optim.SGD(model.parameters())), clipper.module_norms()
        (tensor(5.), {'0': 5.0})
    """

    def __init__(
        self,
        model: nn.Module,
        policy: Policy | float,
        *,
        norm_type: float | str = 2.0,
        pp_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(policy, Policy | int | float):
            raise TypeError(f"policy must be a number or a Policy, such as AutoClip(), not {policy!r}")
        self.model, self.policy = model, policy if isinstance(policy, Policy) else FixedNorm(policy)
        self._p, self._pp_group = checked_norm_type(norm_type), pp_group
        self._skipped = torch.tensor(0)
        self._own_names: list[str] | None = None
        self._names: list[str] = []  # of every rank's parameters, by slot
        self._slots: list[int] = []
        self._norms: Tensor | None = None

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Clip the gradients and return their norm from before, for trainers that step by themselves."""
        named = list(self.model.named_parameters())
        verdict = self._judge(named, None)
        scale_gradients_([param for _, param in named], verdict.factor)
        return verdict.norm

    @torch.no_grad()
    def step(self, optimizer: Optimizer | Sequence[Optimizer], scaler: GradScaler | None = None) -> Tensor:
        """Clip and step, or skip the step on every rank if the norm is not finite.

        Args:
            optimizer: One or several. A fused one applies the clipping within its own pass.
            scaler: If the loss was scaled. This stands for its `unscale_` and `step`; call `update` as usual.

        Returns:
            The norm before clipping, without the loss's scale.
        """
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        named = list(self.model.named_parameters())
        owned = parameters_of(optimizers, named)
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        verdict = self._judge(
            named, loss_scale(scaler, optimizers, [p for _, p in named]) if scaler else None
        )
        self._skipped = self._skipped.to(verdict.finite.device, non_blocking=True) + ~verdict.finite
        if scaler:
            tell_scaler(scaler, optimizers, verdict.finite)

        folds = [can_fold(each) for each in optimizers]
        folded = set().union(*(ids for ids, fold in zip(owned, folds, strict=True) if fold))
        scale_gradients_([param for _, param in named if id(param) not in folded], verdict.factor)
        step_all(optimizers, folds, verdict.factor, verdict.finite)
        return verdict.norm

    def module_norms(self, depth: int | None = None) -> dict[str, float]:
        """The last step's norms before clipping, for each module that owns parameters. No rank need join in.

        Args:
            depth: Merge modules whose names agree in this many dotted parts.
        """
        if self._norms is None:
            raise RuntimeError("there are no norms before the first call of step or clip")
        if depth is not None and depth < 0:
            raise ValueError(f"depth must be zero or more, not {depth}")
        return module_norms(self._names, self._norms, self._p, depth)

    @property
    def skipped_steps(self) -> int:
        """How many steps had a norm that was not finite."""
        return int(self._skipped)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, which is the same on every rank. Settings are not part of it."""
        return {
            "format": _FORMAT,
            "policy": type(self.policy).__name__,
            "skipped_steps": self.skipped_steps,
            "state": {name: tensor.to("cpu", copy=True) for name, tensor in self.policy.state.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. If it does not fit, nothing changes."""
        if state_dict.get("format") != _FORMAT:
            raise ValueError(
                f"this is not a Clipper's state of format {_FORMAT}: {state_dict.get('format')=}"
            )
        if state_dict["policy"] != type(self.policy).__name__:
            raise ValueError(f"the state is of {state_dict['policy']}, not of {type(self.policy).__name__}")
        state = state_dict.get("state", {})
        expected, found = (
            {name: tuple(t.shape) for name, t in s.items()} for s in (self.policy.state, state)
        )
        if found != expected:
            raise ValueError(f"{type(self.policy).__name__} needs a state of shapes {expected}, not {found}")
        self._skipped = torch.tensor(int(state_dict["skipped_steps"]))
        self.policy.state = {name: state[name].to(old, copy=True) for name, old in self.policy.state.items()}

    def _judge(self, named: Sequence[tuple[str, Tensor]], scale: Tensor | None) -> _Verdict:
        names, policy = [name for name, _ in named], self.policy
        plan = make_plan([ParamSet([param for _, param in named])], self._pp_group)
        if names != self._own_names:
            self._own_names, self._names = names, agreed_names(names, plan)
            slot_of = {name: slot for slot, name in enumerate(self._names)}
            self._slots = [slot_of[name] for name in names]
        exact, dtype, self._norms, partial = measure(plan, self._p, self._slots, max(len(self._names), 1))
        unscale = 1.0 if scale is None else 1 / scale.to(exact)
        if scale is not None:
            exact, self._norms = exact * unscale, self._norms / scale.to(self._norms)
        norm = exact.to(dtype)
        finite = norm < math.inf

        if isinstance(policy, AGC):
            excluded = set(map(id, unique_tensors(policy.exclude)))
            if not excluded <= set(map(id, plan.params)):
                raise ValueError("AGC's exclude holds tensors that are not the model's; pass their module")
            batches = sort_by_groups([(name, param) for name, param in named if id(param) not in excluded])
            settle_(partial)
            clip_units_(batches, policy.clipping, policy.eps, unscale, finite)
        policy.state = {
            name: t.to(exact.device, non_blocking=exact.is_cuda) for name, t in policy.state.items()
        }
        # The policy sees the rounded norm, so that one which returns it clips nothing.
        limit = policy.limit(norm.double())
        if getattr(limit, "is_cpu", True):
            checked_limit(limit, f"the limit of {type(policy).__name__}")
        factor = clip_factor(exact, norm, limit)
        return _Verdict(norm, finite, factor if scale is None else torch.where(finite, factor * unscale, 1.0))
