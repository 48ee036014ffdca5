"""Backward: a skip connection's gradient, added into the buffer that the branch just made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._ops.extra import MakeExtraOutput
from .._ops.linear import BasicLinear
from .._ops.norm import Norm
from .._registry import Pattern, register_backward_fusion
from .._steps import run_backward
from ..op import BackwardResult, FusedOperation, OperationContext


class BackwardGradientAdd(FusedOperation):
    transparent = True

    def fuser_backward(
        self, basic_op_ctxs: Sequence[OperationContext], grad_output: Tensor, **call: Any
    ) -> BackwardResult:
        (grad_skip,), _ = call["basic_op_grad_extra_outputs"]
        grad, (grad_parameters,), _ = run_backward(self.basic_ops[1], basic_op_ctxs[1:], grad_output, [()])
        return None if grad is None else grad.add_(grad_skip), [(), grad_parameters], [(), ()]


# Only operations whose input gradient is always a new tensor can be listed here.
register_backward_fusion(Pattern((MakeExtraOutput, (BasicLinear, Norm)), BackwardGradientAdd))
