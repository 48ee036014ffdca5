"""`clipgrad.fsdp` in one process. Its groups are tested with the other layouts."""

import cProfile
import math

import pytest
import torch
from reference import assert_norm, true_norm, with_grad
from torch import nn

from clipgrad import fsdp


@pytest.fixture(params=["dense", "experts"])
def model(request):
    model = nn.ParameterList(with_grad(torch.tensor([value])) for value in (3.0, -4.0))
    if request.param == "experts":
        model._ep_param_groups = {"ep": {model[1]}, "non_ep": {model[0]}}
    return model


@pytest.mark.parametrize(("max_norm", "expected"), [(0, [3, -4]), (5, [3, -4]), (2.5, [1.5, -2])])
def test_zero_only_measures_and_one_factor_scales_all(model, max_norm, expected):
    assert_norm(fsdp.clip_grad_norm(model, max_norm), 5)
    assert [param.grad.item() for param in model] == expected


def test_errors(model):
    with pytest.raises(ValueError, match="max_norm"):
        fsdp.clip_grad_norm(model, -1)
    model[1].grad.fill_(math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        fsdp.clip_grad_norm(model, 0, error_if_nonfinite=True)


def test_experts_must_be_listed_and_current():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="must hold"):
        fsdp.ep_fsdp2_clip_grad_norm(model, 1)
    model._ep_param_groups = {"ep": {with_grad(torch.ones(1))}}
    with pytest.raises(ValueError, match="after fully_shard"):
        fsdp.clip_grad_norm(model, 1)


def test_the_state_is_checked():
    with pytest.raises(TypeError, match="get_fsdp_group"):
        fsdp.set_parallel_state({})
    assert fsdp.get_parallel_state() is None


def test_local_steps():
    grads = [torch.randn(5), torch.randn(2, 3).half()]
    params = [*map(with_grad, grads), nn.Parameter(torch.ones(1))]
    assert fsdp._local_pth_sum(params, 3.0).item() == pytest.approx(true_norm(grads, 3) ** 3, rel=1e-13)
    assert fsdp._local_max(params).item() == true_norm(grads, math.inf)
    assert fsdp._local_max([]).item() == 0
    with pytest.raises(RuntimeError, match="empty"):
        fsdp._local_pth_sum([], 2.0)


@pytest.mark.parametrize(("p", "step"), [(1, fsdp._local_pth_sum), (math.inf, fsdp._local_max)])
def test_clipping_runs_on_the_named_steps(model, p, step):
    with cProfile.Profile() as profile:
        fsdp.clip_grad_norm(model, 1, p)
    assert {step.__code__, fsdp._fsdp2_reduce_group.__code__} <= {entry.code for entry in profile.getstats()}
