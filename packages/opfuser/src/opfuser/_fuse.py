"""Fuse the torch.nn layers of an existing model, and leave the layers themselves as they are."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._containers import Sequential
from ._fp8 import scope
from ._fp8.history import enrol
from ._layout import Call, why_called
from ._modes import PLAIN_TYPES, _is_graph_capturing, autocast_dtype, is_dense
from ._ops.activation import GELU, ReLU, SiLU
from ._ops.borrowed import Borrowed, lent
from ._ops.linear import halves_of
from ._ops.norm import LayerNorm, RMSNorm
from ._ops.simple import Dropout, Identity
from ._parallel.replicas import has_summing_hooks
from ._private import has_saved_tensor_hooks, in_function_forward, members, never_compiled
from ._product import is_widened, product_dtype
from ._registry import has_users_fusions
from .fuser import DEFAULT_RECOMPUTE, Recompute, Runner, check_recompute
from .op import BasicOperation, Parts

Model = TypeVar("Model", bound=nn.Module)

# With fewer elements in each activation there is little memory to save, and a pipeline's Python costs more
# than fusion gains.
SMALL = 1 << 17


def fuse(model: Model, *, recompute: Recompute = DEFAULT_RECOMPUTE) -> Model:
    """Make each `nn.Sequential` in `model` run its supported layers as a pipeline, and return `model`.

    Only the containers' classes change. The layers, their parameters and their hooks stay the same objects.

    Args:
        model: Any module. Runs of `nn.Linear`, `LayerNorm`, `RMSNorm`, `GELU`, `ReLU`, `SiLU`, `Dropout` and
            `Identity` are fused, if they have a Linear and one more layer.
        recompute: As for `Sequential`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    check_recompute(recompute)
    for module in model.modules():
        if isinstance(module, FusedSequential):
            module.recompute = recompute
        elif isinstance(module, nn.Sequential) and _can_convert(module):
            kind: Any = type(module)
            module.__class__ = _fused_class(kind)
            module.__dict__.update(recompute=recompute, _runner=Runner())
            for layer in module:
                if type(layer) is nn.Linear:
                    enrol(layer)
    return model


def _can_convert(container: nn.Sequential) -> bool:
    if any(hasattr(container, name) for name in ("parts", "recompute", "_runner", "_loans")):
        return False  # one of ours, or one that uses these names for something else
    runs = groupby(container, lambda layer: type(layer) in _OPERATIONS)
    return any(supported and _is_worth_fusing(list(run)) for supported, run in runs)


def _is_worth_fusing(run: Sequence[nn.Module]) -> bool:
    return len(run) > 1 and any(type(layer) is nn.Linear for layer in run)


class FusedSequential(Sequential):
    """What `fuse` makes of an `nn.Sequential`."""

    _unfused_class = nn.Sequential
    _has_met_fp8 = False

    def forward(self, input: Any) -> Any:  # type: ignore[override]
        if torch.compiler.is_compiling() and scope.state.is_on:
            return _forward_uncompiled(self, input)
        if type(input) not in PLAIN_TYPES or _is_graph_capturing() or not is_dense(input):
            return nn.Sequential.forward(self, input)
        if self._gains_nothing(input):
            return nn.Sequential.forward(self, input)
        return self._runner.run_module(self, input, (), {})

    def explain(self, input: Tensor, *extra_inputs: Tensor) -> str:
        table = super().explain(input, *extra_inputs)
        remark = "An input this small is quicker unfused, and runs so. A larger one would run as follows.\n\n"
        return remark + table if self._gains_nothing(input) else table

    def _gains_nothing(self, x: Tensor) -> bool:
        # Checkpointing repeats a call outside its FP8 block, and that has to take the same path.
        if scope.state.is_on:
            self._has_met_fp8 = True
        if self._has_met_fp8 or has_saved_tensor_hooks() or in_function_forward():
            return False
        if self.recompute == "tiled" or has_users_fusions():
            return False
        if x.ndim == 0 or (x.is_cpu and is_widened(product_dtype(x))):
            return False
        widest = x.shape[-1]
        for layer in members(self):
            if type(layer) not in _OPERATIONS:
                return False  # The size of its output is unknown.
            widest = max(widest, layer.__dict__.get("out_features", 0))
        return x.shape[:-1].numel() * widest < SMALL

    def parts(self) -> Parts:
        layers = list(self)
        if _is_graph_capturing():
            return (), layers, ()
        # Rebuilt from the layers of this call, so that a removed layer is let go.
        earlier = self.__dict__.get("_loans", {})
        loans: dict[nn.Module, tuple[BasicOperation, ...]] = {}
        self.__dict__["_loans"] = loans
        parts: list[Any] = []
        neighbours = zip([None, *layers], layers, [*layers[1:], None], strict=False)
        reasons = [(layer, _why_left(before, layer, after)) for before, layer, after in neighbours]
        for supported, group in groupby(reasons, lambda pair: not pair[1]):
            run = list(group)
            if not (supported and _is_worth_fusing([layer for layer, _ in run])):
                parts += [
                    Call(layer, reason=reason or "no Linear and second layer in its run")
                    for layer, reason in run
                ]
                continue
            for layer, _ in run:
                ops = loans[layer] = loans.get(layer) or earlier.get(layer) or _OPERATIONS[type(layer)](layer)
                parts += ops[:1] if type(layer) is nn.Linear and layer.bias is None else ops
        return parts, (), ()

    def _like(self, modules: nn.Sequential) -> Sequential:
        return FusedSequential(*modules, recompute=self.recompute)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: value for name, value in self.__getstate__().items() if name != "_loans"}
        return _new, (self._unfused_class,), state


_forward_uncompiled = never_compiled(FusedSequential.forward)


def _why_left(before: nn.Module | None, layer: nn.Module, after: nn.Module | None) -> str:
    kind = type(layer)
    if kind not in _OPERATIONS:
        return "not a supported layer"
    # A pipeline sums the gradients itself.
    if reason := why_called(layer, kind, ignored_hooks=has_summing_hooks(layer)):
        return reason
    if layer.__dict__.get("inplace") and type(before) not in (nn.Linear, nn.LayerNorm, nn.RMSNorm):
        return "writes to a tensor that may be the caller's"
    weight = getattr(layer, "weight", None) if kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm) else None
    if weight is not None and (type(weight) not in PLAIN_TYPES or weight.layout != torch.strided):
        return f"its weight is a {type(weight).__name__} with layout {weight.layout}"
    if kind in (nn.LayerNorm, nn.RMSNorm) and type(after) is not nn.Linear and _autocast_widens_norms(weight):
        return "autocast sets the dtype of its output"
    return ""


def _autocast_widens_norms(weight: Tensor | None) -> bool:
    if weight is None:
        return torch.is_autocast_enabled("cuda")
    return not weight.is_cpu and autocast_dtype(weight) is not None


@cache
def _fused_class(kind: Any) -> type[FusedSequential]:
    """A subclass keeps its methods, and reaches the pipeline where it would reach nn.Sequential's forward."""
    if kind is nn.Sequential:
        return FusedSequential
    return type(
        kind.__name__, (kind, FusedSequential), {"_unfused_class": kind, "__module__": kind.__module__}
    )


def _new(kind: Any) -> FusedSequential:
    """Pickles name the class from before `fuse`, since the one that it makes cannot be imported."""
    return object.__new__(_fused_class(kind))


class _LayerNorm(Borrowed, LayerNorm):
    display_name = "LayerNorm"
    normalized_shape, eps, weight, bias = map(lent, ("normalized_shape", "eps", "weight", "bias"))


class _RMSNorm(Borrowed, RMSNorm):
    display_name = "RMSNorm"
    normalized_shape, eps, weight = map(lent, ("normalized_shape", "eps", "weight"))


class _GELU(Borrowed, GELU):
    display_name, approximate = "GELU", lent("approximate")


class _Dropout(Borrowed, Dropout):
    display_name, p, training = "Dropout", lent("p"), lent("training")


_OPERATIONS: dict[type[Any], Callable[[Any], tuple[BasicOperation, ...]]] = {
    nn.Linear: halves_of,
    nn.LayerNorm: lambda layer: (_LayerNorm(layer),),
    nn.RMSNorm: lambda layer: (_RMSNorm(layer),),
    nn.GELU: lambda layer: (_GELU(layer),),
    nn.Dropout: lambda layer: (_Dropout(layer),),
    nn.ReLU: lambda layer: (ReLU(),),
    nn.SiLU: lambda layer: (SiLU(),),
    nn.Identity: lambda layer: (Identity(),),
}
