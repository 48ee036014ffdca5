"""Activations, after a bias or as a gate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor

from .._compiler.expression import Value, exp, join, normal_cdf, sigmoid, split, where
from .._compiler.rows import Arguments, Rows
from .._runtime.op import Op

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid"]

# An activation gives its value, and the function that takes a gradient back through it.
Activated = tuple[Value, Callable[[Value], Value]]


def _self_gated(x: Value, logit: Value, slope: Value | float | None = None) -> Activated:
    """x * sigmoid(logit), where the logit is a function of x, with a slope of 1 unless given."""
    gate = sigmoid(logit)
    bump = gate * (1 - gate) * x  # First, since it is zero wherever `x * slope` would overflow.
    return x * gate, lambda grad: grad * (gate + (bump * slope if slope else bump))


def _gelu_tanh(x: Value) -> Activated:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    return _self_gated(x, x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x))


def _gelu(x: Value) -> Activated:
    cdf = normal_cdf(x)
    return x * cdf, lambda grad: grad * (cdf + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


def _relu(x: Value) -> Activated:
    return where(x < 0.0, 0.0, x), lambda grad: where(x <= 0.0, 0.0, grad)


def _relu2(x: Value) -> Activated:
    y, back = _relu(x)
    return y * y, lambda grad: back(2 * y * grad)


def _sigmoid(x: Value) -> Activated:
    y = sigmoid(x)
    return y, lambda grad: grad * y * (1 - y)


ACTIVATIONS: dict[str, Callable[[Value], Activated]] = {
    "silu": lambda x: _self_gated(x, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: _self_gated(x, 1.702 * x, 1.702),
    "relu": _relu,
    "relu2": _relu2,
    "sigmoid": _sigmoid,
}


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
