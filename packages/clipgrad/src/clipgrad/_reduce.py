"""From local values to values across groups, in one collective a group."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._groups import NamedGroups, all_reduce_
from ._local import Gradients, Slots
from ._powers import p_norm

# Parameters, or their gradients if those are at hand already.
Params = Sequence[Tensor] | Gradients


def local_pth_sum(params: Params, p: float, slots: Slots | None = None) -> Tensor:
    if not params:
        raise RuntimeError("cannot sum the gradients of an empty list of parameters")
    return _gradients(params).pth_sums(p, slots)


def local_max(params: Params, slots: Slots | None = None) -> Tensor:
    """The largest `|g|` in this rank's gradients of non-zero weight, or zero if there are none."""
    return _gradients(params).norms(math.inf, slots)


def _gradients(params: Params) -> Gradients:
    return params if isinstance(params, Gradients) else Gradients(params)


def reduce_powers(
    params: Params,
    norm_type: float,
    reduce_groups: NamedGroups,
    slots: Slots | None = None,
    riders: Tensor | None = None,
) -> Tensor:
    """The sum of `|g| ** p`, or the largest `|g|`, across each group in turn, followed by `riders`.

    Riders are non-negative values that share the message, and set its device. The message does not grow
    with the number of ranks, so this is the route to take whenever the powers fit in float64.
    """
    is_sum = norm_type < math.inf
    local = local_pth_sum(params, norm_type, slots) if is_sum and params else local_max(params, slots)
    message = with_riders(local, riders)
    if not reduce_groups:
        return message
    if is_sum:
        return all_reduce_(message, reduce_groups, dist.ReduceOp.SUM)
    # MAX may drop a NaN, so NaN travels as infinity, and infinity as the largest finite value.
    largest = torch.finfo(message.dtype).max
    message = all_reduce_(message.nan_to_num(math.inf, largest), reduce_groups, dist.ReduceOp.MAX)
    return message.masked_fill(message == math.inf, math.nan).masked_fill(message == largest, math.inf)


def reduce_norms(norms: Tensor, p: float, groups: Sequence[tuple[str, dist.ProcessGroup]]) -> Tensor:
    """Combine norms across each group in turn. Every rank gets a row of its own, so any range is safe."""
    for name, group in groups:
        rows = norms.new_zeros(group.size(), *norms.shape)
        rows[group.rank()] = norms
        norms = p_norm(all_reduce_(rows, [(name, group)], dist.ReduceOp.SUM), p)
    return norms


def with_riders(value: Tensor, riders: Tensor | None) -> Tensor:
    return value if riders is None else torch.cat([value.to(riders), riders])
