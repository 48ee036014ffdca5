"""The Clipper and its policies in one process."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from reference import assert_norm, bits, true_agc, true_norm, with_grad
from torch import nn
from torch.amp import GradScaler
from torch.optim import SGD, Adagrad, AdamW

import clipgrad
from clipgrad import AGC, AutoClip, Clipper, ZClip, _backends, _optimizers

OPTIMIZERS = {
    "sgd": lambda params: SGD(params, 0.1, 0.9),
    "fused sgd": lambda params: SGD(params, 0.1, 0.9, fused=True),
    "fused adamw": lambda params: AdamW(params, 0.1, eps=0.1, fused=True),  # a large eps makes scale matter
    "fused adagrad": lambda params: Adagrad(params, 0.1, eps=0.1, fused=True),
    "partly fused": lambda params: AdamW(
        [{"params": params[:1], "fused": False}, {"params": params[1:]}], 0.1, eps=0.1, fused=True
    ),
}
POLICIES = {
    "fixed": lambda: 0.5,
    "auto": lambda: AutoClip(30, 4),
    "z": lambda: ZClip(1.0, warmup=3),
    "agc": AGC,
}


def network():
    return nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Sequential(nn.Linear(20, 3), nn.LayerNorm(3)))


def loss_of(model, step):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
    return model(x.to(model[0].weight.dtype))[:, 0].sum() * (1 + step % 4) * (0.001 if step % 3 == 2 else 1)


def train(model, steps, finish):
    for step in steps:
        model.zero_grad()
        finish(step, loss_of(model, step))
    return list(model.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("scaled", [False, True])
def test_training_matches_clipping_and_stepping_apart(name, scaled):
    models = [model := network(), copy.deepcopy(model)]
    ours, theirs = (OPTIMIZERS[name](list(model.parameters())) for model in models)
    clipper, scaler = Clipper(models[0], 1.0), GradScaler("cpu", growth_interval=2, enabled=scaled)
    norms = [], []

    def together(step, loss):
        scaler.scale(loss * (math.inf if step in (0, 4) else 1)).backward()
        norms[0].append(clipper.step(ours, scaler))
        scaler.update()

    def apart(step, loss):
        loss.backward()
        norms[1].append(nn.utils.clip_grad_norm_(models[1].parameters(), 1.0))
        theirs.step()

    torch.testing.assert_close(
        train(models[0], range(8), together), train(models[1], [1, 2, 3, 5, 6, 7], apart)
    )
    torch.testing.assert_close([norm for norm in norms[0] if norm.isfinite()], norms[1], rtol=1e-4, atol=0)
    assert min(norms[1]) < 1 < max(norms[1])
    assert clipper.skipped_steps == 2
    assert scaler.get_scale() == (2**16 if scaled else 1)  # halved twice and doubled twice
    assert not hasattr(ours, "grad_scale")


# Not SGD: on CPU, PyTorch 2.13's fused one leaves most 16-bit weights unchanged, clipped or not.
@pytest.mark.parametrize("name", ["fused adamw", "fused adagrad"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_folding_in_other_dtypes(name, dtype):
    ours, theirs = (with_grad(torch.full((100,), 4.0, dtype=dtype)) for _ in range(2))
    Clipper(nn.ParameterList([ours]), 10.0).step(OPTIMIZERS[name]([ours]))
    theirs.grad /= 4
    OPTIMIZERS[name]([theirs]).step()
    assert ours.all()
    torch.testing.assert_close(ours, theirs)


def test_only_unfused_optimizers_cost_a_pass(monkeypatch):
    model, scaled, scale_ = network(), [], _backends.Batch.scale_
    monkeypatch.setattr(
        _backends.Batch, "scale_", lambda batch, factor: (scaled.extend(batch._grads), scale_(batch, factor))
    )
    loss_of(model, 0).backward()
    expected = [param - param.grad / clipgrad.grad_norm(model) for param in model.parameters()]
    Clipper(model, 1.0).step([SGD(model[0].parameters(), 1.0, fused=True), SGD(model[2].parameters(), 1.0)])
    assert [id(grad) for grad in scaled] == [id(param.grad) for param in model[2].parameters()]
    torch.testing.assert_close(list(model.parameters()), expected)


def test_a_fused_optimizer_skips_by_itself_where_the_host_must_not_wait():
    class Elsewhere(torch.Tensor):
        is_cpu = False

        def __bool__(self):
            raise AssertionError("the host waited")

    param = with_grad(torch.ones(3))
    (optimizer := AdamW([param], fused=True)).step()
    before = copy.deepcopy([param, optimizer.state[param]])
    param.grad.fill_(math.nan)
    factor, proceed = (torch.tensor(value).as_subclass(Elsewhere) for value in (1.0, False))
    _optimizers.step_all([optimizer], [factor], proceed)
    torch.testing.assert_close([param, optimizer.state[param]], before, rtol=0, atol=0)


def test_fused_sgd_never_skips_on_the_device_while_a_parameter_lacks_momentum():
    old, new = with_grad(torch.ones(3)), with_grad(torch.ones(3))
    (optimizer := SGD([old], momentum=0.9, fused=True)).step()
    assert not _optimizers._starts_momentum(optimizer)
    optimizer.add_param_group({"params": [new]})
    assert _optimizers._starts_momentum(optimizer)
    assert not _optimizers._starts_momentum(SGD([new], fused=True))


def clipped_norms(policy, norms):
    param = with_grad(torch.ones(1, dtype=torch.float64))
    clipper, results = Clipper(nn.ParameterList([param]), policy), []
    for norm in norms:
        param.grad.fill_(norm)
        clipper.clip()
        results.append(param.grad.item())
    return results


def spiky_norms():
    rng = np.random.default_rng(0)
    return (rng.lognormal(0, 0.2, 80) * np.where(rng.random(80) < 0.1, 30, 1)).tolist()


@pytest.mark.parametrize("percentile", [0, 10, 62.5, 100])
def test_autoclip_against_numpy(percentile):
    norms = spiky_norms()
    expected = [min(norm, np.percentile(norms[: i + 1][-16:], percentile)) for i, norm in enumerate(norms)]
    assert clipped_norms(AutoClip(percentile, 16), norms) == pytest.approx(expected, rel=1e-12)


def test_zclip_against_its_equations():
    norms = spiky_norms()
    expected, mean, variance = norms[:5], np.mean(norms[:5]), np.var(norms[:5])
    for norm in norms[5:]:
        z = (norm - mean) / math.sqrt(variance)
        expected.append(mean + 2.5**2 / z * math.sqrt(variance) if z > 2.5 else norm)
        mean = 0.9 * mean + 0.1 * expected[-1]
        variance = 0.9 * variance + 0.1 * (expected[-1] - mean) ** 2
    assert expected != norms
    assert clipped_norms(ZClip(alpha=0.9, warmup=5), norms) == pytest.approx(expected, rel=1e-4)
    capped = clipped_norms(ZClip(alpha=0.9, warmup=5, max_norm=1.1), norms)
    assert capped == pytest.approx(np.minimum(expected, 1.1), rel=1e-4)


def test_zclip_follows_a_lasting_rise():
    norms = np.random.default_rng(0).normal(1, 0.05, 400) * np.repeat([1, 2], [100, 300])
    clipped = np.array(clipped_norms(ZClip(), norms)) < norms
    assert clipped[100:150].all()
    assert clipped[150:].mean() < 0.05


@pytest.mark.parametrize("name", ["auto", "z"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])
def test_useless_norms_stay_out_of_the_history(name, bad):
    norms = spiky_norms()[:20]
    mixed = clipped_norms(POLICIES[name](), [value for norm in norms for value in (bad, norm)])
    assert mixed[1::2] == clipped_norms(POLICIES[name](), norms)
    assert set(map(str, mixed[::2])) == {str(bad)}


@pytest.mark.parametrize("name", ["auto", "z", "agc"])
def test_policies_read_nothing_back_from_a_device(name):
    model = network().to("meta")
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    assert Clipper(model, POLICIES[name]()).clip().is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_agc(dtype):
    shapes = [(), (6,), (8, 5), (7, 3, 2, 2), (0, 3), (3, 0), (4, 4)]
    model = nn.ParameterList([torch.randn(shape, dtype=dtype) for shape in shapes])
    model[2].detach()[0] = 0
    for param in model:
        param.grad = torch.randn_like(param)
    model[2].grad[1::2] *= 1e-3
    expected, untouched = [true_agc(p, p.grad, 0.1) for p in model[:-1]], bits(model[2].grad[1::2])
    expected.append(model[-1].grad.clone())
    Clipper(model, AGC(0.1, exclude=model[-1])).clip()
    torch.testing.assert_close([param.grad for param in model], expected)
    assert bits(model[2].grad[1::2]) == untouched


def test_agc_on_a_sparse_gradient():
    model = nn.Embedding(6, 3, sparse=True)
    model(torch.tensor([1, 1, 4])).square().sum().backward()
    expected = true_agc(model.weight, model.weight.grad.to_dense(), 0.01)
    Clipper(model, AGC()).clip()
    torch.testing.assert_close(model.weight.grad.to_dense(), expected)


@pytest.mark.parametrize("name", POLICIES)
def test_a_loss_scale_changes_nothing(name):
    def run(model, scaler):
        optimizer, clipper = OPTIMIZERS["fused adamw"](model.parameters()), Clipper(model, POLICIES[name]())

        def finish(step, loss):
            scaler.scale(loss).backward()
            clipper.step(optimizer, scaler)
            scaler.update()

        return train(model, range(8), finish), clipper.module_norms()

    model = network()
    torch.testing.assert_close(
        *(run(copy.deepcopy(model), GradScaler("cpu", enabled=on)) for on in (True, False)),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("name", POLICIES)
def test_resuming_is_exact(name):
    def run(model, clipper, steps):
        def finish(step, loss):
            (loss * (math.nan if step == 2 else 1)).backward()
            clipper.step(SGD(model.parameters(), 0.1))

        return train(model, steps, finish)

    model = network()
    run(model, clipper := Clipper(model, POLICIES[name]()), range(6))
    torch.save(clipper.state_dict(), file := io.BytesIO())
    resumed = Clipper(twin := copy.deepcopy(model), POLICIES[name]())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(
        run(twin, resumed, range(6, 14)), run(model, clipper, range(6, 14)), rtol=0, atol=0
    )
    assert resumed.skipped_steps == 1


@pytest.mark.parametrize(
    ("policy", "state", "kept"),
    [
        (AutoClip(0, 2), {"norms": [2.0, 0.0], "count": 1}, 2),
        (ZClip(2, warmup=2), {"mean": 2.0, "variance": 1.0, "count": 2, "streak": 0}, 2.5),
    ],
)
def test_states_of_format_one_load(policy, state, kept):
    state = {name: torch.tensor(value) for name, value in state.items()}
    saved = {"format": 1, "policy": type(policy).__name__, "skipped_steps": 3, "state": state}
    Clipper(nn.Tanh(), policy).load_state_dict(saved)
    assert clipped_norms(policy, [10]) == pytest.approx([kept], rel=1e-5)


@pytest.mark.parametrize("p", [2, 1, 40, math.inf])
def test_module_norms(p):
    model = network()
    loss_of(model, 0).backward()
    expected = {
        name: true_norm([q.grad for q in model.get_submodule(name).parameters()], p)
        for name in ("", "0", "2", "2.0", "2.1")
    }
    clipper = Clipper(model, 1e-3, norm_type=p)
    assert_norm(clipper.clip(), expected[""])
    for depth, names in (None, ["0", "2.0", "2.1"]), (1, ["0", "2"]), (0, [""]):
        assert clipper.module_norms(depth) == pytest.approx({name: expected[name] for name in names})

    model[2][0].bias.grad[1] = math.nan
    clipper.clip()
    assert [name for name, norm in clipper.module_norms().items() if math.isnan(norm)] == ["2.0"]


def test_parameters_added_later_are_clipped():
    clipper = Clipper(model := nn.ParameterList(), 1.0)
    assert (clipper.clip(), clipper.module_norms()) == (0, {})
    model.append(with_grad(torch.tensor([3.0, 4.0])))
    assert (clipper.clip(), clipper.module_norms()) == (5, {"": 5})


class Reversing(clipgrad.Policy):
    def limit(self, norm):
        return -1.0


def test_mistakes_are_refused_before_anything_changes():
    model = network()
    optimizer, clipper, scaler = SGD(model.parameters()), Clipper(model, AutoClip()), GradScaler("cpu")
    scaler.scale(loss_of(model, 0)).backward()
    halves = [SGD(model[index].parameters()) for index in (0, 2)]
    scaler.unscale_(halves[0])
    before = [bits(tensor) for param in model.parameters() for tensor in (param, param.grad)]
    mistakes = {
        "unscaled only some": lambda: clipper.step(halves, scaler),
        "skip_above must be a number or": lambda: Clipper(model, 1.0, skip_above="high"),
        "skip_above must be zero": lambda: Clipper(model, 1.0, skip_above=-1),
        "a policy of its own": lambda: Clipper(model, clipper.policy, skip_above=clipper.policy),
        "limits the whole norm": lambda: Clipper(model, 1.0, skip_above=AGC()),
        "unclipped holds tensors": Clipper(model, 1.0, unclipped=network()).clip,
        "expected a Trainer": lambda: clipgrad.attach(model, 1.0),
        "outside the model": lambda: clipper.step(SGD(network().parameters())),
        "2.0.weight has a gradient": lambda: clipper.step(SGD(model[0].parameters())),
        "limit of Reversing": Clipper(model, Reversing()).clip,
        "share a parameter": lambda: clipper.step([optimizer, optimizer]),
        "expected an optimizer": lambda: clipper.step(scaler),
        "before the first call": clipper.module_norms,
        "is of ZClip": lambda: clipper.load_state_dict(Clipper(model, ZClip()).state_dict()),
        "needs a state of shapes": lambda: clipper.load_state_dict(
            Clipper(model, AutoClip(10, 5)).state_dict()
        ),
        "not a Clipper's state": lambda: clipper.load_state_dict(optimizer.state_dict()),
        "exclude holds tensors": Clipper(model, AGC(exclude=network())).clip,
        "must be a torch.nn.Module": lambda: Clipper(model.parameters(), 1.0),
        "policy must be": lambda: Clipper(model, AutoClip),
        "policy must be zero": lambda: Clipper(model, -1.0),
        "percentile": lambda: AutoClip(101),
        "history": lambda: AutoClip(history=0),
        "alpha": lambda: ZClip(alpha=1),
        "clipping": lambda: AGC(0),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            mistake()
    assert [bits(tensor) for param in model.parameters() for tensor in (param, param.grad)] == before
    assert clipper.state_dict()["state"]["count"] == 0
