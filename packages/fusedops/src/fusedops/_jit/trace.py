"""One run of a user's function on symbols: its kernels, and the guards of the calls that they serve."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compiler.captures import OpaqueError, captures, is_constant
from .._compiler.expression import Value, in_order
from .._compiler.rows import FLOATS, ArgumentError
from .._compiler.symbol import Number, Operand, Recording, Traced, are_equal, peek
from .._compiler.tracer import Symbol, argument
from .._runtime.kernel import ORDINARY
from .._torch_private import any_requires_grad
from .fused import Fused, Graph, Node, Output, fuse, record

MAX_OPERANDS, MAX_OUTPUTS = 12, 8  # A backward kernel takes both, and the operands' gradients.

_DTYPES = (*FLOATS, torch.bool, torch.int64, torch.int32)

# `a` holds a call's arguments, and `o` the outputs of each kernel. None of the text is the user's.
_SOURCE = """
def accepts(a):
    return {guards}

def arguments(a):
    return {arguments}

def result(o):
    return {result}

def attempt(a):
    if {brief_guards}:
        outputs = attempt_kernel(args := {first})
        if outputs is not None:
            o = (record(*args, outputs, fused) if is_grad_enabled() and any_requires_grad(*a) else outputs,)
            return {result}
"""
_NAMES: dict[str, Any] = {
    "inf": math.inf,
    "nan": math.nan,
    "broadcast": lambda a, b: b if a == 1 else a,
    "ORDINARY": ORDINARY,
    "record": record,
    "is_grad_enabled": torch.is_grad_enabled,
    "any_requires_grad": any_requires_grad,
}
_compile = functools.lru_cache(512)(compile)


class Trace:
    accepts: Callable[[tuple[Any, ...]], bool]
    arguments: Callable[[tuple[Any, ...]], tuple[tuple[Any, ...], ...]]  # for each of the kernels
    result: Callable[[Sequence[Sequence[Tensor]]], Any]
    attempt: Callable[[tuple[Any, ...]], Any]  # the result, or None if the call needs a closer look

    def __init__(self, function: Callable[..., Any], a: tuple[Any, ...], keywords: tuple[str, ...]) -> None:
        self.name, self.keywords = getattr(function, "__name__", "function"), keywords
        self.kernels: list[Fused] = []
        self.opaque = ""  # what keeps the trace from serving a second call
        self._names: dict[str, Any] = dict(_NAMES)
        self._tensors = {i: arg for i, arg in enumerate(a) if isinstance(arg, Tensor)}
        self._check_tensors()
        try:
            result = self._record(function, a, floats_vary=True)
        except Exception:
            if not any(isinstance(arg, float) for arg in a):
                raise
            result = self._record(function, a, floats_vary=False)  # Not all code takes a stand-in for one.
        self._groups: list[list[Traced]] = []
        self._generate(function, a, self._packed(result))
        self._tensors.clear()  # A trace outlives its call.

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"fusedops.jit: {self.name} {problem}")

    def _check_tensors(self) -> None:
        devices = {str(tensor.device) for tensor in self._tensors.values()}
        if len(devices) != 1:
            raise self._error(
                f"needs tensor arguments on one device, but has them on {sorted(devices) or 'none'}"
            )
        for i, tensor in self._tensors.items():
            if tensor.dtype not in _DTYPES:
                raise self._error(
                    f"has {tensor.dtype} as argument {i}, but takes {', '.join(map(str, _DTYPES))}"
                )

    def _record(self, function: Callable[..., Any], a: tuple[Any, ...], floats_vary: bool) -> Any:
        recording = self._recording = Recording(next(iter(self._tensors.values())).device)
        symbols = list(a)
        with torch.inference_mode(False), torch.enable_grad():
            for i, arg in enumerate(a):
                if i in self._tensors:
                    symbols[i] = argument(recording, i, arg.dtype, arg.shape)
                elif isinstance(arg, float):
                    number = Number(recording, f"float(a[{i}])", float(arg))
                    symbols[i] = number if floats_vary else number.read()
            count = len(a) - len(self.keywords)
            return function(*symbols[:count], **dict(zip(self.keywords, symbols[count:], strict=True)))

    def _named(self, value: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = value
        return name

    def _packed(self, result: Any) -> str:
        """Source that builds the function's result from the kernels' outputs."""
        if type(result) is Symbol:
            return self._output(result.traced)
        if type(result) in (tuple, list, dict) or hasattr(result, "_fields"):
            items = "".join(
                f"{self._packed(x)}, " for x in (result.values() if type(result) is dict else result)
            )
            if type(result) is dict:
                return f"dict(zip({self._named(list(result))}, ({items})))"
            return f"{self._named(getattr(result, '_make', type(result)))}(({items}))"
        if result is not None:
            found = (
                "a tensor that is not computed from its arguments"
                if isinstance(result, Tensor)
                else repr(result)
            )
            raise self._error(f"returns {found}, but must return tensors")
        return "None"

    def _output(self, output: Traced) -> str:
        """Outputs share a kernel if they have the same rows. Queries and keys, for one, may not."""
        if output.dtype not in FLOATS:
            raise self._error(f"returns {output.dtype}, but only floats can be returned")
        rows = [tuple(map(peek, group[0].leading)) for group in self._groups]
        index = [*rows, own := tuple(map(peek, output.leading))].index(own)
        if index == len(rows):
            self._groups.append([])
        group = self._groups[index]
        group.append(output)
        for sizes in zip(group[0].leading, output.leading, strict=True):
            are_equal(*sizes)  # for its guard
        return f"o[{index}][{len(group) - 1}]" + (
            f".unflatten(-1, {output.row})" if output.row_dims > 1 else ""
        )

    def _fused(self, outputs: list[Traced]) -> tuple[list[Operand], list[str]]:
        """Add the kernels for these outputs. Give their operands, and the source of their numbers."""
        operands: dict[Operand, str] = {}
        numbers: dict[str, str] = {}
        nodes: dict[Node, int] = {}
        places: dict[Value, int] = {}
        for value in in_order(output.value for output in outputs):
            attr = value.attr
            if value.op == "load":
                attr = operands.setdefault(attr, f"operand{len(operands)}")
            elif value.op == "option":
                attr = numbers.setdefault(attr, f"number{len(numbers)}")
            node = value.op, tuple(places[arg] for arg in value.args), attr, value.domain
            places[value] = nodes.setdefault(node, len(nodes))
        if len(operands) > MAX_OPERANDS or len(outputs) > MAX_OUTPUTS:
            raise self._error(f"has more than {MAX_OPERANDS} operands or {MAX_OUTPUTS} outputs")
        graph = Graph(
            "jit_" + re.sub(r"\W", "", self.name, flags=re.ASCII),
            tuple(nodes),
            tuple(Output(places[output.value], output.dtype, output.row_dims > 0) for output in outputs),
            tuple(operands.values()),
            tuple(numbers.values()),
            (self._recording.device, *((each.dtype, each.rank, each.width) for each in operands)),
        )
        self.kernels.append(fuse(graph))
        return list(operands), list(numbers)

    def _generate(self, function: Callable[..., Any], a: tuple[Any, ...], result: str) -> None:
        if not self._groups:
            raise self._error("returns no tensor")
        arguments, wide = [], set[int]()
        for operands, numbers in map(self._fused, self._groups):
            sources = [operand.source for operand in operands]
            if self._recording.has_float64 and all(operand.dtype != torch.float64 for operand in operands):
                sources[0] += ".double()"  # One operand in float64 puts all the arithmetic there.
            arguments.append(sources + numbers)
            wide |= {operand.position for operand in operands if operand.width is not None}

        types = [f"len(a) == {len(a)}"]
        for i, tensor in self._tensors.items():
            types += [
                f"isinstance(a[{i}], {self._named(Tensor)})",
                f"a[{i}].dtype is {self._named(tensor.dtype)}",
            ]
            types += [f"a[{i}].ndim == {tensor.ndim}", f"a[{i}].device == {self._named(tensor.device)}"]
            is_fixed = i in wide or any(f"a[{i}]." in source for source in self._recording.widths)
            types += [f"a[{i}].shape[-1] == {tensor.shape[-1]}"] if is_fixed else []
        guards = [types[0], *self._other_guards(function, a), *self._recording.guards]
        # A plan checks its own operands. That is enough if they are all the tensors, as they came.
        first, brief = self.kernels[0], list(guards)
        if len(arguments) > 1 or {*arguments[0][: len(first.graph.operands)]} != {
            f"a[{i}]" for i in self._tensors
        }:
            brief = ["False"]
        elif any("shape" in guard for guard in guards):
            brief[1:1] = [
                f"type(a[{i}]) in ORDINARY and a[{i}].ndim == {t.ndim}" for i, t in self._tensors.items()
            ]

        tuples = [f"({', '.join(sources)},)" for sources in arguments]
        text = _SOURCE.format(
            guards=" and ".join([*types, *guards[1:]]),
            brief_guards=" and ".join(brief),
            arguments=f"({', '.join(tuples)},)",
            first=tuples[0],
            result=result,
        )
        names: dict[str, Any] = self._names | {"fused": first, "attempt_kernel": first.forward.attempt}
        exec(_compile(text, "<fusedops.jit>", "exec"), names)
        self.accepts, self.arguments, self.result = names["accepts"], names["arguments"], names["result"]
        self.attempt = names["attempt"]

    def _other_guards(self, function: Callable[..., Any], a: tuple[Any, ...]) -> list[str]:
        """For the arguments that are not tensors, and for what the function captures."""
        guards, seen = [], set[Any]()
        try:
            captured = list(captures(function, self.name, seen))
            for i, arg in enumerate(a):
                if isinstance(arg, float):
                    guards.append(f"isinstance(a[{i}], float)")
                elif is_constant(arg):
                    guards.append(
                        f"type(a[{i}]) is {self._named(type(arg))} and a[{i}] == {self._named(arg)}"
                    )
                elif i not in self._tensors:
                    captured += captures(arg, f"argument {i}", seen)
                    guards.append(f"a[{i}] is {self._named(arg)}")
        except OpaqueError as error:
            self.opaque = str(error)
            return ["False"]
        return guards + [f"{self._named(look_up)}() is {self._named(found)}" for look_up, found in captured]
