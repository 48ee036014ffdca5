"""The lines of a plan that start a back end's kernel, if its operands still have their memory."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._backends import FREED, Backend, Launch, Table, TableBackend, TensorBackend
from .._backends.grid import Grid
from .._compiler.program import Program
from .._torch_private import IMPLEMENTATION
from .script import Script, Size

_MAX_SHAPES = 512


class Operand(NamedTuple):
    variable: str
    extent: int = 0  # the elements that its storage must hold; 0 for a tensor that the plan has just made
    itemsize: int = 0

    def require_storage(self, script: Script) -> None:
        if self.itemsize:
            needed = f"({self.variable}.storage_offset() + {self.extent!r}) * {self.itemsize}"
            script.require(f"{self.variable}.untyped_storage().nbytes() >= {needed}")


class ByTable:
    """Packs sizes, options and tensors into one table, for a native function."""

    def __init__(self, script: Script, name: str, backend: TableBackend) -> None:
        self._script, self._name, self._backend = script, name, backend

    def prepare(self, program: Program, grid: Grid, options: dict[str, float]) -> None:
        """`options` has each option's variable and its present value."""
        self._program, self._grid, self._options = program, self._backend.tile(program, grid), list(options)

    def chunks(self) -> int:
        return self._grid.chunks

    def launch(self, operands: Sequence[Operand]) -> None:
        table = self._backend.table(self._program, self._grid, [operand.extent for operand in operands])
        self._start(table, self._options, [operand.variable for operand in operands])

    def copy(self, grid: Grid, apart: int, source: Operand, target: str) -> None:
        if table := self._backend.transposing_table(grid, source.itemsize, apart, source.extent):
            self._start(table, [], [source.variable, target])
        else:
            source.require_storage(self._script)
            self._script.do(f"{target}.copy_({source.variable}.detach())")

    def _start(self, table: Table, options: Sequence[str], tensors: Sequence[str]) -> None:
        script, layout, values = self._script, "", list[str]()
        for varies, group in itertools.groupby(table.words, lambda word: isinstance(word, Size)):
            words = list(group)
            layout += f"{len(words)}q" if varies else f"{8 * len(words)}s"
            values += map(repr, words) if varies else [script.constant(struct.pack(f"{len(words)}q", *words))]
        values += [*options, *(f"{tensor}.{IMPLEMENTATION}" for tensor in tensors)]
        pack = script.constant(struct.Struct(f"{layout}{len(options)}d{len(tensors)}P").pack)
        call = f"{script.constant(table.start)}({pack}({', '.join(values)}))"
        script.do(f"if status := {call}: return {script.constant(_fail)}(status, {self._name!r})")


def _fail(status: int, name: str) -> None:
    if status != FREED:  # That is a mismatch, and planning again names the operand.
        raise RuntimeError(f"fusedops.{name}: PyTorch's thread pool failed")


class ByShape:
    """Asks the back end for a launcher for each exact shape, and keeps the latest."""

    def __init__(self, script: Script, name: str, backend: TensorBackend) -> None:
        self._script, self._name, self._backend = script, name, backend

    def prepare(self, program: Program, grid: Grid, options: dict[str, float]) -> None:
        script, name, backend = self._script, self._name, self._backend
        numbers = struct.Struct(f"{len(options)}d")  # As bytes, NaN equals itself and -0.0 is not 0.0.

        @functools.lru_cache(_MAX_SHAPES)
        def prepared(fields: tuple[Any, ...], packed: bytes) -> tuple[Launch, int]:
            grid = backend.tile(program, _grid(fields))
            return backend.launcher(name, program, grid, list(numbers.unpack(packed))), grid.chunks

        packed = f"{script.constant(numbers.pack)}({', '.join(options)})"
        self._found = script.variable(f"{script.constant(prepared)}({_fields(grid)}, {packed})")
        _, self._chunks = prepared(_fields(grid, exact=True), numbers.pack(*options.values()))

    def chunks(self) -> int:
        return self._script.size(f"{self._found}[1]", self._chunks)

    def launch(self, operands: Sequence[Operand]) -> None:
        for operand in operands:
            operand.require_storage(self._script)
        self._script.do(f"{self._found}[0]([{', '.join(operand.variable for operand in operands)}])")

    def copy(self, grid: Grid, apart: int, source: Operand, target: str) -> None:
        script, name, backend, itemsize = self._script, self._name, self._backend, source.itemsize

        @functools.lru_cache(_MAX_SHAPES)
        def copier(fields: tuple[Any, ...], apart: int) -> Callable[[list[Any]], Any]:
            transpose = backend.transposer(name, _grid(fields), itemsize, apart)
            return transpose or (lambda tensors: tensors[1].copy_(tensors[0].detach()))

        source.require_storage(script)
        script.do(f"{script.constant(copier)}({_fields(grid)}, {apart!r})([{source.variable}, {target}])")


def launcher_for(script: Script, name: str, backend: Backend) -> ByTable | ByShape:
    kind: Any = ByTable if hasattr(backend, "table") else ByShape
    return kind(script, name, backend)


def _fields(value: Any, exact: bool = False) -> Any:
    """A grid as nested tuples, which can be a key."""
    if isinstance(value, int):
        return int(value) if exact else value
    return tuple(_fields(each, exact) for each in value)


def _grid(fields: tuple[Any, ...]) -> Grid:
    sizes, strides, chunk_strides, *numbers = fields
    return Grid(list(sizes), list(map(list, strides)), list(chunk_strides), *numbers)
