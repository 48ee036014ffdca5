"""Checks on what callers pass."""

import warnings
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from ._gradients import SLICED_GRADIENTS, as_trained

Parameters = nn.Module | Tensor | Iterable[Tensor]


def unique_tensors(parameters: Parameters, name: str = "parameters") -> list[Tensor]:
    """List each tensor once, in the order given. Warnings point at the caller's caller."""
    if isinstance(parameters, nn.Module):
        _check_wrapper(parameters)
        return as_trained(list(parameters.parameters()))
    if isinstance(parameters, Tensor):
        return as_trained([parameters])
    if not isinstance(parameters, list | Iterable):
        raise TypeError(f"{name} must be a module, a tensor or an iterable, not {type(parameters).__name__}")
    tensors = list(parameters)
    if len(set(map(id, tensors))) < len(tensors):
        tensors = list({id(tensor): tensor for tensor in tensors}.values())
    for kind in set(map(type, tensors)):
        if not issubclass(kind, Tensor):
            raise TypeError(f"{name} must hold only tensors, but holds a {kind.__name__}")
    if not tensors and isinstance(parameters, Iterator):
        warnings.warn(
            "parameters is an empty or spent iterator; pass the module or a list instead", stacklevel=3
        )
    return as_trained(tensors)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    _check_wrapper(model)
    named: dict[str, Tensor] = dict(model.named_parameters())
    return dict(zip(named, as_trained(list(named.values())), strict=True))


def _check_wrapper(model: nn.Module) -> None:
    if getattr(vars(model).get("ddp_config"), "use_distributed_optimizer", False):
        raise ValueError(SLICED_GRADIENTS)


def warn_if_gradients(tensors: list[Tensor]) -> None:
    if tensors and not any(
        t.requires_grad or isinstance(t, nn.Parameter) or t.grad is not None for t in tensors
    ):
        warnings.warn(
            "these tensors look like gradients rather than parameters: none has a .grad or requires one",
            stacklevel=3,
        )


def checked_limit(limit: Tensor | float, name: str = "max_norm") -> float:
    if limit is None or not float(limit) >= 0:
        raise ValueError(f"{name} must be zero or more, not {limit}")
    return float(limit)


def checked_norm_type(norm_type: float | str) -> float:
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be above zero, not {norm_type}")
    return float(norm_type)
