"""Works out a launch from shapes, strides and dtypes, and writes the function that makes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._backends import Backend
from .._backends.grid import Grid, coalesce
from .._compiler.expression import Part
from .._compiler.program import Program
from .._compiler.rows import Arguments, Rows, Shape, dense_strides, extent
from .._compiler.signature import OUTPUT, Formula, Signature, signature_of, trace
from .guards import Guarded, Layout
from .launch import Operand, launcher_for
from .memory import Allocator
from .script import Script

# Gives the outputs, or None if the arguments are not of the kind that it was made for.
Plan = Callable[[Sequence[Any]], list[Tensor] | None]


def guarded(run: Plan, args: Arguments, rows: Rows) -> Plan:
    """A plan that calls `run`."""
    script = Script(args.op)
    Guarded(script, args, rows)
    script.do(f"return {script.constant(run)}(args)")
    return script.function()


def compiled(formula: Formula, args: Arguments, rows: Rows, backend: Backend) -> Plan:
    """A plan that runs a formula on a back end's kernels."""
    return _Planner(args, rows, backend).plan(formula)


class _Planner:
    """Its sizes and strides are `Size`s, so each choice that it makes from them becomes a guard."""

    def __init__(self, args: Arguments, rows: Rows, backend: Backend) -> None:
        self._args, self._exact, self._backend = args, rows, backend
        self._script = script = Script(args.op)
        call = Guarded(script, args, rows)
        self._variables, self._layouts, self._rows = call.variables, call.layouts, call.rows
        first = next(iter(self._layouts))
        self._first = self._variables[first]
        self._allocate = Allocator(script, self._first, args[first])
        self._launcher = launcher_for(script, args.op, backend)

    def plan(self, formula: Formula) -> Plan:
        script, args, rows = self._script, self._args, self._rows
        self._shape = rows.padded("", rows.shape, 1)
        output_order = rows.order(cast(list[Tensor], list(self._layouts.values())))
        *leading, self._column = self._order = output_order or [0]
        self._leading = [dim for dim in leading if self._shape[dim] != 1]

        # Outputs smaller than the call are gradients of broadcast operands, and are summed in float32.
        # Those that stay put over the innermost rows, the span, are summed inside the kernel.
        summed = {name: count for name in rows.outputs if (count := self._still_dims(name)) is not None}
        accumulated = {name for name, count in summed.items() if count}
        inner = min((summed[name] for name in accumulated), default=len(self._leading))
        self._span_dims = self._leading[len(self._leading) - inner :]
        signature = signature_of(
            args, self._exact, column=self._column, summed=summed, accumulated=accumulated
        )
        program = _program(formula, signature, self._backend)
        args.check_storage(program.inputs)

        inputs = [self._read(name) for name in program.inputs]
        strides = [walk for _, walk in inputs]
        buffers = {}
        for name, (shape, dtype) in rows.outputs.items():
            if name in summed:
                buffers[name] = self._partial_sums(name, name in accumulated)
            else:
                buffers[name] = Layout(shape, rows.output_strides(shape, output_order), dtype)
            walk = self._walk(name, buffers[name].shape, buffers[name].strides)
            strides.append([0] * len(self._leading) + walk[-1:] if name in accumulated else walk)
        assert program.tensors[len(program.inputs) :] == [OUTPUT + name for name in buffers]

        chunk_strides = [0] * len(program.inputs)
        chunk_strides += [b.shape[self._column] if name in accumulated else 0 for name, b in buffers.items()]
        grid = self._grid(strides, chunk_strides, program.is_elementwise and not summed)
        self._launcher.prepare(program, grid, {self._variables[name]: args[name] for name in program.options})
        finishes = {}
        for name in summed:
            shape, dtype = rows.outputs[name]
            result = Layout(shape, rows.output_strides(shape, output_order), dtype)
            chunks = self._launcher.chunks() if name in accumulated else 1
            buffers[name], finishes[name] = self._finish_sums(name, buffers[name], chunks, result)
        outputs = {
            name: self._first if name == rows.overwrites else self._allocate(*buffer)
            for name, buffer in buffers.items()
        }
        self._launcher.launch([*(operand for operand, _ in inputs), *map(Operand, outputs.values())])
        results = [finishes[name](output) if name in summed else output for name, output in outputs.items()]
        script.do(f"return [{', '.join(results)}]")
        return script.function()

    def _part(self, name: str) -> Part | None:
        return self._exact.part(name, *self._exact.outputs[name], self._column)

    def _still_dims(self, name: str) -> int | None:
        """How many innermost dimensions of rows an output lacks. None if it has every row."""
        shape = self._rows.padded(name, self._rows.outputs[name][0], 1)
        still = [shape[dim] == 1 for dim in reversed(self._leading)]
        if not any(still):
            return None
        return [*still, False].index(False) if self._part(name) else 0

    def _dense(self, name: str, shape: Shape) -> Shape:
        """Strides that lay a tensor out in the order of the walk."""
        strides = dense_strides(self._rows.padded(name, shape, 1), self._order)
        return strides[len(strides) - len(shape) :]

    def _walk(self, name: str, shape: Shape, strides: Shape) -> list[int]:
        sizes, strides = self._rows.padded(name, shape, 1), self._rows.padded(name, strides, 0)
        return [strides[dim] if sizes[dim] != 1 else 0 for dim in (*self._leading, self._column)]

    def _read(self, name: str) -> tuple[Operand, list[int]]:
        """Where an input is read, and at what strides: in place, or in a copy if its columns lie apart."""
        shape, strides, dtype = layout = self._layouts[name]
        tensor = Operand(self._variables[name], extent(cast(Tensor, layout)), dtype.itemsize)
        walk = self._walk(name, shape, strides)
        if walk[-1] <= 1:
            return tensor, walk
        copy = Layout(shape, self._dense(name, shape), dtype)
        dense, padded = self._walk(name, shape, copy.strides), self._rows.padded(name, shape, 1)
        sizes, steps = coalesce([padded[dim] for dim in self._leading], [walk, dense])
        grid = Grid(sizes, steps, [0, 0], padded[self._column], 0, math.prod(sizes))
        self._launcher.copy(grid, walk[-1], tensor, target := self._allocate(*copy))
        return Operand(target), dense

    def _partial_sums(self, name: str, accumulated: bool) -> Layout:
        shape = list(self._shape)
        shape[self._column] = self._rows.padded(name, self._rows.outputs[name][0], 1)[self._column]
        for dim in self._span_dims if accumulated else ():
            shape[dim] = 1
        return Layout(tuple(shape), dense_strides(shape, self._order), torch.float32)

    def _finish_sums(
        self, name: str, sums: Layout, chunks: int, result: Layout
    ) -> tuple[Layout, Callable[[str], str]]:
        """The buffer that the kernel writes, and what gives the result's source from that buffer's name."""
        convert = "" if result.dtype == torch.float32 else f".to(dtype={self._script.constant(result.dtype)})"
        is_complete = chunks * math.prod(sums.shape) == math.prod(result.shape)
        if is_complete and result.strides == self._dense(name, result.shape):
            return result._replace(dtype=torch.float32), lambda partial: partial + convert
        # Each chunk has a row of its own, so that the order of additions never varies.
        order = [*(dim + 1 for dim in self._order[:-1]), 0, self._column + 1]
        shape = (chunks, *sums.shape)
        chunked = Layout(shape, dense_strides(shape, order), torch.float32)
        if self._column == len(self._shape) - 1 and result.shape == self._shape[-1:]:
            dims = [dim for dim in range(len(shape)) if dim != self._column + 1]
            return chunked, lambda partial: f"{partial}.sum({dims}){convert}"
        return (
            chunked,
            lambda partial: f"{self._allocate(*result)}.copy_({partial}.sum_to_size({result.shape}))",
        )

    def _grid(self, strides: list[list[int]], chunk_strides: list[int], merge_columns: bool) -> Grid:
        sizes = [self._shape[dim] for dim in self._leading]
        width = self._shape[self._column]
        while merge_columns and sizes and all(each[len(sizes) - 1] == each[-1] * width for each in strides):
            width *= sizes.pop()
        span = math.prod(sizes if merge_columns else (self._shape[dim] for dim in self._span_dims))
        return Grid(*coalesce(sizes, strides), chunk_strides, width, self._rows.half, span)


@functools.lru_cache(1024)
def _program(formula: Formula, signature: Signature, backend: Backend) -> Program:
    """Another width or layout needs a new plan, but seldom a new program."""
    return trace(formula, signature, backend.EXPANSIONS)
