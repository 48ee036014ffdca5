"""A formula with its argument checks, runnable on any device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._backends import reference
from .._compiler.program import Program
from .._compiler.rows import Arguments, Rows
from .._compiler.signature import Formula, signature_of, trace
from .._torch_private import are_special, escapes_guards
from . import plan
from .plan import Plan

MAX_PLANS = 512  # for each kernel

ORDINARY = Tensor, torch.nn.Parameter
_KERNELS: weakref.WeakSet[Kernel] = weakref.WeakSet()


def forget_plans() -> None:
    """Make every kernel choose its back end again."""
    for kernel in list(_KERNELS):
        kernel._forget()


class Kernel:
    """Takes its arguments as one tuple: the tensors (or None), then the options."""

    def __init__(
        self,
        name: str,
        tensors: Sequence[str],
        options: Sequence[str],
        describe: Callable[[Arguments], Rows],
        formula: Formula,
    ) -> None:
        self.name, self.names, self.num_tensors = name, (*tensors, *options), len(tensors)
        self._describe, self._formula = describe, formula
        self._wide: int | None = None  # the tensor whose width plans are filed under
        self._forget()
        _KERNELS.add(self)

    def __call__(self, args: tuple[Any, ...]) -> list[Tensor]:
        outputs = self._latest(args)
        if outputs is None:
            outputs = self._search(args)
        return self._run_new(args) if outputs is None else outputs

    def attempt(self, args: tuple[Any, ...]) -> list[Tensor] | None:
        """The outputs, if the tensors are ordinary and a plan for such arguments exists. Otherwise None."""
        if escapes_guards():
            return None
        return self._latest(args) or self._search(args)

    def describe(self, args: Sequence[Any]) -> tuple[Arguments, Rows]:
        named = self._named(args)
        named.check_devices()
        return named, self._describe(named)

    def empty(self, args: Sequence[Any]) -> list[Tensor]:
        """The outputs, not yet written."""
        return _empty(*self.describe(args))

    def composite(self, args: Sequence[Any]) -> list[Tensor]:
        """The outputs from PyTorch's own ops, which autograd and torch.func can see through."""
        named, rows = self.describe(args)
        return reference.run(self.program(named, rows), named, rows)

    def reads(self, args: Sequence[Any]) -> list[str]:
        """The tensors whose values the outputs depend on."""
        return self.program(*self.describe(args)).inputs

    def _named(self, args: Sequence[Any]) -> Arguments:
        return Arguments(self.name, dict(zip(self.names, args, strict=True)))

    def program(self, named: Arguments, rows: Rows) -> Program:
        return trace(self._formula, signature_of(named, rows), {})

    def _forget(self) -> None:
        self._latest: Plan = lambda args: None
        # By width, and by whether they are for ordinary tensors. Only those are open to `attempt`.
        self._plans: dict[tuple[Any, bool], list[Plan]] = {}

    def _width(self, args: Sequence[Any]) -> Any:
        tensor = args[self._wide or 0]
        return tensor.shape[-1:] if type(tensor) in ORDINARY and not tensor.is_nested else None

    def _search(self, args: Sequence[Any], ordinary: bool = True) -> list[Tensor] | None:
        for found in self._plans.get((self._width(args), ordinary), ()):
            if (outputs := found(args)) is not None:
                if ordinary:
                    self._latest = found
                return outputs
        return None

    def _run_new(self, args: Sequence[Any]) -> list[Tensor]:
        tensors = [tensor for tensor in args[: self.num_tensors] if tensor is not None]
        ordinary = all(type(tensor) in ORDINARY for tensor in tensors) and not are_special(tensors)
        if not ordinary and (outputs := self._search(args, ordinary)) is not None:
            return outputs
        named, rows = self.describe(args)
        new = self._plan(named, rows)
        if self._wide is None:
            wide = [name for name in named.tensors() if name not in rows.per_row]
            self._wide = self.names.index(wide[0]) if wide else 0
        if sum(map(len, list(self._plans.values()))) >= MAX_PLANS:
            self._forget()
        key = self._width(args), ordinary
        self._plans[key] = [new, *self._plans.get(key, ())]  # a new list, since other threads may be reading
        outputs = new(args)
        if outputs is None:  # Only a subclass gets this far without its memory.
            raise named.error("the storage of an operand has been freed or shrunk")
        return outputs

    def _plan(self, named: Arguments, rows: Rows) -> Plan:
        tensors = list(named.tensors().values())
        backend = _backends.compiled_backend(tensors)
        if backend and rows.outputs and math.prod(rows.shape) and all(map(Tensor.numel, tensors)):
            return plan.compiled(self._formula, named, rows, backend)
        program = self.program(named, rows)

        def run_reference(args: Sequence[Any]) -> list[Tensor]:
            named, rows = self.describe(args)
            with torch.no_grad():
                return reference.run_in_blocks(program, named, rows, _empty(named, rows))

        return plan.guarded(run_reference, named, rows)


def _empty(named: Arguments, rows: Rows) -> list[Tensor]:
    tensors = list(named.tensors().values())
    order = rows.order(tensors)
    return [
        tensors[0].new_empty_strided(shape, rows.output_strides(shape, order), dtype=dtype)
        for shape, dtype in rows.outputs.values()
    ]
