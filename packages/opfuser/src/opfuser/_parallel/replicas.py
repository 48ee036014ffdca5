"""Sum the gradients of replicated parameters that see only this rank's tokens or heads."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._layout import has_own_forward
from .._ops.weighted import Weighted
from .._private import child_named, never_compiled, next_sequence_nr, own_parameters, rebound
from ..op import BasicOperation, FusibleOperation
from .group import Group
from .parameters import is_distributed, with_summed_gradients
from .uses import Gradient, Region, sum_uses

Module = TypeVar("Module", bound=nn.Module)


def sequence_parallel(module: Module, group: Any = None) -> Module:
    """Sum the gradients of `module`'s parameters over the ranks of `group`, and return `module`.

    It is for a module that each rank calls on its own tokens, such as an embedding, a final norm or a head.
    DTensors are left alone, and nothing is summed twice.

    Args:
        module: Any module.
        group: A process group or a one-dimensional DeviceMesh. By default, all ranks.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"sequence_parallel takes a torch.nn.Module, not {type(module).__name__}")
    _watch_wrappers()
    _adopt(module, Group(group))
    return module


def _adopt(module: nn.Module, group: Group) -> None:
    vars(module)["_wrappers_group"] = group
    sum_gradients(module, group)


@cache
def _watch_wrappers() -> None:
    register_module_module_registration_hook(_on_assignment)


def _on_assignment(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A wrapper that takes a module's place, as LoRA's does, gets the same tokens."""
    old = child_named(parent, name)
    if old is not None and new is not None and "_wrappers_group" in vars(old) and old in new.modules():
        _adopt(new, vars(old)["_wrappers_group"])


def sum_gradients(root: nn.Module, group: Group) -> None:
    """Of all its parameters."""
    for module in _parts(root, enters_fsdp=True):
        _tell_pipelines(module, group)
        # FSDP, checkpointing and the user can all call a part by itself, so each needs its hooks.
        is_plain_part = not isinstance(module, FusibleOperation) and any(True for _ in module.parameters())
        if is_plain_part or (module is root and not _is_operation(module)):
            _hook(module, group, by_tokens=True, of_output=Gradient.PARTIAL)


def sum_gradients_before_rows(module: nn.Module, group: Group, precedes_row: bool) -> None:
    """Of the parameters that it uses on a rank's share of the features. It holds parallel Linears."""
    summing = vars(module).get("_summing")
    if _is_operation(module) or (summing and summing.of_output is Gradient.PARTIAL):
        return
    whole = [part for part in module.modules() if not getattr(part, "parallel", None)]
    if any(map(own_parameters, whole)):
        _hook(
            module, group, by_tokens=False, of_output=Gradient.PARTIAL if precedes_row else Gradient.UNKNOWN
        )


class _Summing(NamedTuple):
    group: Group
    by_tokens: bool
    of_output: Gradient
    calls: list[tuple[ExitStack, int | None]]  # that are running: the swap, and the first node to look at


def _hook(module: nn.Module, group: Group, by_tokens: bool, of_output: Gradient) -> None:
    if not has_summing_hooks(module):
        # After FSDP has gathered the parameters, and before a hook such as weight_norm's reads them.
        module.register_forward_pre_hook(_before_call, prepend=not _is_fsdp(module))
        module.register_forward_hook(_after_call, prepend=True, with_kwargs=True, always_call=True)
    # A pipeline plans, and so comes here, inside the call of a module around it.
    calls = vars(module)["_summing"].calls if has_summing_hooks(module) else []
    vars(module)["_summing"] = _Summing(group, by_tokens, of_output, calls)


def has_summing_hooks(module: nn.Module) -> bool:
    return "_summing" in module.__dict__


def _is_operation(module: nn.Module) -> bool:
    """Whether only pipelines compute with its parameters."""
    return isinstance(module, BasicOperation | Weighted) and not has_own_forward(module, FusibleOperation)


def _tell_pipelines(module: nn.Module, group: Group) -> None:
    """They compute with opfuser's operations and, after `fuse`, with torch.nn's own layers."""
    is_known = isinstance(module, FusibleOperation) or type(module).__module__.startswith("torch.nn.")
    if is_known and not (getattr(module, "parallel", None) or getattr(module, "communicates", False)):
        vars(module)["sequence_group"] = group


def _is_fsdp(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    return isinstance(module, FSDPModule)


def _parts(root: nn.Module, enters_fsdp: bool) -> Iterator[nn.Module]:
    yield root
    for name, child in () if _is_operation(root) else root.named_children():
        if name == "parametrizations" and isinstance(root, FusibleOperation):
            continue  # A pipeline sums the gradient of what they compute.
        if enters_fsdp or _is_operation(child) or not _is_fsdp(child):
            yield from _parts(child, enters_fsdp)


@never_compiled
def _before_call(root: nn.Module, args: Any) -> None:
    """Swap the parameters for the call. A hook on the tensors would not follow a copy or a replacement."""
    (group, by_tokens, _, calls), found = vars(root)["_summing"], []
    for module in _parts(root, enters_fsdp=False) if by_tokens else ():
        _tell_pipelines(module, group)  # It may have been added since.
        if not _is_operation(module):
            found += [binding for binding in own_parameters(module) if not is_distributed(binding[2])]
    parameters = [parameter for *_, parameter in found]
    summed = with_summed_gradients(parameters, group)
    # With nothing left to swap, a call around this one is looking at its graph.
    is_covered = bool(found) and summed is parameters
    calls.append((swap := ExitStack(), None if is_covered else next_sequence_nr()))
    swap.enter_context(rebound([(*binding[:2], new) for binding, new in zip(found, summed, strict=True)]))


@never_compiled
def _after_call(root: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    group, by_tokens, of_output, calls = vars(root)["_summing"]
    if calls:  # An earlier hook may have raised.
        swap, first = calls.pop()
        swap.close()
        if first is not None:
            sum_uses(Region(group, first, (args, kwargs), by_tokens), output, of_output)
