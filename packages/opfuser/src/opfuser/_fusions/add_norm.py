"""A residual and the norm after it, in one pass each way."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _kernels
from .._ops.extra import AddExtraInput, MakeExtraOutput
from .._ops.norm import Norm
from .._registry import Pattern
from ..op import BackwardResult, ForwardResult, OperationContext
from .members import Fusion


class ForwardAddNorm(Fusion):
    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        norm, ctx, (addend,) = self.ops[-1], basic_op_ctxs[-1], call["basic_op_extra_inputs"][0]
        self.ops[0].prepare(basic_op_ctxs[0], input_.shape, input_.dtype, addend)
        wide, narrow = (input_, addend) if input_.itemsize >= addend.itemsize else (addend, input_)
        sum_is_wide = wide.dtype == narrow.dtype or wide.itemsize > narrow.itemsize
        has_kernel = norm.tokenwise and _kernels.backend(wide, narrow, *ctx.parameters) != "torch"
        if (
            sum_is_wide and has_kernel and input_.is_contiguous() and wide.is_contiguous()
        ):  # for torch's strides
            norm.prepare(ctx, wide)
            output, total = ctx.normalization.kernel(wide, *ctx.parameters).forward_of_sum(wide, narrow)
            ctx.save_for_backward(total, *ctx.parameters)
        else:
            total = input_ + addend
            output = norm.op_forward(ctx, total)
        ctx.input_dtype = total.dtype
        return output, [(), *[(total,)] * (len(self.ops) - 2), ()]


class BackwardAddNorm(Fusion):
    transparent = makes_new_gradient = True

    def fuser_backward(
        self, basic_op_ctxs: Sequence[OperationContext], grad_output: Tensor, **call: Any
    ) -> BackwardResult:
        (grad_skip,), _ = call["basic_op_grad_extra_outputs"]
        grad, grad_parameters = self.ops[1].gradients(basic_op_ctxs[1], grad_output, grad_skip)
        return grad, [(), grad_parameters], [(), ()]


FORWARD_PATTERN = Pattern((AddExtraInput, MakeExtraOutput | None, Norm), ForwardAddNorm)
BACKWARD_PATTERN = Pattern((MakeExtraOutput, Norm), BackwardAddNorm)
