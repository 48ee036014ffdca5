"""What a GPU would need, checked without one."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from opfuser_testing import sample
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opfuser as ops
from opfuser._fusions.linear_cross_entropy import _scaled

BF16 = torch.bfloat16
RECIPES = [None, ops.CurrentScaling(), ops.CurrentScaling(rowwise=True), ops.DelayedScaling()]
recipes = pytest.mark.parametrize("recipe", RECIPES, ids=str)


def every_op(device, recompute):
    norms = ops.RMSNorm(16), ops.LayerNorm(16, zero_centered_gamma=True), ops.L2Normalization()
    activations = ops.GELU(), ops.QGELU(), ops.ReLU(), ops.SReLU(), ops.SiLU(), ops.Dropout(0.1)
    gates = ops.GEGLU, ops.QGEGLU, ops.ReGLU, ops.SReGLU, ops.SwiGLU, ops.GLU
    gated = [op for gate in gates for op in (ops.Linear(16, 32), gate())]
    body = ops.Residual(*norms, *gated, *activations, ops.Linear(16, 16), ops.ConstantScale(0.5))
    converted = ops.fuse(nn.Sequential(nn.Linear(16, 16), nn.GELU()))
    rest = ops.Quantize(backward=True), ops.Reshape((-1, 16)), ops.Identity(), ops.Bias(16)
    return ops.Sequential(body, converted, *rest, ops.Linear(16, 5), recompute=recompute).to(device, BF16)


def steps(device, recipe):
    """A function for each way to run every operation, with the model that it runs."""
    x, target = torch.ones(8, 16, device=device, dtype=BF16), torch.arange(8, device=device) % 5
    losses = ops.CrossEntropy(), ops.CrossEntropy(reduction="none", label_smoothing=0.1)
    tails = [losses[0]], [losses[1]], [ops.Identity(), losses[0]]
    for (recompute, tail), mode in zip(
        itertools.product(("cheap", "none", "tiled"), tails),
        ["train", "eval", "frozen", "eval", "frozen", "train", "frozen", "train", "eval"],
        strict=True,
    ):
        model = (
            every_op(device, recompute).extend(tail).train(mode != "eval").requires_grad_(mode != "frozen")
        )

        def step(model=model):
            with ops.autocast(recipe is not None, recipe=recipe):
                loss = model(x.detach().requires_grad_(), target)
            loss.sum().backward()

        yield step, model


def rounds_a_scale(name, args):
    if name.rstrip("_") not in ("mul", "div") or not all(isinstance(x, torch.Tensor) for x in args[:2]):
        return False
    scale, other = sorted(args[:2], key=torch.Tensor.dim)
    return scale.ndim == 0 < other.ndim and scale.is_floating_point() and other.itemsize == 2 < scale.itemsize


class KeepsScales(TorchDispatchMode):
    """CUDA rounds a 0-d tensor on the device to the other operand's dtype."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not rounds_a_scale(func.overloadpacket.__name__, args)
        return func(*args, **kwargs or {})


@recipes
def test_no_scale_is_rounded_to_16_bits(recipe):
    for step, _ in steps("cpu", recipe):
        with KeepsScales():
            step()


def test_nor_where_the_head_scales_in_place():
    class Watching(TorchFunctionMode):  # A dispatch mode turns writing in place off.
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert not rounds_a_scale(func.__name__, args)
            return func(*args, **kwargs or {})

    grad, scale = torch.ones(4, 4, dtype=BF16, device="meta"), torch.ones((), device="meta")
    with Watching():
        assert _scaled(grad, scale, in_place=True) is grad


@pytest.mark.parametrize("in_place", [False, True])
def test_a_scaled_gradient_is_rounded_once(in_place):
    grad, scale = torch.randn(1000).to(BF16), torch.tensor(1 + 2**-8 - 2**-12)
    assert_close(_scaled(grad.clone(), scale, in_place), (grad.double() * scale).to(BF16), rtol=0, atol=0)


class StaysOnTheDevice(TorchDispatchMode):
    """A meta tensor has no values, so any read of one raises by itself."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
        assert len(devices) < 2, f"{func} moves a tensor"
        assert func is not torch.ops.aten.lift_fresh.default
        return result


@recipes
def test_a_step_neither_reads_nor_uploads_and_histories_stay_in_place(recipe):
    for step, model in steps("meta", recipe):
        step()
        histories = {layer: layer.amax_history for layer in model.modules() if hasattr(layer, "amax_history")}
        with StaysOnTheDevice():
            step()
        assert bool(histories) == isinstance(recipe, ops.DelayedScaling)
        assert all(layer.amax_history is history for layer, history in histories.items())


def test_a_history_follows_its_layer():
    linear, recipe = ops.Linear(16, 16), ops.DelayedScaling()
    for device in "cpu", "meta":
        with ops.autocast(recipe=recipe):
            linear.to(device)(torch.ones(2, 16, device=device)).sum().backward()
        assert linear.amax_history.device.type == device


def test_parallel_layers_follow_a_move():
    subprocess.run([sys.executable, Path(__file__).with_name("second_device.py")], check=True, timeout=120)


def test_the_head_adds_each_chunk_to_the_weights_gradient_in_its_product(monkeypatch):
    totals = []

    def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):  # as CUDA has it
        assert (total.dtype, left.dtype, right.dtype, out_dtype) == (torch.float32, BF16, BF16, torch.float32)
        totals.append(out.data_ptr())
        return out.copy_(beta * total + alpha * left.float() @ right.float())

    monkeypatch.setattr("opfuser._kernels._fusedops", lambda: None)
    monkeypatch.setattr("opfuser._product.accumulates_in_float32", lambda device: True)
    monkeypatch.setattr("opfuser._fusions.linear_cross_entropy.MIN_CHUNK_LOGITS", 0)
    head, x, target = (
        ops.Linear(16, 5, bias=False, dtype=BF16),
        sample(300, 16, dtype=BF16),
        torch.arange(300) % 5,
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", addmm, "CPU")
        ops.Sequential(head, ops.CrossEntropy())(x, target).backward()
    weight = head.weight.detach().double().requires_grad_()
    nn.functional.cross_entropy(x.detach().double() @ weight.T, target).backward()
    assert totals == totals[:1] * 3 != []
    assert (head.weight.grad - weight.grad).norm() < 2**-7 * weight.grad.norm()
