"""CPU kernels beside threads, forks and caches."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import MAIN, check_accuracy, kernel_cases, main_cases, with_gradients
from routing import route_cpu_to

import fusedops
from fusedops._backends import cpu


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@kernel_cases
def test_bits_do_not_depend_on_the_number_of_threads(case, restore_threads):
    inputs = case.inputs(torch.float32, (3, 300, 520))
    grads = [torch.randn_like(output) for output in case.eager(inputs)]
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(with_gradients(case.fused, inputs, grads))
        assert torch.get_num_threads() == threads
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@main_cases
@pytest.mark.parametrize("lanes", [16, 32])
def test_the_vector_widths_of_other_processors(case, lanes, monkeypatch):
    monkeypatch.setattr(cpu, "LANES", lanes)
    with route_cpu_to("numba"):
        check_accuracy(case, case.inputs(torch.bfloat16, (2, 5, 1100)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_row_of_any_length_may_end_where_memory_does(dtype):
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=dtype)
    page, forbidden = memory.chunk(2)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden.data_ptr()), mmap.PAGESIZE, 0) == 0
    page.copy_(torch.randint(-8, 8, page.shape))
    for width in range(1, 100):
        x = page[-width:]
        assert torch.equal(fusedops.mul_add(x, x, x), x + x * x)


def test_several_threads_at_once():
    def work(index):
        case = MAIN[index % len(MAIN)]
        return case.fused(inputs[index])

    inputs = [MAIN[i % len(MAIN)].inputs(torch.float16, (2, 50 + i, 400), torch.bfloat16) for i in range(44)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(44)))
    torch.testing.assert_close(results, [work(index) for index in range(44)], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_workers():
    x = torch.randn(4, 300, 512)
    expected = fusedops.layer_norm(x)  # the parent's thread pool is now running
    loader = torch.utils.data.DataLoader(
        x, None, num_workers=2, collate_fn=fusedops.layer_norm, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), expected)


@main_cases
def test_new_shapes_compile_nothing(case):
    def run(shape):
        inputs = case.inputs(torch.float32, shape)
        with_gradients(case.fused, inputs, [torch.randn_like(output) for output in case.eager(inputs)])
        return cpu._row_function.cache_info().misses

    assert run((2, 5, 264)) == run((1, 33, 1000)) == run((7, 2, 200))  # all have 48 pairs or more


def python(code, **environment):
    run = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


def test_compilers_load_only_when_a_kernel_runs():
    code = """
import sys, torch, fusedops
heavy = ["numba", "triton", "torch._dynamo", "torch.distributed.tensor", "sympy"]
print([name for name in heavy if name in sys.modules])
x = torch.ones(2, 3, requires_grad=True)
fusedops.mul_add(x, x, x).sum().backward()
print([name for name in heavy if name in sys.modules])
"""
    assert python(code) == ["[]", "['numba']"]


@pytest.mark.parametrize("mode", ["torch._subclasses.FakeTensorMode()", "torch.inference_mode()"])
def test_it_can_be_imported_under_a_mode(mode):
    code = f"""
import torch
with {mode}:
    import fusedops
x = torch.tensor([-1.0, 2.0], dtype=torch.float64)
print(fusedops.bias_act(x, act="relu2").tolist(), fusedops.jit(lambda x: x + 1)(x).tolist())
"""
    assert " ".join(python(code)) == "[0.0, 4.0] [0.0, 3.0]"


KERNEL = """
import torch, fusedops
from fusedops._backends import cpu
x = torch.ones(2, 3, dtype=torch.float16)
print(fusedops.mul_add(x, x, x.bfloat16()).sum().item(), fusedops.mul_add(*[x.bfloat16()] * 3).sum().item())
print(cpu._task_function().cache_hits)
"""


def test_kernels_are_cached_on_disk(tmp_path):
    assert python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == ["12.0", "12.0", "0"]
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == ["12.0", "12.0", "1"]
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_cache_files_that_were_cut_short_are_made_again(suffix, tmp_path):
    python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    for index, path in enumerate(tmp_path.rglob(f"*.{suffix}")):
        os.truncate(path, path.stat().st_size * (index % 3) // 3)
    assert python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == ["12.0", "12.0", "0"]
    assert python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == ["12.0", "12.0", "1"]


def test_no_writable_cache_folder(tmp_path):
    (tmp_path / "file").touch()  # nobody, root included, can make a folder under a file
    places = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert python(KERNEL, **places) == ["12.0", "12.0", "0"]


def test_a_processor_without_float16_or_wide_vectors_shares_no_cache_file(tmp_path):
    """Two hosts that write one index at once can each be left pointing at the other's code."""
    python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.nb?")}
    assert python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic") == ["12.0", "12.0", "0"]
    assert files and all(path.read_bytes() == content for path, content in files.items())
