"""Checks of the modules around a parallel Linear. test_parallel.py runs them on each of its ranks."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from opfuser_testing import F64, Lambda, PlainScale, copy_into, randomize, sample, swiglu, whole
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opfuser as ops

WIDTH, INNER, TOKENS = 8, 24, 12


def linear(inputs, outputs, mode, parallel, **options):
    """`parallel` is None for the model on one process, and otherwise has the options of the parallel one."""
    split = {} if parallel is None else {"tensor_parallel_mode": mode, **parallel}
    return ops.Linear(inputs, outputs, **split, **options)


def pair(parallel):
    return linear(WIDTH, INNER, "column", parallel), ops.SiLU(), linear(INNER, WIDTH, "row", parallel)


def assert_matches_one_process(make, parallel, x=None, prepare=lambda model: model):
    """`make(None)` is the reference. Two steps show what a first one leaves behind."""
    torch.manual_seed(0)
    plain, model = randomize(make(None).double()), make(parallel).double()
    copy_into(model, plain)
    called = prepare(model)
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if parallel.get("sequence_parallel") else (1, 0)
    x = sample(TOKENS, WIDTH) if x is None else x
    for _ in range(2):
        y, expected = called(x.chunk(ranks)[rank]), plain(x)
        assert_close(y, expected.chunk(ranks)[rank])
        (y.sin().sum() + expected.sin().sum()).backward()
    assert all(isinstance(parameter, nn.Parameter) for parameter in called.parameters())
    assert_close(*([whole(p.grad).to_dense() for p in each.parameters()] for each in (called, plain)))


class LowRank(nn.Module):
    def __init__(self, parallel, gated=(None, None)):
        super().__init__()
        self.base = linear(WIDTH, 2 * INNER, "column", parallel, gated=gated[0])
        self.down, self.up = nn.Linear(WIDTH, 2), linear(2, 2 * INNER, "column", parallel, gated=gated[1])

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Experts(nn.Module):
    """Each rank's tokens use only some of the parameters."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(PlainScale() for _ in range(2))
        self.first_token = 0

    def forward(self, x):
        chosen = [self.experts[self.first_token + index >= TOKENS // 2] for index in range(len(x))]
        return torch.stack([expert(token) for expert, token in zip(chosen, x, strict=True)])


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], checkpoint(self[0], x, use_reentrant=False), use_reentrant=True)


def check_wrapped_columns():
    def gated(first, activation=ops.SwiGLU, container=ops.Sequential):
        return lambda p: container(nn.RMSNorm(WIDTH), first(p), activation(), linear(INNER, WIDTH, "row", p))

    def column(parallel, **options):
        return linear(WIDTH, 2 * INNER, "column", parallel, **options)

    for parallel in {}, {"sequence_parallel": True}:
        for make in [
            gated(lambda p: nn.Sequential(nn.Sequential(column(p)))),
            gated(column, lambda: nn.Sequential(ops.SwiGLU())),
            gated(column, nn.GLU),
            gated(lambda p: LowRank(p, (True, True))),
        ]:
            assert_matches_one_process(make, parallel)
    assert_matches_one_process(gated(lambda p: column(p, gated=True), container=nn.Sequential), {})

    class Subclass(ops.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    for make in [
        gated(LowRank),
        gated(lambda p: LowRank(p, (None, True))),
        gated(lambda p: Subclass(WIDTH, 2 * INNER, tensor_parallel_mode="column")),
        gated(column, lambda: Lambda(ops.SwiGLU())),
        gated(column, container=nn.Sequential),
        gated(lambda p: LowRank(p, (True, None)), container=nn.Sequential),
    ]:
        with pytest.raises(ValueError, match="gated=True or gated=False"):
            make({})(torch.ones(2, WIDTH))
    share = 2 * INNER // dist.get_world_size()
    assert ops.Sequential(ops.Linear(WIDTH, share), ops.SwiGLU())(torch.ones(WIDTH)).shape == (share // 2,)

    for first in column({}), nn.Sequential(column({})), LowRank({}):
        for norm in ops.LayerNorm(share), nn.LayerNorm(share):
            with pytest.raises(ValueError, match="LayerNorm needs whole rows"):
                ops.Sequential(first, norm)


def check_replaced_parameters():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    embedding, x = nn.Embedding(INNER, INNER, dtype=F64), sample(2, INNER)
    for mode, name, dim in ("column", "weight", 0), ("column", "bias", 0), ("row", "weight", 1):
        head = ops.Linear(INNER, INNER, tensor_parallel_mode=mode, dtype=F64)
        mesh, values = head.weight.device_mesh, embedding.weight if name == "weight" else embedding.weight[0]
        for wrong in values, distribute_tensor(values.detach(), mesh, [Replicate()]):
            setattr(head, name, nn.Parameter(wrong))
            with pytest.raises(ValueError, match=rf"Shard\({dim}\).*leave out tensor_parallel_mode"):
                head(x)

    head = ops.Linear(INNER, INNER, bias=False, tensor_parallel_mode="column", dtype=F64)
    head.weight = embedding.weight
    with pytest.raises(ValueError, match="leave out tensor_parallel_mode"):
        head(x)
    head.weight = nn.Parameter(distribute_tensor(embedding.weight.detach(), mesh, [Shard(0)]))
    assert_close(torch.autograd.grad(head(x).sum(), x)[0], embedding.weight.sum(0).expand_as(x))


def check_sequence_parallel_members():
    from torch.distributed.fsdp import fully_shard

    parallel, ranks = {"sequence_parallel": True}, dist.get_world_size()
    tokens = torch.arange(TOKENS) % 5

    def tied(embedding, head):
        head.weight = embedding.weight
        return embedding, head

    def language_model(parallel, container=ops.Sequential, outside=lambda module: module):
        embedding, head = tied(nn.Embedding(5, WIDTH), ops.Linear(WIDTH, 5))
        converted = ops.fuse(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()))
        after = converted, Checkpointed(PlainScale(), ops.Linear(WIDTH, WIDTH)), nn.LayerNorm(WIDTH), head
        outside = (lambda module: module) if parallel is None else outside
        return container(outside(embedding), *pair(parallel), *map(outside, after))

    mesh = dist.device_mesh.init_device_mesh("cpu", (1, ranks), mesh_dim_names=("dp", "tp"))

    def sharded(model):
        for module in model[5][0], model[6]:
            fully_shard(module, mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    for make in [
        language_model,
        lambda p: language_model(p, nn.Sequential, ops.sequence_parallel),
        lambda p: language_model(p, ops.Sequential, ops.sequence_parallel),
        lambda p: (ops.sequence_parallel if p else lambda model: model)(language_model(p, nn.Sequential)),
    ]:
        for prepare in (lambda model: model), copy.deepcopy:
            assert_matches_one_process(make, parallel, tokens, prepare)
        assert_matches_one_process(make, parallel | {"tensor_parallel_group": mesh["tp"]}, tokens, sharded)

    def routed(model):
        model[0].first_token = dist.get_rank() * TOKENS // ranks
        return model

    assert_matches_one_process(lambda p: ops.Sequential(Experts(), *pair(p)), parallel, prepare=routed)
    assert_matches_one_process(
        lambda p: ops.Sequential(nn.Embedding(5, WIDTH, sparse=True), *pair(p)), parallel, tokens
    )
    assert_matches_one_process(
        lambda p: ops.Sequential(
            PlainScale(), Lambda(nn.Sequential(ops.RMSNorm(WIDTH), *pair(p))), PlainScale()
        ),
        parallel,
    )


def check_members_with_a_forward_of_their_own():
    class Scaled(ops.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.scale = PlainScale()
            nn.utils.parametrize.register_parametrization(self, "weight", nn.Tanh())

        def forward(self, x):
            return self.scale(super().forward(x))

    def make(parallel):
        return ops.Sequential(Scaled(), *pair(parallel), nn.LayerNorm(WIDTH))

    assert_matches_one_process(make, {"sequence_parallel": True})
    if dist.get_world_size() == 2:
        compiled = functools.partial(torch.compile, backend="aot_eager")
        assert_matches_one_process(
            lambda p: (ops.sequence_parallel if p else copy.copy)(
                nn.Sequential(PlainScale(), nn.LayerNorm(WIDTH))
            ),
            {"sequence_parallel": True},
            prepare=compiled,
        )


def check_whole_linears_on_split_sequences():
    for kind in ops.Linear, ops.BasicLinear:
        assert_matches_one_process(
            lambda p, kind=kind: ops.Sequential(nn.RMSNorm(WIDTH), kind(WIDTH, 3, **p or {}), ops.Bias(3)),
            {"sequence_parallel": True},
        )
    head, x = (
        ops.Linear(WIDTH, 3, sequence_parallel=True, accumulate_into_main_grad=True),
        sample(TOKENS, WIDTH),
    )
    head.double().weight.main_grad = torch.zeros(3, WIDTH, dtype=F64)
    head(x.chunk(dist.get_world_size())[dist.get_rank()]).sum().backward()
    assert_close(head.weight.main_grad, x.sum(0).expand(3, WIDTH))


class HeadScale(nn.Module):
    """A norm of each head that no list of classes has."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).add(1).rsqrt() * (1 + self.weight)


class Attention(nn.Module):
    """Parameters before, between and after its parallel Linears, registered in no telling order."""

    def __init__(self, parallel, reentrant=None, checkpointed="whole"):
        super().__init__()
        self.q, self.out = linear(WIDTH, INNER, "column", parallel), linear(INNER, WIDTH, "row", parallel)
        self.norms = nn.Sequential(HeadScale(), ops.RMSNorm(2), nn.LayerNorm(2))
        self.before, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2)
        self.up, self.last = linear(2, INNER, "column", parallel), linear(INNER, WIDTH, "row", parallel)
        self.tail = ops.Sequential(ops.Reshape((-1, 2)), ops.RMSNorm(2), recompute="tiled")
        self.temperature, self.gain = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        self.reentrant, self.checkpointed = reentrant, checkpointed

    def run(self, name, x):
        if self.reentrant is None or name != self.checkpointed:
            return getattr(self, name)(x)
        return checkpoint(getattr(self, name), x, use_reentrant=self.reentrant)

    def columns(self, x):
        return self.q(x) + self.up(self.down(x))

    def core(self, heads):
        return self.tail(heads * self.temperature).view_as(heads).flatten(-2)

    def rows(self, x):
        return self.out(x) + self.last(x.tanh())

    def whole(self, x):
        heads = self.norms(self.run("columns", self.before(x)).unflatten(-1, (-1, 2)))
        return x + self.gain * self.run("rows", self.run("core", heads)), heads

    def forward(self, x):
        return self.run("whole", x)


def check_parameters_between_a_column_and_a_row():
    def members(parallel):
        column, _, row = pair(parallel)
        heads = nn.Unflatten(-1, (-1, 2)), nn.RMSNorm(2), HeadScale(), ops.Linear(2, 2), nn.Flatten(-2)
        return ops.Sequential(column, nn.PReLU(), *heads, row)

    def wrapped(parallel):
        column, _, row = pair(parallel)
        first, last = nn.Sequential(nn.LayerNorm(WIDTH), column, nn.PReLU()), (nn.PReLU(), row, PlainScale())
        return ops.Sequential(Lambda(first), Lambda(nn.Sequential(*last)))

    def attention(*options):
        return lambda p: ops.Sequential(Attention(p, *options), Lambda(lambda outputs: outputs[0]))

    for parallel in {}, {"sequence_parallel": True}:
        checkpointed = itertools.starmap(attention, itertools.product((False, True), ("whole", "core")))
        for make in members, wrapped, attention(), attention(False, "rows"), *checkpointed:
            assert_matches_one_process(make, parallel)
    assert_matches_one_process(attention(), {}, prepare=copy.deepcopy)
    for part in "columns", "rows":
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            attention(True, part)({})(torch.ones(2, WIDTH)).sum().backward()
        assert_matches_one_process(attention(True, part), {"sequence_parallel": True})

    column, _, row = pair({})
    with pytest.raises(ValueError, match="shards must be DTensors"):
        ops.Sequential(column, nn.PReLU(INNER // dist.get_world_size()), row)


def check_a_row_of_the_users_own_is_left_alone():
    x, own = sample(2, WIDTH), nn.Linear(INNER // dist.get_world_size(), 3, dtype=F64)
    column = linear(WIDTH, INNER, "column", {}, dtype=F64)
    ops.Sequential(column, own, ops.AllReduce())(x).sum().backward()
    assert_close(own.weight.grad, column(x).sum(0).expand(3, -1))


def check_parameters_inside_a_reentrant_checkpoint():
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.layer = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, WIDTH)

        def inner(self, x):
            return self.layer(x * self.scale).tanh() @ self.layer.weight

        def outer(self, x):
            return checkpoint(self.inner, x + self.scale, use_reentrant=True)

        def forward(self, x):
            return {"y": checkpoint(self.outer, x - self.scale, use_reentrant=True)}

    def make(parallel):
        return nn.Sequential(
            (ops.sequence_parallel if parallel else copy.copy)(Direct()), Lambda(lambda d: d["y"])
        )

    assert_matches_one_process(make, {"sequence_parallel": True})


def check_a_wrapper_that_takes_a_modules_place():
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.adapter = base, nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.base(x) + self.adapter(x)

    def make(parallel):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), ops.Linear(WIDTH, WIDTH))
        for index in range(2):
            model[index] = Adapted(Adapted(ops.sequence_parallel(model[index]) if parallel else model[index]))
        return model

    assert_matches_one_process(make, {"sequence_parallel": True})


def check_members_after_the_tokens_are_gathered():
    def make(parallel):
        gather = ops.AllGather() if parallel else ops.Identity()
        return ops.Sequential(*pair(parallel), gather, nn.LayerNorm(WIDTH), ops.Linear(WIDTH, 3))

    def own_tokens(model):
        return nn.Sequential(model, Lambda(lambda y: y.chunk(dist.get_world_size())[dist.get_rank()]))

    assert_matches_one_process(make, {"sequence_parallel": True}, prepare=own_tokens)


def check_a_gated_activation_of_the_users_own():
    def make(parallel, gated=True):
        column = linear(WIDTH, 2 * INNER, "column", parallel, gated=gated)
        return ops.Sequential(column, Lambda(swiglu), linear(INNER, WIDTH, "row", parallel))

    with pytest.raises(ValueError, match="gated=True or gated=False"):
        make({}, None)(torch.ones(2, WIDTH))
    assert_matches_one_process(make, {})


def check_a_fusion_function_cannot_drop_the_communication():
    class Local(ops.FusedOperation):
        def fuser_forward(self, basic_op_ctxs, input_, **call):
            self.basic_ops[0].prepare(basic_op_ctxs[0], input_)
            return input_ @ basic_op_ctxs[0].parameters[0].T, [()]

    with ops.register_forward_fusion(
        lambda run: [Local([op]) if isinstance(op, ops.BasicLinear) else op for op in run]
    ):
        assert_matches_one_process(lambda p: ops.Sequential(*pair(p)), {})


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
