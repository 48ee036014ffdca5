"""A traced formula as one kernel forward and one backward, with its autograd."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compiler.derivative import Tape
from .._compiler.expression import Address, Value, in_order, load, width_of
from .._compiler.rows import Arguments, Rows, Shape, dense_strides
from .._compiler.rules import ACROSS_COLUMNS
from .._compiler.segments import as_segments, as_whole_rows
from .._runtime.kernel import Kernel
from .._runtime.op import stand_in
from .._runtime.sharded import Sharding, is_dtensor
from .._torch_private import any_requires_grad, are_special, bare_apply

Node = tuple[str, tuple[int, ...], Any, str | None]  # a `Value` whose operands are positions in a list


class Output(NamedTuple):
    node: int
    dtype: torch.dtype
    has_row: bool  # or else one number a row, with no dimension for it


class Graph(NamedTuple):
    """All that the kernels depend on. Loads and options go by the names of the kernels' arguments."""

    name: str
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    operands: tuple[str, ...]
    numbers: tuple[str, ...]
    types: tuple[Any, ...]  # of the operands, so that the kernels' plans can stand in for a trace's guards


class Fused:
    """Takes the operands and then the numbers, as one tuple."""

    def __init__(self, graph: Graph) -> None:
        values: list[Value] = []
        for op, args, attr, domain in graph.nodes:
            values.append(Value(op, tuple(values[arg] for arg in args), attr, domain))
        self.graph, self._values = graph, [values[output.node] for output in graph.outputs]
        self._outputs = [f"output{i}" for i in range(len(graph.outputs))]
        self._grads = [f"grad_{name}" for name in self._outputs]

        ops, domains = {value.op for value in values}, {value.domain for value in values} - {None}
        self._is_whole = len(domains) <= 1 and not ops & {"slice", "cat", "zip"}
        self._is_elementwise = (
            self._is_whole
            and not ops & ACROSS_COLUMNS
            and all(output.has_row for output in graph.outputs)
            and len({value.domain for value in self._values}) == 1
        )
        self._tape = Tape(self._values)
        self.needs, self.kept = functools.cache(self._needs), functools.cache(self._kept)
        self.forward = Kernel(graph.name, graph.operands, graph.numbers, self._describe, self._forward)
        self.backward = Kernel(
            f"{graph.name}_backward",
            [*self._grads, *graph.operands],
            [*graph.numbers, "needs"],
            self._describe_backward,
            self._backward,
        )

    def __call__(self, args: tuple[Any, ...]) -> Sequence[Tensor]:
        outputs = self.forward(args)
        return (
            record(*args, outputs, self) if torch.is_grad_enabled() and any_requires_grad(*args) else outputs
        )

    def on_shards(self, args: tuple[Any, ...]) -> Sequence[Tensor]:
        operands, numbers = args[: len(self.graph.operands)], args[len(self.graph.operands) :]
        if not any(map(is_dtensor, operands)):
            return self.forward.composite(args) if are_special(operands) else self(args)
        _, rows = self.forward.describe(args)
        main = max(filter(is_dtensor, operands), key=Tensor.numel)
        is_cut_anywhere = rows.elementwise and main.shape == rows.shape
        main = main.detach().expand(*rows.shape[:-1], main.shape[-1] if main.dim() else 1)
        sharding = Sharding(main, whole_dims=[] if is_cut_anywhere else [main.dim() - 1])
        local = tuple(sharding.local(tensor, tensor.shape) for tensor in operands)
        results = (self.forward.composite if are_special(local) else self)((*local, *numbers))
        return [
            sharding.whole(result.contiguous(), shape, dense_strides(shape, range(len(shape))))
            for result, (shape, _) in zip(results, rows.outputs.values(), strict=True)
        ]

    def _describe(self, args: Arguments) -> Rows:
        shapes = [tuple(args[name].shape) or (1,) for name in self.graph.operands]
        leading = _broadcast(args, [shape[:-1] for shape in shapes], shapes)
        widths = [width_of(value.domain) for value in self._values]
        if self._is_elementwise:  # A shard of the row is as good as a row.
            widths = [*_broadcast(args, [shape[-1:] for shape in shapes], shapes)] * len(widths)
        width = max((w for w in (*widths, *(shape[-1] for shape in shapes)) if w != 1), default=1)
        outputs = {
            name: ((*leading, own) if output.has_row else leading, output.dtype)
            for name, output, own in zip(self._outputs, self.graph.outputs, widths, strict=True)
        }
        per_row = [name for name, (shape, _) in outputs.items() if len(shape) == len(leading)]
        return Rows(
            (*leading, width),
            outputs,
            per_row=(*per_row, *(f"grad_{name}" for name in per_row)),
            elementwise=self._is_elementwise,
            shared=tuple(name for name in self.graph.operands if leading and args[name].dim() <= 1),
            numbers=self.graph.numbers,
        )

    def _describe_backward(self, args: Arguments) -> Rows:
        needed = [name for name, flag in zip(self.graph.operands, args["needs"], strict=True) if flag]
        outputs = {name: (tuple(args[name].shape), args[name].dtype) for name in needed}
        return dataclasses.replace(self._describe(args), outputs=outputs)

    def _lowered(self, values: dict[str, Value], symbols: dict[str, Any]) -> dict[str, Value]:
        lower = as_whole_rows if self._is_whole else as_segments
        return dict(zip(values, lower(list(values.values()), symbols), strict=True))

    def _forward(self, **symbols: Any) -> dict[str, Value]:
        return self._lowered(dict(zip(self._outputs, self._tape.values, strict=True)), symbols)

    def _backward(self, needs: Sequence[bool], **symbols: Any) -> dict[str, Value]:
        grads = self.gradients([symbols[name] is not None for name in self._grads])
        needed = [name for name, flag in zip(self.graph.operands, needs, strict=True) if flag]
        return self._lowered({name: grads[name] for name in needed}, symbols)

    def gradients(self, given: Sequence[bool]) -> dict[str, Value]:
        """Of the operands that have one, from the outputs whose own are given."""
        grads = [
            Value("load", attr=name, domain=value.domain) if flag else None
            for name, value, flag in zip(self._grads, self._values, given, strict=True)
        ]
        found = self._tape.gradients(grads, unsummed=self._is_elementwise)
        return {leaf.attr: grad for leaf, grad in found.items()}

    def _needs(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> tuple[bool, ...]:
        """The operands that want a gradient, and get one from these outputs."""
        reached = self.gradients(given)
        return tuple(
            flag and name in reached for name, flag in zip(self.graph.operands, wanted, strict=False)
        )

    def _kept(self, wanted: tuple[bool, ...]) -> tuple[list[bool], list[int]]:
        """The operands that backward reads to give these gradients, and the outputs that affect none."""
        names, outputs = self.graph.operands, range(len(self._outputs))
        grads = self.gradients([True for _ in outputs])
        needed = [grads[name] for name, flag in zip(names, wanted, strict=False) if flag and name in grads]
        if not self._is_whole:  # What cannot be cut should be refused now, and not in backward.
            as_segments(needed, collections.defaultdict(lambda: load(Address("", "", None))))
        read = {node.attr for node in in_order(needed) if node.op == "load"}
        constant = [i for i in outputs if not any(self.needs(wanted, tuple(i == j for j in outputs)))]
        return [name in read for name in names], constant


def _broadcast(args: Arguments, parts: Sequence[Shape], shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, parts))
    sizes = [set(column) - {1} for column in zip(*((1,) * (rank - len(p)) + p for p in parts), strict=True)]
    if any(len(each) > 1 for each in sizes):
        raise args.error(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
    return tuple(each.pop() if each else 1 for each in sizes)


class Jit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        """The arguments end with the outputs, which have been computed, and the `Fused`."""
        outputs, fused = args[-2], args[-1]
        ctx.fused = fused
        reads, constant = fused.kept(ctx.needs_input_grad)
        ctx.save_for_backward(
            *[t if is_read else stand_in(t, is_plain=True) for t, is_read in zip(args, reads, strict=False)]
        )
        ctx.numbers = args[len(reads) : -2]
        ctx.set_materialize_grads(False)
        if constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in constant])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        fused, wanted = ctx.fused, ctx.needs_input_grad
        needs = fused.needs(wanted, tuple([grad is not None for grad in grads]))
        if not any(needs):
            return (None,) * len(wanted)
        tensors = *grads, *ctx.saved_tensors
        is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or are_special(tensors))
        results = iter(
            (fused.backward if is_plain else fused.backward.composite)((*tensors, *ctx.numbers, needs))
        )
        return *[next(results) if flag else None for flag in needs], *[None] * (len(wanted) - len(needs))


record = bare_apply(Jit)
fuse = functools.lru_cache(512)(Fused)
