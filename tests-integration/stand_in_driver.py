"""Runs Triton's real argument binder and compiler for a GPU that is not there, and launches nothing.

`python stand_in_driver.py TARGET [WIDTH ...]` prints what each kernel compiled to as JSON. Without widths, it
prints the host's time for a launch, and what some launches were given. With `--real-launcher`, a launch needs
a C compiler, as a real one does.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import timeit
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.runtime.build
from triton.backends.compiler import GPUTarget

import clipgrad
import fusedops

sys.path.append(str(Path(__file__).parents[1] / "packages/fusedops/tests"))
from cases import MAIN, Case, with_gradients
from formulas import FORMULAS

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 89, 90)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
CASES = [*MAIN, Case("layer_norm", "x:BSD weight:D bias:D")]
JITTED = [FORMULAS[name] for name in ("gated_norm", "geglu_clamped", "capped_softmax", "normed_pairs")]


class Driver:
    def __init__(self, target, builds_launcher=False):
        self._target, self._builds_launcher = target, builds_launcher
        self.label, self.stream, self.last_launch = "", 0, None
        self._loaded, self.launched = [], {}  # A kernel that spills is loaded, but then passed over.
        properties = {"max_shared_mem": 99 << 10, "multiprocessor_count": 132}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=self._load,
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        if self._builds_launcher:
            triton.runtime.build.compile_module_from_src("#include <Python.h>", "launcher")
        return self._launch

    def _launch(self, x, y, z, stream, function, *args):
        self.launched[function] = self._loaded[function]
        self.last_launch = function, stream

    def _load(self, name, binary, shared, device):
        usage = _resources(binary) if self._target.backend == "cuda" else {}
        self._loaded.append({"kernel": name, "label": self.label, "bytes": len(binary), **usage})
        return 1, len(self._loaded) - 1, 0, usage.get("spilled", 0) // 4, 1024


def _resources(cubin):
    """The bytes that a thread spills, and the widths in bits of its accesses to global memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    accesses = re.findall(r"\b(LDG|STG)(\S*)", listing)
    widths = {
        (kind, int((re.search(r"\.[US]?(8|16|64|128)\b", flags) or [0, 32])[1])) for kind, flags in accesses
    }
    return {
        "spilled": int(re.search(r"STACK:(\d+)", listing)[1]),
        **{
            name: sorted(bits for each, bits in widths if each == kind)
            for name, kind in (("loads", "LDG"), ("stores", "STG"))
        },
    }


@contextlib.contextmanager
def installed(driver, *, trusted=True):
    """Send CPU tensors to the Triton back ends. Nothing is launched, so their trials would fail."""
    triton.runtime.driver.set_active(driver)
    kernels, cpu = clipgrad._backends._module("cuda"), torch.device("cpu")
    with (
        mock.patch.object(fusedops._backends, "_device_backend", lambda device_type: "triton"),
        mock.patch.dict(fusedops._backends._chosen, {cpu: "triton"} if trusted else {}),
        mock.patch.object(clipgrad._backends, "_module", lambda device_type: kernels),
        mock.patch.dict(clipgrad._backends._chosen, {cpu: kernels} if trusted else {}),
        mock.patch("fusedops._ops.cross_entropy.check_targets"),
    ):
        yield


def compile_all(driver, widths):
    for width in widths:
        for case in CASES + JITTED * (width in (72, 4096)):
            driver.label, inputs = f"{case} {width}", case.inputs(torch.bfloat16, (2, 3, width))
            if case.op == "linear_cross_entropy":  # Its kernel's rows are as wide as the classes.
                inputs = case.inputs(torch.bfloat16, (2, 3, 8), classes=width)
            elif width % 2 and case.op != "cross_entropy":  # Only vocabularies are odd.
                continue
            with_gradients(case.fused, inputs, [torch.randn_like(output) for output in case.eager(inputs)])
    driver.label = "others"
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2) if driver.get_current_target().arch != 80 else ():
        fusedops.quantize(torch.randn(6, 4096, dtype=torch.bfloat16), dtype)
    for dtype in torch.float16, torch.complex64:
        fusedops.angle(torch.randn(4096, dtype=dtype, requires_grad=True)).backward(torch.randn(4096))
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        batch = clipgrad._backends.Batch([torch.ones(9, dtype=dtype)])
        batch.scale_(torch.ones((), dtype=torch.float64))
        for order in 1, 2, torch.inf:
            batch.norms(order)
    return list(driver.launched.values())


def launch_times():
    """Microseconds of Python for one call, up to where the driver would launch."""
    x, parameter = torch.ones(4, 4096, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(9))
    row, parameter.grad = x[0], torch.ones(9)
    calls = {
        "mul_add": lambda: fusedops.mul_add(x, x, x),
        "rms_norm": lambda: fusedops.rms_norm(x, row),
        "quantize": lambda: fusedops.quantize(x, rowwise=True),
        "grad_norm": lambda: clipgrad.grad_norm(parameter),
    }
    return {
        name: round(min(timeit.repeat(call, number=100, repeat=9)) * 1e4, 1) for name, call in calls.items()
    }


def launches(driver):
    """What reaches the driver when a call differs a little from the first."""
    numbers, found = torch.ones(9 * 4096, dtype=torch.bfloat16), {}
    calls = {
        "first": (0, 4, 0),
        "again": (0, 4, 0),
        "rows": (0, 7, 0),
        "stream": (0, 4, 5),
        "shifted": (1, 4, 0),
    }
    bind = triton.JITFunction.run
    for name, (start, rows, driver.stream) in calls.items():
        with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=bind) as binder:
            fusedops.rms_norm(numbers[start:][: rows * 4096].view(rows, 4096), numbers[:4096])
        function, stream = driver.last_launch
        found[name] = {"loads": driver.launched[function]["loads"], "stream": stream, "bound": binder.called}
    return found


def without_a_compiler():
    x, parameter = torch.tensor([3.0, 4.0]), torch.nn.Parameter(torch.zeros(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            parameter.grad = x.clone()
            results = [
                fusedops.rms_norm(x, eps=12.5),
                clipgrad.clip_grad_norm_(parameter, 2.5),
                parameter.grad,
            ]
    return {"results": [result.tolist() for result in results], "warnings": [str(w.message) for w in caught]}


if __name__ == "__main__":
    target, *words = sys.argv[1:]
    builds = words == ["--real-launcher"]
    driver = Driver(TARGETS[target], builds)
    with installed(driver, trusted=not builds):
        if builds:
            report = without_a_compiler()
        elif words:
            report = compile_all(driver, map(int, words))
        else:
            report = {"launches": launches(driver), "microseconds": launch_times()}
    print(json.dumps(report))
