"""Generators of one operation's own, whose numbers no other thread or rank has a share in."""

from typing import Any

import torch

from ._private import with_real_tensors


def new_seed(group: Any = None) -> int:
    """It follows `torch.manual_seed`, differs among the ranks of `group`, and waits for no device."""
    with with_real_tensors():
        (seed,) = torch.randint(1 << 48, (1,), device="cpu").tolist()
    return seed if group is None else seed + group.rank


def generator_for(device: torch.device, seed: int) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
