"""Activations, after a bias or as a gate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compiler.expression import Value, join, split
from .._compiler.rows import Arguments, Rows
from .._compiler.tracer import as_formula
from .._runtime.op import Op

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid"]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
}
ACTIVATIONS = {name: as_formula(function) for name, function in _FUNCTIONS.items()}


def _check_act(args: Arguments) -> None:
    if args["act"] not in ACTIVATIONS:
        raise args.error(f"act is {args['act']!r}, but must be one of {', '.join(ACTIVATIONS)}")


def _describe_bias_act(args: Arguments) -> Rows:
    x = args.tensor("x")
    args.check_optional(x.shape, "bias")
    _check_act(args)
    return Rows(x.shape, {"y": (x.shape, x.dtype)}, elementwise=True)


def _bias_act(x: Value, bias: Value | None, act: str) -> dict[str, Value]:
    return {"y": ACTIVATIONS[act](x + bias if bias else x)[0]}


def _bias_act_backward(grad_y: Value, x: Value, bias: Value | None, act: str) -> dict[str, Value]:
    _, back = ACTIVATIONS[act](x + bias if bias else x)
    return dict.fromkeys(("x", "bias"), back(grad_y))


def _describe_glu(args: Arguments) -> Rows:
    gate = args.tensor("gate")
    args.check_broadcasts("up", gate.shape)
    _check_act(args)
    return Rows(gate.shape, {"y": (gate.shape, gate.dtype)}, elementwise=True)


def _glu(gate: Value, up: Value, act: str) -> dict[str, Value]:
    return {"y": ACTIVATIONS[act](gate)[0] * up}


def _glu_backward(grad_y: Value, gate: Value, up: Value, act: str) -> dict[str, Value]:
    activated, back = ACTIVATIONS[act](gate)
    return {"gate": back(grad_y * up), "up": grad_y * activated}


def _describe_packed(args: Arguments) -> Rows:
    x = args.tensor("x", min_dim=1)
    if x.shape[-1] % 2:
        raise args.error(f"x has {x.shape[-1]} columns, which do not split into a gate half and an up half")
    _check_act(args)
    half = x.shape[-1] // 2
    return Rows(x.shape, {"y": ((*x.shape[:-1], half), x.dtype)}, half=half, halved=("y",))


def _packed(x: Value, act: str) -> dict[str, Value]:
    gate, up, _ = split(x)
    return _glu(gate, up, act)


def _packed_backward(grad_y: Value, x: Value, act: str) -> dict[str, Value]:
    gate, up, _ = split(x)
    grads = _glu_backward(grad_y, gate, up, act)
    return {"x": join(grads["gate"], grads["up"])}


_BIAS_ACT = Op(
    'bias_act(Tensor x, Tensor? bias=None, str act="gelu") -> (Tensor y)',
    _describe_bias_act,
    _bias_act,
    _bias_act_backward,
)
_GLU = Op('glu(Tensor gate, Tensor up, str act="silu") -> (Tensor y)', _describe_glu, _glu, _glu_backward)
_PACKED_GLU = Op(
    'packed_glu(Tensor x, str act="silu") -> (Tensor y)', _describe_packed, _packed, _packed_backward
)


def bias_act(x: Tensor, bias: Tensor | None = None, *, act: Activation = "gelu") -> Tensor:
    """Compute `act(x + bias)`. `bias` broadcasts to `x`.

    >>> bias_act(torch.tensor([-3.0, 2.0]), torch.ones(2), act="relu2")
    tensor([0., 9.])
    """
    return _BIAS_ACT(x, bias, act)


def glu(gate: Tensor, up: Tensor, *, act: Activation = "silu") -> Tensor:
    """Compute `act(gate) * up`: SwiGLU by default. `up` broadcasts to `gate`.

    >>> glu(torch.tensor([-1.0, 2.0]), torch.tensor([5.0, 5.0]), act="relu")
    tensor([ 0., 10.])
    """
    return _GLU(gate, up, act)


def packed_glu(x: Tensor, *, act: Activation = "silu") -> Tensor:
    """`glu` of the two halves of `x`'s last dimension. The first half is the gate.

    >>> packed_glu(torch.tensor([-1.0, 2.0, 5.0, 5.0]), act="relu")
    tensor([ 0., 10.])
    """
    return _PACKED_GLU(x, act)
