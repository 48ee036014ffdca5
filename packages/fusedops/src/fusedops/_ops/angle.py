"""The phase of real and complex numbers."""

import math

import torch
from torch import Tensor

from .._compiler.expression import Value, atan2, copysign, pair, unpair, where
from .._compiler.rows import Arguments, Rows
from .._runtime.op import Op

# The angle of -0.0 is 0 in torch 2.13, and pi in 2.16.
_MINUS_ZERO_IS_NEGATIVE = bool(torch.tensor(-0.0, device="cpu").angle())


def _describe(args: Arguments) -> Rows:
    x = args.tensor("x", (torch.float32, torch.bfloat16, torch.float16, torch.complex64))
    return Rows(x.shape, {"y": (x.shape, torch.float32 if x.is_complex() else x.dtype)}, elementwise=True)


def _forward(x: Value) -> dict[str, Value]:
    if x.dtype != "complex64":
        sign = copysign(1.0, x) if _MINUS_ZERO_IS_NEGATIVE else x
        return {"y": where(abs(x) >= 0.0, where(sign < 0.0, math.pi, 0.0), x)}
    real, imaginary = unpair(x)
    return {"y": atan2(imaginary, real)}


def _backward(grad_y: Value, x: Value) -> dict[str, Value | float]:
    if x.dtype != "complex64":
        return {"x": 0.0}
    real, imaginary = unpair(x)
    # Scaled first, since the squared modulus may not fit in float32.
    size = where(abs(real) < abs(imaginary), abs(imaginary), abs(real))
    is_zero = size <= 0.0
    size = where(is_zero, 1.0, size)
    real, imaginary = real / size, imaginary / size
    factor = where(is_zero, 0.0, grad_y) / where(is_zero, 1.0, real * real + imaginary * imaginary)
    return {"x": pair(-imaginary * factor / size, real * factor / size)}


_ANGLE = Op("angle(Tensor x) -> (Tensor y)", _describe, _forward, _backward)


def angle(x: Tensor) -> Tensor:
    """`torch.angle` for float32, bfloat16, float16 and complex64: the phase, in radians.

    >>> angle(torch.tensor([1j, -1, 1]))
    tensor([1.5708, 3.1416, 0.0000])
    """
    return _ANGLE(x)
