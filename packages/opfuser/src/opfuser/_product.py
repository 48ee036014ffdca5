"""Matrix products, each by the fastest route that the processor has."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from ._memory import add_into, empty
from ._modes import _is_graph_capturing, autocast_dtype, is_direct
from ._private import onednn_multiplies, onednn_product, reshaped

BLOCK_TOKENS = 1024
# Multiplications below which no other route repays its set-up.
MIN_WORK, MIN_ONEDNN_WORK = 1 << 18, 1 << 25


class Route(Enum):
    PLAIN = auto()
    HUGE_PAGES = auto()
    ONEDNN = auto()
    # Without 16-bit instructions, a float32 product is as exact as PyTorch's scalar loops and far faster.
    WIDENED = auto()


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def unflattened(owned: Tensor, shape: Sequence[int]) -> Tensor:
    """A matrix, with the leading dimensions of `shape` in place of its rows."""
    return owned if len(shape) == 2 else reshaped(owned, (*shape[:-1], owned.shape[1]))


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a product."""
    dtype = autocast_dtype(x)
    return dtype if dtype is not None and x.is_floating_point() and x.dtype != torch.float64 else x.dtype


def affine(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, scale: float = 1.0, residual: Tensor | None = None
) -> Tensor:
    """`scale * (x @ matrix + bias) + residual`, in a new tensor."""
    addend = None
    if bias is not None:
        addend = bias if bias.dtype == matrix.dtype else bias.to(matrix.dtype)
        addend = addend if scale == 1 else addend * scale
    elif residual is not None and residual.dtype == product_dtype(x):
        addend, residual = as_matrix(residual), None
    y = unflattened(multiply(as_matrix(x), matrix, addend, scale), x.shape)
    return y if residual is None else add_into(y, residual)


def multiply(left: Tensor, right: Tensor, addend: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`scale * (left @ right) + addend` of matrices, in a new tensor."""
    how = route(left, right)
    if how is Route.PLAIN or (addend is not None and not is_direct(addend)):
        if addend is not None:
            return torch.addmm(addend, left, right, alpha=scale)
        return (
            left @ right if scale == 1 else torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)
        )

    dtype = product_dtype(left)
    left, right, out = left.to(dtype), right.to(dtype), empty(left, (len(left), right.shape[1]), dtype)
    if how is Route.HUGE_PAGES:
        if addend is None:
            return out.addmm_(left, right, beta=0, alpha=scale)
        return torch.addmm(addend.to(dtype), left, right, alpha=scale, out=out)
    start = 0
    for block in _float32_blocks(left, right, onednn=how is Route.ONEDNN):
        rows = slice(start, start + len(block))
        if addend is not None:
            torch.add(addend.expand_as(out)[rows], block, alpha=scale, out=out[rows])
        elif len(block) == len(out) and dtype == block.dtype and scale == 1:
            return block
        else:
            out[rows] = block if scale == 1 else block.mul_(scale)
        start = rows.stop
    return out


def add_product(owned: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`owned + left @ right`, in the memory of `owned` where that is safe."""
    is_mixed = owned.dtype == torch.float32 and left.itemsize == 2 and left.dtype == right.dtype
    if is_mixed and accumulates_in_float32(owned.device) and is_direct(owned, left, right):
        return torch.addmm(owned, left, right, out_dtype=torch.float32, out=owned)
    if left.dtype != owned.dtype or not is_direct(owned):
        return add_into(owned, multiply(left, right))
    if route(left, right) is not Route.ONEDNN:
        return owned.addmm_(left, right)
    for rows, block in zip(owned.split(BLOCK_TOKENS), left.split(BLOCK_TOKENS), strict=True):
        rows.add_(onednn_product(block, _without_gaps(right)))
    return owned


@cache
def accumulates_in_float32(device: torch.device) -> bool:
    """Whether `addmm` adds 16-bit matrices to float32 there. cuBLAS can, but not every PyTorch lets it."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    total = torch.zeros(16, 16, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, total.bfloat16(), total.bfloat16(), out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


def route(left: Tensor, right: Tensor) -> Route:
    (rows, inner), columns = left.shape, right.shape[1]
    if not left.is_cpu or _is_graph_capturing() or rows * inner * columns < MIN_WORK:
        return Route.PLAIN
    dtype, how = product_dtype(left), Route.HUGE_PAGES if rows * columns >= 1 << 20 else Route.PLAIN
    if min(rows, inner, columns) < 8:
        pass
    elif dtype == torch.float32:
        if rows * inner * columns >= MIN_ONEDNN_WORK and onednn_beats_blas() and onednn_multiplies(dtype):
            how = Route.ONEDNN
    elif is_widened(dtype):
        how = Route.WIDENED
    return (
        how
        if how is Route.PLAIN or (is_direct(left, right) and dtype == product_dtype(right))
        else Route.PLAIN
    )


def is_widened(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies such matrices much faster in float32."""
    return dtype in (torch.bfloat16, torch.float16) and not onednn_multiplies(dtype)


@cache
def onednn_beats_blas() -> bool:
    """True on AMD's Zen 5 and later, where MKL leaves half of each 512-bit unit idle."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_vp2intersect", False)


def _without_gaps(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _float32_blocks(left: Tensor, right: Tensor, onednn: bool) -> Iterable[Tensor]:
    """The product's rows, a block at a time, so that converted and transposed copies stay small."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        if onednn:
            return onednn_product(a, _without_gaps(b))
        a = a.float()
        return torch.mm(a, b.float(), out=a.new_empty(len(a), b.shape[1]))  # autocast ignores `out=`

    if left.stride(0) < left.stride(1):  # a weight's gradient, in which the tokens are summed over
        return [reduce(Tensor.add_, map(product, left.split(BLOCK_TOKENS, 1), right.split(BLOCK_TOKENS)))]
    right = _without_gaps(right) if onednn else right.float()
    return (product(block, right) for block in left.split(BLOCK_TOKENS))
