"""Rules for single norms and activations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.activation import Activation, bias_act
from .._ops.norm import add_layer_norm, add_rms_norm, default_eps, layer_norm, rms_norm
from ..nn import may_be_channels_last
from .probe import rows
from .rebind import Unsupported
from .rule import Forward, Rule
from .strides import has_one_order, is_row_major

_PLAIN = (torch.nn.Parameter, Tensor, type(None))


class Norm(NamedTuple):
    """What a norm module computes, with the parameters that it has right now."""

    is_centered: bool
    shape: tuple[int, ...]
    eps: float | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight_offset: float = 0.0
    # The result's dtype for a weight of another: the "input"'s, the "promoted" one, or "unknown".
    mixed_dtype: str = "input"
    autocasts: bool = False  # whether an accelerator's autocast widens its result
    is_native: bool = False  # whether it is PyTorch's own norm op, and not a chain of elementwise ones

    def result_dtype(self, dtype: torch.dtype, x: Any) -> torch.dtype | None:
        """None if only the module's own forward knows, or should raise."""
        if x.shape[-1:] != self.shape or type(self.weight) not in _PLAIN:
            return None
        if (
            self.autocasts
            and dtype != torch.float32
            and not x.is_cpu
            and torch.is_autocast_enabled(x.device.type)
        ):
            return None
        if self.weight is None or self.weight.dtype == dtype or self.mixed_dtype == "input":
            return dtype
        return torch.promote_types(dtype, self.weight.dtype) if self.mixed_dtype == "promoted" else None

    def knows_strides(self, x: Tensor) -> bool:
        if self.is_native:
            return self.is_centered or not may_be_channels_last(x)
        return is_row_major(x) or (x.stride(-1) == 1 and has_one_order(x))

    def __call__(self, x: Tensor, gain: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        """`norm(x) * gain + shift`."""
        weight, scale, eps = self._operands(x, gain)
        if self.is_centered:
            return layer_norm(x, weight, self.bias, eps=eps, scale=scale, shift=shift)
        return rms_norm(x, weight, eps=eps, weight_offset=self.weight_offset, scale=scale, shift=shift)

    def of_sum(
        self, residual: Tensor, x: Tensor, gate: Tensor | None, gain: Tensor | None, shift: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The same of `residual + x * gate`, and that sum."""
        weight, scale, eps = self._operands(residual, gain)
        options: dict[str, Any] = {"gate": gate, "eps": eps, "scale": scale, "shift": shift}
        if self.is_centered:
            return add_layer_norm(residual, x, weight, self.bias, **options)
        return add_rms_norm(residual, x, weight, weight_offset=self.weight_offset, **options)

    def _operands(self, x: Tensor, gain: Tensor | None) -> tuple[Tensor | None, Tensor | None, float]:
        """The kernel's weight, scale and eps."""
        eps = default_eps(x) if self.eps is None else self.eps
        if gain is None:
            return self.weight, None, eps
        if self.weight is None and self.bias is None and gain.shape[-1:] == self.shape:
            return gain, None, eps
        return self.weight, gain.float() - 1, eps


def norm_rule(effect: str, formula: Callable[[Any], Norm], *, is_one_op: bool = False) -> Rule:
    """`is_one_op`: whether the module's own forward is a single kernel, which wins on a few rows."""

    def make(original: Forward) -> Forward:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            norm = formula(self)
            if len(args) != 1 or kwargs:
                return original(self, *args, **kwargs)
            (x,) = args
            if (dtype := norm.result_dtype(x.dtype, x)) is None or not (
                x.is_contiguous() or norm.knows_strides(x)
            ):
                return original(self, x)
            y = norm(x if x.dtype == dtype else x.to(dtype))
            return y.contiguous() if norm.is_native else y

        return forward

    def check(module: Any) -> None:
        try:
            norm = formula(module)
        except AttributeError as error:
            raise Unsupported(f"it is not built as expected: {error}") from None
        if len(norm.shape) != 1:
            raise Unsupported(f"it normalizes over {len(norm.shape)} dimensions")
        if norm.bias is not None and not norm.is_centered:
            raise Unsupported("it is an RMSNorm with a bias")

    def probe(twin: Any) -> dict[str, Any]:
        return {"x": rows(2, 6, *formula(twin).shape)}

    return Rule(effect, make, probe, check, formula, pays_when_small=not is_one_op)


def activation_rule(formula: Callable[[Any], Activation], *, ops: int = 1) -> Rule:
    """`ops`: how many of PyTorch's the module's own forward takes."""

    def make(original: Forward) -> Forward:
        def forward(self: Any, x: Tensor) -> Tensor:
            return bias_act(x, act=formula(self)) if has_one_order(x) else original(self, x)

        return forward

    def check(module: Any) -> None:
        if getattr(module, "inplace", False):
            raise Unsupported("it works in place")

    return Rule("bias_act", make, _activation_probe, check, formula, pays_when_small=ops > 4)


def _activation_probe(twin: Any) -> dict[str, Any]:
    return {"x": torch.linspace(-4, 4, 256, dtype=torch.float32).view(4, 64).requires_grad_()}


def gelu_name(approximate: str) -> Activation:
    return "gelu_tanh" if approximate == "tanh" else "gelu"
