"""A formula with its argument checks, runnable on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _backends
from .._backends import reference
from .._compiler.program import Program
from .._compiler.rows import Arguments, Rows
from .._compiler.signature import Formula, signature_of, trace
from .plan import Plan

PLANS: dict[tuple[Any, ...], Callable[[Sequence[Any]], list[Tensor]]] = {}
MAX_PLANS = 8192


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

    def __call__(self, args: tuple[Any, ...]) -> list[Tensor]:
        # The key holds all that the checks and the plan look at, so a hit needs neither.
        count = self.num_tensors
        key = (
            self,
            *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in args[:count]],
            args[count:],
        )
        plan = PLANS.get(key)
        if plan is None:
            if len(PLANS) >= MAX_PLANS:
                PLANS.clear()
            plan = PLANS[key] = self._plan(args)
        return plan(args)

    def attempt(self, args: tuple[Any, ...]) -> list[Tensor] | None:
        """The outputs, if the tensors are ordinary and a plan for such arguments exists. Otherwise None."""
        return None

    def describe(self, args: Sequence[Any]) -> tuple[Arguments, Rows]:
        named = self._named(args)
        named.check_devices()
        return named, self._describe(named)

    def empty(self, args: Sequence[Any]) -> list[Tensor]:
        """The outputs, not yet written."""
        named, rows = self.describe(args)
        tensors = list(named.tensors().values())
        order = rows.order(tensors)
        return [
            tensors[0].new_empty_strided(shape, rows.output_strides(shape, order), dtype=dtype)
            for shape, dtype in rows.outputs.values()
        ]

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

    def _plan(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], list[Tensor]]:
        named, rows = self.describe(args)
        backend = _backends.compiled_backend(list(named.tensors().values()))
        if backend and rows.outputs and math.prod(rows.shape):
            return Plan(self._formula, named, rows, backend)
        program = self.program(named, rows)

        def run_reference(args: Sequence[Any]) -> list[Tensor]:
            return reference.run_in_blocks(program, self._named(args), rows, self.empty(args))

        return run_reference
