"""Ops on DTensors: each rank works on its own rows."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from torch import Tensor

from .._compiler.rows import Shape


def is_dtensor(value: Any) -> bool:
    # The module is slow to import, and until it has been there can be no instance.
    module = sys.modules.get("torch.distributed.tensor") if type(value) is not Tensor else None
    return module is not None and isinstance(value, module.DTensor)


def replicated(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate()] * tensor.device_mesh.ndim)


class Sharding:
    """How a call is cut: as its main input is, except along dimensions that must be whole."""

    def __init__(self, main: Any, whole_dims: Collection[int]) -> None:
        from torch.distributed.tensor import Shard

        self._mesh, self._shape = main.device_mesh, main.shape
        self._cuts = [
            placement.dim if type(placement) is Shard and placement.dim not in whole_dims else None
            for placement in main.placements
        ]

    def _placements(self, shape: Shape, otherwise: Any) -> list[Any]:
        """For a tensor that broadcasts against the main input. `otherwise` is for cuts that miss it."""
        from torch.distributed.tensor import Replicate, Shard

        missing = len(self._shape) - len(shape)
        return [
            Replicate()
            if cut is None
            else Shard(cut - missing)
            if cut >= missing and shape[cut - missing] == self._shape[cut]
            else otherwise
            for cut in self._cuts
        ]

    def local(self, tensor: Any, shape: Shape) -> Tensor:
        """This rank's part of an operand that counts as having `shape`. A plain tensor is a replica."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self._mesh, [Replicate()] * self._mesh.ndim)
        placements = self._placements(shape, Replicate())
        if list(tensor.placements) != placements or tensor.device_mesh != self._mesh:
            tensor = tensor.redistribute(self._mesh, placements)
        return tensor.to_local(grad_placements=self._placements(shape, Partial()))

    def whole(self, local: Tensor, shape: Shape, strides: Shape) -> Tensor:
        """An output with the main input's leading dimensions, or with none if it is a sum over them."""
        from torch.distributed.tensor import DTensor, Partial

        placements = self._placements(self._shape if shape else (), Partial())
        return DTensor.from_local(local, self._mesh, placements, shape=shape, stride=strides)  # type: ignore[arg-type]
