"""What norms and activations share: they save their operands alone, and can be recomputed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._kernels import Kernel
from ..op import BasicOperation, Gradients, OperationContext


class CheapOperation(BasicOperation):
    """A function of `(input, *parameters)`, given as PyTorch code and as a fusedops kernel."""

    transparent = True
    recomputable = True

    def check(self, x: Tensor) -> None:
        """Raise if the operation cannot take `x`."""

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def kernel(self, x: Tensor, *parameters: Tensor) -> Kernel | None:
        raise NotImplementedError

    def prepare(self, ctx: OperationContext, x: Tensor) -> None:
        """Check the input and fill `ctx`. A forward fusion calls this too."""
        self.check(x)
        ctx.save_for_backward(x, *ctx.parameters)

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        self.prepare(ctx, input_)
        return self.recompute_output((input_, *ctx.parameters))

    def recompute_output(self, saved_tensors: Sequence[Any]) -> Tensor:
        kernel = self._usable_kernel(saved_tensors)
        return self.formula(*saved_tensors) if kernel is None else kernel.forward()

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        needs = [ctx.input_requires_grad, *ctx.parameters_require_grad]
        kernel = self._usable_kernel(ctx.saved_tensors)
        if not any(needs):
            needed: Sequence[Tensor] = ()
        elif kernel is None:
            needed = self._differentiate(grad_output, ctx.saved_tensors, needs)
        else:
            needed = kernel.backward(grad_output, needs)
        remaining = iter(needed)
        grad_input, *grad_parameters = (next(remaining) if need else None for need in needs)
        return grad_input, grad_parameters

    def _usable_kernel(self, operands: Sequence[Tensor]) -> Kernel | None:
        return self.kernel(*operands) if _kernels.serves(operands) else None

    def _differentiate(self, grad: Tensor, operands: Sequence[Tensor], needs: list[bool]) -> Sequence[Tensor]:
        """Let autograd supply the backward ops, so that no derivative is written out a second time."""
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh aliases stop autograd here, short of the operands' hooks and histories.
            aliases = [
                x.view_as(x) if second_order and x.requires_grad else x.detach().requires_grad_(need)
                for x, need in zip(operands, needs, strict=True)
            ]
            wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
            return torch.autograd.grad(self.formula(*aliases), wanted, grad, create_graph=second_order)
