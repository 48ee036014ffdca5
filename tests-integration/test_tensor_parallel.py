"""opfuser's sharded weights under torch.distributed.checkpoint and clipgrad, on real processes."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import clipgrad
import opfuser as ops

RECIPE = ops.DelayedScaling()


def block(**parallel):
    column, row = (
        {"tensor_parallel_mode": mode, **parallel} if parallel else {} for mode in ("column", "row")
    )
    up, down = ops.Linear(8, 48, **column), ops.Linear(24, 8, **row)
    return ops.Sequential(ops.Residual(ops.RMSNorm(8), up, ops.SwiGLU(), down)).double()


def step(model, optimizer, seed, part=0, parts=1):
    """Returns the whole output and the gradient norm."""
    x = torch.randn(16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    y = model(x.chunk(parts)[part])
    y.square().sum().backward()
    norm = clipgrad.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return y.detach(), float(norm)


def fp8_errors(model, part=0, parts=1):
    """Of two steps under delayed scaling, against the same model without FP8."""
    x, errors = torch.randn(64, 8, generator=torch.Generator().manual_seed(3)).chunk(parts)[part], []
    for _ in range(2):
        with ops.autocast(recipe=RECIPE):
            y = model(x)
        y.square().sum().backward()
        exact = model(x)
        errors.append(((y - exact).norm() / (exact - x).norm()).item())
    return errors


def with_histories(model):
    return model.state_dict() | ops.add_histories(model, RECIPE)


def check_fp8_resumes(model, folder, part=0, parts=1):
    dcp.load(state := with_histories(model.float()), checkpoint_id=folder / "fp8")
    model.load_state_dict(state)
    assert all(history.any() for history in ops.add_histories(model, RECIPE).values())
    assert max(fp8_errors(model, part, parts)) < 0.1


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restored(model, folder):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return model, optimizer


def run_rank(rank, ranks, folder):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store{ranks}", timedelta(seconds=60), world_size=ranks, rank=rank
    )
    if ranks == 2:
        torch.manual_seed(0)
        model = block(sequence_parallel=False)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05, foreach=False)
        step(model, optimizer, 0)
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / "checkpoint")
        torch.save([step(model, optimizer, seed) for seed in (1, 2)], folder / f"expected{rank}")
        model[0][1].weight.to_local().data.mul_(10**rank)  # The checkpoint has only one rank's history.
        fp8_errors(model.float())
        dcp.save(with_histories(model), checkpoint_id=folder / "fp8")
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        sharded = fully_shard(
            block(tensor_parallel_group=mesh["tp"], sequence_parallel=True), mesh=mesh["dp"]
        )
        for model, part, parts in (block(sequence_parallel=True), rank, 4), (sharded, rank % 2, 2):
            pair = restored(model, folder)
            for seed, (y, norm) in enumerate(torch.load(folder / "expected0"), 1):
                torch.testing.assert_close(step(*pair, seed, part, parts), (y.chunk(parts)[part], norm))
        check_fp8_resumes(block(sequence_parallel=True), folder, rank, 4)
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def test_saved_on_two_ranks_it_resumes_on_four_and_on_one_with_the_same_norm(tmp_path):
    for ranks in 2, 4:
        torch.multiprocessing.spawn(run_rank, (ranks, tmp_path), nprocs=ranks)

    model, optimizer = restored(block(), tmp_path)
    expected = torch.load(tmp_path / "expected0")
    x = torch.randn(16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    norm = torch.nn.utils.get_total_norm(
        torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    )
    torch.testing.assert_close(expected[0][1], float(norm), rtol=1e-6, atol=0)
    torch.testing.assert_close([step(model, optimizer, seed) for seed in (1, 2)], expected)
    check_fp8_resumes(block(), tmp_path)
