"""Norms by module: a slot in the message for each parameter's name, and sums over them afterwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._layout import Plan
from ._powers import p_norm


def agreed_names(names: Sequence[str], plan: Plan) -> list[str]:
    """Every name on this stage's ranks, which differ where each has its own experts. All get one list."""
    union = list(names)
    for _, group in plan.groups:
        lists: list[list[str]] = [[] for _ in range(group.size())]
        dist.all_gather_object(lists, union, group)
        union = list(dict.fromkeys(name for each in lists for name in each))
    return union


def module_norms(names: Sequence[str], norms: Tensor, p: float, depth: int | None) -> dict[str, float]:
    members = defaultdict(list)
    for slot, name in enumerate(names):
        path = name.split(".")[:-1]
        members[".".join(path[:depth])].append(slot)
    # One padded table, since a tensor op for each module would cost more than the step.
    table = torch.full((max(map(len, members.values()), default=1), len(members)), len(names)).numpy()
    for column, slots in enumerate(members.values()):
        table[: len(slots), column] = slots
    padded = torch.cat([norms.cpu()[: len(names)], torch.zeros(1, dtype=norms.dtype)])
    return dict(zip(members, p_norm(padded[torch.from_numpy(table)], p).tolist(), strict=True))
