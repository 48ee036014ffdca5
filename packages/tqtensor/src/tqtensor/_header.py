"""Reads and checks the header of a safetensors file."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ._format import (
    FP4,
    MAX_AXES,
    MAX_HEADER_BYTES,
    METADATA,
    STRUCTURE_KEY,
    TORCH_DTYPES,
    VERSION_KEY,
    VERSIONS,
    FormatError,
    Node,
    is_size,
    member,
    require,
)


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    span: slice


class Header(NamedTuple):
    structure: Node
    entries: dict[str, Entry]


def read_header(read: Callable[[slice], bytes], size: int) -> Header:
    """Parse the header of a buffer of `size` bytes, and check that its entries tile the rest exactly."""
    if size < 8:
        raise FormatError(f"truncated buffer: it has only {size} bytes")
    opening = read(slice(0, 8))
    length = int.from_bytes(opening, "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(
            f"not a tqtensor or safetensors buffer: it starts with {opening!r}, so its header would "
            f"take {length} bytes, and the limit is {MAX_HEADER_BYTES}"
        )
    start = 8 + length
    if start > size:
        raise FormatError(f"truncated buffer: it has {size} bytes and its header alone needs {start}")

    return (_parse_remembered if length <= 1 << 18 else _parse)(read(slice(8, start)), size)


def _parse(text: bytes, size: int) -> Header:
    header, start = parse_object(text), 8 + len(text)
    metadata = {} if header.get(METADATA) is None else member(header, METADATA, dict)
    header.pop(METADATA, None)
    is_ours = VERSION_KEY in metadata or STRUCTURE_KEY in metadata
    if is_ours and member(metadata, VERSION_KEY, str) not in VERSIONS:
        raise FormatError(
            f"the buffer has format version {metadata[VERSION_KEY]:.20} and this release reads up to "
            f"{VERSIONS[-1]}; upgrade tqtensor"
        )

    entries = {name: _parse_entry(name, entry, start) for name, entry in header.items()}
    end = start
    for first, stop in sorted((entry.span.start, entry.span.stop) for entry in entries.values()):
        require(first == end, "its entries overlap or leave a gap")
        end = stop
    if end > size:
        raise FormatError(f"truncated buffer: it has {size} of {end} bytes")
    require(end == size, f"{size - end} bytes follow its last entry")

    if is_ours:
        return Header(parse_object(member(metadata, STRUCTURE_KEY, str)), entries)
    fields = [{"kind": "tensor", "values": name, "shape": entry.shape} for name, entry in entries.items()]
    return Header({"kind": "record", "keys": list(entries), "fields": fields}, entries)


# A stream of batches with fixed shapes repeats its header.
_parse_remembered = lru_cache(maxsize=4)(_parse)


def _parse_entry(name: str, entry: object, base: int) -> Entry:
    code, shape = member(entry, "dtype", str), member(entry, "shape", list)
    offsets = member(entry, "data_offsets", list)
    if len(shape) > MAX_AXES + 1 or len(offsets) != 2 or not all(map(is_size, shape + offsets)):
        raise FormatError(f"corrupt buffer: {name!r} has a bad shape or bad offsets")
    if code not in TORCH_DTYPES:
        raise FormatError(f"{name!r} has the unsupported dtype {code!r:.20}")
    if (dtype := TORCH_DTYPES[code]) is FP4:
        if not shape or shape[-1] % 2:
            raise FormatError(f"{name!r} has the shape {shape}, but PyTorch holds F4 values only in pairs")
        shape = [*shape[:-1], shape[-1] // 2]
    start, stop = offsets
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"corrupt buffer: {name!r} has the wrong size for its shape")
    return Entry(dtype, shape, slice(base + start, base + stop))


def parse_object(text: bytes | str) -> dict[str, Any]:
    try:
        value = json.loads(text.decode() if isinstance(text, bytes) else text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"corrupt buffer: its header is not valid JSON ({error})") from None
    require(isinstance(value, dict), "its header is not a JSON object")
    return value
