"""This rank's gradients: sorted into batches that a back end can take, then measured or scaled."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _torch_backend as backend
from ._internals import dtensor_types, local_shard, stored_values

Weights = Sequence[float] | None


def home_device(params: Sequence[Tensor]) -> torch.device:
    """Where the norm of these parameters is kept."""
    return params[0].device if params else torch.device("cpu")


def local_norm(params: Sequence[Tensor], p: float, weights: Weights = None) -> Tensor:
    """The norm of this rank's gradients, with each p-th power counted by its parameter's weight."""
    parts = [norms * weight ** (1 / p) for weight, norms in _measure(params, p, weights)]
    return backend.p_norm(torch.cat(parts), p) if parts else _zero(params)


def local_pth_sum(params: Sequence[Tensor], p: float, weights: Weights = None) -> Tensor:
    """The weighted sum of `|g| ** p` over this rank's gradients."""
    if not params:
        raise RuntimeError("cannot sum the gradients of an empty list of parameters")
    sums = (norms.pow(p).sum() * weight for weight, norms in _measure(params, p, weights))
    return sum(sums, _zero(params))


def local_max(params: Sequence[Tensor], weights: Weights = None) -> Tensor:
    """The largest `|g|` in this rank's gradients of non-zero weight, or zero if there are none."""
    return local_norm(params, math.inf, weights)


def scale_gradients_(params: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply the gradients by a 0-d float64 factor."""
    if factor.is_cpu and factor.item() == 1:
        return
    for (_, device, dtype, layout), grads in _batches(params, None).items():
        if layout != torch.strided:
            grads = [stored_values(grad) for grad in grads]
        if dtype.is_complex:  # a complex product with 1 turns infinity into NaN
            grads = [torch.view_as_real(grad.conj() if grad.is_conj() else grad) for grad in grads]
        backend.scale_(grads, factor.to(device))


def _measure(params: Sequence[Tensor], p: float, weights: Weights) -> list[tuple[float, Tensor]]:
    """For each batch, its weight and the norm of each of its gradients."""
    measured = []
    for (weight, _, dtype, layout), grads in _batches(params, weights).items():
        if layout != torch.strided:
            # Entries at one index add up, which could overflow the gradient's own dtype.
            wide = torch.promote_types(dtype, torch.float64)
            summed = (grad.to_sparse_coo().to(wide).coalesce().values() for grad in grads)
            grads = [values for values in summed if values.numel()]
        if grads:
            measured.append((weight, backend.norms(grads, p).to(home_device(params))))
    return measured


def _batches(
    params: Sequence[Tensor], weights: Weights
) -> dict[tuple[float, torch.device, torch.dtype, torch.layout], list[Tensor]]:
    dtensor = dtensor_types()
    batches = defaultdict(list)
    for param, weight in zip(params, weights or itertools.repeat(1.0), strict=False):
        grad = param.grad
        if grad is None or not weight:
            continue
        if isinstance(grad, dtensor):
            grad = local_shard(grad)
        if grad.numel():
            batches[weight, grad.device, grad.dtype, grad.layout].append(grad)
    return batches


def _zero(params: Sequence[Tensor]) -> Tensor:
    return torch.zeros((), dtype=torch.float64, device=home_device(params))
