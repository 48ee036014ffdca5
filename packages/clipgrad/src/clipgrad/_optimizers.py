"""Stepping optimizers with a pending factor on their gradients, and keeping a GradScaler informed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ._internals import record_scaler_step, scaler_stage, takes_grad_scale
from ._local import home_device


def parameters_of(optimizers: Sequence[Optimizer], named: Sequence[tuple[str, Tensor]]) -> list[set[int]]:
    """The ids of each optimizer's parameters, once it is clear that they step just what gets clipped."""
    known = {id(param) for _, param in named}
    owned = []
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
        params = [param for group in optimizer.param_groups for param in group["params"]]
        owned.append(set(map(id, params)))
        if not owned[-1] <= known and any(id(p) not in known and p.requires_grad for p in params):
            raise ValueError(
                f"{type(optimizer).__name__} has parameters outside the model, which would go unclipped; "
                "give the Clipper a module that holds them all, such as a ModuleList"
            )
    stepped = set().union(*owned)
    if sum(map(len, owned)) != len(stepped):
        raise ValueError("two of the optimizers share a parameter")
    for name, param in named:
        if id(param) not in stepped and param.grad is not None:
            raise ValueError(
                f"{name} has a gradient, which counts in the norm, but no optimizer steps it; pass all the "
                "optimizers in one list, freeze it, or give the Clipper only the part that is trained"
            )
    return owned


def can_fold(optimizer: Optimizer) -> bool:
    """Whether the optimizer divides by `grad_scale`, and honours `found_inf`, within its own pass."""
    return takes_grad_scale(optimizer) and all(group.get("fused") for group in optimizer.param_groups)


def _starts_momentum(optimizer: Optimizer) -> bool:
    """Fused SGD would keep uninitialised momentum from a parameter's first step, if it skipped that."""
    params = (param for group in optimizer.param_groups if group.get("momentum") for param in group["params"])
    return any(param.grad is not None and not optimizer.state.get(param) for param in params)


def step_all(optimizers: Sequence[Any], folds: Sequence[bool], factor: Tensor, finite: Tensor) -> None:
    on_device = not finite.is_cpu and all(folds) and not any(map(_starts_momentum, optimizers))
    if not on_device and not finite:
        return
    for optimizer, fold in zip(optimizers, folds, strict=True):
        if not fold or (factor.is_cpu and factor.item() == 1):
            optimizer.step()
            continue
        optimizer.grad_scale, optimizer.found_inf = (1 / factor).float(), (~finite).float()
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf


def loss_scale(scaler: GradScaler, optimizers: Sequence[Optimizer], params: Sequence[Tensor]) -> Tensor:
    for optimizer in optimizers:
        if (stage := scaler_stage(scaler, optimizer)) != "READY":
            raise RuntimeError(
                f"the scaler has already {stage.lower()} this optimizer. Clipper.step replaces "
                "scaler.unscale_ and scaler.step, and must be followed by scaler.update"
            )
    scale = scaler.scale(torch.ones((), device=home_device(params)))  # also starts a scaler not yet used
    # To the host, as under offloading, that copies without waiting for the value.
    return torch.tensor(scaler.get_scale()) if scale.is_cpu else scale


def tell_scaler(scaler: GradScaler, optimizers: Sequence[Optimizer], finite: Tensor) -> None:
    """Every rank reports the same verdict, so their scales stay equal."""
    for optimizer in optimizers:
        record_scaler_step(scaler, optimizer, (~finite).float())
