"""The functions that take parameters."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from ._arguments import Parameters, checked_limit, checked_norm_type, unique_tensors, warn_if_gradients
from ._core import measure_and_clip
from ._groups import all_reduce_
from ._internals import dtensor_types
from ._layout import ParamSet, make_plan
from ._local import Gradients
from ._partial import partial_flags, partial_sums, settle_


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Scale the gradients in place by `max_norm / norm` if their norm is above `max_norm`.

    They stay bit for bit as they were when the norm is within `max_norm` or is not finite.

    Args:
        parameters: As for `grad_norm`.
        max_norm: The largest norm to let through; zero or more.
        norm_type: As for `grad_norm`.
        error_if_nonfinite: Raise RuntimeError, on every rank, if the norm is NaN or infinite.
        foreach: Accepted so that calls written for PyTorch keep working. It has no effect.
        pp_group: As for `grad_norm`.

    Returns:
        The norm before clipping, as `grad_norm` gives it.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clipgrad.clip_grad_norm_(weight, max_norm=1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    max_norm, p = checked_limit(max_norm), checked_norm_type(norm_type)
    params = unique_tensors(parameters)
    warn_if_gradients(params)
    return measure_and_clip(make_plan([ParamSet(params)], pp_group), p, max_norm, error_if_nonfinite)


def grad_norm(
    parameters: Parameters, norm_type: float | str = 2.0, *, pp_group: dist.ProcessGroup | None = None
) -> Tensor:
    """The norm of the whole gradient, however it is spread over ranks. All of those ranks must call this.

    Args:
        parameters: A module, a tensor or an iterable of tensors. Include those that have no gradient.
        norm_type: The order of the norm: any number above zero, or infinity.
        pp_group: Under pipeline parallelism, a group with one rank of each stage.

    Returns:
        A plain 0-d tensor, the same on every rank: float64 if any parameter is, and otherwise float32.

    Example:
        >>> weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
        >>> weight.grad = torch.full_like(weight, 60000)
        >>> clipgrad.grad_norm(weight)
        tensor(120000.)
    """
    p = checked_norm_type(norm_type)
    params = unique_tensors(parameters)
    warn_if_gradients(params)
    return measure_and_clip(make_plan([ParamSet(params)], pp_group), p)


def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to `[-clip_value, clip_value]`, in place. NaN stays NaN.

    With DTensors, all of their ranks must call this, since a Partial gradient has to be summed first.

    Args:
        parameters: As for `grad_norm`.
        clip_value: Zero or more. The real and imaginary parts of a complex number are clamped separately.
        foreach: Accepted so that calls written for PyTorch keep working. It has no effect.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([-3.0, 0.5])
        >>> clipgrad.clip_grad_value_(weight, 1.0)
        >>> weight.grad
        tensor([-1.0000,  0.5000])
    """
    limit, params = checked_limit(clip_value, "clip_value"), unique_tensors(parameters)
    warn_if_gradients(params)
    with torch.no_grad():
        dtensor = dtensor_types()
        plan = make_plan([ParamSet([p for p in params if isinstance(p, dtensor)] if dtensor else [])], None)
        if plan.on_mesh:
            settle_(partial_sums(plan, all_reduce_(partial_flags(plan), plan.groups, dist.ReduceOp.SUM)))
        Gradients(params).clamp_(limit)
