import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

from routing import route_cpu_to

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each real device, on its own back end."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def _poisoned():
    """Fills each new tensor with NaN, so that whatever a kernel fails to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["numba", "triton", "torch"])
def backend(request, _poisoned):
    """Each back end. Triton runs on CUDA where there is one, and otherwise in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "triton" and torch.cuda.is_available():
        with torch.device("cuda"):
            yield request.param
    else:
        with route_cpu_to(request.param):
            yield request.param
