"""Clipping for trainers that keep their FSDP2 and expert groups in a parallel state.

The state only adds to what placements and marks say; the work is that of `clipgrad.clip_grad_norm_`.
"""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor, nn

from . import _groups, _reduce
from ._arguments import checked_limit, checked_norm_type, unique_tensors
from ._core import measure_and_clip
from ._internals import dtensor_types
from ._layout import ParamSet, make_plan

__all__ = [
    "ParallelState",
    "clip_grad_norm",
    "ep_fsdp2_clip_grad_norm",
    "get_parallel_state",
    "set_parallel_state",
]

# The core's own steps, under the names by which code written for MindSpeed-MM knows them.
_local_pth_sum = _reduce.local_pth_sum
_local_max = _reduce.local_max
_fsdp2_reduce_group = _reduce.reduce_powers
get_device_type = _groups.get_device_type


class ParallelState(Protocol):
    """A trainer's groups, each None if unused. A model without experts needs only the first method."""

    def get_fsdp_group(self) -> dist.ProcessGroup | None: ...
    def is_ep_enable(self) -> bool: ...
    def get_efsdp_group(self) -> dist.ProcessGroup | None: ...
    def get_ep_group(self) -> dist.ProcessGroup | None: ...


_state: ParallelState | None = None


def get_parallel_state() -> ParallelState | None:
    """The state last set in this process, or None."""
    return _state


def set_parallel_state(state: ParallelState | None) -> None:
    """Set the state for this process, or clear it with None."""
    global _state
    if state is not None and not hasattr(state, "get_fsdp_group"):
        raise TypeError(f"a parallel state needs a get_fsdp_group method, which {type(state).__name__} lacks")
    _state = state


def clip_grad_norm(
    model: nn.Module,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As `clipgrad.clip_grad_norm_`, except that `max_norm=0` only measures and the parallel state counts.

    A model with no DTensor is taken to be sharded across the state's fsdp group, unless it is wrapped in
    DDP. A model that has `_ep_param_groups` goes to `ep_fsdp2_clip_grad_norm`.
    """
    if hasattr(model, "_ep_param_groups"):
        return ep_fsdp2_clip_grad_norm(
            model, max_norm, norm_type, error_if_nonfinite, foreach, pp_group=pp_group
        )
    params = unique_tensors(model)
    dense = ParamSet(params) if isinstance(model, nn.parallel.DistributedDataParallel) else _dense_set(params)
    return _clip([dense], max_norm, norm_type, error_if_nonfinite, pp_group)


def ep_fsdp2_clip_grad_norm(
    model: Any,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As `clip_grad_norm`, for a model that lists its experts in `model._ep_param_groups["ep"]`.

    Experts are sharded across the state's efsdp and ep groups. One factor scales them and the rest.
    """
    dense, experts = _dense_and_experts(model)
    return _clip([_dense_set(dense), _expert_set(experts)], max_norm, norm_type, error_if_nonfinite, pp_group)


def _clip(
    param_sets: list[ParamSet],
    max_norm: float,
    norm_type: float | str,
    error_if_nonfinite: bool,
    pp_group: dist.ProcessGroup | None,
) -> Tensor:
    limit, p = checked_limit(max_norm) or math.inf, checked_norm_type(norm_type)
    return measure_and_clip(make_plan(param_sets, pp_group), p, limit, error_if_nonfinite)


def _dense_and_experts(model: Any) -> tuple[list[Tensor], list[Tensor]]:
    listed = getattr(model, "_ep_param_groups", {})
    if "ep" not in listed:
        raise ValueError('model._ep_param_groups["ep"] must hold the parameters of the experts')
    expert_ids = set(map(id, listed["ep"]))
    # The module's order is the same on every rank, which that of a set is not.
    params = unique_tensors(
        model if isinstance(model, nn.Module) else [*listed.get("non_ep", ()), *listed["ep"]]
    )
    experts = [param for param in params if id(param) in expert_ids]
    if len(experts) < len(expert_ids):
        raise ValueError(
            'model._ep_param_groups["ep"] holds tensors that are not parameters of the model; '
            "fill it after fully_shard, which replaces them"
        )
    return [param for param in params if id(param) not in expert_ids], experts


def _dense_set(params: list[Tensor]) -> ParamSet:
    state = get_parallel_state()
    if state is None:
        return ParamSet(params)
    return _param_set(params, state.get_fsdp_group())


def _expert_set(params: list[Tensor]) -> ParamSet:
    state = get_parallel_state()
    if state is None or not state.is_ep_enable():
        return _dense_set(params)
    return _param_set(params, state.get_efsdp_group(), state.get_ep_group())


def _param_set(
    params: list[Tensor], fsdp: dist.ProcessGroup | None, ep: dist.ProcessGroup | None = None
) -> ParamSet:
    # Where FSDP2 is at work, placements say what it sharded, and plain tensors are those it left whole.
    dtensor = dtensor_types()
    groups = [ep] if any(isinstance(param, dtensor) for param in params) else [fsdp, ep]
    name = "each group of the parallel state"
    return ParamSet(
        params, tuple(_groups.checked_group(group, name) for group in groups if group is not None)
    )
