"""Every private PyTorch name that opfuser uses, each with its reason."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

Binding = tuple[dict[str, Any], str, Tensor | None]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its `forward`. PyTorch has no public query."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    )


def members(container: nn.Module) -> list[nn.Module]:
    """The children in order. `children()` drops one that is listed twice."""
    return [child for child in container._modules.values() if child is not None]


def in_func_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or a relative is running. PyTorch has no public query."""
    return torch._C._are_functorch_transforms_active()


def write_count(tensor: Tensor) -> int:
    """How often `tensor` was written in place. Nothing public shows a write."""
    return tensor._version


def take_saved_tensors(node: Any) -> tuple[Tensor, ...]:
    """Unpack a node's tensors and, unless the graph is retained, make the node let go of them.

    Otherwise autograd holds them all until the whole node has finished.
    """
    tensors = node.saved_tensors
    node.maybe_clear_saved_tensors()
    return tensors


def bindings(roots: Iterable[nn.Module]) -> list[Binding]:
    """Which tensor each parameter and buffer name stands for right now."""
    return [
        (table, name, tensor)
        for root in roots
        for module in root.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
    ]


@contextmanager
def rebound(earlier: list[Binding]) -> Iterator[None]:
    """Put earlier bindings back for a while. `setattr` refuses `functional_call`'s plain tensors."""
    changed = [(table, name, tensor) for table, name, tensor in earlier if table.get(name) is not tensor]
    current = [(table, name, table.get(name)) for table, name, _ in changed]
    for table, name, tensor in changed:
        table[name] = tensor
    try:
        yield
    finally:
        for table, name, tensor in current:
            table[name] = tensor
