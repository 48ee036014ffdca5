"""`patch` on torch.nn's layers, and the expressions that it fuses in a block."""

import copy
import functools
import inspect
import operator
import random

import pytest
import torch
from torch import nn

import fusedops
from fusedops._patch import RULES, blocks, probe


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr("fusedops._patch.rule.SMALL", 0)


def kernels_in(call):
    with torch.profiler.profile() as recording:
        call()
    return [
        event.name.removeprefix("fusedops::") for event in recording.events() if "fusedops::" in event.name
    ]


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(
        y, [x, *model.parameters()], torch.ones_like(y).cumsum(-1).sin(), allow_unused=True
    )


def layers():
    model = nn.Sequential(nn.LayerNorm(8, bias=False), nn.GELU(), nn.RMSNorm(8), nn.LayerNorm((3, 8)))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def test_patch_and_unpatch():
    model, x = layers(), torch.randn(3, 8, requires_grad=True)
    expected, attributes = results(model, x), [set(vars(layer)) for layer in model]
    report = fusedops.patch(model)
    assert report.replaced == {"0": "layer_norm", "1": "bias_act", "2": "rms_norm"}
    assert report.left == {"3": "it normalizes over 2 dimensions"}
    assert kernels_in(lambda: model(x)) == list(report.replaced.values())
    assert inspect.signature(model[0].forward) == inspect.signature(model[3].forward)
    torch.testing.assert_close(results(model, x), expected)
    fusedops.unpatch(model)
    assert [set(vars(layer)) for layer in model] == attributes


def test_small_and_unusual_inputs_take_the_modules_own_forward(monkeypatch):
    fusedops.patch(model := layers()[:1])
    jagged = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(1, 8)], layout=torch.jagged)
    assert kernels_in(lambda: (model(jagged), copy.deepcopy(model).double()(torch.ones(8).double()))) == []
    assert "fusedops" not in str(torch.export.export(model, (torch.ones(8),)).graph)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.ones(9))
    monkeypatch.undo()
    assert kernels_in(lambda: model(torch.ones(8))) == []


def test_a_forward_that_is_not_the_classs_is_left_alone():
    class Clamped(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).clamp(max=1e6)

    model = nn.Sequential(Clamped(8), nn.LayerNorm(8), nn.LayerNorm(8))
    fusedops.patch(model[2])
    for layer in model[1:]:
        layer.forward = functools.wraps(layer.forward)(functools.partial(layer.forward))
    wrapper = model[2].forward
    assert fusedops.patch(model).left == {
        "0": "it overrides the forward of LayerNorm",
        "1": "its forward has been replaced already",
        "2": "its forward has been replaced already",
    }
    fusedops.unpatch(model)
    assert model[2].forward is wrapper
    assert kernels_in(lambda: model(torch.ones(8))) == []


def test_a_data_parallel_replica_reads_its_own_weight():
    fusedops.patch(norm := nn.RMSNorm(2))
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.tensor([2.0, 3.0])
    torch.testing.assert_close(replica(torch.ones(2)), replica.weight)


def test_bad_input():
    with pytest.raises(TypeError, match="not a dict"):
        fusedops.patch({})
    assert "no module" in str(fusedops.patch(nn.Linear(2, 2)))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Custom(nn.Module):
    def forward(self, x):
        assert type(x) is torch.Tensor
        return Doubled.apply(x) / 3


class Block(nn.Module):
    """A random program over the kinds of step that real blocks take."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.plain, self.affine = nn.LayerNorm(8, elementwise_affine=False), nn.LayerNorm(8)
        self.rms, self.gelu, self.linear = nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 8)
        self.chain, self.function = nn.Sequential(Custom(), nn.Linear(8, 8)), Doubled.apply
        self.choices = nn.ModuleList([Custom(), Custom()])
        self.table = nn.Parameter(torch.empty(3, 1, 8))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        rng, values, (gate, scale, shift) = random.Random(self.seed), [x], self.table
        steps = [
            lambda a, b: a + b,
            lambda a, b: b + gate * a,
            lambda a, b: a * gate + b,
            lambda a, b: shift + a * b,
            lambda a, b: self.gelu(a) * b,
            lambda a, b: self.linear(a),
            lambda a, b: rng.choice([self.plain, self.affine, self.rms])(a),
            lambda a, b: rng.choice([self.plain, self.affine, self.rms])(a) * (1 + scale) + shift,
            lambda a, b: self.plain(a) * b[..., :1] + b,
            lambda a, b: (a.float() + b.float() * gate).type_as(a),
            lambda a, b: self.chain(a + b),
            lambda a, b: self.choices[1](self.choices[0].forward(a * b)),
            lambda a, b: self.function(a * gate) + b,
            lambda a, b: torch.cat([a[:1], -b[1:]]) / 2 - a.mean(),
        ]
        for _ in range(6):
            values.append(rng.choice(steps)(values[-1], rng.choice(values)))
        return values[-1] + rng.choice(values)


@pytest.mark.parametrize("seed", range(60))
def test_random_blocks(seed, monkeypatch):
    monkeypatch.setitem(
        RULES, (__name__, "Block"), blocks.block_rule("", lambda _: {"x": probe.noise(2, 3, 8)})
    )
    block, x = Block(seed), torch.randn(2, 5, 8, requires_grad=True)
    expected = results(copy.deepcopy(block).double(), x.double())
    assert fusedops.patch(block).left == {}
    torch.testing.assert_close(results(block, x), expected, check_dtype=False, rtol=1e-4, atol=1e-3)


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.norm, self.relu, self.hooked = [write], nn.RMSNorm(8), nn.ReLU(True), nn.Identity()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x)
        waiting = self.norm(x + y) * x + y
        self.write[0](self, y)
        return waiting + y


def patched_writer(write, monkeypatch):
    monkeypatch.setitem(RULES, (__name__, "Writer"), blocks.Rule("", blocks._deferring, None))
    block = Writer(write)
    fusedops.patch(patched := copy.deepcopy(block))
    return patched, block


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda block, y: y.mul_(3),
        lambda block, y: operator.iadd(y, 1),
        lambda block, y: operator.setitem(y, 0, 5.0),
        lambda block, y: torch.neg(y, out=y),
        lambda block, y: nn.functional.relu(y, inplace=True),
        lambda block, y: block.relu(y),
        lambda block, y: block.relu(y[1:]),
        lambda block, y: block.hooked(None),
    ],
)
def test_a_write_in_place_leaves_earlier_results_alone(write, mode, monkeypatch):
    x, outputs, seen = torch.randn(2, 8), [], []
    for block in patched_writer(write, monkeypatch):
        block.linear.register_forward_hook(lambda _, args, y: seen.append(y))
        block.hooked.register_forward_hook(lambda *_: seen[-1].zero_())
        with mode():
            outputs.append(block(x))
    torch.testing.assert_close(*outputs)


def test_a_write_that_cannot_be_foreseen_raises(monkeypatch):
    patched, _ = patched_writer(lambda block, y: x.zero_(), monkeypatch)
    x = torch.randn(2, 8)
    with pytest.raises(RuntimeError, match="wrote in place"):
        patched(x)
