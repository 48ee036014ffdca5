"""Measuring and clipping by a plan. Every public function ends here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _backends
from ._groups import message_device
from ._internals import attributes
from ._layout import Plan
from ._local import Tally, at_home, local_norms, scale_gradients_
from ._partial import PartialSum, partial_flags, partial_sums
from ._powers import DOUBLE_DTYPES, p_norm, powers_fit
from ._reduce import reduce_norms, reduce_powers, with_riders


class Measurement(NamedTuple):
    exact: Tensor  # the norm, in float64
    dtype: torch.dtype  # in which callers get it
    parts: Tensor  # the norm in each slot, within this pipeline stage
    partial: list[PartialSum]


def measure(plan: Plan, p: float, slots: Sequence[int] | None = None, size: int = 1) -> Measurement:
    """The norm of the whole gradient. With `slots`, each parameter's norm travels in the same messages."""
    # The parameters' dtypes, unlike the gradients', are known to a rank that has no gradient.
    dtype = torch.float32 if DOUBLE_DTYPES.isdisjoint(attributes(plan.params, "dtype")) else torch.float64
    tally = Tally(plan.weights, slots, size)
    flags = partial_flags(plan) if plan.groups else None
    if powers_fit(p, dtype):
        message = reduce_powers(plan.params, p, plan.groups, tally, flags)
        message = message ** (1 / p) if p < math.inf else message
    else:
        message = reduce_norms(with_riders(local_norms(plan.params, p, tally), flags), p, plan.groups)
    parts, partial = (message, []) if flags is None else (message[:size], partial_sums(plan, message[size:]))

    if partial:
        slot_of = dict(zip(map(id, plan.params), slots or [0] * len(plan.params), strict=True))
        for each, norm in zip(partial, _backends.norms([each.whole for each in partial], p), strict=True):
            slot = slot_of[id(each.param)]
            parts[slot] = p_norm(torch.stack([parts[slot], norm * each.stages ** (-1 / p)]), p)
    exact = p_norm(parts, p)
    if plan.pp_group is not None:
        # Stages may differ in dtype, so they take the route that suits all.
        exact = reduce_norms(exact.to(message_device([plan.pp_group])), p, [("pipeline", plan.pp_group)])
    return Measurement(at_home(exact, plan.params), dtype, parts, partial)


def clip_factor(exact: Tensor, norm: Tensor, max_norm: Tensor | float) -> Tensor:
    """Exactly 1, unless the norm that the caller sees is finite and above `max_norm`."""
    return torch.where((norm > max_norm) & (norm < math.inf), max_norm / exact, 1.0)


@torch.no_grad()
def measure_and_clip(
    plan: Plan, p: float, max_norm: float = math.inf, error_if_nonfinite: bool = False
) -> Tensor:
    """Return the norm of the whole gradient, and scale the gradients if it is above `max_norm`."""
    exact, dtype, _, _ = measure(plan, p)
    norm = exact.to(dtype)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradient norm of order {p} is non-finite ({norm.item()}), so the gradients cannot be "
            "clipped; pass error_if_nonfinite=False to leave them as they are"
        )
    # On the host, looking at the norm costs less than computing a factor of 1.
    if max_norm < math.inf and not (norm.is_cpu and norm.item() <= max_norm):
        scale_gradients_(plan.params, clip_factor(exact, norm, max_norm))
    return norm
