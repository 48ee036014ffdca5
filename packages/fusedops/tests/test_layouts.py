"""Views are read right, in place where the contract says so."""

import itertools
import random

import pytest
import torch
from cases import ALL, DTYPES, Case, check_accuracy, leaves, main_cases, with_gradients
from routing import route_cpu_to
from torch.profiler import profile

import fusedops


def scattered(tensor, rng):
    """The same shape and dtype in a random layout: permuted, cut from something larger, or expanded."""
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.5 else list(range(tensor.dim()))
    steps = [rng.choice([1, 1, 1, 2]) for _ in order]
    base = tensor.new_full([tensor.shape[dim] * steps[dim] + 3 for dim in order], 0).detach()
    if base.is_floating_point():
        base.fill_(torch.nan)
    view = base.permute([order.index(dim) for dim in range(tensor.dim())])
    view = view[
        tuple(slice(1, 1 + size * step, step) for size, step in zip(tensor.shape, steps, strict=True))
    ]
    view.copy_(tensor.detach())
    if tensor.dim() and rng.random() < 0.2:
        view = view.narrow(rng.randrange(tensor.dim()), 0, 1).expand(tensor.shape)
    return view.requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_strides_and_dtypes(seed, backend):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    case = rng.choice(ALL)
    shape = rng.choice([1, 2, 3]), rng.choice([1, 2, 7, 40]), rng.choice([1, 3, 16, 31, 72, 300])
    inputs = case.inputs(rng.choice(DTYPES), shape, rng.choice([None, *DTYPES]))
    inputs = {name: scattered(tensor, rng) for name, tensor in inputs.items()}
    grads = [scattered(torch.randn_like(output), rng) for output in case.eager(inputs)]
    grads = [grad.detach() for grad in grads]

    results = with_gradients(case.fused, inputs, grads)
    wide = {name: t.detach().contiguous() for name, t in inputs.items()}
    wide = {name: t.double().requires_grad_() if t.is_floating_point() else t for name, t in wide.items()}
    exact = with_gradients(case.eager, wide, grads)
    coarsest = max(torch.finfo(t.dtype).eps for t in (*leaves(inputs).values(), *results.values()))
    for name, result in results.items():
        scale = max(exact[name].abs().max().item(), 1)
        torch.testing.assert_close(result.double(), exact[name], rtol=0, atol=max(2 * coarsest, 1e-4) * scale)


@pytest.mark.parametrize("lanes", [16, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(16, 16), (301, 270), (3, 131, 17), (2, 3, 19, 144)])
def test_transposed_operands_need_no_copy_by_pytorch(shape, dtype, lanes, monkeypatch):
    monkeypatch.setattr("fusedops._backends.cpu.LANES", lanes)
    x = torch.randn(shape).to(dtype)
    apart = torch.nn.functional.pad(x.mT, (1, 2), value=torch.nan).contiguous()[..., 1:-2].mT
    a = torch.randn(2, *shape).to(dtype)
    with route_cpu_to("numba"):
        assert not copies(lambda: fusedops.rms_norm(apart))
        assert torch.equal(fusedops.rms_norm(apart), fusedops.rms_norm(x))
        # Here the walk is not along the last dimension, and the transposed operand is broadcast.
        assert not copies(lambda: fusedops.mul_add(a.mT, apart.mT, a.mT))
        assert torch.equal(fusedops.mul_add(a.mT, apart.mT, a.mT), fusedops.mul_add(a, x, a).mT)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_dimensions_of_one_size_are_not_mistaken_for_each_other(order, backend):
    a, grad = (torch.randn(5, 5, 5).permute(order) for _ in range(2))
    for shape in (5,), (5, 1), (5, 1, 1), (5, 5), (5, 1, 5):
        inputs = {"a": a, "b": a, "c": torch.randn(shape, requires_grad=True)}
        (found,) = torch.autograd.grad(fusedops.mul_add(**inputs), inputs["c"], grad)
        torch.testing.assert_close(found, (grad.double() * a).sum_to_size(shape).float())


def copies(function):
    function()
    with profile(record_shapes=True) as recording:
        function()
    return [
        event.input_shapes[0] for event in recording.events() if event.name in ("aten::copy_", "aten::cat")
    ]


@pytest.mark.parametrize("length", [1, 6])
def test_modulation_cut_from_one_tensor_is_read_in_place(length, device):
    x, table = torch.randn(2, 6, 32), torch.randn(2, length, 6 * 32)
    shift, scale, gate = table.chunk(6, -1)[:3]
    options = {"gate": gate, "scale": scale, "shift": shift}
    assert not copies(lambda: fusedops.add_layer_norm(x, x, **options))
    check_accuracy(Case("add_layer_norm", ""), {"residual": x.requires_grad_(), "x": x + 1, **options})


def test_transposed_heads_are_read_in_place_and_keep_their_layout(device):
    q = torch.randn(2, 7, 3, 16).transpose(1, 2).requires_grad_()
    cos, sin = torch.randn(2, 7, 8)
    assert not copies(lambda: torch.autograd.grad(fusedops.rms_norm_rope(q, None, cos, sin), q, q))
    assert fusedops.rope(q, cos, sin).stride() == q.stride()
    check_accuracy(Case("rope", ""), {"x": q, "cos": cos, "sin": sin})


def test_channels_last_is_read_in_place_and_keeps_its_layout(backend):
    x = torch.randn(2, 20, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    inputs = {
        "a": x,
        "b": torch.randn_like(x).requires_grad_(),
        "c": torch.randn(20, 1, 1, requires_grad=True),
    }
    assert fusedops.mul_add(**inputs).stride() == x.stride()
    check_accuracy(Case("mul_add", ""), inputs)


@main_cases
def test_gradients_of_a_sum_are_read_in_place(case, device):
    inputs = case.inputs(torch.float32)
    main, outputs = next(iter(inputs.values())), case.fused(inputs)
    grads = [torch.tensor(0.5).expand_as(output) for output in outputs]
    assert list(main.shape) not in copies(
        lambda: torch.autograd.grad(outputs, main, grads, retain_graph=True)
    )
    check_accuracy(case, inputs, grads)


def test_many_dimensions_that_do_not_merge(backend):
    a = torch.randn(3, 2, 3, 2, 3, 2, 20, requires_grad=True)
    b, c = (
        torch.randn(3, 1, 3, 1, 3, 1, 20, requires_grad=True),
        torch.randn(2, 1, 2, 1, 2, 1, requires_grad=True),
    )
    check_accuracy(Case("mul_add", ""), {"a": a, "b": b, "c": c})


def test_no_dimensions(backend):
    a, b, c = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0, 5.0))
    y = fusedops.mul_add(a, b, c)
    assert y.shape == ()
    assert [t.item() for t in (y, *torch.autograd.grad(y, (a, b, c)))] == [17, 1, 5, 3]


def test_tables_that_repeat_one_column(backend):
    x, column = torch.randn(3, 16, requires_grad=True), torch.randn(3, 1, requires_grad=True)
    results = [
        fusedops.rope(x, table, table, full_tables=True)
        for table in (column.expand(3, 16), column.repeat(1, 16))
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, column), x.detach()) for y in results))
