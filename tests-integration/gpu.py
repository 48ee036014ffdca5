"""Run the CUDA tests and benchmarks from a bare checkout, and write the results as JSON.

It needs torch, Triton, numba, NumPy and pytest, and installs nothing. Rivals that are absent are skipped.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[1]
PART_SECONDS = 470
FUSEDOPS, TQTENSOR = "packages/fusedops/tests", "packages/tqtensor/tests"
ON_DEVICE = "triton or cuda"  # how those tests are named that take the device where there is one

TESTS = {
    "device": ["tests-integration/test_device.py"],
    "accuracy": [f"{FUSEDOPS}/test_accuracy.py", "-k", ON_DEVICE],
    "layouts": [f"{FUSEDOPS}/test_layouts.py", "-k", ON_DEVICE],
    "fusedops": [FUSEDOPS, "-k", f"({ON_DEVICE}) and not (test_accuracy or test_layouts)"],
    "clipgrad": ["packages/clipgrad/tests", "-k", ON_DEVICE],
    # test_format.py imports safetensors.
    "tqtensor": [TQTENSOR, f"--ignore={TQTENSOR}/test_format.py", "-k", "cuda or pinning or nccl"],
    "demo": ["tests-integration/test_demo.py", "-k", "the_loss_falls"],
    "sanitizer": ["tests-integration/test_device.py", "-k", "odd_sizes"],
}
BENCHMARKS = ["large-forward", "large-both", "medium", "small", "training"]


def run(command, environment):
    """The exit status and the end of the output. A part that runs too long is ended, with its children."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **options)
        try:
            status = process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return {"status": status, "output": log.read()[-4000:]}


def run_tests(part, dry_run, environment, folder):
    report = folder / f"{part}.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *TESTS[part]]
    if dry_run and part not in ("device", "sanitizer"):
        command.append("--collect-only")  # nox runs these on CPU already
    if part == "sanitizer" and not dry_run:
        if not shutil.which("compute-sanitizer"):
            return {"status": "skipped", "output": "compute-sanitizer is not installed"}
        # With PyTorch's cache, a read past a tensor would land in a neighbour and go unseen.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = ["compute-sanitizer", "--error-exitcode=1", *command]
    result = run(command, environment)
    if report.exists():
        suite = ElementTree.parse(report).find("testsuite")
        result |= {count: int(suite.get(count)) for count in ("tests", "failures", "errors", "skipped")}
        problems = [(case, case.find(kind)) for case in suite for kind in ("failure", "error")]
        result["problems"] = {case.get("name"): p.text[-2000:] for case, p in problems if p is not None}
    return result


def run_benchmarks(part, dry_run, environment, folder):
    report = folder / f"{part}.json"
    command = [sys.executable, "tests-integration/benchmarks/run.py", "gpu", "-k", part.replace("-", " ")]
    command += ["--json", report, "--seconds", 0 if dry_run else 0.5]
    result = run(command, environment | ({"BENCHMARK_DRY_RUN": "1"} if dry_run else {}))
    # A dry run's times mean nothing, so they are not kept.
    return result | (json.loads(report.read_text()) if report.exists() and not dry_run else {})


def versions():
    found = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for name in "triton", "numba", "numpy", "liger-kernel", "transformers":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def main():
    parts = [*TESTS, *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument(
        "--dry-run", action="store_true", help="on CPU and tiny inputs, to find typing errors"
    )
    parser.add_argument(
        "--json", type=Path, default=Path("gpu.json"), metavar="FILE", help="default: gpu.json"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part named {', '.join(unknown)}; there are {', '.join(parts)}")
    if not (args.dry_run or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no CUDA device; --dry-run needs none")

    sources = [*map(str, sorted(ROOT.glob("packages/*/src"))), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sources))}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if args.dry_run else {}
    card = "none: a dry run" if args.dry_run else torch.cuda.get_device_name()
    results = {"card": card, "versions": versions(), "parts": {}}
    for part in args.parts or parts:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            result = (run_tests if part in TESTS else run_benchmarks)(
                part, args.dry_run, environment, Path(folder)
            )
        results["parts"][part] = result | {"seconds": round(time.monotonic() - start)}
        args.json.write_text(json.dumps(results, indent=1))
        outcome = "passed" if result["status"] == 0 else result["status"]
        print(f"{part:14} {outcome}, {results['parts'][part]['seconds']} s", flush=True)
        if result["status"] != 0 or (part in BENCHMARKS and not args.dry_run):
            print(result["output"])
    sys.exit(any(result["status"] not in (0, "skipped") for result in results["parts"].values()))


if __name__ == "__main__":
    main()
