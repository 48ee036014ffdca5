"""RMSNorm and LayerNorm, with modulation after them and a gated residual before."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compiler.expression import Value
from .._compiler.norm import Norm, plus, times
from .._compiler.rows import Arguments, Rows
from .._runtime.op import Op


def default_eps(x: Tensor) -> float:
    """What `torch.nn.RMSNorm` takes for an eps of None: that of the dtype which it computes in."""
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps


def check_norm(args: Arguments, main: Tensor) -> None:
    for name in ("weight", "bias"):
        if args.get(name) is not None and args[name].shape[-1:] != main.shape[-1:]:
            raise args.error(
                f"{name} has shape {tuple(args[name].shape)}, but rows have {main.shape[-1]} columns"
            )
    args.check_optional(main.shape, "weight", "bias", "gate", "scale", "shift")
    if not args["eps"] >= 0:
        raise args.error(f"eps is {args['eps']}, but must not be negative")


def _describe(args: Arguments) -> Rows:
    x = args.tensor("x", min_dim=1)
    check_norm(args, x)
    return Rows(x.shape, {"y": (x.shape, x.dtype)})


def _describe_add(args: Arguments) -> Rows:
    residual = args.tensor("residual", min_dim=1)
    args.check_broadcasts("x", residual.shape)
    check_norm(args, residual)
    return Rows(residual.shape, dict.fromkeys(("y", "s"), (residual.shape, residual.dtype)))


def _forward(**args: Any) -> dict[str, Value]:
    return {"y": Norm(**args).y}


def _backward(grad_y: Value, **args: Any) -> dict[str, Value]:
    return Norm(**args).gradients(grad_y)


def _forward_add(residual: Value, x: Value, gate: Value | None, **args: Any) -> dict[str, Value]:
    s = (residual + times(x, gate)).rounded(residual.dtype)
    return {"y": Norm(s, **args).y, "s": s}


def _backward_add(
    grad_y: Value, grad_s: Value | None, s: Value, residual: Value, x: Value, gate: Value | None, **args: Any
) -> dict[str, Value]:
    grads = Norm(s, **args).gradients(grad_y)
    total = plus(grads["x"], grad_s)
    return grads | {"residual": total, "x": times(total, gate), "gate": total * x}


_RMS_NORM = Op(
    "rms_norm(Tensor x, Tensor? weight=None, Tensor? scale=None, Tensor? shift=None,"
    " float eps=1e-06, float weight_offset=0.) -> (Tensor y)",
    _describe,
    partial(_forward, center=False),
    partial(_backward, center=False),
)
_LAYER_NORM = Op(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? scale=None, Tensor? shift=None,"
    " float eps=1e-05) -> (Tensor y)",
    _describe,
    partial(_forward, center=True),
    partial(_backward, center=True),
)
_ADD_RMS_NORM = Op(
    "add_rms_norm(Tensor residual, Tensor x, Tensor? weight=None, Tensor? gate=None, Tensor? scale=None,"
    " Tensor? shift=None, float eps=1e-06, float weight_offset=0.) -> (Tensor y, Tensor s)",
    _describe_add,
    partial(_forward_add, center=False),
    partial(_backward_add, center=False),
)
_ADD_LAYER_NORM = Op(
    "add_layer_norm(Tensor residual, Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? gate=None,"
    " Tensor? scale=None, Tensor? shift=None, float eps=1e-05) -> (Tensor y, Tensor s)",
    _describe_add,
    partial(_forward_add, center=True),
    partial(_backward_add, center=True),
)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """RMSNorm over the last dimension, then `* (1 + scale) + shift`.

    Args:
        x: The input. The result has its shape and dtype.
        weight: Multiplies each column.
        eps: Added to the mean square.
        weight_offset: Added to `weight`, if there is one; Gemma uses 1.
        scale, shift: Modulation. Each broadcasts to `x`.

    >>> rms_norm(torch.tensor([1.0, 7.0]), torch.tensor([10.0, 1.0]))
    tensor([2.0000, 1.4000])
    """
    return _RMS_NORM(x, weight, scale, shift, eps, weight_offset)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """LayerNorm over the last dimension, then `* (1 + scale) + shift`. The arguments are as in `rms_norm`.

    >>> layer_norm(torch.tensor([1.0, 7.0]), scale=torch.tensor([1.0, 2.0]))
    tensor([-2.0000,  3.0000])
    """
    return _LAYER_NORM(x, weight, bias, scale, shift, eps)


def add_rms_norm(
    residual: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(s, ...), s)`, where `s = residual + x * gate` has `residual`'s shape and dtype.

    >>> add_rms_norm(torch.tensor([0.0, 6.0]), torch.ones(2))
    (tensor([0.2000, 1.4000]), tensor([1., 7.]))
    """
    return _ADD_RMS_NORM(residual, x, weight, gate, scale, shift, eps, weight_offset)


def add_layer_norm(
    residual: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(s, ...), s)`, where `s = residual + x * gate` has `residual`'s shape and dtype.

    >>> add_layer_norm(torch.zeros(2), torch.ones(2), gate=torch.tensor([1.0, 7.0]))
    (tensor([-1.0000,  1.0000]), tensor([1., 7.]))
    """
    return _ADD_LAYER_NORM(residual, x, weight, bias, gate, scale, shift, eps)
