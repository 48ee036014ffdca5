"""The scaled cast to FP8."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._compiler.expression import Value, as_value, where
from .._compiler.rows import Arguments, Rows, compute_dtype
from .._runtime.kernel import Kernel
from .._runtime.op import register
from .._runtime.sharded import is_dtensor
from .._torch_private import below_autograd, is_transformed

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_SMALLEST_SCALE = 2.0**-126  # its reciprocal is finite


def _describe(args: Arguments) -> Rows:
    x, dtype = args.tensor("x", min_dim=1), args["dtype"]
    if dtype not in _FORMATS:
        raise args.error(f"dtype is {dtype}, but must be one of {', '.join(map(str, _FORMATS))}")
    if x.shape[-1] == 0:
        raise args.error("x has no columns")
    by_row = (*x.shape[:-1], 1), compute_dtype(x)
    args.check_optional(by_row[0], "scale")
    return Rows(x.shape, {"data": (x.shape, dtype), "scales": by_row, "peaks": by_row})


def _formula(x: Value, scale: Value | None, dtype: torch.dtype) -> dict[str, Value]:
    def over_the_row(value: Value, reduce: Any) -> Value:
        return reduce(value) if value.domain else value

    limit, spoiled = torch.finfo(dtype).max, x * 0.0  # NaN where x is not finite, which a clamp would hide
    peak = over_the_row(abs(x), Value.max) + over_the_row(spoiled, Value.sum)
    scale = scale or _scale_for(peak, limit)
    y = x * (1 / scale)
    clamped = where(y < -limit, -limit, where(y > limit, limit, y))
    return {"data": where(spoiled <= 0.0, clamped, as_value(math.nan)), "scales": scale, "peaks": peak}


def _scale_for(peak: Value, limit: float) -> Value:
    scale = peak / limit
    return where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


def _describe_scales(args: Arguments) -> Rows:
    rows = _describe(args)
    return Rows(rows.shape, {"scales": rows.outputs["scales"]})


_ARGUMENTS = ("x", "scale"), ("dtype",)
_CAST = Kernel("quantize", *_ARGUMENTS, _describe, _formula)
_SCALES = Kernel("quantize", *_ARGUMENTS, _describe_scales, _formula)


def _quantize(
    run: Any, x: Tensor, scale: Tensor | None, dtype: torch.dtype, rowwise: bool
) -> tuple[Tensor, ...]:
    if scale is None and not rowwise:  # No element can be cast before all have been seen.
        scale = _largest(run(_SCALES, (x, None, dtype))[0], _SMALLEST_SCALE)
    data, scales, peaks = run(_CAST, (x, scale, dtype))
    if rowwise:
        return data, scales, peaks
    assert scale is not None
    if scale.numel() != 1:
        raise Arguments("quantize", {}).error(f"scale has shape {tuple(scale.shape)}, but rowwise is False")
    return data, scale.to(peaks.dtype, copy=True).reshape(()), _largest(peaks, 0.0)


def _largest(values: Tensor, least: float) -> Tensor:
    return values.amax() if values.numel() else values.new_full((), least)


def _run(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    # Triton has the cast to E4M3 from Ada on.
    is_old = x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device) < (8, 9)
    return _quantize(Kernel.composite if is_old else Kernel.__call__, x, *args)


def _composite(x: Tensor, scale: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    return _quantize(Kernel.composite, x.detach(), scale if scale is None else scale.detach(), *options)


_QUANTIZE: Any = register(
    "quantize(Tensor x, Tensor? scale, ScalarType dtype, bool rowwise) -> (Tensor, Tensor, Tensor)",
    run=_run,
    fake=lambda *args: _quantize(Kernel.empty, *args),
    composite=_composite,
    autograd=lambda keys, *args: (
        _composite(*args) if is_transformed() else below_autograd(_QUANTIZE, keys, args)
    ),
)


def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, scale: Tensor | None = None, rowwise: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(data, scale, amax)`, where `data * scale` is near `x`. None of them has a gradient.

    Values out of range saturate. An element that is not finite becomes NaN, and so does its `amax`.

    Args:
        x: `[..., width]`.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale: What to divide by. By default it takes `amax`, the largest magnitude, to the dtype's largest.
        rowwise: Whether `scale` and `amax` are `[..., 1]`, one for each row, or 0-d.

    >>> data, scale, amax = quantize(torch.tensor([896.0, -35.0]))
    >>> data.float(), scale, amax
    (tensor([448., -18.]), tensor(2.), tensor(896.))
    """
    if is_dtensor(x):
        raise Arguments("quantize", {}).error("x is a DTensor: pass its to_local()")
    return _QUANTIZE(x, scale, dtype, rowwise)
