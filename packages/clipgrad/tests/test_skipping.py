"""Steps that a Clipper drops, and parameters that it leaves unclipped."""

import copy
import math

import pytest
import torch
from reference import assert_norm, true_agc, true_norm, with_grad
from test_clipper import OPTIMIZERS, loss_of, network, train
from torch import nn
from torch.amp import GradScaler

from clipgrad import AGC, AutoClip, Clipper, Policy, ZClip


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("scaling", ["none", "scaled", "unscaled by the caller"])
def test_a_spike_is_as_if_its_batch_had_not_been(name, scaling):
    models = [model := network(), copy.deepcopy(model)]
    ours, theirs = (OPTIMIZERS[name](list(model.parameters())) for model in models)
    clipper, scaler = Clipper(models[0], 1.0, skip_above=1e4), GradScaler("cpu", enabled=scaling != "none")
    scale = scaler.get_scale()

    def together(step, loss):
        scaler.scale(loss * (1e6 if step in (0, 4) else 1)).backward()
        if scaling == "unscaled by the caller":
            scaler.unscale_(ours)
        assert (clipper.step(ours, scaler) > 1e4) == (step in (0, 4))
        scaler.update()

    def apart(step, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(models[1].parameters(), 1.0)
        theirs.step()

    torch.testing.assert_close(train(models[0], range(7), together), train(models[1], [1, 2, 3, 5, 6], apart))
    assert (clipper.skipped_steps, scaler.get_scale()) == (2, scale)


def test_a_policy_finds_the_spikes_and_resumes():
    def survivors(clipper, norms):
        kept = []
        for norm in norms:
            param.grad = torch.tensor([norm])
            clipper.clip()
            kept.append(None if param.grad is None else param.grad.item())
        return kept

    model = nn.ParameterList([param := with_grad(torch.ones(1))])
    first, second = (Clipper(model, 2.5, skip_above=ZClip(warmup=4)) for _ in range(2))
    assert survivors(first, [1.0, 2.0, 3.0, 2.0, 50.0]) == [1, 2, 2.5, 2, None]
    second.load_state_dict(first.state_dict())
    assert survivors(second, [40.0, 2.0]) == [None, 2]
    assert second.skipped_steps == 2


def test_a_state_of_the_first_release_loads():
    norms = torch.tensor([3.0, 1.0, 0.0], dtype=torch.float64)
    state = {"norms": norms, "count": torch.tensor(2)}
    stored = {"format": 1, "policy": "AutoClip", "skipped_steps": 5, "state": state}
    model = nn.ParameterList([param := with_grad(torch.tensor([8.0]))])
    clipper = Clipper(model, AutoClip(50, 3), skip_above=ZClip())
    clipper.load_state_dict(stored)
    clipper.clip()
    assert (param.grad.item(), clipper.skipped_steps) == (3, 5)


SELECTIONS = {
    "module": lambda model: model[0],
    "iterator": lambda model: model[0].parameters(),
    "function": lambda model: lambda name, param: name.startswith("0."),
}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("name", ["sgd", "fused adamw"])
@pytest.mark.parametrize("apart", [False, True])
def test_unclipped_parameters_are_only_unscaled(selection, name, apart):
    def optimizers(model):
        return [OPTIMIZERS[name](list(part.parameters())) for part in (model[::2] if apart else [model])]

    model, scaler = network(), GradScaler("cpu")
    other = copy.deepcopy(model)
    clipper = Clipper(model, 0.1, unclipped=SELECTIONS[selection](model))
    scaler.scale(loss_of(model, 0)).backward()
    loss_of(other, 0).backward()
    assert_norm(clipper.step(optimizers(model), scaler), true_norm([p.grad for p in other[2].parameters()]))
    assert clipper.module_norms()["0"] == pytest.approx(true_norm([p.grad for p in other[0].parameters()]))
    assert nn.utils.clip_grad_norm_(other[2].parameters(), 0.1) > 0.1
    for optimizer in optimizers(other):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("p", [2, 40, math.inf])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_an_unclipped_gradient_that_is_not_finite_skips_the_step(poison, p):
    model = nn.ParameterList([with_grad(torch.ones(2)), with_grad(torch.tensor([poison]))])
    assert (
        Clipper(model, 1.0, unclipped=model[1], norm_type=p).step(torch.optim.SGD(model.parameters())).isnan()
    )
    assert not any(param.any() for param in model)


def test_agc_leaves_unclipped_parameters_too():
    loss_of(model := network(), 0).backward()
    expected = [p.grad.clone() if p.ndim == 2 else true_agc(p, p.grad, 0.01) for p in model.parameters()]
    Clipper(model, AGC(), unclipped=lambda name, param: param.ndim == 2).clip()
    torch.testing.assert_close([param.grad for param in model.parameters()], expected)


class Previous(Policy):
    """It makes its state on first use, and returns a tensor that it then replaces."""

    def limit(self, norm):
        limit, self.state["norm"] = self.state.get("norm", norm), norm
        return limit


def test_a_policy_that_makes_its_state_later():
    model, kept = nn.ParameterList([param := with_grad(torch.ones(1))]), []
    first, second = (Clipper(model, Previous()) for _ in range(2))
    for clipper, norm in (first, 2.0), (first, 3.0), (second, 9.0):
        second.load_state_dict(first.state_dict())
        param.grad.fill_(norm)
        clipper.clip()
        kept.append(param.grad.item())
    assert kept == [2, 2, 3]
