"""Tensors whose values are not in memory of their own. A plain copy from one could end the process."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._bits import as_integers
from ._private import is_wrapper, wrapped_tensors

PLAIN = (Tensor, torch.nn.Parameter)
# The address of a tensor whose storage was freed is its offset in that storage, which stays below this.
_MAX_OFFSET = 1 << 40


def has_no_address(tensor: Tensor) -> bool:
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def why_unreadable(tensor: Tensor) -> str:
    """Why this process cannot get the tensor's values, or nothing if it can."""
    if is_wrapper(type(tensor)):
        if hasattr(tensor, "full_tensor"):  # Gathering it would hang unless every rank did.
            return "it is spread over ranks: pass its full_tensor() or to_local()"
        if isinstance(tensor, torch.masked.MaskedTensor):
            return "a MaskedTensor would lose its mask: pass its get_data() and get_mask()"
        if inner := wrapped_tensors(tensor):
            return next(filter(None, map(why_unreadable, inner)), "")
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return "it has no memory of its own, as in a sparse tensor or inside a torch.func transform"
    if storage.device.type == "meta":
        return "it is fake or on the meta device, and has no values"
    if not is_wrapper(type(tensor)) and has_no_address(tensor):
        return "its memory has been freed"
    return ""


def check_readable(tensors: Sequence[Tensor], path: Callable[[int], str]) -> None:
    """Raise unless these plain tensors of one device have their values. `path` names one by its index."""
    try:
        if min(map(Tensor.data_ptr, tensors)) >= _MAX_OFFSET:
            return
        # Empty tensors have the address 0, and on some systems the whole heap lies that low.
        if not tensors[0].is_meta and not any(map(has_no_address, tensors)):
            return
    except RuntimeError:
        pass
    for at, tensor in enumerate(tensors):
        require_readable(tensor, path, at)


def require_readable(tensor: Tensor, path: Callable[[int], str], at: int = 0) -> None:
    if reason := why_unreadable(tensor):
        raise TypeError(f"cannot pack {path(at)}: {reason}")


def unwrapped(wrapper: Tensor, path: Callable[[int], str], at: int) -> Tensor:
    """A plain tensor with the values that a wrapper subclass stands for."""
    require_readable(wrapper, path, at)
    plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device=wrapper.device)
    as_integers(plain).zero_()
    try:
        plain.copy_(wrapper)
    except Exception as error:  # The subclass's own code runs here.
        name = type(wrapper).__name__
        raise TypeError(f"cannot pack {path(at)}: a {name} gives no plain values ({error})") from error
    return plain
