"""Norms by module: a slot in the message for each parameter's name, and sums over them afterwards."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._layout import Plan
from ._powers import p_norm


def agreed_names(names: dict[str, bool], plan: Plan) -> dict[str, bool]:
    """Every name on this stage's ranks, with its flag. They differ where each rank has its own experts."""
    home = plan.gradients.device
    for _, group in plan.groups:
        tables: list[dict[str, bool]] = [{} for _ in range(group.size())]
        # It sends from the current device, which need not be the parameters'.
        with torch.cuda.device(home) if home.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(tables, names, group)
        names = {name: flag for table in tables for name, flag in table.items()}
    return names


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
