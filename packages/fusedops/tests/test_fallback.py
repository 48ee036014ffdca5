"""Devices that have no kernels, or whose kernels do not work."""

import itertools

import pytest
import torch
from cases import Case, all_cases, check_accuracy, kernel_cases, with_gradients
from routing import route_cpu_to
from torch.profiler import profile

import fusedops
from fusedops._backends import reference, triton_source


def peak_bytes(call):
    with profile(profile_memory=True) as recording:
        call()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("case", [*kernel_cases.args[1], Case("layer_norm", "x:BSD weight:D")], ids=str)
def test_it_takes_no_more_memory_than_eager(case, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_BLOCK", 1 << 14)  # in proportion to these small inputs
    inputs = case.inputs(torch.bfloat16, (2, 1024, 1024))
    grads = [torch.randn_like(output) for output in case.eager(inputs)]
    with route_cpu_to("torch"):
        ours, eager = (
            peak_bytes(lambda f=f: with_gradients(f, inputs, grads)) for f in (case.fused, case.eager)
        )
    assert ours <= eager + 12 * 4 * reference._CPU_BLOCK  # a block's temporaries, whatever the input's size


@all_cases
@pytest.mark.parametrize("shape", [(3, 37, 8), (9, 2, 30), (2, 3, 500)], ids=str)
def test_blocks(case, shape, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_BLOCK", 100)
    with route_cpu_to("torch"):
        check_accuracy(case, case.inputs(torch.float32, shape))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_modules_run_torchs_own_op(name):
    with route_cpu_to("torch"), profile() as recording:
        getattr(fusedops.nn, name)(8)(torch.ones(3, 8))
    assert not any("fusedops" in event.name for event in recording.events())


def test_the_switch(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_DISABLE_KERNELS", "1")
    with route_cpu_to("numba"):
        assert fusedops.backend(torch.ones(1)) == "torch"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_kernels_that_give_wrong_results_are_not_used(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(triton_source._TEMPLATES, "mul", "{} + {}")
    x = torch.full((3,), 3.0)
    with (
        route_cpu_to("triton"),
        pytest.warns(UserWarning, match="a trial kernel gave a wrong result") as warned,
    ):
        assert [fusedops.mul_add(x, x, x).tolist() for _ in range(2)] == [[12] * 3] * 2
    assert len(warned) == 1
