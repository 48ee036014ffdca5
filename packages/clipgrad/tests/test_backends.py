"""The passes over memory: chunk edges, alignment, the worst values, threads and GPU builds."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch
from reference import assert_norm, bits, true_norm, with_grad

import clipgrad
from clipgrad import _backends
from clipgrad._backends.chunks import CHUNK

NARROW = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [0, 1, 7, 255, 256, 257, 1025, 4096, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 8, 0]


def allowed(dtype):
    return 1e-6 if dtype == torch.float32 else 1e-4


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("p", [2, 1, math.inf])
def test_neighbours_in_one_buffer_stay_apart(device, dtype, p):
    """As in DDP's buckets, so most start at an odd address. The gaps are NaN, and must stay so."""
    buffer = torch.full((sum(SIZES) + len(SIZES),), math.nan, dtype=dtype, device=device)
    grads = [piece[:-1].normal_() for piece in buffer.split([size + 1 for size in SIZES])]
    grads.insert(3, torch.randn(40, 30, dtype=dtype, device=device)[:, ::2])  # one that no kernel takes
    expected = [true_norm([grad.cpu()], p) for grad in grads]
    assert _backends.Batch(grads).norms(p).tolist() == pytest.approx(expected, rel=1e-6)

    scaled = [(grad.float() * 0.3).to(dtype) for grad in grads]
    _backends.Batch(grads).scale_(torch.tensor(0.3, dtype=torch.float64, device=device))
    torch.testing.assert_close(grads, scaled, rtol=0, atol=0)

    grads[2][0] = math.nan
    clamped = [grad.clamp(-0.1, 0.1) for grad in grads]
    _backends.Batch(grads).clamp_(0.1)
    torch.testing.assert_close(grads, clamped, rtol=0, atol=0, equal_nan=True)
    assert buffer.isnan().sum() == len(SIZES) + 1


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("p", [2, 1])
def test_values_that_round_the_same_way_every_time(device, dtype, p):
    rng = random.Random(0)
    grads = [torch.full((8192,), rng.uniform(1, 2), dtype=dtype) for _ in range(30)]
    for small in (2**-12, 0.999 * 2**-12, 2**-24):  # each addition after the first is lost in float32
        grads.append(torch.full((8192,), small, dtype=dtype))
        grads[-1].view(-1, 256)[:, :8] = 1
    norms = _backends.Batch([grad.to(device) for grad in grads]).norms(p).tolist()
    assert norms == pytest.approx([true_norm([grad], p) for grad in grads], rel=allowed(dtype))


@pytest.mark.parametrize("dtype", NARROW[:2])
@pytest.mark.parametrize("exponent", [-37, -30, -23, -19, -11, 0, 17, 19, 35])
def test_every_range_within_a_long_tensor(device, dtype, exponent):
    grad = torch.cat([torch.zeros(3000), torch.randn(5000) * 10.0**exponent]).to(dtype)
    assert_norm(clipgrad.grad_norm(with_grad(grad.to(device))), true_norm([grad]))


def test_scaling_tells_autograd(device):
    param = with_grad(torch.ones(3, device=device))
    loss = (torch.ones(3, device=device, requires_grad=True) * param.grad).sum()
    clipgrad.clip_grad_norm_(param, 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_factor_of_one_writes_nothing(device):
    signalling_nan = torch.tensor([0x7F800001], dtype=torch.int32, device=device).view(torch.float32)
    before = bits(signalling_nan)
    clipgrad.clip_grad_norm_(with_grad(signalling_nan), 1.0)
    assert bits(signalling_nan) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("place", [slice(100), slice(5000, 5100), slice(7, 900, 3)], ids=str)
def test_a_gradient_in_a_freed_bucket_is_refused(place, dtype, device):
    bucket = torch.ones(10_000, dtype=dtype, device=device)
    params = [with_grad(bucket[:9].clone()), with_grad(bucket[place])]
    bucket.untyped_storage().resize_(0)
    for clip in clipgrad.clip_grad_norm_, clipgrad.clip_grad_value_:
        with pytest.raises((ValueError, RuntimeError), match=r"has been freed|storage of size 0"):
            clip(params, 1.0)


def test_a_freed_weight_is_refused_by_agc():
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        clipgrad.Clipper(model, clipgrad.AGC()).clip()


def test_the_norm_does_not_depend_on_the_number_of_threads():
    grads, before, results = [torch.randn(size * 3) for size in SIZES], torch.get_num_threads(), []
    for threads in (1, 2, 5, before):
        torch.set_num_threads(threads)
        results.append(_backends.Batch(grads).norms(2).tolist())
    assert results[1:] == results[:-1]


def clip_in_a_new_process(*missing, **environment):
    script = """
import sys, torch, clipgrad
sys.modules.update(dict.fromkeys(sys.argv[1:]))
param = torch.zeros(2, requires_grad=True)
param.grad = torch.tensor([3.0, 4.0])
assert clipgrad.clip_grad_norm_(param, 2.5) == 5 and param.grad.tolist() == [1.5, 2]
"""
    subprocess.run([sys.executable, "-c", script, *missing], env=os.environ | environment, check=True)


def test_without_numba_or_a_writable_cache(tmp_path):
    clip_in_a_new_process("numba")
    (tmp_path / "file").touch()
    clip_in_a_new_process(
        NUMBA_CACHE_DIR=f"{tmp_path}/file/cache", NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator"
    )


def test_the_cache_mends_itself_and_keeps_processors_apart(tmp_path):
    pytest.importorskip("numba")
    clip_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path))
    # One kernel's index, and the other's code.
    damaged = min(tmp_path.rglob("*.nbi")), max(tmp_path.rglob("*.nbc"))
    for path in damaged:
        os.truncate(path, 40)
    clip_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path))
    assert all(path.stat().st_size > 40 for path in damaged)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.nb?")}
    clip_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert all(path.read_bytes() == content for path, content in files.items())


def test_compiled_code_clips_too():
    params = [with_grad(torch.full((4,), 3.0)), with_grad(torch.full((4,), 4.0))]
    assert_norm(torch.compile(lambda: clipgrad.clip_grad_norm_(params, 5.0), backend="eager")(), 10)
    assert params[0].grad.tolist() == [1.5] * 4


def test_the_switch(monkeypatch):
    monkeypatch.setenv("CLIPGRAD_DISABLE_KERNELS", "1")
    monkeypatch.setattr(_backends, "_chosen", {})
    assert _backends._kernels(torch.device("cpu")) is None


def test_kernels_that_give_wrong_results_are_not_used(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(_backends, "_chosen", {})
    monkeypatch.setattr(_backends._module("cpu"), "_run", lambda *_: [1.0])
    with pytest.warns(UserWarning, match="a trial kernel gave a wrong result") as warned:
        assert [clipgrad.grad_norm(with_grad(torch.ones(16))) for _ in range(2)] == [4, 4]
    assert len(warned) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_no_synchronisation_and_graph_replay():
    params = [with_grad(torch.ones(size, device="cuda")) for size in SIZES]
    clipgrad.clip_grad_norm_(params, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        params[1].grad = params[1].grad.clone()  # a new address needs a new table
        clipgrad.clip_grad_norm_(params, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = clipgrad.clip_grad_norm_(params, 1.0)
    expected = true_norm([param.grad.normal_().cpu() for param in params])
    graph.replay()
    assert_norm(norm, expected)
    assert true_norm([param.grad.cpu() for param in params]) == pytest.approx(1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_clipper_advances_in_a_cuda_graph():
    models = [torch.nn.ParameterList([with_grad(torch.ones(4, device="cuda"))]) for _ in range(2)]
    replayed, plain = (clipgrad.Clipper(model, clipgrad.AutoClip(50, 5)) for model in models)
    replayed.clip(), plain.clip()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.clip()
    for step in range(2, 9):
        for model in models:
            model[0].grad.fill_(step)
        graph.replay(), plain.clip()
        torch.testing.assert_close(models[0][0].grad, models[1][0].grad)
