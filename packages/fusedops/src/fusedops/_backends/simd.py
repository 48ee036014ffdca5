"""A program's row loop as LLVM vector code, for use inside a numba function.

numba has no 16-bit floats, and vectorises a reduction only under flags that drop NaN handling, so the
vectors are explicit. A row's own numbers are held in every lane, which leaves one kind of value.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._expression import PARTS, Address
from .._program import Program, Step, Store, Sweep

LANES = 16
_BLOCK = 16 * LANES  # sums restart at this many columns, to keep rounding errors from piling up

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "complex64": 8, "int64": 8, "int32": 4}

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
_STORED = {"float32": F32, "complex64": F32, "bfloat16": I16, "float16": ir.HalfType(), "int64": I64, "int32": I32}
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "copysign": "copysign", "log": "log"}
_IDENTITY = {"sum": 0.0, "max": -math.inf}


def _vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def _constant(element: Any, value: float, count: int = LANES) -> Any:
    return ir.Constant(_vector(element, count), [value] * count)


def _indices(values: Any) -> Any:
    values = list(values)
    return ir.Constant(_vector(I32, len(values)), values)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class RowLoop:
    """Emits the loop over `count` rows, each from column `start` to `stop`."""

    def __init__(self, builder: Any, program: Program, *args: Any) -> None:
        self.b, self.program = builder, program
        self.addresses, self.strides, self.options, self.count, start, stop, self.half = args
        self.width = stop
        self.bounds = {
            "all": (start, stop),
            "half": (I64(0), self.half),
            "rest": (I64(0), builder.sub(stop, builder.shl(self.half, I64(1)))),
        }
        self.rows: dict[str, Any] = {}  # where each tensor's current row begins
        self.values: dict[int, Any] = {}
        self.reloads: dict[int, Address] = {}
        self.column: Any = None
        self.mask: Any = None  # set in a row's last, partial vector

    def emit(self) -> None:
        b = self.b
        walks = {
            name: (self.word(self.addresses, slot), self.word(self.strides, slot))
            for slot, name in enumerate(self.program.tensors)
        }
        for index, step in enumerate(self.program.steps):
            if step.op in ("option", "width"):
                self.value(index)
        with cgutils.for_range(b, self.count) as loop:
            for name, (first, stride) in walks.items():
                self.rows[name] = b.inttoptr(b.add(first, b.mul(loop.index, stride)), I8.as_pointer())
            for sweep in self.program.sweeps():
                for index in sweep.numbers:
                    self.value(index)
                if sweep.domain:
                    self.sweep(sweep, *self.bounds[sweep.domain])
                else:
                    for store in sweep.stores:
                        self.store(store)

    def sweep(self, sweep: Sweep, start: Any, stop: Any) -> None:
        b = self.b
        whole = b.add(start, b.and_(b.sub(stop, start), I64(-LANES)))
        totals = self.accumulators(sweep)
        if sweep.reductions:
            with self.loop(start, whole, _BLOCK) as block:
                partial = self.accumulators(sweep)
                end = b.add(block, I64(_BLOCK))
                with self.loop(block, b.select(b.icmp_signed("<", end, whole), end, whole), LANES) as column:
                    self.body(sweep, partial, column, None)
                for index in sweep.reductions:
                    self.gather(index, totals[index], b.load(partial[index]))
        else:
            with self.loop(start, whole, LANES) as column:
                self.body(sweep, totals, column, None)
        with b.if_then(b.icmp_signed("<", whole, stop)):
            left = self.splat(b.trunc(b.sub(stop, whole), I32))
            self.body(sweep, totals, whole, b.icmp_signed("<", _indices(range(LANES)), left))
        for index in sweep.reductions:
            self.values[index] = self.across_lanes(self.program.steps[index].op, b.load(totals[index]))
        # Later sweeps read a rounded result back, which is cheaper than computing it again.
        for store in sweep.stores:
            step = self.program.steps[store.step]
            if step.op == "round" and step.attr == store.address.dtype and not store.accumulate:
                self.reloads[store.step] = store.address

    def body(self, sweep: Sweep, accumulators: dict[int, Any], column: Any, mask: Any) -> None:
        numbers, self.column, self.mask = dict(self.values), column, mask
        for index in sweep.reductions:
            step = self.program.steps[index]
            value = self.value(step.args[0])
            if mask is not None:
                value = self.b.select(mask, value, _constant(F32, _IDENTITY[step.op]))
            self.gather(index, accumulators[index], value)
        for store in sweep.stores:
            self.value(store.step)
        for store in sweep.stores:
            self.store(store)
        self.values = numbers

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.b, start, stop, I64(step)) as (index, _):
            yield index

    # Reductions

    def accumulators(self, sweep: Sweep) -> dict[int, Any]:
        return {
            index: cgutils.alloca_once_value(self.b, _constant(F32, _IDENTITY[self.program.steps[index].op]))
            for index in sweep.reductions
        }

    def combine(self, op: str, total: Any, value: Any) -> Any:
        if op == "sum":
            return self.b.fadd(total, value, flags=["contract"])
        return self.b.select(self.b.fcmp_ordered(">", value, total), value, total)

    def gather(self, index: int, accumulator: Any, value: Any) -> None:
        total = self.combine(self.program.steps[index].op, self.b.load(accumulator), value)
        self.b.store(total, accumulator)

    def across_lanes(self, op: str, vector: Any) -> Any:
        while (count := vector.type.count) > 1:
            halves = self.pick(vector, range(count // 2)), self.pick(vector, range(count // 2, count))
            vector = self.combine(op, *halves)
        return self.pick(vector, [0] * LANES)

    # Arithmetic

    def value(self, index: int) -> Any:
        if index not in self.values:
            step = self.program.steps[index]
            if index in self.reloads:
                self.values[index] = self.load(self.reloads[index])
            else:
                self.values[index] = self.compute(step, *map(self.value, step.args))
        return self.values[index]

    def compute(self, step: Step, *args: Any) -> Any:
        b = self.b
        if step.op in _ARITHMETIC or step.op in _INTRINSICS:
            # The slow operations, on a row's own number, need only one lane.
            single = step.domain is None and step.op in ("div", "sqrt", "log")
            args = tuple(self.pick(arg, [0]) for arg in args) if single else args
            if step.op in _ARITHMETIC:
                result = getattr(b, _ARITHMETIC[step.op])(*args, flags=["contract"])
            else:
                result = self.call(f"llvm.{_INTRINSICS[step.op]}.{_suffix(args[0].type)}", args[0].type, *args)
            return self.pick(result, [0] * LANES) if single else result
        match step.op:
            case "load":
                return self.load(step.attr)
            case "constant":
                return _constant(F32, step.attr)
            case "option":
                bits = self.word(self.options, self.program.options.index(step.attr))
                return self.splat(b.fptrunc(b.bitcast(bits, ir.DoubleType()), F32))
            case "width":
                return self.splat(b.sitofp(self.width, F32))
            case "spread":
                return args[0]
            case "neg":
                return b.fneg(args[0])
            case "lt" | "le":
                return b.fcmp_ordered("<" if step.op == "lt" else "<=", *args)
            case "where":
                return b.select(*args)
            case "exponent":
                return b.bitcast(b.shl(b.bitcast(args[0], _vector(I32)), _constant(I32, 23)), _vector(F32))
            case "round":
                return self.widen(self.narrow(args[0], step.attr), step.attr)
            case "member":
                return self.pick(args[0], range(step.attr, 2 * LANES, 2))
            case "pair":
                return b.shuffle_vector(*args, _indices(i // 2 + i % 2 * LANES for i in range(2 * LANES)))
            case "equals":
                return b.icmp_signed("==", args[0], _constant(I64, step.attr))
            case "is_in_range":
                return self.splat(b.icmp_unsigned("<", b.extract_element(args[0], I32(0)), self.width))
            case "is_column":
                lane = b.sub(b.extract_element(args[0], I32(0)), self.column)
                lane = b.select(b.icmp_unsigned("<", lane, I64(LANES)), lane, I64(LANES))
                return b.icmp_signed("==", self.splat(b.trunc(lane, I32)), _indices(range(LANES)))
        raise AssertionError(step.op)

    def widen(self, stored: Any, dtype: str) -> Any:
        b, count = self.b, stored.type.count
        if dtype == "bfloat16":
            bits = b.shl(b.zext(stored, _vector(I32, count)), _constant(I32, 16, count))
            return b.bitcast(bits, _vector(F32, count))
        if dtype == "int32":
            return b.sext(stored, _vector(I64, count))
        return b.fpext(stored, _vector(F32, count)) if dtype == "float16" else stored

    def narrow(self, value: Any, dtype: str) -> Any:
        b, count = self.b, value.type.count
        if dtype != "bfloat16":
            return b.fptrunc(value, _vector(_STORED[dtype], count)) if dtype == "float16" else value
        bits, sixteen = b.bitcast(value, _vector(I32, count)), _constant(I32, 16, count)
        odd = b.and_(b.lshr(bits, sixteen), _constant(I32, 1, count))
        nearest = b.add(b.add(bits, _constant(I32, 0x7FFF, count)), odd)
        nearest = b.select(b.fcmp_unordered("uno", value, value), _constant(I32, 0x7FC00000, count), nearest)
        return b.trunc(b.lshr(nearest, sixteen), _vector(I16, count))

    # Memory

    def locate(self, address: Address) -> tuple[Any, Any]:
        """A pointer to the current vector of a tensor, and the mask of its elements."""
        b, element = self.b, _STORED[address.dtype]
        pointer = b.bitcast(self.rows[address.name], element.as_pointer())
        if address.part is None:
            count = 2 if address.dtype == "complex64" else 1
            return b.bitcast(pointer, _vector(element, count).as_pointer()), None
        part, mask = PARTS[address.part], self.mask
        group = 2 if part.paired else 1
        offset = b.add(b.mul(self.column, I64(group)), b.mul(self.half, I64(part.halves_before)))
        if mask is not None and part.paired:
            mask = self.pick(mask, (i // 2 for i in range(2 * LANES)))
        return b.bitcast(b.gep(pointer, [offset]), _vector(element, group * LANES).as_pointer()), mask

    def load(self, address: Address) -> Any:
        pointer, mask = self.locate(address)
        kind = pointer.type.pointee
        if mask is None:
            stored = self.b.load(pointer, align=1)
        else:
            stored = self.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, pointer, I32(1), mask, kind(None))
        value = self.widen(stored, address.dtype)
        return value if address.part else self.pick(value, list(range(kind.count)) * LANES)

    def store(self, store: Store) -> None:
        value = self.value(store.step)
        if store.accumulate:
            value = self.b.fadd(self.load(store.address), value, flags=["contract"])
        pointer, mask = self.locate(store.address)
        stored = self.narrow(value if store.address.part else self.pick(value, [0]), store.address.dtype)
        if mask is None:
            self.b.store(stored, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.{_suffix(stored.type)}.p0", ir.VoidType(), stored, pointer, I32(1), mask)

    # LLVM's idioms

    def word(self, words: Any, index: int) -> Any:
        return self.b.load(self.b.gep(words, [I64(index)]))

    def pick(self, vector: Any, lanes: Any) -> Any:
        return self.b.shuffle_vector(vector, vector, _indices(lanes))

    def splat(self, number: Any) -> Any:
        return self.pick(self.b.insert_element(_vector(number.type, 1)(None), number, I32(0)), [0] * LANES)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)
