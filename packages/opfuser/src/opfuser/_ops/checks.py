"""Argument checks that the operations share."""

from collections.abc import Sequence

from torch import Tensor


def check_sizes(op: object, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{type(op).__name__}: {name} must be a positive integer, not {size!r}")


def check_trailing_shape(name: str, x: Tensor, shape: Sequence[int]) -> None:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} needs an input whose shape ends in {tuple(shape)}, not {tuple(x.shape)}")
