"""Every private PyTorch name that the package uses."""

from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

# What `torch.library.register_autograd` uses. It costs as much as a small kernel, so ops do its work here.
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad
parse_schema = torch._C.parse_schema

_direct: dict[int, bool] = {}


def is_direct(keys: DispatchKeySet) -> bool:
    """Whether nothing (a mode, a subclass, a lazy conjugate) stands between autograd and the device."""
    bits = keys.raw_repr()
    if bits not in _direct:
        _direct[bits] = (keys & _AFTER_AUTOGRAD).highestPriorityTypeId() in (
            DispatchKey.CPU,
            DispatchKey.CUDA,
        )
    return _direct[bits]


def below_autograd(op: Any, keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. Neither has a public test."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def wrapper_like(subclass: Any, tensor: torch.Tensor) -> Any:
    """An instance with a tensor's metadata and no memory, as `__torch_dispatch__` subclasses are made."""
    return torch.Tensor._make_wrapper_subclass(
        subclass, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether this stands for many gradients, as under `is_grads_batched` or `torch.vmap`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def bare_apply(function: Any) -> Any:
    """`Function.apply` without its preparation for torch.func, which takes another path here."""
    return super(torch.autograd.Function, function).apply


def suits_onednn(weight: torch.Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return usable and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`. With few rows, the public function's MKL can be much slower on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
