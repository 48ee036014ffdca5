"""Whatever becomes of DelayedScaling's history, each step stays as near float64 as FP8 can."""

import copy
import datetime
import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

import opfuser as ops

RECIPE, WIDTH, RANKS = ops.DelayedScaling(), 32, 2
# Above the rounding of four layers, and far below what one wrong scale does.
FP8_ERROR = 0.2


def stack(lib=ops, depth=4):
    """With no norms or biases, so that a spoiled layer misleads all those after it."""
    layers = lib.Sequential(*(lib.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth)))
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return ops.fuse(layers)


def error(found, exact):
    return max(((a.double() - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True))


def step(model, size=1.0):
    """The largest relative error of the output and the input's gradient."""
    weights = [weight.detach().double() for weight in model.parameters()]
    x, grad = (size * torch.randn(2, 64, WIDTH)).to(next(model.parameters()).dtype)
    with ops.autocast(recipe=RECIPE):
        y = model(x.requires_grad_())
    y.backward(grad)
    matrix = torch.linalg.multi_dot(weights[::-1])
    return error((y, x.grad), (x.double() @ matrix.T, grad.double() @ matrix))


@pytest.mark.parametrize("factor", [0, 1e-30, 1e-3, 0.1, 1e5, 1e37, torch.inf, torch.nan, -1])
def test_a_wrong_history_spoils_no_step(factor):
    step(model := stack())
    for history in ops.add_histories(model, RECIPE).values():
        history.mul_(factor)
    assert max(step(model) for _ in range(2)) < FP8_ERROR


def test_nor_do_sudden_changes_of_size():
    model = stack()
    assert max(step(model, size) for size in (1, 1e30, 1, 1, 1e-20, 1e-20, 100, 1)) < FP8_ERROR


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_change_of_dtype_leaves_the_history(dtype):
    step(model := stack(), 1e6)  # more than float16 holds
    before = copy.deepcopy(ops.add_histories(model, RECIPE))
    assert_close(ops.add_histories(model.to(dtype), RECIPE), before, rtol=0, atol=0)
    assert max(step(model) for _ in range(2)) < FP8_ERROR


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kept", [(), ("1",), ("0", "1")])
def test_one_recipe_loads_checkpoints_with_and_without_histories(kept, nested, tmp_path):
    step(saved := stack(depth=2))
    histories = {key: value for key, value in ops.add_histories(saved, RECIPE).items() if key[0] in kept}
    state = saved.state_dict() | histories
    dcp.save({"model": state, "step": torch.ones(())} if nested else state, checkpoint_id=tmp_path)

    step(model := stack(depth=2), 100)
    checkpoint = dcp.FileSystemReader(tmp_path) if nested else tmp_path
    state = model.state_dict() | ops.add_histories(model, RECIPE, checkpoint=checkpoint)
    dcp.load({"model": state} if nested else state, checkpoint_id=tmp_path)
    model.load_state_dict(state)
    assert_close(model.state_dict(), saved.state_dict())
    for key, history in ops.add_histories(model, RECIPE).items():
        assert_close(history, histories.get(key, torch.zeros_like(history)))


@pytest.mark.parametrize("lib", [ops, nn], ids=["pipeline", "fuse"])
def test_a_state_dict_carries_the_history_under_torchs_own_keys(lib):
    step(model := stack(lib))
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).load_state_dict(state)
    (resumed := stack(lib)).load_state_dict(state)
    assert_close(ops.add_histories(resumed, RECIPE), ops.add_histories(model, RECIPE), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("lib", [ops, nn], ids=["pipeline", "fuse"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("distributed", [False, True])
def test_what_version_0_1_saved_loads_whole(distributed, dtype, lib, tmp_path):
    saved = {
        "0.weight": torch.eye(WIDTH, dtype=dtype),
        "0.amax_history": torch.tensor([[3, 2], [1, 1], [0.5, 4]], dtype=dtype),
        "1.weight": -torch.eye(WIDTH, dtype=dtype),
        "1.amax_history": torch.tensor([[5, 0], [1, 0], [0.25, 0]], dtype=dtype),
    }
    model, recipe, state = stack(lib, depth=2), ops.DelayedScaling(amax_history_len=2), saved
    if distributed:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(state := model.state_dict() | ops.add_histories(model, recipe), checkpoint_id=tmp_path)
    model.load_state_dict(state)
    assert_close(model.state_dict() | ops.add_histories(model, recipe), saved, check_dtype=False)


def check_distributed_checkpoints(rank, folder):
    saved = stack()
    dcp.save(saved.state_dict(), checkpoint_id=folder / "without")
    step(saved, 1e3 if rank else 1e-3)
    dcp.save(saved.state_dict() | ops.add_histories(saved, RECIPE), checkpoint_id=folder / "with")
    for name in "without", "with":
        for prepare in (lambda _: None), step, lambda model: ops.add_histories(model, RECIPE):
            prepare(model := nn.parallel.DistributedDataParallel(stack()))
            dcp.load(state := get_model_state_dict(model), checkpoint_id=folder / name)
            set_model_state_dict(model, state)
            assert_close(list(model.parameters()), list(saved.parameters()))
            assert step(model) < FP8_ERROR

    # The checkpoint has one rank's history for each layer, as it would after a change of layout.
    dcp.load(
        state := (model := stack()).state_dict() | ops.add_histories(model, RECIPE),
        checkpoint_id=folder / "with",
    )
    model.load_state_dict(state)
    assert all(layer.amax_history.any() for layer in model)
    assert step(model, 1e3 if rank else 1e-3) < FP8_ERROR


def check_data_parallel(rank):
    ops.add_histories(model := stack(), RECIPE)
    wrapped = nn.parallel.DistributedDataParallel(model)
    assert max(step(wrapped, 10**rank) for _ in range(3)) < FP8_ERROR
    assert model[0].amax_history[0, :3].log10().floor().tolist() == [rank] * 3


def check_ranks_that_run_different_layers(rank):
    first, converted = ops.Linear(WIDTH, WIDTH), stack(nn, depth=2)
    layers = [first, copy.deepcopy(first), converted]
    for plan, expected in [
        (([0], [1]), ([1, 0, 0], [0, 20, 0])),
        (([0, 1], [1, 0]), ([2, 20, 0], [2, 20, 0])),
        (([2, 0, 1], [2]), ([1, 10, 200], [0, 0, 200])),
    ]:
        owners = [*layers[:2], converted[0]]
        for history in ops.add_histories(nn.ModuleList(layers), RECIPE).values():
            history.zero_()
        sizes = [(rank + 1.0) * 10**index for index in plan[rank]]
        with ops.autocast(recipe=RECIPE, amax_reduction_group=dist.group.WORLD):
            outputs = [
                layers[i](torch.full((2, WIDTH), size)) for i, size in zip(plan[rank], sizes, strict=True)
            ]
        sum(y.sum() * size for y, size in zip(outputs, sizes, strict=True)).backward()
        assert [layer.amax_history[0, 0] for layer in owners] == expected[rank]
        assert [layer.amax_history[2, 0] for layer in (*layers[:2], converted[1])] == expected[rank]


def check_pipeline_schedule(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    # The schedule infers shapes from memory that it has not initialised. This fixes what it finds there.
    def garbage(*args, empty=torch.empty_strided, **kwargs):
        return empty(*args, **kwargs).fill_(1e37)

    whole, (x, target) = stack(), torch.randn(2, 64, WIDTH)
    plain = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).double()
    plain.load_state_dict(whole.state_dict())
    (plain(x.double()) * target).sum().backward()
    model, exact = (
        whole[2 * rank : 2 * rank + 2],
        [layer.weight.grad for layer in plain[2 * rank : 2 * rank + 2]],
    )
    stage = PipelineStage(model, rank, RANKS, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=lambda y, t: (y * t).sum(), scale_grads=False)
    for _ in range(3):
        model.zero_grad()
        with pytest.MonkeyPatch.context() as patch, ops.autocast(recipe=RECIPE):
            patch.setattr(torch, "empty_strided", garbage)
            schedule.step(target=target) if rank else schedule.step(x)
        assert error([weight.grad for weight in model.parameters()], exact) < FP8_ERROR


def run_rank(rank, folder):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=RANKS, rank=rank)
    check_pipeline_schedule(rank)
    check_data_parallel(rank)
    check_ranks_that_run_different_layers(rank)
    check_distributed_checkpoints(rank, folder)
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def test_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=RANKS)
