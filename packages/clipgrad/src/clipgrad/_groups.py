"""Process groups: who is in them, and the one collective that clipgrad uses."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The names are for error messages. None stands for a kind of parallelism that is switched off.
NamedGroups: TypeAlias = "Sequence[tuple[str, dist.ProcessGroup | None]]"


def checked_group(group: object, name: str) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{name} must be a ProcessGroup that includes this rank, as from mesh.get_group, not {group!r}"
        )
    return group


def ranks_of(*groups: dist.ProcessGroup) -> frozenset[int]:
    return frozenset().union(*map(dist.get_process_group_ranks, groups))


_mesh_ranks: weakref.WeakKeyDictionary[DeviceMesh, frozenset[int]] = weakref.WeakKeyDictionary()


def ranks_on(mesh: DeviceMesh) -> frozenset[int]:
    if mesh not in _mesh_ranks:  # A mesh works its table out anew each time.
        _mesh_ranks[mesh] = frozenset(mesh.mesh.flatten().tolist())
    return _mesh_ranks[mesh]


def get_device_type() -> str:
    """The type of this machine's accelerator, or "cpu"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def message_device(groups: Iterable[dist.ProcessGroup], home: torch.device) -> torch.device:
    """Go by the back ends: offloaded gradients, or a rank with none, say nothing of what peers will use."""
    backends = [entry for group in groups for entry in dist.get_backend_config(group).split(",")]
    on_cpu = all(entry.endswith(":gloo") for entry in backends)
    if on_cpu:
        return torch.device("cpu")
    return torch.device(get_device_type()) if home.type == "cpu" else home


def all_reduce_(message: Tensor, groups: NamedGroups, op: dist.ReduceOp.RedOpType) -> Tensor:
    """Reduce in place across each group in turn."""
    for name, group in groups:
        if group is None:
            continue
        try:
            dist.all_reduce(message, op=op, group=group)
        except RuntimeError as error:
            error.add_note(f"clipgrad was reducing across the {name} group, all of whose ranks must call it")
            raise
    return message
