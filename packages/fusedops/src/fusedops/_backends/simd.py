"""A program's row loop as LLVM vector code, for use inside a numba function.

numba has no 16-bit floats, and vectorises a reduction only under flags that drop NaN handling, so the
vectors are explicit. A row's own numbers are held in every lane, which leaves one kind of value.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._compiler.expression import Address, in_order
from .._compiler.program import Program, Step, Store, Sweep
from .._compiler.reuse import Reuse
from .vectors import F32, F64, I8, I32, I64, STORED, Vectors, constant, filled

_BLOCK_VECTORS = 16  # summed in float32

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "copysign": "copysign", "floor": "floor"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_IDENTITY = {"sum": 0.0, "max": -math.inf}


class RowLoop(Vectors):
    """Emits the loop over `count` rows, each from column `start` to `stop`."""

    def __init__(self, builder: Any, lanes: int, program: Program, reuse: Reuse, *args: Any) -> None:
        any_nan = any(load.dtype not in ("bfloat16", "int64", "int32", "bool") for load in program.loads)
        super().__init__(builder, lanes, any_nan=any_nan)
        self.program = program
        self.addresses, self.strides, self.options, self.count, start, self.width, self.half = args
        self.bounds = {
            "all": (start, self.width),
            "half": (I64(0), self.half),
            "rest": (I64(0), builder.sub(self.width, builder.shl(self.half, I64(1)))),
            **{domain: (I64(0), I64(width)) for domain, width in program.fixed_widths.items()},
        }
        # In these domains a vector holds its even columns and then its odd ones, which suits bfloat16.
        parts = [(a.part, a.dtype) for a in program.addresses if a.part]
        self.unzipped = {part.domain for part, dtype in parts if dtype == "bfloat16"}
        self.unzipped -= {part.domain for part, _ in parts if part.paired}

        self.next_rows: dict[str, Any] = {}
        self.rows: dict[str, Any] = {}  # where each tensor's current row begins
        self.values: dict[int, Any] = {}
        self.reloads: dict[int, Address] = {}
        self.reuse = reuse
        self.stashes: dict[int, Any] = {}  # where a row of each reused step is kept
        self.in_stash: set[int] = set()
        self.column: Any = None
        self.left: Any = None  # how many columns there are, in a row's last, partial vector

    def emit(self) -> None:
        b = self.b
        walks = {
            name: (self.word(self.addresses, slot), self.word(self.strides, slot))
            for slot, name in enumerate(self.program.tensors)
        }
        for index, step in enumerate(self.program.steps):
            if step.op in ("option", "width"):
                self.value(index)
        self.rows = {name: b.inttoptr(first, I8.as_pointer()) for name, (first, _) in walks.items()}
        for index in (*self.reuse.across_rows, *self.reuse.across_sweeps):
            domain = self.program.steps[index].domain
            assert domain
            start, stop = self.bounds[domain]
            self.stashes[index] = self.call(
                "malloc", I8.as_pointer(), b.mul(b.add(stop, I64(self.lanes)), I64(4))
            )
            if index in self.reuse.across_rows:
                self.sweep(Sweep([], domain, [], []), start, stop, also=[index])
        with cgutils.for_range(b, self.count) as loop:
            for name, (first, stride) in walks.items():
                self.rows[name] = b.inttoptr(b.add(first, b.mul(loop.index, stride)), I8.as_pointer())
                self.next_rows[name] = b.gep(self.rows[name], [stride])
            for sweep in self.program.sweeps():
                for index in sweep.numbers:
                    self.value(index)
                if sweep.domain:
                    self.sweep(sweep, *self.bounds[sweep.domain])
                else:
                    for store in sweep.stores:
                        self.store(store)
        for memory in self.stashes.values():
            self.call("free", ir.VoidType(), memory)

    def word(self, words: Any, index: int) -> Any:
        return self.b.load(self.b.gep(words, [I64(index)]))

    def sweep(self, sweep: Sweep, start: Any, stop: Any, also: Sequence[int] = ()) -> None:
        b, lanes = self.b, self.lanes
        whole = b.add(start, b.and_(b.sub(stop, start), I64(-lanes)))
        totals = self.accumulators(sweep)
        sums = [total for index, total in totals.items() if self.program.steps[index].op == "sum"]
        with self.columns(start, whole, sums) as column:
            newly_stashed = self.body(sweep, totals, column, None, also)
        with b.if_then(b.icmp_signed("<", whole, stop)):
            self.body(sweep, totals, whole, b.trunc(b.sub(stop, whole), I32), also)
        self.in_stash |= newly_stashed
        for index in sweep.reductions:
            self.values[index] = self.across_lanes(self.program.steps[index].op, b.load(totals[index]))
        # Later sweeps read a rounded result back, which is cheaper than computing it again.
        for store in sweep.stores:
            step = self.program.steps[store.step]
            if step.op == "round" and step.attr == store.address.dtype and not store.accumulate:
                self.reloads[store.step] = store.address

    def body(
        self, sweep: Sweep, accumulators: dict[int, Any], column: Any, left: Any, also: Sequence[int]
    ) -> set[int]:
        """One vector of a sweep. It `also` computes those steps, and gives the ones that it stashes."""
        numbers, self.column, self.left = dict(self.values), column, left
        for index in sweep.reductions:
            step = self.program.steps[index]
            value = self.value(step.args[0])
            if left:
                exists = self.b.icmp_signed("<", self.lane_columns(sweep.domain), self.splat(left))
                value = self.b.select(exists, value, filled(value, _IDENTITY[step.op]))
            self.gather(index, accumulators[index], value)
        if not left and any(self.program.steps[store.step].level for store in sweep.stores):
            self.prefetch(sweep.domain)
        for store in sweep.stores:
            self.value(store.step)
        for store in sweep.stores:
            self.store(store)
        for index in also:
            self.value(index)
        computed = [index for index in self.stashes if index in self.values and index not in self.in_stash]
        for index in computed:
            self.b.store(self.values[index], self.stash(index), align=4)
        self.values = numbers
        return set(computed)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.b, start, stop, I64(step)) as (index, _):
            yield index

    @contextlib.contextmanager
    def columns(self, start: Any, stop: Any, sums: list[Any]) -> Iterator[Any]:
        """Loop over whole vectors. After each block the sums move to float64, so that no error piles up."""
        b, block_size = self.b, _BLOCK_VECTORS * self.lanes
        if not sums:
            with self.loop(start, stop, self.lanes) as column:
                yield column
            return
        wide_zeros = constant(F64, [0.0] * self.lanes)
        wide_sums = [cgutils.alloca_once_value(b, wide_zeros) for _ in sums]

        def total(narrow: Any, wide: Any) -> Any:
            return b.fadd(b.load(wide), b.fpext(b.load(narrow), wide_zeros.type))

        with self.loop(start, stop, block_size) as block:
            end = b.add(block, I64(block_size))
            has_more = b.icmp_signed("<", end, stop)
            with self.loop(block, b.select(has_more, end, stop), self.lanes) as column:
                yield column
            with b.if_then(has_more):
                for narrow, wide in zip(sums, wide_sums, strict=True):
                    b.store(total(narrow, wide), wide)
                    b.store(constant(F32, [0.0] * self.lanes), narrow)
        with b.if_then(b.icmp_signed(">", b.sub(stop, start), I64(block_size))):
            for narrow, wide in zip(sums, wide_sums, strict=True):
                b.store(b.fptrunc(total(narrow, wide), narrow.type.pointee), narrow)

    def lane_columns(self, domain: str | None) -> Any:
        columns = list(range(self.lanes))
        return constant(I32, columns[0::2] + columns[1::2] if domain in self.unzipped else columns)

    # Reductions

    def accumulators(self, sweep: Sweep) -> dict[int, Any]:
        steps = self.program.steps
        return {
            index: cgutils.alloca_once_value(self.b, constant(F32, [_IDENTITY[steps[index].op]] * self.lanes))
            for index in sweep.reductions
        }

    def combine(self, op: str, total: Any, value: Any) -> Any:
        if op == "sum":
            return self.b.fadd(total, value, flags=["contract"])
        return self.b.select(self.b.fcmp_ordered(">", value, total), value, total)

    def gather(self, index: int, accumulator: Any, value: Any) -> None:
        self.b.store(self.combine(self.program.steps[index].op, self.b.load(accumulator), value), accumulator)

    def across_lanes(self, op: str, vector: Any) -> Any:
        while vector.type.count > 2:
            vector = self.combine(op, *self.halves(vector))
        return self.splat(self.combine(op, *(self.b.extract_element(vector, I32(lane)) for lane in (0, 1))))

    # Arithmetic

    def value(self, index: int) -> Any:
        steps = self.program.steps
        in_memory = {*self.reloads, *self.in_stash}
        for each in in_order([index], lambda i: () if i in in_memory else steps[i].args, self.values):
            if each in self.in_stash:
                self.values[each] = self.b.load(self.stash(each), align=4)
            elif each in self.reloads:
                self.values[each] = self.load(self.reloads[each])
            else:
                self.values[each] = self.compute(steps[each], *(self.values[arg] for arg in steps[each].args))
        return self.values[index]

    def compute(self, step: Step, *args: Any) -> Any:
        b = self.b
        if step.domain is None and step.op in ("div", "sqrt"):
            # These are slow, and a row's own number needs few lanes.
            return self.broadcast(
                self.compute(step._replace(domain="all"), *(self.pick(a, [0, 1]) for a in args))
            )
        if step.op in _ARITHMETIC:
            return getattr(b, _ARITHMETIC[step.op])(*args, flags=["contract"])
        if step.op in _FUNCTIONS:
            return self.function(_FUNCTIONS[step.op], *args)
        match step.op:
            case "load":
                return self.load(step.attr)
            case "constant":
                return constant(F32, [step.attr] * self.lanes)
            case "option":
                bits = self.word(self.options, self.program.options.index(step.attr))
                return self.splat(b.fptrunc(b.bitcast(bits, F64), F32))
            case "width":
                return self.splat(b.sitofp(self.width, F32))
            case "spread" | "detach":
                return args[0]
            case "to_float":
                return (
                    args[0]
                    if args[0].type.element == F32
                    else b.sitofp(args[0], ir.VectorType(F32, self.lanes))
                )
            case "sin" | "cos":
                return self.sine(args[0], step.op)
            case "neg":
                return b.fneg(args[0])
            case "lt" | "le" | "eq":
                return b.fcmp_ordered(_COMPARISONS[step.op], *args)
            case "where":
                return b.select(*args)
            case "exponent":
                bits = self.bits_as(args[0], I32)
                return self.bits_as(b.shl(bits, filled(bits, 23)), F32)
            case "significand":
                bits = self.bits_as(args[0], I32)
                return self.bits_as(
                    b.or_(b.and_(bits, filled(bits, 0x7FFFFF)), filled(bits, 0x3F800000)), F32
                )
            case "binade":
                bits = self.bits_as(args[0], I32)
                biased = b.and_(b.lshr(bits, filled(bits, 23)), filled(bits, 255))
                return b.sitofp(b.sub(biased, filled(bits, 127)), args[0].type)
            case "round" if step.attr == "bfloat16":
                return self.concatenate(*self.unzip(self.zip(*self.halves(args[0]), step.attr), step.attr))
            case "round":
                return self.widen(self.narrow(args[0], step.attr), step.attr)
            case "member":
                return args[0][step.attr]
            case "pair":
                return args
            case "equals":
                return self.splat(b.icmp_signed("==", b.extract_element(args[0], I32(0)), I64(step.attr)))
            case "is_in_range":
                return self.splat(b.icmp_unsigned("<", b.extract_element(args[0], I32(0)), self.width))
            case "is_column":
                lane = b.sub(b.extract_element(args[0], I32(0)), self.column)
                lane = b.select(b.icmp_unsigned("<", lane, I64(self.lanes)), lane, I64(self.lanes))
                return b.icmp_signed("==", self.splat(b.trunc(lane, I32)), self.lane_columns("all"))
        raise AssertionError(step.op)

    # Memory

    def prefetch(self, domain: str | None) -> None:
        """Sweeps after the first find their row in the cache, which leaves memory free to fetch the next."""
        for step in self.program.steps:
            if step.op == "load" and step.domain == domain:
                pointer = self.b.bitcast(self.locate(step.attr, self.next_rows)[0], I8.as_pointer())
                self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def stash(self, index: int) -> Any:
        pointer = self.b.gep(self.stashes[index], [self.b.mul(self.column, I64(4))])
        return self.b.bitcast(pointer, ir.VectorType(F32, self.lanes).as_pointer())

    def locate(self, address: Address, rows: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """A pointer to the current vector of a tensor, and how many elements it has if it is partial."""
        b, element = self.b, STORED[address.dtype]
        pointer = b.bitcast((rows or self.rows)[address.name], element.as_pointer())
        count, length = 2 if address.dtype == "complex64" else 1, None
        if part := address.part:
            group = 2 if part.paired else 1
            offset = b.add(b.mul(self.column, I64(group)), b.mul(self.half, I64(part.halves_before)))
            pointer, count = b.gep(pointer, [b.add(offset, I64(part.offset))]), group * self.lanes
            length = self.left and b.mul(self.left, I32(group))
        return b.bitcast(pointer, ir.VectorType(element, count).as_pointer()), length

    def load(self, address: Address) -> Any:
        stored, dtype = self.read(*self.locate(address)), address.dtype
        if address.part is None:
            if dtype == "complex64":
                return tuple(map(self.broadcast, self.halves(stored)))
            return self.broadcast(self.widen(stored, dtype))
        if address.part.paired:
            return self.unzip(stored, dtype)
        if address.part.domain in self.unzipped:
            return self.concatenate(*self.unzip(stored, dtype))
        return self.widen(stored, dtype)

    def store(self, store: Store) -> None:
        value, (_, dtype, part, _) = self.value(store.step), store.address
        if part is None:
            number = self.b.extract_element(self.narrow(value, dtype), I32(0))
            pointer = self.b.bitcast(self.locate(store.address)[0], number.type.as_pointer())
            self.b.store(number, pointer, align=1)
            return
        if part.paired:
            stored = self.zip(value[0], value[1], dtype)
        elif part.domain in self.unzipped:
            stored = self.zip(*self.halves(value), dtype)
        else:
            stored = self.narrow(value, dtype)
        pointer, length = self.locate(store.address)
        if store.accumulate:
            stored = self.b.fadd(self.read(pointer, length), stored, flags=["contract"])
        self.write(stored, pointer, length)
