import itertools

import pytest
import torch
from cases import LOSS_OPTIONS, Case, check_accuracy, dtypes, in_float64, leaves, with_gradients
from torch.profiler import profile

import fusedops
from fusedops._ops import linear_cross_entropy as module

OPERANDS = "x:BSD weight:VD target:BS bias:V"
PRODUCTS = "aten::mm", "aten::addmm_", "mkldnn::_linear_pointwise"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_MIN_CHUNK_BYTES", 0)
    monkeypatch.setattr(module, "_MIN_CHUNK_ROWS", 7)


@dtypes
@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, LOSS_OPTIONS | {"softcap": 30.0}], ids=str)
def test_many_chunks(options, dtype, backend, small_chunks):
    case = Case("linear_cross_entropy", OPERANDS, options)
    check_accuracy(case, case.inputs(dtype, (4, 50, 16)))


def test_chunks_of_one_row(device, monkeypatch, small_chunks):
    monkeypatch.setattr(module, "_MIN_CHUNK_ROWS", 1)
    case = Case("linear_cross_entropy", OPERANDS)
    inputs, grads = case.inputs(torch.float32, (2, 5, 4)), [torch.tensor(0.3)]
    exact = with_gradients(case.eager, in_float64(inputs), grads)
    torch.testing.assert_close(
        with_gradients(case.fused, inputs, grads), exact, check_dtype=False, rtol=1e-5, atol=1e-6
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("ignored", [False, True])
@pytest.mark.parametrize("shape", [(30, 16), (1, 16), (30, 1)], ids=str)
@pytest.mark.parametrize("stride", [0, 1, 2])
def test_every_product_on_onednn(shape, stride, ignored, monkeypatch, small_chunks):
    monkeypatch.setattr(module, "onednn_beats_blas", lambda: True)
    monkeypatch.setattr(module, "_MIN_ONEDNN_WORK", 0)
    x = torch.randn(1000).as_strided(shape, (stride * shape[1], stride)).requires_grad_()
    weight, target = torch.randn(2049, shape[1], requires_grad=True), torch.randint(2049, shape[:1])
    target[1::3] = -100 if ignored else 0
    with profile() as recording:
        found = torch.autograd.grad(fusedops.linear_cross_entropy(x, weight, target), (x, weight))
    assert {event.name for event in recording.events()} & set(PRODUCTS) == {"mkldnn::_linear_pointwise"}
    exact = torch.nn.functional.cross_entropy(x.double() @ weight.double().T, target)
    torch.testing.assert_close(found, torch.autograd.grad(exact, (x, weight)))


def test_the_weights_gradient_does_not_drift_over_chunks(backend, small_chunks, monkeypatch):
    monkeypatch.setattr(module, "is_slow_to_multiply", lambda dtype: False)  # 16-bit products on any CPU
    x, target = torch.ones(7 * 600, 4, dtype=torch.bfloat16), torch.zeros(7 * 600, dtype=torch.int64)
    weight = torch.zeros(2, 4, dtype=torch.bfloat16, requires_grad=True)
    fusedops.linear_cross_entropy(x, weight, target, reduction="sum").backward()
    assert torch.equal(weight.grad[:, 0], torch.tensor([-2100, 2100]).bfloat16())


def test_float16_takes_the_loss_scale_before_rounding(device):
    case = Case("linear_cross_entropy", OPERANDS)
    inputs = case.inputs(torch.float16, (8, 500, 8))
    check_accuracy(case, inputs, [torch.tensor(4096.0)])


def test_ignored_rows_are_not_read(device):
    x, weight = torch.randn(6, 8), torch.randn(5, 8, requires_grad=True)
    target = torch.tensor([1, -100, 2, -100, -100, 4])
    x[target < 0] = torch.nan
    with profile(record_shapes=True) as recording:
        loss = fusedops.linear_cross_entropy(x.requires_grad_(), weight, target)
        loss.backward()
    products = [e.input_shapes for e in recording.events() if e.name in PRODUCTS]
    assert len(products) == 3
    assert all(6 not in shape for shapes in products for shape in shapes)
    assert all(tensor.isfinite().all() for tensor in (loss, x.grad, weight.grad))


def test_every_row_ignored(device):
    x, weight = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    loss = fusedops.linear_cross_entropy(x, weight, torch.full((3,), -100))
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()
    assert not weight.grad.any()


def test_autocast_casts_as_linear_does(device):
    case = Case("linear_cross_entropy", OPERANDS)
    inputs = case.inputs(torch.float32)
    with torch.autocast(device, torch.bfloat16):
        (loss,) = case.fused(inputs)
    assert torch.equal(
        loss, case.fused(inputs | {name: inputs[name].bfloat16() for name in ("x", "weight")})[0]
    )
    assert all(g.dtype == torch.float32 for g in torch.autograd.grad(loss, list(leaves(inputs).values())))


def test_it_never_holds_all_the_logits():
    x, weight = torch.randn(2048, 16, requires_grad=True), torch.randn(16384, 16, requires_grad=True)
    with profile(profile_memory=True) as recording:
        fusedops.linear_cross_entropy(x, weight, torch.randint(16384, (2048,))).backward()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak < 2048 * 16384 * 4 / 8


def test_inference_mode(device):
    case = Case("linear_cross_entropy", OPERANDS)
    inputs = case.inputs(torch.float32)
    with torch.inference_mode():
        result = case.fused({name: tensor.clone() for name, tensor in inputs.items()})
    assert result == case.fused(inputs)


def test_a_target_out_of_range():
    with pytest.raises(ValueError, match="linear_cross_entropy: target holds 5"):
        fusedops.linear_cross_entropy(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([0, 5]))
