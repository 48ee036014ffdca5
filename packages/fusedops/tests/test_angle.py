import itertools
import math

import pytest
import torch
from cases import DTYPES

import fusedops

SPECIAL = [0.0, 1e-45, 1e-39, 1e-20, 1.0, 3.0, 1e20, 3.4e38, math.inf, math.nan]
SPECIAL += [-value for value in SPECIAL]


def ulps(result, exact):
    spacing = torch.nextafter(exact.float().abs(), torch.tensor(math.inf)) - exact.float().abs()
    return ((result.double() - exact).abs() / spacing).max().item()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_input_matches_torch_exactly(dtype, backend):
    if dtype == torch.float32:
        x = torch.cat([torch.tensor(SPECIAL), torch.randn(1001)])
    else:
        x = torch.arange(1 << 16).to(torch.int16).view(dtype)
    result = fusedops.angle(x)
    torch.testing.assert_close(result, torch.angle(x), rtol=0, atol=0, equal_nan=True)
    assert not result[~x.isnan()].signbit().any()


def test_special_complex_numbers(backend):
    real, imaginary = torch.tensor(list(itertools.product(SPECIAL, SPECIAL))).unbind(1)
    result, exact = (
        fusedops.angle(torch.complex(real, imaginary)),
        torch.atan2(imaginary.double(), real.double()),
    )
    valid = ~exact.isnan()
    assert torch.equal(result.isnan(), ~valid)
    assert torch.equal(result[valid].signbit(), exact[valid].signbit())
    assert ulps(result[valid], exact[valid]) <= 3


@pytest.mark.parametrize("decades", [0, 1, 15])
def test_complex_within_three_ulp(decades, backend):
    parts = torch.randn(100_003, 2) * 10 ** (decades * (2 * torch.rand(100_003, 2) - 1))
    x = torch.view_as_complex(parts)
    assert ulps(fusedops.angle(x), torch.angle(x.cdouble())) <= 3


VIEWS = {
    "transposed": lambda x: x.T,
    "every other": lambda x: x[:, ::2],
    "cut": lambda x: x[1:, 3:],
    "expanded": lambda x: x[:, :1].expand(-1, 20),
    "conjugate": lambda x: x.conj(),
    "imaginary part of the conjugate": lambda x: x.cfloat().conj().imag,
    "one number": lambda x: x[2, 2],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_views_and_their_gradients(view, dtype, backend):
    base = torch.randn(9, 35, dtype=dtype, requires_grad=True)
    base.detach()[3, 4] = 0
    results = [function(VIEWS[view](base)) for function in (fusedops.angle, torch.angle)]
    torch.testing.assert_close(*results)
    grad = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(result, base, grad) for result in results))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64, torch.bool], ids=str)
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(RuntimeError, match=f"angle: x is {dtype}"):
        torch.ops.fusedops.angle(torch.ones(3, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64], ids=str)
def test_opcheck(dtype, device):
    torch.library.opcheck(torch.ops.fusedops.angle, (torch.randn(4, 6, dtype=dtype).T.requires_grad_(),))
