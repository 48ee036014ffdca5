"""Containers, extra tensors, and random pipelines against torch.nn."""

import random

import pytest
import torch
from opfuser_testing import (
    F64,
    WIDTH,
    Lambda,
    Skip,
    assert_same,
    blocks,
    count_nodes,
    loss_of,
    sample,
    swiglu,
    twins,
)
from torch import nn

import opfuser as ops


@pytest.mark.parametrize("recompute", ["cheap", "none"])
@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
def test_block_is_one_node(dtype, recompute):
    fused, plain = blocks(dtype, recompute=recompute)
    x = sample(dtype=dtype)
    assert_same(fused, plain, x)
    assert count_nodes(fused(x)) == 1


def random_layers(rng, depth=0):
    """Pairs of an opfuser layer and its torch.nn equal, each from WIDTH to WIDTH."""

    def nested(fused_type, plain_type):
        fused, plain = zip(*random_layers(rng, depth + 1), strict=True)
        return [(fused_type(*fused), plain_type(*plain))]

    def linear(width, bias):
        return ops.Linear(WIDTH, width, bias=bias), nn.Linear(WIDTH, width, bias=bias)

    makers = [
        lambda: [linear(WIDTH, bias=True)],
        lambda: [linear(WIDTH, bias=False)],
        lambda: [linear(2 * WIDTH, bias=True), (ops.SwiGLU(), Lambda(swiglu))],
        lambda: [(ops.RMSNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5))],
        lambda: [(ops.LayerNorm(WIDTH), nn.LayerNorm(WIDTH))],
        lambda: [(ops.GELU(), nn.GELU("tanh"))],
        lambda: [(ops.SiLU(), nn.SiLU())],
        lambda: [(nn.Tanh(), nn.Tanh())],
    ]
    if depth < 2:
        makers += [lambda: nested(ops.Residual, Skip)] * 3 + [lambda: nested(ops.Sequential, nn.Sequential)]
    return [pair for _ in range(rng.randint(1, 4)) for pair in rng.choice(makers)()]


def second_derivatives(model, x):
    wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    grads = torch.autograd.grad(loss_of(model(x).sin()), wanted, create_graph=True)
    return torch.autograd.grad(loss_of(grads), wanted, materialize_grads=True)


@pytest.mark.parametrize("seed", range(120))
def test_random_pipeline(seed):
    rng = random.Random(seed)
    fused, plain = zip(*random_layers(rng), strict=True)
    fused, plain = twins(
        ops.Sequential(*fused, recompute=rng.choice(["cheap", "none"])), nn.Sequential(*plain)
    )
    for pair in zip(fused.parameters(), plain.parameters(), strict=True):
        trained = rng.random() < 0.7
        for parameter in pair:
            parameter.requires_grad_(trained)
    for module in fused.modules():
        if rng.random() < 0.1:
            module.register_forward_hook(lambda *_: None)
    x = sample().requires_grad_(rng.random() < 0.6 or not any(p.requires_grad for p in plain.parameters()))
    assert_same(fused, plain, x)
    torch.testing.assert_close(second_derivatives(fused, x), second_derivatives(plain, x))


@pytest.mark.parametrize("hooked", [None, 0, 1, 2])
@pytest.mark.parametrize("trained", [(True, True, True), (False, True, False), (False, False, True)])
def test_extra_tensors_keep_their_order(trained, hooked):
    model = ops.Sequential(
        ops.MakeExtraOutput(),
        ops.Residual(ops.AddExtraInput(), ops.SiLU(), ops.MakeExtraOutput(), ops.SiLU()),
        ops.AddExtraInput(in_place=True),
        ops.MakeExtraOutput(in_place=True),
    )
    if hooked is not None:
        model[hooked].register_forward_hook(lambda *_: None)

    class Plain(nn.Module):
        def forward(self, x, a, b):
            inner = nn.functional.silu(x + a)
            y = x + nn.functional.silu(inner) + b
            return y, x, inner, y

    inputs = [sample().requires_grad_(flag) for flag in trained]
    assert_same(model, Plain(), *inputs)
    assert [y.requires_grad for y in model(*inputs)] == [y.requires_grad for y in Plain()(*inputs)]


def test_second_derivatives_through_extra_tensors():
    model = ops.Sequential(
        ops.LayerNorm(3), ops.MakeExtraOutput(), ops.Linear(3, 3), ops.AddExtraInput(), ops.GELU()
    ).double()
    assert torch.autograd.gradgradcheck(model, (sample(2, 3), sample(2, 3)))


def test_edits_like_a_list():
    first, last = ops.Linear(WIDTH, WIDTH, dtype=F64), ops.Linear(WIDTH, WIDTH, dtype=F64)
    model, x = ops.Sequential(first, recompute="none"), sample()
    edits = [
        lambda: model.append(ops.ReLU()),
        lambda: model.extend([last, first]),
        lambda: model.insert(1, nn.Tanh()),
        lambda: model.__setitem__(2, ops.SiLU()),
        lambda: model.__delitem__(0),
        lambda: model.pop(-1),
    ]
    for edit in edits:
        edit()
        torch.testing.assert_close(model(x), nn.Sequential(*model)(x))
    for derived, length in [(model[1:], 2), (model + model, 6), (model * 2, 6), (2 * model, 6)]:
        assert (type(derived), derived.recompute, len(derived)) == (ops.Sequential, "none", length)


def test_empty_sequential_is_the_identity():
    x = sample()
    assert ops.Sequential()(x) is x


def test_plain_modules_may_take_and_return_anything():
    model = ops.Sequential(nn.Embedding(4, WIDTH), ops.RMSNorm(WIDTH), nn.GRU(WIDTH, 3))
    output, state = model(torch.tensor([1, 3]))
    assert (output.shape, state.shape) == ((2, 3), (1, 3))


def test_overridden_forward_is_called():
    class Doubled(ops.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    x = sample()
    torch.testing.assert_close(ops.Sequential(Doubled())(x), 2 * x.relu())
