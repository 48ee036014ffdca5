"""Run one pass of one operation, basic or fused, and hold it to its contract."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._fp8.quantizer import QuantizedTensor
from .op import BackwardResult, BasicOperation, ForwardResult, FusibleOperation, Gradients, OperationContext


def basic_ops_of(op: FusibleOperation) -> Sequence[BasicOperation]:
    return (op,) if isinstance(op, BasicOperation) else op.basic_ops  # type: ignore[return-value]


def is_built_in(op: FusibleOperation) -> bool:
    return type(op).__module__.startswith("opfuser.")


def new_context(
    parameters: Sequence[Tensor],
    input_requires_grad: bool,
    requires_grad: bool,
    checked: bool = True,
    kind: type[OperationContext] = OperationContext,
) -> OperationContext:
    ctx = kind()
    ctx.requires_grad = requires_grad
    ctx.input_requires_grad = input_requires_grad
    if parameters:
        ctx.parameters = parameters
        ctx.parameters_require_grad = [requires_grad and parameter.requires_grad for parameter in parameters]
        if checked:
            ctx.parameter_shapes = [parameter.shape for parameter in parameters]
    return ctx


def has_preparations(op: BasicOperation) -> bool:
    methods = "pre_first_fuser_forward", "pre_fuser_forward"
    return any(getattr(type(op), name) is not getattr(BasicOperation, name) for name in methods)


def run_preparations(op: BasicOperation, requires_grad: bool) -> None:
    if not getattr(op, "_has_run", False):
        op.pre_first_fuser_forward()
        op._has_run = True  # type: ignore[assignment]
    op.pre_fuser_forward(requires_grad=requires_grad)


def run_forward(
    op: FusibleOperation,
    contexts: Sequence[OperationContext],
    x: Tensor,
    extra_inputs: Sequence[Sequence[Tensor]],
    kwargs: Sequence[dict[str, Any]],
    *,
    record_shapes: bool,
    check: bool,
    quantizers: tuple[Any, Any] = (None, None),
) -> ForwardResult:
    contexts[0].input_dtype = x.dtype
    if record_shapes:
        contexts[0].input_shape = x.shape
        for ctx, tensors in zip(contexts, extra_inputs, strict=True):
            ctx.extra_input_shapes = [tensor.shape for tensor in tensors]
    output, extra_outputs = op.fuser_forward(
        contexts,
        x,
        basic_op_extra_inputs=extra_inputs,
        prev_op_grad_output_quantizer=quantizers[0],
        next_op_input_quantizer=quantizers[1],
        basic_op_kwargs=kwargs,
    )
    if not check:
        return output, extra_outputs
    if not isinstance(output, Tensor | QuantizedTensor):
        raise RuntimeError(f"{type(op).__name__} returned a {type(output).__name__} in place of a tensor")
    extra_outputs = [tuple(tensors) for tensors in extra_outputs]
    counts = [len(tensors) for tensors in extra_outputs]
    declared = [basic.num_extra_outputs for basic in basic_ops_of(op)]
    if counts != declared:
        raise RuntimeError(f"{type(op).__name__} returned {counts} extra outputs, but declares {declared}")
    return output, extra_outputs


def run_backward(
    op: FusibleOperation,
    contexts: Sequence[OperationContext],
    grad_output: Tensor,
    grad_extra_outputs: Sequence[Sequence[Tensor]],
    *,
    check: bool,
) -> BackwardResult:
    grad_input, grad_parameters, grad_extra_inputs = op.fuser_backward(
        contexts, grad_output, basic_op_grad_extra_outputs=grad_extra_outputs
    )
    first = contexts[0]
    if check:
        if first.input_requires_grad and grad_input is None:
            raise RuntimeError(f"{type(op).__name__} returned no gradient for its input, which requires one")
        if first.input_requires_grad and first.input_shape is not None:
            _check_gradient(op, "input", grad_input, first.input_shape)
        shapes = [ctx.parameter_shapes for ctx in contexts]
        grad_parameters = _checked(op, "parameter", grad_parameters, shapes)
        shapes = [ctx.extra_input_shapes for ctx in contexts]
        grad_extra_inputs = _checked(op, "extra input", grad_extra_inputs, shapes)
    if grad_input is None or not first.input_requires_grad:
        return None, grad_parameters, grad_extra_inputs
    if (
        isinstance(grad_input, Tensor)
        and first.input_dtype is not None
        and first.input_dtype != grad_input.dtype
    ):
        grad_input = grad_input.to(first.input_dtype)  # As autograd does between two nodes.
    return grad_input, grad_parameters, grad_extra_inputs


def refuse_second_derivatives(op: FusibleOperation) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{type(op).__name__ if op.is_fused_op else op.display_name} cannot give second derivatives "
            "(create_graph=True): it needs `transparent = True`, no `accumulate_into_main_grad` and no "
            "tensor parallelism"
        )


def _checked(
    op: FusibleOperation, kind: str, groups: Iterable[Gradients], shapes: Sequence[Sequence[torch.Size]]
) -> list[Gradients]:
    result: list[Gradients] = []
    for group in groups:
        if group is None or isinstance(group, Tensor):
            raise RuntimeError(f"{type(op).__name__} must return its {kind} gradients in a list")
        result.append(tuple(group))
    counts, expected = [len(group) for group in result], [len(group) for group in shapes]
    if counts != expected:
        raise RuntimeError(f"{type(op).__name__} returned {counts} {kind} gradients, expected {expected}")
    for gradients, group_shapes in zip(result, shapes, strict=True):
        for gradient, shape in zip(gradients, group_shapes, strict=True):
            if gradient is not None:
                _check_gradient(op, kind, gradient, shape)
    return result


def _check_gradient(op: FusibleOperation, kind: str, gradient: object, shape: torch.Size) -> None:
    kinds = (Tensor, QuantizedTensor) if kind == "input" else (Tensor,)
    if not isinstance(gradient, kinds) or gradient.shape != shape:
        found = f"shape {tuple(gradient.shape)}" if isinstance(gradient, Tensor) else type(gradient)
        raise RuntimeError(
            f"{type(op).__name__} returned a gradient of {found} for its {kind} of shape {tuple(shape)}"
        )
