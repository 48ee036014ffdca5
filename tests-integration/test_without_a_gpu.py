"""What can be known of the GPU paths on a machine that has none."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")


@functools.cache
def report(script, *words, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CC")
    }
    command = [sys.executable, "-W", "error::UserWarning", Path(__file__).with_name(script), *words]
    run = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "warning" not in run.stderr.lower(), run.stderr
    return json.loads(run.stdout)


# The widths of real models, and of an odd vocabulary.
WIDTHS = {"sm_90": "1152 5120 12288 50257", "sm_89": "4096", "sm_80": "128", "gfx942": "72"}
NVIDIA = pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])


def kernels(target):
    return report("stand_in_driver.py", target, *WIDTHS[target].split())


def is_odd(kernel):
    return kernel["label"].endswith("50257")


@needs_triton
@pytest.mark.parametrize("target", WIDTHS)
def test_every_kernel_compiles_without_a_warning(target):
    names = {kernel["kernel"] for kernel in kernels(target) if kernel["bytes"]}
    assert {"mul_add", "rms_norm_rope_backward", "linear_cross_entropy", "angle", "_scale_chunks"} <= names
    assert ("jit_gated_norm_backward" in names) == (target in ("sm_89", "gfx942"))
    assert ("quantize" in names) == (target != "sm_80")


@needs_triton
@NVIDIA
def test_no_kernel_spills(target):
    assert [kernel for kernel in kernels(target) if kernel["spilled"]] == []


@needs_triton
@NVIDIA
def test_rows_move_sixteen_bytes_at_a_time(target):
    for kernel in kernels(target):
        accesses = kernel["loads"] + kernel["stores"]
        assert 128 in accesses or is_odd(kernel) or kernel["kernel"] == "_gather_chunks", kernel
        # clipgrad's kernels also have a branch for gradients that are not aligned.
        assert 16 not in accesses or is_odd(kernel) or kernel["label"] == "others", kernel


@needs_triton
def test_so_do_those_of_an_odd_vocabulary():
    odd = [kernel for kernel in kernels("sm_90") if is_odd(kernel)]
    assert all(128 in kernel["loads"] for kernel in odd)
    assert {"cross_entropy_backward", "linear_cross_entropy"} <= {
        k["kernel"] for k in odd if 128 in k["stores"]
    }


@needs_triton
def test_launches_can_be_timed():
    assert all(
        microseconds > 0 for microseconds in report("stand_in_driver.py", "sm_90")["microseconds"].values()
    )


@needs_triton
def test_launches_skip_the_binder_but_follow_alignment_and_stream():
    assert report("stand_in_driver.py", "sm_90")["launches"] == {
        "first": {"loads": [128], "stream": 0, "bound": True},
        "again": {"loads": [128], "stream": 0, "bound": False},
        "rows": {"loads": [128], "stream": 0, "bound": False},
        "stream": {"loads": [128], "stream": 5, "bound": False},
        "shifted": {"loads": [16, 128], "stream": 0, "bound": True},
    }


@needs_triton
def test_without_a_c_compiler(tmp_path):
    found = report("stand_in_driver.py", "sm_90", "--real-launcher", PATH=str(tmp_path))
    assert found["results"] == [pytest.approx([0.6, 0.8]), 5, [1.5, 2]]
    assert [warning.split()[0] for warning in found["warnings"]] == ["fusedops", "clipgrad"]
    assert all("Failed to find C compiler" in warning for warning in found["warnings"])


def steps():
    found = report("second_device.py")
    assert [step["error"] for step in found.values() if "error" in step] == []
    return found


def test_results_gradients_and_state_follow_the_model_to_a_device():
    assert {name: step["devices"] for name, step in steps().items()} == {
        name: ["other:0"] for name in steps()
    }


@pytest.mark.parametrize("fault", ["reads", "uploads", "rounded scales", "moved state"])
def test_a_step_never_makes_the_host_wait_and_fits_a_graph(fault):
    allowed = {"head": 1, "pipeline head": 1} if fault == "reads" else {}
    assert {n: step for n, step in steps().items() if step.get(fault, 0) > allowed.get(n, 0)} == {}


def test_the_audit_sees_a_heads_one_wait_and_the_state():
    assert steps()["head"]["reads"] == 1
    assert all(steps()[name]["state"] for name in ("fp8 delayed", "zclip", "autoclip"))


@pytest.mark.xfail(
    reason="the cast and the transpose are apart, and so is each history's update", strict=True
)
def test_fp8_takes_few_more_ops_than_bfloat16():
    assert steps()["fp8 linear"]["ops"] <= 3 * steps()["linear"]["ops"]
