"""What a parameter's type cannot say about how it is spread over ranks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch.distributed as dist
from torch import Tensor, nn

from ._arguments import Parameters, unique_tensors
from ._gradients import as_trained
from ._groups import checked_group
from ._internals import tables_of

# A list of one `Marks`, which a parameter shares with its module so that a later mark reaches both.
_CELL = "_clipgrad_cell"
_MODULE_MARKS = "_clipgrad_module_marks"

Dim = int | Literal["whole"] | None


@dataclass(frozen=True)
class Marks:
    sharded: tuple[dist.ProcessGroup, ...] = ()
    replicated: tuple[dist.ProcessGroup, ...] = ()
    dims: tuple[Dim, ...] = ()  # one for each of `sharded`
    is_lost: bool = False

    def __deepcopy__(self, memo: object) -> Marks:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be pickled, and must not stop a model from being saved.
        return Marks, ((), (), (), True)


class _ModuleMarks:
    """The marks of one module's own parameters by name, for those that take their places.

    `to_empty`, `load_state_dict(assign=True)`, `fully_shard` and `deepcopy` all make new parameters, and a
    clip may be given only those. So each of these is listed in `alive`, its copies too.
    """

    alive: ClassVar[weakref.WeakSet[_ModuleMarks]] = weakref.WeakSet()

    def __init__(self, module: nn.Module) -> None:
        parameters, children = tables_of(module)
        named = {name: param for name, param in parameters.items() if param is not None}
        cells = dict(zip(named, (vars(p)[_CELL] for p in as_trained([*named.values()])), strict=True))
        self.__setstate__({"parameters": parameters, "children": children, "cells": cells})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parameters, self.children, self.cells = state["parameters"], state["children"], state["cells"]
        self.alive.add(self)

    def hand_down(self) -> None:
        """A parameter under a new name, such as an adapter's, need not be spread as the others are."""
        for name, param in self.parameters.items():
            if param is not None and not hasattr(param, _CELL):
                _give(param, self.cells.get(name, [Marks(is_lost=True)]))
        for child in self.children.values():
            for param in () if child is None or _MODULE_MARKS in vars(child) else _unrecorded(child):
                _give(param, [Marks(is_lost=True)])


def _unrecorded(module: nn.Module) -> Iterator[Tensor]:
    for each in module.modules():
        yield from () if _MODULE_MARKS in vars(each) else each.parameters(recurse=False)


def _give(param: Tensor, cell: list[Marks]) -> None:
    vars(as_trained([param])[0]).setdefault(_CELL, cell)


def _hand_down() -> None:
    for record in list(_ModuleMarks.alive):
        record.hand_down()


def marks_of_each(params: Sequence[Tensor]) -> list[Marks | None]:
    _hand_down()
    cells = list(map(getattr, params, itertools.repeat(_CELL), itertools.repeat(None)))
    return [cell and cell[0] for cell in cells] if any(cells) else cells


def mark_sharded(parameters: Parameters, *groups: dist.ProcessGroup, dim: Dim = None) -> None:
    """Declare that each rank of `groups` holds a different part, so that all the parts count.

    This is for splits that no DTensor describes: experts, or Megatron-style tensor parallelism. Mark on
    every rank of the groups.

    Args:
        parameters: A module, a tensor or an iterable of tensors. A module hands its marks on to copies, and
            to parameters that replace its own.
        groups: Process groups that include this rank. They add to those of earlier calls.
        dim: Only `AGC` needs it: the dimension that is cut, or "whole" if each rank's tensor is complete.
    """
    if not (dim is None or dim == "whole" or isinstance(dim, int)):
        raise ValueError(f'dim must be an integer, "whole" or None, not {dim!r}')
    _mark(parameters, groups, sharded=True, dim=dim)


def mark_replicated(parameters: Parameters, *groups: dist.ProcessGroup) -> None:
    """Declare that the ranks of `groups` hold the same gradient, so that it counts once.

    This is for weights tied between pipeline stages, and for exceptions to an earlier `mark_sharded` or to
    a parallel state. Any other plain tensor is taken to be replicated already.

    Args:
        parameters, groups: As for `mark_sharded`.
    """
    _mark(parameters, groups, sharded=False)


def _mark(
    parameters: Parameters, groups: tuple[dist.ProcessGroup, ...], *, sharded: bool, dim: Dim = None
) -> None:
    if not groups:
        raise TypeError("marking parameters needs at least one process group")
    for group in groups:
        checked_group(group, "each group")
    params = unique_tensors(parameters)
    if not all(hasattr(param, _CELL) for param in params):
        _hand_down()
    for param in params:
        cell = vars(param).setdefault(_CELL, [Marks()])
        old = cell[0]
        split = {group: cut for group, cut in zip(old.sharded, old.dims, strict=True) if group not in groups}
        same = tuple(group for group in old.replicated if group not in groups)
        if sharded:
            split |= dict.fromkeys(groups, dim)
        cell[0] = Marks(tuple(split), same if sharded else same + groups, tuple(split.values()))
    for module in parameters.modules() if isinstance(parameters, nn.Module) else ():
        vars(module)[_MODULE_MARKS] = _ModuleMarks(module)
