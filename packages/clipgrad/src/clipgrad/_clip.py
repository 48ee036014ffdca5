"""The functions that take parameters."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from ._arguments import Parameters, checked_max_norm, checked_norm_type, unique_tensors, warn_if_gradients
from ._core import measure_and_clip
from ._layout import ParamSet, make_plan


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
    max_norm, p = checked_max_norm(max_norm), checked_norm_type(norm_type)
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
