"""Partial gradients, whose terms must be added across ranks before they have a norm.

A rank that lacks a gradient cannot tell that it is Partial on the others, yet must join in the sum. So a
flag for each parameter on a mesh rides along with the norm of the other gradients, and the sum comes after.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._gradients import gradient_of
from ._groups import all_reduce_, message_device
from ._layout import Plan
from ._powers import wide_dtype


class PartialSum(NamedTuple):
    param: Tensor
    whole: Tensor  # the gradient: flat, in the dtype of norms, and the same on every rank
    stages: int  # pipeline stages that hold a copy


def partial_flags(plan: Plan) -> Tensor:
    device = message_device((group for _, group in plan.groups), plan.gradients.device)
    flags = torch.zeros(len(plan.on_mesh), dtype=wide_dtype(device), device=device)
    for index, (_, share) in enumerate(plan.on_mesh if plan.may_be_partial else ()):
        if share.partial:
            flags[index].fill_(1)
    return flags


def partial_sums(plan: Plan, flags: Tensor) -> list[PartialSum]:
    """Each gradient that is Partial on any rank, given the reduced flags."""
    if not plan.may_be_partial:
        return []
    # Reading the flags waits for the device, so only a rank that cannot know them does.
    if any(gradient_of(param) is None and param.requires_grad for param, _ in plan.on_mesh):
        partial = [entry for entry, flag in zip(plan.on_mesh, flags.tolist(), strict=True) if flag]
    else:
        partial = [(param, share) for param, share in plan.on_mesh if share.partial]
    partial = [(param, share) for param, share in partial if param.numel()]
    if not partial:
        return []

    sizes = [param.numel() for param, _ in partial]
    dtype = functools.reduce(torch.promote_types, (param.dtype for param, _ in partial), flags.dtype)
    message = flags.new_zeros(sum(sizes), dtype=dtype)
    wholes = list(message.split(sizes))
    for whole, (param, share) in zip(wholes, partial, strict=True):
        if (grad := gradient_of(param)) is not None:
            _place(grad, whole)
            whole.mul_(share.pieces / plan.terms)
    all_reduce_(message, plan.groups, dist.ReduceOp.SUM)
    return [
        PartialSum(param, whole, share.stages) for whole, (param, share) in zip(wholes, partial, strict=True)
    ]


def settle_(sums: list[PartialSum]) -> None:
    """Replace Partial gradients, whose terms cannot be clipped, by sums placed as the parameters are."""
    for each in sums:
        from torch.distributed.tensor import DTensor, distribute_tensor

        param: Any = each.param
        whole = each.whole.view(param.shape)
        whole = (whole if param.is_complex() else whole.real).to(param.device, param.dtype, copy=True)
        if isinstance(param, DTensor):
            whole = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
        setattr(param, "grad" if getattr(param, "main_grad", None) is None else "main_grad", whole)


def _place(grad: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of a gradient to its position in the flattened whole."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    assert isinstance(grad, DTensor)
    local = grad.to_local().to_dense().flatten().to(whole)
    if local.numel() == whole.numel():
        whole.copy_(local)
        return
    # Cutting up the positions as the gradient was cut covers uneven and strided shards alike.
    positions = torch.arange(whole.numel(), device=whole.device).view(grad.shape)
    cuts = [Replicate() if placement.is_partial() else placement for placement in grad.placements]
    mine = distribute_tensor(positions, grad.device_mesh, cuts, src_data_rank=None).to_local()
    whole[mine.flatten().to(whole.device)] = local
