"""RMSNorm and LayerNorm, with a derivative that takes fewer sweeps than one that is worked out."""

from __future__ import annotations

from .expression import Value, sqrt, where


class Norm:
    """The formula of the whole family, and its derivative."""

    def __init__(
        self,
        x: Value,
        *,
        center: bool,
        eps: Value | float,
        weight: Value | None,
        weight_offset: Value | float = 0.0,
        bias: Value | None = None,
        scale: Value | None = None,
        shift: Value | None = None,
    ) -> None:
        # The mean of a row far from zero is inexact. Its error is measured along with the variance.
        self.rough = x - x.mean() if center else x
        self.error = self.rough.mean() if center else None
        variance = (self.rough * self.rough).mean()
        if self.error:
            variance = variance - self.error * self.error
            variance = where(variance < 0.0, 0.0, variance)
        self.rstd = 1 / sqrt(variance + eps)
        self.normal = _minus(self.rough, self.error) * self.rstd
        self.weight = weight + weight_offset if weight and weight_offset else weight
        self.affine = plus(times(self.normal, self.weight), bias)
        self.gain = 1 + scale if scale else None
        self.y = plus(times(self.affine, self.gain), shift)

    def gradients(self, grad_y: Value) -> dict[str, Value]:
        grad_affine = times(grad_y, self.gain)
        grad_normal = times(grad_affine, self.weight)
        mean = grad_normal.mean() if self.error else None
        # Taken with the unscaled row, so that this sum shares a sweep with the variance.
        along = _minus((grad_normal * self.rough).mean(), mean and times(mean, self.error)) * self.rstd
        return {
            "x": (_minus(grad_normal, mean) - self.normal * along) * self.rstd,
            "weight": grad_affine * self.normal,
            "bias": grad_affine,
            "scale": grad_y * self.affine,
            "shift": grad_y,
        }


def plus(value: Value, optional: Value | None) -> Value:
    return value + optional if optional else value


def _minus(value: Value, optional: Value | None) -> Value:
    return value - optional if optional else value


def times(value: Value, optional: Value | None) -> Value:
    return value * optional if optional else value
