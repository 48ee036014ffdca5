"""The weight of a linear layer: its shape on this rank, and its first values."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.types import Device

from .._fp8.history import enrol, forget_history
from .._parallel.group import Group
from .._parallel.parameters import distributed, local, with_mesh_of_its_device
from .._parallel.split import Split
from .._private import Converting
from .._random import generator_for, new_seed
from .checks import check_sizes


class LinearOptions(TypedDict, total=False):
    """The keyword arguments of `configure`, for callers' type checkers."""

    device: Device
    dtype: torch.dtype | None
    tensor_parallel_mode: Literal["column", "row"] | None
    tensor_parallel_group: Any
    sequence_parallel: bool
    gated: bool | None
    rng_state_tracker_function: Callable[[], Any] | None
    accumulate_into_main_grad: bool


class Weighted(Converting):
    """A weight with torch.nn.Linear's shape and initial values."""

    split: Split | None = None  # if the weight is split among ranks, or the sequence

    def configure(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        gated: bool | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        check_sizes(self, in_features=in_features, out_features=out_features)
        if tensor_parallel_mode not in (None, "column", "row"):
            raise ValueError(f"tensor_parallel_mode is None, 'column' or 'row', not {tensor_parallel_mode!r}")
        self.in_features, self.out_features, self.gated = in_features, out_features, gated
        self.rng_state_tracker_function = rng_state_tracker_function
        self.accumulate_into_main_grad = accumulate_into_main_grad
        if tensor_parallel_mode or sequence_parallel:
            self.split = Split(tensor_parallel_mode, Group(tensor_parallel_group), sequence_parallel)
        self.parallel = self.split if tensor_parallel_mode else None
        if self.parallel is None:
            vars(self)["sequence_group"] = self.split and self.split.group
            self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        else:
            group, dim = self.parallel.group, int(tensor_parallel_mode == "row")
            shape = [out_features, in_features]
            shape[dim] = group.share_of(("out_features", "in_features")[dim], shape[dim])
            self.weight = distributed(torch.empty(shape, device=device, dtype=dtype), group, dim)
        enrol(self)

    def converted(self, tensor: Tensor) -> Tensor:
        return with_mesh_of_its_device(tensor, self.parallel.group if self.parallel else None)

    def new_bias(self) -> nn.Parameter:
        values = local(self.weight.detach()).new_empty(len(local(self.weight.detach())))
        if self.parallel is None:
            return nn.Parameter(values)
        return distributed(values, self.parallel.group, 0 if self.parallel.mode == "column" else None)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound, tracker = self.in_features**-0.5, self.rng_state_tracker_function
        forget_history(self)
        with nullcontext() if tracker is None else tracker().fork():
            for parameter in self.parameters(recurse=False):
                if self.parallel is None:
                    nn.init.uniform_(parameter, -bound, bound)
                elif self.parallel.mode == "row" and parameter.ndim == 1:
                    local(parameter).zero_()  # the same on every rank, whatever their seeds
                else:
                    _fill_shard(local(parameter), bound, parameter)

    def extra_repr(self) -> str:
        mode = "" if self.parallel is None else f", tensor_parallel_mode={self.parallel.mode!r}"
        return f"in_features={self.in_features}, out_features={self.out_features}{mode}"


def _fill_shard(shard: Tensor, bound: float, parameter: Any) -> None:
    """With one seed everywhere, shards differ, replicas agree, and the ranks' generators stay in step."""
    seed = new_seed()
    for dim, placement in enumerate(parameter.placements):
        if not placement.is_replicate():
            seed = seed * parameter.device_mesh.size(dim) + parameter.device_mesh.get_local_rank(dim)
    shard.uniform_(-bound, bound, generator=generator_for(shard.device, seed % (1 << 63)))
