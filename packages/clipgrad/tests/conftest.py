import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

pytest.register_assert_rewrite("reference")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    from ranks import Ranks

    worlds = {size: Ranks(size, tmp_path_factory) for size in (2, 4)}
    yield lambda size, *call: worlds[size].run(*call)
    for world in worlds.values():
        world.stop()


@contextlib.contextmanager
def interpreter_rounding_as_a_gpu_does():
    """On its own, it truncates to bfloat16, and mishandles subnormals."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original = InterpreterBuilder.cast_impl

    def cast(self, source, kind):
        if source.dtype.scalar.is_fp32() and kind.scalar.is_bf16():
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), kind.scalar)
        if source.dtype.scalar.is_bf16() and kind.scalar.is_fp32():
            return TensorHandle(torch.tensor(source.data).view(torch.bfloat16).float().numpy(), kind.scalar)
        return original(self, source, kind)

    with mock.patch.object(InterpreterBuilder, "cast_impl", cast), np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["numba", "plain", "triton", *(["plain-cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    """A device for each back end. Triton runs on CUDA if there is one, or else in its interpreter."""
    from clipgrad import _backends

    if request.param.startswith("plain"):
        monkeypatch.setattr(_backends, "_kernels", lambda device_type: None)
        yield "cuda" if request.param == "plain-cuda" else "cpu"
        return
    pytest.importorskip(request.param)
    kernels = _backends._module("cpu" if request.param == "numba" else "cuda")
    assert kernels
    if request.param == "triton" and not torch.cuda.is_available():
        monkeypatch.setattr(_backends, "_kernels", lambda device_type: kernels)
        with interpreter_rounding_as_a_gpu_does():
            yield "cpu"
    else:
        yield "cpu" if request.param == "numba" else "cuda"
