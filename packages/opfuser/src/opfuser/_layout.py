"""Flatten nested modules into basic operations and the modules that have to be called as such."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ._private import has_hooks
from .op import BasicOperation, FusibleOperation


class Call(NamedTuple):
    """A module that no fusion can reach into."""

    module: nn.Module
    num_extra_inputs: int = 0
    num_extra_outputs: int = 0
    is_skip_end: bool = False


Item = BasicOperation | Call


def lay_out(modules: Iterable[nn.Module], recompute: str) -> list[Item]:
    items: list[Item] = []
    for module in modules:
        if not isinstance(module, FusibleOperation):
            items.append(Call(module))
            continue
        inside = lay_out_inside(module, recompute)
        if _must_be_called(module, recompute):
            public = [item for item in inside if not item.is_skip_end]
            inputs = sum([item.num_extra_inputs for item in public])
            outputs = sum([item.num_extra_outputs for item in public])
            items.append(Call(module, inputs, outputs))
        else:
            items += inside
    return items


def lay_out_inside(module: FusibleOperation, recompute: str) -> list[Item]:
    before, children, after = module.parts()
    return [*before, *lay_out(children, recompute), *after]


def _must_be_called(module: FusibleOperation, recompute: str) -> bool:
    return (
        has_hooks(module)
        or type(module).forward is not FusibleOperation.forward
        or "forward" in module.__dict__
        or module.recompute not in (None, recompute)
    )
