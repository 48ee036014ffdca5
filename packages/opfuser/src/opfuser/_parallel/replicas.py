"""Sum the gradients of replicated parameters that see only this rank's tokens or heads."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from torch import nn

from .._layout import has_own_forward
from .._ops.weighted import Weighted
from .._private import never_compiled, own_parameters, rebound
from ..op import BasicOperation, FusibleOperation
from .group import Group
from .parameters import is_distributed, with_summed_gradients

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
    sum_gradients(module, Group(group))
    return module


def sum_gradients(root: nn.Module, group: Group) -> None:
    for module in _parts(root, enters_fsdp=True):
        _tell_pipelines(module, group)
        # FSDP, checkpointing and the user can all call a part by itself, so each needs its hooks.
        is_plain_part = not isinstance(module, FusibleOperation) and any(True for _ in module.parameters())
        if is_plain_part or (module is root and not _is_operation(module)):
            if not has_summing_hooks(module):
                # After FSDP has gathered the parameters, and before a hook such as weight_norm's reads them.
                module.register_forward_pre_hook(_before_call, prepend=not _is_fsdp(module))
                module.register_forward_hook(_after_call, prepend=True, always_call=True)
            # A pipeline plans, and so comes here, inside the call of a module around it.
            swaps = vars(module)["_summing"].swaps if has_summing_hooks(module) else []
            vars(module)["_summing"] = _Summing(group, swaps)


class _Summing(NamedTuple):
    group: Group
    swaps: list[ExitStack]  # of the calls that are running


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
    (group, swaps), found = vars(root)["_summing"], []
    for module in _parts(root, enters_fsdp=False):
        _tell_pipelines(module, group)  # It may have been added since.
        if not _is_operation(module):
            found += [binding for binding in own_parameters(module) if not is_distributed(binding[2])]
    summed = with_summed_gradients([parameter for *_, parameter in found], group)
    swaps.append(ExitStack())
    swaps[-1].enter_context(
        rebound([(*binding[:2], new) for binding, new in zip(found, summed, strict=True)])
    )


@never_compiled
def _after_call(root: nn.Module, args: Any, output: Any) -> None:
    if swaps := vars(root)["_summing"].swaps:  # An earlier hook may have raised.
        swaps.pop().close()
