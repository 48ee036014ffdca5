"""Run a formula on symbols that stand for one call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ._expression import PARTS, Address, Value, load, spread
from ._program import Expansions, Program, Result, flatten
from ._rows import Arguments, Rows

Formula = Callable[..., Mapping[str, Value | float | None]]

OUTPUT = "new_"  # a gradient goes by its operand's name, so outputs need a prefix


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def trace(
    formula: Formula,
    args: Arguments,
    rows: Rows,
    expansions: Expansions,
    *,
    column: int = -1,
    summed: Collection[str] = (),
    accumulated: Collection[str] = (),
) -> Program:
    def symbol(name: str, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            address = Address(name, dtype_name(arg.dtype), rows.part(name, arg.shape, arg.dtype, column))
            stride = rows.padded(name, arg.stride(), 1)[column]
            if address.part and stride == 0:
                single = load(address._replace(part=None))
                return spread(single, PARTS[address.part].domain)
            return load(address)
        # Other numbers are read at run time, so that a new value needs no new kernel.
        return Value("option", attr=name) if isinstance(arg, float) and arg != 0 else arg

    values = formula(**{name: symbol(name, arg) for name, arg in args.items()})
    results = []
    for name, (shape, dtype) in rows.outputs.items():
        stored = "float32" if name in summed else dtype_name(dtype)
        value = values[name]
        assert value is not None
        address = Address(OUTPUT + name, stored, rows.part(name, shape, dtype, column))
        results.append(Result(address, value, name in accumulated))
    has_rest = bool(rows.halved and rows.shape[-1] != 2 * rows.half)
    return flatten(results, has_rest=has_rest, expansions=expansions)
