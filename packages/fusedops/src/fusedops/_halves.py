"""Saves autograd from concatenating two gradients that already lie side by side.

The backward node of `chunk` always calls `cat`. Going round that node would hide the halves from hooks and
from `autograd.grad`. So the graph stays as it is, and just before the node runs, its gradients are swapped
for stand-ins whose `cat` is a view.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._torch_private import is_transformed, wrapper_like

_SPLITS = ("SplitBackward0", "SplitWithSizesBackward0")
_WORTHWHILE_ELEMENTS = 1 << 16  # below this, the copy takes less time than avoiding it


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor whose last dimension these two are the halves of, if they lie so in memory."""
    adjacent = (
        type(first) is type(second) is Tensor
        and (first.shape, first.stride(), first.dtype) == (second.shape, second.stride(), second.dtype)
        and first.dim() > 0
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() - first.storage_offset() == first.shape[-1] * first.stride(-1)
    )
    return first.as_strided((*first.shape[:-1], 2 * first.shape[-1]), first.stride()) if adjacent else None


def are_recorded_halves(first: Tensor, second: Tensor) -> bool:
    """Whether backward would concatenate the gradients of these two, at a cost worth avoiding."""
    return (
        not torch.compiler.is_compiling()
        and type(first) is type(second) is Tensor
        and first.grad_fn is not None
        and first.grad_fn is second.grad_fn
        and first.grad_fn.name() in _SPLITS
        and first.numel() >= _WORTHWHILE_ELEMENTS
        and torch.is_grad_enabled()
        and not is_transformed()
    )


def skip_concatenation(grads: tuple[Tensor | None, ...]) -> tuple[Tensor, ...] | None:
    """A pre-hook for the node that split a tensor."""
    halves = [grad for grad in grads if grad is not None]
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not len(grads) == len(halves) == 2:
        return None
    return None if joined(*halves) is None else tuple(map(_Half, halves))


class _Half(Tensor):
    plain: Tensor

    def __new__(cls, plain: Tensor) -> _Half:
        half = wrapper_like(cls, plain)
        half.plain = plain
        return half

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def unwrap(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [unwrap(each) for each in arg]
            return arg.plain if isinstance(arg, _Half) else arg

        args = unwrap(args)
        if op is torch.ops.aten.cat.default and len(args[0]) == 2:
            dim = args[1] if len(args) > 1 else 0
            if dim in (-1, args[0][0].dim() - 1) and (whole := joined(*args[0])) is not None:
                return whole
        return op(*args, **{name: unwrap(arg) for name, arg in (kwargs or {}).items()})
