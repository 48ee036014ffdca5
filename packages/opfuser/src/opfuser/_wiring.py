"""Where the extra inputs of a run of operations come from, and where its extra outputs go."""

from collections.abc import Sequence

from ._layout import Item


class Wiring:
    """Numbers each extra tensor as a wire. The two ends of a Residual share theirs.

    Attributes:
        reads: Per item, the wires of its extra inputs.
        writes: Per item, the wires of its extra outputs.
        inputs: The wires fed from outside, in order.
        outputs: The wires that lead outside, in order.
        skips: The wires that belong to a Residual. One that is also an input or an output has its
            other end outside the run.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self.reads: list[list[int]] = []
        self.writes: list[list[int]] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.skips: list[int] = []
        count = 0
        for item in items:
            reads = list(range(count, count + item.num_extra_inputs))
            count += item.num_extra_inputs
            writes = list(range(count, count + item.num_extra_outputs))
            count += item.num_extra_outputs
            open_skips = [wire for wire in self.outputs if wire in self.skips]
            if item.is_skip_end and reads and open_skips:
                reads = [open_skips[-1]]
                self.outputs.remove(open_skips[-1])
            else:
                self.inputs += reads
                self.outputs += writes
                self.skips += reads + writes if item.is_skip_end else []
            self.reads.append(reads)
            self.writes.append(writes)
