"""The Clipper, and clipping by value, on real processes. The `check_` functions run on each rank."""

import copy
import math

import layouts
import pytest
import torch
import torch.distributed as dist
from layouts import grid, line, piece, randoms, spread, unreduced
from reference import assert_norm, true_agc, true_norm
from test_distributed import assert_clips, both_sizes, collectives_of, every_layout, local
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import clipgrad
from clipgrad import AGC, Clipper


def check_layout(build):
    case = build()
    for p in (2, 40, math.inf):
        clipper = Clipper(case.model, math.inf, norm_type=p, pp_group=case.pp_group)
        assert_norm(clipper.clip(), true_norm(case.whole, p))
        assert len(collectives_of(clipper.clip)) == case.collectives
        if case.pp_group is None:
            assert true_norm([torch.tensor([*clipper.module_norms().values()])], p) == pytest.approx(
                true_norm(case.whole, p)
            )
    assert_clips(
        lambda limit: Clipper(case.model, limit, pp_group=case.pp_group).clip(),
        case.model,
        true_norm(case.whole),
    )


@every_layout
def test_every_layout_in_the_same_collectives(on_ranks, size, build):
    on_ranks(size, check_layout, build)


def check_experts_with_names_of_their_own():
    whole = {f"expert{i}": grad for i, grad in enumerate(randoms(3, 4, 5))}
    mine = ["expert0"] if dist.get_rank() == 0 else ["expert1", "expert2"]
    model = nn.ModuleDict({name: nn.ParameterList([piece(whole[name])]) for name in mine})
    clipgrad.mark_sharded(model, dist.group.WORLD)
    (clipper := Clipper(model, 1.0)).clip()
    assert clipper.module_norms() == pytest.approx({name: true_norm([grad]) for name, grad in whole.items()})


def test_experts_with_names_of_their_own(on_ranks):
    on_ranks(2, check_experts_with_names_of_their_own)


def check_training(policy, fused):
    whole = layouts.mlp()
    sharded, results = fully_shard(copy.deepcopy(whole), mesh=line()), []
    for model in sharded, whole:
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=0.1, fused=fused)
        clipper, scaler = Clipper(model, copy.deepcopy(policy)), GradScaler("cpu")
        torch.manual_seed(1)
        for step in range(5):
            model.zero_grad()
            scaler.scale(model(torch.randn(3, 7)).square().sum()).backward()
            if step == 2 and (model is whole or dist.get_rank() == 1):
                local(model[0].weight.grad)[0, 0] = math.inf
            clipper.step(optimizer, scaler)
            scaler.update()
        assert (clipper.skipped_steps, scaler.get_scale()) == (1, 2**15)
        weights = [p.full_tensor() if model is sharded else p for p in model.parameters()]
        results.append((weights, clipper.module_norms()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@both_sizes
@pytest.mark.parametrize("policy", [0.1, clipgrad.AutoClip(), AGC()], ids=["fixed", "auto", "agc"])
@pytest.mark.parametrize("fused", [False, True])
def test_fsdp2_trains_as_one_process_does(on_ranks, size, policy, fused):
    on_ranks(size, check_training, policy, fused)


def check_stages_skip_together():
    model = nn.ParameterList([piece(torch.tensor([math.nan if dist.get_rank() else 1.0]))])
    scaler = GradScaler("cpu")
    Clipper(model, 1.0, pp_group=dist.group.WORLD).step(torch.optim.SGD(model.parameters()), scaler)
    scaler.update()
    assert (model[0].item(), scaler.get_scale()) == (0, 2**15)


def test_stages_skip_together(on_ranks):
    on_ranks(2, check_stages_skip_together)


def check_agc(lacking):
    world, rank = dist.group.WORLD, dist.get_rank()
    params, expected = [], []

    def add(shape, place):
        weight, grad = randoms(shape, shape)
        grad[::2] *= 0.01
        params.append(nn.Parameter(place(weight)))
        params[-1].grad = place(grad)
        expected.append(local(place(true_agc(weight, grad, 0.1))))

    for cuts in (Shard(0), Shard(1)), (Shard(1), Shard(2)), (Replicate(), Shard(1)), (Shard(0), Shard(0)):
        add((5, 3, 1), lambda t, cuts=cuts: distribute_tensor(t.clone(), grid(), cuts, src_data_rank=None))
    add((3,), lambda t: distribute_tensor(t.clone(), line(), [Shard(0)], src_data_rank=None))
    for shape, dim in ((8, 6), 0), ((8, 6), -1), ((8,), 0):
        add(shape, lambda t, dim=dim: t.tensor_split(world.size(), dim)[rank].clone())
        clipgrad.mark_sharded(params[-1], world, dim=dim)
    torch.manual_seed(rank)
    add((6,), torch.clone)
    clipgrad.mark_sharded(params[-1], world, dim="whole")

    for param in params if lacking and rank == 1 else ():
        param.grad = None
    Clipper(nn.ParameterList(params), AGC(0.1)).clip()
    if not lacking:
        torch.testing.assert_close([local(param.grad) for param in params], expected)
    elif rank != 1:
        torch.testing.assert_close([local(params[i].grad) for i in (5, 8)], [expected[i] for i in (5, 8)])

    clipgrad.mark_sharded(params[-1], world)
    with pytest.raises(ValueError, match=r'how 8 is sharded.*dim="whole"'):
        Clipper(nn.ParameterList(params), AGC()).clip()


@both_sizes
@pytest.mark.parametrize("lacking", [False, True])
def test_agc_on_units_cut_across_ranks(on_ranks, size, lacking):
    on_ranks(size, check_agc, lacking)


def check_partial_gradients():
    for clip, expect in [
        (lambda model: clipgrad.clip_grad_value_(model, 0.5), lambda grad: grad.clamp(-0.5, 0.5)),
        (lambda model: Clipper(model, AGC(1, 0.5)).clip(), lambda grad: true_agc(grad * 0, grad, 1, 0.5)),
    ]:
        pairs = [
            unreduced(grid(), *kinds) for kinds in ((Shard(0), Partial()), (Partial("avg"), Replicate()))
        ]
        pairs.append((spread(whole := torch.randn(5, 3), line(), Shard(0)), whole))
        clip(nn.ParameterList([param for param, _ in pairs]))
        for param, whole in pairs:
            torch.testing.assert_close(param.grad.full_tensor(), expect(whole).to(param.dtype))


def test_partial_gradients_are_summed_before_their_elements_are_clipped(on_ranks):
    on_ranks(4, check_partial_gradients)
