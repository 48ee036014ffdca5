"""Where a parameter's gradient is kept, which is not always in its `.grad`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._internals import attributes, dtensor_types, local_shard, shards_behind

SLICED_GRADIENTS = (
    "under Megatron-LM's distributed optimizer, each rank has only a slice of the reduced main_grad; "
    "use that optimizer's own clip_grad"
)


def as_trained(params: list[Tensor]) -> list[Tensor]:
    """The parameters that hold the gradients. A module that FSDP2 has left unsharded shows others."""
    shards = shards_behind()
    return [shards.get(id(param), param) for param in params] if shards else params


def has_main_grads(params: Sequence[Tensor]) -> bool:
    return any(map(hasattr, params, itertools.repeat("main_grad")))


def gradients_of(params: Sequence[Tensor]) -> list[Any]:
    """A tensor or None for each."""
    return list(map(gradient_of, params)) if has_main_grads(params) else attributes(params, "grad")


def gradient_of(param: Tensor) -> Tensor | None:
    """Megatron-LM and TransformerEngine accumulate in `main_grad`, and leave at most a dummy in `.grad`."""
    main_grad = getattr(param, "main_grad", None)
    if main_grad is None:
        return param.grad
    if getattr(param, "main_param_sharded", False):
        raise ValueError(SLICED_GRADIENTS)
    if local_tensor(main_grad).numel() != local_tensor(param).numel():
        raise ValueError(
            f"a parameter of shape {tuple(local_tensor(param).shape)} on this rank has a main_grad of shape "
            f"{tuple(local_tensor(main_grad).shape)}, which is not its whole gradient"
        )
    return main_grad


def local_tensor(tensor: Tensor) -> Tensor:
    return local_shard(tensor) if isinstance(tensor, dtensor_types()) else tensor


def drop_gradients_(params: Sequence[Tensor]) -> None:
    """Leave an optimizer nothing to step."""
    for param in params:
        param.grad = None
        if (main_grad := getattr(param, "main_grad", None)) is not None:
            main_grad.zero_()


def hand_to_optimizer_(params: Sequence[Tensor]) -> None:
    """Copy each `main_grad` to `.grad`, which is what most optimizers read."""
    for param in params if has_main_grads(params) else ():
        if (grad := gradient_of(param)) is not None and grad is not param.grad:
            if param.grad is None:
                param.grad = torch.empty_like(param)
            local_tensor(param.grad).copy_(local_tensor(grad).view_as(local_tensor(param.grad)))
