"""Each operation against its definition in float64."""

import itertools
import math

import pytest
import torch
from opfuser_testing import (
    F64,
    HAS_KERNELS,
    Lambda,
    assert_same,
    dispatched,
    randomize,
    results,
    sample,
    twins,
)
from torch import nn

import opfuser as ops


def gelu_tanh(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# plain class, gated class, arguments, definition
ACTIVATIONS = [
    (ops.GELU, ops.GEGLU, {}, gelu_tanh),
    (ops.GELU, ops.GEGLU, {"approximate": "none"}, lambda x: x * torch.special.ndtr(x)),
    (ops.QGELU, ops.QGEGLU, {}, lambda x: x / (1 + torch.exp(-1.702 * x))),
    (ops.ReLU, ops.ReGLU, {}, lambda x: x * (x > 0)),
    (ops.SReLU, ops.SReGLU, {}, lambda x: x * x * (x > 0)),
    (ops.SiLU, ops.SwiGLU, {}, lambda x: x / (1 + torch.exp(-x))),
    (None, ops.GLU, {}, lambda x: 1 / (1 + torch.exp(-x))),
]
DTYPES = pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)


def assert_matches_float64(op, reference, x):
    output, grads = results(op, x)
    expected, expected_grads = results(reference, x.detach().double().requires_grad_())
    assert output.dtype == x.dtype
    for actual, exact in zip((output, *grads), (expected, *expected_grads), strict=True):
        torch.testing.assert_close(actual, exact.to(actual.dtype))


@DTYPES
@pytest.mark.parametrize(("plain", "gated", "arguments", "definition"), ACTIVATIONS)
def test_activation(plain, gated, arguments, definition, dtype):
    x = sample(3, 5, 14, dtype=dtype)
    if plain is not None:
        assert_matches_float64(plain(**arguments), Lambda(definition), x)
    assert_matches_float64(gated(**arguments), Lambda(lambda x: definition(x[..., :7]) * x[..., 7:]), x)


@DTYPES
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("shape", [12, (5, 12)])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_norm(name, shape, zero_centered, dtype):
    op = getattr(ops, name)(shape, eps=0.01, zero_centered_gamma=zero_centered, dtype=dtype)
    reference = getattr(nn, name)(shape, eps=0.01, dtype=F64)
    assert torch.equal(op.weight + zero_centered, reference.weight)
    reference.load_state_dict(randomize(op).state_dict())
    reference.weight.data += zero_centered
    assert_matches_float64(op, reference, sample(3, 5, 12, dtype=dtype))


@DTYPES
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {"elementwise_affine": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("LayerNorm", {"bias": False}),
    ],
)
def test_norm_with_fewer_parameters(name, options, dtype):
    op, reference = twins(*(getattr(lib, name)(12, eps=0.01, **options) for lib in (ops, nn)), dtype)
    assert_matches_float64(op, reference.double(), sample(4, 12, dtype=dtype))


@DTYPES
def test_l2_normalization(dtype):
    reference = Lambda(lambda x: x / (x.square().sum(-1, keepdim=True) + 0.5).sqrt())
    assert_matches_float64(ops.L2Normalization(eps=0.5), reference, sample(dtype=dtype))


@pytest.mark.parametrize("p", [0, 0.3, 1])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_torchs(training, p):
    x, found = sample(), []
    for lib in ops, nn:
        torch.manual_seed(1)
        found.append(results(lib.Sequential(lib.SiLU(), lib.Dropout(p)).train(training), x))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
@pytest.mark.parametrize("megatron", [False, True])
def test_accumulate_into_main_grad(megatron, recompute):
    op, reference = twins(ops.Linear(8, 5, accumulate_into_main_grad=True), nn.Linear(8, 5))
    model, x = ops.Sequential(op, recompute=recompute), sample()
    with pytest.raises(RuntimeError, match="main_grad"):
        model(x).sum().backward()
    op.weight.main_grad = torch.ones_like(op.weight)
    if megatron:
        op.weight.grad_added_to_main_grad = False
    torch.autograd.grad(model(x).sum(), x)  # asks for no weight's gradient
    for each in model, reference:
        each(x).sum().backward()
    torch.testing.assert_close(
        (op.weight.main_grad, op.bias.grad), (1 + reference.weight.grad, reference.bias.grad)
    )
    assert (
        op.weight.grad_added_to_main_grad and not op.weight.grad.any() if megatron else op.weight.grad is None
    )


def test_layer_norm_sums_its_gradients_in_float32():
    op, reference = twins(ops.LayerNorm(8), nn.LayerNorm(8), torch.bfloat16)
    x = sample(20_000, 8, dtype=torch.bfloat16)
    found = [
        torch.autograd.grad(m(x.to(m.weight)), list(m.parameters()), x + 1) for m in (op, reference.double())
    ]
    torch.testing.assert_close(found[0], tuple(grad.bfloat16() for grad in found[1]))


def test_initial_values_come_from_the_tracker():
    class Tracker:
        fork = staticmethod(torch.random.fork_rng)

    first, second = (ops.Linear(4, 4, rng_state_tracker_function=Tracker) for _ in range(2))
    assert torch.equal(first.weight, second.weight)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_norm_with_float32_weights_on_bfloat16_input(name):
    op, reference = twins(getattr(ops, name)(12), getattr(nn, name)(12, eps=1e-5), torch.float32)
    x = sample(4, 12, dtype=torch.bfloat16)
    output, grads = results(op, x)
    expected, expected_grads = results(reference, x, call=lambda x: reference(x.float()).bfloat16())
    torch.testing.assert_close((output, grads), (expected, expected_grads))


@pytest.mark.parametrize("dtype", [F64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(6,), (4, 6), (2, 3, 6), (0, 6), (2, 0, 6)])
@pytest.mark.parametrize("bias", [False, True])
def test_linear(bias, shape, dtype):
    op, reference = ops.Linear(6, 5, bias=bias, dtype=dtype), nn.Linear(6, 5, bias=bias, dtype=dtype)
    reference.load_state_dict(op.state_dict())
    x, grad = sample(*shape, dtype=dtype), torch.randn(*shape[:-1], 5, dtype=dtype)
    actual, expected = (
        (m(x), torch.autograd.grad(m(x), [x, *m.parameters()], grad)) for m in (op, reference)
    )
    torch.testing.assert_close(actual, expected)


def test_linear_starts_like_torch():
    torch.manual_seed(1)
    op = ops.Linear(6, 5)
    torch.manual_seed(1)
    torch.testing.assert_close(op.state_dict(), nn.Linear(6, 5).state_dict())


def test_basic_linear_and_bias():
    linear, bias = ops.BasicLinear(8, 5, dtype=F64), randomize(ops.Bias(5, dtype=F64))
    reference = nn.Linear(8, 5, dtype=F64)
    reference.load_state_dict(linear.state_dict() | bias.state_dict())
    assert_same(ops.Sequential(linear, bias), reference, sample())
    assert_same(nn.Sequential(linear, bias), reference, sample())


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        (ops.RMSNorm(8), "rms_norm"),
        (ops.LayerNorm(8), "layer_norm"),
        (ops.GELU(), "bias_act"),
        (ops.SwiGLU(), "packed_glu"),
    ],
)
def test_kernels_run_exactly_when_fusedops_is_installed(op, kernel):
    with dispatched() as names:
        results(op, sample(dtype=torch.float32))
    assert (kernel in names, f"{kernel}_backward" in names) == (HAS_KERNELS, HAS_KERNELS)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: ops.Linear(0, 4), ValueError, "in_features must be a positive integer"),
        (lambda: ops.Bias(2.5), ValueError, "size must be a positive integer"),
        (lambda: ops.RMSNorm(()), ValueError, "normalized_shape"),
        (lambda: ops.RMSNorm(4, eps=None), ValueError, "eps"),
        (lambda: ops.GELU(approximate="fast"), ValueError, "'fast'"),
        (lambda: ops.Linear(4, 4)(torch.ones(2, 3)), ValueError, r"Linear .* \(4,\), not \(2, 3\)"),
        (lambda: ops.LayerNorm(4)(torch.ones(2, 3)), ValueError, r"LayerNorm .* \(4,\), not \(2, 3\)"),
        (lambda: ops.Bias(1)(torch.ones(2, 3)), ValueError, r"Bias .* \(1,\), not \(2, 3\)"),
        (lambda: ops.Sequential(ops.BasicLinear(2, 3), ops.Bias(1))(torch.ones(2)), ValueError, "Bias"),
        (lambda: ops.Bias(3)(torch.arange(3)), TypeError, "floating-point"),
        (lambda: ops.RMSNorm(3)(torch.arange(3)), TypeError, "floating-point"),
        (lambda: ops.SwiGLU()(torch.ones(2, 3)), ValueError, "even last dimension"),
        (lambda: ops.Dropout(1.5), ValueError, "p must be from 0 to 1"),
        (lambda: ops.ConstantScale(torch.ones(())), TypeError, "real number, not Tensor"),
        (lambda: ops.L2Normalization()(torch.ones(())), ValueError, "last dimension"),
        (lambda: ops.CrossEntropy(reduction="max"), ValueError, "'max'"),
        (lambda: ops.CrossEntropy()(torch.ones(2, 3), torch.ones(2)), TypeError, "class indices"),
        (
            lambda: ops.CrossEntropy()(torch.ones(2, 3), torch.ones(3).long()),
            ValueError,
            r"\(2, 3\) and \(3,\)",
        ),
        (lambda: ops.fuse([nn.ReLU()]), TypeError, "not list"),
        (lambda: ops.ReLU()([1.0]), TypeError, "must be tensors, not list"),
        (lambda: ops.AddExtraInput()(torch.ones(2)), ValueError, "takes 1 extra inputs, but got 0"),
        (lambda: ops.AddExtraInput()(torch.ones(2), torch.ones(1)), ValueError, "cannot add"),
        (lambda: ops.Residual(ops.Linear(2, 3))(torch.ones(2)), ValueError, "Residual's input"),
        (lambda: ops.Sequential(recompute="all"), ValueError, "recompute must be"),
        (lambda: ops.Sequential()(torch.ones(2), mask=1), TypeError, "mask"),
        (lambda: ops.OperationFuser([torch.relu]), TypeError, "takes modules"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GELU", "SiLU"])
@pytest.mark.parametrize("adds", [False, True])
def test_strides_are_torchs(name, adds):
    ours, theirs = (getattr(each, name)(*[8] * name.endswith("Norm")) for each in (ops, nn))
    pipeline = ops.Sequential(*[ops.AddExtraInput()] * adds, ours)
    for order in itertools.permutations(range(4)):
        dense = torch.empty_permuted((2, 3, 5, 8), order).normal_().requires_grad_()
        for x in dense, dense[:, :, ::2], dense[:, :1].expand(dense.shape):
            extra = [torch.ones(x.shape)] * adds
            assert pipeline(x, *extra).stride() == theirs(x + extra[0] if adds else x).stride(), x.stride()
