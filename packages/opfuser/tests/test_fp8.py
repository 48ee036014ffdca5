"""FP8 products, against a float64 model of the same rounding."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opfuser_testing import HAS_KERNELS, dispatched, kept_bytes, loss_of, randomize, results, sample
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opfuser as ops
from opfuser._fp8 import scope

E4M3, E5M2, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32
RECIPES = [ops.CurrentScaling(), ops.CurrentScaling(rowwise=True), ops.DelayedScaling(amax_history_len=3)]
recipes = pytest.mark.parametrize("recipe", RECIPES, ids=["tensor", "row", "delayed"])


def rounded(x, dtype, amax=None, rowwise=False):
    """The codes and their scale, in float64. Each element goes to the nearest of the format's numbers."""
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    numbers = numbers[numbers.isfinite()]
    if amax is None:
        amax = x.abs().amax(-1, keepdim=True) if rowwise else x.abs().max()
    scale = amax.double() / numbers.max()
    return numbers[((x.double() / scale)[..., None] - numbers).abs().argmin(-1)], scale


def modelled(x, weight, grad, rowwise=False, maxima=(None, None, None)):
    """A Linear's output, and the gradients of its input and weight."""
    (xq, sx), (wq, sw) = rounded(x, E4M3, maxima[0], rowwise), rounded(weight, E4M3, maxima[1], rowwise)
    if rowwise:
        for_x, for_w = (torch.mul(*rounded(g * s.T, E5M2, None, True)) for g, s in ((grad, sw), (grad.T, sx)))
        return (xq * sx) @ (wq * sw).T, for_x @ wq, for_w @ xq
    g = torch.mul(*rounded(grad, E5M2, maxima[2]))
    return (xq * sx) @ (wq * sw).T, g @ (wq * sw), g.T @ (xq * sx)


def under(recipe, model):
    return ops.autocast(recipe=recipe)(model)


class CudaRules(TorchDispatchMode):
    """Has PyTorch check each FP8 product as it would on a GPU."""

    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_mm.default:
            self.products += 1
            for matrix in args[0], args[1].T, *(scale for scale in args[2:4] if scale.ndim):
                assert matrix.stride() == (matrix.shape[1], 1)
            with torch._subclasses.FakeTensorMode():
                func(
                    *(
                        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
                        for t in args[:4]
                    )
                )
        return func(*args, **kwargs or {})


@recipes
@pytest.mark.parametrize(
    "shape", [(32, 48, 16), (7, 19, 5), (1, 1, 1), (32, 64, 1), (32, 1, 16), (1, 16, 16)]
)
def test_linear_against_float64(shape, recipe):
    tokens, width, out = shape
    linear, x, grad = ops.Linear(width, out), sample(tokens, width, dtype=F32), torch.randn(tokens, out)
    with CudaRules() as rules:
        y = under(recipe, linear)(x)
        found = y, *torch.autograd.grad(y, [x, *linear.parameters()], grad)
    assert rules.products == 3
    rowwise = getattr(recipe, "rowwise", False)
    product, *grads = modelled(x.detach(), linear.weight.detach(), grad, rowwise)
    assert_close(found[3], grad.sum(0))
    for ours, exact in zip((y - linear.bias, *found[1:3]), (product, *grads), strict=True):
        assert_close(ours, exact.float(), **({"rtol": 2**-8, "atol": 1e-5} if rowwise else {}))


class PickyCard(CudaRules):
    """Takes row scales, as CUDA does, but not where 48 terms are summed."""

    refusals = accepted = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten._scaled_mm.default or not args[2].ndim:
            return super().__torch_dispatch__(func, types, args, kwargs)
        a, b, scale_a, scale_b = args[:4]
        assert (scale_a.stride(), scale_b.stride()) == ((1, 1), (b.shape[1], 1))
        if a.shape[1] == 48:
            self.refusals += 1
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
        self.accepted += 1
        return ((a.double() * scale_a) @ (b.double() * scale_b)).bfloat16()


@pytest.mark.parametrize("tokens", [1, 32])
def test_refused_row_scales_are_applied_afterwards_and_not_tried_again(tokens, monkeypatch):
    monkeypatch.setattr("opfuser._fp8.products.WITHOUT_ROW_SCALES", ())
    monkeypatch.setattr("opfuser._fp8.products._refused", set())
    linear, x, grad = ops.Linear(48, 16, bias=False), sample(tokens, 48, dtype=F32), torch.randn(tokens, 16)
    exact = [tensor.float() for tensor in modelled(x.detach(), linear.weight.detach(), grad, True)]
    with PickyCard() as card:
        for _ in range(2):
            y = under(ops.CurrentScaling(rowwise=True), linear)(x)
            assert_close([y, *torch.autograd.grad(y, [x, linear.weight], grad)], exact, rtol=2**-8, atol=1e-5)
    assert (card.refusals, card.accepted) == (1, 4)


def test_delayed_scaling_follows_its_history():
    recipe, linear, seen = (
        ops.DelayedScaling(amax_history_len=2, margin=1),
        ops.Linear(16, 16, bias=False),
        [],
    )
    for size in 1, 1.2, 9, 2, 0.1, 0.1, 0.1, 1:
        x, grad, weight = size * sample(4, 16, dtype=F32), torch.randn(4, 16) / size, linear.weight.detach()
        y = under(recipe, linear)(x)
        own = torch.stack([t.detach().abs().max() for t in (x, weight, grad)])
        earlier = torch.stack(seen[-2:]).amax(0) if seen else 0 * own
        maxima = [
            2 * old if old / 16 <= new <= 2 * old else new for old, new in zip(earlier, own, strict=True)
        ]
        expected = modelled(x.detach(), weight, grad, maxima=maxima)
        assert_close(
            (y, *torch.autograd.grad(y, [x, linear.weight], grad)),
            expected,
            check_dtype=False,
            rtol=1e-5,
            atol=1e-4,
        )
        seen.append(own)
    assert_close(linear.amax_history, torch.stack(seen[:-3:-1], 1))


def block(recompute="cheap"):
    torch.manual_seed(0)
    body = ops.RMSNorm(16), ops.Linear(16, 64), ops.SwiGLU(), ops.Linear(32, 16), ops.ConstantScale(0.5)
    return randomize(
        ops.Sequential(ops.Residual(*body), ops.Residual(ops.Linear(16, 16)), recompute=recompute)
    )


def histories(model):
    return [layer.amax_history for layer in model.modules() if hasattr(layer, "amax_history")]


def train(model, recipe, call=None, steps=range(3)):
    """Each step has two forward passes, with different scales, before its backward pass."""
    found = []
    for step in steps:
        torch.manual_seed(step)
        inputs = [sample(16, 16, dtype=F32) * (step + size) for size in (1, 4)]
        outputs = [(call or under)(recipe, model)(x) for x in inputs]
        loss_of(tuple(outputs)).backward()
        found.append((outputs, [parameter.grad for parameter in model.parameters()]))
        model.zero_grad()
    return found, histories(model)


@recipes
def test_fused_and_recomputed_equals_one_operation_at_a_time(recipe):
    apart = block()
    for module in apart.modules():
        module.register_forward_hook(lambda *_: None)
    expected = train(apart, recipe)[0]
    for recompute in "cheap", "none":
        assert_close(train(block(recompute), recipe)[0], expected)
    exact = block()(x := sample(16, 16, dtype=F32))
    assert 1e-3 < (under(recipe, block())(x) - exact).norm() / exact.norm() < 0.1


@recipes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block_is_inside", [False, True])
def test_checkpointing_reuses_the_scales_and_leaves_the_history(block_is_inside, reentrant, recipe):
    def call(recipe, model):
        if block_is_inside:
            return lambda x: checkpoint(under(recipe, model), x, use_reentrant=reentrant)
        return under(recipe, lambda x: checkpoint(lambda x: model(x).clone(), x, use_reentrant=reentrant))

    assert_close(train(block(), recipe, call), train(block(), recipe))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints_of_a_layer_that_runs_twice(outer, inner):
    def nested(recipe, model):
        def once(x):
            return checkpoint(
                lambda x: checkpoint(model, x * 1, use_reentrant=inner) * 1, x, use_reentrant=outer
            )

        return under(recipe, lambda x: once(once(x)))

    def plain(recipe, model):
        return under(recipe, lambda x: model(model(x)))

    assert_close(train(block(), RECIPES[2], nested), train(block(), RECIPES[2], plain), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_tells_a_call_in_fp8_from_one_without(reentrant):
    def gradient(wrap):
        model, other, x.grad = block(), block(), None
        exempt = ops.autocast(enabled=False)
        with ops.autocast():
            y = exempt(wrap)(other, exempt(wrap)(model, wrap(model, x)))
            y = wrap(lambda y: exempt(model)(model(y)), y) if reentrant else y
            y.sum().backward()
        return x.grad

    x = torch.randn(16, 16, requires_grad=True)
    assert_close(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "make", [block, lambda: ops.fuse(nn.Sequential(nn.Linear(16, 16), nn.SiLU()))], ids=["pipeline", "fuse"]
)
def test_a_checkpointed_call_from_before_any_fp8_is_repeated_without_it(make, reentrant, monkeypatch):
    monkeypatch.setattr("opfuser._fuse.SMALL", 1000)

    def gradient(wrap):
        monkeypatch.setattr(scope, "_has_been_used", False)
        torch.manual_seed(0)
        model, x = make(), torch.randn(16, 16, requires_grad=True)
        y = wrap(model, x)
        ops.autocast()(wrap)(model, y).sum().backward()
        return x.grad

    assert_close(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
    )


def test_tiles_share_their_scales_and_one_entry_of_history(monkeypatch):
    recipe, model, x = ops.DelayedScaling(amax_history_len=4, margin=1), block(), sample(64, 16, dtype=F32)
    results(model, x, call=under(recipe, model))
    tiled = copy.deepcopy(model)
    tiled.recompute = "tiled"
    found = [(results(each, x, call=under(recipe, each)), histories(each)) for each in (tiled, model)]
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_resuming_is_exact_and_other_checkpoints_load():
    recipe, model, resumed = RECIPES[2], block(), block()
    train(model, recipe, steps=[5, 0])
    torch.save(model.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(train(resumed, recipe), train(model, recipe), rtol=0, atol=0)
    model.load_state_dict(block().state_dict())
    assert_close(train(model, recipe), train(block(), recipe), rtol=0, atol=0)
    model[1][0].reset_parameters()
    assert not model[1][0].amax_history.any()
    assert list(block().state_dict()) == list(model.state_dict())


def test_evaluation_and_explain_leave_the_history():
    recipe, model, x = RECIPES[2], block(), sample(5, 16, dtype=F32)
    before = copy.deepcopy(train(model, recipe)[1])
    with ops.autocast(recipe=recipe):
        table = model.explain(100 * x)
        model.eval()(100 * x).sum().backward()
    assert_close(histories(model), before, rtol=0, atol=0)
    assert "FP8, padded" in table


def test_a_block_around_a_whole_loop_advances_each_step():
    linear = ops.Linear(16, 16)
    with ops.autocast(recipe=ops.DelayedScaling(amax_history_len=4)):
        for size in 1.0, 2.0, 3.0:
            linear(torch.full((2, 16), size)).sum().backward()
    assert linear.amax_history[0].tolist() == [3, 2, 1, 0]


def test_a_linear_keeps_half_the_bytes():
    linear, x = ops.Linear(32, 16, dtype=torch.bfloat16), torch.randn(64, 32).bfloat16()
    assert kept_bytes(linear, x) == x.nbytes
    with ops.autocast():
        assert kept_bytes(linear, x) == x.nbytes / 2 + 4


@recipes
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", ["input", "gradient"])
def test_zeros_stay_zeros_and_overflows_stay_visible(spoiled, value, recipe):
    linear = ops.Linear(16, 16, bias=False)
    for special in False, True, False:
        x, grad = torch.randn(2, 4, 16)
        if special:
            (x if spoiled == "input" else grad)[: 1 if value else 4, : 1 if value else 16] = value
        (found,) = torch.autograd.grad(under(recipe, linear)(x), linear.weight, grad)
        assert found.norm().isfinite() != bool(special and value)
        assert found.any() != (special and not value)


@recipes
def test_under_torch_autocast_and_on_no_rows(recipe):
    model = block()
    with torch.autocast("cpu", torch.bfloat16):
        assert under(recipe, model[0][1])(torch.ones(3, 16)).dtype == torch.bfloat16
        y = under(recipe, model)(x := sample(2, 0, 16, dtype=F32))
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape


class Counting(ops.Recipe):
    """A user's recipe and quantizer: scales are powers of two."""

    def __init__(self):
        self.calls = []

    def make_quantizer(recipe, mode, index):
        class PowerOfTwo(ops.Quantizer):
            def quantize(self, x, scale=None):
                recipe.calls.append((mode, index))
                exact = x.abs().max() / torch.finfo(self.dtype).max
                return super().quantize(x, exact.log2().ceil().exp2() if scale is None else scale)

        return PowerOfTwo(E4M3 if mode == "forward" else E5M2)


class Doubling(ops.BasicOperation):
    """Quantizes for its neighbours, as a fused kernel would."""

    def op_forward(self, ctx, input_, *, prev_op_grad_output_quantizer, next_op_input_quantizer):
        ctx.quantizer = prev_op_grad_output_quantizer
        return next_op_input_quantizer(2 * input_)

    def op_backward(self, ctx, grad_output):
        return ctx.quantizer(2 * grad_output), ()


@pytest.mark.parametrize("middle", [Doubling, lambda: ops.Quantize(backward=True)])
def test_each_tensor_is_quantized_once(middle):
    first, last, x, recipe = ops.BasicLinear(16, 16), ops.Linear(16, 16), sample(4, 16, dtype=F32), Counting()
    model = ops.Sequential(first, middle(), last)
    plain = ops.Sequential(first, ops.ConstantScale(2 if middle is Doubling else 1), nn.Identity(), last)
    found = results(model, x, call=under(recipe, model))
    assert sorted(recipe.calls) == [("backward", 0)] * 2 + [("forward", 0)] * 2 + [("forward", 1)] * 2
    assert_close(found, results(plain, x, call=under(Counting(), plain)))


def test_quantize_alone_rounds_only_under_autocast():
    x = sample(4, 16, dtype=F32)
    assert torch.equal(ops.Quantize()(x), x)
    y = under(None, ops.Quantize(backward=True))(x)
    assert_close(y, torch.mul(*rounded(x.detach(), E4M3)).float())
    assert_close(torch.autograd.grad(y, x, x)[0], torch.mul(*rounded(x.detach(), E5M2)).float())


def test_a_model_compiled_before_a_threads_first_autocast_follows_it():
    torch.compiler.reset()
    model = ops.fuse(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)))
    compiled, x = torch.compile(model, backend="aot_eager"), sample(4, 16, dtype=F32)
    with ThreadPoolExecutor(1) as thread:
        plain, found = (thread.submit(call, x).result() for call in (compiled, under(None, compiled)))
    assert_close(found, under(None, model)(x))
    assert not torch.allclose(found, plain)


def test_converted_and_compiled_models():
    torch.compiler.reset()
    layers, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), sample(4, 16, dtype=F32)
    for model in ops.fuse(layers), block():
        compiled = torch.compile(model, backend="aot_eager")
        assert_close(compiled(x), model(x))
        with dispatched() as names:
            expected = results(model, x, call=under(None, model))
        assert ("_scaled_mm" in names, "quantize" in names) == (True, HAS_KERNELS)
        assert_close(results(model, x, call=under(None, compiled)), expected)


def test_what_fp8_cannot_do_says_so():
    linear, x = ops.Linear(16, 16), sample(4, 16, dtype=F32)
    with ops.autocast():
        with pytest.raises(RuntimeError, match="FP8 cannot give second derivatives"):
            torch.autograd.grad(linear(x).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match=r"torch\.func"):
            torch.vmap(linear)(x)
        assert "not in FP8" in ops.Sequential(linear, ops.CrossEntropy()).explain(x, torch.arange(4))
    with pytest.raises(TypeError, match="recipe="), ops.autocast(ops.CurrentScaling()):
        pass
    with pytest.raises(ValueError, match="amax_history_len"):
        ops.DelayedScaling(0)
