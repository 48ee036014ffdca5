"""Gradients and marks that are not where a parameter shows them. The `check_` functions run on each rank."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from layouts import line
from reference import assert_norm, true_agc, true_norm, with_grad
from torch import nn
from torch.distributed.fsdp import fully_shard

import clipgrad


def with_main_grads():
    """One has a dummy beside it, as TransformerEngine leaves, one has nothing, and one is ordinary."""
    model = nn.ParameterList(with_grad(torch.full((3, 4), 100.0).bfloat16()) for _ in range(3))
    model[1].grad = None
    for param in model[:2]:
        param.main_grad = torch.randn(3, 4) * 100
    return model, [model[0].main_grad, model[1].main_grad, model[2].grad]


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (lambda model: clipgrad.clip_grad_norm_(model, 1.0), lambda param, grad, norm: grad / norm),
        (lambda model: clipgrad.Clipper(model, 1.0).clip(), lambda param, grad, norm: grad / norm),
        (lambda model: clipgrad.clip_grad_value_(model, 1.0), lambda param, grad, norm: grad.clamp(-1, 1)),
        (
            lambda model: clipgrad.Clipper(model, clipgrad.AGC()).clip(),
            lambda param, grad, norm: true_agc(param, grad, 0.01),
        ),
    ],
)
def test_main_grad_takes_the_place_of_grad(clip, expected):
    model, grads = with_main_grads()
    assert_norm(clipgrad.grad_norm(model), norm := true_norm(grads))
    clipped = [expected(param, grad, norm) for param, grad in zip(model, grads, strict=True)]
    clip(model)
    torch.testing.assert_close(grads, clipped)
    assert (model[0].grad == 100).all()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("grad", [None, "stale", "the same"])
def test_an_optimizer_steps_the_clipped_main_grad(grad, fused):
    model, scaler = nn.ParameterList([param := with_grad(torch.ones(2))]), torch.amp.GradScaler("cpu")
    param.main_grad = scaler.scale(torch.tensor([3.0, 4.0]))
    param.grad = {None: None, "stale": param.grad, "the same": param.main_grad}[grad]
    assert (
        clipgrad.Clipper(model, 1.0).step(torch.optim.SGD(model.parameters(), 1.0, fused=fused), scaler) == 5
    )
    torch.testing.assert_close([param.data, param.main_grad], [torch.tensor([-0.6, -0.8]), -param.data])


def test_main_grads_that_are_not_whole_are_refused():
    for spoil, message in [
        (lambda model: setattr(model[0], "main_param_sharded", True), "distributed optimizer"),
        (
            lambda model: setattr(model, "ddp_config", SimpleNamespace(use_distributed_optimizer=True)),
            "slice",
        ),
        (lambda model: setattr(model[0], "main_grad", torch.ones(6)), "not its whole gradient"),
    ]:
        model, _ = with_main_grads()
        spoil(model)
        with pytest.raises(ValueError, match=message):
            clipgrad.clip_grad_norm_(model, 1.0)


def check_unsharded_modules(reshard_after_forward):
    model, x = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)), torch.randn(4, 5)
    whole = copy.deepcopy(model)
    whole(x).square().sum().backward()
    norm = true_norm([param.grad for param in whole.parameters()])
    for module in model[0], model:
        fully_shard(module, mesh=line(), reshard_after_forward=module is not model and reshard_after_forward)
    shards = list(model.parameters())
    for clip in (
        lambda: clipgrad.clip_grad_norm_(model.parameters(), 1.0),
        lambda: clipgrad.fsdp.clip_grad_norm(model, 1.0),
        lambda: clipgrad.Clipper(model, 1.0).step(torch.optim.SGD(shards, 0.0)),
    ):
        model.reshard()
        for shard in shards:
            shard.grad = None
        model(x).square().sum().backward()
        with torch.no_grad():
            model(x)
        assert model[1].weight.grad is None
        assert_norm(clip(), norm)
        expected = [param.grad / norm for param in whole.parameters()]
        torch.testing.assert_close([shard.grad.full_tensor() for shard in shards], expected)


@pytest.mark.parametrize(("size", "reshard_after_forward"), [(2, True), (2, False), (4, 2)])
def test_a_forward_pass_between_backward_and_the_clip(on_ranks, size, reshard_after_forward):
    on_ranks(size, check_unsharded_modules, reshard_after_forward)


def assigned(model):
    model.load_state_dict({key: torch.ones(t.shape) for key, t in model.state_dict().items()}, assign=True)
    return model


def with_ones(model):
    params = list(model.parameters())
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def check_marks_survive():
    world = dist.group.WORLD
    for replace in (
        lambda model: model.to("meta").to_empty(device="cpu"),
        assigned,
        copy.deepcopy,
        lambda model: assigned(copy.deepcopy(nn.Sequential(model))),
    ):
        model = nn.ModuleDict({"dense": nn.Linear(1, 2), "experts": nn.Sequential(nn.Linear(3, 5))})
        clipgrad.mark_sharded(model["experts"], world)
        clipgrad.mark_replicated(model["experts"][0].bias, world)
        model = replace(model)
        assert_norm(clipgrad.grad_norm(with_ones(model)), (4 + 2 * 15 + 5) ** 0.5)

    (model,) = model
    twin = copy.deepcopy(model)
    clipgrad.mark_replicated(twin["experts"][0].weight, world)
    assert_norm(clipgrad.grad_norm(with_ones(assigned(twin))), (4 + 15 + 5) ** 0.5)
    assert_norm(clipgrad.grad_norm(with_ones(model)), (4 + 2 * 15 + 5) ** 0.5)

    for grow in (
        lambda experts: experts.append(nn.Linear(1, 1)),
        lambda experts: experts[0].register_parameter("extra", nn.Parameter(torch.ones(2))),
        lambda experts: nn.utils.parametrizations.weight_norm(experts[0]),
    ):
        grow((grown := copy.deepcopy(model))["experts"])
        with pytest.raises(ValueError, match="added to a marked module"):
            clipgrad.grad_norm(with_ones(grown))
        clipgrad.mark_sharded(grown["experts"], world)
        count = sum(param.numel() for param in grown["experts"].parameters())
        assert_norm(clipgrad.grad_norm(with_ones(grown)), (4 + 2 * count) ** 0.5)

    loaded = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="call mark_sharded"):
        clipgrad.grad_norm(with_ones(loaded))
    clipgrad.mark_sharded(loaded["experts"], world)
    assert_norm(clipgrad.grad_norm(with_ones(loaded)), (4 + 2 * 20) ** 0.5)


def test_marks_survive_or_the_clip_raises(on_ranks):
    on_ranks(2, check_marks_survive)


def check_ranks_skip_together():
    rank = dist.get_rank()
    names = "dense", f"expert{rank}", f"free{rank}"
    model = nn.ParameterDict({name: with_grad(torch.ones(1)) for name in names})
    clipgrad.mark_sharded([model[name] for name in names[1:]], dist.group.WORLD)
    clipper = clipgrad.Clipper(model, 10.0, skip_above=20.0, unclipped=model[names[2]])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    assert_norm(clipper.step(optimizer), 3**0.5)
    model[names[1]].grad.fill_(1 + 100 * rank)
    clipper.step(optimizer)
    assert [param.item() for param in model.parameters()] == [-1] * 3


def test_ranks_skip_together_and_agree_on_what_counts(on_ranks):
    on_ranks(2, check_ranks_skip_together)
