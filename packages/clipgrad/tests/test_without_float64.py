"""A CPU that refuses float64, as Apple's GPUs do."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
from layouts import LAYOUTS
from reference import ORDERS, assert_norm, true_norm, with_grad
from test_clipper import POLICIES, loss_of, network, train
from torch.utils._python_dispatch import TorchDispatchMode

import clipgrad
from clipgrad import _backends, _powers

TOLERANCE = 1e-5  # the documented bound


class Refusal(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if getattr(each, "dtype", None) in (torch.float64, torch.complex128):
                raise TypeError(f"{op} made a float64 tensor")
        return result


@contextlib.contextmanager
def without_float64():
    with (
        mock.patch.dict(_powers._wide_dtypes, clear=True),
        mock.patch.object(_backends, "_kernels", {}.get),
        Refusal(),
    ):
        yield


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_norm_and_clip(p, size, dtype):
    grads = [torch.randn(3, 5), torch.full((3_000_000,), 0.1), torch.randn(900, 500).T, torch.empty(0)]
    grads = [(grad * size).to(dtype) for grad in grads]
    expected, params = true_norm(grads, p), [with_grad(grad.clone()) for grad in grads]
    with without_float64():
        norm = clipgrad.clip_grad_norm_(params, expected / 4, p)
    assert_norm(norm, expected, tolerance=TOLERANCE)
    rtol = TOLERANCE if dtype != torch.bfloat16 else 0
    torch.testing.assert_close([p.grad for p in params], [grad / 4 for grad in grads], rtol=rtol, atol=0)


@pytest.mark.parametrize("name", POLICIES)
def test_policies_train_as_with_float64(name):
    def run(model, context):
        clipper = clipgrad.Clipper(model, POLICIES[name](), skip_above=1e6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with context():
            train(model, range(9), lambda step, loss: (loss.backward(), clipper.step(optimizer)))
            return model.state_dict(), clipper.module_norms(), clipper.state_dict()["state"]

    results = run(copy.deepcopy(model := network()), contextlib.nullcontext), run(model, without_float64)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5, check_dtype=False)


def test_a_bad_step_shows():
    loss_of(model := network(), 0).mul(math.inf).backward()
    with without_float64():
        assert not clipgrad.clip_grad_norm_(model, 1.0).isfinite()


def check_layouts():
    for build in LAYOUTS[2]:
        case = build()
        if all(param.dtype != torch.float64 for param in case.model.parameters()):
            with without_float64():
                norms = {p: clipgrad.grad_norm(case.model, p, pp_group=case.pp_group) for p in (2, math.inf)}
            for p, norm in norms.items():
                assert_norm(norm, true_norm(case.whole, p), tolerance=TOLERANCE)


def test_every_layout(on_ranks):
    on_ranks(2, check_layouts)
