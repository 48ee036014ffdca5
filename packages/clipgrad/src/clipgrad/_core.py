"""Measuring and clipping by a plan. Every public function ends here."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _backends
from ._groups import message_device
from ._internals import attributes
from ._layout import Plan
from ._local import Slots
from ._partial import PartialSum, partial_flags, partial_sums
from ._powers import DOUBLE_DTYPES, p_norm, powers_fit, wide_dtype
from ._reduce import reduce_norms, reduce_powers, with_riders


class Measurement(NamedTuple):
    exact: Tensor  # the norm, in float64 if the device has it
    dtype: torch.dtype  # in which callers get it
    parts: Tensor  # the norm in each slot, within this pipeline stage
    partial: list[PartialSum]


def measure(plan: Plan, p: float, slots: Slots | None = None, counted: Tensor | None = None) -> Measurement:
    """The norm of the whole gradient. With `slots`, each parameter's norm travels in the same messages.

    A slot that is False in `counted` adds nothing to the norm, but makes it NaN by not being finite.
    """
    dtype, gradients, size = _norm_dtype(plan), plan.gradients, slots.size if slots else 1
    flags = partial_flags(plan) if plan.groups else None
    if powers_fit(p, dtype, gradients.device):
        message = reduce_powers(gradients, p, plan.groups, slots, flags)
        message = message ** (1 / p) if p < math.inf else message
    else:
        message = reduce_norms(with_riders(gradients.norms(p, slots), flags), p, plan.groups)
    parts, partial = (message, []) if flags is None else (message[:size], partial_sums(plan, message[size:]))

    if partial:
        slot_of = dict(
            zip(map(id, plan.params), slots.places if slots else [0] * len(plan.params), strict=True)
        )
        for each, norm in zip(
            partial, _backends.Batch([each.whole for each in partial]).norms(p), strict=True
        ):
            slot = slot_of[id(each.param)]
            parts[slot] = p_norm(torch.stack([parts[slot], norm * each.stages ** (-1 / p)]), p)
    exact = p_norm(parts if counted is None else parts * counted.to(parts.device), p)
    if plan.pp_group is not None:
        # Stages may differ in dtype, so they take the route that suits all.
        exact = reduce_norms(
            exact.to(message_device([plan.pp_group], gradients.device)), p, [("pipeline", plan.pp_group)]
        )
    return Measurement(exact.to(gradients.device, wide_dtype(gradients.device)), dtype, parts, partial)


def _norm_dtype(plan: Plan) -> torch.dtype:
    # The parameters' dtypes, unlike the gradients', are known to a rank that has no gradient.
    return torch.float32 if DOUBLE_DTYPES.isdisjoint(attributes(plan.params, "dtype")) else torch.float64


def clip_factor(exact: Tensor, norm: Tensor, max_norm: Tensor | float) -> Tensor:
    """Exactly 1, unless the norm that the caller sees is finite and above `max_norm`."""
    return torch.where((norm > max_norm) & (norm < math.inf), max_norm / exact, 1.0)


def measure_and_clip(
    plan: Plan, p: float, max_norm: float = math.inf, error_if_nonfinite: bool = False
) -> Tensor:
    """Return the norm of the whole gradient, and scale the gradients if it is above `max_norm`."""
    device = plan.gradients.device
    with torch.set_grad_enabled(False):
        if p == 2 and device.type == "cpu" and not plan.groups and plan.pp_group is None:
            exact = torch.scalar_tensor(
                plan.gradients.norm_on_host(), dtype=wide_dtype(device), device=device
            )
            dtype = _norm_dtype(plan)
        else:
            exact, dtype, _, _ = measure(plan, p)
        norm = exact.to(dtype=dtype)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"the gradient norm of order {p} is non-finite ({norm.item()}), so the gradients cannot be "
                "clipped; pass error_if_nonfinite=False to leave them as they are"
            )
        if max_norm < math.inf and not norm.is_cpu:
            plan.gradients.scale_(clip_factor(exact, norm, max_norm))
        elif max_norm < math.inf and max_norm < norm.item() < math.inf:  # On the host, looking costs less.
            plan.gradients.scale_(
                torch.scalar_tensor(max_norm / exact.item(), dtype=exact.dtype, device=device)
            )
    return norm
