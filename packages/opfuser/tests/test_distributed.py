"""DDP and FSDP2 on two real processes, against one process that sees the whole batch."""

import datetime
import os

import torch
import torch.distributed as dist
from opfuser_testing import blocks, mlp, sample, twins, user_op_twins
from torch import nn

import opfuser as ops

RANKS = 2


def data_parallel(model):
    return nn.parallel.DistributedDataParallel(model)


def shard(model, parts, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for part in parts:
        fully_shard(part, mesh=mesh, reshard_after_forward=True, **options)
    return fully_shard(model, mesh=mesh, **options)


def shard_pipelines(model):
    return shard(model, list(model))


def shard_layers(model):
    return shard(model, [module for module in model.modules() if isinstance(module, ops.Linear | nn.Linear)])


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def check_mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy, x = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        sample(256, 8, dtype=torch.float32).detach(),
    )
    fused, plain = blocks(torch.float32)
    exact = torch.autograd.grad(plain(x).square().mean(), list(plain.parameters()))
    errors = []
    for model in fused, plain:
        shard(model, [], mp_policy=policy)(x).float().square().mean().backward()
        pairs = zip(model.parameters(), exact, strict=True)
        errors.append(sum((p.grad.full_tensor() - grad).norm() / grad.norm() for p, grad in pairs))
    assert errors[0] <= 1.5 * errors[1]


def run_rank(rank, store):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    ops._fuse.SMALL = 0
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=RANKS, rank=rank)
    for wrap in (data_parallel, shard_pipelines, shard_layers):
        torch.manual_seed(0)
        pairs = blocks(), user_op_twins(), blocks(recompute="tiled"), twins(mlp(), mlp())
        fused, plain = (nn.Sequential(*models) for models in zip(*pairs, strict=True))
        ops.fuse(fused)
        batches = sample(3, RANKS, 4, 8).detach()
        torch.testing.assert_close(train(wrap(fused), batches[:, rank]), train(plain, batches))
    check_mixed_precision()
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def test_training_matches_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=RANKS)
