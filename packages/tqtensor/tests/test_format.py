"""The byte format: the golden file, the safetensors library, and damaged buffers."""

import contextlib
import hashlib
import json
import random
import tracemalloc
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from batches import DTYPES, assert_same, jagged, join_file, noise, random_batch, split_file, to_bytes

from tqtensor import FormatError, Packed, load, pack, register, unpack

DATA = Path(__file__).parent / "data"
GOLDEN = DATA / "version-1.safetensors"
FP4 = torch.float4_e2m1fn_x2
HAS_STRINGS = np.__version__ >= "2"


class Point(NamedTuple):
    x: int
    y: float


register(Point, name="golden.Point")


def golden_batch():
    """What the golden file holds. Neither may ever change: a new version gets a new file."""
    ramp = torch.arange(48, dtype=torch.uint8)
    return {
        "dtypes": {
            str(dtype)[6:]: (ramp % 2 if dtype == torch.bool else ramp).view(dtype) for dtype in DTYPES
        },
        "tokens": [torch.arange(3), torch.arange(0), torch.arange(2)],
        "images": [ramp[:6].view(1, 2, 3), ramp[:4].view(1, 4, 1)],
        "scores": [torch.tensor(0.5), torch.tensor(-1.0)],
        "jagged": jagged([2, 1], axis=2),
        "arrays": [np.arange(4, dtype=">i2").reshape(2, 2), np.array(["ab"], "<U2"), np.float16(2)],
        "struct": np.array([(1, [2, 3])], [("id", "<i2"), ("box", "<f4", (2,))]),
        "objects": np.array([["a", None]], dtype=object),
        "mixed": [None, True, -3, 1.5, 2j, "é", b"\xff", None, "text", {}, {}],
        "big": [-(2**70), 1],
        "samples": [{"ids": [1, 2], "at": Point(1, 2.0)}, {"ids": [], "at": Point(3, 4.0)}],
        "keys": OrderedDict({1: (), (2, "b"): torch.Size([4, 5])}),
    }


def test_the_golden_file_still_opens():
    assert_same(load(GOLDEN), golden_batch())


def test_a_batch_that_needs_nothing_new_keeps_the_bytes_of_the_first_release():
    batch = golden_batch()
    del batch["dtypes"]["float4_e2m1fn_x2"]
    digest = hashlib.sha256(to_bytes(pack(batch))).hexdigest()
    assert digest == "44cc18bc02a5afabe59a50c4841c89ca36ae13c3b73b53a2885b744b546e3303"


def fp4_batch():
    pairs = torch.arange(6, dtype=torch.uint8).view(FP4)
    return {"grid": pairs.view(2, 3), "pair": pairs[0], "rows": [pairs[:1], pairs[1:]], "none": pairs[:0]}


def test_fp4_from_the_first_release_opens():
    assert_same(load(DATA / "version-1-fp4.safetensors"), fp4_batch())


def second_golden_batch():
    """What version 2 adds. Neither this nor its file may ever change."""
    return fp4_batch() | {"text": np.array([["é", None]], np.dtypes.StringDType(na_object=None))}


@pytest.mark.skipif(not HAS_STRINGS, reason="needs NumPy 2")
def test_the_golden_file_of_version_2():
    assert_same(load(DATA / "version-2.safetensors"), second_golden_batch())
    assert to_bytes(pack(second_golden_batch())) == (DATA / "version-2.safetensors").read_bytes()
    for value in second_golden_batch().values():
        assert split_file(to_bytes(pack(value)))[0]["__metadata__"]["tqtensor.version"] == "2"


@pytest.mark.skipif(HAS_STRINGS, reason="needs NumPy 1")
def test_strings_name_the_numpy_that_they_need():
    with pytest.raises(FormatError, match="NumPy 2"):
        load(DATA / "version-2.safetensors")


def test_safetensors_accepts_every_buffer():
    for batch in [golden_batch(), *map(random_batch, range(150))]:
        safetensors.deserialize(to_bytes(pack(batch)))


def test_safetensors_sees_fields_under_their_names():
    with safetensors.safe_open(GOLDEN, "pt") as file:
        assert file.metadata()["tqtensor.version"] == "1"
        assert file.get_tensor("tokens").tolist() == [0, 1, 2, 0, 1]
        assert file.get_tensor("tokens:lengths").tolist() == [3, 0, 2]
        assert file.get_tensor("samples.at.y").tolist() == [2, 4]


def test_flat_dicts_travel_both_ways(tmp_path):
    rng = random.Random(0)
    dtypes = [dtype for dtype in DTYPES if dtype not in (torch.complex32, torch.complex128)]
    flat = {
        f"{dtype}.{shape}": noise(rng, dtype, shape) for dtype in dtypes for shape in [(), (3, 5), (0, 2)]
    }
    del flat[f"{FP4}.()"]  # safetensors has no axis to count the two values on
    (ours := tmp_path / "ours").write_bytes(to_bytes(pack(flat)))
    assert_same(sorted(safetensors.torch.load_file(ours).items()), sorted(flat.items()))

    for metadata in (None, {"format": "pt"}):
        safetensors.torch.save_file(flat, theirs := tmp_path / f"theirs-{bool(metadata)}", metadata)
        assert_same(sorted(load(theirs).items()), sorted(flat.items()))
    assert unpack(safetensors.torch.save({})) == {}


def test_a_buffer_survives_being_rewritten_by_safetensors():
    with safetensors.safe_open(GOLDEN, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        assert_same(unpack(safetensors.torch.save(tensors, file.metadata())), golden_batch())


def test_every_truncation_and_any_excess_is_refused():
    data = to_bytes(pack({"x": [torch.ones(2), torch.ones(1)]}))
    for size in range(len(data)):
        with pytest.raises(FormatError, match="truncated"):
            unpack(data[:size])
    with pytest.raises(FormatError, match="1 bytes follow"):
        unpack(data + b"\0")


def forge(structure, version="1", **arrays):
    metadata = {"tqtensor.version": version, "tqtensor.structure": json.dumps(structure)}
    return safetensors.torch.save({name: torch.tensor(array) for name, array in arrays.items()}, metadata)


def repeated(items, count):
    return {"kind": "list", "lengths": count, "items": items}


def nested(depth):
    return repeated(nested(depth - 1), 1) if depth else {"kind": "none"}


INTS = {"kind": "int", "values": "v"}
RAGGED = {"kind": "tensor", "values": "v", "shape": [None, None], "lengths": "n"}
REFUSED = {
    "upgrade tqtensor": forge({"kind": "none"}, version="3"),
    "the limit is": (2**40).to_bytes(8, "little") + b"{}",
    "not valid JSON": (10**5).to_bytes(8, "little") + b"[" * 10**5,
    "more than 64 deep": forge(nested(65)),
    "more rows than it has bytes": forge(repeated({"kind": "none"}, 2**40)),
    "'filler' is missing": forge(repeated({"kind": "record", "keys": [], "fields": []}, 50)),
    "bad shape": forge(repeated({"kind": "tensor", "values": "v", "shape": [0]}, 50), v=[]),
    "out of range": forge(RAGGED, v=[], n=[2**32, 2**32]),
    "used twice": forge({"kind": "record", "keys": ["a", "b"], "fields": [INTS, INTS]}, v=[1]),
    "keys do not match": forge({"kind": "record", "keys": ["a", "a"], "fields": [INTS, INTS]}, v=[1]),
    "wrong dtype": forge(INTS, v=[1.0, 2.0]),
    "forbidden dtype": forge({"kind": "array", "values": "v", "shape": [1], "dtype": "O"}, v=[1]),
    "not Unicode": forge(
        {"kind": "scalar", "values": "v", "shape": [], "dtype": "<U2"}, v=np.full(8, 255, "u1")
    ),
    "unknown kind": forge({"kind": "pickle"}),
    "leave a gap": join_file({"a": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}}, b"ab"),
    "unsupported dtype": join_file({"a": {"dtype": "F6_E2M3", "shape": [0], "data_offsets": [0, 0]}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_buffers_are_refused_without_allocating(message):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=message):
            unpack(REFUSED[message])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_writer_keeps_to_the_header_limit():
    with pytest.raises(ValueError, match="the limit is 100000000"):
        pack({"\0" * 15_000_000: None})


def slots(value):
    """Every place in some JSON that holds a value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def mutate(rng, data):
    header, body = split_file(data)
    if rng.random() < 0.3:
        damaged = bytearray(data)
        damaged[rng.randrange(rng.choice([0, len(data) - len(body) - 1]), len(data))] = rng.randrange(256)
        return damaged
    structure = json.loads(header["__metadata__"]["tqtensor.structure"])
    places = list(slots(structure if rng.random() < 0.8 else header))
    odd = [None, True, -1, 0, 2, 2**31, 2**62, 2**64, 1.5, "", [], {}, [None], [[]], [0, 2**62, 2**62]]
    (target, key), (other, other_key) = rng.choices(places, k=2)
    before = header.get("__metadata__")
    target[key] = json.loads(json.dumps(rng.choice([rng.choice(odd), other[other_key]])))
    before["tqtensor.structure"] = json.dumps(structure)
    return join_file(header, body)


@pytest.mark.parametrize("seed", range(4))
def test_mutated_buffers_open_or_raise_format_error(seed):
    rng = random.Random(seed)
    values = [*golden_batch().values(), torch.nn.Linear(1, 1).state_dict()]
    values += second_golden_batch().values() if HAS_STRINGS else []
    buffers = [to_bytes(pack({"x": value})) for value in values]
    for _ in range(1000):
        with contextlib.suppress(FormatError):
            unpack(Packed(mutate(rng, rng.choice(buffers))))
