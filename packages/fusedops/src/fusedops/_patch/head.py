"""The rule for a language model's head: when its logits can wait, so that the loss need not build them."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._backends import backend
from .._ops.linear_cross_entropy import peak_bytes
from .._torch_private import hooks_of, is_transformed
from .logits import lazy_linear, only_moves_tensors
from .rebind import Unsupported
from .rule import Forward, Rule, shadowed


def head_rule() -> Rule:
    """It has no probe: it assumes nothing of the model's code, and checks each call instead."""
    return Rule("linear_cross_entropy", _with_lazy_head, None, _check_head, takes_activations=False)


def _check_head(model: nn.Module) -> None:
    if not isinstance(getattr(model, "lm_head", None), nn.Module):
        raise Unsupported("it has no lm_head")


def _with_lazy_head(original: Forward) -> Forward:
    names = list(inspect.signature(original).parameters)[1:]
    if "labels" not in names:
        raise Unsupported("it takes no labels")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = dict(zip(names, args, strict=False), **kwargs).get("labels")
        # Evaluation reads the logits.
        is_training = labels is not None and torch.is_grad_enabled() and not is_transformed()
        if is_training and _is_bare_linear(self.lm_head):
            self = shadowed(self, {"lm_head": _LazyHead(self.lm_head)})
        return original(self, *args, **kwargs)

    return forward


def _is_bare_linear(head: nn.Module) -> bool:
    """Whether its result is that of `F.linear`, and would pass no code of the user's on the way out."""
    wrappers = [*hooks_of(head), *([head.forward] if "forward" in vars(head) else [])]
    if not all(map(only_moves_tensors, wrappers)):
        return False
    if type(head).__name__ == "ModulesToSaveWrapper":  # PEFT's, which calls one of these
        return all(map(_is_bare_linear, (head.original_module, *head.modules_to_save.values())))  # type: ignore
    return type(head).forward is nn.Linear.forward


class _LazyHead(TorchFunctionMode):
    """Calls the head, and defers the product. FSDP's weights are whole only inside that call."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self._head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._head(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and (lazy := _lazy_if_better(*args)) is not None:
            return lazy
        return function(*args, **kwargs or {})


def _lazy_if_better(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    operands = [t for t in (x, weight, bias) if t is not None]
    if any(type(t) not in (Tensor, nn.Parameter) or t.is_nested or backend(t) == "torch" for t in operands):
        return None
    if not (x.dim() > 1 and weight.dim() == 2 and x.shape[-1] == weight.shape[1]):
        return None
    is_autocast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype
    if not dtype.is_floating_point or not (is_autocast or all(t.dtype == dtype for t in operands)):
        return None
    if not saves_memory(x.shape[:-1].numel(), weight, dtype):
        return None
    return lazy_linear(x, weight, bias, dtype)


def saves_memory(tokens: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether no copy is larger than the logits, and the fused loss is smaller than the ordinary one."""
    classes, width = weight.shape
    copies = (tokens + classes) * width * dtype.itemsize
    ordinary = 3 * tokens * classes * 4  # float32 log-probabilities, their gradient and that of the logits
    # Logits that are read too leave float32 only a third of that to save, against a copy and a gradient.
    return (
        min(tokens, classes) >= width * dtype.itemsize // 2
        and copies + peak_bytes(tokens, weight, dtype) <= ordinary
    )
