"""Arithmetic on norms, in float64 on the devices that have it."""

import math

import torch
from torch import Tensor

DOUBLE_DTYPES = frozenset({torch.float64, torch.complex128})

# A float32 sum of squares between these bounds has lost nothing to underflow or overflow.
SAFE_SUMS = 1e-20, 1e36


_wide_dtypes: dict[torch.device, torch.dtype] = {}  # torch.compile warns of `functools.cache`


def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype of norms."""
    if device not in _wide_dtypes:
        _wide_dtypes[device] = torch.float64 if _has_float64(device) else torch.float32
    return _wide_dtypes[device]


def _has_float64(device: torch.device) -> bool:
    """Apple's GPUs refuse to make such a tensor, and some of Intel's only to compute with it."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64


def widened(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`wide_dtype`, or its complex form."""
    return torch.promote_types(dtype, wide_dtype(device))


def powers_fit(p: float, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether sums of p-th powers of any values of `dtype` fit: in float64, 1e-45 to 1e38 allows a sixth."""
    return p == math.inf or (p <= 6 and dtype not in DOUBLE_DTYPES and wide_dtype(device) == torch.float64)


def p_norm(values: Tensor, p: float) -> Tensor:
    """The norm of non-negative values along dimension 0, safe from overflow and underflow."""
    if values.shape[0] == 1:
        return values[0]
    peak = values.amax(0)
    unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
    if values.dtype == torch.float32 and p < math.inf:  # `sum` adds pairwise, which `vector_norm` may not
        return (values / unit).pow_(p).sum(0) ** (1 / p) * unit
    return torch.linalg.vector_norm(values / unit, p, dim=0) * unit
