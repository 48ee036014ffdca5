"""LLVM vector idioms, partial vectors, and conversion between float32 and the types that tensors hold."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._compiler.expression import FLOAT8

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

STORED = {"float32": F32, "complex64": F32, "bfloat16": I16, "float16": F16, "int64": I64, "int32": I32}
STORED |= dict.fromkeys(("bool", *FLOAT8), I8)

# (sin(r) - r) / r^3 in powers of r^2, for |r| <= pi / 2
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1)]
_PI = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15  # as a sum of three in float32


def constant(element: Any, values: Iterable[float]) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(element, len(values)), values)


def filled(like: Any, value: float) -> Any:
    return constant(like.type.element, [value] * like.type.count)


def suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


class Vectors:
    def __init__(self, builder: Any, lanes: int, *, any_nan: bool) -> None:
        """`any_nan` allows for NaNs with low bits set, which bfloat16 inputs and arithmetic never give."""
        self.b, self.lanes, self.any_nan = builder, lanes, any_nan

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def function(self, name: str, *args: Any) -> Any:
        return self.call(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

    def pick(self, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
        """Callers take at least two lanes of a computed value: LLVM 22 aborts on one lane of a select."""
        return self.b.shuffle_vector(vector, second or vector, constant(I32, lanes))

    def broadcast(self, vector: Any) -> Any:
        return self.pick(vector, [0] * self.lanes)

    def splat(self, number: Any, count: int = 0) -> Any:
        single = self.b.insert_element(ir.VectorType(number.type, 1)(None), number, I32(0))
        return self.pick(single, [0] * (count or self.lanes))

    def read(self, pointer: Any, length: Any) -> Any:
        """Load a vector, or with a `length` only its start. The other lanes then hold anything."""
        b, kind = self.b, pointer.type.pointee
        if not length:
            return b.load(pointer, align=1)
        others = kind(None)
        if kind.element in (I16, F16):
            # AVX2 masks only 32-bit words, so an odd last element comes by way of the other lanes.
            last = b.load(b.gep(b.bitcast(pointer, I16.as_pointer()), [b.sub(length, I32(1))]), align=1)
            others, length = self.bits_as(self.splat(last, kind.count), I32, 1 / 2), b.lshr(length, I32(1))
        words = others.type
        mask = b.icmp_signed("<", constant(I32, range(words.count)), self.splat(length, words.count))
        pointer = b.bitcast(pointer, words.as_pointer())
        loaded = self.call(f"llvm.masked.load.{suffix(words)}.p0", words, pointer, I32(1), mask, others)
        return b.bitcast(loaded, kind)

    def write(self, vector: Any, pointer: Any, length: Any) -> None:
        """Store a vector, or its start. A masked store is slower, so that goes by powers of two."""
        b, element = self.b, vector.type.element
        if not length:
            b.store(vector, pointer, align=1)
            return
        pointer = b.bitcast(pointer, element.as_pointer())
        while vector.type.count > 2:
            low, high = self.halves(vector)
            size = b.and_(length, I32(low.type.count))
            is_stored = b.icmp_signed("!=", size, I32(0))
            with b.if_then(is_stored):
                b.store(low, b.bitcast(pointer, low.type.as_pointer()), align=1)
            pointer, vector = b.gep(pointer, [size]), b.select(is_stored, high, low)
        with b.if_then(b.trunc(length, ir.IntType(1))):
            b.store(b.extract_element(vector, I32(0)), pointer, align=1)

    def halves(self, vector: Any) -> tuple[Any, Any]:
        count = vector.type.count
        return self.pick(vector, range(count // 2)), self.pick(vector, range(count // 2, count))

    def concatenate(self, low: Any, high: Any) -> Any:
        return self.pick(low, range(2 * low.type.count), high)

    def evens_and_odds(self, vector: Any) -> tuple[Any, Any]:
        count = vector.type.count
        return self.pick(vector, range(0, count, 2)), self.pick(vector, range(1, count, 2))

    def bits_as(self, vector: Any, element: Any, ratio: float = 1) -> Any:
        return self.b.bitcast(vector, ir.VectorType(element, int(vector.type.count * ratio)))

    def widen(self, stored: Any, dtype: str) -> Any:
        b, count = self.b, stored.type.count
        if dtype == "bfloat16":
            bits = b.zext(stored, ir.VectorType(I32, count))
            return self.bits_as(b.shl(bits, filled(bits, 16)), F32)
        if dtype == "bool":
            return b.uitofp(b.icmp_unsigned("!=", stored, filled(stored, 0)), ir.VectorType(F32, count))
        if dtype == "int32":
            return b.sext(stored, ir.VectorType(I64, count))
        return b.fpext(stored, ir.VectorType(F32, count)) if dtype == "float16" else stored

    def narrow(self, value: Any, dtype: str) -> Any:
        if dtype in FLOAT8:
            return self.float8(value, *FLOAT8[dtype])
        if dtype == "bfloat16":
            return self.zip(*self.evens_and_odds(value), dtype)
        return self.b.fptrunc(value, ir.VectorType(F16, value.type.count)) if dtype == "float16" else value

    def sine(self, x: Any, name: str) -> Any:
        """`sin` or `cos`. Large arguments go to the C library, which takes one number at a time."""
        b, count, phase = self.b, x.type.count, 0.5 * (name == "cos")
        turns = self.function("rint", self.function("fma", x, filled(x, 1 / math.pi), filled(x, phase)))
        r, multiple = x, b.fsub(filled(x, phase), turns)
        for part in _PI:
            r = self.function("fma", multiple, filled(x, part), r)
        sign = b.shl(b.fptosi(turns, ir.VectorType(I32, count)), constant(I32, [31] * count))
        r = self.bits_as(b.xor(self.bits_as(r, I32), sign), F32)
        square, series = b.fmul(r, r), filled(r, _SINE[0])
        for coefficient in _SINE[1:]:
            series = self.function("fmuladd", series, square, filled(r, coefficient))
        result = cgutils.alloca_once_value(b, self.function("fmuladd", b.fmul(series, square), r, r))
        is_large = b.fcmp_unordered(">", self.function("fabs", x), filled(x, 1e5))
        with b.if_then(b.icmp_unsigned("!=", b.bitcast(is_large, ir.IntType(count)), ir.IntType(count)(0))):
            b.store(b.select(is_large, self.function(name, x), b.load(result)), result)
        return b.load(result)

    def float8(self, value: Any, fraction: int, bias: int) -> Any:
        """Round to nearest even. The value must be in range, or NaN."""
        b, dropped, size = self.b, 23 - fraction, self.function("fabs", value)
        bits = self.bits_as(size, I32)
        odd = b.and_(b.lshr(bits, filled(bits, dropped)), filled(bits, 1))
        nudge = (1 << dropped - 1) - 1 - (127 - bias << 23)
        normal = b.lshr(b.add(b.add(bits, odd), filled(bits, nudge)), filled(bits, dropped))
        # Adding this power of two leaves the number of subnormal steps in the low bits.
        subnormal = self.bits_as(b.fadd(size, filled(size, 2.0 ** (dropped + 1 - bias))), I32)
        code = b.select(b.fcmp_ordered("<", size, filled(size, 2.0 ** (1 - bias))), subnormal, normal)
        code = b.select(b.fcmp_unordered("uno", size, size), filled(bits, 0x7F), code)
        sign = b.and_(b.lshr(self.bits_as(value, I32), filled(bits, 24)), filled(bits, 0x80))
        return b.trunc(b.or_(code, sign), ir.VectorType(I8, value.type.count))

    def unzip(self, stored: Any, dtype: str) -> tuple[Any, Any]:
        """Widen the even and the odd elements. For bfloat16, that takes one instruction each."""
        if dtype != "bfloat16":
            return self.evens_and_odds(self.widen(stored, dtype))
        words = self.bits_as(stored, I32, 1 / 2)
        evens, odds = self.b.shl(words, filled(words, 16)), self.b.and_(words, filled(words, -1 << 16))
        return self.bits_as(evens, F32), self.bits_as(odds, F32)

    def zip(self, evens: Any, odds: Any, dtype: str) -> Any:
        """The inverse of `unzip`, rounding to nearest even."""
        b, count = self.b, evens.type.count
        if dtype != "bfloat16":
            return self.narrow(
                self.pick(evens, (i // 2 + i % 2 * count for i in range(2 * count)), odds), dtype
            )
        if self.any_nan:
            evens, odds = (
                b.select(b.fcmp_unordered("uno", v, v), filled(v, float("nan")), v) for v in (evens, odds)
            )
        evens, odds = self.bits_as(evens, I32), self.bits_as(odds, I32)

        def blend(low: Any, high: Any) -> Any:
            lanes = (i + i % 2 * 2 * count for i in range(2 * count))
            return self.pick(self.bits_as(low, I16, 2), lanes, self.bits_as(high, I16, 2))

        # Working on 16-bit halves rounds both vectors at once.
        kept = blend(b.lshr(evens, filled(evens, 16)), odds)
        dropped = blend(evens, b.shl(odds, filled(odds, 16)))
        is_even = b.and_(b.not_(kept), filled(kept, 1))
        return b.add(kept, b.lshr(self.function("usub.sat", dropped, is_even), filled(kept, 15)))
