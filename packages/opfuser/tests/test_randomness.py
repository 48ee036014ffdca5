"""Tiles run twice, and must draw the same numbers both times."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opfuser_testing import sample
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import opfuser as ops


class Interrupted(TorchFunctionMode):
    """Has another thread draw a number before each of PyTorch's functions."""

    def __init__(self, thread):
        super().__init__()
        self.thread, self.drawn = thread, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.drawn.append(self.thread.submit(lambda: torch.rand((), dtype=torch.float64).item()).result())
        return func(*args, **kwargs or {})


class Noise(ops.BasicOperation):
    tokenwise = True

    def __init__(self, takes_generator):
        super().__init__()
        self.takes_generator = takes_generator

    def op_forward(self, ctx, input_, **kwargs):
        ctx.noise = torch.rand(input_.shape, generator=ctx.generator if self.takes_generator else None)
        return input_ * ctx.noise

    def op_backward(self, ctx, grad_output):
        return grad_output * ctx.noise, ()


def tiled(op):
    return ops.Sequential(ops.ConstantScale(2), op, recompute="tiled")


def fused():
    layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout()).double()
    nn.init.eye_(layers[0].weight)
    return ops.fuse(layers, recompute="tiled")


@pytest.mark.parametrize(
    "make",
    [lambda: tiled(ops.Dropout()), fused, lambda: tiled(Noise(True))],
    ids=["Dropout", "fuse", "user's"],
)
def test_another_thread_that_draws_does_not_change_the_mask(make):
    model, x = make(), sample(32, 4)
    with ThreadPoolExecutor(1) as thread, Interrupted(thread) as other:
        y = model(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert len(set(other.drawn)) == len(other.drawn)


def test_a_users_operation_may_draw_from_the_default_generator():
    y = tiled(Noise(False))(x := sample(32, 4))
    assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)


def test_masks_follow_the_seed_and_differ_between_calls_tiles_and_layers():
    model, x = tiled(ops.Dropout(0.25)).append(ops.Dropout(0.25)), torch.ones(256, 64)
    first, second = model(x), model(x)
    torch.manual_seed(0)
    assert torch.equal(model(x), first)
    assert not torch.equal(first, second)
    assert len(first.unique(dim=0)) == 256
    assert (first != 0).double().mean() == pytest.approx(0.75**2, abs=0.02)
    assert_close(first.max(), torch.tensor(2 / 0.75**2))
