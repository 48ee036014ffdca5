"""One process: values, dtypes, memory layouts and arguments."""

import math
import warnings

import pytest
import torch
from reference import ORDERS, assert_norm, bits, true_norm, with_grad
from torch import nn

import clipgrad
from clipgrad import _backends

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]


def result_dtype(dtype):
    return torch.promote_types(dtype.to_real(), torch.float32)


@pytest.mark.parametrize("p", [*ORDERS, 0.2, 1e6])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm(device, dtype, p):
    grads = [torch.randn(shape, dtype=dtype) for shape in [(), (0, 3), (7,), (600, 500), (3, 4, 5)]]
    params = [with_grad(grad.to(device)) for grad in grads]
    assert_norm(clipgrad.grad_norm(params, p), true_norm(grads, p), result_dtype(dtype))


@pytest.mark.parametrize("p", [2, 0.5, 6, 9, 100, math.inf])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (300, torch.float16),
        (6e-8, torch.float16),
        (1e20, torch.float32),
        (1e-30, torch.float32),
        (1e36, torch.bfloat16),
        (1e300, torch.float64),
        (1e-300, torch.float64),
    ],
)
def test_values_whose_powers_leave_the_range(device, value, dtype, p):
    grad = torch.full((4,), value, dtype=dtype)
    assert_norm(clipgrad.grad_norm(with_grad(grad.to(device)), p), true_norm([grad], p), result_dtype(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_equal_values(device, dtype):
    grad = torch.full((2**24,), 0.1, dtype=dtype, device=device)
    assert_norm(
        clipgrad.grad_norm(with_grad(grad)),
        grad[0].item() * 2**12,
        tolerance=1e-6 if dtype == torch.float32 else 1e-4,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ratio", [0.3, 1e-4, 0])
def test_scaling(device, dtype, ratio):
    grads = [torch.randn(shape, dtype=dtype) * 1000 for shape in [(), (50, 7)]]
    params = [with_grad(grad.to(device, copy=True)) for grad in grads]
    clipgrad.clip_grad_norm_(params, true_norm(grads) * ratio)
    eps = torch.finfo(dtype).eps
    rtol = eps * (0.51 if dtype.itemsize == 2 else 4)  # a 16-bit gradient is rounded once
    for param, grad in zip(params, grads, strict=True):
        actual, expected = param.grad.cpu().to(torch.complex128), grad.to(torch.complex128) * ratio
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=torch.finfo(dtype).tiny * eps)


def test_a_factor_too_small_for_float32(device):
    param = with_grad(torch.tensor([3e37, 4e37], device=device))
    clipgrad.clip_grad_norm_(param, 1e-10)
    torch.testing.assert_close(param.grad.cpu(), torch.tensor([6e-11, 8e-11]), rtol=3e-7, atol=0)


@pytest.mark.parametrize("max_norm", [5, 5.001, math.inf])
def test_gradients_within_the_limit_are_not_written(max_norm):
    param = with_grad(torch.tensor([3.0, -0.0, 4.0]))
    loss = (torch.ones(3, requires_grad=True) * param.grad).sum()
    assert_norm(clipgrad.clip_grad_norm_(param, max_norm), 5)
    loss.backward()  # autograd would object to any write


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("size", [3, 300_000])
def test_nonfinite_gradients_are_left_alone(device, size, value, p):
    params = [with_grad(torch.randn(n, device=device)) for n in (5, size)]
    params[1].grad[-1] = value
    before = bits(params[0].grad)
    assert str(clipgrad.clip_grad_norm_(params, 0.1, p).item()) == str(abs(value))
    with pytest.raises(RuntimeError, match="non-finite"):
        clipgrad.clip_grad_norm_(params, 0.1, p, error_if_nonfinite=True)
    assert bits(params[0].grad) == before


def awkward_gradients():
    repeated = torch.sparse_coo_tensor([[1, 1, 4]], torch.randn(3, 2), (6, 2), check_invariants=True)
    return {
        "transposed": torch.randn(600, 500).t(),
        "stepped": torch.randn(2, 600_000)[:, ::2],
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.randn(5, dtype=torch.complex64).conj(),
        "repeated_indices": repeated,
        "no_entries": torch.zeros(3, 2).to_sparse(),
        "compressed": torch.randn(4, 5).relu().to_sparse_csr(),
    }


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("p", [2, 1, math.inf])
def test_strided_sparse_and_mixed_gradients(p):
    for name, grad in awkward_gradients().items():
        param = torch.zeros_like(grad).requires_grad_() if name == "compressed" else with_grad(grad)
        param.grad = grad
        others = [with_grad(torch.ones(2, dtype=dtype)) for dtype in (torch.float16, torch.bfloat16)]
        before = grad.to_dense().clone()
        expected = true_norm([before, torch.ones(4)], p)
        assert_norm(clipgrad.clip_grad_norm_([param, *others], expected / 2, p), expected)
        torch.testing.assert_close(param.grad.to_dense(), before / 2, msg=name)
        assert [other.grad.tolist() for other in others] == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", ORDERS)
def test_nothing_is_read_back_from_a_device(dtype, p):
    # A meta tensor has no values, so any attempt to wait for one raises.
    params = [with_grad(torch.empty(shape, dtype=dtype, device="meta")) for shape in [(), (5, 3), (2**25,)]]
    assert clipgrad.clip_grad_norm_(params, 1.0, p).device.type == "meta"


@pytest.mark.parametrize("p", ORDERS)
def test_the_back_end_keeps_each_norm_with_its_tensor(device, p):
    shapes = [(3,), (600, 500), (2, 2), (3,), *[(100_000,)] * 3, (600, 500), (3,)]
    grads = [torch.randn(shape) for shape in shapes]
    norms = _backends.Batch([grad.to(device) for grad in grads]).norms(p)
    assert norms.tolist() == pytest.approx([true_norm([grad], p) for grad in grads], rel=1e-6)


def test_every_form_of_parameters():
    model = nn.Linear(3, 2)
    model.weight.grad = torch.randn(2, 3)
    forms = [
        model,
        model.weight,
        model.parameters(),
        {model.weight},
        [model.weight, model.bias, model.weight],
    ]
    for parameters in forms:
        assert_norm(clipgrad.grad_norm(parameters, "inf"), true_norm([model.weight.grad], math.inf))


def test_a_parameter_listed_twice_counts_and_scales_once():
    param = with_grad(torch.tensor([3.0, 4.0]))
    assert_norm(clipgrad.clip_grad_norm_([param, param], 2.5), 5)
    assert param.grad.tolist() == [1.5, 2.0]


@pytest.mark.parametrize("p", ORDERS)
def test_no_gradients_give_zero_and_no_warning(p):
    with warnings.catch_warnings(action="error"):
        for parameters in (
            [],
            nn.Tanh(),
            nn.Linear(2, 2),
            nn.Linear(2, 2).requires_grad_(False).parameters(),
        ):
            assert_norm(clipgrad.clip_grad_norm_(parameters, 0, p), 0)


@pytest.mark.parametrize(
    ("parameters", "message"), [([torch.ones(2)], "gradients rather"), (iter([]), "spent")]
)
def test_likely_mistakes_warn_at_the_call(parameters, message):
    with pytest.warns(UserWarning, match=message) as caught:
        clipgrad.clip_grad_norm_(parameters, 1.0)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"max_norm": -1}, ValueError, "max_norm"),
        ({"max_norm": math.nan}, ValueError, "max_norm"),
        ({"norm_type": 0}, ValueError, "norm_type"),
        ({"norm_type": -math.inf}, ValueError, "norm_type"),
        ({"norm_type": math.nan}, ValueError, "norm_type"),
        ({"parameters": None}, TypeError, "NoneType"),
        ({"parameters": nn.Linear(1, 1).named_parameters()}, TypeError, "tuple"),
        ({"pp_group": "pp"}, TypeError, "pp_group"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        clipgrad.clip_grad_norm_(**{"parameters": [], "max_norm": 1.0, **change})


@pytest.mark.parametrize("mark", [clipgrad.mark_sharded, clipgrad.mark_replicated])
def test_marks_need_groups(mark):
    with pytest.raises(TypeError, match="at least one"):
        mark(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="ProcessGroup"):
        mark(nn.Linear(1, 1), None)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_clipping_by_value():
    for name, grad in awkward_gradients().items():
        param = torch.zeros_like(grad).requires_grad_() if name == "compressed" else with_grad(grad)
        param.grad = grad
        before = grad.to_dense().resolve_conj().clone()
        (torch.view_as_real(before) if before.is_complex() else before).clamp_(-0.25, 0.25)
        clipgrad.clip_grad_value_([param, nn.Parameter(torch.ones(1))], 0.25)
        assert torch.equal(param.grad.to_dense(), before), name


def test_clipping_by_value_at_the_edges():
    param = with_grad(torch.tensor([math.nan, -math.inf, 6e4], dtype=torch.float16))
    clipgrad.clip_grad_value_(param, 1e9)  # more than float16 holds
    assert param.grad[1:].tolist() == [-math.inf, 6e4]
    clipgrad.clip_grad_value_(param, 2)
    assert str(param.grad.tolist()) == "[nan, -2.0, 2.0]"
    with pytest.raises(ValueError, match="clip_value"):
        clipgrad.clip_grad_value_(param, -1)
