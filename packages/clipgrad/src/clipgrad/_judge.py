"""One step's decision: the norm, whether to step, and the factor that each gradient is still to get."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._arguments import Parameters, checked_limit, unique_tensors
from ._core import clip_factor, measure
from ._layout import ParamSet, Plan, make_plan
from ._local import Gradients, Slots
from ._partial import settle_
from ._policies import AGC, Policy, keep_in_place
from ._powers import wide_dtype
from ._report import agreed_names
from ._units import clip_units_, sort_by_groups

Selection = Parameters | Callable[[str, Tensor], bool]


class Share(NamedTuple):
    params: list[Tensor]
    factor: Tensor
    gradients: Gradients | None = None  # if they are at hand already

    def scale_(self) -> None:
        if not (self.factor.is_cpu and self.factor.item() == 1):
            (self.gradients or Gradients(self.params)).scale_(self.factor)


class Verdict(NamedTuple):
    norm: Tensor
    finite: Tensor
    proceed: Tensor  # finite, and no spike
    shares: list[Share]


class Judge:
    """A Clipper's settings, and what it has learnt of the model's names."""

    def __init__(
        self,
        policy: Policy,
        skip_policy: Policy | None,
        unclipped: Selection,
        p: float,
        pp_group: dist.ProcessGroup | None,
    ) -> None:
        self.policy, self.skip_policy, self.p, self._pp_group = policy, skip_policy, p, pp_group
        self._unclipped = unclipped if callable(unclipped) else unique_tensors(unclipped, "unclipped")
        self._own_names: list[tuple[str, bool]] | None = None
        self._slots = Slots([], 1)
        self._counted: Tensor | None = None
        self.names: list[str] = []  # of every rank's parameters, by slot
        self.norms: Tensor | None = None

    def __call__(self, named: Mapping[str, Tensor], scale: Tensor | None) -> Verdict:
        """`scale` is the loss's, which the factors then take out too."""
        plan, left_out = make_plan([ParamSet([*named.values()])], self._pp_group), self._left_out(named)
        self._agree_on([(name, name not in left_out) for name in named], plan)
        exact, dtype, self.norms, partial = measure(plan, self.p, self._slots, self._counted)
        unscale = torch.ones_like(exact) if scale is None else 1 / scale.to(exact)
        if scale is not None:
            exact, self.norms = exact * unscale, self.norms / scale.to(self.norms)
        norm = exact.to(dtype)
        proceed = finite = norm < math.inf
        if self.skip_policy is not None:
            proceed = finite & (norm.to(exact.dtype) <= _limit(self.skip_policy, norm))

        clipped = (
            {name: param for name, param in named.items() if name not in left_out} if left_out else named
        )
        if isinstance(self.policy, AGC):
            excluded = _names_in(named, self.policy.exclude, "AGC's exclude")
            batches = sort_by_groups({name: param for name, param in clipped.items() if name not in excluded})
            settle_(partial)
            clip_units_(batches, self.policy.clipping, self.policy.eps, unscale, proceed)
        factor = clip_factor(exact, norm, _limit(self.policy, norm))
        if scale is not None:
            factor = torch.where(finite, factor * unscale, 1.0)
        if not left_out and not partial:
            return Verdict(norm, finite, proceed, [Share(plan.params, factor, plan.gradients)])
        others = Share([named[name] for name in left_out], torch.where(finite, unscale, 1.0))
        return Verdict(norm, finite, proceed, [Share([*clipped.values()], factor), others])

    def _left_out(self, named: Mapping[str, Tensor]) -> dict[str, None]:
        selection = self._unclipped
        if callable(selection) and not isinstance(selection, torch.nn.Module):
            return {name: None for name, param in named.items() if selection(name, param)}
        return _names_in(named, selection, "unclipped")

    def _agree_on(self, names: list[tuple[str, bool]], plan: Plan) -> None:
        if names == self._own_names:
            return
        agreed = agreed_names(dict(names), plan)
        slot_of = {name: slot for slot, name in enumerate(agreed)}
        self._own_names, self.names = names, list(agreed)
        self._slots = Slots([slot_of[name] for name, _ in names], max(len(agreed), 1))
        self._counted = None
        if not all(agreed.values()):
            self._counted = torch.tensor([*agreed.values()], device="cpu").to(plan.gradients.device)


def _names_in(named: Mapping[str, Tensor], chosen: Parameters, what: str) -> dict[str, None]:
    """In the model's order."""
    params = unique_tensors(chosen)
    if not params:
        return {}
    ids, known = set(map(id, params)), set(map(id, named.values()))
    # One that has been replaced gets no gradient. One that a trainer does not step may.
    if any(id(param) not in known and param.requires_grad and param.grad is None for param in params):
        raise ValueError(f"{what} holds tensors that are not the model's; pass their module")
    return {name: None for name, param in named.items() if id(param) in ids}


def _limit(policy: Policy, norm: Tensor) -> Tensor | float:
    wide = wide_dtype(norm.device)
    homes = {
        name: t.to(norm.device, wide if t.dtype == torch.float64 else t.dtype, non_blocking=norm.is_cuda)
        for name, t in policy.state.items()
    }
    # A CUDA graph advances the state only if that stays in its place, so the policy works on copies.
    policy.state = {name: home.clone() for name, home in homes.items()}
    # The policy sees the rounded norm, so that one which returns it clips nothing.
    limit = policy.limit(norm.to(wide))
    keep_in_place(policy, homes)
    if getattr(limit, "is_cpu", True) and not (norm.is_cpu and norm.isnan()):
        checked_limit(limit, f"the limit of {type(policy).__name__}")
    return limit
