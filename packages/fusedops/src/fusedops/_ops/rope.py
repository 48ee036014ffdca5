"""Rotary position embeddings, alone or after the RMSNorm of queries and keys."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from torch import Tensor

from .._compiler.expression import Value, join, split
from .._compiler.norm import Norm
from .._compiler.rows import Arguments, Rows
from .._runtime.op import Op
from .norm import check_norm


def _describe(args: Arguments) -> Rows:
    x, columns = args.tensor("x", min_dim=1), args.tensor("cos", min_dim=1).shape[-1]
    if args["full_tables"]:
        if columns != x.shape[-1] or columns % 2:
            raise args.error(
                f"cos has {columns} columns and x has {x.shape[-1]}, but both need one even number"
            )
    elif 2 * columns > x.shape[-1] or (columns == 0 and x.shape[-1] != 0):
        raise args.error(
            f"cos has {columns} columns and x has {x.shape[-1]}, but tables are half as wide as the part that"
            " they rotate (for tables that hold each angle twice, pass full_tables=True)"
        )
    if args.tensor("sin", min_dim=1).shape[-1] != columns:
        raise args.error(f"sin has {args['sin'].shape[-1]} columns, but cos has {columns}")
    args.check_optional((*x.shape[:-1], columns), "cos", "sin")
    if "eps" in args:
        check_norm(args, x)
    half, halved = (columns // 2, ()) if args["full_tables"] else (columns, ("cos", "sin"))
    return Rows(x.shape, {"y": (x.shape, x.dtype)}, half=half, halved=halved)


def _entries(table: Value, interleaved: bool, full_tables: bool) -> tuple[Value, ...]:
    """A table's entries for the first members of the pairs, and for the second."""
    return split(table, interleaved=interleaved)[:2] if full_tables else (table, table)


def _forward(x: Value, cos: Value, sin: Value, interleaved: bool, full_tables: bool) -> dict[str, Value]:
    first, second, rest = split(x, interleaved=interleaved)
    (cos1, cos2), (sin1, sin2) = (_entries(table, interleaved, full_tables) for table in (cos, sin))
    return {
        "y": join(first * cos1 - second * sin1, second * cos2 + first * sin2, rest, interleaved=interleaved)
    }


def _backward(
    grad_y: Value, x: Value, cos: Value, sin: Value, interleaved: bool, full_tables: bool
) -> dict[str, Value]:
    first, second, _ = split(x, interleaved=interleaved)
    grad1, grad2, rest = split(grad_y, interleaved=interleaved)
    (cos1, cos2), (sin1, sin2) = (_entries(table, interleaved, full_tables) for table in (cos, sin))
    merge = partial(join, interleaved=interleaved) if full_tables else operator.add
    return {
        "x": join(grad1 * cos1 + grad2 * sin2, grad2 * cos2 - grad1 * sin1, rest, interleaved=interleaved),
        "cos": merge(grad1 * first, grad2 * second),
        "sin": merge(-(grad1 * second), grad2 * first),
    }


def _forward_normed(
    cos: Value, sin: Value, interleaved: bool, full_tables: bool, **args: Any
) -> dict[str, Value]:
    return _forward(Norm(center=False, **args).y, cos, sin, interleaved, full_tables)


def _backward_normed(
    grad_y: Value, cos: Value, sin: Value, interleaved: bool, full_tables: bool, **args: Any
) -> dict[str, Value]:
    norm = Norm(center=False, **args)
    grads = _backward(grad_y, norm.y, cos, sin, interleaved, full_tables)
    return grads | norm.gradients(grads["x"])


_ROPE = Op(
    "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, bool full_tables=False) -> (Tensor y)",
    _describe,
    _forward,
    _backward,
)
_RMS_NORM_ROPE = Op(
    "rms_norm_rope(Tensor x, Tensor? weight, Tensor cos, Tensor sin, float eps=1e-06, float weight_offset=0.,"
    " bool interleaved=False, bool full_tables=False) -> (Tensor y)",
    _describe,
    _forward_normed,
    _backward_normed,
)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, full_tables: bool = False
) -> Tensor:
    """Rotate pairs of columns of `x`.

    Args:
        x: Queries or keys. The result has its shape and dtype.
        cos, sin: One column for each pair; their other dimensions broadcast to `x`'s. With `h` columns
            they rotate the first `2 * h` of `x`, and the rest pass through.
        interleaved: Pair columns `2i` and `2i + 1` (Flux, Wan) rather than `i` and `i + h` (Llama).
        full_tables: The tables have a column for each column of `x`, as Transformers and Diffusers make them.

    >>> rope(torch.tensor([1.0, 2.0, 3.0]), torch.zeros(1), torch.ones(1))
    tensor([-2.,  1.,  3.])
    """
    return _ROPE(x, cos, sin, interleaved, full_tables)


def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    full_tables: bool = False,
) -> Tensor:
    """`rope(rms_norm(x, weight), cos, sin)`, with no rounding between the two.

    >>> rms_norm_rope(torch.tensor([1.0, 7.0]), None, torch.zeros(1), torch.ones(1))
    tensor([-1.4000,  0.2000])
    """
    return _RMS_NORM_ROPE(x, weight, cos, sin, eps, weight_offset, interleaved, full_tables)
