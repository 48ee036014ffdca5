"""Rotary position embeddings, alone or after the RMSNorm of queries and keys."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._expression import Value, join, split
from .._op import Op
from .._rows import Arguments, Rows
from .norm import Norm, check_norm


def _describe(args: Arguments) -> Rows:
    x, half = args.tensor("x", min_dim=1), args.tensor("cos", min_dim=1).shape[-1]
    if 2 * half > x.shape[-1] or (half == 0 and x.shape[-1] != 0):
        raise args.error(
            f"cos has {half} columns and x has {x.shape[-1]}, but tables are half as wide as the part that"
            " they rotate (of a table that holds each angle twice, pass one copy)"
        )
    if args.tensor("sin", min_dim=1).shape[-1] != half:
        raise args.error(f"sin has {args['sin'].shape[-1]} columns, but cos has {half}")
    args.check_optional((*x.shape[:-1], half), "cos", "sin")
    if "eps" in args:
        check_norm(args, x)
    return Rows(x.shape, {"y": (x.shape, x.dtype)}, half=half, halved=("cos", "sin"))


def _rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    first, second, rest = split(x, interleaved=interleaved)
    return join(first * cos - second * sin, second * cos + first * sin, rest, interleaved=interleaved)


def _forward(x: Value, cos: Value, sin: Value, interleaved: bool) -> dict[str, Value]:
    return {"y": _rotate(x, cos, sin, interleaved)}


def _backward(grad_y: Value, x: Value, cos: Value, sin: Value, interleaved: bool) -> dict[str, Value]:
    first, second, _ = split(x, interleaved=interleaved)
    grad_first, grad_second, _ = split(grad_y, interleaved=interleaved)
    return {
        "x": _rotate(grad_y, cos, -sin, interleaved),
        "cos": grad_first * first + grad_second * second,
        "sin": grad_second * first - grad_first * second,
    }


def _forward_normed(cos: Value, sin: Value, interleaved: bool, **args: Any) -> dict[str, Value]:
    return _forward(Norm(center=False, **args).y, cos, sin, interleaved)


def _backward_normed(
    grad_y: Value, cos: Value, sin: Value, interleaved: bool, **args: Any
) -> dict[str, Value]:
    norm = Norm(center=False, **args)
    grads = _backward(grad_y, norm.y, cos, sin, interleaved)
    return grads | norm.gradients(grads["x"])


_ROPE = Op(
    "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor y)",
    _describe,
    _forward,
    _backward,
)
_RMS_NORM_ROPE = Op(
    "rms_norm_rope(Tensor x, Tensor? weight, Tensor cos, Tensor sin, float eps=1e-06, float weight_offset=0.,"
    " bool interleaved=False) -> (Tensor y)",
    _describe,
    _forward_normed,
    _backward_normed,
)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate pairs of columns of `x`.

    Args:
        x: Queries or keys. The result has its shape and dtype.
        cos, sin: One column for each pair; their other dimensions broadcast to `x`'s. With `h` columns
            they rotate the first `2 * h` of `x`, and the rest pass through.
        interleaved: Pair columns `2i` and `2i + 1` (Flux, Wan) rather than `i` and `i + h` (Llama).

    >>> rope(torch.tensor([1.0, 2.0, 3.0]), torch.zeros(1), torch.ones(1))
    tensor([-2.,  1.,  3.])
    """
    return _ROPE(x, cos, sin, interleaved)


def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`rope(rms_norm(x, weight), cos, sin)`, with no rounding between the two.

    >>> rms_norm_rope(torch.tensor([1.0, 7.0]), None, torch.zeros(1), torch.ones(1))
    tensor([-1.4000,  0.2000])
    """
    return _RMS_NORM_ROPE(x, weight, cos, sin, eps, weight_offset, interleaved)
