"""Batches to test with, and a comparison that shares no code with the package."""

import dataclasses
import json
import random
import struct
from collections import OrderedDict

import numpy as np
import torch

DTYPES = [
    getattr(torch, name)
    for name in (  # noqa: SIM905
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 "
        "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
        "float4_e2m1fn_x2"
    ).split()
]
NUMPY_DTYPES = [
    *("?", "u1", "<i4", ">i4", "<f2", "<f8", "<c8", "<c16", "S3", "<M8[ms]", "V5"),
    [("id", "<i2"), ("box", "<f4", (2,))],
]
SCALARS = [
    *(None, True, False, 0, -1, 2**63, -(2**63), -(10**30), -0.0, 1.5, float("inf"), 1 - 2j, b"", b"\0\xff"),
    *("", "naïve ☃", "\ud800", np.float32(0.1), np.int64(3), np.bool_(True), np.str_("ab"), np.str_("")),
    struct.unpack("<d", b"\x01\x02\0\0\0\0\xf8\xff")[0],  # a NaN with a sign and a payload
]
KEYS = ["a", "b", "a.b", "a:lengths", "", "__metadata__", "\ud800", 0, 1, True, 1.0, None, b"k", (1, "x")]


def noise(rng, dtype, shape):
    """A tensor of random bits, NaNs of every payload included."""
    raw = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize + 16), np.uint8)
    tensor = torch.from_numpy(raw & (1 if dtype == torch.bool else 255))
    return tensor.view(dtype)[: int(np.prod(shape))].view(tuple(shape))


def jagged(lengths, axis=1):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    values = torch.arange(2.0 * sum(lengths)).view(-1, 2).movedim(0, axis - 1)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=axis)


def random_batch(seed):
    rng = random.Random(seed)
    return _random_maker(rng, 4)()


def _random_maker(rng, depth):
    """Return a function that makes similar values, as the rows of a real batch are."""
    kind = rng.choice(["tensor", "array", "scalar", "jagged"] + ["list", "dict", "any"] * depth)
    template = [rng.choice([None, None, 0, 1, 3]) for _ in range(rng.randrange(4))]

    def shape():
        return [rng.randrange(4) if size is None else size for size in template]

    if kind == "tensor":
        dtype = rng.choice(DTYPES)
        return lambda: noise(rng, dtype, shape())
    if kind == "array":
        dtype = np.dtype(rng.choice(NUMPY_DTYPES))
        return lambda: np.ndarray(shape(), dtype, bytearray(b & 1 for b in rng.randbytes(27 * 16))).T
    if kind == "scalar":
        choices = rng.sample(SCALARS, 2)
        return lambda: rng.choice(choices)
    if kind == "jagged":
        return lambda: jagged([rng.randrange(4) for _ in range(rng.randrange(1, 4))], rng.choice([1, 2]))
    makers = [_random_maker(rng, depth - 1) for _ in range(rng.randrange(1, 4))]
    if kind == "any":
        return lambda: rng.choice(makers)()
    if kind == "list":
        cls = rng.choice([list, list, tuple])
        return lambda: cls(makers[0]() for _ in range(rng.randrange(5)))
    keys, cls = rng.sample(KEYS, rng.randrange(4)), rng.choice([dict, dict, OrderedDict])
    return lambda: cls((key, make()) for key, make in zip(keys, makers, strict=False))


def fingerprint(value):
    """Plain data that is equal only for the same structure, types, dtypes, shapes and bits."""
    cls = type(value)
    if isinstance(value, torch.Tensor) and value.is_nested:
        ragged = [isinstance(size, torch.SymInt) for size in value.shape]
        return cls, value.dtype, ragged, value.offsets().dtype, fingerprint(list(value.unbind()))
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.numel(), dtype=value.dtype)
        dense.view(value.shape).copy_(value.detach())
        return cls, value.dtype, tuple(value.shape), dense.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        content = fingerprint(value.ravel().tolist()) if value.dtype.kind in "OT" else value.tobytes()
        return cls, value.dtype, value.shape, content
    if dataclasses.is_dataclass(value):
        return cls, [fingerprint(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return cls, [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return cls, [fingerprint(item) for item in value]
    return cls, struct.pack("dd", value.real, value.imag) if isinstance(value, float | complex) else value


def assert_same(actual, expected):
    assert fingerprint(actual) == fingerprint(expected)


def to_bytes(packed):
    return packed.buffer.numpy().tobytes()


def split_file(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_file(header, body=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body
