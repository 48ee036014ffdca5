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
    reason: str = "not an opfuser operation"


Item = BasicOperation | Call


def lay_out(modules: Iterable[nn.Module], recompute: str) -> list[Item]:
    items: list[Item] = []
    for module in modules:
        if not isinstance(module, FusibleOperation):
            items.append(Call(module))
            continue
        inside = lay_out_inside(module, recompute)
        if reason := why_called(module, FusibleOperation, recompute):
            public = [item for item in inside if not item.is_skip_end]
            inputs = sum([item.num_extra_inputs for item in public])
            outputs = sum([item.num_extra_outputs for item in public])
            items.append(Call(module, inputs, outputs, reason=reason))
        else:
            items += inside
    return items


def lay_out_inside(module: FusibleOperation, recompute: str) -> list[Item]:
    before, children, after = module.parts()
    return [*before, *lay_out(children, recompute), *after]


def has_own_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is not kind.forward or "forward" in module.__dict__


def why_called(
    module: nn.Module, kind: type[nn.Module], recompute: str | None = None, ignored_hooks: int = 0
) -> str:
    """What calling `module` does beyond `kind.forward`, if anything."""
    if has_hooks(module, ignored_hooks):
        return "has a hook"
    if has_own_forward(module, kind):
        return "has a forward of its own"
    if recompute is not None and module.recompute not in (None, recompute):
        return f"has recompute={module.recompute!r}"
    return ""
