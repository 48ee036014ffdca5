"""The state dict of a model that has run in FP8, through tqtensor."""

import torch

import opfuser as ops
import tqtensor


def test_a_packed_state_dict_keeps_the_histories():
    model, resumed = (ops.Sequential(ops.Linear(16, 16), ops.Linear(16, 16)) for _ in range(2))
    recipe = ops.DelayedScaling()
    with ops.autocast(recipe=recipe):
        model(torch.randn(4, 16)).sum().backward()
    resumed.load_state_dict(tqtensor.unpack(tqtensor.pack(model.state_dict())))
    found, expected = (each.state_dict() | ops.add_histories(each, recipe) for each in (resumed, model))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found["1.amax_history"][:, 0].all()
