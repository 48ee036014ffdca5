"""What the tests compare with. Nothing here calls clipgrad."""

import math

import numpy as np
import torch

ORDERS = (2.0, 1.0, 0.5, 3.0, 40.0, math.inf)


def true_norm(tensors, p=2.0):
    """The norm of whole tensors, in NumPy's float64."""
    values = np.concatenate(
        [t.detach().to_dense().to(torch.complex128).abs().numpy().ravel() for t in tensors]
    )
    peak = values.max(initial=0)
    if p == math.inf or peak == 0:
        return float(peak)
    return float(peak * np.sum((values / peak) ** p) ** (1 / p))


def assert_norm(norm, expected, dtype=torch.float32, tolerance=None):
    assert type(norm) is torch.Tensor
    assert (norm.shape, norm.dtype, norm.requires_grad) == ((), dtype, False)
    tolerance = tolerance or (1e-6 if dtype == torch.float32 else 1e-13)  # the documented bounds
    assert math.isclose(norm.item(), expected, rel_tol=tolerance), f"{norm.item()} is not {expected}"


def with_grad(grad):
    param = torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    param.grad = grad
    return param


def bits(tensor):
    return tensor.detach().clone().contiguous().reshape(-1).view(torch.uint8).tolist()


def true_agc(weight, grad, clipping, eps=1e-3):
    """One unit at a time."""
    result = grad.detach().clone()
    for unit, own in zip(result, weight, strict=True) if grad.ndim > 1 else [(result, weight)]:
        limit, norm = clipping * max(true_norm([own]), eps), true_norm([unit])
        if norm > limit:
            unit.copy_(unit.to(torch.promote_types(unit.dtype, torch.float64)) * (limit / norm))
    return result
