"""The two passes over gradient memory, in plain PyTorch: `norms` and `scale_`.

Both take dense, non-empty local tensors of one device and dtype. Neither waits for an accelerator.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ._internals import foreach_mul_, foreach_norm

# Elements widened to float64 at a time: to stay in cache on a CPU, and to bound memory elsewhere.
_CPU_CHUNK = 1 << 17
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
    limit = _CPU_CHUNK if grads[0].is_cpu else _DEVICE_CHUNK
    small = iter(_chunk_norms([grad for grad in grads if grad.numel() <= limit], p))
    return torch.stack(
        [
            next(small)
            if grad.numel() <= limit
            else p_norm(torch.stack(_chunk_norms(list(_chunks(grad, limit)), p)), p)
            for grad in grads
        ]
    )


def scale_(grads: list[Tensor], factor: Tensor) -> None:
    """Multiply real tensors by a 0-d float64 factor on their device."""
    dtype = grads[0].dtype
    if factor.is_cpu:
        value = factor.item()
        if 0 < value < torch.finfo(torch.float32).tiny:  # the product is formed in float32
            value = math.sqrt(value)
            foreach_mul_(grads, value)
        foreach_mul_(grads, value)
    elif dtype.itemsize >= 4:
        foreach_mul_(grads, factor.to(dtype))
    else:
        factor = factor.float()
        for grad in grads:
            grad.mul_(factor.expand(grad.shape))  # a 0-d factor would be rounded to 16 bits first


def _chunk_norms(chunks: list[Tensor], p: float) -> list[Tensor]:
    if not chunks:
        return []
    wide = torch.promote_types(chunks[0].dtype, torch.float64)
    if powers_fit(p, chunks[0].dtype):
        return list(foreach_norm(chunks, p, dtype=wide))
    return [p_norm(chunk.to(wide).abs().flatten(), p) for chunk in chunks]


def _chunks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements. Flattening a strided tensor would copy all of it."""
    if tensor.numel() <= limit:
        yield tensor
        return
    dim = max((dim for dim in range(tensor.ndim) if tensor.size(dim) > 1), key=tensor.stride)
    for part in tensor.split(max(1, limit * tensor.size(dim) // tensor.numel()), dim):
        yield from _chunks(part, limit)
