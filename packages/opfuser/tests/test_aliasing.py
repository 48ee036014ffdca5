"""What a pipeline returns shares memory only where PyTorch's own results could."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from opfuser_testing import F64, loss_of, sample
from torch import nn
from torch.testing import assert_close

import opfuser as ops

STEPS = {
    "reshape": (lambda: ops.Reshape((4, 6)), lambda x, *_: x.reshape(4, 6)),
    "add": (ops.AddExtraInput, lambda x, inputs, _: x + inputs.pop(0)),
    "tap": (ops.MakeExtraOutput, lambda x, _, outputs: outputs.append(x) or x),
    "silu": (ops.SiLU, lambda x, *_: F.silu(x)),
}


def plain(names, x, *extra_inputs):
    inputs, outputs = list(extra_inputs), []
    for name in names:
        x = STEPS[name][1](x, inputs, outputs)
    return (x, *outputs) if outputs else x


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
def test_gradients_of_two_backward_passes_add_up(recompute):
    for names in itertools.product(STEPS, repeat=4):
        model = ops.Sequential(*(STEPS[name][0]() for name in names), recompute=recompute)
        ours = [sample(4, 6) for _ in range(1 + names.count("add"))]
        theirs = [leaf.detach().clone().requires_grad_() for leaf in ours]
        for _ in range(2):
            loss_of(model(*ours)).backward()
            loss_of(plain(names, *theirs)).backward()
        assert_close([x.grad for x in ours], [x.grad for x in theirs], msg=str(names))


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
def test_a_users_gradients_may_be_views_of_each_other(recompute):
    class Offset(ops.BasicOperation):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(6, dtype=F64))

        def op_forward(self, ctx, input_, **kwargs):
            return input_ + self.offset.view(2, 3)

        def op_backward(self, ctx, grad_output):
            return grad_output, [grad_output.view(6)]

    model, x = ops.Sequential(Offset(), ops.ConstantScale(3), recompute=recompute), sample(2, 3)
    for _ in range(2):
        loss_of(model(x)).backward()
    expected = 6 * torch.arange(6).cos().double()
    assert_close((x.grad.flatten(), model[0].offset.grad), (expected, expected))


@pytest.mark.parametrize("order", list(itertools.permutations(["tap", "reshape", "silu"])), ids=" ".join)
@pytest.mark.parametrize("written", [0, 1])
def test_writing_one_output_leaves_the_other(order, written):
    x = sample(24)
    outputs = list(ops.Sequential(ops.ConstantScale(2), *(STEPS[name][0]() for name in order))(x))
    expected = list(plain(order, 2 * x))
    outputs[written].mul_(3)
    expected[written] = 3 * expected[written]
    assert_close(outputs, expected)


def test_an_output_that_is_a_view_and_is_saved_has_second_derivatives():
    model = ops.Sequential(
        ops.SiLU(), ops.Reshape((2, 2)), ops.MakeExtraOutput(), ops.SiLU(), recompute="none"
    )
    assert torch.autograd.gradgradcheck(model, sample(4))


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
@pytest.mark.parametrize(
    "op",
    [ops.Dropout(), ops.Identity(), ops.ReLU(), ops.SwiGLU(), ops.RMSNorm(4), ops.Reshape((0, 4))],
    ids=repr,
)
def test_an_empty_leaf_stays_a_leaf(op, recompute):
    x = torch.empty(0, 4, requires_grad=True)
    ops.Sequential(op, recompute=recompute)(x).sum().backward()
    assert x.is_leaf
    assert x.grad.shape == x.shape
