"""Cross-entropy over rows of logits, with label smoothing, a soft cap and a z-loss."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import torch
from torch import Tensor

from .._compiler.expression import WIDTH, Value, bounded_exp, log, tanh, where
from .._compiler.rows import ArgumentError, Arguments, Rows, compute_dtype
from .._runtime.op import Op
from .._runtime.sharded import replicated
from .._torch_private import assert_on_device, is_watched

Reduction = Literal["mean", "sum", "none"]

INTEGERS = (torch.int64, torch.int32)
_FEW_ROWS = 64  # Up to here, Python looks through a list sooner than PyTorch starts an op.


class Loss:
    """The formula and its derivative. `total` is the sum of `exp(logit - peak)`, the peak a constant."""

    def __init__(
        self,
        logits: Value,
        target: Value,
        ignore_index: int,
        label_smoothing: Value | float,
        softcap: Value | None,
        z_loss: Value | float,
        peak: Value | None = None,
        total: Value | None = None,
    ) -> None:
        def cap(x: Value) -> Value:
            return softcap * tanh(x * (1 / softcap)) if softcap else x

        self.label_smoothing, self.softcap, self.z_loss = label_smoothing, softcap, z_loss
        self.ignored, self.chosen = target.equals(ignore_index), target.is_column()
        self.capped = cap(logits)
        self.peak = peak or cap(logits.max())
        shifted = self.capped - self.peak
        self.powers = bounded_exp(shifted)
        self.total = total or self.capped.sum_exp(self.peak)
        self.log_sum = self.peak + log(self.total)

        picked = where(self.chosen, self.capped, 0.0).sum() - self.peak
        if label_smoothing:
            picked = (1 - label_smoothing) * picked + label_smoothing * shifted.mean()
        loss = log(self.total) - picked
        if z_loss:
            loss = loss + z_loss * self.log_sum * self.log_sum
        # Where no error can be raised, a target out of range spoils its row's loss and gradient.
        self.validity = where(self.ignored, 1.0, where(target.is_in_range(), 1.0, math.nan))
        self.loss = where(self.ignored, 0.0, loss * self.validity)

    def gradient(self, grad_loss: Value, grad_total: Value | None = None) -> Value:
        grad_loss = grad_loss * self.validity
        weight = grad_loss * (1 + 2 * self.z_loss * self.log_sum) if self.z_loss else grad_loss
        grad = self.powers * (weight / self.total)
        if self.label_smoothing:
            spread = grad_loss * self.label_smoothing
            grad = grad - where(self.chosen, grad_loss - spread, 0.0) - spread / WIDTH
        else:
            grad = grad - where(self.chosen, grad_loss, 0.0)
        grad = where(self.ignored, 0.0, grad)
        if grad_total:
            grad = grad + self.powers * grad_total
        if self.softcap:
            ratio = self.capped * (1 / self.softcap)
            grad = grad * (1 - ratio * ratio)
        return grad


def check_options(args: Arguments) -> None:
    if args["target"].dtype == torch.int32 and not -(2**31) <= args["ignore_index"] < 2**31:
        raise args.error(f"ignore_index is {args['ignore_index']}, which an int32 target cannot hold")
    if not 0 <= args["label_smoothing"] <= 1:
        raise args.error(f"label_smoothing is {args['label_smoothing']}, but must be from 0 to 1")
    if args["softcap"] is not None and not 0 < args["softcap"] < math.inf:
        raise args.error(f"softcap is {args['softcap']}, but must be positive and finite, or None")
    if not 0 <= args["z_loss"] < math.inf:
        raise args.error(f"z_loss is {args['z_loss']}, but must be finite and not negative")


def wrong_targets(target: Tensor, ignore_index: int, classes: int) -> Tensor:
    return (target.clamp(0, classes - 1) != target) & (target != ignore_index)


def check_targets(op: str, target: Tensor, ignore_index: int, classes: int) -> None:
    wrong = target[wrong_targets(target, ignore_index, classes)]
    if len(wrong):
        raise ArgumentError(
            f"fusedops.{op}: target holds {wrong[0].item()}, which is neither one of the {classes} classes"
            f" nor ignore_index ({ignore_index})"
        )


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, so that the host cannot look at values."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"fusedops.{op}: reduction is {reduction!r}, but must be one of mean, sum, none")


def reduced(total: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The sum or the mean. Of DTensors it is replicated, so that `item()` gives it on every rank."""
    total = replicated(total)
    return total if reduction == "sum" else total / replicated((target != ignore_index).sum())


def _listed(tensor: Tensor) -> list[Any]:
    return (tensor if tensor.dim() == 1 else tensor.flatten()).tolist()


@functools.cache
def _as_tensor(count: int, dtype: torch.dtype) -> Tensor:
    """Dividing by a Python number takes twice as long."""
    with torch.inference_mode(False):  # Autograd keeps it.
        return torch.tensor(count, dtype=dtype, device="cpu")


def _describe(args: Arguments) -> Rows:
    logits = args.tensor("logits", min_dim=1)
    if logits.shape[-1] == 0:
        raise args.error("logits has no classes in its last dimension")
    args.check_shape("target", logits.shape[:-1], INTEGERS)
    check_options(args)
    outputs = dict.fromkeys(("loss", "peak", "total"), (logits.shape[:-1], compute_dtype(logits)))
    return Rows(logits.shape, outputs, per_row=("target", *outputs))


def _forward(**args: Any) -> dict[str, Value]:
    loss = Loss(**args)
    return {"loss": loss.loss, "peak": loss.peak, "total": loss.total}


def _backward(
    grad_loss: Value, grad_total: Value | None, peak: Value, total: Value, **args: Any
) -> dict[str, Value]:
    return {"logits": Loss(peak=peak, total=total, **args).gradient(grad_loss, grad_total)}


def _verify(outputs: list[Tensor], logits: Tensor, target: Tensor, ignore_index: int, *_: Any) -> None:
    if not (target.is_cpu or target.is_mps):  # Only those lack an assertion that the host need not wait for.
        is_valid = ~wrong_targets(target, ignore_index, logits.shape[-1]).any()
        assert_on_device(is_valid, "fusedops.cross_entropy: a target is neither a class nor ignore_index")
        return
    losses = outputs[0]  # The kernel marks a wrong target with NaN, which is cheaper to find.
    if math.isnan(sum(_listed(losses)) if losses.numel() <= _FEW_ROWS else losses.sum().item()):
        check_targets("cross_entropy", target, ignore_index, logits.shape[-1])


_CROSS_ENTROPY = Op(
    "cross_entropy(Tensor logits, Tensor target, int ignore_index=-100, float label_smoothing=0.,"
    " float? softcap=None, float z_loss=0.) -> (Tensor loss, Tensor peak, Tensor total)",
    _describe,
    _forward,
    _backward,
    constant=("peak",),
    verify=_verify,
)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of class indices, in float32.

    Args:
        logits: `[..., classes]`. Classes come last, whatever the number of dimensions.
        target: `[...]`, int64 or int32.
        ignore_index: Rows with this target have no loss and no gradient.
        reduction: "mean" over the rows that are not ignored, "sum", or "none".
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        softcap: Replaces the logits with `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each row's loss.

    >>> cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]), reduction="none")
    tensor([1.3863, 0.0000])
    """
    check_reduction("cross_entropy", reduction)
    args = logits, target, ignore_index, label_smoothing, softcap, z_loss
    # Outputs from an attempt show that no compiler, mode or transform would mind a look at the targets.
    outputs = None if torch.compiler.is_compiling() or is_watched() else _CROSS_ENTROPY.forward.attempt(args)
    losses = (_CROSS_ENTROPY(*args) if outputs is None else _CROSS_ENTROPY.finish(args, outputs))[0]
    if reduction == "none":
        return losses
    if reduction == "mean" and outputs is not None and target.is_cpu and target.numel() <= _FEW_ROWS:
        targets = _listed(target)
        return losses.sum().div_(_as_tensor(len(targets) - targets.count(ignore_index), losses.dtype))
    return reduced(losses.sum(), target, ignore_index, reduction)
