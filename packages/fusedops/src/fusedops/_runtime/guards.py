"""Which calls a plan serves: those that differ only in leading sizes, strides and `Rows.numbers`."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from .._compiler.rows import Arguments, Rows, Shape, dense_strides
from .._torch_private import tensor_guard
from .script import Script, Size


class Layout(NamedTuple):
    """Stands for a tensor, with `Size`s for whatever may differ in the next call."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    def stride(self) -> Shape:
        return self.strides

    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape, range(len(self.shape)))
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))


class Guarded:
    """Writes the guards on a call's arguments, and gives its geometry in `Size`s.

    The checks of an op need not run again, since they ask of leading sizes only that they broadcast.
    """

    def __init__(self, script: Script, args: Arguments, rows: Rows) -> None:
        self._script, self._rows = script, rows
        self.variables = {name: f"a{index}" for index, name in enumerate(args)}
        script.prepare(f"{', '.join(self.variables.values())}, = args")
        tensors = args.tensors()
        for name, value in args.items():
            if name not in tensors:
                self._guard_option(name, value)

        # These come first, since an argument may be anything. A joint test refuses a repeated tensor.
        is_repeated = len(set(map(id, tensors.values()))) < len(tensors)
        groups = [[name] for name in tensors] if is_repeated else [list(tensors)]
        for index, names in enumerate(groups):
            script.require(f"check{index}({', '.join(self.variables[name] for name in names)})")
        self._sizes: dict[int, int] = {}
        self.layouts: dict[str, Layout] = {}
        for name, tensor in tensors.items():
            shape = self._shape(name, tensor)
            self.layouts[name] = Layout(shape, self._strides(name, tensor, shape), tensor.dtype)
        for index, names in enumerate(groups):
            sizes = [_fixed(self.layouts[name].shape) for name in names]
            strides = [_fixed(self.layouts[name].strides) for name in names]
            script.constant(tensor_guard([tensors[name] for name in names], sizes, strides), f"check{index}")
        outputs = {name: (self._sized(name, shape), dtype) for name, (shape, dtype) in rows.outputs.items()}
        self.rows = dataclasses.replace(rows, shape=self._sized("", rows.shape), outputs=outputs)

    def _guard_option(self, name: str, value: object) -> None:
        script, given = self._script, self.variables[name]
        if value is None:
            script.require(f"{given} is None")
        elif name in self._rows.numbers:
            script.require(f"type({given}) is {script.constant(type(value))}")
        else:
            kind, known = script.constant(type(value)), script.constant(value)
            script.require(f"{given} is {known} or type({given}) is {kind} and {given} == {known}")

    def _free_dims(self, name: str, shape: Shape) -> dict[int, int]:
        """For each of a tensor's dimensions whose size may change, the dimension of the call that it is."""
        whole = self._rows.shape
        missing = len(whole) - len(shape) - (name in self._rows.per_row)
        return {
            own: dim
            for own, size in enumerate(shape)
            if 0 <= (dim := own + missing) < len(whole) - 1 and size == whole[dim] > 1
        }

    def _sized(self, name: str, shape: Shape) -> Shape:
        free = self._free_dims(name, shape)
        return tuple(self._sizes.get(free.get(own, -1), size) for own, size in enumerate(shape))

    def _shape(self, name: str, tensor: Tensor) -> Shape:
        free, source = self._free_dims(name, tensor.shape), f"{self.variables[name]}.shape"
        for own, dim in free.items():
            size = f"{self._script.variable(source)}[{own}]"
            if dim in self._sizes:
                self._script.require(f"{size} == {self._sizes[dim]!r}")
            else:
                self._sizes[dim] = self._script.size(size, tensor.shape[own], least=2)
        return self._sized(name, tensor.shape)

    def _strides(self, name: str, tensor: Tensor, shape: Shape) -> Shape:
        """A stride is 0, or 1, or steps over the whole of an inner dimension, or else is free."""
        script, strides, dense = self._script, list(tensor.stride()), {0: 0, 1: 1}
        for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
            value = strides[dim]
            if value in dense and not isinstance(dense[value], Size):
                strides[dim] = dense[value]
            else:
                source = f"{script.variable(f'{self.variables[name]}.stride()')}[{dim}]"
                if value in dense:
                    script.require(f"{source} == {dense[value]!r}")
                else:
                    dense[value] = script.size(source, value, least=2)
                strides[dim] = dense[value]
            dense.setdefault(value * int(shape[dim]), strides[dim] * shape[dim])
        return tuple(strides)


def _fixed(values: Shape) -> list[int | None]:
    return [None if isinstance(value, Size) else value for value in values]
