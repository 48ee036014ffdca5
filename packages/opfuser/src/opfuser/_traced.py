"""Run one basic operation in a form that torch.compile and torch.func can follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._modes import Autocast
from ._private import bindings, rebound
from ._steps import new_context, refuse_second_derivatives, run_backward, run_forward
from .op import BasicOperation, OperationContext


def run_traced(
    op: BasicOperation, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: dict[str, Any]
) -> Sequence[Tensor]:
    if op.transparent:
        ctx = new_context(op.parameter_tensors(), input_requires_grad=False, requires_grad=False)
        output, (extra_outputs,) = run_forward(op, [ctx], x, [extra_inputs], [kwargs])
        return (output, *extra_outputs)
    if not torch.compiler.is_compiling():
        raise RuntimeError(f"torch.func cannot transform {type(op).__name__}, which is not `transparent`")
    return _Opaque.apply(op, kwargs, x, *extra_inputs, *op.parameter_tensors())


class _Opaque(torch.autograd.Function):
    """A user's operation, whose backward pass need not be what autograd would derive."""

    @staticmethod
    def forward(node: Any, op: BasicOperation, kwargs: dict[str, Any], x: Tensor, *rest: Tensor) -> Any:
        ctx = new_context(rest[op.num_extra_inputs :], x.requires_grad, requires_grad=True)
        output, (extra_outputs,) = run_forward(op, [ctx], x, [rest[: op.num_extra_inputs]], [kwargs])
        # After a graph break this runs eagerly, and has to guard `self.weight` as Pipeline does.
        node.save_for_backward(*ctx.parameters, *(ctx.to_save or ()))
        node.bindings = bindings([op.owner])
        ctx.to_save, ctx.parameters = None, ()
        node.op, node.state, node.autocast = op, dict(ctx.__dict__), Autocast.current(x.device.type)
        return (output, *extra_outputs)

    @staticmethod
    def backward(node: Any, grad_output: Tensor, *grad_extra_outputs: Tensor) -> Any:
        refuse_second_derivatives(node.op)
        # The compiler lets a backward pass change only the objects that it made itself.
        ctx = OperationContext()
        for name, value in node.state.items():
            setattr(ctx, name, value)
        ctx.saved_tensors = node.saved_tensors[len(ctx.parameter_shapes) :]
        with node.autocast.applied(), rebound(node.bindings):
            grad, (parameters,), (extras,) = run_backward(node.op, [ctx], grad_output, [grad_extra_outputs])
        return (None, None, grad, *extras, *parameters)
