"""A transposing copy as LLVM vector code. PyTorch's moves one element at a time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .vectors import I32, I64, constant


class Transposition:
    """Emits the copy of `count` rows, from a source where they are neighbours and columns lie `apart`."""

    def __init__(self, builder: Any, side: int, itemsize: int, *args: Any) -> None:
        addresses, strides, _, self.count, self.start, self.stop, self.apart = args
        self.b, self.side, self.element = builder, side, ir.IntType(8 * itemsize)
        self.source, self.target = (
            builder.inttoptr(builder.load(builder.gep(addresses, [I64(slot)])), self.element.as_pointer())
            for slot in range(2)
        )
        self.pitch = builder.sdiv(builder.load(builder.gep(strides, [I64(1)])), I64(itemsize))

    def emit(self) -> None:
        b, zero = self.b, I64(0)
        rows = b.and_(self.count, I64(-self.side))
        columns = b.add(self.start, b.and_(b.sub(self.stop, self.start), I64(-self.side)))
        self.squares(self.side, (zero, rows), (self.start, columns))
        self.squares(1, (zero, rows), (columns, self.stop))
        self.squares(1, (rows, self.count), (self.start, self.stop))

    def squares(self, side: int, rows: tuple[Any, Any], columns: tuple[Any, Any]) -> None:
        b, half = self.b, side // 2
        kind = ir.VectorType(self.element, side).as_pointer()
        interleavings = [constant(I32, (at + i // 2 + i % 2 * side for i in range(side))) for at in (0, half)]

        def line(base: Any, outer: Any, index: int, stride: Any, inner: Any) -> Any:
            return b.bitcast(b.gep(base, [b.add(b.mul(b.add(outer, I64(index)), stride), inner)]), kind)

        with (
            cgutils.for_range_slice(b, *rows, I64(side)) as (row, _),
            cgutils.for_range_slice(b, *columns, I64(side)) as (column, _),
        ):
            lines = [b.load(line(self.source, column, i, self.apart, row), align=1) for i in range(side)]
            # Each round of interleaving moves one bit of a line's number into the number of the lane.
            for _ in range(half.bit_length()):
                pairs = zip(lines[:half], lines[half:], strict=True)
                lines = [b.shuffle_vector(*pair, lanes) for pair in pairs for lanes in interleavings]
            for index, vector in enumerate(lines):
                b.store(vector, line(self.target, row, index, self.pitch, column), align=1)
