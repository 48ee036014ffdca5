"""From local values to values across groups, in one collective a group."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._groups import NamedGroups, all_reduce_
from ._local import ALL_IN_ONE, Tally, local_max, local_pth_sum
from ._powers import p_norm


def reduce_powers(
    params: Sequence[Tensor],
    norm_type: float,
    reduce_groups: NamedGroups,
    tally: Tally = ALL_IN_ONE,
    riders: Tensor | None = None,
) -> Tensor:
    """The sum of `|g| ** p`, or the largest `|g|`, across each group in turn, followed by `riders`.

    Riders are non-negative values that share the message, and set its device. The message does not grow
    with the number of ranks, so this is the route to take whenever the powers fit in float64.
    """
    if norm_type < math.inf and params:
        message = with_riders(local_pth_sum(params, norm_type, tally), riders)
    else:
        message = with_riders(local_max(params, tally), riders)
    if not reduce_groups:
        return message
    if norm_type < math.inf:
        return all_reduce_(message, reduce_groups, dist.ReduceOp.SUM)
    # MAX may drop a NaN, so NaN travels as infinity, and infinity as the largest finite value.
    largest = sys.float_info.max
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
    return value if riders is None else torch.cat([value.to(riders.device), riders])
