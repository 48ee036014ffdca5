"""Everything about a launch that follows from shapes, strides and dtypes, worked out once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import Backend, Launch
from .._backends.grid import Grid, coalesce
from .._compiler.expression import Part
from .._compiler.program import Program
from .._compiler.rows import Arguments, Rows, Shape, dense_strides, extent
from .._compiler.signature import OUTPUT, Formula, Signature, signature_of, trace
from .memory import WORTHWHILE_BYTES, advise_huge_pages


class Buffer(NamedTuple):
    """A tensor that each launch allocates."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    def allocator(self) -> Callable[[Tensor], Tensor]:
        shape, strides, dtype = self

        def allocate(like: Tensor) -> Tensor:
            return like.new_empty_strided(shape, strides, dtype=dtype)

        if math.prod(shape) * dtype.itemsize < WORTHWHILE_BYTES:
            return allocate
        return lambda like: advise_huge_pages(allocate(like))


class Plan:
    """Runs a formula on a compiled back end, for arguments laid out like the ones that it was made from."""

    def __init__(self, formula: Formula, args: Arguments, rows: Rows, backend: Backend) -> None:
        self._rows = rows
        self._shape = rows.padded("", rows.shape, 1)
        output_order = rows.order(list(args.tensors().values()))
        *leading, self._column = self._order = output_order or [0]
        self._leading = [dim for dim in leading if self._shape[dim] != 1]

        # Outputs smaller than the call are gradients of broadcast operands, and are summed in float32.
        # Those that stay put over the innermost rows, the span, are summed inside the kernel.
        summed = {name: count for name in rows.outputs if (count := self._still_dims(name)) is not None}
        accumulated = {name for name, count in summed.items() if count}
        inner = min((summed[name] for name in accumulated), default=len(self._leading))
        self._span_dims = self._leading[len(self._leading) - inner :]
        signature = signature_of(args, rows, column=self._column, summed=summed, accumulated=accumulated)
        program = _program(formula, signature, backend)

        positions = list(args)
        self._first = positions.index(next(iter(args.tensors())))
        self._op = args.op
        self._inputs = [
            (positions.index(name), name, extent(args[name]), args[name].itemsize) for name in program.inputs
        ]
        self._copies: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        strides = [self._read(slot, name, args[name], backend) for slot, name in enumerate(program.inputs)]
        buffers = {}
        for name, (shape, dtype) in rows.outputs.items():
            if name in summed:
                buffers[name] = self._partial_sums(name, name in accumulated)
            else:
                buffers[name] = Buffer(shape, rows.output_strides(shape, output_order), dtype)
            walk = self._walk(name, buffers[name].shape, buffers[name].strides)
            strides.append([0] * len(self._leading) + walk[-1:] if name in accumulated else walk)
        assert program.tensors[len(program.inputs) :] == [OUTPUT + name for name in buffers]

        chunk_strides = [0] * len(program.inputs)
        chunk_strides += [b.shape[self._column] if name in accumulated else 0 for name, b in buffers.items()]
        grid = backend.tile(
            program, self._grid(strides, chunk_strides, program.is_elementwise and not summed)
        )
        self._sums = []
        for slot, (name, (shape, dtype)) in enumerate(rows.outputs.items()):
            if name in summed:
                result = Buffer(shape, rows.output_strides(shape, output_order), dtype)
                chunks = grid.chunks if name in accumulated else 1
                buffers[name], finish = self._finish_sums(name, buffers[name], chunks, result)
                self._sums.append((slot, finish))
        self._outputs = [
            (lambda first: first) if name == rows.overwrites else buffer.allocator()
            for name, buffer in buffers.items()
        ]
        self._launch = backend.launcher(args.op, program, grid, [args[name] for name in program.options])

    def __call__(self, args: Sequence[Any]) -> list[Tensor]:
        inputs = []
        for position, name, elements, itemsize in self._inputs:
            tensor = args[position]
            if (tensor.storage_offset() + elements) * itemsize > tensor.untyped_storage().nbytes():
                Arguments(self._op, {name: tensor}).check_storage([name])
            inputs.append(tensor)
        like = args[self._first]
        for slot, copy in self._copies:
            inputs[slot] = copy(inputs[slot])
        outputs = [allocate(like) for allocate in self._outputs]
        self._launch(inputs + outputs)
        for slot, finish in self._sums:
            outputs[slot] = finish(outputs[slot])
        return outputs

    def _part(self, name: str) -> Part | None:
        return self._rows.part(name, *self._rows.outputs[name], self._column)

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

    def _read(self, slot: int, name: str, tensor: Tensor, backend: Backend) -> list[int]:
        """The strides at which an input is read: its own, or a copy's if its columns lie apart."""
        shape = tuple(tensor.shape)
        walk = self._walk(name, shape, tensor.stride())
        if walk[-1] <= 1:
            return walk
        copy = Buffer(shape, self._dense(name, shape), tensor.dtype)
        dense, padded = self._walk(name, shape, copy.strides), self._rows.padded(name, shape, 1)
        sizes, strides = coalesce([padded[dim] for dim in self._leading], [walk, dense])
        grid = Grid(sizes, strides, [0, 0], padded[self._column], 0, math.prod(sizes))
        transpose = backend.transposer(self._op, grid, tensor.itemsize, walk[-1])
        self._copies.append((slot, _copier(copy, transpose)))
        return dense

    def _partial_sums(self, name: str, accumulated: bool) -> Buffer:
        shape = list(self._shape)
        shape[self._column] = self._rows.padded(name, self._rows.outputs[name][0], 1)[self._column]
        for dim in self._span_dims if accumulated else ():
            shape[dim] = 1
        return Buffer(tuple(shape), dense_strides(shape, self._order), torch.float32)

    def _finish_sums(
        self, name: str, sums: Buffer, chunks: int, result: Buffer
    ) -> tuple[Buffer, Callable[[Tensor], Tensor]]:
        """The buffer that the kernel writes, and the function from there to the result."""
        is_complete = chunks * math.prod(sums.shape) == math.prod(result.shape)
        if is_complete and result.strides == self._dense(name, result.shape):
            return result._replace(dtype=torch.float32), lambda partial: partial.to(dtype=result.dtype)
        # Each chunk has a row of its own, so that the order of additions never varies.
        order = [*(dim + 1 for dim in self._order[:-1]), 0, self._column + 1]
        shape, allocate = (chunks, *sums.shape), result.allocator()
        chunked = Buffer(shape, dense_strides(shape, order), torch.float32)
        if self._column == len(self._shape) - 1 and result.shape == self._shape[-1:]:
            dims = [dim for dim in range(len(shape)) if dim != self._column + 1]
            return chunked, lambda partial: partial.sum(dims).to(dtype=result.dtype)
        return chunked, lambda partial: allocate(partial).copy_(partial.sum_to_size(result.shape))

    def _grid(self, strides: list[list[int]], chunk_strides: list[int], merge_columns: bool) -> Grid:
        sizes = [self._shape[dim] for dim in self._leading]
        width = self._shape[self._column]
        while merge_columns and sizes and all(each[len(sizes) - 1] == each[-1] * width for each in strides):
            width *= sizes.pop()
        span = math.prod(sizes if merge_columns else (self._shape[dim] for dim in self._span_dims))
        return Grid(*coalesce(sizes, strides), chunk_strides, width, self._rows.half, span)


@functools.lru_cache(1024)
def _program(formula: Formula, signature: Signature, backend: Backend) -> Program:
    """Batches of changing length need a new plan at each step, but no new program."""
    return trace(formula, signature, backend.EXPANSIONS)


def _copier(buffer: Buffer, transpose: Launch | None) -> Callable[[Tensor], Tensor]:
    allocate = buffer.allocator()
    if transpose is None:
        return lambda source: allocate(source).copy_(source)

    def copy(source: Tensor) -> Tensor:
        transpose([source, target := allocate(source)])
        return target

    return copy
