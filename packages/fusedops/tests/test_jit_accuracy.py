"""`jit` against eager PyTorch in float64."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import check_accuracy, rms, views, with_gradients
from formulas import FORMULAS, Formula
from routing import route_cpu_to

import fusedops

formulas = pytest.mark.parametrize("formula", FORMULAS.values(), ids=str)


@formulas
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_formulas_of_models(formula, dtype, backend):
    check_accuracy(formula, formula.inputs(dtype, (3, 7, 142)))


@formulas
def test_first_and_second_derivatives(formula):
    inputs = list(formula.inputs(torch.float64, (2, 2, 6)).values())
    assert torch.autograd.gradcheck(formula.jitted, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(formula.jitted, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["gated_norm", "modulated", "snake", "decaying", "entropy"])
@pytest.mark.parametrize(
    "shape", [(0, 3, 64), (1, 1, 64), (2, 3, 1), (3, 300, 142), (2, 8, 270_000)], ids=str
)
def test_sizes(name, shape, _poisoned):
    if shape[-1] > 1 or name not in ("modulated", "decaying"):
        check_accuracy(FORMULAS[name], FORMULAS[name].inputs(torch.float32, shape))


@pytest.mark.parametrize("name", ["dynamic_tanh", "decaying", "plain_layer_norm", "geglu_clamped"])
def test_views(name, _poisoned):
    formula = FORMULAS[name]
    for x in list(views(8))[::5]:
        inputs = formula.inputs(torch.float32, (1, 1, 8)) | {"t0": x.requires_grad_()}
        grads = [torch.randn_like(output) for output in formula.eager(inputs)]
        results = (with_gradients(f, inputs, grads) for f in (formula.fused, formula.eager))
        if 0 not in x.stride():  # A constant row has only rounding errors to normalise.
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        else:
            torch.testing.assert_close(formula.fused(inputs), formula.eager(inputs), rtol=1e-3, atol=1e-3)


def test_a_mean_far_from_zero_costs_no_more_accuracy_than_in_eager():
    formula = FORMULAS["plain_layer_norm"]
    inputs = formula.inputs(torch.float32, (8, 64, 1024))
    check_accuracy(formula, inputs | {"t0": (inputs["t0"].detach() + 1000).requires_grad_()})


ELEMENTARY = [
    "exp exp2 expm1 log log2 log10 log1p erf",
    "sin cos tan asin acos atan sqrt rsqrt",
    "sinh cosh tanh asinh acosh atanh sigmoid reciprocal",
    "floor ceil trunc round sign abs neg square",
]
ACTIVATIONS = [
    "elu selu celu leaky_relu softplus mish softsign logsigmoid",
    "hardtanh relu6 hardsigmoid hardswish hardshrink softshrink relu silu",
]


def every_magnitude():
    bits = torch.randint(-(2**31), 2**31, (6000,)).int().view(torch.float32)
    special = torch.tensor([0, 0.5, 1, 1.5, 2, 2.5, 3, 6, 88.7, 89.2, 103, 1e-45, 3.4e38, math.inf, math.nan])
    half_turns = (torch.arange(0, 70_000, 11).double() * (math.pi / 2)).float()
    return torch.cat([bits, special, -special, torch.randn(2000), 40 * torch.randn(2000), half_turns])


def assert_within_ulps(found, exact, ulps, name):
    rounded = exact.float()
    is_finite = rounded.isfinite()
    torch.testing.assert_close(found[~is_finite], rounded[~is_finite], equal_nan=True, msg=name)
    # What is below the normal range may be flushed to zero.
    allowed = ulps * 2.0**-23 * exact.abs() + 2.0**-126
    assert ((found - exact).abs() <= allowed)[is_finite].all(), name


@pytest.mark.parametrize("names", ELEMENTARY + ACTIVATIONS)
def test_functions_over_the_whole_range(names, backend):
    functions = tuple(getattr(torch if names in ELEMENTARY else F, name) for name in names.split())
    x = every_magnitude()
    results = fusedops.jit(lambda x: [function(x) for function in functions])(x)
    for name, function, found in zip(names.split(), functions, results, strict=True):
        exact = function(x.double())
        if name in ("hardsigmoid", "hardswish"):  # x + 3 is rounded
            torch.testing.assert_close(found, exact.float(), equal_nan=True)
        else:
            wanted = exact.abs() > 1e-36 if name == "silu" else ...
            assert_within_ulps(found[wanted], exact[wanted], 4, name)


@pytest.mark.parametrize("name", " ".join([*ELEMENTARY, *ACTIVATIONS, "erfc tanhshrink gelu"]).split())
def test_the_derivative_of_each_function(name):
    function = getattr(F if hasattr(F, name) else torch, name)
    edges = torch.tensor([-6, -3, -0.5, 0.5, 3, 6, -30, 30])
    x = torch.cat([2 * torch.randn(200), edges]).double().requires_grad_()
    found, exact = (torch.autograd.grad(f(x).sum(), x)[0] for f in (fusedops.jit(function), function))
    is_defined = function(x).isfinite()
    torch.testing.assert_close(found[is_defined], exact[is_defined])


def test_powers(backend):
    special = torch.tensor([0, 0.5, 1, 2, 3, 2.5, math.inf, math.nan])
    x, y = torch.cartesian_prod(*[torch.cat([special, -special])] * 2).unbind(-1)
    x, y = torch.cat([x, every_magnitude().abs()[:5000]]), torch.cat([y, torch.randn(5000)])

    def powers(x, y):
        return x**y, 2**y, x**1.3, x**-3, x**0, x**0.5

    for i, (found, exact) in enumerate(
        zip(fusedops.jit(powers)(x, y), powers(x.double(), y.double()), strict=True)
    ):
        exact = x.double() ** torch.tensor(1.3).item() if i == 2 else exact
        assert_within_ulps(found, exact, 4, str(i))


def test_nan_and_infinity_in_reductions(backend):
    x = torch.randn(5, 70)
    x[0, 3], x[1, 69], x[2], x[3, :40] = math.nan, math.inf, -math.inf, -math.inf

    def reductions(x):
        pair = torch.maximum(x, x.amin(-1, keepdim=True)), x.clamp(min=x.sum(-1, keepdim=True))
        return x.amax(-1), x.max(-1).values, x.logsumexp(-1), x.softmax(-1), x.norm(math.inf, -1), *pair

    torch.testing.assert_close(fusedops.jit(reductions)(x), reductions(x), equal_nan=True)


def test_casts_round_where_they_stand(backend):
    def llama_norm(x, weight):
        wide = x.to(torch.float32)
        return weight * (wide * 1.2345).to(x.dtype), wide.half().double().float()

    def comparisons(x, count):
        return torch.where(x > 0.1, x, 0.0) * (count >= 2), x.eq(0.1).to(x.dtype) + count

    x, weight = torch.randn(9, 50).bfloat16(), torch.randn(50).bfloat16()
    x[0] = 0.1
    for function, other in (llama_norm, weight), (comparisons, torch.arange(50) % 4):
        torch.testing.assert_close(fusedops.jit(function)(x, other), function(x, other), rtol=0, atol=0)


UNARY = [torch.tanh, F.silu, F.gelu, F.softplus, torch.sin, torch.erf, F.elu, lambda a: a.clamp(-1, 2) ** 2]
UNARY += [
    lambda a: a.softmax(-1),
    lambda a: a.log_softmax(-1),
    lambda a: a - a.mean(-1, keepdim=True),
    lambda a: a * a.logsumexp(-1, keepdim=True),
    lambda a: a / (1 + a.norm(dim=-1, keepdim=True)),
    lambda a: a + a.var(-1, keepdim=True, unbiased=False),
    lambda a: F.layer_norm(a, a.shape[-1:], eps=0.1),
    lambda a: F.rms_norm(a, a.shape[-1:], eps=0.1),
]
CUTS = [
    lambda a: torch.cat(a.chunk(2, -1)[::-1], -1),
    lambda a: torch.stack([a[..., 1::2], -a[..., ::2]], -1).flatten(-2),
    lambda a: (a[..., 1::2] * a[..., ::2]).repeat_interleave(2, -1),
    lambda a: torch.cat([a[..., 3:], a[..., :3].tanh()], -1),
    lambda a: a * a[..., -1:],
]
BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: a / (1 + b * b), lambda a, b: torch.lerp(a, b, 0.3)]


def random_formula(seed):
    rng = random.Random(seed)
    shapes = ["BSD", *rng.choices(["BSD", "D", "B1D", "SD"], k=2), rng.choice(["BS1", ".", "B11"])]
    steps = [(rng.choice(UNARY), rng.choice(BINARY), rng.random()) for _ in range(4)]
    cut, cut_at = rng.choice(CUTS), rng.randrange(6)

    def function(x, *others):
        values = [x]
        for i, (unary, binary, choice) in enumerate(steps):
            other = others[i] if i < len(others) else values[int(choice * len(values))]
            values.append(binary(unary(cut(values[-1]) if i == cut_at else values[-1]), other))
        return values[-1], values[2].sum(-1)

    return Formula(function, " ".join(shapes)), (2, rng.choice([1, 5]), rng.choice([6, 38, 128]))


@pytest.mark.parametrize("seed", range(8))
def test_random_formulas(seed, backend):
    formula, shape = random_formula(seed)
    inputs = formula.inputs(torch.float32, shape)
    grads = [torch.randn_like(output) for output in formula.eager(inputs)]
    wide = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    exact = with_gradients(formula.eager, wide, grads)
    for name, found in with_gradients(formula.fused, inputs, grads).items():
        assert rms(found - exact[name]) <= 1e-5 * max(rms(exact[name]), 1), name


def test_many_random_formulas_in_float64():
    for seed in range(100, 250):
        formula, shape = random_formula(seed)
        inputs = formula.inputs(torch.float64, shape)
        run = functools.partial(
            with_gradients, inputs=inputs, grads=[*map(torch.randn_like, formula.eager(inputs))]
        )
        torch.testing.assert_close(run(formula.fused), run(formula.eager), msg=f"seed {seed}")


def test_the_fallback_works_in_blocks(monkeypatch):
    monkeypatch.setattr("fusedops._backends.reference._CPU_BLOCK", 100)
    with route_cpu_to("torch"):
        for formula in FORMULAS.values():
            check_accuracy(formula, formula.inputs(torch.float32, (3, 37, 8)))
