"""The constants of the byte format, which docs/tqtensor-format.md specifies."""

import re
from typing import Any, TypeVar

import numpy as np
import torch

VERSIONS = FIRST_VERSION, SECOND_VERSION = "1", "2"  # A buffer has the lowest that can hold it.
VERSION_KEY = "tqtensor.version"
STRUCTURE_KEY = "tqtensor.structure"
METADATA = "__metadata__"

ALIGNMENT = 64
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_DEPTH = 64
MAX_AXES = 64

Node = dict[str, Any]
DType = torch.dtype | np.dtype[Any]

FP4 = torch.float4_e2m1fn_x2  # PyTorch counts these in pairs along the last axis, and safetensors singly.
TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": FP4,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NUMPY_DTYPES = {
    "BOOL": "?",
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
}
DTYPE_CODES: dict[DType, str] = {
    **{dtype: code for code, dtype in TORCH_DTYPES.items()},
    **{np.dtype(name): code for code, name in _NUMPY_DTYPES.items()},
}
# Stored as bytes and named by the structure. safetensors has no code for the complex ones, and fp4 is like
# this only in buffers of version 1.
RAW_DTYPES = {"complex32": torch.complex32, "complex128": torch.complex128, "float4_e2m1fn_x2": FP4}
NUMBER_DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype("?"),
    "int": np.dtype("<i8"),
    "float": np.dtype("<f8"),
    "complex": np.dtype("<c16"),
}
INDEX = NUMBER_DTYPES["int"]
BYTE = np.dtype("u1")
SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple, "size": torch.Size}

_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")

T = TypeVar("T")


class FormatError(ValueError):
    """A buffer or file is truncated, corrupt, or written by a newer release."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"corrupt buffer: {problem}")


def member(node: object, key: str, kind: type[T]) -> T:
    """Return a member of a JSON object that came from a buffer, checking its type."""
    value = node.get(key) if isinstance(node, dict) else None
    if type(value) is not kind:
        raise FormatError(f"corrupt buffer: {key!r} is missing or is not of type {kind.__name__}")
    return value


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def has_surrogate_pair(texts: list[str]) -> bool:
    """Whether JSON would read two lone surrogates in one of these as a single character."""
    joined = " ".join(texts)
    return not joined.isascii() and bool(_SURROGATE_PAIR.search(joined))
