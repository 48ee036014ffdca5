"""Run one basic operation in a form that torch.compile and torch.func can follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._modes import Autocast
from ._steps import new_context, run_backward, run_forward
from .op import BasicOperation, OperationContext


def run_traced(
    op: BasicOperation, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: dict[str, Any]
) -> Sequence[Tensor]:
    if op.transparent:
        ctx = new_context(op.parameter_tensors(), input_requires_grad=False, requires_grad=False)
        output, (extra_outputs,) = run_forward(op, [ctx], x, [extra_inputs], [kwargs])
        return (output, *extra_outputs)
    return _Opaque.apply(op, kwargs, x, *extra_inputs, *op.parameter_tensors())


class _Opaque(torch.autograd.Function):
    """A user's operation, whose backward pass need not be what autograd would derive."""

    @staticmethod
    def forward(node: Any, op: BasicOperation, kwargs: dict[str, Any], x: Tensor, *rest: Tensor) -> Any:
        ctx = new_context(rest[op.num_extra_inputs :], x.requires_grad, requires_grad=True)
        output, (extra_outputs,) = run_forward(op, [ctx], x, [rest[: op.num_extra_inputs]], [kwargs])
        node.save_for_backward(*(ctx.to_save or ()))
        ctx.to_save, ctx.parameters = None, ()
        node.op, node.state, node.autocast = op, dict(ctx.__dict__), Autocast.current(x.device.type)
        return (output, *extra_outputs)

    @staticmethod
    def backward(node: Any, grad_output: Tensor, *grad_extra_outputs: Tensor) -> Any:
        # The compiler lets a backward pass change only the objects that it made itself.
        ctx = OperationContext()
        for name, value in node.state.items():
            setattr(ctx, name, value)
        ctx.saved_tensors = node.saved_tensors
        with node.autocast.applied():
            grad, (parameters,), (extras,) = run_backward(node.op, [ctx], grad_output, [grad_extra_outputs])
        return (None, None, grad, *extras, *parameters)
