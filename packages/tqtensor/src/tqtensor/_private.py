"""Every private PyTorch name that tqtensor uses, each with its reason."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import get_sharing_strategy
from torch.utils.data._utils import collate

from ._bits import as_integers

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # Added in March 2026. 2.13 has it.


def swap_memory(first: Any, second: Any) -> None:
    """Exchange two storages' memory. Nothing public takes memory from its storage without freeing it."""
    first._swap_data_ptr_(second)


def is_sent_in_place(shared: Any) -> bool:
    """Whether a shared storage can go to another process as it is. Nothing public says how it is shared.

    One that was shared under another strategy is moved first, and that of `torch.from_file` cannot go at all.
    """
    try:
        return bool(shared._get_shared_fd() >= 0) and get_sharing_strategy() == "file_descriptor"
    except RuntimeError:  # It has a name, and no descriptor.
        return bool(get_sharing_strategy() == "file_system")


def is_wrapper(cls: type) -> bool:
    """Whether a tensor subclass runs its ops itself, so that its memory need not hold its values."""
    return issubclass(cls, Tensor) and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def wrapped_tensors(wrapper: Any) -> list[Tensor]:
    """The tensors inside a wrapper, if it lists them as it would for torch.compile."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else []
    return [inner for name in names if isinstance(inner := getattr(wrapper, name), Tensor)]


def collate_with(samples: Any, stack: Callable[[list[Tensor]], Tensor | None]) -> Any:
    """`default_collate`, with `stack` first asked for each field of tensors.

    PyTorch documents this way to extend it, but only under these names.
    """
    default = collate.default_collate_fn_map[Tensor]

    def tensors(rows: list[Tensor], **options: Any) -> Any:
        stacked = stack(rows) if default is collate.collate_tensor_fn else None
        return default(rows, **options) if stacked is None else stacked

    return collate.collate(samples, collate_fn_map=collate.default_collate_fn_map | {Tensor: tensors})


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One kernel for many copies, on devices that have it."""
    if any(tensor.is_conj() or tensor.is_neg() for tensor in targets):  # which that op refuses
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif all(map(attrgetter("is_cpu"), chain(targets, sources))):
        torch._foreach_copy_(list(targets), list(sources))
    else:  # On CUDA it has no case for several dtypes, and may pass 16-bit floats through float32.
        torch._foreach_copy_(list(map(as_integers, targets)), list(map(as_integers, sources)))
