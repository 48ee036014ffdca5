"""The Triton back end's own choices, mostly on programs that are built by hand."""

import math
from unittest import mock

import pytest
import torch
from cases import LOSS_OPTIONS, Case, check_accuracy, main_cases

import fusedops
from fusedops._backends.grid import Grid
from fusedops._compiler.expression import ALL, Address, Part, Value, apply, exp, load, pair, unpair, where
from fusedops._compiler.program import Result, flatten

pytest.importorskip("triton")

from fusedops._backends import gpu, triton_blocks

pytestmark = [
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.usefixtures("backend"),
]


def run(results, width, options=(), **tensors):
    """Launch on tensors of rows. Outputs that are summed over rows are given as their widths."""
    program = flatten(results, has_rest=False, expansions=gpu.EXPANSIONS)
    given = [tensors[name] for name in program.tensors]
    rows = len(given[0])
    strides = [[0 if isinstance(each, int) else each.stride(0)] for each in given]
    chunk_strides = [each if isinstance(each, int) else 0 for each in given]
    grid = gpu.tile(program, Grid([rows], strides, chunk_strides, width, 0, rows))
    operands = [torch.empty(grid.chunks, each) if isinstance(each, int) else each for each in given]
    gpu.launcher("by_hand", program, grid, list(options))(list(operands))
    return dict(zip(program.tensors, operands, strict=True))


def elementwise(formula, x):
    value = formula(load(Address("x", str(x.dtype).removeprefix("torch."), ALL)))
    results = [Result(Address("y", "float32", ALL), value)]
    return run(results, len(x), x=x[None], y=torch.empty(1, len(x)))["y"][0]


def test_exp_over_the_whole_range():
    ends = [-math.inf, -3e38, -200, 88.72283, 88.72284, 89, 1e4, 1e10, 3e38, math.inf, math.nan]
    x = torch.cat([torch.linspace(-110, 95, 1000), torch.tensor(ends)])
    expected = x.double().exp().float()
    # The interpreter has no fused multiply-add, so half of the last place of 88 remains: 2^-18.
    rtol = 2**-21 + (0 if x.is_cuda else 2**-18)
    torch.testing.assert_close(elementwise(exp, x), expected, rtol=rtol, atol=1.2e-38, equal_nan=True)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: apply("floor", x), torch.floor),
        (lambda x: apply("sin", x), torch.sin),
        (lambda x: apply("cos", x), torch.cos),
        (lambda x: apply("detach", x), torch.detach),
        (lambda x: apply("significand", x), lambda x: 2 * x.frexp().mantissa.abs()),
        (lambda x: apply("binade", x), lambda x: x.frexp().exponent - 1.0),
        (lambda x: apply("to_float", apply("eq", x, 2.0)), lambda x: (x == 2).float()),
    ],
)
def test_primitives(formula, expected):
    x = torch.tensor([-1e6, -2.5, -1e-3, 0.75, 2, 3, 1e20])
    torch.testing.assert_close(elementwise(formula, x), expected(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64], ids=str)
def test_columns_of_integers(dtype):
    x = torch.randint(-2, 3, (50,)).to(dtype)
    assert torch.equal(elementwise(lambda x: apply("to_float", x) / 2, x), x / 2)
    assert torch.equal(elementwise(lambda x: where(x, 3.0, 4.0), x), torch.where(x.bool(), 3.0, 4.0))


@pytest.mark.parametrize(
    ("first", "pairs", "width"), [(64, 16, 40), (5, 3, 0), (9001, 24, 301), (8, 5000, 0)]
)
def test_domains_of_fixed_widths(first, pairs, width):
    """A row of x is a stretch and then pairs, which y and the sums over rows have the other way round."""
    one, two, total = f"w{first}", f"w{pairs}", first + 2 * pairs
    a = load(Address("x", "float32", Part(one)))
    even, odd = unpair(load(Address("x", "float32", Part(two, paired=True, offset=first))))
    parts = Part(two, paired=True), Part(one, offset=2 * pairs)
    value = Value("segments", (pair(odd * a.max(), even), a + odd.sum()), parts)
    results = [Result(Address(name, "float32", ALL), value, name == "sums") for name in ("y", "sums")]
    if width:
        results.append(Result(Address("z", "float32", ALL), load(Address("b", "float32", ALL)) * a.max()))

    x, b = torch.randint(-9, 9, (21, total)).float(), torch.randn(21, width)
    found = run(results, width or total, x=x, b=b, y=torch.empty_like(x), z=torch.empty_like(b), sums=total)
    a, even, odd = x[:, :first], x[:, first::2], x[:, first + 1 :: 2]
    peak = a.amax(1, keepdim=True)
    y = torch.cat([torch.stack([odd * peak, even], -1).flatten(1), a + odd.sum(1, keepdim=True)], 1)
    assert torch.equal(found["y"], y)
    assert torch.equal(found["sums"].sum(0), y.sum(0))
    assert not width or torch.equal(found["z"], b * peak)


def test_a_formula_may_use_the_kernels_own_names():
    value = load(Address("chunk", "float32", ALL)) * Value("option", attr="width")
    x = torch.randn(3, 5)
    found = run([Result(Address("all", "float32", ALL), value)], 5, [2], chunk=x, all=torch.empty_like(x))
    assert torch.equal(found["all"], 2 * x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", [0, 2, 7])
def test_every_head_and_tail_of_a_wide_row(dtype, padding):
    """Nine rows of an odd width start at each place in 16 bytes. Padding sets the gradient's rows apart."""
    width = 12289
    logits = torch.randn(9, width + padding).to(dtype)[:, :width].requires_grad_()
    target = torch.tensor([1, 2, 3, 4, 6000, width - 4, width - 3, width - 2, width - 1])
    check_accuracy(Case("cross_entropy", "", LOSS_OPTIONS), {"logits": logits, "target": target})


def test_an_odd_vocabulary_with_a_bias():
    case = Case("linear_cross_entropy", "x:BSD weight:VD target:BS bias:V")
    check_accuracy(case, case.inputs(torch.float32, (2, 7, 8), classes=12289))


def scaled_rows_and_their_sums():
    x = load(Address("x", "float32", ALL))
    results = [Result(Address(name, "float32", ALL), x * x.sum(), name == "sums") for name in ("y", "sums")]
    return flatten(results, has_rest=False, expansions={})


@pytest.mark.parametrize("width", [128, 4096, 8192, 50257])
@pytest.mark.parametrize(("spans", "span"), [(1, 8192), (5, 3000)])
def test_summing_tasks_are_a_few_for_each_multiprocessor(width, spans, span):
    grid = Grid([spans * span], [[width], [width], [0]], [0, 0, width], width, 0, span)
    with mock.patch.object(gpu, "_multiprocessors", lambda: 132):
        assert 132 / 2 < gpu.tile(scaled_rows_and_their_sums(), grid).tasks <= 4 * 132


def smallest_blocks(program, grid):
    blocks = triton_blocks.blocks_for(program, grid)
    while smaller := blocks.smaller(program):
        blocks = smaller
    assert blocks.rows == 1
    assert blocks.widest <= 256
    return blocks


@main_cases
@pytest.mark.parametrize("width", [24, 601])
def test_the_blocks_that_spills_would_lead_to(case, width):
    with mock.patch.object(gpu, "blocks_for", smallest_blocks):
        check_accuracy(case, case.inputs(torch.bfloat16, (2, 3, width), classes=width))


def test_a_new_number_of_rows_needs_no_new_source():
    fusedops.rms_norm(torch.randn(2, 40))
    with mock.patch.object(gpu, "TritonSource", side_effect=AssertionError):
        for rows in 3, 16, 129:
            fusedops.rms_norm(torch.randn(rows, 40))
