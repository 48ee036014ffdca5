"""Measuring and clipping by a plan. Every public function ends here."""

import math

import torch
from torch import Tensor

from ._groups import message_device
from ._layout import Plan
from ._local import home_device, local_norm, scale_gradients_
from ._partial import partial_flags, partial_norms
from ._reduce import reduce_norms, reduce_powers, with_riders
from ._torch_backend import DOUBLE_DTYPES, p_norm, powers_fit


@torch.no_grad()
def measure_and_clip(
    plan: Plan, p: float, max_norm: float = math.inf, error_if_nonfinite: bool = False
) -> Tensor:
    """Return the norm of the whole gradient, and scale the gradients if it is above `max_norm`."""
    # The parameters' dtypes, unlike the gradients', are known to a rank that has no gradient.
    double = any(param.dtype in DOUBLE_DTYPES for param in plan.params)
    dtype = torch.float64 if double else torch.float32
    exact = _stage_norm(plan, p, dtype)
    if plan.pp_group is not None:
        # Stages may differ in dtype, so they take the route that suits all.
        exact = reduce_norms(exact.to(message_device([plan.pp_group])), p, [("pipeline", plan.pp_group)])
    exact = exact.to(home_device(plan.params))
    norm = exact.to(dtype)

    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradient norm of order {p} is non-finite ({norm.item()}), so the gradients cannot be "
            "clipped; pass error_if_nonfinite=False to leave them as they are"
        )
    if max_norm < math.inf:
        # Decide by the norm that the caller sees.
        too_large = (norm > max_norm) & (norm < math.inf)
        scale_gradients_(plan.params, torch.where(too_large, max_norm / exact, 1.0))
    return norm


def _stage_norm(plan: Plan, p: float, dtype: torch.dtype) -> Tensor:
    flags = partial_flags(plan, message_device(group for _, group in plan.groups)) if plan.groups else None
    if powers_fit(p, dtype):
        message = reduce_powers(plan.params, p, plan.groups, plan.weights, flags)
        norm = message[0] ** (1 / p) if p < math.inf else message[0]
    else:
        message = reduce_norms(with_riders(local_norm(plan.params, p, plan.weights), flags), p, plan.groups)
        norm = message[0]
    partial = partial_norms(plan, message[1:], p)
    return p_norm(torch.stack([norm, *partial]), p) if partial else norm
