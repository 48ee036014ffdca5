"""Forward: a matrix product with its bias and residual, in one buffer."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._ops.extra import AddExtraInput
from .._ops.linear import BasicLinear, Bias
from .._registry import Pattern, register_forward_fusion
from ..op import ForwardResult, FusedOperation, OperationContext


class ForwardLinearAdd(FusedOperation):
    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        linear, *addends = self.basic_ops
        linear.prepare(basic_op_ctxs[0], input_)
        (weight,), bias = basic_op_ctxs[0].parameters, None
        if isinstance(addends[0], Bias):
            bias = basic_op_ctxs[1].parameters[0].to(weight.dtype)
        # F.linear may return a view, and autograd forbids writing to a view that a node returns.
        output = F.linear(input_, weight, bias).detach()
        if isinstance(addends[-1], AddExtraInput):
            (addend,) = call["basic_op_extra_inputs"][-1]
            addends[-1].prepare(basic_op_ctxs[-1], output, addend)
            output = output.add_(addend) if output.dtype == addend.dtype else output + addend
        return output, [()] * len(basic_op_ctxs)


def _bias_fits(linear: BasicLinear, bias: Bias, *rest: object) -> bool:
    """Otherwise F.linear might broadcast the bias, where Bias itself raises."""
    return bias.bias.shape == (linear.out_features,)


register_forward_fusion(Pattern((BasicLinear, Bias, AddExtraInput), ForwardLinearAdd, when=_bias_fits))
register_forward_fusion(Pattern((BasicLinear, Bias), ForwardLinearAdd, when=_bias_fits))
register_forward_fusion(Pattern((BasicLinear, AddExtraInput), ForwardLinearAdd))
