"""Both ways: a head and its loss, a chunk of rows at a time, so that all the logits never exist at once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _kernels
from .._kernels import LossOptions
from .._memory import add_into, empty
from .._modes import is_direct
from .._ops import loss as losses
from .._ops.checks import check_trailing_shape
from .._ops.derive import differentiate
from .._ops.linear import BasicLinear, Bias, bias_fits
from .._ops.loss import CrossEntropy
from .._private import keeps_graph
from .._product import add_product, affine, as_matrix, multiply, product_dtype
from .._registry import Pattern
from ..op import BackwardResult, ForwardResult, OperationContext
from .members import Fusion, parameter_at

MIN_CHUNK_ROWS, MIN_CHUNK_LOGITS = 128, 1 << 21


class LinearCrossEntropy(Fusion):
    """Takes the gradients in the forward pass, while it has the logits, and only scales them later.

    A loss for each row, or one in float16, has to wait for its gradient, and makes the logits twice.
    """

    transparent = True

    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        ctx, (target,) = basic_op_ctxs[0], call["basic_op_extra_inputs"][-1]
        (weight,), bias = ctx.parameters, parameter_at(basic_op_ctxs, 1 if len(self.ops) == 3 else None)
        check_trailing_shape(self.ops[0], input_, weight.shape[1:])
        if product_dtype(input_) != product_dtype(weight):
            raise TypeError(f"Linear has a weight of {weight.dtype}, but an input of {input_.dtype}")
        ctx.options = self.ops[-1].checked_options((*input_.shape[:-1], len(weight)), target)
        ctx.backend = _kernels.backend(input_, weight, *([] if bias is None else [bias]))
        ctx.needs = [ctx.input_requires_grad, ctx.parameters_require_grad[0]]
        ctx.needs.append(bias is not None and basic_op_ctxs[1].parameters_require_grad[0])
        ctx.is_early = ctx.options.reduction != "none" and product_dtype(input_) != torch.float16

        operands, needs = (input_, weight, bias, target), ctx.needs if ctx.is_early else [False] * 3
        if ctx.backend == "torch":
            loss, gradients = _sweep(None, *_cast(operands), ctx.options, needs)
        else:
            loss, gradients = _kernels.linear_cross_entropy(_cast(operands), ctx.options, needs)
        ctx.save_for_backward(*operands, *gradients)
        return loss, [()] * len(self.ops)

    def fuser_backward(
        self, basic_op_ctxs: Sequence[OperationContext], grad_output: Tensor, **call: Any
    ) -> BackwardResult:
        ctx = basic_op_ctxs[0]
        operands, early = ctx.saved_tensors[:4], ctx.saved_tensors[4:]
        if ctx.is_early and not torch.is_grad_enabled():
            last_use = is_direct(grad_output) and not keeps_graph()
            grads = [g if g is None else _scaled(g, grad_output, last_use) for g in early]
        elif not is_direct(grad_output):
            grads = differentiate(_formula, (*operands, ctx.options), grad_output, [*ctx.needs, False, False])
        elif ctx.backend == "torch":
            grads = _sweep(grad_output, *_cast(operands), ctx.options, ctx.needs)[1]
        else:
            grads = _kernels.linear_cross_entropy_backward(
                grad_output, _cast(operands), ctx.options, ctx.needs
            )
        grad_parameters = [(grad,) for grad in grads[1 : len(self.ops)]]
        return grads[0], [*grad_parameters, ()], [*[()] * len(grad_parameters), (None,)]


def _scaled(grad: Tensor, scale: Tensor, in_place: bool) -> Tensor:
    """CUDA would round a 0-d `scale` to the dtype of `grad` first. One with a dimension keeps its own."""
    if in_place:  # The CPU rounds neither, and would make a wide copy for the second.
        return grad.mul_(scale if grad.is_cpu else scale.reshape(1))
    return (grad * scale.reshape(1)).to(grad.dtype)


def _cast(operands: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    x, weight, bias, target = operands
    return x.to(product_dtype(x)), weight.to(product_dtype(weight)), bias, target


def _formula(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions) -> Tensor:
    return losses.formula(affine(x, weight.T, bias), target, options)


def _sweep(
    grad_loss: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    needs: list[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the gradients that follow from `grad_loss`, which is 1 unless given."""
    wide, (classes, width) = losses.loss_dtype(x), weight.shape
    grad_loss = x.new_ones((), dtype=wide) if grad_loss is None else grad_loss
    by_row = as_matrix(x), target.flatten().long(), losses.row_gradients(grad_loss, target, options).flatten()
    step = max(width // 4, MIN_CHUNK_ROWS, MIN_CHUNK_LOGITS // classes)
    grad_weight = empty(weight, weight.shape, wide).zero_() if needs[1] else None
    grad_bias = weight.new_zeros(classes, dtype=wide) if needs[2] else None
    row_losses, grad_x = [], []

    for rows, chosen, row_grads in zip(*(tensor.split(step) for tensor in by_row), strict=True):
        logs = affine(rows, weight.T, bias).log_softmax(-1, dtype=wide)
        loss = F.nll_loss(logs, chosen, ignore_index=options.ignore_index, reduction="none")
        if options.label_smoothing:
            uniform = torch.where(chosen == options.ignore_index, 0, -logs.mean(-1))
            loss = loss.lerp(uniform, options.label_smoothing)
        row_losses.append(loss)
        if not any(needs):
            continue
        grad = losses.into_gradient(
            logs.exp_() if is_direct(logs) else logs.exp(), chosen, row_grads, options
        )
        if grad_bias is not None:
            grad_bias = add_into(grad_bias, grad.sum(0))
        grad = grad.to(weight.dtype)
        if needs[0]:
            grad_x.append(multiply(grad, weight))
        if grad_weight is not None:
            grad_weight = add_product(grad_weight, grad.T, rows)

    loss = losses.reduced(torch.cat(row_losses).view(target.shape), target, options)
    return loss, [torch.cat(grad_x).view(x.shape) if needs[0] else None, grad_weight, grad_bias]


def _applies(linear: BasicLinear, bias: Bias | None, loss: CrossEntropy) -> bool:
    return bias_fits(linear, bias) and linear.transparent


PATTERN = Pattern((BasicLinear, Bias | None, CrossEntropy), LinearCrossEntropy, when=_applies)
