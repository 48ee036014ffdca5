"""A segment that keeps only its inputs, and works through the tokens a tile at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from ._fp8.scope import Quantizers, expect_gradients
from ._memory import add_into, empty
from ._modes import PLAIN_TYPES, Autocast
from ._ops.derive import fresh_leaf
from ._ops.simple import Dropout
from ._private import Binding, bindings, is_wanted, rebound
from ._product import as_matrix
from ._random import generator_for, new_seed
from ._registry import has_users_fusions
from ._segment import Kwargs, Segment
from ._steps import is_built_in
from .op import BasicOperation

# A tile has as many tokens as they are wide, so that its activations take about the memory of the weights,
# whose gradients every tile has to add to. It has at least these, to be worth a call.
MIN_TILE_TOKENS = 512


class TiledSegment(Segment):
    def __call__(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Kwargs) -> Sequence[Tensor]:
        if not can_tile(x, extra_inputs):
            return super().__call__(x, extra_inputs, kwargs)
        parameters = self.parameters()
        first_trained = 0 if x.requires_grad else self.first_trained(parameters, extra_inputs)
        call = _Call(
            self, [len(tensors) for tensors in parameters], self.quantizers(x), kwargs, first_trained
        )
        return _Tiled.apply(call, x, *extra_inputs, *(p for tensors in parameters for p in tensors))


def can_tile(x: Tensor, extra_inputs: Sequence[Tensor]) -> bool:
    if x.ndim == 0 or x.numel() == 0 or type(x) not in PLAIN_TYPES:
        return False
    return all(extra.ndim == x.ndim and extra.shape[:-1] == x.shape[:-1] for extra in extra_inputs)


def tiles_of(x: Tensor) -> list[slice]:
    tokens = math.prod(x.shape[:-1])
    size = math.ceil(tokens / math.ceil(tokens / max(MIN_TILE_TOKENS, x.shape[-1])))
    return [slice(start, start + size) for start in range(0, tokens, size)]


@dataclass
class _Call:
    segment: Segment
    parameter_counts: list[int]
    quantizers: dict[int, Quantizers]
    kwargs: Kwargs
    first_trained: int
    generators: dict[int, torch.Generator | None] = field(default_factory=dict)

    def parameters_by_op(self) -> list[tuple[BasicOperation, int]]:
        return list(zip(self.segment.items, self.parameter_counts, strict=True))

    def run(self, tensors: Sequence[Tensor], for_backward: bool) -> Sequence[Tensor]:
        """Run one tile of (input, *extra inputs, *parameters)."""
        x, rest = tensors[0], iter(tensors[1:])
        extra_inputs = list(islice(rest, len(self.segment.wiring.inputs)))
        parameters = [list(islice(rest, count)) for count in self.parameter_counts]
        invocation = self.segment.invocation(x, extra_inputs, parameters, self.quantizers, self.kwargs)
        invocation.contexts[-1].output_is_unused = for_backward
        for position, generator in self.generators.items():
            invocation.contexts[position].generator = generator
        return invocation.run(x, extra_inputs)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        x, wiring = tensors[0], call.segment.wiring
        node.call, node.autocast, node.randomness = call, Autocast.of(x), _Randomness(call.segment.items, x)
        call.generators = node.randomness.generators()
        node.owners, node.is_pipeline = [op.owner for op in call.segment.items], True
        node.bindings = bindings(node.owners) + _settings(node.owners)
        node.set_materialize_grads(False)

        count = 1 + len(wiring.inputs)
        matrices = [as_matrix(tensor) for tensor in tensors[:count]]
        outputs: list[Tensor] = []
        for tile in tiles_of(x):
            try:
                pieces = call.run(
                    [*(matrix[tile] for matrix in matrices), *tensors[count:]], for_backward=False
                )
            except ValueError as error:
                error.add_note(f"Shapes are those of a tile of the input, which is {tuple(x.shape)}.")
                raise
            outputs = outputs or [empty(x, (*x.shape[:-1], piece.shape[-1]), piece.dtype) for piece in pieces]
            for output, piece in zip(outputs, pieces, strict=True):
                as_matrix(output)[tile] = piece
        # The buffers are saved so that autograd notices a write.
        node.save_for_backward(*tensors, *(buffer for owner in node.owners for buffer in owner.buffers()))
        constant = {wire for wires in wiring.writes[: call.first_trained] for wire in wires}
        extras = zip(wiring.outputs, outputs[1:], strict=True)
        node.mark_non_differentiable(*(extra for wire, extra in extras if wire in constant))
        return tuple(outputs)

    @staticmethod
    def backward(node: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = [is_wanted(edge) for edge, _ in node.next_functions]
        tensors, count = node.saved_tensors[: len(needs)], 1 + len(node.call.segment.wiring.inputs)
        matrices = [as_matrix(tensor) for tensor in tensors[:count]]
        grad_matrices = {index: as_matrix(grad) for index, grad in enumerate(grads) if grad is not None}
        totals: list[Any] = [None] * len(tensors)
        tiles = tiles_of(tensors[0])
        for quantizers in node.call.quantizers.values():
            expect_gradients(quantizers)
        node.call.generators = node.randomness.generators()
        with node.randomness.defaults_replayed(), node.autocast.applied(), rebound(node.bindings):
            for tile in tiles:
                operands = [*(matrix[tile] for matrix in matrices), *tensors[count:]]
                found = _gradients(
                    node.call, operands, needs, {i: grad[tile] for i, grad in grad_matrices.items()}
                )
                for index, grad in found.items():
                    if index < count:
                        if totals[index] is None:
                            totals[index] = empty(grad, tensors[index].shape)
                        as_matrix(totals[index])[tile] = grad
                    elif totals[index] is not None:
                        totals[index] = add_into(totals[index], grad)
                    else:  # a copy, since it may be shared, and in float32, since many will be added
                        wide = torch.promote_types(grad.dtype, torch.float32)
                        totals[index] = grad.to(wide, copy=True) if len(tiles) > 1 else grad
                del found
        return (None, *totals)


def _gradients(
    call: _Call, operands: Sequence[Tensor], needs: Sequence[bool], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    """One tile's gradients, by the operand's index. Those of the outputs are by the output's."""
    second_order, wanted = torch.is_grad_enabled(), [index for index, need in enumerate(needs) if need]
    with torch.enable_grad():
        leaves = [fresh_leaf(x, second_order) if need else x for x, need in zip(operands, needs, strict=True)]
        outputs = call.run(leaves, for_backward=True)
    if not (used := [index for index in grads if outputs[index].requires_grad]):
        return {}
    found = torch.autograd.grad(
        [outputs[index] for index in used],
        [leaves[index] for index in wanted],
        [grads[index] for index in used],
        create_graph=second_order,
        allow_unused=True,
    )
    return {index: grad for index, grad in zip(wanted, found, strict=True) if grad is not None}


def _settings(roots: Sequence[nn.Module]) -> list[Binding]:
    """Such as `training`, `p` and `eps`, which the backward pass must find as the forward pass did."""
    tables = [vars(module) for root in roots for module in root.modules()]
    return [(table, *item) for table in tables for item in table.items() if not item[0].startswith("_")]


class _Randomness:
    """Lets both passes draw the same numbers.

    Any thread can move PyTorch's default generators, so each operation that may draw gets one of its own.
    """

    def __init__(self, ops: Sequence[BasicOperation], x: Tensor) -> None:
        self._device = x.device
        self._seeds = {
            position: new_seed(op.sequence_group)
            for position, op in enumerate(ops)
            if op.training and (op.p > 0 if isinstance(op, Dropout) else not is_built_in(op))
        }
        # A user's code may draw from the default ones all the same.
        self._keeps_defaults = has_users_fusions() or not all(map(is_built_in, ops))
        if self._keeps_defaults:
            self._cpu_state = torch.get_rng_state()
            self._devices, self._states = ([], []) if x.is_cpu or x.is_meta else get_device_states(x)

    def generators(self) -> dict[int, torch.Generator | None]:
        """For one pass, by the operation's position."""
        return {position: generator_for(self._device, seed) for position, seed in self._seeds.items()}

    @contextmanager
    def defaults_replayed(self) -> Iterator[None]:
        if not self._keeps_defaults:
            yield
            return
        with torch.random.fork_rng(self._devices, device_type=self._device.type):
            torch.set_rng_state(self._cpu_state)
            set_device_states(self._devices, self._states, device_type=self._device.type)
            yield
