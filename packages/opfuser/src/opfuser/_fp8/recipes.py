"""How scales are chosen."""

from dataclasses import dataclass

import torch

from .quantizer import Quantizer


class Recipe:
    """Makes an operation's quantizers. A Linear has "forward" 0 and 1, input and weight, and "backward" 0."""

    def make_quantizer(self, mode: str, index: int) -> Quantizer:
        return Quantizer(format_for(mode))


@dataclass(frozen=True)
class CurrentScaling(Recipe):
    """Each tensor's scale comes from its own largest magnitude. With `rowwise`, each row has one."""

    rowwise: bool = False

    def make_quantizer(self, mode: str, index: int) -> Quantizer:
        return Quantizer(format_for(mode), rowwise=self.rowwise)


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """Each tensor's scale comes from its largest magnitude in earlier steps, if that still suits it.

    Args:
        amax_history_len: How many steps are remembered.
        margin: Leaves room for values `2 ** margin` times as large.
    """

    amax_history_len: int = 1024
    margin: float = 0

    def __post_init__(self) -> None:
        if type(self.amax_history_len) is not int or self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be a positive integer, not {self.amax_history_len!r}")
        if not 0 <= self.margin <= 16:
            raise ValueError(f"margin must be from 0 to 16, not {self.margin!r}")


def format_for(mode: str) -> torch.dtype:
    return torch.float8_e4m3fn if mode == "forward" else torch.float8_e5m2
