"""Tensors of unequal shapes, as rows, as a jagged tensor, or padded."""

import math
from collections.abc import Iterable
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._bits import as_integers, cat, contiguous, may_lack_kernels
from ._devices import upload
from ._format import FP4
from ._regions import allocate_bytes

Sizes = np.ndarray[Any, np.dtype[np.int64]]

# torch.cat is a plain memcpy loop only while its output has under 32768 elements. Beyond that each input
# costs over a microsecond, so short rows are joined in runs of about this many elements.
_RUN = 24576
_HOST_OFFSETS = "_tqtensor_offsets"


class Column:
    """Rows laid end to end in the flat `values`, with the shape of each in a row of `shapes`."""

    def __init__(self, values: Tensor, shapes: Sizes) -> None:
        self.values, self.shapes = values, shapes

    @classmethod
    def along_first_axis(cls, values: Tensor, lengths: Sizes) -> "Column":
        shapes = np.tile(np.array(values.shape, np.int64), (len(lengths), 1))
        shapes[:, 0] = lengths
        return cls(contiguous(values).view(-1), shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def rows(self) -> list[Tensor]:
        if len(self.shapes) == 1:
            return [self.values.view(self.shapes[0].tolist())]
        if not self.shapes.shape[1]:
            return list(self.values.unbind())
        if not any(ragged_axes(self.shapes)):
            return list(self._joined().split_with_sizes(self.shapes[:, 0].tolist()))
        flat = self.values.split_with_sizes(self.shapes.prod(1).tolist())
        return list(map(Tensor.view, flat, self.shapes.tolist()))

    def take(self, rows: Sizes) -> list[Tensor]:
        """Some of `rows()`. A view of one costs about as much as three of all."""
        if 3 * len(rows) > len(self.shapes):
            return list(map(self.rows().__getitem__, rows.tolist()))
        bounds, shapes = offsets_of(self.shapes.prod(1)), self.shapes[rows].tolist()
        parts = zip(bounds[rows].tolist(), bounds[rows + 1].tolist(), shapes, strict=True)
        if self.shapes.shape[1] == 1:
            return [self.values[start:stop] for start, stop, _ in parts]
        return [self.values[start:stop].view(shape) for start, stop, shape in parts]

    def jagged_parts(self) -> tuple[Tensor, Sizes, int]:
        """Return the values, offsets and ragged axis of a jagged tensor of these rows."""
        axis, *others = ragged_axes(self.shapes) or [0]
        if others or not self.shapes.shape[1]:
            raise ValueError("a jagged tensor needs rows that have an axis and differ along only one")
        values = cat(self.rows(), axis) if axis else self._joined()
        return values, offsets_of(self.shapes[:, axis]), axis + 1

    def padded(self, value: float) -> Tensor:
        dtype = self.values.dtype
        _check_fits(value, dtype)
        if not may_lack_kernels(self.values):
            return self._padded(value)
        filler = (
            0 if dtype is FP4 else as_integers(torch.empty((), dtype=dtype, device="cpu").fill_(value)).item()
        )
        return Column(as_integers(self.values), self.shapes)._padded(filler).view(dtype)

    def _padded(self, value: float) -> Tensor:
        count, longest = len(self.shapes), self.shapes.max(0, initial=0).tolist()
        shape, device, dtype = (count, *longest), self.values.device, self.values.dtype
        if not self.values.numel():
            return self.values.new_full(shape, value)
        raw = allocate_bytes(math.prod(shape) * dtype.itemsize, device)
        out = raw.view(dtype).view(shape).fill_(value)
        if not longest or any(ragged_axes(self.shapes)):
            for padded, row in zip(out, self.rows(), strict=True):
                padded[tuple(map(slice, row.shape))] = row
            return out
        if out.is_cpu and self.values.numel() > count * 32:  # one copy a row beats indexing
            source, target = (flat.view(torch.uint8).numpy().data for flat in (self.values, out.view(-1)))
            bounds = pairwise(offsets_of(self.shapes.prod(1) * dtype.itemsize).tolist())
            for at, (start, stop) in zip(range(0, len(target), len(target) // count), bounds, strict=True):
                target[at : at + stop - start] = source[start:stop]
            return out
        index = _positions(self.shapes[:, 0], longest[0], device)
        as_integers(out.flatten(0, 1)).index_copy_(0, index, as_integers(self._joined()))
        return out

    def _joined(self) -> Tensor:
        return self.values.view(int(self.shapes[:, 0].sum()), *self.shapes[:1, 1:].flatten().tolist())


def _positions(lengths: Sizes, width: int, device: torch.device) -> Tensor:
    """Where the rows' items go once each row is `width` long. A mask would make an accelerator wait."""
    offsets = offsets_of(lengths)
    shifts = np.arange(len(lengths), dtype=np.int64) * width - offsets[:-1]  # NumPy 1 has 32 bits on Windows.
    total = int(offsets[-1])
    if device.type == "cpu":
        return torch.from_numpy(np.repeat(shifts, lengths) + np.arange(total))
    (moves, ends), items = upload(np.stack([shifts, offsets[1:]]), device), torch.arange(total, device=device)
    return items + moves.index_select(0, torch.searchsorted(ends, items, right=True))


def _check_fits(value: float, dtype: torch.dtype) -> None:
    """PyTorch would turn a padding of -100 into the valid uint8 token 156."""
    if dtype is FP4 and value != 0:
        raise ValueError(f"the padding value of {dtype} must be 0, since PyTorch converts no number to it")
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not (low <= value <= high and value == int(value)):
            raise ValueError(f"the padding value {value} does not fit the field's dtype, {dtype}")


def shapes_of(rows: list[Any]) -> Sizes:
    """The shapes of tensors or arrays of one rank, one in each row of the result."""
    rank = rows[0].ndim
    if rank == 1 and isinstance(rows[0], Tensor):
        sizes: Iterable[int] = map(Tensor.numel, rows)  # several times faster than .shape
    else:
        sizes = chain.from_iterable(map(attrgetter("shape"), rows))
    return np.fromiter(sizes, np.int64, len(rows) * rank).reshape(len(rows), rank)


def join_rows(rows: list[Tensor], shapes: Sizes, out: Tensor) -> None:
    """Lay the rows end to end in the flat `out`, which has elements and may be on another device."""
    if may_lack_kernels(rows[0]) or may_lack_kernels(out):
        rows, out = list(map(as_integers, rows)), as_integers(out)
    if len(rows) == 1:
        out.view(rows[0].shape).copy_(rows[0])
        return
    if not shapes.shape[1] or any(ragged_axes(shapes)):
        rows = [row.reshape(-1) for row in rows]
    joined = out.view(-1, *rows[0].shape[1:])
    if rows[0].device != out.device:
        joined.copy_(torch.cat(rows))
    elif not out.is_cpu or not _RUN < len(out) < len(rows) * _RUN // 8:
        torch.cat(rows, out=joined)
    else:
        ends = shapes.prod(1).cumsum()
        cuts = [0, *(np.flatnonzero(np.diff(ends // _RUN)) + 1).tolist(), len(rows)]
        stops = ends[np.array(cuts[1:-1], int) - 1] // (len(out) // len(joined))
        for (start, stop), target in zip(pairwise(cuts), joined.tensor_split(stops.tolist()), strict=True):
            torch.cat(rows[start:stop], out=target)


def ragged_axes(shapes: Sizes) -> list[int]:
    return np.flatnonzero((shapes != shapes[:1]).any(0)).tolist()


def offsets_of(lengths: Sizes) -> Sizes:
    return np.concatenate([[0], lengths.cumsum()])


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.jagged


def jagged_axis(tensor: Tensor) -> int:
    return next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))


def split_jagged(tensor: Any, rows: Sizes | slice = slice(None)) -> tuple[Tensor, Tensor]:
    """Return the values and host offsets of some rows of a jagged tensor, without any holes."""
    values, axis = tensor.values(), jagged_axis(tensor) - 1
    offsets = vars(tensor).get(_HOST_OFFSETS)
    offsets = tensor.offsets().cpu() if offsets is None else torch.from_numpy(offsets)
    lengths = offsets.diff() if tensor.lengths() is None else tensor.lengths().cpu()
    starts, lengths = offsets.numpy()[:-1][rows], lengths.numpy()[rows]
    compact = offsets_of(lengths)
    if np.array_equal(starts, compact[:-1]):
        values = values.narrow(axis, 0, int(compact[-1]))
    else:
        spans = zip(starts.tolist(), lengths.tolist(), strict=True)
        values = cat([values.narrow(axis, *span) for span in spans], axis)
    return values, torch.from_numpy(compact).to(offsets.dtype)


def make_jagged(values: Tensor, offsets: Tensor, axis: int, bounds: Sizes, is_private: bool) -> Tensor:
    """`bounds` are the offsets on the host. A tensor that no user sees keeps them for `split_jagged`."""
    # Without these limits PyTorch pads to the length of all the rows together.
    lengths = np.diff(bounds)
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    tensor = torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=axis, min_seqlen=shortest, max_seqlen=longest
    )
    if is_private:
        vars(tensor)[_HOST_OFFSETS] = bounds
    return tensor
