"""Tensor and sequence parallelism on real processes, against the same model on one."""

import copy
import datetime
import itertools
import os
import sys

import parallel_neighbours
import pytest
import torch
import torch.distributed as dist
from opfuser_testing import F64, copy_into, dispatched, randomize, sample, whole
from torch.testing import assert_close

import opfuser as ops

WIDTH, INNER = 8, 12


def block(recompute="cheap", **parallel):
    column, row = (
        {"tensor_parallel_mode": mode, **parallel} if parallel else {} for mode in ("column", "row")
    )
    up, down = ops.Linear(WIDTH, 2 * INNER, **column), ops.Linear(INNER, WIDTH, **row)
    body = ops.Residual(ops.RMSNorm(WIDTH), up, ops.SwiGLU(), down, ops.ConstantScale(0.5))
    return ops.Sequential(body, ops.LayerNorm(WIDTH), recompute=recompute).double()


def check_block(mesh, splits, recompute, wrap):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain, group = randomize(block()), mesh["tp"] if "fsdp" in wrap else mesh["tp"].get_group()
    model = block(recompute, tensor_parallel_group=group, sequence_parallel=splits)
    copy_into(model, plain)
    if wrap == "copy":
        model = copy.deepcopy(model)
    for module in model.modules() if wrap == "hooks" else ():
        module.register_forward_hook(lambda *_: None)
    for module in {"fsdp": [model], "fsdp layers": [model[0][0], model[0][1], model[0][3], model]}.get(
        wrap, ()
    ):
        fully_shard(module, mesh=mesh["dp"])

    def own(tensor):
        tensor = tensor[:, mesh["dp"].get_local_rank()] if "fsdp" in wrap else tensor
        return tensor.chunk(mesh["tp"].size())[mesh["tp"].get_local_rank()] if splits else tensor

    x, grad = sample(12, mesh["dp"].size(), 2, WIDTH), sample(12, mesh["dp"].size(), 2, WIDTH)
    share = own(x).detach().requires_grad_()
    (y := model(share)).backward(own(grad))
    (expected := plain(x)).backward(grad)
    assert_close((y, share.grad), (own(expected), own(x.grad)))
    replicas = mesh["dp"].size() if "fsdp" in wrap else 1
    assert_close([replicas * whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])


def check_collectives(rank, ranks):
    torch.manual_seed(0)
    inputs, grads = sample(2, ranks, 2 * ranks, 3).detach()
    x = inputs[rank].clone().requires_grad_()
    cases = [
        (ops.AllReduce(), inputs.sum(0), grads[0], grads[0]),
        (
            ops.AllGather(),
            inputs.flatten(0, 1),
            (rank + 1) * grads.flatten(0, 1),
            sum(range(ranks + 1)) * grads[rank],
        ),
        (ops.ReduceScatter(), inputs.sum(0).chunk(ranks)[rank], grads[0].chunk(ranks)[rank], grads[0]),
    ]
    for op, output, grad, grad_input in cases:
        y = ops.Sequential(op)(x)
        assert_close((y, torch.autograd.grad(y, x, grad)[0], x), (output, grad_input, inputs[rank]))


def check_overlap():
    y = ops.Linear(WIDTH, 24, tensor_parallel_mode="column", sequence_parallel=True, dtype=F64)(
        sample(2, WIDTH)
    )
    with dispatched() as names:
        y.backward(y)
    steps = [name for name in names if name == "mm" or "gather" in name or "reduce" in name]
    assert [step.strip("_").split("_")[0] for step in steps] == ["allgather", "mm", "reduce", "mm"]


def check_initial_values(ranks):
    torch.manual_seed(0)
    for dim, mode in enumerate(["column", "row"]):
        linear = ops.Linear(24, 48, tensor_parallel_mode=mode)
        shards = whole(linear.weight).chunk(ranks, dim)
        assert not any((a == b).all(-1).any() for a, b in itertools.combinations(shards, 2))
        assert 0.9 * 24**-0.5 < whole(linear.weight).abs().max() <= 24**-0.5


def check_fp8(rank, ranks):
    torch.manual_seed(0)
    plain, model = randomize(block()).float(), block(sequence_parallel=True).float()
    copy_into(model, plain)
    x, recipe = sample(12, WIDTH, dtype=torch.float32), ops.DelayedScaling(amax_history_len=1)
    for step in range(4):  # From the second step on, the ranks share their scales.
        with ops.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
            y = model(x.detach().chunk(ranks)[rank])
        y.square().sum().backward()
        for layer in (1, 3) if step == 2 else ():
            plain[0][layer].amax_history = model[0][layer].amax_history.clone()
            model.zero_grad()
    with ops.autocast(recipe=recipe):
        expected = plain(x)
    expected.square().sum().backward()
    assert_close(y, expected.chunk(ranks)[rank])
    assert_close(
        [whole(p.grad) for p in model.parameters()],
        [p.grad for p in plain.parameters()],
        rtol=1e-4,
        atol=1e-4,
    )


def check_what_lies_between(ranks):
    def layers(**parallel):
        column, row = ({"tensor_parallel_mode": mode} if parallel else {} for mode in ("column", "row"))
        heads = ops.Reshape((5, -1, 2)), ops.RMSNorm(2), ops.Reshape((5, -1))
        gate = ops.Quantize(), ops.Residual(ops.GELU()), ops.SwiGLU()
        return ops.Sequential(ops.Linear(8, 48, **column), *gate, *heads, ops.Linear(24, 8, **row)).double()

    torch.manual_seed(0)
    plain, model, x = randomize(layers()), layers(parallel=True), sample(5, 8)
    copy_into(model, plain)
    for y in model[2:](model[:2](x)), plain(x):
        y.square().sum().backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])

    dropped = ops.Sequential(ops.Linear(8, 24, tensor_parallel_mode="column"), ops.Dropout(), ops.AllGather())
    masks = (dropped.double()(x) == 0).chunk(ranks)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(masks, 2))


def check_errors(ranks):
    with pytest.raises(ValueError, match=f"out_features is 25, which does not divide among {ranks} ranks"):
        ops.Linear(8, 25, tensor_parallel_mode="column")
    with pytest.raises(ValueError, match="in_features is 25"):
        ops.Linear(25, 8, tensor_parallel_mode="row")
    column = ops.Linear(8, 3 * ranks, tensor_parallel_mode="column")
    with pytest.raises(ValueError, match="LayerNorm needs whole rows"):
        ops.Sequential(column, ops.LayerNorm(3))(torch.ones(8))
    with pytest.raises(ValueError, match="gated=True or gated=False"):
        ops.Sequential(column, torch.nn.Tanh(), ops.SwiGLU())
    with pytest.raises(ValueError, match="does not divide"):
        ops.Sequential(column, ops.SwiGLU())(torch.ones(8))
    with pytest.raises(ValueError, match="first dimension is 5"):
        ops.ReduceScatter()(torch.ones(5))


def run_rank(rank, ranks, store):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ops._tiled.MIN_TILE_TOKENS = 4
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=ranks, rank=rank
    )
    for shape in [(1, ranks), *([(2, 2)] if ranks == 4 else [])]:
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        wraps = ["", "copy", "hooks", "fsdp", "fsdp layers"]
        for splits, recompute, wrap in itertools.product((False, True), ("cheap", "tiled"), wraps):
            check_block(mesh, splits, recompute, wrap)
    check_collectives(rank, ranks)
    check_overlap()
    check_initial_values(ranks)
    check_fp8(rank, ranks)
    check_what_lies_between(ranks)
    check_errors(ranks)
    for check in parallel_neighbours.CHECKS:
        check()
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_against_one_process(ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store"), nprocs=ranks)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ops.Linear(4, 4, tensor_parallel_mode="row")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ops.sequence_parallel(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="'diagonal'"):
        ops.Linear(4, 4, tensor_parallel_mode="diagonal")
