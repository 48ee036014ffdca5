"""Every layout on real processes. The `check_` functions run on each rank."""

import contextlib
import math
import pickle
import re
from pathlib import Path

import layouts
import pytest
import torch
import torch.distributed as dist
from layouts import LAYOUTS, grid, line, mesh_of, piece, randoms, spread
from reference import ORDERS, assert_norm, bits, true_norm, with_grad
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import clipgrad
from clipgrad import fsdp

ROUTES = (2, 40, math.inf)  # orders that travel as a sum, as norms and as a maximum

every_layout = pytest.mark.parametrize(
    ("size", "build"), [(size, build) for size, builds in LAYOUTS.items() for build in builds]
)
both_sizes = pytest.mark.parametrize("size", [2, 4])


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_grads(model):
    return [local(param.grad).clone() for param in model.parameters() if param.grad is not None]


@contextlib.contextmanager
def parallel_state(state):
    fsdp.set_parallel_state(state)
    try:
        yield
    finally:
        fsdp.set_parallel_state(None)


def collectives_of(function):
    """The shapes of all that gloo is asked to send."""
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        function()
    events = profile.kineto_results.events()  # function_events is many times slower to build
    return [event.shapes() for event in events if event.name().startswith("gloo:")]


def assert_clips(clip, model, expected):
    before = local_grads(model)
    assert_norm(clip(expected * 1.001), expected)
    assert list(map(bits, local_grads(model))) == list(map(bits, before))
    assert_norm(clip(expected / 3), expected)
    torch.testing.assert_close(local_grads(model), [grad / 3 for grad in before], rtol=3e-7, atol=0)


def check_norm_and_clip(build):
    case = build()
    norms = [clipgrad.grad_norm(case.model, p, pp_group=case.pp_group) for p in ORDERS]
    for norm, p in zip(norms, ORDERS, strict=True):
        assert_norm(norm, true_norm(case.whole, p))
    for state in (None, case.state):
        with parallel_state(state):
            assert_norm(fsdp.clip_grad_norm(case.model, 0, pp_group=case.pp_group), true_norm(case.whole))
    assert_clips(
        lambda limit: clipgrad.clip_grad_norm_(case.model, limit, pp_group=case.pp_group),
        case.model,
        true_norm(case.whole),
    )
    return [norm.item() for norm in norms]


@every_layout
def test_true_norm_and_clip(on_ranks, size, build):
    first, *others = on_ranks(size, check_norm_and_clip, build)
    assert all(norms == first for norms in others)


def check_collectives(build):
    case = build()
    for p in ROUTES:
        sent = collectives_of(
            lambda p=p: clipgrad.clip_grad_norm_(case.model, 1e-3, p, pp_group=case.pp_group)
        )
        assert len(sent) == case.collectives


@every_layout
def test_number_of_collectives(on_ranks, size, build):
    on_ranks(size, check_collectives, build)


def check_missing_gradients(build, lost):
    """A missing gradient must give what a gradient of zeros does, by the same messages."""
    case = build()
    params = list(case.model.parameters())[lost] if dist.get_rank() == 1 else []
    norms, messages = [], []

    def measure():
        norms.append([clipgrad.grad_norm(case.model, p, pp_group=case.pp_group).item() for p in ROUTES])

    for param in params:
        local(param.grad).zero_()
    messages.append(collectives_of(measure))
    for param in params:
        param.grad = None
    messages.append(collectives_of(measure))
    assert norms[0] == pytest.approx(norms[1], rel=1e-7)
    assert messages[0] == messages[1]
    return clipgrad.clip_grad_norm_(case.model, 1e-3, pp_group=case.pp_group).item(), case.collectives


@every_layout
@pytest.mark.parametrize("lost", [slice(1), slice(None)], ids=["one", "all"])
def test_a_rank_that_lacks_gradients(on_ranks, size, build, lost):
    results = on_ranks(size, check_missing_gradients, build, lost)
    if build is not layouts.ddp:
        assert len(set(results)) == 1


def check_nonfinite(build):
    case = build()
    for value in (math.inf, math.nan):
        if dist.get_rank() == 1:
            grad = local(next(case.model.parameters()).grad)
            grad[(0,) * grad.ndim] = value
        before = list(map(bits, local_grads(case.model)))
        for p in ROUTES:
            norm = clipgrad.clip_grad_norm_(case.model, 1e-3, p, pp_group=case.pp_group)
            assert str(norm.item()) == str(value)
        with pytest.raises(RuntimeError, match="non-finite"):
            fsdp.clip_grad_norm(case.model, 1e-3, error_if_nonfinite=True, pp_group=case.pp_group)
        assert list(map(bits, local_grads(case.model))) == before


@pytest.mark.parametrize(
    ("size", "build"), [case for case in every_layout.args[1] if case[1] is not layouts.ddp]
)
def test_a_nonfinite_value_on_one_rank_reaches_all(on_ranks, size, build):
    on_ranks(size, check_nonfinite, build)


def check_extreme_values():
    cases = [(300, torch.float16), (6e4, torch.float16), (1e20, torch.float32), (1e-30, torch.float32)]
    cases += [(1e36, torch.bfloat16), (1e250, torch.float64), (1e-250, torch.float64)]
    for value, dtype in cases:
        whole = torch.full((4,), value, dtype=dtype)
        for p in (2, 6, 7, 1000, math.inf):
            expected = true_norm([whole], p), torch.promote_types(dtype, torch.float32)
            assert_norm(clipgrad.grad_norm(spread(whole, line(), Shard(0)), p), *expected)
            stage = piece(whole, dist.group.WORLD)
            assert_norm(clipgrad.grad_norm(stage, p, pp_group=dist.group.WORLD), *expected)


@both_sizes
def test_extreme_values(on_ranks, size):
    on_ranks(size, check_extreme_values)


def check_stages_of_different_dtypes():
    dtype = (torch.float32, torch.float64)[dist.get_rank()]
    param = with_grad(torch.tensor([3.0 + dist.get_rank()], dtype=dtype))
    assert_norm(clipgrad.grad_norm(param, pp_group=dist.group.WORLD), 5, dtype)


def test_stages_of_different_dtypes(on_ranks):
    on_ranks(2, check_stages_of_different_dtypes)


def check_ranks_outside_the_mesh():
    whole = torch.randn(5, 3)
    param = spread(whole, mesh_of(1, 3), Shard(0))
    if dist.get_rank() in (1, 3):
        assert_norm(clipgrad.grad_norm(param), true_norm([whole]))
    elif dist.get_rank() == 0:  # rank 2 does not even call
        assert collectives_of(lambda: assert_norm(clipgrad.clip_grad_norm_(param, 1), 0)) == []


def test_ranks_outside_the_mesh_take_no_part(on_ranks):
    on_ranks(4, check_ranks_outside_the_mesh)


def check_state(dense_kind, expert_kind):
    whole = randoms((9, 3), 3, (6, 5))
    world, (efsdp, ep) = dist.group.WORLD, grid().get_all_groups()
    dense = spread(whole[0], line(), Shard(0)) if dense_kind == "dtensor" else piece(whole[0], world)
    replica = piece(whole[1])
    if dense_kind == "plain":
        clipgrad.mark_replicated(replica, world)
    if expert_kind == "dtensor":
        expert = spread(piece(whole[2], ep).grad, grid()["a"], Shard(0))
    else:
        expert = piece(whole[2], ep, efsdp)
    model = nn.ParameterList([dense, replica, expert])
    model._ep_param_groups = {"ep": {expert}, "non_ep": {dense, replica}}
    with parallel_state(layouts.state(world, efsdp, ep)):
        for p in ORDERS:
            assert_norm(fsdp.clip_grad_norm(model, 0, p), true_norm(whole, p))
            assert_norm(fsdp.clip_grad_norm(model[:2], 0, p), true_norm(whole[:2], p))
        assert_clips(lambda limit: fsdp.ep_fsdp2_clip_grad_norm(model, limit), model, true_norm(whole))


@both_sizes
@pytest.mark.parametrize("dense_kind", ["plain", "dtensor"])
@pytest.mark.parametrize("expert_kind", ["plain", "dtensor"])
def test_the_parallel_state_says_what_placements_do_not(on_ranks, size, dense_kind, expert_kind):
    on_ranks(size, check_state, dense_kind, expert_kind)


def check_rank_without_experts():
    whole = randoms(4, 3)
    experts = [piece(whole[1])] if dist.get_rank() == 1 else []
    model = nn.ParameterList([piece(whole[0]), *experts])
    model._ep_param_groups = {"ep": experts}
    with parallel_state(layouts.state(ep=dist.group.WORLD)):
        assert_norm(fsdp.clip_grad_norm(model, 0), true_norm(whole))


def test_a_rank_without_experts(on_ranks):
    on_ranks(2, check_rank_without_experts)


def check_refusals():
    sharded = spread(torch.ones(4), line(), Shard(0))
    with pytest.raises(ValueError, match="one rank of each pipeline stage"):
        clipgrad.grad_norm(sharded, pp_group=grid().get_group("a"))

    largest = spread(torch.ones(4), line(), Replicate())
    largest.grad = DTensor.from_local(torch.ones(4), line(), [Partial("max")])
    with pytest.raises(ValueError, match="redistribute"):
        clipgrad.grad_norm(largest)

    on_some = spread(torch.ones(4), mesh_of(0, 1), Shard(0))
    if dist.get_rank() > 1:
        with pytest.raises(ValueError, match="mark_sharded"):
            clipgrad.grad_norm([sharded, on_some])

    three, pair = mesh_of(0, 1, 2), mesh_of(0, 1)
    if dist.get_rank() < 2:
        params = [with_grad(torch.ones(1)) for _ in range(2)]
        clipgrad.mark_sharded(params[0], three.get_group())
        clipgrad.mark_sharded(params[1], pair.get_group())
        with pytest.raises(ValueError, match="axes of one grid"):
            clipgrad.grad_norm(params)

    other = mesh_of(1, 2, 3)
    if dist.get_rank() in (1, 2):
        clipgrad.mark_sharded(param := with_grad(torch.ones(1)), three.get_group(), other.get_group())
        with pytest.raises(ValueError, match="overlap"):
            clipgrad.grad_norm(param)


def test_layouts_without_a_true_norm_are_refused(on_ranks):
    on_ranks(4, check_refusals)


def check_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            layouts.mlp(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match=r"model\.clip_grad_norm_"):
            clipgrad.clip_grad_norm_(model.parameters(), 1.0)


def test_fsdp1_is_told_the_remedy(on_ranks):
    on_ranks(2, check_fsdp1)


def check_marked_model_pickles():
    model = nn.Linear(2, 2)
    clipgrad.mark_sharded(model, dist.group.WORLD)
    assert torch.equal(pickle.loads(pickle.dumps(model)).weight, model.weight)


def test_a_marked_model_can_be_pickled(on_ranks):
    on_ranks(2, check_marked_model_pickles)


def check_examples(examples):
    namespace = {}
    with parallel_state(None):
        for example in examples:
            exec(example, namespace)


def test_the_examples_of_the_manual(on_ranks):
    manual = Path(__file__).parent / "../../../docs/clipgrad.md"
    if not manual.exists():
        pytest.skip("the manual is not part of the source distribution")
    examples = re.findall(r"```python\n(.*?)```", manual.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    on_ranks(4, check_examples, examples)


def check_reduce_group():
    whole = torch.randn(9)
    groups = [*zip("ab", grid().get_all_groups(), strict=True), ("off", None)]
    params = [piece(whole, dist.group.WORLD)]
    assert fsdp._fsdp2_reduce_group(params, 3.0, groups).item() == pytest.approx(true_norm([whole], 3) ** 3)
    assert fsdp._fsdp2_reduce_group(params, math.inf, groups).item() == whole.abs().max().item()


def test_powers_reduce_across_each_group_in_turn(on_ranks):
    on_ranks(4, check_reduce_group)
