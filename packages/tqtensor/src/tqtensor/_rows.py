"""What the rows of a batch are, and how to take some of them or share them out."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._bits import as_integers
from ._devices import upload
from ._format import MAX_DEPTH
from ._ragged import Column, Sizes, is_jagged, jagged_axis, make_jagged, split_jagged
from ._readable import require_readable
from ._records import Record, as_record, named_in_state, pick

Rows = slice | Sequence[int] | Tensor | np.ndarray[Any, Any]


def count_rows(batch: object) -> int:
    """Return the number of rows, on which every field that has rows must agree."""
    paths: dict[int, str] = {}

    def note(column: object, path: str) -> None:
        if isinstance(column, Tensor):
            require_readable(column, lambda _: path)
        paths.setdefault(_length(column), path)

    _map_columns(batch, note)
    if not paths:
        raise ValueError("the batch has no rows: it holds no list, tensor or array")
    if len(paths) > 1:
        counts = ", ".join(f"{path} has {count}" for count, path in paths.items())
        raise ValueError(f"the fields differ in their number of rows: {counts}")
    return next(iter(paths))


def take_rows(batch: object, rows: Rows) -> Any:
    """Return some rows of a batch, ready to pack."""
    if isinstance(rows, Tensor) and rows.dtype == torch.uint8:
        raise TypeError("rows is uint8, which may mean a mask or indices: convert it with .bool() or .long()")
    index = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
    index = list(index) if isinstance(index, tuple) else index
    total = count_rows(batch)
    positions = np.array(np.arange(total)[index])
    if positions.ndim != 1:
        raise TypeError("rows must be a slice, a 1-D sequence of indices or a mask")
    return _map_columns(batch, lambda column, _: _take(column, positions), total, len(positions))


def share_rows(batch: object, parts: int, balance: object) -> Sequence[Rows]:
    """Share the rows out evenly: by their number, or by their lengths in the field `balance`."""
    count = count_rows(batch)
    if balance is None:
        return np.array_split(np.arange(count), parts)
    costs = _row_lengths(batch, balance)
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, 0, part) for part in range(parts)]
    for row in sorted(range(count), key=costs.__getitem__, reverse=True):
        load, held, part = loads[0]
        shares[part].append(row)
        heapq.heapreplace(loads, (load + costs[row], held + 1, part))
    return [sorted(share) for share in shares]


def as_path(field: object) -> tuple[Any, ...]:
    return field if isinstance(field, tuple) else (field,)


def _row_lengths(batch: Any, field: object) -> list[int]:
    def follow(value: Any) -> Any:
        for key in as_path(field):
            record = as_record(value)
            [value] = pick(record.fields if record else {}, [key])
        return value

    column = list(map(follow, batch)) if isinstance(batch, list) else follow(batch)
    if is_jagged(column):
        return split_jagged(column)[1].diff().tolist()
    if not _has_rows(column) or not all(_has_rows(row) or isinstance(row, str | bytes) for row in column):
        raise ValueError(f"cannot balance by {field!r}: it does not hold a sequence for each row")
    return list(map(_length, column))


def _map_columns(
    batch: object, function: Callable[[Any, str], Any], total: int | None = None, count: int | None = None
) -> Any:
    """Apply `function` to each field that has rows, which leaves `count` of `total`.

    An instance's other attributes have no say in the number of rows, and have rows only if they match it.
    """

    def has_rows(value: object, is_attribute: bool) -> bool:
        return _has_rows(value) and (not is_attribute or _length(value) == total)

    def visit(value: Any, path: str, depth: int, is_attribute: bool = False) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"{path} is nested more than {MAX_DEPTH} deep")
        if record := as_record(value):
            others, cached, fields = (
                named_in_state(record, "attributes"),
                named_in_state(record, "cached"),
                {},
            )
            for key, item in record.fields.items():
                if total is not None and key in cached and not has_rows(item, True):
                    raise ValueError(
                        f"cannot take rows of {path}[{key!r}]: it is a cached_property, whose value may "
                        "stand for all the rows; delete the value before packing, or make it a field"
                    )
                fields[key] = visit(item, f"{path}[{key!r}]", depth + 1, is_attribute or key in others)
            state = _resized(record.state, count, total if is_attribute else None)
            return Record(record.type_name, fields, state)
        if type(value) is tuple and not depth:  # (inputs, targets)
            return tuple(visit(item, f"{path}[{at}]", 1) for at, item in enumerate(value))
        if has_rows(value, is_attribute):
            return function(value, path)
        return value.rows() if isinstance(value, Column) and total is not None else value

    return visit(batch, "batch", 0)


def _resized(state: Any, count: int | None, only_from: int | None) -> Any:
    """Keep a TensorDict's batch size in step with its rows."""
    size = state.get("batch_size") if isinstance(state, dict) else None
    if count is None or not isinstance(size, torch.Size) or not size or only_from not in (None, size[0]):
        return state
    return state | {"batch_size": torch.Size([count, *size[1:]])}


def _has_rows(value: object) -> bool:
    return type(value) in (list, tuple, Column) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _length(column: Any) -> int:
    return column.size(0) if isinstance(column, Tensor) else len(column)


def _take(column: Any, rows: Sizes) -> Any:
    if isinstance(column, Column):
        return column.take(rows)
    if isinstance(column, list | tuple):
        return type(column)(map(column.__getitem__, rows.tolist()))
    if is_jagged(column):
        values, offsets = split_jagged(column, rows)
        bounds = offsets.numpy()
        return make_jagged(
            values, upload(bounds, values.device), jagged_axis(column), bounds, is_private=True
        )
    if len(rows) and (np.diff(rows) == 1).all():
        return column[rows[0] : rows[-1] + 1]  # a view, so that packing makes the only copy
    if isinstance(column, np.ndarray):
        return column[rows]
    return as_integers(column).index_select(0, upload(rows, column.device)).view(column.dtype)
