"""Arithmetic on norms, in float64."""

import math

import torch
from torch import Tensor

DOUBLE_DTYPES = frozenset({torch.float64, torch.complex128})

# A float32 sum of squares between these bounds has lost nothing to underflow or overflow.
SAFE_SUMS = 1e-20, 1e36


def powers_fit(p: float, dtype: torch.dtype) -> bool:
    """Whether float64 holds sums of p-th powers of any values of `dtype`: 1e-45 to 1e38 allows a sixth."""
    return p == math.inf or (p <= 6 and dtype not in DOUBLE_DTYPES)


def p_norm(values: Tensor, p: float) -> Tensor:
    """The norm of non-negative float64 values along dimension 0, safe from overflow and underflow."""
    if values.shape[0] == 1:
        return values[0]
    peak = values.amax(0)
    unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
    return torch.linalg.vector_norm(values / unit, p, dim=0) * unit
