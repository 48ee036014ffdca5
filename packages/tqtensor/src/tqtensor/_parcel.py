"""Takes the tensors out of any object that a DataLoader's worker can return, and puts them back.

The rest is pickled, as torch's own workers pickle it, so that every class comes back as itself.
"""

import io
import pickle
from collections.abc import Callable
from functools import partial
from itertools import repeat
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._format import DTYPE_CODES
from ._ragged import Sizes, join_rows, offsets_of, shapes_of
from ._readable import check_readable
from ._views import tensor_at

Allocate = Callable[[int], tuple[int, Tensor]]

# Below these, pickling an array is as fast; and copying a shared tensor is faster than passing it on.
_MIN_ARRAY_BYTES, _MAX_RECOPIED_BYTES = 4096, 1 << 20


class Parcel(NamedTuple):
    """Tensors of one dtype and rank share a store. So labels that are kept do not keep their images."""

    skeleton: bytes
    columns: list[tuple[int, torch.dtype, Sizes]]  # the store's number, and the rows' dtype and shapes


def wrap(batch: object, stored: dict[int, tuple[int, Tensor]], allocate: Allocate) -> Parcel:
    """`stored` has, by their ids, the tensors that fill a store already."""
    file = io.BytesIO()
    pickler = _Extractor(file, stored)
    pickler.dump(batch)
    columns = []
    for key, (_, rows) in pickler.columns.items():
        shapes, dtype = shapes_of(rows), rows[0].dtype
        if isinstance(key, int):
            number = stored[key][0]
        else:
            check_tensors(rows)
            number, raw = allocate(int(shapes.prod(1).sum()) * dtype.itemsize)
            if len(raw):
                join_rows(rows, shapes, raw.view(dtype))
        columns.append((number, dtype, shapes))
    return Parcel(file.getvalue(), columns)


def check_tensors(rows: list[Tensor]) -> None:
    check_readable(rows, lambda _: "a tensor of the batch")


def unwrap(parcel: Parcel, stores: list[Tensor]) -> Any:
    unpickler = _Restorer(io.BytesIO(parcel.skeleton))
    unpickler.columns = [
        _rows(stores[at].numpy().data, dtype, shapes) for at, dtype, shapes in parcel.columns
    ]
    return unpickler.load()


def _rows(memory: memoryview, dtype: torch.dtype, shapes: Sizes) -> list[Tensor]:
    """Each has a storage of its own, since any of them may be a field."""
    starts = (offsets_of(shapes.prod(1))[:-1] * dtype.itemsize).tolist()
    return list(map(tensor_at, repeat(memory), starts, repeat(dtype), shapes.tolist()))


def _restore(columns: list[list[Tensor]], column: int, row: int, form: Any) -> Any:
    tensor = columns[column][row]
    return tensor if form is None else tensor.numpy() if form == "array" else tensor.permute(form)


class _Restorer(pickle.Unpickler):
    columns: list[list[Tensor]]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_restore, self.columns) if found is _restore else found


class _Extractor(ForkingPickler):
    def __init__(self, file: io.BytesIO, stored: dict[int, tuple[int, Tensor]]) -> None:
        super().__init__(file)
        self.columns: dict[Any, tuple[int, list[Tensor]]] = {}
        self._stored = stored

    def reducer_override(self, value: Any) -> Any:
        """Unlike `persistent_id`, this is not called for each number and string, nor twice for one object."""
        cls = type(value)
        row, form = (
            _as_row(value) if cls is Tensor else _array_as_row(value) if cls is np.ndarray else (None, None)
        )
        if row is None:
            return NotImplemented
        key = id(value) if id(value) in self._stored else (cls, row.dtype, row.ndim)
        column, rows = self.columns.setdefault(key, (len(self.columns), []))
        rows.append(row)
        return _restore, (column, len(rows) - 1, form)


def _as_row(tensor: Tensor) -> tuple[Tensor | None, Any]:
    """The tensor in the order of its memory, and the permutation back. None if torch should send it."""
    if not is_plain(tensor) or (tensor.nbytes > _MAX_RECOPIED_BYTES and tensor.is_shared()):
        return None, None
    if tensor.is_contiguous():
        return tensor, None
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    is_dense = tensor.permute(order).is_contiguous()
    return (tensor.permute(order), np.argsort(order).tolist()) if is_dense else (tensor, None)


def _array_as_row(array: np.ndarray[Any, Any]) -> tuple[Tensor | None, Any]:
    usable = array.nbytes >= _MIN_ARRAY_BYTES and array.dtype in DTYPE_CODES and array.flags.carray
    return torch.from_numpy(array) if usable else None, "array"


def is_plain(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_cpu and not tensor.requires_grad and not tensor.is_quantized
