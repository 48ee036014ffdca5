import random

import numpy as np
import pytest
import torch
from batches import DTYPES, assert_same, jagged, noise
from torch.nn.utils.rnn import pad_sequence

from tqtensor import pack, unpack

LENGTHS = [3, 0, 5, 1, 2]


def table(rows):
    whole = jagged(LENGTHS).unbind()
    picked = torch.cat([torch.empty(0, 2), *(whole[row] for row in rows)])
    offsets = torch.tensor([0, *(LENGTHS[row] for row in rows)]).cumsum(0)
    return {
        "tokens": [torch.arange(LENGTHS[row]) for row in rows],
        "dense": torch.arange(10.0).view(5, 2)[rows],
        "jagged": torch.nested.nested_tensor_from_jagged(picked, offsets),
        "meta": {"text": tuple("abcde"[row] for row in rows), "array": np.arange(5)[rows]},
        "constants": {"step": 7, "name": "run", "scale": torch.tensor(0.5), "size": torch.Size([9])},
    }


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (slice(1, 4), [1, 2, 3]),
        (slice(None, None, -2), [4, 2, 0]),
        ((4, -5, 4), [4, 0, 4]),
        (range(2), [0, 1]),
        (torch.tensor([2]), [2]),
        (torch.tensor([True, False, False, True, False]), [0, 3]),
        ([], []),
    ],
)
def test_select_rows(rows, expected):
    assert_same(unpack(pack(table([0, 1, 2, 3, 4])).select(rows=rows)), table(expected))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_select_keeps_bits(dtype):
    grid = noise(random.Random(0), dtype, (3, 9))
    assert_same(list(unpack(pack(grid).select(rows=[2, 0]))), [grid[2], grid[0]])


@pytest.mark.parametrize("rows", [[], [17], [-1, 0, 0, 5], list(range(29, 0, -1))])
def test_select_few_or_many_rows_of_any_rank(rows):
    shapes = {
        "0d": lambda i: (),
        "1d": lambda i: (i % 4,),
        "2d": lambda i: (i % 3, 2),
        "both": lambda i: (i, i % 5),
    }
    batch = {key: [torch.randn(shape(i)) for i in range(30)] for key, shape in shapes.items()}
    assert_same(unpack(pack(batch).select(rows=rows)), {key: [batch[key][i] for i in rows] for key in batch})


def test_select_holds_only_what_was_asked_for():
    packed = pack({"big": torch.zeros(100, 1000), "rows": [torch.zeros(1000)] * 100, 3: list(range(100))})
    assert len(packed.select(["rows", 3], rows=[7]).buffer) < 5000
    assert unpack(packed.select([3], rows=[7])) == {3: [7]}


def test_select_from_a_list_of_samples_and_from_a_pair():
    samples = pack([{"x": n, "y": str(n)} for n in range(4)])
    assert unpack(samples.select("y", rows=[3, 1])) == [{"y": "3"}, {"y": "1"}]
    assert unpack(pack(([1, 2, 3], ["a", "b", "c"])).select(rows=[2])) == ([3], ["c"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.select(["c"]), KeyError, r"no field 'c', only \['a', 'b'\]"),
        (lambda p: p.select(rows=[0]), ValueError, r"batch\['a'\] has 2, batch\['b'\] has 3"),
        (lambda p: p.select(["a"], rows=[2]), IndexError, "out of bounds"),
        (lambda p: p.select(["a"], rows=torch.ones(2, dtype=torch.uint8)), TypeError, "mask or indices"),
        (lambda p: p.select(["a"], rows=1), TypeError, "rows must be"),
        (lambda p: p.padded("c"), KeyError, "no field 'c'"),
        (lambda p: p.padded("a"), ValueError, "list of tensors"),
        (lambda p: p.jagged("b"), ValueError, "list of tensors"),
        (lambda _: pack(1).select(["a"]), ValueError, "only from a dict"),
        (lambda _: pack(1).select(rows=[0]), ValueError, "no rows"),
        (lambda _: pack({"a": [torch.eye(1), torch.eye(2)]}).jagged("a"), ValueError, "only one"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call(pack({"a": [1, 2], "b": torch.ones(3)}))


@pytest.mark.parametrize("lengths", [LENGTHS, [4], [2, 2], [0, 0], [5000, 0, 7]])
@pytest.mark.parametrize("trailing", [(), (3,), (2, 0)])
def test_padded_and_jagged_match_torch(lengths, trailing):
    rows = [torch.randn(length, *trailing) for length in lengths]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
    for batch, field in [
        ({"x": rows}, "x"),
        ({"x": nested}, "x"),
        ({"in": {4: tuple(rows)}}, ("in", 4)),
        ([{"x": row} for row in rows], "x"),
    ]:
        assert_same(pack(batch).padded(field, -1), pad_sequence(rows, batch_first=True, padding_value=-1))
        assert_same(pack(batch).jagged(field), nested)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e5m2, torch.complex128], ids=str)
def test_padded_keeps_the_dtype(dtype):
    rows = [torch.ones(2).to(dtype), torch.ones(1).to(dtype)]
    assert_same(pack({"x": rows}).padded("x"), torch.tensor([[1.0, 1], [1, 0]]).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [3, 20_000])  # torch.cat has several kernels
def test_rows_of_every_dtype_are_joined_along_any_axis(dtype, size):
    rows = [noise(random.Random(n), dtype, (2, size + n)) for n in range(2)]
    packed = pack({"x": rows})
    assert_same([unpack(packed)["x"], list(packed.jagged("x").unbind())], [rows, rows])


def test_fp4_is_padded_with_zeros():
    rows = [torch.full((n,), 0x21, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for n in (2, 1)]
    assert pack({"x": rows}).padded("x").view(torch.uint8).tolist() == [[0x21, 0x21], [0x21, 0]]
    with pytest.raises(ValueError, match="must be 0"):
        pack({"x": rows}).padded("x", 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_other_ragged_axes():
    images = [torch.randn(3, 2, 5), torch.randn(3, 4, 1)]
    assert_same(pack({"x": images}).padded("x", 9), torch.nested.nested_tensor(images).to_padded_tensor(9))
    nested = jagged(LENGTHS, axis=2)
    for column in (nested, list(nested.unbind())):
        assert_same(pack({"x": column}).jagged("x"), nested)
        assert_same(pack({"x": column}).padded("x"), pack({"x": jagged(LENGTHS)}).padded("x").transpose(1, 2))


def test_jagged_is_a_view_and_fields_combine():
    packed = pack({"a": [torch.ones(n) for n in LENGTHS], "b": [torch.ones(n) for n in LENGTHS]})
    packed.jagged("a").values().mul_(2)
    assert (packed.jagged("a") + packed.jagged("b")).values().tolist() == [3] * sum(LENGTHS)


def test_a_field_without_rows():
    packed = pack({"x": [torch.ones(2)]}).select(rows=[])
    assert packed.padded("x").shape == (0, 0)
    assert packed.jagged("x").size(0) == 0


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, -100), (torch.uint16, -1), (torch.int64, 0.5), (torch.bool, 2)]
)
def test_padding_that_the_dtype_cannot_hold(dtype, value):
    packed = pack({"tokens": [torch.ones(3, dtype=dtype), torch.ones(1, dtype=dtype)]})
    with pytest.raises(ValueError, match=f"padding value {value} does not fit"):
        packed.padded("tokens", value=value)
