"""A linear layer's three products in FP8, shaped by CUDA's rules on every device.

Both operands must be contiguous along the dimension that is summed over. That dimension and the result's
width must be multiples of 16. One must be E4M3. Scales by row are for both, and give a bfloat16 result.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._memory import add_into
from .._private import scaled_product
from .._product import as_matrix, product_dtype, unflattened
from ..op import OperationContext
from .quantizer import QuantizedTensor, Quantizer, plain

MULTIPLE = 16
WITHOUT_ROW_SCALES = ("cpu",)

_refused: set[tuple[object, ...]] = set()


def forward(
    ctx: OperationContext, x: Tensor | QuantizedTensor, keeps_input: bool, bias: Tensor | None, scale: float
) -> Tensor:
    """`scale * (x @ weight.T + bias)`.

    Saves `(input, weight, their two scales)`, in FP8. With `keeps_input`, the input is saved as it came.
    """
    (weight,), (for_input, for_weight) = ctx.parameters, ctx.quantizers["forward"]
    if not weight.is_floating_point() or not x.dtype.is_floating_point:
        raise TypeError(f"FP8 needs real floating-point operands, not {x.dtype} and {weight.dtype}")
    left, right = x if isinstance(x, QuantizedTensor) else for_input(x), for_weight(weight)
    ctx.product_dtype = product_dtype(weight.new_empty(0, dtype=x.dtype))
    sizes = math.prod(x.shape[:-1]), *weight.shape
    ctx.backend = "FP8, padded" if any(size % MULTIPLE for size in sizes) else "FP8"
    kept_input, kept_weight = ctx.to_save or ()
    ctx.save_for_backward(
        kept_input if keeps_input or kept_input is None else left.data,
        None if kept_weight is None else right.data,
        None if kept_input is None else left.scale,
        None if kept_weight is None else right.scale,
    )
    rows = QuantizedTensor(as_matrix(left.data), _by_row(left.scale), left.dtype)
    y = unflattened(_multiply(rows, right, scale, ctx.product_dtype), x.shape)
    return y if bias is None else add_into(y, (bias * scale).to(y.dtype))


class Backward:
    """The two gradients. With one scale a tensor, they share one cast of the output's gradient."""

    def __init__(self, ctx: OperationContext, grad: Tensor | QuantizedTensor, scale: float) -> None:
        self._ctx, self._grad, self._scale = ctx, grad, scale
        self._quantizer: Quantizer = ctx.quantizers["backward"][0]

    def of_input(self, grad_skip: Tensor | None) -> Tensor:
        _, weight, _, scale = self._ctx.saved_tensors
        grad = unflattened(self._product(weight, scale, transposed=False), self._grad.shape)
        return grad if grad_skip is None else add_into(grad, grad_skip)

    def of_weight(self, x: Tensor) -> Tensor:
        scale = self._ctx.saved_tensors[2]
        data = x if x.itemsize == 1 else self._ctx.quantizers["forward"][0].quantize(x, scale).data
        return self._product(as_matrix(data), _by_row(scale), transposed=True)

    def _product(self, data: Tensor, scale: Tensor, transposed: bool) -> Tensor:
        """`grad @ (data * scale)`, or that of the transposed gradient."""
        if (
            scale.ndim
            or self._quantizer.rowwise
            or (isinstance(self._grad, QuantizedTensor) and self._grad.scale.ndim)
        ):
            # These scales lie along the dimension that is summed over, so they go into the other operand.
            grad = as_matrix(plain(self._grad))
            left = self._quantizer((grad.T if transposed else grad).float() * scale.flatten())
            scale = scale.new_ones(())
        else:
            if not isinstance(self._grad, QuantizedTensor):
                self._grad = self._quantizer(self._grad)
            rows = as_matrix(self._grad.data)
            left = QuantizedTensor(rows.T if transposed else rows, self._grad.scale, self._grad.dtype)
        return _multiply(
            left, QuantizedTensor(data.T, scale, left.dtype), self._scale, self._ctx.product_dtype
        )


def _by_row(scale: Tensor) -> Tensor:
    return scale.reshape(-1, 1) if scale.ndim else scale


def _multiply(left: QuantizedTensor, right: QuantizedTensor, factor: float, dtype: torch.dtype) -> Tensor:
    """`factor * left @ right.T` of matrices."""
    (rows, inner), columns = left.shape, right.shape[0]
    if left.data.dtype == right.data.dtype == torch.float8_e5m2:
        raise ValueError("FP8 cannot multiply two E5M2 tensors: keep E4M3 for the forward pass")
    if 0 in (rows, inner, columns):
        return left.data.new_zeros((rows, columns), dtype=dtype)
    a, b = (
        _padded(left.data, 0, -inner % MULTIPLE),
        _padded(right.data, -columns % MULTIPLE, -inner % MULTIPLE),
    )
    scale_a, scale_b = left.scale if factor == 1 else left.scale * factor, right.scale
    if scale_a.ndim or scale_b.ndim:
        scale_b = F.pad(scale_b.flatten().expand(columns), (0, len(b) - columns))[None]
        y = _row_scaled(a, b.T, _row_major(scale_a.expand(rows, 1)), scale_b)
    else:
        y = scaled_product(a, b.T, scale_a, scale_b, dtype if dtype.itemsize == 2 else torch.float32)
    return y[:, :columns].to(dtype).contiguous().detach()


def _row_scaled(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """cuBLAS refuses row scales for some shapes on some cards, and only trying tells which."""
    problem = a.device, a.dtype, b.dtype, len(a), *b.shape
    if a.device.type not in WITHOUT_ROW_SCALES and problem not in _refused:
        try:
            return scaled_product(a, b, scale_a, scale_b, torch.bfloat16)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Back ends word it differently. Any other fault comes again below.
            _refused.add(problem)
    one = scale_a.new_ones(())
    return (scaled_product(a, b, one, one, torch.float32) * scale_a).mul_(scale_b).to(torch.bfloat16)


def _padded(data: Tensor, rows: int, columns: int) -> Tensor:
    raw = data.view(torch.uint8)
    return _row_major(F.pad(raw, (0, columns, 0, rows)) if rows or columns else raw).view(data.dtype)


def _row_major(matrix: Tensor) -> Tensor:
    """`contiguous` leaves any stride on a dimension of one, which cuBLAS reads all the same."""
    return matrix.contiguous().as_strided(matrix.shape, (matrix.shape[1], 1))
