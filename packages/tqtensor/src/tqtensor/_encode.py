"""Turns a batch into a structure and entries.

Everything is encoded as a column, a list of values that sit at the same place, and the batch itself is a
column of one. So the structure grows with the kinds of value in a batch and not with its rows.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._format import (
    BYTE,
    DTYPE_CODES,
    INDEX,
    MAX_AXES,
    NUMBER_DTYPES,
    RAW_DTYPES,
    SECOND_VERSION,
    SEQUENCES,
    Node,
    has_surrogate_pair,
)
from ._host_copy import HostCopy
from ._place import Place
from ._private import is_wrapper
from ._ragged import is_jagged, jagged_axis, ragged_axes, shapes_of, split_jagged
from ._readable import PLAIN, check_readable, require_readable, unwrapped
from ._records import ORDERED_DICT, Record, splitter
from ._writer import Allocate, Writer

_TRAITS = "dtype", "ndim", "layout", "is_nested"
_NUMBERS = {bool: "bool", int: "int", float: "float", complex: "complex"}
_SEQUENCES = {cls: kind for kind, cls in SEQUENCES.items()}
_RAW_DTYPES = {dtype: name for name, dtype in RAW_DTYPES.items() if dtype not in DTYPE_CODES}


def encode(batch: object, out: Tensor | Allocate) -> tuple[Tensor, HostCopy]:
    with torch.no_grad():
        writer = Writer()
        return writer.write(_Encoder(writer).column([batch], Place()), out)


class _Encoder:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def column(self, values: list[Any], place: Place) -> Node:
        if len(values) < 2:
            return self.alike(values, place)
        classes = set(map(type, values))
        if classes == {Tensor} and _are_alike_on_the_host(values):
            return self.alike(values, place)
        likeness = {cls: _likeness(cls) for cls in classes}
        if any(map(is_wrapper, classes)) and any(map(_stands_for_a_tensor, values)):
            return self.column(_unwrap_all(values, place), place)
        if len(likeness) == 1:
            keys = list(map(likeness[type(values[0])], values))
            if len(set(keys)) == 1:
                return self.alike(values, place)
        else:
            keys = [(type(value), likeness[type(value)](value)) for value in values]
        return self.mixed(values, keys, place)

    def mixed(self, values: list[Any], keys: list[Any], place: Place) -> Node:
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key].append(row)
        tags = np.empty(len(values), INDEX)
        variants = []
        for tag, rows in enumerate(groups.values()):
            tags[rows] = tag
            variants.append(self.alike([values[row] for row in rows], place.subset(f":{tag}", rows)))
        return {
            "kind": "mixed",
            "tags": self.writer.add_array(place.entry(":tags"), tags),
            "variants": variants,
        }

    def alike(self, values: list[Any], place: Place) -> Node:
        if not values or values[0] is None:
            return {"kind": "none", **self.filler(len(values), place)}
        cls = type(values[0])
        if cls in PLAIN and not values[0].is_nested:
            return self.tensors(values, place)
        if cls in _SEQUENCES:
            return self.sequences(_SEQUENCES[cls], values, place.inside(values))
        if cls in _NUMBERS:
            return self.numbers(_NUMBERS[cls], values, place)
        if cls is str and (text := "".join(values)).isascii():
            return self.blobs("str", values, place, joined=text.encode())
        if cls is str:
            return self.blobs("str", [text.encode(errors="surrogatepass") for text in values], place)
        if cls is bytes:
            return self.blobs("bytes", values, place)
        if cls in (np.ndarray, np.memmap):
            return self.arrays(values, place)
        if issubclass(cls, np.generic):
            return self.scalars(values, place)
        if is_jagged(values[0]):
            return self.jagged(values, place)
        if _stands_for_a_tensor(values[0]):
            return self.tensors(_unwrap_all(values, place), place)
        if split := splitter(cls):
            return self.records(list(map(split, values)), place.inside(values))
        raise place.refuse("a strided nested tensor" if cls is Tensor else f"the type {cls.__qualname__}")

    def tensors(self, rows: list[Tensor], place: Place) -> Node:
        first = rows[0]
        if first.layout is not torch.strided or first.ndim > MAX_AXES:
            raise place.refuse(f"a {first.ndim}-D {first.layout} tensor on {first.device}")
        if first.dtype not in DTYPE_CODES and first.dtype not in _RAW_DTYPES:
            raise place.refuse(f"the dtype {first.dtype}")
        check_readable(rows, place.path)
        node = self.rows(rows, place)
        if first.dtype in _RAW_DTYPES:
            node["dtype"] = _RAW_DTYPES[first.dtype]
        return {"kind": "tensor", **node}

    def arrays(self, rows: list[Any], place: Place) -> Node:
        dtype = rows[0].dtype
        if dtype.kind == "O":
            return self.objects(rows, place)
        if dtype.kind == "T":
            return self.strings(rows, place)
        description = _describe(dtype)
        if description is None:
            raise place.refuse(f"the NumPy dtype {dtype}")
        return {"kind": "array", **self.rows(rows, place), "dtype": description}

    def scalars(self, values: list[Any], place: Place) -> Node:
        arrays = list(map(np.asarray, values))
        if isinstance(values[0], str | bytes) and any(len(v) != len(np.asarray(v).item()) for v in values):
            raise place.refuse("a NumPy string scalar that ends in a NUL, which NumPy strips,")
        return {**self.arrays(arrays, place), "kind": "scalar"}

    def strings(self, arrays: list[Any], place: Place) -> Node:
        """Arrays of NumPy's StringDType, whose bytes are pointers."""
        self.writer.version = SECOND_VERSION
        dtype = arrays[0].dtype
        options = {key: getattr(dtype, key) for key in ("coerce", "na_object") if hasattr(dtype, key)}
        return {
            **self.objects(arrays, place),
            "kind": "strings",
            "options": self.column([options], place.part(":options")),
        }

    def rows(self, rows: list[Any], place: Place) -> Node:
        """Add tensors or arrays as one entry, and describe their shapes."""
        shape = list(rows[0].shape)
        if len(rows) == 1:
            return {"values": self.writer.add(place.entry(), rows, shape), "shape": shape}
        shapes = shapes_of(rows)
        if not shape:
            return {"values": self.writer.add(place.entry(), rows, [len(rows)], shapes), "shape": shape}
        ragged = ragged_axes(shapes) or [0]
        lengths = shapes[:, ragged[0]] if len(ragged) == 1 else shapes[:, ragged]
        lengths_name = self.writer.add_array(place.entry(":lengths"), lengths)
        joined = [int(lengths.sum()), *shape[1:]] if ragged == [0] else [int(shapes.prod(1).sum())]
        return {
            "values": self.writer.add(place.entry(), rows, joined, shapes),
            "shape": [None if axis in ragged else size for axis, size in enumerate(shape)],
            "lengths": lengths_name,
        }

    def jagged(self, tensors: list[Tensor], place: Place) -> Node:
        for row, tensor in enumerate(tensors):
            require_readable(tensor, place.path, row)
        values, offsets = zip(*map(split_jagged, tensors), strict=True)
        return {
            "kind": "jagged",
            "axis": jagged_axis(tensors[0]),
            "values": self.tensors(list(values), place),
            "offsets": self.tensors(list(offsets), place.part(":offsets")),
        }

    def objects(self, arrays: list[Any], place: Place) -> Node:
        place = place.inside(arrays)
        return {
            **self.sequences("objects", [array.ravel() for array in arrays], place),
            "shapes": self.sequences("tuple", [array.shape for array in arrays], place.part(":shapes")),
        }

    def numbers(self, kind: str, values: list[Any], place: Place) -> Node:
        try:
            array = np.array(values, NUMBER_DTYPES[kind])
        except OverflowError:
            blobs = [value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True) for value in values]
            return self.blobs("bigint", blobs, place)
        return {"kind": kind, "values": self.writer.add_array(place.entry(), array)}

    def blobs(self, kind: str, blobs: list[Any], place: Place, joined: bytes | None = None) -> Node:
        data = b"".join(blobs) if joined is None else joined
        name = self.writer.add_array(place.entry(), np.frombuffer(data, BYTE))
        return {"kind": kind, "values": name, "lengths": self.lengths(list(map(len, blobs)), place)}

    def sequences(self, kind: str, rows: list[Any], place: Place) -> Node:
        lengths = list(map(len, rows))
        items = self.column(list(chain.from_iterable(rows)), place.items(lengths))
        return {"kind": kind, "lengths": self.lengths(lengths, place), "items": items}

    def records(self, records: list[Record], place: Place) -> Node:
        keys = list(records[0].fields)
        node: Node = {"kind": "record", "keys": keys}
        if not _all_strings(keys) or has_surrogate_pair(keys):
            for key in keys:
                if not _is_key(key):
                    raise place.refuse(f"a key of type {type(key).__qualname__}")
            node["keys"] = self.column(keys, place.part(":keys"))
        columns = zip(*(record.fields.values() for record in records), strict=True)
        node["fields"] = [
            self.column(list(column), place.field(key)) for key, column in zip(keys, columns, strict=True)
        ]
        if records[0].type_name is not None:
            node["type"] = records[0].type_name
        if records[0].type_name == ORDERED_DICT:
            node |= _attributes(records, place)
        elif records[0].state is not None:
            node["state"] = self.column([record.state for record in records], place.part(":state"))
        return node if keys else node | self.filler(len(records), place)

    def lengths(self, lengths: list[int], place: Place) -> int | str:
        if len(lengths) == 1:
            return lengths[0]
        return self.writer.add_array(place.entry(":lengths"), np.array(lengths, INDEX))

    def filler(self, count: int, place: Place) -> Node:
        """Spend a byte on each row that has none, so that a small buffer cannot claim billions of rows."""
        if count < 2:
            return {}
        return {"filler": self.writer.add_array(place.entry(":filler"), np.zeros(count, BYTE))}


def _stands_for_a_tensor(value: Any) -> bool:
    return is_wrapper(type(value)) and not value.is_nested


def _unwrap_all(values: list[Any], place: Place) -> list[Any]:
    return [unwrapped(v, place.path, row) if _stands_for_a_tensor(v) else v for row, v in enumerate(values)]


def _attributes(records: list[Record], place: Place) -> Node:
    """These go in the header, so that other readers find no entry in a state dict but its weights."""
    by_row = {str(row): record.state for row, record in enumerate(records) if record.state}
    if not _survives_json(by_row):
        raise place.refuse("an OrderedDict with attributes that JSON cannot hold")
    return {"attributes": json.dumps(by_row, separators=(",", ":"))} if by_row else {}


def _likeness(cls: type) -> Callable[[Any], Hashable]:
    """Return a function whose result is equal for the instances of `cls` that can share a column."""
    if cls in PLAIN:
        return attrgetter("device", *_TRAITS)
    if issubclass(cls, Tensor):
        return lambda value: is_jagged(value) and _jagged_likeness(value)
    if issubclass(cls, np.ndarray | np.generic):
        return lambda array: (array.dtype if array.itemsize else None, array.ndim)
    if split := splitter(cls):
        return lambda value: _record_likeness(split(value))
    return type


def _are_alike_on_the_host(tensors: list[Tensor]) -> bool:
    """The usual column, recognised faster than by making each row's likeness."""
    is_alike = all(len(set(map(attrgetter(trait), tensors))) == 1 for trait in _TRAITS)
    return is_alike and all(map(attrgetter("is_cpu"), tensors))


def _jagged_likeness(tensor: Any) -> Hashable:
    return tensor.dtype, tensor.ndim, tensor.device, tensor.offsets().dtype, jagged_axis(tensor)


def _record_likeness(record: Record) -> Hashable:
    keys = tuple(record.fields)
    return record.type_name, keys if _all_strings(keys) else repr(keys)  # 1, 1.0 and True are equal


def _all_strings(keys: list[Any] | tuple[Any, ...]) -> bool:
    return {str}.issuperset(map(type, keys))


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _is_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_key, key))
    return key is None or isinstance(key, str | bytes | int | float | complex | np.generic)


def _describe(dtype: np.dtype[Any]) -> Any:
    """Return the dtype as a .npy file spells it, or None if that would not bring it back."""
    if dtype.hasobject or not dtype.itemsize:
        return None
    if dtype in DTYPE_CODES:
        return dtype.str
    try:
        description = json.loads(json.dumps(dtype.descr if dtype.names else dtype.str))
        return description if np.lib.format.descr_to_dtype(description) == dtype else None
    except (TypeError, ValueError):
        return None
