"""The autograd node that runs a whole plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._modes import Autocast
from ._plan import Plan
from ._private import bindings, rebound, take_saved_tensors
from ._steps import refuse_second_derivatives, run_backward, run_forward
from ._tape import Player, Recorder
from ._wiring import Wiring
from .op import BasicOperation, Gradients, OperationContext


@dataclass
class Invocation:
    """One call of a segment: everything but the tensors."""

    ops: Sequence[BasicOperation]
    wiring: Wiring
    plan: Plan
    contexts: Sequence[OperationContext]
    kwargs: Sequence[dict[str, Any]]
    recompute: str


class Pipeline(torch.autograd.Function):
    """Maps (input, *extra inputs, *parameters) to (output, *extra outputs, *saved intermediates).

    The caller never sees the intermediates. Being outputs gives them a history, which is all that
    second derivatives need: a gradient that reaches one joins the backward pass where it was made.
    """

    @staticmethod
    def forward(node: Any, call: Invocation, *inputs: Tensor) -> tuple[Tensor, ...]:
        node.call = call
        node.autocast = Autocast.current(inputs[0].device.type)
        recorder = Recorder()
        with node.autocast.applied():
            outputs = _forward(call, inputs[0], inputs[1 : 1 + len(call.wiring.inputs)], recorder)
        intermediates = _intermediates(call, recorder, known=(*inputs, *outputs))

        node.slots, node.intermediate_positions = recorder.slots, list(intermediates)
        node.output_types = [(output.shape, output.dtype, output.device) for output in outputs]
        node.bindings = []
        parameters: Sequence[Tensor] = ()
        if call.plan.reads_modules:
            # A user's backward pass reads `self.weight`, which by then may name another tensor, or
            # have been written. Saving the parameters makes autograd notice a write.
            node.bindings = bindings(op.owner for op in call.ops)
            parameters = inputs[1 + len(call.wiring.inputs) :]
        node.save_for_backward(*recorder.tensors, *parameters)
        node.set_materialize_grads(False)
        constant = {wire for wires in call.wiring.writes[: call.plan.backward_start] for wire in wires}
        node.mark_non_differentiable(
            *(extra for wire, extra in zip(call.wiring.outputs, outputs[1:], strict=True) if wire in constant)
        )
        return (*outputs, *intermediates.values())

    @staticmethod
    def backward(node: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Invocation = node.call
        for op in call.plan.opaque:
            refuse_second_derivatives(op)
        grad_outputs = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, node.output_types, strict=False)
        ]
        grad_intermediates = {
            position: grad
            for position, grad in zip(node.intermediate_positions, grads[len(grad_outputs) :], strict=True)
            if grad is not None
        }
        player = Player(call.ops, node.slots, take_saved_tensors(node))
        with node.autocast.applied(), rebound(node.bindings):
            return (None, *_backward(call, grad_outputs, grad_intermediates, player))


def _forward(call: Invocation, x: Tensor, extra_inputs: Sequence[Tensor], recorder: Recorder) -> list[Tensor]:
    wires = dict(zip(call.wiring.inputs, extra_inputs, strict=True))
    for op, start, stop in call.plan.forward:
        contexts = call.contexts[start:stop]
        extras = [[wires.pop(wire) for wire in reads] for reads in call.wiring.reads[start:stop]]
        x, extra_outputs = run_forward(op, contexts, x, extras, call.kwargs[start:stop])
        for writes, tensors in zip(call.wiring.writes[start:stop], extra_outputs, strict=True):
            wires.update(zip(writes, tensors, strict=True))
        for ctx in contexts:
            recorder.record(ctx)
        if call.recompute == "cheap" and stop - 1 in call.plan.recomputable:
            recorder.offer(x)

    outputs = [x]
    for wire in call.wiring.outputs:
        # One tensor can have only one place among a node's outputs.
        repeated = any(wires[wire] is output for output in outputs)
        outputs.append(wires[wire].clone() if repeated else wires[wire])
    return outputs


def _intermediates(call: Invocation, recorder: Recorder, known: Sequence[Tensor]) -> dict[int, Tensor]:
    """The saved inputs of operations that have no history yet, by the operation's position."""
    if call.plan.opaque:
        return {}
    seen = {id(tensor) for tensor in known}
    found = {}
    for position, (ctx, slots) in enumerate(zip(call.contexts, recorder.slots, strict=True)):
        if ctx.input_requires_grad and slots and isinstance(slots[0], int):
            tensor = recorder.tensors[slots[0]]
            if id(tensor) not in seen:
                seen.add(id(tensor))
                found[position] = tensor
    return found


def _backward(
    call: Invocation, grad_outputs: Sequence[Tensor], grad_intermediates: dict[int, Tensor], player: Player
) -> list[Tensor | None]:
    second_order = grad_intermediates or torch.is_grad_enabled()
    grad: Any = grad_outputs[0]
    wires: dict[int, Any] = dict(zip(call.wiring.outputs, grad_outputs[1:], strict=True))
    grad_parameters: list[Gradients] = [[None] * len(ctx.parameter_shapes) for ctx in call.contexts]

    for op, start, stop in reversed(call.plan.unfused_backward if second_order else call.plan.backward):
        contexts = call.contexts[start:stop]
        extras = [[wires.pop(wire) for wire in writes] for writes in call.wiring.writes[start:stop]]
        for position, ctx in enumerate(contexts, start):
            ctx.saved_tensors = player.saved_by(position)
        player.release_from(start)
        try:
            grad, grad_parameters[start:stop], grad_extra_inputs = run_backward(op, contexts, grad, extras)
        finally:
            for ctx in contexts:
                ctx.saved_tensors = ()
        for reads, grads in zip(call.wiring.reads[start:stop], grad_extra_inputs, strict=True):
            wires.update(zip(reads, grads, strict=True))
        if start in grad_intermediates:
            grad = grad + grad_intermediates[start]

    grad_extra = [wires.get(wire) for wire in call.wiring.inputs]
    return [grad, *grad_extra, *(gradient for group in grad_parameters for gradient in group)]
