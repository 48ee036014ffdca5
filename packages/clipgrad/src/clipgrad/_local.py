"""This rank's gradients: sorted into batches that a back end can take, then measured or scaled."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._gradients import gradients_of
from ._internals import dtensor_types, local_shard, stored_values
from ._powers import p_norm, wide_dtype, widened

_DTYPE, _LAYOUT, _DEVICE, _IS_CPU = map(operator.attrgetter, ("dtype", "layout", "device", "is_cpu"))
_MAX_INDICES = 16  # Where other gradients are missing at each step, as with experts, none comes again.


class Slots:
    """The place of each parameter's norm in a vector of results."""

    def __init__(self, places: Sequence[int], size: int) -> None:
        self.places, self.size = places, size
        self._uploaded: dict[tuple[Any, ...], Tensor] = {}

    def index(self, positions: Sequence[int], device: torch.device) -> Tensor:
        """The places of these parameters. It is never freed, since a CUDA graph may be reading it."""
        if (index := self._uploaded.get(key := (device, *positions))) is None:
            index = torch.tensor([self.places[position] for position in positions], device="cpu")
            index = (index.pin_memory() if device.type == "cuda" else index).to(device, non_blocking=True)
            if len(self._uploaded) < _MAX_INDICES:
                self._uploaded[key] = index
        return index


class Alike:
    """Local tensors of one dtype, device and layout, and the weight on each of their p-th powers."""

    def __init__(self, weight: float, positions: Sequence[int], grads: list[Tensor]) -> None:
        self.weight, self.positions, self.grads = weight, positions, grads
        self._batch: _backends.Batch | None = None

    def to_read(self) -> _backends.Batch:
        first = self.grads[0]
        if first.layout != torch.strided:
            # Entries at one index add up, which could overflow the gradient's own dtype.
            wide = widened(first.dtype, first.device)
            return _backends.Batch([grad.to_sparse_coo().to(wide).coalesce().values() for grad in self.grads])
        self._batch = self._batch or _backends.Batch(self.grads)
        return self._batch

    def to_write(self) -> _backends.Batch:
        """Strided, real views."""
        first = self.grads[0]
        if first.layout == torch.strided and not first.is_complex():
            return self.to_read()
        values = self.grads if first.layout == torch.strided else map(stored_values, self.grads)
        return _backends.Batch(list(map(as_real, values)))


class Gradients:
    """Those of a list of parameters. Results are one number in all, or one for each of `slots`."""

    def __init__(
        self, params: Sequence[Tensor], grads: list[Any] | None = None, weights: Sequence[float] | None = None
    ) -> None:
        self.device = home_device(params)
        self.batches = _batches(gradients_of(params) if grads is None else grads, weights)

    def norms(self, p: float, slots: Slots | None = None) -> Tensor:
        positions: list[int] = []
        parts = []
        for batch, norms in self._measure(p):
            positions += batch.positions
            parts.append(norms if batch.weight == 1 else norms * batch.weight ** (1 / p))
        if parts and slots is None:
            return p_norm(torch.cat(parts), p)[None]
        results = torch.zeros(slots.size if slots else 1, dtype=wide_dtype(self.device), device=self.device)
        if parts and slots is not None:
            results.index_copy_(0, slots.index(positions, self.device), torch.cat(parts))
        return results

    def pth_sums(self, p: float, slots: Slots | None = None) -> Tensor:
        """The weighted sums of `|g| ** p`."""
        sums = []
        for batch, norms in self._measure(p) if slots is None else ():
            total = norms.pow(p).sum(0, keepdim=True)
            sums.append(total if batch.weight == 1 else total * batch.weight)
        return functools.reduce(operator.add, sums) if sums else self.norms(p, slots) ** p

    def norm_on_host(self) -> float:
        """The 2-norm of unweighted gradients. On a few, tensor ops would cost more than the pass does."""
        norms = [batch.to_read().norm_on_host() for batch in self.batches]
        return math.nan if math.isnan(sum(norms)) else math.hypot(*norms)

    def scale_(self, factor: Tensor) -> None:
        if factor.is_cpu and factor.item() == 1:
            return
        for batch in self.batches:
            batch.to_write().scale_(_moved(factor, batch.grads[0].device))

    def clamp_(self, limit: float) -> None:
        for batch in self.batches:
            for grad in batch.grads if batch.grads[0].is_sparse else ():
                grad.copy_(grad.coalesce())  # entries at one index add up
            if limit <= torch.finfo(batch.grads[0].dtype).max:
                batch.to_write().clamp_(limit)

    def _measure(self, p: float) -> Iterator[tuple[Alike, Tensor]]:
        return ((each, _moved(each.to_read().norms(p), self.device)) for each in self.batches if each.weight)


def home_device(params: Sequence[Tensor]) -> torch.device:
    """Where the norm of these parameters is kept."""
    return params[0].device if params else torch.device("cpu")


def _moved(norms: Tensor, device: torch.device) -> Tensor:
    return norms if norms.device == device else norms.to(device, wide_dtype(device))


def as_real(tensor: Tensor) -> Tensor:
    """A view of a complex tensor's parts, up to sign. A complex product with 1 turns infinity into NaN."""
    return (
        torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor
    )


def _batches(grads: list[Any], weights: Sequence[float] | None) -> list[Alike]:
    # With thousands of small tensors these loops are the whole cost, so they stay out of Python if they can.
    types = set(map(type, grads))
    positions: Sequence[int] = range(len(grads))
    if type(None) in types:
        types.remove(type(None))
        positions = [position for position, grad in enumerate(grads) if grad is not None]
        grads, weights = [grads[i] for i in positions], weights and [weights[i] for i in positions]
    if not grads:
        return []
    if types != {Tensor} and (dtensor := dtensor_types()):
        if types == set(dtensor):
            grads = list(map(local_shard, grads))
        else:
            grads = [local_shard(grad) if isinstance(grad, dtensor) else grad for grad in grads]
    first, count = grads[0], len(grads)
    traits = _DTYPE, _LAYOUT, _IS_CPU if first.is_cpu else _DEVICE  # A device object is slow to make.
    if (not weights or weights.count(weights[0]) == count) and all(
        operator.countOf(map(trait, grads), trait(first)) == count for trait in traits
    ):
        return [Alike(weights[0] if weights else 1.0, positions, grads)]
    alike = defaultdict(list)
    kinds = (map(trait, grads) for trait in (_DTYPE, _LAYOUT, _DEVICE))
    for index, key in enumerate(zip(weights or [1.0] * count, *kinds, strict=True)):
        alike[key].append(index)
    return [
        Alike(key[0], [positions[i] for i in batch], [grads[i] for i in batch])
        for key, batch in alike.items()
    ]
