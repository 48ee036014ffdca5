"""The two passes over gradient memory, in plain PyTorch: `norms` and `scale_`.

Both take dense, non-empty local tensors of one device and dtype. Neither waits for an accelerator.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ._internals import foreach_mul_, foreach_norm

# Elements widened to float64 at a time: to stay in cache on a CPU, and to bound memory elsewhere.
_CPU_CHUNK = 1 << 18
_DEVICE_CHUNK = 1 << 24

DOUBLE_DTYPES = (torch.float64, torch.complex128)


def powers_fit(p: float, dtype: torch.dtype) -> bool:
    """Whether float64 holds sums of p-th powers of any values of `dtype`: 1e-45 to 1e38 allows a sixth."""
    return p == math.inf or (p <= 6 and dtype not in DOUBLE_DTYPES)


def p_norm(values: Tensor, p: float) -> Tensor:
    """The norm of non-negative float64 values along dimension 0, safe from overflow and underflow."""
    peak = values.amax(0)
    unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
    return torch.linalg.vector_norm(values / unit, p, dim=0) * unit


def norms(grads: list[Tensor], p: float) -> Tensor:
    """One float64 norm for each tensor."""
    first = grads[0]
    has_foreach_kernel = not first.is_cpu and p in (1, 2, math.inf) and not first.is_complex()
    if has_foreach_kernel and powers_fit(p, first.dtype):
        return torch.stack(foreach_norm(grads, p, dtype=torch.float64))
    return _norms_by_chunk(grads, p)


def scale_(grads: list[Tensor], factor: Tensor) -> None:
    """Multiply real tensors by a 0-d float64 factor on their device."""
    dtype = grads[0].dtype
    if factor.is_cpu:
        if 0 < factor < torch.finfo(torch.float32).tiny:  # the product is formed in float32
            factor = factor.sqrt()
            foreach_mul_(grads, factor)
        foreach_mul_(grads, factor)  # as a Python number, it would be rounded to the gradients' dtype
    elif dtype.itemsize >= 4:
        foreach_mul_(grads, factor.to(dtype))
    else:
        factor = factor.float()
        for grad in grads:
            grad.mul_(factor.expand(grad.shape))  # here a 0-d factor would be rounded to 16 bits


def _norms_by_chunk(grads: list[Tensor], p: float) -> Tensor:
    first = grads[0]
    limit = _CPU_CHUNK if first.is_cpu else _DEVICE_CHUNK
    size = min(limit, sum(map(Tensor.numel, grads)))
    scratch = first.new_empty(size, dtype=torch.promote_types(first.dtype, torch.float64))
    positions = defaultdict(list)
    for position, grad in enumerate(grads):
        positions[grad.shape].append(position)

    # Small tensors of one shape are stacked, and large ones cut up, so that each step does a chunk's work.
    results = []
    for shape, alike in positions.items():
        count = limit // shape.numel()
        if count:
            for start in range(0, len(alike), count):
                block = torch.stack([grads[position] for position in alike[start : start + count]])
                results.append(_row_norms(block, p, scratch))
        else:
            for position in alike:
                parts = [_row_norms(chunk[None], p, scratch) for chunk in _chunks(grads[position], limit)]
                results.append(p_norm(torch.stack(parts), p))
    order = torch.tensor(list(itertools.chain(*positions.values()))).argsort()
    return torch.cat(results)[order.to(first.device, non_blocking=True)]


def _row_norms(block: Tensor, p: float, scratch: Tensor) -> Tensor:
    """The norm of each `block[i]`."""
    rows = scratch[: block.numel()].view(block.shape).copy_(block).view(len(block), -1)
    if not powers_fit(p, block.dtype):
        return p_norm(rows.abs().T, p)
    if p == 2 and len(rows) == 1 and not rows.is_complex():
        return torch.dot(rows[0], rows[0]).sqrt()[None]  # unlike vector_norm, this uses every core
    return torch.linalg.vector_norm(rows, p, dim=1)


def _chunks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements. Flattening a strided tensor would copy all of it."""
    if tensor.numel() <= limit:
        yield tensor
        return
    dim = max((dim for dim in range(tensor.ndim) if tensor.size(dim) > 1), key=tensor.stride)
    for part in tensor.split(max(1, limit * tensor.size(dim) // tensor.numel()), dim):
        yield from _chunks(part, limit)
