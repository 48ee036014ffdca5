"""Stepping optimizers with a pending factor on their gradients, and keeping a GradScaler informed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ._gradients import gradient_of
from ._internals import record_verdict, scaler_stage, takes_grad_scale


def stepped_by(optimizer: Optimizer) -> list[Tensor]:
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_coverage(optimizers: Sequence[Optimizer], named: Mapping[str, Tensor]) -> None:
    """The optimizers must step just what gets clipped."""
    known, stepped = set(map(id, named.values())), set[int]()
    for optimizer in optimizers:
        owned = set(map(id, params := stepped_by(optimizer)))
        if not owned <= known and any(id(p) not in known and p.requires_grad for p in params):
            raise ValueError(
                f"{type(optimizer).__name__} has parameters outside the model, which would go unclipped; "
                "give the Clipper a module that holds them all, such as a ModuleList"
            )
        if owned & stepped:
            raise ValueError("two of the optimizers share a parameter")
        stepped |= owned
    for name, param in named.items():
        if id(param) not in stepped and gradient_of(param) is not None:
            raise ValueError(
                f"{name} has a gradient, which counts in the norm, but no optimizer steps it; pass all the "
                "optimizers in one list, freeze it, or give the Clipper only the part that is trained"
            )


def can_fold(optimizer: Optimizer) -> bool:
    """Whether the optimizer divides by `grad_scale`, and honours `found_inf`, within its own pass."""
    return takes_grad_scale(optimizer) and all(group.get("fused") for group in optimizer.param_groups)


def _starts_momentum(optimizer: Optimizer) -> bool:
    """Fused SGD would keep uninitialised momentum from a parameter's first step, if it skipped that."""
    params = (param for group in optimizer.param_groups if group.get("momentum") for param in group["params"])
    return any(param.grad is not None and not optimizer.state.get(param) for param in params)


def step_all(optimizers: Sequence[Any], factors: Sequence[Tensor | None], proceed: Tensor) -> None:
    """Step if `proceed`. An optimizer that is given a factor applies it to its gradients itself."""
    all_fold = all(factor is not None for factor in factors)
    on_device = not proceed.is_cpu and all_fold and not any(map(_starts_momentum, optimizers))
    if not on_device and not proceed:
        return
    for optimizer, factor in zip(optimizers, factors, strict=True):
        if factor is None or (factor.is_cpu and factor.item() == 1):
            optimizer.step()
            continue
        optimizer.grad_scale, optimizer.found_inf = (1 / factor).float(), (~proceed).float()
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf


def loss_scale(
    scaler: GradScaler | None, optimizers: Sequence[Optimizer], device: torch.device
) -> Tensor | None:
    """The scale that is still in these optimizers' gradients, if any."""
    if scaler is None or (stages := {scaler_stage(scaler, each) for each in optimizers}) == {"UNSCALED"}:
        return None
    if "STEPPED" in stages:
        raise RuntimeError(
            "the scaler has already stepped this optimizer. Clipper.step replaces scaler.step, and must be "
            "followed by scaler.update"
        )
    if len(stages) > 1:
        raise RuntimeError("the scaler has unscaled only some of the optimizers; leave that to Clipper.step")
    scale = scaler.scale(torch.ones((), device=device))  # also starts a scaler not yet used
    # To the host, as under offloading, that copies without waiting for the value.
    return torch.tensor(scaler.get_scale()) if scale.is_cpu else scale


def tell_scaler(scaler: GradScaler | None, optimizer: Optimizer, stage: str, finite: Tensor) -> None:
    """Every rank reports the same verdict, so their scales stay equal."""
    if scaler is not None:
        record_verdict(scaler, optimizer, stage, (~finite).float())


def if_enabled(scaler: GradScaler | None) -> GradScaler | None:
    return scaler if scaler is not None and scaler.is_enabled() else None
