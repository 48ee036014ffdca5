"""Forward: the bias, added by the matrix product."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._ops.linear import BasicLinear, Bias
from .._registry import Pattern, register_forward_fusion
from ..op import ForwardResult, FusedOperation, OperationContext


class ForwardLinearBias(FusedOperation):
    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        self.basic_ops[0].prepare(basic_op_ctxs[0], input_)
        (weight,), (bias,) = (ctx.parameters for ctx in basic_op_ctxs)
        # F.linear may return a view, and autograd forbids writing to a view that a node returns.
        return F.linear(input_, weight, bias.to(weight.dtype)).detach(), [(), ()]


def _bias_fits(linear: BasicLinear, bias: Bias) -> bool:
    """Otherwise F.linear might broadcast the bias, where Bias itself raises."""
    return bias.bias.shape == (linear.out_features,)


register_forward_fusion(Pattern((BasicLinear, Bias), ForwardLinearBias, when=_bias_fits))
