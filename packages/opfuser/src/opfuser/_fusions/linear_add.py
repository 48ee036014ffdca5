"""Forward: the residual, added by the matrix product."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._modes import Autocast
from .._ops.extra import AddExtraInput
from .._ops.linear import BasicLinear, as_matrix
from .._registry import Pattern, register_forward_fusion
from ..op import ForwardResult, FusedOperation, OperationContext


class ForwardLinearAdd(FusedOperation):
    """Never adds in place: selective checkpointing may have cached the product for its second run."""

    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        (linear, add), (linear_ctx, add_ctx) = self.basic_ops, basic_op_ctxs
        (weight,), (_, (addend,)) = linear_ctx.parameters, call["basic_op_extra_inputs"]
        linear.prepare(linear_ctx, input_)
        if not _matches_product(addend, input_, weight):
            product = F.linear(input_, weight)
            add.prepare(add_ctx, product, addend)
            return product + addend, [(), ()]
        output = torch.addmm(as_matrix(addend), as_matrix(input_), weight.T).view(addend.shape)
        add.prepare(add_ctx, output, addend)
        return output.detach(), [(), ()]  # Not a view, so that the caller may write to it.


def _matches_product(addend: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Otherwise addmm would broadcast the addend, or round it to autocast's dtype."""
    return (
        addend.shape == (*x.shape[:-1], weight.shape[0])
        and addend.dtype == x.dtype
        and Autocast.current(x.device.type).dtype in (None, addend.dtype)
    )


register_forward_fusion(Pattern((BasicLinear, AddExtraInput), ForwardLinearAdd))
