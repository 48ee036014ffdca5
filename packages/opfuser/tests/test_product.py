"""Each route of a matrix product against float64. The processor's choice is overridden."""

import pytest
import torch
from opfuser_testing import blocks, sample

from opfuser import _product
from opfuser._product import Route

ROUTES = [
    (Route.PLAIN, torch.float32),
    (Route.HUGE_PAGES, torch.float32),
    (Route.HUGE_PAGES, torch.bfloat16),
    (Route.WIDENED, torch.bfloat16),
    (Route.WIDENED, torch.float16),
]
if torch.backends.mkldnn.is_available():
    ROUTES.append((Route.ONEDNN, torch.float32))


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
@pytest.mark.parametrize("addend_shape", [None, (13,), (37, 13)])
@pytest.mark.parametrize("scale", [1.0, -0.5])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("autocast", [False, True])
def test_route(autocast, transposed, scale, addend_shape, route, dtype, monkeypatch):
    monkeypatch.setattr(_product, "route", lambda left, right: route)
    monkeypatch.setattr(_product, "BLOCK_TOKENS", 16)
    left, right = (torch.randn(shape).to(dtype) for shape in ((37, 41), (41, 13)))
    left, right = (
        x.T.contiguous().T if flag else x for x, flag in zip((left, right), transposed, strict=True)
    )
    addend = torch.randn(addend_shape).to(dtype) if addend_shape else None
    exact = scale * left.double() @ right.double() + (addend if addend_shape else 0)
    with (
        torch.no_grad(),
        torch.autocast(
            "cpu", torch.bfloat16 if dtype.itemsize == 4 else dtype, autocast and dtype.itemsize == 2
        ),
    ):
        operands = [x if x is None or not autocast else x.float() for x in (left, right, addend)]
        found = _product.multiply(*operands, scale)
    assert found.is_contiguous()
    torch.testing.assert_close(found, exact.to(dtype))


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "one row": lambda x: x[:1].expand_as(x),
    "one column": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("route", [route for route, dtype in ROUTES if dtype == torch.float32])
@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
def test_any_strides_and_a_last_block_of_one(route, left_layout, right_layout, monkeypatch):
    monkeypatch.setattr(_product, "route", lambda left, right: route)
    monkeypatch.setattr(_product, "BLOCK_TOKENS", 16)
    left, right = LAYOUTS[left_layout](torch.randn(33, 17)), LAYOUTS[right_layout](torch.randn(17, 13))
    exact = (left.double() @ right.double()).float()
    with torch.no_grad():
        torch.testing.assert_close(_product.multiply(left, right), exact)
        torch.testing.assert_close(_product.add_product(torch.ones(33, 13), left, right), exact + 1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_serves_large_float32_products_where_it_is_faster(monkeypatch):
    left, right, small = torch.ones(512, 256), torch.ones(256, 256), torch.ones(8, 256)
    with torch.no_grad():
        for faster, expected in (False, Route.PLAIN), (True, Route.ONEDNN):
            monkeypatch.setattr(_product, "onednn_beats_blas", lambda faster=faster: faster)
            assert (_product.route(left, right), _product.route(small, right)) == (expected, Route.PLAIN)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert _product.route(left, right) == Route.PLAIN


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_block_on_buffers_large_enough_for_huge_pages(dtype):
    (fused, plain), x = blocks(dtype, bias=True), sample(40_000, 8, dtype=dtype)

    def run(model, x):
        y = model(x)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], y)

    for ours, theirs, exact in zip(
        run(fused, x), run(plain, x), run(plain.double(), x.double()), strict=True
    ):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 1e-6 * exact.norm()
