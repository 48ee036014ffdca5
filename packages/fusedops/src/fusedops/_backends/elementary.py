"""Float32 functions from plain arithmetic, for back ends that lack them as vector code.

The coefficients are weighted minimax fits or series, highest power first.
"""

import math
from collections.abc import Sequence

from .._compiler.expression import Value, apply, as_value, bounded_exp, copysign, equal, floor, log, where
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
# erf(x) / x in powers of x^2, for |x| < 0.75
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7, -1, -1)]
# (2 atanh(s) - 2 s) / s^3 in powers of s^2, for |s| < 0.18
_LOG = (2 / 9, 2 / 7, 2 / 5, 2 / 3)

_LN2_HIGH = 0.693359375  # short, so that its products with exponents are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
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


def _bounded_exp(x: Value) -> Value:
    power, fraction = _power_and_fraction(where(x < -88.0, -88.0, x))
    return power * (fraction + 1)


def _clamped(x: Value, low: float, high: float) -> Value:
    return where(x < low, low, where(x > high, high, x))


def _reduced(x: Value) -> tuple[Value, Value]:
    """n, biased, and r such that x = n ln(2) + r."""
    biased = x * math.log2(math.e) + _TO_INTEGER
    n = biased - _TO_INTEGER
    return biased, x - n * _LN2_HIGH - n * _LN2_LOW


def _scaled_exp(biased: Value, r: Value) -> Value:
    """2^n e^r, by two factors, since 2^n alone may be out of range."""
    is_small = biased < _TO_INTEGER
    power = apply("exponent", biased + where(is_small, 32.0, -2.0))
    return (_polynomial(r, _EXP) * r + 1) * power * where(is_small, 2.0**-32, 4.0)


def _exp(x: Value) -> Value:
    return _scaled_exp(*_reduced(_clamped(x, -105.0, 89.0)))


def _expm1(x: Value) -> Value:
    biased, r = _reduced(_clamped(x, -30.0, 89.0))
    half, fraction = apply("exponent", biased - 1), _polynomial(r, _EXP) * r
    return where(abs(x) < 0.25, fraction, 2 * (half * fraction + (half - 0.5)))


def _power_of_two(large: Value, small: Value) -> Value:
    """Of the sum of two numbers, which is not rounded. It is exact for an integer."""
    biased = _clamped(large + small, -152.0, 129.0) + _TO_INTEGER
    return _scaled_exp(biased, _clamped(large - (biased - _TO_INTEGER) + small, -0.6, 0.6) * math.log(2))


def _exponent_and_log(x: Value) -> tuple[Value, Value]:
    """n and ln(m) such that x = 2^n m, with m near 1. Where the logarithm is not finite, n is that."""
    is_subnormal = x < 2.0**-126
    normal = where(is_subnormal, x * 2.0**24, x)
    m, n = apply("significand", normal), apply("binade", normal) - where(is_subnormal, 24.0, 0.0)
    is_high = m > math.sqrt(2)
    f, n = where(is_high, 0.5 * m, m) - 1, where(is_high, n + 1, n)
    s = f / (2 + f)
    n = where(x > 0.0, where(x < math.inf, n, x), where(equal(x, 0.0), -math.inf, math.nan))
    return n, f - s * (f - _polynomial(s * s, _LOG) * (s * s))


def _log(x: Value) -> Value:
    n, rest = _exponent_and_log(x)
    return n * math.log(2) + rest


def _log2(x: Value) -> Value:
    n, rest = _exponent_and_log(x)
    return n + rest * math.log2(math.e)


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(correction) < 1.0, correction, 0.0)


def _pow(x: Value, y: Value) -> Value:
    n, rest = _exponent_and_log(abs(x))
    y = _clamped(y, -1e30, 1e30)  # so that it gives zero with a zero
    is_finite = abs(n) < math.inf
    short = where(is_finite, y.rounded("bfloat16"), y)  # Its product with n is exact.
    size = _power_of_two(short * n, where(is_finite, (y - short) * n, 0.0) + y * (rest * math.log2(math.e)))
    if_integer = where(equal(floor(0.5 * y), 0.5 * y), size, copysign(size, x))
    if_fraction = where(x < 0.0, where(x > -math.inf, math.nan, size), size)
    return where(
        equal(y, 0.0), 1.0, where(equal(x, 1.0), 1.0, where(equal(floor(y), y), if_integer, if_fraction))
    )


def _erf(x: Value) -> Value:
    far = copysign(1 - 2 * _normal_cdf(-math.sqrt(2) * abs(x)), x)
    return where(abs(x) < 0.75, _polynomial(x * x, _ERF) * x, far)


def _tanh(x: Value) -> Value:
    doubled = 2 * abs(x)
    power, fraction = _power_and_fraction(where(doubled > 20.0, 20.0, doubled))
    expm1 = power * fraction + (power - 1)
    return copysign(expm1 / (expm1 + 2), x)


def _normal_cdf(x: Value) -> Value:
    t = 1 / (1 + 0.3 * abs(x))
    tail = _polynomial(t, _TAIL) * t * bounded_exp(-0.5 * x * x)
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
    "bounded_exp": _bounded_exp,
    "exp": _exp,
    "expm1": _expm1,
    "power_of_two": lambda x: _power_of_two(x, as_value(0.0)),
    "pow": _pow,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + bounded_exp(-where(x < -88.8, -88.8, x))),
    "tanh": _tanh,
    "normal_cdf": _normal_cdf,
    "atan2": _atan2,
}
