"""A batch in one buffer."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._bits import contiguous
from ._decode import Decoder
from ._devices import CPU
from ._encode import encode
from ._format import BYTE, SEQUENCES, member
from ._header import Header, read_header
from ._host_copy import HostCopy, copy_for_host
from ._ragged import Column, jagged_axis, split_jagged
from ._records import Record, rebuild
from ._regions import allocate_bytes
from ._rows import Rows, as_path, take_rows
from ._views import Cutter, host_bytes, tensor_over
from ._writer import Allocate, check_bytes


class Packed:
    """A batch in one buffer, which is also a valid safetensors file.

    Args:
        buffer: A 1-D uint8 tensor or anything bytes-like. It is shared if it is writable and copied if
            not, so that the tensors made from it can always be written to.

    Attributes:
        buffer: The bytes, as a 1-D uint8 tensor. They are checked as they are read, so any method may raise
            `FormatError`.
    """

    def __init__(self, buffer: Any) -> None:
        if isinstance(buffer, Tensor):
            check_bytes(buffer, "the buffer")
            self.buffer = buffer
        else:
            self.buffer, self._header = _adopt(buffer)
        self._offsets: dict[Any, Tensor] = {}
        self._kept: HostCopy = {}

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Packed":
        """Return the batch on `device`, moved in one transfer.

        The host keeps a copy of everything but the tensors' values, so that reading the result never waits.
        """
        return self._moved(self.buffer.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Packed":
        """Return the batch in page-locked memory."""
        return self._moved(self.buffer.pin_memory())

    def select(self, fields: Iterable[Hashable] | None = None, rows: Rows | None = None) -> "Packed":
        """Return a new buffer that holds only some fields and rows.

        Args:
            fields: Keys of the batch, or of each row if the batch is a list of dicts.
            rows: A slice, indices or a mask. It applies to every list and to the first axis of every tensor
                and array. Other values are kept as they are.

        >>> packed = pack({"text": ["a", "b", "c"], "score": [1, 2, 3]})
        >>> unpack(packed.select(["text"], rows=[2, 0]))
        {'text': ['c', 'a']}
        """
        batch = unpack_to_repack(self, fields, uncut=rows is not None)
        batch = batch if rows is None else take_rows(batch, rows)
        return _pack(batch, lambda size, _: allocate_bytes(size, self.buffer.device))

    def jagged(self, field: Hashable) -> Tensor:
        """Return a field's rows as a jagged tensor: a view, if they differ along their first axis.

        Args:
            field: The key of a list of tensors or of a jagged tensor, or a tuple of keys that leads to one.

        >>> pack({"ids": [torch.arange(3), torch.arange(1)]}).jagged("ids").offsets()
        tensor([0, 3, 4])
        """
        decoder = self._decoder()
        rows = self._ragged_field(decoder, field)
        return rows if isinstance(rows, Tensor) else decoder.make_jagged(*rows.jagged_parts())

    def padded(self, field: Hashable, value: float = 0) -> Tensor:
        """Return a field's rows stacked in a new tensor, each padded at its end with `value`.

        Args:
            field: As for `jagged`. Its rows may differ along any number of axes.
            value: What fills the gaps.

        >>> pack({"ids": [torch.arange(3), torch.arange(1)]}).padded("ids", value=-1).tolist()
        [[0, 1, 2], [0, -1, -1]]
        """
        rows = self._ragged_field(self._decoder(is_private=True), field)
        if isinstance(rows, Column):
            return rows.padded(value)
        (values, offsets), axis = split_jagged(rows), jagged_axis(rows)
        column = Column.along_first_axis(values.movedim(axis - 1, 0), offsets.diff().numpy())
        return contiguous(column.padded(value).movedim(1, axis))

    def __repr__(self) -> str:
        return f"Packed({len(self.buffer)} bytes on {self.buffer.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = self.buffer
        if buffer.untyped_storage().nbytes() > len(buffer):  # The rest may hold earlier batches.
            buffer = Cutter(buffer).tensor(0, torch.uint8, buffer.shape)
        return Packed, (buffer,)

    @cached_property
    def _header(self) -> Header:
        check_bytes(self.buffer, "the buffer")  # Its owner may have freed it since.
        return read_header(lambda span: host_bytes(self.buffer, span, self._kept).tobytes(), len(self.buffer))

    def _decoder(self, build: Callable[[Record], Any] = rebuild, is_private: bool = False) -> Decoder:
        header = self._header  # first, since it checks the buffer
        return Decoder(Cutter(self.buffer, is_private, self._kept), header, self._offsets, build)

    def _moved(self, buffer: Tensor) -> "Packed":
        if buffer is self.buffer:
            return self
        moved = Packed(buffer)
        if self.buffer.is_cpu:
            moved._header = self._header
            moved._kept = {} if buffer.is_cpu else copy_for_host(self.buffer, self._header)
        elif not buffer.is_cpu:
            moved._kept = self._kept
            if "_header" in vars(self):  # Otherwise reading it now might wait.
                moved._header = self._header
        return moved

    def _ragged_field(self, decoder: Decoder, field: Hashable) -> Column | Tensor:
        node, count = decoder.find(self._header.structure, as_path(field))
        kind = member(node, "kind", str)
        if count is None and kind == "jagged":
            return decoder.jagged(node, 1)[0]
        if count == 0:  # an empty list has no dtype
            return Column(torch.empty(0, device=self.buffer.device), np.empty((0, 1), np.int64))
        if count is None or kind != "tensor":
            raise ValueError(
                f"{field!r} is neither a jagged tensor nor a list of tensors of one dtype and rank"
            )
        return decoder.tensors(node, count)


def pack(batch: object, out: Tensor | None = None) -> Packed:
    """Copy a batch into one buffer.

    Args:
        batch: Any nesting of dicts, lists, tuples, named tuples and dataclasses over tensors, NumPy arrays,
            strings, bytes, numbers and None.
        out: A 1-D uint8 tensor to reuse, of which the result is the start. By default the buffer is new, on
            the accelerator if any of the tensors is.

    Raises:
        TypeError: If the batch holds anything else. The message gives its path.

    >>> unpack(pack({"ids": [torch.arange(2), torch.arange(1)], "step": 7}))
    {'ids': [tensor([0, 1]), tensor([0])], 'step': 7}
    """
    return _pack(batch, allocate_bytes if out is None else out)


def _pack(batch: object, out: Tensor | Allocate) -> Packed:
    buffer, kept = encode(batch, out)
    packed = Packed(buffer)
    packed._kept = kept
    return packed


def unpack(packed: Any) -> Any:
    """Return the batch in a `Packed`, a uint8 tensor or anything bytes-like.

    Its tensors share the buffer's memory if that is ordinary host memory, and each field has its own storage.

    Raises:
        FormatError: If the buffer is truncated, corrupt or from a newer release.
    """
    packed = packed if isinstance(packed, Packed) else Packed(packed)
    return packed._decoder().column(packed._header.structure, 1)[0]


def unpack_to_repack(packed: Packed, fields: Iterable[Hashable] | None = None, uncut: bool = False) -> Any:
    """Unpack some fields, leaving records in pieces so that their types survive without being registered."""
    decoder, root = packed._decoder(lambda record: record, is_private=True), packed._header.structure
    if fields is None:
        is_record = member(root, "kind", str) == "record"
        return (decoder.records(root, 1, 1, uncut=uncut) if is_record else decoder.column(root, 1))[0]
    keys = [fields] if isinstance(fields, str) else list(dict.fromkeys(fields))
    node, count = decoder.find(root, ())
    if count != 0 and node["kind"] != "record":
        raise ValueError("fields can be selected only from a dict, or from a list of dicts with like keys")
    if count is None:
        return decoder.records(node, 1, 1, keys, uncut)[0]
    return SEQUENCES[root["kind"]](decoder.records(node, count, 2, keys) if count else [])


def as_packed(batch: object) -> Packed:
    if not isinstance(batch, Packed):
        return pack(batch)
    check_bytes(batch.buffer, "the buffer")
    return batch


def _adopt(data: Any) -> tuple[Tensor, Header]:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected a Packed, a uint8 tensor or bytes, not {type(data).__name__}") from None
    array = np.frombuffer(view if view.c_contiguous else view.tobytes(), BYTE)
    header = read_header(lambda span: array[span].tobytes(), len(array))
    if array.flags.writeable:
        return tensor_over(array), header
    buffer = allocate_bytes(len(array), CPU)
    buffer.numpy()[:] = array
    return buffer, header
