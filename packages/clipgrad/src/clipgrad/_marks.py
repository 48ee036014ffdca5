"""What a parameter's type cannot say about how it is spread over ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist
from torch import Tensor

from ._arguments import Parameters, unique_tensors
from ._groups import checked_group

_ATTRIBUTE = "_clipgrad_marks"

Dim = int | Literal["whole"] | None


@dataclass(frozen=True)
class Marks:
    sharded: tuple[dist.ProcessGroup, ...] = ()
    replicated: tuple[dist.ProcessGroup, ...] = ()
    dims: tuple[Dim, ...] = ()  # one for each of `sharded`

    def __reduce__(self) -> tuple[type[Marks], tuple[()]]:
        # A process group cannot be pickled, and must not stop a model from being saved.
        return Marks, ()


def marks_of(param: Tensor) -> Marks | None:
    return getattr(param, _ATTRIBUTE, None)


def mark_sharded(parameters: Parameters, *groups: dist.ProcessGroup, dim: Dim = None) -> None:
    """Declare that each rank of `groups` holds a different part, so that all the parts count.

    This is for splits that no DTensor describes: experts, or Megatron-style tensor parallelism. Mark on
    every rank of the groups, after anything that replaces the parameters, such as `fully_shard`.

    Args:
        parameters: A module, a tensor or an iterable of tensors.
        groups: Process groups that include this rank. They add to those of earlier calls.
        dim: Only `AGC` needs it: the dimension that is cut, or "whole" if each rank's tensor is complete.
    """
    if not (dim is None or dim == "whole" or isinstance(dim, int)):
        raise ValueError(f'dim must be an integer, "whole" or None, not {dim!r}')
    _mark(unique_tensors(parameters), groups, sharded=True, dim=dim)


def mark_replicated(parameters: Parameters, *groups: dist.ProcessGroup) -> None:
    """Declare that the ranks of `groups` hold the same gradient, so that it counts once.

    This is for weights tied between pipeline stages, and for exceptions to an earlier `mark_sharded` or to
    a parallel state. Any other plain tensor is taken to be replicated already.

    Args:
        parameters: A module, a tensor or an iterable of tensors.
        groups: Process groups that include this rank. They add to those of earlier calls.
    """
    _mark(unique_tensors(parameters), groups, sharded=False)


def _mark(
    params: list[Tensor], groups: tuple[dist.ProcessGroup, ...], *, sharded: bool, dim: Dim = None
) -> None:
    if not groups:
        raise TypeError("marking parameters needs at least one process group")
    for group in groups:
        checked_group(group, "each group")
    for param in params:
        old = marks_of(param) or Marks()
        split = {group: cut for group, cut in zip(old.sharded, old.dims, strict=True) if group not in groups}
        same = tuple(group for group in old.replicated if group not in groups)
        if sharded:
            split |= dict.fromkeys(groups, dim)
        setattr(
            param, _ATTRIBUTE, Marks(tuple(split), same if sharded else same + groups, tuple(split.values()))
        )
