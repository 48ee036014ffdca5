"""Normalization over the last dimensions."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from .. import _kernels
from .._memory import add_into
from .._modes import PLAIN_TYPES, is_direct
from .._parallel.group import Group
from .._private import rms_norm_with_rstd
from ..op import BasicOperation, Gradients, OperationContext
from .checks import check_eps, check_sizes, check_trailing_shape
from .derive import differentiate

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


class Normalization(NamedTuple):
    """What one call computes. Its methods take the input, and then the weight and the bias if any."""

    centered: bool
    shape: tuple[int, ...]
    eps: float
    weight_offset: float = 0.0
    gain: float | None = None  # stands in for the weight

    def kernel(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        if self.gain is not None:
            weight = x.new_full(self.shape, self.gain, dtype=torch.float32)
        if not self.centered:
            return _kernels.rms_norm(weight, self.eps, self.weight_offset)
        if self.weight_offset and weight is not None:
            weight = weight.float() + self.weight_offset
        return _kernels.layer_norm(weight, bias, self.eps)

    def _operands(self, x: Tensor, *parameters: Tensor) -> list[Any]:
        operands: list[Any] = [x, *parameters]
        # On CPU, LayerNorm would sum its parameters' gradients in the input's 16 bits.
        sums_badly = self.centered and x.is_cpu and x.itemsize == 2
        if self.gain or self.weight_offset or [p for p in parameters if sums_badly or p.dtype != x.dtype]:
            # PyTorch wants one dtype, and `1 + weight` in 16 bits would lose most of the weight.
            wide = torch.promote_types(x.dtype, torch.float32)
            operands = [operand.to(wide) for operand in operands]
            if self.gain:
                operands.append(torch.full(self.shape, self.gain, dtype=wide, device=x.device))
            elif self.weight_offset and parameters:
                operands[1] = operands[1] + self.weight_offset
        return [*operands, None, None][:3]

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        input_, weight, bias = self._operands(x, *parameters)
        if self.centered:
            return F.layer_norm(input_, self.shape, weight, bias, self.eps).to(x.dtype)
        return F.rms_norm(input_, list(self.shape), weight, self.eps).to(x.dtype)

    def forward(self, x: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and the rows' statistics."""
        input_, weight, bias = self._operands(x, *parameters)
        if self.centered:
            output, *statistics = torch.native_layer_norm(input_, self.shape, weight, bias, self.eps)
        else:
            output, *statistics = rms_norm_with_rstd(input_, self.shape, weight, self.eps)
        return output if output.dtype == x.dtype else output.to(x.dtype), statistics

    def backward(
        self, grad: Tensor, operands: Sequence[Tensor], statistics: Sequence[Tensor], needs: list[bool]
    ) -> list[Tensor | None]:
        x, weight, bias = self._operands(*operands)
        flags = [*needs, False, False][:3]
        if self.centered:
            grads = _layer_norm_backward(grad.to(x.dtype), x, self.shape, *statistics, weight, bias, flags)
            return list(grads[: len(needs)])
        # PyTorch has no RMSNorm backward for every device. It is LayerNorm's about a mean of zero, but for
        # the term that takes the gradient's own mean out.
        (rstd,) = statistics
        grad, x = grad.to(rstd.dtype), x.to(rstd.dtype)
        weight = None if weight is None else weight.to(rstd.dtype)
        grad_x = grad_weight = None
        if needs[0]:
            zero, only_x = torch.zeros_like(rstd), (True, False, False)
            grad_x = _layer_norm_backward(grad, x, self.shape, zero, rstd, weight, None, only_x)[0]
            dims = tuple(range(-len(self.shape), 0))
            grad_x.add_((grad if weight is None else grad * weight).mean(dims, keepdim=True).mul_(rstd))
        if flags[1]:  # That op's own sum over the rows is far less exact than this one.
            grad_weight = (grad * x).mul_(rstd).sum_to_size(self.shape)
        return [grad_x, grad_weight][: len(needs)]


class Norm(BasicOperation):
    """Saves its input and parameters and, without a kernel, the rows' statistics. Keeps the input's dtype."""

    transparent = recomputable = True

    def normalization(self, x: Tensor) -> Normalization:
        raise NotImplementedError

    def prepare(self, ctx: OperationContext, x: Tensor) -> None:
        """Check the input and fill `ctx`. A forward fusion calls this too."""
        if not x.is_floating_point():
            raise TypeError(f"{self.display_name} needs a floating-point input, not {x.dtype}")
        ctx.normalization = self.normalization(x)
        check_trailing_shape(self, x, ctx.normalization.shape)
        ctx.backend = _kernels.backend(x, *ctx.parameters) if len(ctx.normalization.shape) == 1 else "torch"
        # PyTorch's norms give a contiguous result, except that RMSNorm may keep `channels_last`.
        if ctx.backend != "torch" and x.ndim > 3 and not x.is_contiguous() and x.stride(1) <= x.stride(-1):
            ctx.backend = "torch"
        ctx.save_for_backward(x, *ctx.parameters)

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        self.prepare(ctx, input_)
        operands = input_, *ctx.parameters
        if ctx.backend != "torch" or not ctx.requires_grad or type(input_) not in PLAIN_TYPES:
            return self._compute(ctx, operands)
        output, statistics = ctx.normalization.forward(*operands)
        ctx.save_for_backward(*operands, *statistics)
        return output

    def recompute_output(self, ctx: OperationContext) -> Tensor:
        return self._compute(ctx, ctx.saved_tensors[: 1 + len(ctx.parameters_require_grad)])

    def _compute(self, ctx: OperationContext, operands: Sequence[Tensor]) -> Tensor:
        if ctx.backend == "torch":
            return ctx.normalization.formula(*operands)
        return ctx.normalization.kernel(*operands).forward(operands[0]).contiguous()

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        return self.gradients(ctx, grad_output, None)

    def gradients(
        self, ctx: OperationContext, grad: Tensor, grad_skip: Tensor | None
    ) -> tuple[Tensor | None, Gradients]:
        """The backward pass, with `grad_skip` added to the input's gradient."""
        needs = [ctx.input_requires_grad, *ctx.parameters_require_grad]
        operands, statistics = ctx.saved_tensors[: len(needs)], ctx.saved_tensors[len(needs) :]
        if ctx.backend != "torch" and any(needs):
            grads = ctx.normalization.kernel(*operands).backward(grad, operands[0], needs, grad_skip)
            return grads[0], grads[1:]
        if statistics and is_direct(grad, *operands) and grad.numel():
            grads = ctx.normalization.backward(grad, operands, statistics, needs)
        else:
            grads = differentiate(partial(Normalization.formula, ctx.normalization), operands, grad, needs)
        return grads[0] if grad_skip is None or not needs[0] else add_into(grads[0], grad_skip), grads[1:]


class _AffineNorm(Norm):
    """The arguments and parameters of RMSNorm and LayerNorm."""

    centered: bool
    weight: nn.Parameter | Any  # None without `elementwise_affine`, which callers rarely need to check
    bias: nn.Parameter | Any
    zero_centered_gamma = False

    def __init__(
        self,
        normalized_shape: int | Iterable[int],
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int = 0,
        sequence_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Iterable) else (normalized_shape,)
        for size in shape or (0,):
            check_sizes(self, normalized_shape=size)
        check_eps(self, eps)
        self.sequence_group = None if sequence_parallel_group is None else Group(sequence_parallel_group)
        self.normalized_shape, self.eps, self.zero_centered_gamma = shape, eps, zero_centered_gamma
        for name in ("weight", "bias")[: 1 + self.centered]:
            values = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in zip(
            self.parameter_tensors(), (1 - self.zero_centered_gamma, 0), strict=False
        ):
            nn.init.constant_(parameter, value)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"

    @property
    def tokenwise(self) -> bool:  # type: ignore[override]
        return len(self.normalized_shape) == 1

    def parameter_tensors(self) -> Sequence[Tensor]:
        weight, bias = self.weight, self.bias if self.centered else None
        if weight is None:
            if bias is not None:
                raise ValueError("a LayerNorm with a bias needs a weight")
            return ()
        return (weight,) if bias is None else (weight, bias)

    def normalization(self, x: Tensor) -> Normalization:
        eps: float | None = self.eps
        if eps is None:  # as torch.nn.RMSNorm has it
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        return Normalization(self.centered, self.normalized_shape, eps, float(self.zero_centered_gamma))


class RMSNorm(_AffineNorm):
    """`x / sqrt(mean(x**2) + eps) * weight`.

    Args:
        normalized_shape: The trailing dimensions to normalize over.
        eps: Added under the square root.
        elementwise_affine: Whether there are parameters.
        zero_centered_gamma: Scale by `1 + weight`, and start `weight` at zero.
        sm_margin: Accepted and ignored.
        sequence_parallel_group: Sum the parameters' gradients over these ranks. Beside a sequence-parallel
            Linear in one pipeline, that happens anyway.
    """

    centered = False


class _NormOptions(TypedDict, total=False):
    eps: float
    elementwise_affine: bool
    device: Device
    dtype: torch.dtype | None
    zero_centered_gamma: bool
    sm_margin: int
    sequence_parallel_group: Any


class LayerNorm(_AffineNorm):
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`. The other arguments are RMSNorm's."""

    centered = True

    def __init__(
        self, normalized_shape: int | Iterable[int], *, bias: bool = True, **options: Unpack[_NormOptions]
    ) -> None:
        super().__init__(normalized_shape, **options)
        if not bias:
            self.bias = None


class L2Normalization(Norm):
    """`x / sqrt(sum(x**2) + eps)` over the last dimension. The two sizes are accepted and ignored."""

    tokenwise = True

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        check_eps(self, eps)
        self.eps = eps

    def extra_repr(self) -> str:
        return f"eps={self.eps}"

    def parameter_tensors(self) -> Sequence[Tensor]:
        return ()

    def normalization(self, x: Tensor) -> Normalization:
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"L2Normalization needs a last dimension with elements, not {tuple(x.shape)}")
        width = x.shape[-1]
        return Normalization(False, (width,), self.eps / width, gain=width**-0.5)
