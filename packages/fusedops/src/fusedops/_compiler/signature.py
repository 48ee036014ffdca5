"""Run a formula on symbols that stand for one call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .expression import Address, Value, load, spread
from .program import Expansions, Program, Result, flatten
from .rows import Arguments, Rows

Formula = Callable[..., Mapping[str, Value | float | None]]

OUTPUT = "new_"  # a gradient goes by its operand's name, so outputs need a prefix


class Repeated(NamedTuple):
    """A tensor whose columns all lie at one place in memory."""

    address: Address


class Option(NamedTuple):
    """A number that is read at run time, so that a new value needs no new kernel."""

    name: str


class Signature(NamedTuple):
    """All that a program depends on, beside its formula. It has no sizes."""

    operands: tuple[tuple[str, Any], ...]
    outputs: tuple[tuple[str, Address, bool], ...]  # and whether the kernel sums each over rows
    has_rest: bool


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signature_of(
    args: Arguments,
    rows: Rows,
    *,
    column: int | None = None,
    summed: Collection[str] = (),
    accumulated: Collection[str] = (),
) -> Signature:
    """A back end that reads memory itself gives `column`, the dimension that it walks along."""
    dim = -1 if column is None else column

    def operand(name: str, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return Option(name) if name in rows.numbers or (isinstance(arg, float) and arg != 0) else arg
        is_shared = name in rows.shared and dim in (-1, len(rows.shape) - 1)
        address = Address(name, dtype_name(arg.dtype), rows.part(name, arg.shape, arg.dtype, dim), is_shared)
        is_repeated = column is not None and address.part and rows.padded(name, arg.stride(), 1)[dim] == 0
        return Repeated(address) if is_repeated else address

    outputs = []
    for name, (shape, dtype) in rows.outputs.items():
        stored = "float32" if name in summed else dtype_name(dtype)
        address = Address(OUTPUT + name, stored, rows.part(name, shape, dtype, dim))
        outputs.append((name, address, name in accumulated))
    has_rest = bool(rows.halved and rows.shape[-1] != 2 * rows.half)
    return Signature(
        tuple((name, operand(name, arg)) for name, arg in args.items()), tuple(outputs), has_rest
    )


def trace(formula: Formula, signature: Signature, expansions: Expansions) -> Program:
    values = formula(**{name: _symbol(operand) for name, operand in signature.operands})
    results = []
    for name, address, accumulate in signature.outputs:
        value = values[name]
        assert value is not None
        results.append(Result(address, value, accumulate))
    return flatten(results, has_rest=signature.has_rest, expansions=expansions)


def _symbol(operand: Any) -> Any:
    match operand:
        case Address():
            return load(operand)
        case Repeated(address):
            assert address.part
            return spread(load(address._replace(part=None)), address.part.domain)
        case Option(name):
            return Value("option", attr=name)
    return operand
