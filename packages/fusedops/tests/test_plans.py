"""One plan serves many calls, gives what a plan of their own would, and lets nothing wrong through."""

import gc
import itertools
import operator
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from cases import kernel_cases, main_cases, with_gradients
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops._compiler.rows import Rows
from fusedops._runtime import kernel
from fusedops._runtime.kernel import Kernel, forget_plans
from fusedops._runtime.script import Script


@pytest.fixture
def planned(monkeypatch):
    """The name of the kernel, for each plan that is made."""
    names, original = [], Kernel._plan
    monkeypatch.setattr(Kernel, "_plan", lambda self, *args: names.append(self.name) or original(self, *args))
    forget_plans()
    return names


def product(summed_to=None):
    """`a * b * factor`, where either operand may broadcast."""

    def describe(args):
        shape = tuple(torch.broadcast_tensors(args.tensor("a"), args.tensor("b"))[0].shape)
        output = args[summed_to].shape if summed_to else shape
        return Rows(shape, {"y": (output, torch.float32)}, numbers=("factor",))

    return Kernel("product", ("a", "b"), ("factor",), describe, lambda a, b, factor: {"y": a * b * factor})


def scattered(tensor, rng):
    """The same values, with the dimensions in any order in memory, and perhaps with gaps."""
    order = list(range(tensor.dim()))
    if rng.random() < 0.5:
        order = rng.sample(order, len(order))
    room = [size + rng.choice([0, 0, 0, 1]) for size in tensor.shape]
    view = torch.empty_permuted(room, order, dtype=tensor.dtype)[tuple(map(slice, tensor.shape))]
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def test_a_script_computes_what_it_watched_or_declines():
    def formula(a, b):
        return max(a * b // 7, 3) + (a - b) % 5 - min(-(-40 // a), b) + (2 * a if a == b or not a % 3 else 1)

    pairs = list(itertools.product(range(1, 12), repeat=2))
    for a, b in pairs:
        script = Script("test")
        script.do(f"return {formula(script.size('args[0]', a, least=1), script.size('args[1]', b, least=1))}")
        function = script.function()
        assert function((a, b)) == formula(a, b)
        assert all(function(pair) in (None, formula(*pair)) for pair in pairs)


@kernel_cases
def test_results_do_not_depend_on_earlier_calls(case, _poisoned):
    rng, calls = random.Random(0), []
    for _ in range(24):
        shape = rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 3, 4, 64, 65, 300]), 64
        inputs = case.inputs(torch.float32, shape)
        if rng.random() < 0.5:
            inputs = {name: scattered(t, rng) if t.shape == shape else t for name, t in inputs.items()}
        calls.append((inputs, [torch.randn_like(output) for output in case.eager(inputs)]))
    in_turn = [with_gradients(case.fused, *call) for call in calls]
    for call, result in zip(calls, in_turn, strict=True):
        forget_plans()
        alone = with_gradients(case.fused, *call)
        torch.testing.assert_close(result, alone, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("summed_to", [None, "b"])
def test_broadcasts_and_layouts_in_any_order(summed_to, backend):
    rng, multiply = random.Random(0), product(summed_to)
    for _ in range(40 if backend == "triton" else 400):
        shape = rng.choice([2, 3, 8]), rng.choice([2, 3, 8]), 8
        shapes = [[rng.choice([size, size, 1]) for size in shape][rng.choice([0, 0, 1, 3]) :] for _ in "ab"]
        a, b = (scattered(torch.randint(-4, 5, shape).float(), rng) for shape in shapes)
        expected = (a * b * 2).sum_to_size(b.shape) if summed_to else a * b * 2
        assert torch.equal(multiply((a, b, 2.0))[0], expected)


@main_cases
def test_new_numbers_of_rows_need_no_new_plan(case, planned):
    def run(batch, tokens):
        inputs = case.inputs(torch.float32, (batch, tokens, 64))
        with_gradients(case.fused, inputs, [torch.randn_like(output) for output in case.eager(inputs)])

    run(2, 3)
    planned.clear()
    for batch, tokens in (3, 2), (2, 2), (4, 3), (2, 7):
        run(batch, tokens)
    assert planned == []


def test_views_of_projections_and_tables_need_no_new_plan(planned, backend):
    table = torch.randn(50, 8)
    for batch, tokens in (2, 5), (3, 9), (7, 2), (4, 4):
        q = torch.randn(batch, tokens, 3, 4, 16)[:, :, 1].transpose(1, 2)
        first, second = q.chunk(2, -1)
        cos, sin = table[:tokens], table[1 : tokens + 1]
        expected = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        torch.testing.assert_close(fusedops.rope(q, cos, sin), expected)
    assert planned == ["rope"]


def test_numbers_need_no_new_plan(planned, backend):
    multiply, x = product(), torch.ones(3, 8)
    for factor in 2.0, 0.0, -0.0, -3.5, float("inf"):
        (y,) = multiply((x, x, factor))
        assert torch.equal(y.view(torch.int32), (x * factor).view(torch.int32))
    assert planned == ["product"]


class Subclass(torch.Tensor):
    pass


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_an_attempt_takes_only_what_a_plan_was_made_for(planned):
    multiply, a, b = product(), torch.ones(3, 8), torch.ones(3, 8)
    assert multiply.attempt((a, b, 2.0)) is None
    multiply((a, b, 2.0))
    multiply((a.as_subclass(Subclass), b, 2.0))
    assert torch.equal(multiply.attempt((a[:2], b[:2], 3.0))[0], 3 * a[:2])
    freed = a.clone()
    freed.untyped_storage().resize_(95)
    others = [None, 1.0, "a", [a], a[:1], a[:2], a[:, :4], a[0], a[None], a.half(), a.to("meta"), freed]
    others += [a.to_sparse(), a.as_subclass(Subclass), torch.nested.as_nested_tensor(a, layout=torch.jagged)]
    others += [torch._neg_view(a)]
    for other in others:
        assert multiply.attempt((other, b, 2.0)) is multiply.attempt((b, other, 2.0)) is None
    for factor in None, 2, a:
        assert multiply.attempt((a, b, factor)) is None
    for context in Passing(), forward_ad.dual_level():
        with context:
            assert multiply.attempt((a, b, 2.0)) is None

    def under_a_transform(x):
        assert multiply.attempt((x, b, 2.0)) is multiply.attempt((a, b, 2.0)) is None
        return x.sum()

    torch.vmap(under_a_transform)(a[None])
    torch.func.grad(under_a_transform)(a)
    assert len(planned) == 2


def test_an_attempt_records_no_gradient(backend):
    multiply, a = product(), torch.ones(8, 3, requires_grad=True)
    multiply((a.T, a.T, 2.0))
    assert not multiply.attempt((a.T, a.T, 2.0))[0].requires_grad


@pytest.mark.parametrize("shape", [(3, 8), (40, 40)])
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.t, operator.itemgetter(slice(1, None))])
def test_a_warm_plan_refuses_a_storage_that_is_one_byte_short(shape, view, backend):
    x = view(torch.ones(shape))
    fusedops.rms_norm(x)
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1)
    with pytest.raises(ValueError, match="rms_norm: the storage of x"):
        fusedops.rms_norm(x)


def test_deterministic_mode_still_fills_what_a_warm_plan_allocates(monkeypatch, request):
    x, calls = torch.ones(3, 8), []
    fusedops.rms_norm(x)
    request.getfixturevalue("_poisoned")
    original = torch.Tensor.new_empty_strided
    monkeypatch.setattr(
        torch.Tensor, "new_empty_strided", lambda *a, **k: calls.append(a) or original(*a, **k)
    )
    fusedops.rms_norm(x)
    assert len(calls) == 1


def test_plans_are_bounded_and_die_with_their_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "MAX_PLANS", 4)
    multiply = product()
    for width in range(64, 74):
        x = torch.ones(2, width)
        multiply((x, x, 2.0))
        assert sum(map(len, multiply._plans.values())) <= 4
    references = weakref.ref(multiply), weakref.ref(x), *map(weakref.ref, *list(multiply._plans.values())[:1])
    del multiply, x
    gc.collect()
    assert all(reference() is None for reference in references)


def test_many_tensors(backend):
    names = [f"x{index}" for index in range(32)]

    def describe(args):
        return Rows(args["x0"].shape, dict.fromkeys(names, (args["x0"].shape, torch.float32)))

    double = Kernel("double", names, (), describe, lambda **args: {k: x + x for k, x in args.items()})
    tensors = torch.randn(32, 3, 8)
    assert torch.equal(torch.stack(double(tensors.unbind())), tensors * 2)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (64,), (65,)])
@pytest.mark.parametrize("ignored", [0.0, 0.5, 1.0])
def test_the_mean_loss_of_few_rows(shape, ignored):
    logits = torch.randn(*shape, 10, requires_grad=True)
    target = torch.randint(10, shape).masked_fill(torch.rand(shape) < ignored, -100)
    with torch.inference_mode():
        results = [fusedops.cross_entropy(logits, target) for _ in range(2)]
    forget_plans()
    results += [fusedops.cross_entropy(logits, target) for _ in range(2)]
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0, equal_nan=True)
    expected = F.cross_entropy(logits.view(-1, 10), target.view(-1))
    torch.testing.assert_close(results[-1], expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (results[-1], expected)))
    with pytest.raises(ValueError, match="target holds 10"):
        fusedops.cross_entropy(logits, torch.full(shape, 10))
