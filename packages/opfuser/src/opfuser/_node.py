"""The autograd node that runs a whole plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._fp8.quantizer import plain
from ._modes import Autocast
from ._plan import Plan
from ._private import bare_apply, base_of, bindings, is_wanted, rebound, take_saved_tensors
from ._steps import refuse_second_derivatives, run_backward, run_forward
from ._tape import Player, Recorder, Slots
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
    recomputes: bool
    is_fp8: bool
    slots: Slots = field(default_factory=list)

    def parameters_by_op(self) -> list[tuple[BasicOperation, int]]:
        """How many of the node's last inputs each operation has."""
        return [(op, len(c.parameters_require_grad)) for op, c in zip(self.ops, self.contexts, strict=True)]

    def run(self, x: Tensor, extra_inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output, and the extra outputs."""
        if not torch.is_grad_enabled():
            with Autocast.of(x).applied():
                return _forward(self, x, extra_inputs, Recorder())
        parameters = [parameter for ctx in self.contexts for parameter in ctx.parameters]
        return _apply(self, x, *extra_inputs, *parameters)[: 1 + len(self.wiring.outputs)]


class Pipeline(torch.autograd.Function):
    """Maps (input, *extra inputs, *parameters) to (output, *extra outputs, *saved intermediates).

    The caller never sees the intermediates. Being outputs gives them a history, which is all that
    second derivatives need: a gradient that reaches one joins the backward pass where it was made.
    """

    @staticmethod
    def forward(node: Any, call: Invocation, *inputs: Tensor) -> tuple[Tensor, ...]:
        node.call, node.autocast, node.is_pipeline = call, Autocast.of(inputs[0]), True
        recorder, arguments = Recorder(), inputs[: 1 + len(call.wiring.inputs)]
        with node.autocast.applied():
            outputs = _forward(call, inputs[0], arguments[1:], recorder)
        for index, output in enumerate(outputs):
            if base_of(output) is not output:
                outputs[index] = _writable(output, inputs)
        intermediates = _intermediates(call, recorder, known=(*inputs, *outputs))

        # Asking which gradients are wanted costs more than a small product, but a user's op may store them.
        node.asks_engine = inputs[0].numel() >= 1 << 15 or bool(call.plan.opaque)
        node.intermediate_positions = list(intermediates)
        node.output_types = [(output.shape, output.dtype, output.device) for output in outputs]
        if call.plan.reads_modules:
            # A user's backward pass reads `self.weight`, which by then may name another tensor, or
            # have been written. Saving the parameters makes autograd notice a write.
            node.owners = [op.owner for op in call.ops]
            node.bindings = bindings(node.owners)
            recorder.tensors += inputs[len(arguments) :]
        node.save_for_backward(*recorder.tensors)
        node.set_materialize_grads(False)
        if call.wiring.outputs:
            constant = {wire for wires in call.wiring.writes[: call.plan.backward_start] for wire in wires}
            extras = zip(call.wiring.outputs, outputs[1:], strict=True)
            node.mark_non_differentiable(*(extra for wire, extra in extras if wire in constant))
        return (*outputs, *intermediates.values())

    @staticmethod
    def backward(node: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Invocation = node.call
        for op in call.plan.opaque:
            refuse_second_derivatives(op)
        if call.is_fp8 and torch.is_grad_enabled():
            raise RuntimeError("a pipeline in FP8 cannot give second derivatives (create_graph=True)")
        grad_outputs = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None and call.plan.needs_zeros else grad
            for grad, (shape, dtype, device) in zip(grads, node.output_types, strict=False)
        ]
        grad_intermediates = {
            position: grad
            for position, grad in zip(node.intermediate_positions, grads[len(grad_outputs) :], strict=True)
            if grad is not None
        }
        if node.asks_engine:
            _drop_unwanted_parameters(call, [is_wanted(edge) for edge, _ in node.next_functions])
        player = Player(call.ops, call.contexts, call.slots, take_saved_tensors(node))
        with node.autocast.applied():
            if not call.plan.reads_modules:
                return _backward(call, grad_outputs, grad_intermediates, player)
            with rebound(node.bindings):
                return _backward(call, grad_outputs, grad_intermediates, player)


_apply = bare_apply(Pipeline)


def _forward(call: Invocation, x: Tensor, extra_inputs: Sequence[Tensor], recorder: Recorder) -> list[Tensor]:
    plan, wiring = call.plan, call.wiring
    wires = dict(zip(wiring.inputs, extra_inputs, strict=True))
    for index, (op, start, stop, is_users, _) in enumerate(plan.forward):
        contexts = call.contexts[start:stop]
        extras = [[wires.pop(wire) for wire in reads] if reads else () for reads in wiring.reads[start:stop]]
        if call.is_fp8 and not (
            op.takes_quantized and call.ops[start].edge_quantizer(contexts[0], "forward")
        ):
            x = plain(x)
        contexts[0].input_is_kept = recorder.has(x)
        x, extra_outputs = run_forward(
            op,
            contexts,
            x,
            extras,
            call.kwargs[start:stop],
            record_shapes=plan.has_users_code,
            check=is_users,
            quantizers=_neighbours_quantizers(call, index) if call.is_fp8 else (None, None),
        )
        for position, ctx in enumerate(contexts):
            recorder.record(ctx)
            if writes := wiring.writes[start + position]:
                wires.update(zip(writes, extra_outputs[position], strict=True))
        can_recompute = call.recomputes and stop - 1 in plan.recomputable and contexts[-1].recomputable
        recorder.advance(x, can_recompute and isinstance(x, Tensor))
    call.slots = recorder.slots

    outputs = [plain(x)]
    for wire in wiring.outputs:
        # Autograd could not follow a write to one of a node's outputs into another.
        repeated = any(base_of(wires[wire]) is base_of(output) for output in outputs)
        outputs.append(wires[wire].clone() if repeated else wires[wire])
    return outputs


def _neighbours_quantizers(call: Invocation, index: int) -> tuple[Any, Any]:
    _, start, stop, *_ = call.plan.forward[index]
    before = call.ops[start - 1].edge_quantizer(call.contexts[start - 1], "backward") if start else None
    takes = stop < len(call.ops) and call.plan.forward[index + 1].op.takes_quantized
    return before, call.ops[stop].edge_quantizer(call.contexts[stop], "forward") if takes else None


def _writable(view: Tensor, visible: Sequence[Tensor]) -> Tensor:
    """Autograd forbids writing to a view that a node returns. That is needless if its base stays hidden."""
    return view if any(base_of(tensor) is base_of(view) for tensor in visible) else view.detach()


def _intermediates(call: Invocation, recorder: Recorder, known: Sequence[Tensor]) -> dict[int, Tensor]:
    """The saved inputs of operations that have no history yet, by the operation's position."""
    if call.plan.opaque or call.is_fp8:
        return {}
    seen = set(map(id, known))
    found = {}
    for position, slots in enumerate(recorder.slots):
        if slots and type(slots[0]) is int and call.contexts[position].input_requires_grad:
            tensor = recorder.tensors[slots[0]]
            if id(tensor) not in seen:
                seen.add(id(tensor))
                found[position] = tensor
    return found


def _drop_unwanted_parameters(call: Invocation, wanted: Sequence[bool]) -> None:
    """As for a gradient penalty, which asks for the input's gradient alone."""
    flags = iter(wanted[1 + len(call.wiring.inputs) :])
    for ctx in call.contexts:
        ctx.parameters_require_grad = [next(flags) for _ in ctx.parameters_require_grad]


def _backward(
    call: Invocation,
    grad_outputs: Sequence[Tensor | None],
    grad_intermediates: dict[int, Tensor],
    player: Player,
) -> tuple[Tensor | None, ...]:
    plan, wiring = call.plan, call.wiring
    is_usual = not (grad_intermediates or torch.is_grad_enabled() or any(g is None for g in grad_outputs))
    steps = plan.backward if is_usual else plan.unfused_backward
    grad: Any = grad_outputs[0]
    wires: dict[int, Any] = dict(zip(wiring.outputs, grad_outputs[1:], strict=True))
    grad_parameters: list[Gradients] = [[None] * len(ctx.parameters_require_grad) for ctx in call.contexts]

    for op, start, stop, is_users, owns_gradient in reversed(steps):
        contexts = call.contexts[start:stop]
        extras = [
            [wires.pop(wire) for wire in writes] if writes else () for writes in wiring.writes[start:stop]
        ]
        saved = [player.for_backward(position) for position in range(stop - 1, start - 1, -1)]
        player.release_from(start)
        for ctx in contexts:
            ctx.saved_tensors = saved.pop()
        contexts[-1].owns_grad_output = owns_gradient
        if call.is_fp8 and not op.takes_quantized:
            grad = plain(grad)
        try:
            if grad is None and not any(extra is not None for group in extras for extra in group):
                grad_extras: Any = [[None] * len(reads) for reads in wiring.reads[start:stop]]
            else:
                grad, grad_parameters[start:stop], grad_extras = run_backward(
                    op, contexts, grad, extras, check=is_users
                )
        finally:
            for ctx in contexts:
                ctx.saved_tensors = ()
        for position, reads in enumerate(wiring.reads[start:stop]):
            if reads:
                wires.update(zip(reads, grad_extras[position], strict=True))
        if start in grad_intermediates:
            grad = grad_intermediates[start] if grad is None else grad + grad_intermediates[start]

    grads = [plain(grad), *map(wires.get, wiring.inputs), *[g for group in grad_parameters for g in group]]
    return (None, *(_apart(grads) if wiring.inputs or plan.has_users_code else grads))


def _apart(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Autograd notices one tensor that is returned twice, but would make two views of it two `.grad`s."""
    first: dict[int, Tensor] = {}
    return [
        grad if grad is None or first.setdefault(id(base_of(grad)), grad) is grad else grad.clone()
        for grad in grads
    ]
