"""How a Linear is split among ranks, and so what it exchanges before and after each product."""

from typing import Any, NamedTuple

from torch import Tensor

from .group import Pending


class Split(NamedTuple):
    mode: str | None  # "column", "row", or None for a whole layer, which exchanges nothing
    group: Any
    splits_sequence: bool

    @property
    def gathers_input(self) -> bool:
        return self.mode == "column" and self.splits_sequence

    @property
    def gathers_gradient(self) -> bool:
        return self.mode == "row" and self.splits_sequence

    def whole_input(self, x: Any) -> Pending:
        return self.group.all_gather(_sequence(x)) if self.gathers_input else lambda: x

    def summed(self, partial: Tensor) -> Pending:
        """A row's output, or the gradient of a column's input."""
        if self.splits_sequence:
            return self.group.reduce_scatter(_sequence(partial))
        return self.group.all_reduce(partial)


WHOLE = Split(None, None, False)

# The widths of the outputs of columns that have not said whether they are gated, until a row or another
# Linear of that width runs. Modules that are called one by one, or hidden in others, meet nowhere else.
unpaired_widths: set[int] = set()


def unknown_pairing(activation: str) -> ValueError:
    return ValueError(
        f"cannot tell whether {activation} splits the whole output of the column-parallel Linear before it: "
        "give that Linear, and any whose output is added to it, gated=True or gated=False"
    )


def _sequence(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"a sequence-parallel Linear needs [sequence, ..., features], not {tuple(x.shape)}")
    return x
