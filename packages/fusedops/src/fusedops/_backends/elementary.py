"""Float32 functions from plain arithmetic, for back ends that lack them as vector code.

The coefficients are weighted minimax fits, highest power first.
"""

import math
from collections.abc import Sequence

from .._compiler.expression import Value, apply, as_value, copysign, exp, where
from .._compiler.program import Expansions

# (e^r - 1) / r for |r| <= ln(2) / 2
_EXP = (0.00138436537, 0.0083741555, 0.0416680016, 0.166664317, 0.49999994, 1.0)
# (atan(t) - t) / t^3 in powers of t^2, for 0 <= t <= 1
_ATAN = (
    0.0029206886, -0.0163679142, 0.0432118364, -0.0755221248,
    0.106660038, -0.142110556, 0.199937731, -0.333331525,
)  # fmt: skip
# cdf(-a) * exp(a^2 / 2) / t in powers of t = 1 / (1 + 0.3 a), for a >= 0
_TAIL = (
    0.0359519124, -0.157819837, 0.206330255, -0.0524876453,
    0.127199501, 0.100583516, 0.120599568, 0.119642735,
)  # fmt: skip

_TO_INTEGER = 1.5 * 2**23 + 127  # adding it rounds, and leaves a biased exponent in the low bits


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = as_value(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


def _power_and_fraction(x: Value) -> tuple[Value, Value]:
    """2^n and f such that e^x = 2^n (1 + f), for |x| < 89. The ends of that range give 0 and infinity."""
    biased = x * math.log2(math.e) + _TO_INTEGER
    r = x - (biased - _TO_INTEGER) * math.log(2)
    return apply("exponent", biased), _polynomial(r, _EXP) * r


def _exp(x: Value) -> Value:
    power, fraction = _power_and_fraction(where(x < -88.0, -88.0, x))
    return power * (fraction + 1)


def _tanh(x: Value) -> Value:
    doubled = 2 * abs(x)
    power, fraction = _power_and_fraction(where(doubled > 20.0, 20.0, doubled))
    expm1 = power * fraction + (power - 1)
    return copysign(expm1 / (expm1 + 2), x)


def _normal_cdf(x: Value) -> Value:
    t = 1 / (1 + 0.3 * abs(x))
    tail = _polynomial(t, _TAIL) * t * exp(-0.5 * x * x)
    return where(x < 0.0, tail, 1 - tail)


def _atan2(y: Value, x: Value) -> Value:
    across, up = abs(x), abs(y)
    steep = across < up
    small, large = where(steep, across, up), where(steep, up, across)
    ratio = where(large <= small, where(large <= 0.0, small, 1.0), small / large)  # not 0/0 or inf/inf
    square = ratio * ratio
    angle = _polynomial(square, _ATAN) * square * ratio + ratio
    angle = where(steep, math.pi / 2 - angle, angle)
    return copysign(where(copysign(1.0, x) < 0.0, math.pi - angle, angle), y)


EXPANSIONS: Expansions = {
    "exp": _exp,
    "sigmoid": lambda x: 1 / (1 + exp(-where(x < -88.8, -88.8, x))),
    "tanh": _tanh,
    "normal_cdf": _normal_cdf,
    "atan2": _atan2,
}
