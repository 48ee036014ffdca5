"""Each operation of a traced formula: its value in the language of `expression`, and its derivative."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .expression import (
    Value,
    apply,
    as_value,
    atan2,
    bounded_exp,
    copysign,
    equal,
    exp,
    expm1,
    floor,
    log,
    log1p,
    normal_cdf,
    primitive,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from .norm import Norm
from .segments import concatenated, cut, interleaved, padded
from .sums import row_sum

# A value, and the function from its gradient to those of the operands. Operands that it leaves out have none.
Ruled = tuple[Value, Callable[[Value], Sequence[Value | None]]]

_MULTIPLIED_POWERS = 8


def _unary(function: Callable[[Value], Value], back: Callable[[Value, Value, Value], Value]) -> Any:
    """`back` takes the gradient, the operand and the value."""

    def rule(x: Value) -> Ruled:
        y = function(x)
        return y, lambda grad: [back(grad, x, y)]

    return rule


def _without_gradient(function: Callable[..., Value]) -> Callable[..., Ruled]:
    return lambda *args: (function(*args), lambda grad: [])


def _stepwise(function: Callable[[Value], Value]) -> Any:
    return _unary(function, lambda grad, x, y: as_value(0.0))


def _sign(x: Value) -> Value:
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0))


def _nearest(x: Value) -> Value:
    below = floor(x)
    even = where(equal(floor(0.5 * below), 0.5 * below), below, below + 1)
    return copysign(where(x - below < 0.5, below, where(x - below > 0.5, below + 1, even)), x)


def _cosh(x: Value) -> Value:
    root = exp(0.5 * abs(x))  # The exponential itself overflows before its half does.
    return 0.5 * root * root + 0.5 / root / root


def _sinh(x: Value) -> Value:
    return tanh(x) * _cosh(x)


def _hypot_with_one(x: Value) -> Value:
    return where(abs(x) > 1e9, abs(x), sqrt(1 + x * x))


def _asinh(x: Value) -> Value:
    near = log1p(abs(x) + x * x / (1 + _hypot_with_one(x)))
    return copysign(where(abs(x) > 1e9, log(abs(x)) + math.log(2), near), x)


def _acosh(x: Value) -> Value:
    return where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _other_leg(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _bell(x: Value) -> Value:
    return bounded_exp(-(x * x)) * (2 / math.sqrt(math.pi))


def _self_gated(x: Value, logit: Value, slope: Value | None = None) -> Ruled:
    """x * sigmoid(logit), where the logit is a function of x, with a slope of 1 unless given."""
    gate = sigmoid(logit)
    bump = gate * (1 - gate) * x  # First, since it is zero wherever `x * slope` would overflow.
    return x * gate, lambda grad: [grad * (gate + (bump * slope if slope else bump))]


def _gelu_tanh(x: Value) -> Ruled:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    return _self_gated(x, x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x))


def _gelu(x: Value) -> Ruled:
    cdf = normal_cdf(x)
    return x * cdf, lambda grad: [grad * (cdf + x * bounded_exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))]


def _raised(x: Value, exponent: float) -> Value:
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if not (abs(exponent) <= _MULTIPLIED_POWERS and exponent == int(exponent)):
        return apply("pow", x, exponent)
    product = functools.reduce(operator.mul, [x] * abs(int(exponent)) or [as_value(1.0)])
    return product if exponent >= 0 else 1 / product


def _power(x: Value, exponent: float) -> Ruled:
    slope = exponent * _raised(x, exponent - 1) if exponent else as_value(0.0)
    return _raised(x, exponent), lambda grad: [grad * slope]


def _pow(x: Value, y: Value) -> Ruled:
    power = apply("pow", x, y)
    along_x = where(equal(y, 0.0), 0.0, y * apply("pow", x, y - 1))
    along_y = where(where(equal(x, 0.0), y, -1.0) >= 0.0, 0.0, power * log(x))
    return power, lambda grad: [grad * along_x, grad * along_y]


def _div(a: Value, b: Value) -> Ruled:
    quotient = a / b
    return quotient, lambda grad: [grad / b, -(grad * quotient / b)]


def _atan2(y: Value, x: Value) -> Ruled:
    square = x * x + y * y
    scale = where(equal(square, 0.0), 0.0, 1 / square)
    return atan2(y, x), lambda grad: [grad * x * scale, -(grad * y * scale)]


def _choice(a: Value, b: Value, larger: bool, share_of_tie: float) -> Ruled:
    """The larger or the smaller, or NaN if either is. At a tie, `a` gets this share of the gradient."""
    a_wins, b_wins = (a > b, a < b) if larger else (a < b, a > b)
    return where(b_wins, b, where(equal(b, b), a, b)), lambda grad: [
        where(b_wins, 0.0, where(a_wins, grad, grad * share_of_tie) if share_of_tie != 1 else grad),
        where(a_wins, 0.0, where(b_wins, grad, grad * (1 - share_of_tie))),
    ]


def _amax(x: Value) -> Ruled:
    peak = Value("max", (x,), attr="differentiable") + where(equal(x, x), 0.0, x).sum()
    is_peak = where(equal(x, peak), 1.0, 0.0)
    return peak, lambda grad: [is_peak * (grad / is_peak.sum())]


def _softmax(x: Value) -> Ruled:
    powers = bounded_exp(x - x.max())
    y = powers * (1 / powers.sum())
    return y, lambda grad: [y * (grad - row_sum(grad * y))]


def _log_softmax(x: Value) -> Ruled:
    shifted = x - x.max()
    powers = bounded_exp(shifted)
    return shifted - log(powers.sum()), lambda grad: [grad - powers * (row_sum(grad) / powers.sum())]


def _logsumexp(x: Value) -> Ruled:
    peak = where(abs(x.max()) < math.inf, x.max(), 0.0)
    powers = exp(x - peak)
    return peak + log(powers.sum()), lambda grad: [powers * (grad / powers.sum())]


def _norm(x: Value, eps: Value, center: bool) -> Ruled:
    norm = Norm(x, center=center, eps=eps, weight=None)
    return norm.y, lambda grad: [norm.gradients(grad)["x"]]


def _slice(x: Value, start: int, length: int, step: int) -> Ruled:
    return cut(x, start, length, step), lambda grad: [padded(grad, x.domain, start, step)]


def _cat(*pieces: Value) -> Ruled:
    row = concatenated(pieces)
    return row, lambda grad: [cut(grad, start, length) for start, length in row.attr]


def _zip(first: Value, second: Value) -> Ruled:
    row = interleaved(first, second)
    return row, lambda grad: [cut(grad, start, row.attr, 2) for start in (0, 1)]


_sin, _cos = primitive("sin"), primitive("cos")

# These take one operand, and go by the names of PyTorch's functions.
UNARY: dict[str, Callable[[Value], Ruled]] = {
    "neg": _unary(operator.neg, lambda grad, x, y: -grad),
    "abs": _unary(abs, lambda grad, x, y: grad * _sign(x)),
    "reciprocal": _unary(lambda x: 1 / x, lambda grad, x, y: -(grad * y * y)),
    "sqrt": _unary(sqrt, lambda grad, x, y: grad / (2 * y)),
    "rsqrt": _unary(lambda x: 1 / sqrt(x), lambda grad, x, y: -0.5 * grad * y * y * y),
    "exp": _unary(exp, lambda grad, x, y: grad * y),
    "exp2": _unary(primitive("power_of_two"), lambda grad, x, y: grad * y * math.log(2)),
    "expm1": _unary(expm1, lambda grad, x, y: grad * exp(x)),
    "log": _unary(log, lambda grad, x, y: grad / x),
    "log2": _unary(primitive("log2"), lambda grad, x, y: grad / (x * math.log(2))),
    "log10": _unary(lambda x: log(x) / math.log(10), lambda grad, x, y: grad / (x * math.log(10))),
    "log1p": _unary(log1p, lambda grad, x, y: grad / (1 + x)),
    "sin": _unary(_sin, lambda grad, x, y: grad * _cos(x)),
    "cos": _unary(_cos, lambda grad, x, y: -(grad * _sin(x))),
    "tan": _unary(lambda x: _sin(x) / _cos(x), lambda grad, x, y: grad * (1 + y * y)),
    "asin": _unary(lambda x: atan2(x, _other_leg(x)), lambda grad, x, y: grad / _other_leg(x)),
    "acos": _unary(lambda x: atan2(_other_leg(x), x), lambda grad, x, y: -(grad / _other_leg(x))),
    "atan": _unary(lambda x: atan2(x, 1.0), lambda grad, x, y: grad / (1 + x * x)),
    "sinh": _unary(_sinh, lambda grad, x, y: grad * _cosh(x)),
    "cosh": _unary(_cosh, lambda grad, x, y: grad * _sinh(x)),
    "tanh": _unary(tanh, lambda grad, x, y: grad * (1 - y * y)),
    "asinh": _unary(_asinh, lambda grad, x, y: grad / _hypot_with_one(x)),
    "acosh": _unary(_acosh, lambda grad, x, y: grad / (sqrt(x - 1) * sqrt(x + 1))),
    "atanh": _unary(lambda x: 0.5 * (log1p(x) - log1p(-x)), lambda grad, x, y: grad / ((1 - x) * (1 + x))),
    "erf": _unary(primitive("erf"), lambda grad, x, y: grad * _bell(x)),
    "erfc": _unary(lambda x: 2 * normal_cdf(-math.sqrt(2) * x), lambda grad, x, y: -(grad * _bell(x))),
    "sigmoid": _unary(sigmoid, lambda grad, x, y: grad * y * (1 - y)),
    "log_sigmoid": _unary(
        lambda x: where(x > 0.0, 0.0, x) - log1p(exp(-abs(x))), lambda grad, x, y: grad * sigmoid(-x)
    ),
    "sign": _stepwise(_sign),
    "floor": _stepwise(floor),
    "ceil": _stepwise(lambda x: -floor(-x)),
    "trunc": _stepwise(lambda x: copysign(floor(abs(x)), x)),
    "round": _stepwise(_nearest),
}

RULES: dict[str, Callable[..., Ruled]] = {
    **UNARY,
    "add": lambda a, b: (a + b, lambda grad: [grad, grad]),
    "sub": lambda a, b: (a - b, lambda grad: [grad, -grad]),
    "mul": lambda a, b: (a * b, lambda grad: [grad * b, grad * a]),
    "div": _div,
    "power": _power,
    "pow": _pow,
    "atan2": _atan2,
    "choice": _choice,
    "where": lambda c, a, b: (where(c, a, b), lambda grad: [None, where(c, grad, 0.0), where(c, 0.0, grad)]),
    "cast": lambda x, dtype: (x.rounded(dtype), lambda grad: [grad]),
    "relu": _unary(lambda x: where(x < 0.0, 0.0, x), lambda grad, x, y: where(x <= 0.0, 0.0, grad)),
    "silu": lambda x: _self_gated(x, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    # The root in a norm or a deviation, which PyTorch gives no gradient at zero.
    "root": _unary(sqrt, lambda grad, x, y: where(equal(y, 0.0), 0.0, grad / (2 * y))),
    "sum": lambda x: (x.sum(), lambda grad: [grad]),
    "mean": lambda x: (x.mean(), lambda grad: [grad / Value("count", attr=x.domain)]),
    "amax": _amax,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "norm": _norm,
    "slice": _slice,
    "cat": _cat,
    "zip": _zip,
    "like": _without_gradient(lambda model, number: number),
    **{op: _without_gradient(primitive(op)) for op in ("lt", "le", "eq", "detach", "to_float")},
}

# The operations in which a column depends on others.
ACROSS_COLUMNS = {
    *("sum", "mean", "amax", "softmax", "log_softmax", "logsumexp", "norm"),
    *("slice", "cat", "zip"),
}
