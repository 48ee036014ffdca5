"""Rounding to FP8 as an operation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..op import BasicOperation, Gradients, OperationContext


class Quantize(BasicOperation):
    """Under `autocast`, round the input, or its gradient, to FP8. A Linear next to it takes that as it is."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self._modes = {"forward": forward, "backward": backward}

    def parameter_tensors(self) -> Sequence[Tensor]:
        return ()

    def num_quantizers(self, mode: str) -> int:
        return int(self._modes[mode])

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Any:
        ctx.backend = "FP8" if ctx.quantizers else "torch"
        return ctx.quantizers["forward"][0](input_) if ctx.quantizers and self._modes["forward"] else input_

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Any, Gradients]:
        is_active = ctx.quantizers and self._modes["backward"]
        return ctx.quantizers["backward"][0](grad_output) if is_active else grad_output, ()
