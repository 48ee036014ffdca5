"""Parallel layouts. Each function runs on every rank and returns this rank's part of one model."""

import functools
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist
from reference import with_grad
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import clipgrad

LAYOUTS = {2: [], 4: []}


@dataclass
class Layout:
    model: nn.Module
    whole: list[torch.Tensor]  # the model's gradients, each once and in one piece
    collectives: int
    pp_group: dist.ProcessGroup | None = None
    state: SimpleNamespace = field(default_factory=lambda: state())  # what a trainer would set


def layout(*sizes):
    def register(function):
        for size in sizes:
            LAYOUTS[size].append(function)
        return function

    return register


def state(fsdp=None, efsdp=None, ep=None):
    return SimpleNamespace(
        get_fsdp_group=lambda: fsdp,
        get_efsdp_group=lambda: efsdp,
        get_ep_group=lambda: ep,
        is_ep_enable=lambda: ep is not None,
    )


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def grid():
    # Names that say nothing, so that nothing can depend on them.
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("a", "b"))


@functools.cache
def mesh_of(*ranks):
    return DeviceMesh("cpu", list(ranks))


def randoms(*shapes):
    return [torch.randn(shape) for shape in shapes]


def spread(whole, mesh, *placements):
    """A DTensor parameter with `whole` as its gradient."""
    grad = distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    return param


def piece(whole, *groups):
    """A plain parameter with this rank's piece of `whole` as its gradient."""
    for group in groups:
        whole = whole.tensor_split(group.size())[group.rank()]
    return with_grad(whole.clone())


def mlp():
    # Nothing divides 7 or 5 evenly, and the last layer leaves some ranks with empty shards.
    return nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 5), nn.Linear(5, 1))


def backward(model):
    model(torch.randn(3, 7)).square().sum().backward()
    return model


def gathered(model):
    grads = [param.grad for param in model.parameters()]
    return [grad.full_tensor().clone() if isinstance(grad, DTensor) else grad.clone() for grad in grads]


def trained(model, collectives, **groups):
    return Layout(model, gathered(backward(model)), collectives, state=state(**groups))


def tensor_parallel(mesh):
    return parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@layout(2, 4)
def ddp():
    return trained(nn.parallel.DistributedDataParallel(mlp()), 0, fsdp=dist.group.WORLD)


@layout(2, 4)
def fsdp2():
    return trained(fully_shard(mlp(), mesh=line()), 1, fsdp=line().get_group())


@layout(2)
def cpu_offload():
    model = fully_shard(mlp(), mesh=line(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    return trained(model, 1, fsdp=line().get_group())


@layout(2, 4)
def fsdp2_with_plain_tensors():
    model = mlp()
    fully_shard(model, mesh=line(), ignored_params=set(model[2].parameters()))
    return trained(model, 1, fsdp=line().get_group())


@layout(4)
def hsdp():
    return trained(fully_shard(mlp(), mesh=grid()), 1, fsdp=grid().get_group("b"))


@layout(2, 4)
def tp():
    return trained(tensor_parallel(line()), 1)


@layout(4)
def tp_with_fsdp2():
    return trained(fully_shard(tensor_parallel(grid()["b"]), mesh=grid()["a"]), 1, fsdp=grid().get_group("a"))


@layout(4)
def separate_meshes():
    whole = randoms((5, 3), (4, 7), 6)
    params = [
        spread(whole[0], grid()["a"], Shard(0)),
        spread(whole[1], grid()["b"], Shard(1)),
        piece(whole[2]),
    ]
    return Layout(nn.ParameterList(params), whole, 2)


@layout(4)
def shuffled_ranks():
    whole = randoms((5, 3), (4, 7))
    groups = [dist.new_subgroups_by_enumeration(axis)[0] for axis in ([[0, 3], [1, 2]], [[0, 2], [1, 3]])]
    params = list(map(piece, whole, groups))
    for param, group in zip(params, groups, strict=True):
        clipgrad.mark_sharded(param, group)
    return Layout(nn.ParameterList(params), whole, 2)


@layout(2, 4)
def gradient_placed_unlike_parameter():
    whole = randoms((5, 3), (4, 7))
    params = [spread(whole[0], line(), Replicate()), spread(whole[1], line(), Shard(0))]
    params[0].grad = params[0].grad.redistribute(placements=[Shard(1)])
    params[1].grad = params[1].grad.redistribute(placements=[Replicate()])
    return Layout(nn.ParameterList(params), whole, 1)


@layout(4)
def experts_on_their_own_mesh():
    whole = randoms((9, 3), (2, 5, 3), (2, 3))
    params = [
        spread(whole[0], line(), Shard(0)),
        spread(whole[1], grid(), Shard(1), Shard(0)),
        spread(whole[2], grid()["b"], Shard(0)),
    ]
    model = nn.ParameterList(params)
    model._ep_param_groups = {"ep": set(params[1:]), "non_ep": {params[0]}}
    return Layout(model, whole, 1, state=state(line().get_group(), *grid().get_all_groups()))


@layout(2, 4)
def marked_experts():
    whole = randoms((9, 3), *[(3, 2)] * 5)
    ep = grid().get_group("a")
    experts = [piece(expert) for expert in whole[1 + ep.rank() :: 2]]  # three on some ranks, two on others
    clipgrad.mark_sharded(experts, ep)
    return Layout(nn.ParameterList([spread(whole[0], line(), Shard(0)), *experts]), whole, 1)


@layout(4)
def marked_experts_under_fsdp2():
    whole = randoms(4, (5, 3), (5, 3))
    expert = spread(whole[1 + grid().get_local_rank("b")], grid()["a"], Shard(0))
    clipgrad.mark_sharded(expert, grid().get_group("b"))
    return Layout(nn.ParameterList([piece(whole[0]), expert]), whole, 2)


@layout(4)
def marked_on_two_axes():
    whole = randoms((9, 3), 5, 3, 4)
    a, b = grid().get_all_groups()
    params = [piece(whole[0], a, b), piece(whole[1], b), piece(whole[2], a), piece(whole[3])]
    clipgrad.mark_sharded(params, a)
    clipgrad.mark_sharded(params[:2], b)
    clipgrad.mark_replicated([params[1], params[3]], a)
    return Layout(nn.ParameterList(params), whole, 2)


@layout(2, 4)
def marks_that_repeat_the_mesh():
    whole = randoms((9, 3), 4)
    model = nn.ParameterList([spread(whole[0], line(), Shard(0)), spread(whole[1], line(), Replicate())])
    clipgrad.mark_sharded(model, dist.group.WORLD)
    return Layout(model, whole, 1)


@layout(4)
def marked_on_a_mesh_of_some_ranks():
    whole = randoms((9, 3), 5, 4)
    params = [spread(whole[0], line(), Shard(0))]
    params += [spread(whole[1], mesh_of(0, 1), Shard(0)), spread(whole[2], mesh_of(0, 1), Replicate())]
    clipgrad.mark_sharded(params[1:], dist.group.WORLD)
    return Layout(nn.ParameterList(params), whole, 1)


@layout(2, 4)
def pipeline_with_tied_weights():
    size, rank = dist.get_world_size(), dist.get_rank()
    tied, *own = randoms((4, 3), *range(2, size + 2))
    ends = mesh_of(0, size - 1)
    params = [piece(own[rank])]
    if rank in (0, size - 1):
        params.append(piece(tied))
        clipgrad.mark_replicated(params[1], ends.get_group())
    return Layout(nn.ParameterList(params), [tied, *own], 1, dist.group.WORLD)


@layout(2)
def pipeline_with_an_empty_stage():
    whole = randoms(5)
    return Layout(nn.ParameterList(map(piece, whole[: dist.get_rank()])), whole, 1, dist.group.WORLD)


@layout(4)
def pipeline_with_fsdp2():
    whole = randoms((5, 3), 7, (3, 3), (1, 2))
    stage, pp_group = grid().get_local_rank("a"), grid().get_group("a")
    params = [spread(grad, grid()["b"], Shard(0)) for grad in (whole[:2], [whole[0], *whole[2:]])[stage]]
    clipgrad.mark_replicated(params[0], pp_group)
    return Layout(nn.ParameterList(params), whole, 2, pp_group, state(grid().get_group("b")))


def unreduced(mesh, *placements, dtype=torch.float32):
    """A replicated parameter with a Partial gradient, and the float64 whole of that gradient."""
    terms = torch.randn(*mesh.shape, 5, 3, dtype=dtype)
    whole, local = terms.to(torch.promote_types(dtype, torch.float64)), terms
    for placement, index in zip(placements, mesh.get_coordinate(), strict=True):
        if placement.is_partial():
            whole, local = whole.sum(0) if placement.reduce_op == "sum" else whole.mean(0), local[index]
        else:
            whole, local = whole[0], local[0]
            local = local.chunk(2, -2)[index] if placement.is_shard() else local
    param = spread(terms.new_zeros(5, 3), mesh, *[Replicate()] * mesh.ndim)
    param.grad = DTensor.from_local(local.clone(), mesh, placements, shape=(5, 3), stride=(3, 1))
    return param, whole


def with_unreduced(mesh, pairs, collectives):
    params, whole = zip(*pairs, strict=True)
    sharded = torch.randn(5, 3)
    model = nn.ParameterList([*params, spread(sharded, mesh, *[Shard(0)] * mesh.ndim)])
    return Layout(model, [*whole, sharded], collectives)


@layout(2, 4)
def partial():
    pairs = [unreduced(line(), Partial()), unreduced(line(), Partial("avg"))]
    return with_unreduced(line(), [*pairs, unreduced(line(), Partial(), dtype=torch.complex64)], 2)


@layout(4)
def partial_on_two_axes():
    kinds = [
        (Shard(0), Partial()),
        (Partial("avg"), Shard(0)),
        (Partial(), Replicate()),
        (Partial(), Partial()),
    ]
    pairs = [unreduced(grid(), *placements) for placements in kinds]
    return with_unreduced(grid(), [*pairs, unreduced(grid()["b"], Partial())], 2)


@layout(4)
def partial_in_a_pipeline():
    tied, *own = [unreduced(grid()["b"], Partial()) for _ in range(3)]
    pp_group = grid().get_group("a")
    clipgrad.mark_replicated(tied[0], pp_group)
    model = nn.ParameterList([tied[0], own[pp_group.rank()][0]])
    return Layout(model, [whole for _, whole in (tied, *own)], 3, pp_group)
