"""What a pipeline keeps for backward: each tensor once, and none that is cheap to make again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._private import write_count
from .op import BasicOperation, OperationContext


class OutputOf(NamedTuple):
    """Stands for a tensor that the operation at `position` will recompute."""

    position: int


class Recorder:
    """Collects what the operations save during one forward pass."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        # Per operation and saved tensor: an index into `tensors`, a recipe, or None.
        self.slots: list[list[int | OutputOf | None]] = []
        self._indices: dict[int, int] = {}
        self._offer: tuple[Tensor, int, OutputOf] | None = None

    def record(self, ctx: OperationContext) -> None:
        """Take over the next operation's tensors."""
        tensors = ctx.to_save if ctx.requires_grad and ctx.to_save else ()
        self.slots.append([None if tensor is None else self._slot(tensor) for tensor in tensors])
        ctx.to_save, ctx.parameters = None, ()

    def offer(self, output: Tensor) -> None:
        """Note that the operation recorded last can recompute `output`."""
        self._offer = (output, write_count(output), OutputOf(len(self.slots) - 1))

    def _slot(self, tensor: Tensor) -> int | OutputOf:
        if self._offer is not None:
            output, writes, recipe = self._offer
            if tensor is output and write_count(tensor) == writes:
                return recipe
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._indices[id(tensor)]


class Player:
    """Hands the saved tensors back during one backward pass, last operation first."""

    def __init__(
        self,
        ops: Sequence[BasicOperation],
        slots: Sequence[Sequence[int | OutputOf | None]],
        tensors: Sequence[Tensor],
    ) -> None:
        self._ops = ops
        self._saved = [[tensors[slot] if isinstance(slot, int) else slot for slot in row] for row in slots]

    def saved_by(self, position: int) -> tuple[Any, ...]:
        return tuple(
            self._ops[entry.position].recompute_output(self.saved_by(entry.position))
            if isinstance(entry, OutputOf)
            else entry
            for entry in self._saved[position]
        )

    def release_from(self, position: int) -> None:
        del self._saved[position:]
