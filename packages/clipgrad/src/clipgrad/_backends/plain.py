"""The back end in plain PyTorch, for any device, dtype, order and strides."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._internals import concatenated, foreach_clamp_, foreach_mul_, foreach_norm, row_squares
from .._powers import SAFE_SUMS, p_norm, powers_fit, wide_dtype, widened
from .chunks import check_allocated

# Elements copied at a time: to stay in cache on a CPU, and to bound memory elsewhere.
_CPU_CHUNK = 3 << 18
_DEVICE_CHUNK = 1 << 24
_JOINED_ELEMENTS = 1 << 15, 1 << 13  # the most in a tensor that is worth copying: of 16 bits, and of 32
_ROW, _NARROW_ROW = 256, 4096  # These bound the rounding error. 16-bit gradients allow for more.


def norms(grads: list[Tensor], p: float) -> Tensor:
    check_allocated(grads)
    first = grads[0]
    if _is_narrow(first) and not first.is_cpu and p in (1, 2):
        return torch.stack(foreach_norm(grads, p, dtype=torch.float64))
    if p != 2 or not _has_quick_squares(first):
        return _exact_norms(grads, p)
    squares = _quick_squares(grads, first.dtype)
    results = torch.from_numpy(np.sqrt(squares))
    if unsafe := np.flatnonzero((squares <= SAFE_SUMS[0]) | (squares >= SAFE_SUMS[1])).tolist():
        results[unsafe] = _exact_norms([grads[i] for i in unsafe], p)
    return results


def norm_on_host(grads: list[Tensor]) -> float:
    if _has_quick_squares(grads[0]):
        check_allocated(grads)
        total = np.add.reduce(_quick_squares(_joined(grads), grads[0].dtype))
        if SAFE_SUMS[0] < total < SAFE_SUMS[1]:
            return math.sqrt(total)
    return p_norm(norms(grads, 2), 2).item()


def _is_narrow(grad: Tensor) -> bool:
    return grad.is_floating_point() and grad.itemsize <= 4 and wide_dtype(grad.device) == torch.float64


def _has_quick_squares(grad: Tensor) -> bool:
    return grad.is_cpu and _is_narrow(grad) and not torch.compiler.is_compiling()


def _joined(grads: list[Tensor]) -> Iterator[Tensor]:
    """The same elements in fewer tensors, since copying a small one takes less time than an op on it."""
    small, total, limit = [], 0, _JOINED_ELEMENTS[grads[0].itemsize == 4]
    for grad, size in zip(grads, map(Tensor.numel, grads), strict=True):
        if size > limit:
            yield grad
            continue
        small.append(grad)
        if (total := total + size) > _CPU_CHUNK - limit:
            yield concatenated(small)
            small, total = [], 0
    if small:
        yield concatenated(small)


def scale_(grads: list[Tensor], factor: Tensor) -> None:
    dtype = grads[0].dtype
    if factor.is_cpu:
        is_tiny = 0 < factor.item() < torch.finfo(torch.float32).tiny  # the product is formed in float32
        factor = factor.sqrt() if is_tiny else factor
        # As a Python number it would be rounded to 16 bits, and in another dtype be cast for each tensor.
        factor = factor.to(dtype) if dtype.itemsize >= 4 else factor
        for _ in range(1 + is_tiny):
            foreach_mul_(grads, factor)
    elif dtype.itemsize >= 4:
        foreach_mul_(grads, factor.to(dtype))
    else:
        factor = factor.float()
        for grad in grads:
            grad.mul_(factor.expand(grad.shape))  # here a 0-d factor would be rounded to 16 bits


def clamp_(grads: list[Tensor], limit: float) -> None:
    """Small tensors and accelerators need few calls. Large tensors on a CPU need one pass."""
    check_allocated(grads)
    if grads[0].is_cpu and sum(map(Tensor.numel, grads)) > 1024 * len(grads):
        for grad in grads:
            grad.clamp_(-limit, limit)
    else:
        foreach_clamp_(grads, limit)


def _quick_squares(grads: Iterable[Tensor], dtype: torch.dtype) -> NDArray[np.float64]:
    """Sums of squares by way of float32 norms of short rows, which are right only within `SAFE_SUMS`."""
    pieces, bounds, length = [], [], 0
    for grad in grads:
        bounds.append(length)
        if (size := grad.numel()) <= _ROW:
            pieces.append(grad if size and grad.ndim == 1 else grad.flatten() if size else grad.new_zeros(1))
            length += size or 1
            continue
        for chunk in (grad,) if grad.is_contiguous() else map(Tensor.contiguous, _chunks(grad, _CPU_CHUNK)):
            is_wide = dtype == torch.float32 or chunk.numel() <= _JOINED_ELEMENTS[0]
            chunk, row = (chunk.float(), _ROW) if is_wide else (chunk, _NARROW_ROW)
            count, left_over = divmod(chunk.numel(), row)
            rows = chunk.as_strided((count, row), (row, 1))
            pieces.append(torch.linalg.vector_norm(rows, dim=1) if is_wide else row_squares(rows).sqrt_())
            if left_over:
                tail = chunk.as_strided((left_over,), (1,), chunk.storage_offset() + count * row)
                pieces.append(torch.linalg.vector_norm(tail, dim=0, keepdim=True, dtype=torch.float32))
            length += count + bool(left_over)
    values = (torch.cat(pieces) if pieces[1:] else pieces[0]).double().numpy()
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.square(values, out=values), bounds)


def _exact_norms(grads: list[Tensor], p: float) -> Tensor:
    first = grads[0]
    limit = _CPU_CHUNK // 3 if first.is_cpu else _DEVICE_CHUNK
    size = min(limit, sum(map(Tensor.numel, grads)))
    scratch = first.new_empty(size, dtype=widened(first.dtype, first.device))
    positions = defaultdict(list)
    for position, grad in enumerate(grads):
        positions[grad.shape].append(position)

    # Small tensors of one shape are stacked, and large ones cut up, so that each step does a chunk's work.
    results = []
    for shape, alike in positions.items():
        if not shape.numel():
            results.append(first.new_zeros(len(alike), dtype=wide_dtype(first.device)))
        elif count := limit // shape.numel():
            for start in range(0, len(alike), count):
                block = [grads[position] for position in alike[start : start + count]]
                results.append(_row_norms(torch.stack(block) if block[1:] else block[0][None], p, scratch))
        else:
            for position in alike:
                parts = [_row_norms(chunk[None], p, scratch) for chunk in _chunks(grads[position], limit)]
                results.append(p_norm(torch.stack(parts), p))
    order = np.argsort(list(itertools.chain(*positions.values())))
    if first.is_cpu:
        return torch.cat(results)[torch.from_numpy(order)]
    return torch.stack(list(map(torch.cat(results).unbind().__getitem__, order.tolist())))  # with no upload


def _row_norms(block: Tensor, p: float, scratch: Tensor) -> Tensor:
    """The norm of each `block[i]`."""
    rows = scratch[: block.numel()].view(block.shape).copy_(block).view(len(block), -1)
    if not powers_fit(p, block.dtype, block.device):
        return p_norm(rows.abs().T, p)
    if p == 2 or not rows.is_cpu or rows.is_complex():
        return torch.linalg.vector_norm(rows, p, dim=1)
    # On CPU, that is a scalar loop for the other orders.
    return rows.abs_().amax(1) if p == math.inf else rows.abs_().pow_(p).sum(1) ** (1 / p)


def _chunks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements. Flattening a strided tensor would copy all of it."""
    if tensor.numel() <= limit:
        yield tensor
        return
    dim = max((dim for dim in range(tensor.ndim) if tensor.size(dim) > 1), key=tensor.stride)
    for part in tensor.split(max(1, limit * tensor.size(dim) // tensor.numel()), dim):
        yield from _chunks(part, limit)
