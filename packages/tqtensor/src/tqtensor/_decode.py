"""Turns a structure and its entries back into a batch, trusting neither."""

import math
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._devices import upload
from ._format import (
    BYTE,
    DTYPE_CODES,
    INDEX,
    MAX_AXES,
    MAX_DEPTH,
    NUMBER_DTYPES,
    RAW_DTYPES,
    SEQUENCES,
    TORCH_DTYPES,
    FormatError,
    Node,
    is_size,
    member,
    require,
)
from ._header import Entry, Header, parse_object
from ._ragged import Column, Sizes, make_jagged, offsets_of
from ._records import Record, has_fixed_fields, pick
from ._views import Cutter

_BLOBS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": lambda blob: blob.decode(errors="surrogatepass"),
    "bigint": lambda blob: int.from_bytes(blob, "little", signed=True),
}
_MAX_ELEMENTS = 2**58  # times the largest item size, still within int64


class Decoder:
    """One pass over a buffer.

    Every row must be backed by bytes that no other row uses, and is checked before anything is made of it.
    That keeps memory in proportion to the buffer.
    """

    def __init__(
        self, cutter: Cutter, header: Header, offsets: dict[Any, Tensor], build: Callable[[Record], Any]
    ) -> None:
        self.unread = dict(header.entries)
        self.offsets = offsets
        self.build = build
        self._cutter = cutter
        self._is_in_tuple = False

    def column(self, node: Node, count: int, depth: int = 0) -> list[Any]:
        kind = member(node, "kind", str)
        if kind == "tensor":
            if count == 1:
                return [self.tensor(node)]
            return self.apart(node, count) if self._is_in_tuple else self.tensors(node, count).rows()
        if kind in NUMBER_DTYPES:
            return self.array(node, "values", NUMBER_DTYPES[kind], count).tolist()
        if kind in _BLOBS:
            return self.blobs(node, count, kind)
        if kind == "array":
            return self.arrays(node, count)
        if kind == "scalar":
            require(node.get("shape") == [], "a scalar has axes")
            return [array[()] for array in self.arrays(node, count)]
        if kind == "jagged":
            return self.jagged(node, count)
        if kind == "mixed":
            return self.mixed(node, count, depth)
        if kind == "none":
            self.filler(node, count)
            return [None] * count
        require(depth < MAX_DEPTH, f"it is nested more than {MAX_DEPTH} deep")
        if kind == "record":
            return self.records(node, count, depth + 1)
        if kind == "objects":
            return self.objects(node, count, depth + 1, np.dtype(object))
        if kind == "strings":
            return self.objects(node, count, depth + 1, self.string_dtype(node, depth))
        require(kind in SEQUENCES, f"it holds the unknown kind {kind!r:.20}")
        return self.sequences(node, count, depth + 1, SEQUENCES[kind])

    def mixed(self, node: Node, count: int, depth: int) -> list[Any]:
        tags, variants = self.array(node, "tags", INDEX, count), member(node, "variants", list)
        require(((tags >= 0) & (tags < len(variants))).all(), "a tag names no variant")
        require(all(member(variant, "kind", str) != "mixed" for variant in variants), "a variant is mixed")
        counts = np.bincount(tags, minlength=len(variants)).tolist()
        columns = [iter(self.column(*variant, depth)) for variant in zip(variants, counts, strict=True)]
        return [next(columns[tag]) for tag in tags.tolist()]

    def sequences(self, node: Node, count: int, depth: int, cls: type[Any]) -> list[Any]:
        bounds = self.bounds(node, count)
        # A tuple's items are fields, such as inputs and targets, though like ones are stored as a column.
        was_in_tuple, self._is_in_tuple = self._is_in_tuple, self._is_in_tuple or cls is tuple
        items = self.column(member(node, "items", dict), bounds[-1], depth)
        self._is_in_tuple = was_in_tuple
        require(
            cls is not torch.Size or all(type(item) is int for item in items), "a size holds a non-integer"
        )
        return [cls(items[start:stop]) for start, stop in pairwise(bounds)]

    def objects(self, node: Node, count: int, depth: int, dtype: np.dtype[Any]) -> list[Any]:
        rows = self.sequences(node, count, depth, list)
        shapes = self.sequences(member(node, "shapes", dict), count, depth, tuple)
        try:
            arrays = [np.fromiter(row, object).reshape(to) for row, to in zip(rows, shapes, strict=True)]
            return [array.astype(dtype, copy=False) for array in arrays]
        except (OverflowError, TypeError, ValueError) as error:
            raise FormatError(f"corrupt buffer: an array has a bad shape or bad items ({error})") from None

    def string_dtype(self, node: Node, depth: int) -> np.dtype[Any]:
        if not hasattr(np.dtypes, "StringDType"):
            raise FormatError("the buffer holds an array of StringDType, which needs NumPy 2")
        options = member(node, "options", dict)
        require(options.get("kind") == "record", "an array of strings has bad options")
        try:
            return np.dtypes.StringDType(**self.column(options, 1, depth)[0])
        except (RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"corrupt buffer: an array of strings has bad options ({error})") from None

    def records(
        self, node: Node, count: int, depth: int, only: list[Any] | None = None, uncut: bool = False
    ) -> list[Any]:
        """Decode records, or `only` some of their fields. `uncut` is for one record: see `uncut_list`."""
        keys, fields = self.keys(node, depth), node["fields"]
        if not fields:
            self.filler(node, count)
        if only is not None:
            keys, fields = only, pick(dict(zip(keys, fields, strict=True)), only)
        columns = [(uncut and self.uncut_list(field)) or self.column(field, count, depth) for field in fields]
        rows = zip(*columns, strict=True) if columns else [()] * count
        dicts = [dict(zip(keys, row, strict=True)) for row in rows]
        name = member(node, "type", str) if "type" in node else None
        if name is None or (only is not None and has_fixed_fields(name)):
            return dicts
        attributes = parse_object(member(node, "attributes", str)) if "attributes" in node else {}
        if "state" in node:
            states = self.column(node["state"], count, depth)
        else:
            states = [attributes.get(str(row)) for row in range(count)] if attributes else [None] * count
        return [self.build(Record(name, *parts)) for parts in zip(dicts, states, strict=True)]

    def uncut_list(self, node: Node) -> list[Column]:
        """One list of tensors as a `Column`, for a caller who wants few rows. Empty for other kinds."""
        items = member(node, "items", dict) if member(node, "kind", str) == "list" else {}
        return [self.tensors(items, self.bounds(node, 1)[-1])] if items.get("kind") == "tensor" else []

    def find(self, node: Node, path: tuple[Any, ...]) -> tuple[Node, int | None]:
        """Follow keys to a field. Also return its number of rows if a list on the way gave it any."""
        count, keys = None, list(path)
        while True:
            kind = member(node, "kind", str)
            if kind in ("list", "tuple") and count is None:
                count, node = self.bounds(node, 1)[-1], member(node, "items", dict)
            elif kind == "record" and keys:
                fields = dict(zip(self.keys(node, 1), node["fields"], strict=True))
                [node] = pick(fields, [keys.pop(0)])
            elif keys and count != 0:
                raise KeyError(f"the batch has no field {keys[0]!r}: it has {kind} values there")
            else:
                return node, count

    def keys(self, node: Node, depth: int) -> list[Any]:
        count = len(member(node, "fields", list))
        keys = node.get("keys")
        if not isinstance(keys, list):
            keys = self.column(member(node, "keys", dict), count, depth)
        try:
            distinct = len(set(keys))
        except TypeError:
            distinct = -1
        require(distinct == len(keys) == count, "a record's keys do not match its fields")
        return keys

    def blobs(self, node: Node, count: int, kind: str) -> list[Any]:
        bounds, convert = self.bounds(node, count), _BLOBS[kind]
        data = self.array(node, "values", BYTE, bounds[-1]).tobytes()
        if kind == "str" and data.isascii():
            text = data.decode()
            return [text[start:stop] for start, stop in pairwise(bounds)]
        try:
            return [convert(data[start:stop]) for start, stop in pairwise(bounds)]
        except UnicodeDecodeError:
            raise FormatError("corrupt buffer: a string is not UTF-8") from None

    def tensor(self, node: Node) -> Tensor:
        """One tensor. Most lie just as their entry says, and the header's checks cover those."""
        name = node.get("values")
        entry = self.unread.get(name) if type(name) is str else None
        if (
            entry is None
            or "dtype" in node
            or entry.shape != node.get("shape")
            or len(entry.shape) > MAX_AXES
            or entry.span.start == entry.span.stop
        ):
            return self.apart(node, 1)[0]
        del self.unread[node["values"]]
        return self._cutter.tensor(entry.span.start, entry.dtype, entry.shape)

    def tensors(self, node: Node, count: int) -> Column:
        start, dtype, shapes, size = self.locate(node, count)
        return Column(self._cutter.tensor(start, dtype, [size]), shapes)

    def apart(self, node: Node, count: int) -> list[Tensor]:
        """The rows of a column, each with a storage of its own."""
        start, dtype, shapes, _ = self.locate(node, count)
        starts = (start + offsets_of(shapes.prod(1))[:-1] * dtype.itemsize).tolist()
        return [self._cutter.tensor(at, dtype, to) for at, to in zip(starts, shapes.tolist(), strict=True)]

    def locate(self, node: Node, count: int) -> tuple[int, torch.dtype, Sizes, int]:
        """Return where a column of tensors starts, its dtype, its rows' shapes and its number of elements."""
        require(count, "a column of tensors has no rows")
        shapes, size = self.shapes(node, count)
        if "dtype" not in node:
            entry = self.entry(node, "values", None, size)
            return entry.span.start, entry.dtype, shapes, size
        name = member(node, "dtype", str)
        require(name in RAW_DTYPES, "a tensor has an unknown dtype")
        entry = self.entry(node, "values", BYTE, size * RAW_DTYPES[name].itemsize)
        return entry.span.start, RAW_DTYPES[name], shapes, size

    def arrays(self, node: Node, count: int) -> list[Any]:
        try:
            dtype = np.lib.format.descr_to_dtype(node["dtype"])
        except (LookupError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError):
            raise FormatError("corrupt buffer: an array has an unknown dtype") from None
        require(dtype.itemsize and not dtype.hasobject and not dtype.shape, "an array has a forbidden dtype")
        shapes, size = self.shapes(node, count)
        values = self.array(node, "values", dtype, size)
        if dtype.kind == "U":  # NumPy would make broken Python strings of them
            code_points = values.view(f"{dtype.byteorder}u4")
            require(code_points.max(initial=0) <= sys.maxunicode, "a NumPy string is not Unicode")
        spans = pairwise(offsets_of(shapes.prod(1)).tolist())
        try:
            return [values[a:b].reshape(shape) for (a, b), shape in zip(spans, shapes.tolist(), strict=True)]
        except ValueError as error:
            raise FormatError(f"corrupt buffer: an array has a bad shape ({error})") from None

    def shapes(self, node: Node, count: int) -> tuple[Sizes, int]:
        """Return the shape of each row, and the number of elements in all of them."""
        shape = member(node, "shape", list)
        ragged = [axis for axis, size in enumerate(shape) if size is None]
        fixed = [1 if size is None else size for size in shape]
        require(len(shape) <= MAX_AXES and all(map(is_size, fixed)), "a tensor has a bad shape")
        # Empty tensors count too, because their strides overflow all the same.
        room = _MAX_ELEMENTS // math.prod(size or 1 for size in fixed)
        if not ragged:
            require(room and (count == 1 or not shape), "a tensor has a bad shape")
            return np.array(fixed, INDEX).reshape(count, len(shape)), count * math.prod(fixed)
        lengths = self.array(node, "lengths", INDEX, count * len(ragged)).reshape(count, len(ragged))
        bits = np.log2(np.maximum(lengths, 1)).sum(1).max(initial=0)
        require(lengths.min(initial=0) >= 0 and bits < 62, "a length is out of range")
        require(np.maximum(lengths, 1).prod(1).sum(dtype=float) <= room, "a length is out of range")
        shapes = np.empty((count, len(shape)), INDEX)
        shapes[:], shapes[:, ragged] = fixed, lengths
        return shapes, int(shapes.prod(1).sum())

    def jagged(self, node: Node, count: int) -> list[Tensor]:
        axis = member(node, "axis", int)
        all_values = self.apart(member(node, "values", dict), count)
        tensors = []
        for values, bounds in zip(
            all_values, self.jagged_offsets(member(node, "offsets", dict), count), strict=True
        ):
            require(0 < axis <= values.ndim, "a jagged tensor has no such axis")
            require(
                len(bounds) and bounds[0] == 0 and (bounds[1:] >= bounds[:-1]).all(), "bad jagged offsets"
            )
            require(bounds[-1] == values.shape[axis - 1], "jagged offsets do not match their values")
            tensors.append(self.make_jagged(values, bounds, axis))
        return tensors

    def jagged_offsets(self, node: Node, count: int) -> list[Sizes]:
        """A column of tensors, read on the host."""
        start, dtype, shapes, size = self.locate(node, count)
        require(dtype in (torch.int32, torch.int64) and shapes.shape[1] == 1, "bad jagged offsets")
        flat = self._cutter.array(slice(start, start + size * dtype.itemsize)).view(f"<i{dtype.itemsize}")
        return [flat[a:b].copy() for a, b in pairwise(offsets_of(shapes[:, 0]).tolist())]

    def make_jagged(self, values: Tensor, bounds: Sizes, axis: int) -> Tensor:
        # PyTorch combines two jagged tensors only if their offsets are the same object.
        key = bounds.dtype, bounds.tobytes()
        if key not in self.offsets:
            self.offsets[key] = upload(bounds.copy(), values.device)
        return make_jagged(values, self.offsets[key], axis, bounds, self._cutter.is_private)

    def bounds(self, node: Node, count: int) -> list[int]:
        """Return where each row starts, and where the last one ends."""
        if count == 1 and is_size(node.get("lengths")):
            lengths = np.array([node["lengths"]], INDEX)
        else:
            lengths = self.array(node, "lengths", INDEX, count)
        require(lengths.min(initial=0) >= 0, "a length is negative")
        require(lengths.sum(dtype=float) <= len(self._cutter.buffer), "it claims more rows than it has bytes")
        return offsets_of(lengths).tolist()

    def filler(self, node: Node, count: int) -> None:
        if count > 1:
            self.entry(node, "filler", BYTE, count)

    def array(self, node: Node, key: str, dtype: np.dtype[Any], size: int) -> np.ndarray[Any, Any]:
        return self._cutter.array(self.entry(node, key, dtype, size).span).view(dtype)

    def entry(self, node: Node, key: str, dtype: np.dtype[Any] | None, size: int) -> Entry:
        """Claim the entry that `node[key]` names, which must hold `size` elements."""
        name = member(node, key, str)
        require(name in self.unread, f"the entry {name!r} is missing or used twice")
        entry = self.unread.pop(name)
        if dtype is not None:
            require(
                entry.dtype == TORCH_DTYPES[DTYPE_CODES.get(dtype, "U8")], f"{name!r} has the wrong dtype"
            )
        itemsize = (entry.dtype if dtype is None else dtype).itemsize
        require(entry.span.stop - entry.span.start == size * itemsize, f"{name!r} has the wrong size")
        return entry
