"""Every private PyTorch name that clipgrad relies on, and why."""

import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# One call for a list of tensors. The public wrappers offer neither a dtype nor a factor of our own.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_


def dtensor_types() -> "tuple[type[DTensor], ...]":
    """DTensor, for `isinstance`. Its module is slow to import, and until then there can be no instance."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def local_shard(tensor: "DTensor") -> Tensor:
    """`to_local()` costs more than the norm of a small tensor."""
    return tensor._local_tensor


def stored_values(sparse: Tensor) -> Tensor:
    """`values()` refuses an uncoalesced tensor, and coalescing copies, so it cannot be scaled in place."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_fsdp1(param: Tensor) -> bool:
    """FSDP1's shards are plain tensors, which only this attribute gives away."""
    return hasattr(param, "_fsdp_flattened")
