"""Values and gradients against float64, on every back end."""

import pytest
import torch
from cases import (
    ACTIVATIONS,
    DTYPES,
    Case,
    all_cases,
    check_accuracy,
    dtypes,
    in_float64,
    kernel_cases,
    leaves,
    main_cases,
    with_gradients,
)

import fusedops


@all_cases
@dtypes
def test_every_form(case, dtype, backend):
    check_accuracy(case, case.inputs(dtype))


@main_cases
def test_operands_keep_their_own_dtypes(case, backend):
    check_accuracy(case, case.inputs(torch.bfloat16, others=torch.float32))


@main_cases
@pytest.mark.parametrize(
    "shape", [(3, 7, 2), (2, 9, 17), (2, 3, 1152), (2, 2, 66_001), (3, 171, 40)], ids=str
)
def test_shapes(case, shape, backend):
    check_accuracy(case, case.inputs(torch.float32, shape))


@main_cases
@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)], ids=str)
def test_empty(case, shape, device):
    if shape[-1] == 0 and case.op == "cross_entropy":
        with pytest.raises(ValueError, match="no classes"):
            fusedops.cross_entropy(torch.empty(shape), torch.zeros(shape[:-1], dtype=torch.int64))
    else:
        check_accuracy(case, case.inputs(torch.float32, shape))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_mul_add_rounds_once_to_nearest(dtype, backend):
    a = torch.arange(1 << 16).to(torch.int16).view(dtype)  # every number there is
    b = torch.randn(a.shape).to(dtype) * a
    b[::2] = a[::2]
    c = torch.full(a.shape, torch.finfo(dtype).eps / 2)  # a power of two: exact products, and many ties
    expected = (a.double() + b.double() * c.double()).float().to(dtype)
    torch.testing.assert_close(fusedops.mul_add(a, b, c), expected, rtol=0, atol=0, equal_nan=True)


@dtypes
def test_any_nan_stays_nan(dtype, backend):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32).view(torch.float32)
    ones = torch.ones(4, dtype=dtype)
    assert fusedops.mul_add(ones, ones, nans).isnan().all()
    nans = torch.tensor([0x7FFF, -1, 0x7FC1, -2], dtype=torch.int16).view(torch.bfloat16)
    assert fusedops.mul_add(ones, ones, nans).isnan().all()


@kernel_cases
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_number_shows_in_its_own_row_only(case, poison, backend):
    inputs = case.inputs(torch.bfloat16)
    clean = case.fused(inputs)[0]
    next(iter(inputs.values())).detach()[0, 2, 3] = poison
    result = case.fused(inputs)[0]
    assert torch.equal(result.isfinite(), case.eager(inputs)[0].isfinite())
    result[0, 2] = clean[0, 2]
    assert torch.equal(result, clean)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations_over_their_whole_range(act, backend):
    magnitudes = torch.cat([torch.linspace(0, 12, 4001), torch.logspace(-30, 19, 500)])
    x = torch.cat([magnitudes, -magnitudes]).requires_grad_()
    exact = ACTIVATIONS[act](x.double())
    y = fusedops.bias_act(x, act=act)
    torch.testing.assert_close(y.double(), exact, rtol=5e-7, atol=1e-7)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), x)[0] for each in (y, exact)), rtol=2e-6, atol=3e-7
    )


@pytest.mark.parametrize("mean", [1e3, 1e6])
def test_rows_with_a_large_mean(mean, backend):
    case = Case("layer_norm", "x:BSD weight:D bias:D")
    inputs = case.inputs(torch.float32, (2, 8, 1152))
    inputs["x"].detach().add_(mean)
    check_accuracy(case, inputs)


def test_layer_norm_of_a_constant_row_is_zero(backend):
    x = torch.tensor([0.1, 1234.567, -3e9])[:, None].repeat(1, 1000)
    assert not fusedops.layer_norm(x).any()


@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_the_norm_is_of_the_rounded_sum(norm, backend):
    residual, x, gate = torch.randn(3, 6, 100).bfloat16()
    y, s = getattr(fusedops, f"add_{norm}")(residual, x, gate=gate)
    assert torch.equal(s, fusedops.mul_add(residual, x, gate))
    assert torch.equal(y, getattr(fusedops, norm)(s))


@pytest.mark.parametrize("classes", [300, 20_000])
def test_cross_entropy_of_large_and_masked_logits(classes, backend):
    case = Case("cross_entropy", "logits:BSD target:BS", {"reduction": "none"})
    inputs = case.inputs(torch.float32, (4, 8, classes))
    inputs["target"][inputs["target"] >= 0] = classes - 7
    inputs["logits"].detach().mul_(5).add_(1e4)[..., : classes // 2] = -torch.inf
    check_accuracy(case, inputs)


@pytest.mark.parametrize(
    "case",
    [
        Case("bias_act", "x:BSD bias:S1", {"act": "relu"}),
        Case("mul_add", "a:BSD b:BSD c:BS1"),
        Case("rms_norm", "x:BSD scale:S1"),
        Case("layer_norm", "x:BSD shift:S1"),
        Case("cross_entropy", "logits:BSD target:BS", {"label_smoothing": 0.5, "reduction": "none"}),
    ],
    ids=str,
)
def test_sums_over_millions_of_columns(case, backend):
    """Equal terms round the same way each time, so their errors add up instead of cancelling."""
    inputs = case.inputs(torch.float32, (1, 2, 1 << 20 if backend == "triton" else 4_000_000))
    for tensor in leaves(inputs).values():
        tensor.detach().fill_(0.1)[..., 1::3] = 1.3
    check_accuracy(case, inputs, [torch.full_like(output, 0.1) for output in case.eager(inputs)])


@all_cases
def test_results_are_finite_wherever_eagers_are(case, backend):
    for exponent in 10, 13, 15, 18, 19, 20, 25, 30, 37, 38.3:
        inputs = case.inputs(torch.float32)
        first = next(iter(inputs.values())).detach()
        first.clamp_(-1.6, 1.6).mul_(10.0**exponent)
        grads = [torch.rand_like(output) / 8 for output in case.eager(inputs)]
        eager, exact = (with_gradients(case.eager, each, grads) for each in (inputs, in_float64(inputs)))
        for name, result in with_gradients(case.fused, inputs, grads).items():
            # Where eager is finite and wrong, as after its variance has overflowed, NaN serves better.
            is_right = torch.isclose(eager[name].double(), exact[name], 1e-3, 0) & (exact[name].abs() < 1e37)
            assert result[is_right].isfinite().all(), (name, exponent)
