"""Operations with no parameters and next to no arithmetic."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._random import generator_for, new_seed
from ..op import BasicOperation, Gradients, OperationContext
from .checks import check_fraction


class _Simple(BasicOperation):
    def parameter_tensors(self) -> Sequence[Tensor]:
        return ()


class Identity(_Simple):
    """Return the input."""

    transparent = tokenwise = may_return_input = True

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        return input_

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return grad_output, ()


class Reshape(_Simple):
    """`x.reshape(shape)`. One size may be -1."""

    transparent = may_return_input = True

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def extra_repr(self) -> str:
        return f"{self.shape}"

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        ctx.input_shape = input_.shape
        return input_.reshape(self.shape)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        assert ctx.input_shape is not None
        return grad_output.reshape(ctx.input_shape), ()


class ConstantScale(_Simple):
    """Multiply by a number."""

    transparent = recomputable = tokenwise = True
    backward_reads_input = False

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale
        if not isinstance(scale, Real):
            raise TypeError(f"ConstantScale: scale must be a real number, not {type(scale).__name__}")

    def extra_repr(self) -> str:
        return f"{self.scale}"

    def prepare(self, ctx: OperationContext) -> None:
        """Fill `ctx`. A forward fusion calls this too."""
        ctx.scale, ctx.recomputable = self.scale, False

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        self.prepare(ctx)
        if ctx.input_is_kept:
            ctx.recomputable = True
            ctx.save_for_backward(input_)
        return input_ * ctx.scale

    def recompute_output(self, ctx: OperationContext) -> Tensor:
        return ctx.saved_tensors[0] * ctx.scale

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return grad_output * ctx.scale, ()


class Dropout(_Simple):
    """`torch.nn.Dropout`, with the same random numbers. It keeps one byte an element."""

    transparent = recomputable = tokenwise = may_return_input = True
    backward_reads_input = False

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_fraction(self, "p", p)
        self.p = p

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        # `native_dropout` returns an empty input itself, and would give it a history.
        p = self.p if self.training and input_.numel() else 0
        ctx.scale, ctx.recomputable = 0 if p == 1 else 1 / (1 - p), 0 < p < 1 and ctx.input_is_kept
        if p in (0, 1):
            return input_ * 0 if p else input_
        generator = ctx.generator
        if generator is None and self.sequence_group is not None:
            # With one seed everywhere, each rank's share still needs a mask of its own.
            generator = generator_for(input_.device, new_seed(self.sequence_group))
        if generator is None:
            output, mask = torch.native_dropout(input_, p, True)
        else:
            mask = torch.empty_like(input_, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
            output = (input_ * mask).mul_(ctx.scale)
        ctx.save_for_backward(input_ if ctx.recomputable else None, mask)
        return output

    def recompute_output(self, ctx: OperationContext) -> Tensor:
        return self._masked(ctx, ctx.saved_tensors[0])

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return self._masked(ctx, grad_output), ()

    def _masked(self, ctx: OperationContext, x: Tensor) -> Tensor:
        if not ctx.saved_tensors:
            return x if ctx.scale else x * 0
        return torch.ops.aten.native_dropout_backward.default(x, ctx.saved_tensors[1], ctx.scale)
