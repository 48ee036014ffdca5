"""Clipping and stepping as one call of a training loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ._arguments import checked_limit, checked_norm_type, named_tensors
from ._gradients import drop_gradients_, hand_to_optimizer_, has_main_grads
from ._judge import Judge, Selection, Share, Verdict
from ._local import home_device
from ._optimizers import can_fold, check_coverage, if_enabled, loss_scale, step_all, stepped_by, tell_scaler
from ._policies import AGC, FixedNorm, Policy, keep_in_place
from ._report import module_norms
from ._trainers.wrappers import Wrapper, shared_scaler

_FORMAT = 1


class Clipper:
    """Clips a model's gradients by a policy, and steps the optimizer unless they are not finite.

    Args:
        model: This rank's model. Its parameters are looked up at each step.
        policy: A `Policy`, or a number for a fixed norm.
        skip_above: A number or another `Policy`. A step whose norm is above its limit is skipped.
        unclipped: Parameters that are neither clipped nor counted in the norm: a module, tensors, or a
            function of a parameter's name and the parameter.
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
        skip_above: Policy | float | None = None,
        unclipped: Selection = (),
        norm_type: float | str = 2.0,
        pp_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(skip_above, AGC) or (isinstance(policy, Policy) and skip_above is policy):
            raise ValueError("skip_above must be a number, or a policy of its own that limits the whole norm")
        skip_policy = None if skip_above is None else _as_policy(skip_above, "skip_above")
        self.model = model
        self._judge = Judge(
            _as_policy(policy), skip_policy, unclipped, checked_norm_type(norm_type), pp_group
        )
        self._skipped, self._last_norm = torch.tensor(0), torch.tensor(0.0)

    @property
    def policy(self) -> Policy:
        return self._judge.policy

    @policy.setter
    def policy(self, policy: Policy | float) -> None:
        self._judge.policy = _as_policy(policy)

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Clip the gradients and return their norm from before, for trainers that step by themselves.

        The gradients of a step that is above `skip_above` are set to None.
        """
        named = named_tensors(self.model)
        verdict = self._judge(named, None)
        if self._judge.skip_policy is not None and verdict.finite & ~verdict.proceed:
            self._count(verdict)
            drop_gradients_([*named.values()])
        else:
            _scale_(verdict.shares)
        return verdict.norm

    @torch.no_grad()
    def step(self, optimizer: Optimizer | Sequence[Optimizer], scaler: GradScaler | None = None) -> Tensor:
        """Clip and step, or skip the step on every rank if the norm is not finite or is above `skip_above`.

        Args:
            optimizer: One or several. A fused one applies the clipping within its own pass.
            scaler: If the loss was scaled. This stands for its `unscale_` and `step`; call `update` as usual.
                An optimizer from Accelerate or Lightning brings its own scaler, and updates it.

        Returns:
            The norm before clipping, without the loss's scale. While Accelerate is still accumulating,
            nothing is done, and it is the last step's.
        """
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        named, wrappers = named_tensors(self.model), list(map(Wrapper, optimizers))
        check_coverage(optimizers, named)
        if any(wrapper.is_accumulating for wrapper in wrappers):
            return self._last_norm
        scaler = shared_scaler(wrappers, if_enabled(scaler))
        verdict = self._decide(named, [wrapper.scaler_key for wrapper in wrappers], scaler)
        if any(wrapper.is_wrapped for wrapper in wrappers):
            self._finish_for_trainer(verdict)
            for wrapper in wrappers:
                wrapper.step(scaler, verdict.finite, verdict.proceed)
            return verdict.norm

        for each in optimizers:
            tell_scaler(scaler, each, "STEPPED", verdict.finite)
        factors, rest = _fold(optimizers, verdict.shares)
        _scale_(rest)
        hand_to_optimizer_([*named.values()])
        step_all(optimizers, factors, verdict.proceed)
        return verdict.norm

    def _decide(
        self, named: Mapping[str, Tensor], optimizers: Sequence[Any], scaler: GradScaler | None
    ) -> Verdict:
        verdict = self._judge(named, loss_scale(scaler, optimizers, home_device([*named.values()])))
        self._count(verdict)
        self._last_norm = verdict.norm
        return verdict

    def _count(self, verdict: Verdict) -> None:
        self._skipped = self._skipped.to(verdict.proceed.device).add_(~verdict.proceed)

    def _finish_for_trainer(self, verdict: Verdict) -> None:
        """Leave gradients that any optimizer can step as they are: none at all, to skip."""
        params = [param for share in verdict.shares for param in share.params]
        if verdict.proceed:
            _scale_(verdict.shares)
            hand_to_optimizer_(params)
        else:
            drop_gradients_(params)

    def module_norms(self, depth: int | None = None) -> dict[str, float]:
        """The last step's norms before clipping, for each module that owns parameters. No rank need join in.

        Args:
            depth: Merge modules whose names agree in this many dotted parts.
        """
        if self._judge.norms is None:
            raise RuntimeError("there are no norms before the first call of step or clip")
        if depth is not None and depth < 0:
            raise ValueError(f"depth must be zero or more, not {depth}")
        return module_norms(self._judge.names, self._judge.norms, self._judge.p, depth)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, for a norm that was not finite or was above `skip_above`."""
        return int(self._skipped)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, which is the same on every rank. Settings are not part of it."""
        state = {"format": _FORMAT, "skipped_steps": self.skipped_steps, **_saved(self.policy)}
        skip_policy = self._judge.skip_policy
        return state | ({"skip_above": _saved(skip_policy)} if skip_policy and skip_policy.state else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. If it does not fit, nothing changes."""
        if state_dict.get("format") != _FORMAT:
            raise ValueError(
                f"this is not a Clipper's state of format {_FORMAT}: {state_dict.get('format')=}"
            )
        loaded = [(self.policy, _checked_state(self.policy, state_dict))]
        skip_policy = self._judge.skip_policy
        if skip_policy is not None and type(skip_policy) is not FixedNorm and "skip_above" in state_dict:
            loaded.append((skip_policy, _checked_state(skip_policy, state_dict["skip_above"])))
        self._skipped.fill_(int(state_dict["skipped_steps"]))
        for policy, state in loaded:
            homes, policy.state = policy.state, state
            keep_in_place(policy, homes)


def _as_policy(policy: Policy | float, name: str = "policy") -> Policy:
    if not isinstance(policy, Policy | int | float):
        raise TypeError(f"{name} must be a number or a Policy, such as AutoClip(), not {policy!r}")
    return policy if isinstance(policy, Policy) else FixedNorm(checked_limit(policy, name))


def _scale_(shares: list[Share]) -> None:
    for share in shares:
        share.scale_()


def _fold(optimizers: Sequence[Optimizer], shares: list[Share]) -> tuple[list[Tensor | None], list[Share]]:
    """The factor that each optimizer can apply within its own pass, and the gradients that are left."""
    factors: list[Tensor | None] = [None] * len(optimizers)
    shares = list(shares)
    for index, optimizer in enumerate(optimizers):
        if not can_fold(optimizer) or has_main_grads(params := stepped_by(optimizer)):
            continue
        owned = set(map(id, params))
        places = [place for place, share in enumerate(shares) if not owned.isdisjoint(map(id, share.params))]
        if len(places) == 1:
            rest, factors[index], _ = shares[places[0]]
            shares[places[0]] = Share([p for p in rest if id(p) not in owned], shares[places[0]].factor)
    return factors, shares


def _saved(policy: Policy) -> dict[str, Any]:
    state = {name: tensor.to("cpu", copy=True) for name, tensor in policy.state.items()}
    return {"policy": type(policy).__name__, "state": state}


def _checked_state(policy: Policy, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    if saved["policy"] != type(policy).__name__:
        raise ValueError(f"the state is of {saved['policy']}, not of {type(policy).__name__}")
    state = saved.get("state", {})
    expected, found = ({name: tuple(t.shape) for name, t in s.items()} for s in (policy.state, state))
    if not expected.items() <= found.items():  # A policy may make more on its first use.
        raise ValueError(f"{type(policy).__name__} needs a state of shapes {expected}, not {found}")
    return {name: t.to(policy.state.get(name, t), copy=True) for name, t in state.items()}
