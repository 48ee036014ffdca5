import enum
import mmap
import pickle
import random
import re
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from batches import DTYPES, KEYS, SCALARS, assert_same, jagged, noise, random_batch, split_file, to_bytes

from tqtensor import Packed, pack, unpack
from tqtensor._segments import _available_bytes


def assert_round_trip(batch):
    assert_same(unpack(pack(batch)), batch)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_batches(first):
    for seed in range(first, first + 100):
        assert_round_trip(random_batch(seed))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_layout(dtype):
    grid = noise(random.Random(0), dtype, (6, 40))
    views = [
        grid,
        grid.T,
        grid[::2, 3:],
        grid[0, 0],
        grid[:0],
        grid[:, :0],
        grid[:1].expand(3, 40),
        grid[:, 1],
    ]
    assert_round_trip({"apart": dict(enumerate(views)), "mixed": views, "twice": [[v, v] for v in views]})


@pytest.mark.parametrize("trailing", [(), (3,)])
def test_many_short_rows_among_empty_and_long_ones(trailing):
    lengths = [0, 60_000, 0, *random.Random(0).choices(range(200), k=700), 50_000, 0]
    assert_round_trip([torch.randn(length, *trailing) for length in lengths])


def test_lazy_conjugates_negations_and_memory_formats():
    z = torch.randn(4, 3, dtype=torch.complex64)
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for view in (z.conj(), z.conj().imag, image):
        assert_round_trip({"one": view, "many": [view, view[:1]]})


def test_scalars_and_keys():
    for value in SCALARS:
        assert_round_trip(value)
        assert_round_trip([value] * 3)
    assert_round_trip([SCALARS, [{key: 1} for key in KEYS], dict.fromkeys(KEYS, torch.ones(2))])
    assert_round_trip([[], (), {}, {}, torch.Size([2, 3]), [[]], [None, None]])


def test_two_lone_surrogates_are_not_one_character():
    lone = chr(0xD83D) + chr(0xDE00)
    assert_round_trip({lone: lone, "😀": "😀"})
    assert_round_trip([{lone: 1}, {"😀": 2}])


@pytest.mark.skipif(np.__version__ < "2", reason="needs NumPy 2")
@pytest.mark.parametrize(
    "options", [{}, {"coerce": False}, {"na_object": None}, {"na_object": np.nan}, {"na_object": "?"}]
)
def test_strings_of_any_length(options):
    dtype = np.dtypes.StringDType(**options)
    grid = np.array([["", "nul\0"], ["☃" * 300, options.get("na_object", "nan")]], dtype)
    assert_round_trip({"one": grid, "many": [grid.T, grid[:0], grid[1, 1, ...], grid.astype(object)]})
    assert_same(unpack(pack(grid).select(rows=[1])), grid[1:])


def test_arrays():
    objects = np.array([["a", None], [{"x": 1}, 2.5]], dtype=object)
    padded_fields = np.zeros(2, np.dtype([("a", "u1"), ("b", "<f8")], align=True))
    assert_round_trip(
        [objects, objects.T[0], np.empty((0, 2), object), np.array(["é", "abc"]), padded_fields]
    )


def test_jagged_slices_and_holes_pack_only_their_rows():
    values = torch.arange(100_000)
    holes = torch.nested.nested_tensor_from_jagged(
        values, torch.tensor([5, 900, 100_000], dtype=torch.int32), torch.tensor([2, 3], dtype=torch.int32)
    )
    for batch in (holes, values[500:503]):
        assert_round_trip(batch)
        assert len(pack(batch).buffer) < 1000


def test_jagged_fields_still_combine_and_pad():
    batch = unpack(pack({"a": jagged([1, 3]), "b": jagged([1, 3])}))
    assert (batch["a"] + batch["b"]).to_padded_tensor(0).shape == (2, 3, 2)


def test_gradients_are_left_behind():
    weight = torch.nn.Parameter(torch.randn(3))
    assert_same(unpack(pack([weight, weight * 2])), [weight.data, weight.data * 2])
    assert not unpack(pack(weight)).requires_grad


def test_writing_to_one_field_does_not_break_backward_through_another():
    batch = unpack(pack({"x": torch.ones(3), "y": torch.ones(3)}))
    loss = (batch["x"] * torch.ones(3, requires_grad=True)).sum()
    batch["y"].zero_()
    loss.backward()


def test_the_header_does_not_grow_with_the_rows():
    def header_size(count):
        rows = [
            {"ids": torch.arange(n % 9), "text": "x" * n, "pair": (n, [0.5] * (n % 3)), "note": n % 2 or None}
            for n in range(count)
        ]
        return int.from_bytes(to_bytes(pack(rows))[:8], "little")

    assert header_size(3000) < header_size(10) + 256 < 2500


def test_entries_are_aligned():
    batch = {str(dtype): noise(random.Random(0), dtype, (3,)) for dtype in DTYPES} | {"round": torch.ones(16)}
    packed = pack(batch)
    unpacked = unpack(packed)
    assert all(0 < t.data_ptr() - packed.buffer.data_ptr() < len(packed.buffer) for t in unpacked.values())
    assert unpacked["round"].data_ptr() % 64 == 0


def test_writable_sources_are_shared():
    packed = pack([torch.zeros(2), torch.zeros(1)])
    data = bytearray(to_bytes(packed))
    for source in (packed, packed.buffer, packed.buffer.numpy(), data, memoryview(data)):
        unpack(source)[1].fill_(mark := id(source) % 1000)
        assert unpack(source)[1].item() == mark


def test_read_only_sources_are_never_written(tmp_path):
    data = to_bytes(pack({"t": torch.zeros(2), "a": np.zeros(2)}))
    (path := tmp_path / "batch").write_bytes(data)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        for source in (data, mapped):
            batch = unpack(source)
            batch["t"] += 1
            batch["a"] += 1
            assert bytes(source) == path.read_bytes() == data


def test_misaligned_sources():
    batch = {"x": torch.randn(5, dtype=torch.complex128), "rows": [torch.arange(2), torch.arange(3)]}
    shifted = bytearray(b"\0" + to_bytes(pack(batch)))
    assert_same(unpack(memoryview(shifted)[1:]), batch)
    assert_same(unpack(torch.frombuffer(shifted, dtype=torch.uint8)[1:]), batch)


def test_packed_pickles():
    assert_same(unpack(pickle.loads(pickle.dumps(pack(random_batch(1))))), random_batch(1))


def test_out_is_reused_and_leaks_nothing():
    out = torch.full((1 << 20,), 255, dtype=torch.uint8)
    for seed in range(20):
        packed = pack(random_batch(seed), out=out)
        assert packed.buffer.data_ptr() == out.data_ptr()
        assert to_bytes(packed) == to_bytes(pack(random_batch(seed)))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(10, dtype=torch.uint8), r"holds 10 bytes, but the batch needs \d+"),
        (torch.zeros(1000), "uint8"),
        (torch.zeros(2000, dtype=torch.uint8)[::2], "contiguous"),
        (torch.zeros(1000, dtype=torch.uint8)[1:], "multiple of 16"),
    ],
)
def test_a_bad_out_is_left_untouched(out, message):
    with pytest.raises(ValueError, match=message):
        pack(torch.ones(3), out=out)
    assert not out.any()


@pytest.mark.parametrize("value", [torch.arange(4), np.arange(4)])
def test_packing_a_batch_over_itself_is_refused(value):
    out = pack(torch.empty(8192, dtype=torch.uint8)).buffer
    batch = unpack(pack({"x": value}, out=out))
    with pytest.raises(ValueError, match="shares memory with 'x'"):
        pack(batch, out=out)
    assert_same(unpack(pack(batch, out=out[4096:])), {"x": value})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        object,
        set,
        defaultdict,
        lambda: enum.IntEnum("Colour", "red").red,
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.empty(2, dtype=torch.bits8),
        lambda: torch.nested.nested_tensor([torch.ones(2)]),
        lambda: torch.ones(2).as_subclass(type("Custom", (torch.Tensor,), {})),
        lambda: np.ma.array([1]),
        lambda: np.zeros(1, [("a", object)]),
        lambda: np.bytes_(b"NumPy would strip this\0"),
        lambda: {frozenset(): 1},
    ],
)
def test_unsupported_values_are_named_by_their_path(make):
    rows = [{"x": [torch.ones(2)]}, None, {"x": []}, {"x": [torch.ones(2), make()]}]
    with pytest.raises(TypeError, match=re.escape("batch['rows'][3]['x'][1]:")):
        pack({"rows": rows})


def test_nesting_limit():
    batch = 1
    for level in range(64):
        batch = [batch, None] if level % 2 else {"k": batch}
    assert_round_trip(batch)
    with pytest.raises(ValueError, match="more than 64 deep"):
        pack([batch])


def test_cycles_are_refused_and_sharing_is_not():
    shared = [1]
    assert_round_trip([shared, [shared, [shared]]])
    loop = []
    loop += [{"back": loop}] * 10_000
    with pytest.raises(ValueError, match="contains itself"):
        pack(loop)


def test_unpack_names_what_it_cannot_read():
    with pytest.raises(TypeError, match="not str"):
        unpack("batch.safetensors")
    with pytest.raises(ValueError, match="uint8"):
        Packed(torch.zeros(8))


def has_memory(size):
    return sys.platform == "linux" and _available_bytes() >= size


@pytest.mark.skipif(not has_memory(6 << 30), reason="needs 6 GiB of free memory")
def test_packing_beyond_4_gib():
    row = torch.ones(1, dtype=torch.uint8).expand(2**31 + 1)
    packed = pack({"rows": [row, row], "last": "x"})
    batch = unpack(packed)
    assert (len(batch["rows"][1]), batch["rows"][1][-1], batch["last"]) == (2**31 + 1, 1, "x")
    assert split_file(packed.buffer[:4096].numpy().tobytes())[0]["last"]["data_offsets"][0] > 2**32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda():
    for seed in range(30):
        packed = pack(random_batch(seed)).pin_memory()
        assert packed.buffer.is_pinned()
        moved = packed.to("cuda", non_blocking=True)
        assert_same(unpack(pack(unpack(moved)).to("cpu")), random_batch(seed))
    rows = pack({"x": [torch.ones(2, device="cuda"), torch.ones(1, device="cuda")]})
    assert rows.padded("x").is_cuda
    assert rows.jagged("x").is_cuda


def test_autograd_notices_a_reused_buffer():
    def loss_on(slot):
        batch = unpack(pack({"x": [torch.ones(4), torch.ones(2)]}, out=slot))
        return (batch["x"][0] * weight).sum()

    weight, slots = torch.ones(4, requires_grad=True), pack(bytes(8192)).buffer
    first, second = slots[:4096], slots[4096:]
    overwritten, untouched = loss_on(first), loss_on(second)
    pack({"x": [torch.zeros(4), torch.zeros(2)]}, out=first)
    untouched.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwritten.backward()
