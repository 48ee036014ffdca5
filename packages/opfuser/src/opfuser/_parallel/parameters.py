"""Parameters that are DTensors, and the local tensors that operations compute with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .group import Group, Pending


def distributed(local: Tensor, group: Group, dim: int | None) -> nn.Parameter:
    """A parameter that is sharded along `dim`, or replicated."""
    from torch.distributed.tensor import DTensor, Replicate, Shard  # slow to import

    placement = Replicate() if dim is None else Shard(dim)
    return nn.Parameter(
        DTensor.from_local(local, group.first_mesh(local.device), [placement], run_check=False)
    )


def with_mesh_of_its_device(tensor: Any, group: Group | None) -> Tensor:
    """A DTensor keeps its mesh when it is moved, and would send its gradient back to the mesh's device."""
    if group is None or not is_distributed(tensor) or tensor.device_mesh.ndim > 1:  # FSDP's are its own.
        return tensor
    shard = tensor.to_local()
    if shard.device.type in ("meta", tensor.device_mesh.device_type):
        return tensor
    return type(tensor).from_local(shard, group.mesh(shard.device.type), tensor.placements, run_check=False)


def is_distributed(parameter: Tensor) -> bool:
    return hasattr(parameter, "to_local")


def local(parameter: Any) -> Tensor:
    return parameter.to_local() if is_distributed(parameter) else parameter


def shard_of(parameter: Any, group: Group, dim: int, size: int) -> Tensor:
    """The local part of a parameter that has `size` in all along `dim`, whoever has replaced it since."""
    shard = local(parameter)
    if is_distributed(parameter):
        is_shard = parameter.placements[-1].is_shard(dim)
    else:
        is_shard = shard.shape[dim] * group.size == size
    if not is_shard:
        raise ValueError(
            f"a tensor-parallel layer needs a shard along dimension {dim}, but its parameter was replaced, "
            f"and this rank has {tuple(shard.shape)}. Use distribute_tensor(..., [Shard({dim})]) or, to "
            "tie it to a whole weight, leave out tensor_parallel_mode"
        )
    return shard


def gate_paired(shard: Tensor, group: Group) -> Tensor:
    """The rows that a gated activation pairs on this rank.

    The parameter stays a plain shard of `[gate; value]`, as checkpoints, optimizers and FSDP expect.
    """
    if len(shard) % 2:
        raise ValueError(
            f"a gated width of {len(shard) * group.size // 2} does not divide among {group.size} ranks"
        )
    if group.size == 1:
        return shard
    return _Paired.apply(shard, group)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.pair_halves(shard, undo=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.pair_halves(grad, undo=True), None


def with_summed_gradients(parameters: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """For replicated parameters that see only this rank's part of the sequence."""
    wanted = {id(p): p for p in parameters if p.requires_grad and not hasattr(p.grad_fn, "summed_over")}
    if not (wanted and torch.is_grad_enabled()):
        return parameters
    summed = dict(zip(wanted, _Summed.apply(group, *wanted.values()), strict=True))
    return [summed.get(id(parameter), parameter) for parameter in parameters]


class _Summed(torch.autograd.Function):
    """One node for all, so that ranks that used different ones still send the same ones in the same order."""

    @staticmethod
    def forward(ctx: Any, group: Group, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.summed_over = group
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[wait() for wait in [summed_copy(grad, ctx.summed_over) for grad in grads]]


def summed_copy(grad: Tensor, group: Group) -> Pending:
    return group.all_reduce(
        grad.clone() if grad.is_sparse else grad.clone(memory_format=torch.contiguous_format)
    )
