"""What a family says about one class, and how that becomes the `forward` of one instance."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._backends import backend
from .._torch_private import REPLICATE
from .rebind import under_decorators

Forward = Callable[..., Any]
Probe = Callable[[Any], dict[str, Any]]

# On fewer elements, a kernel's Python costs more than a few of PyTorch's ops.
SMALL = 1 << 15
# A GPU passes over so many times more in the time of a launch: 32 MB of traffic in about 10 microseconds.
_GPU_FACTOR = 256


@dataclass(frozen=True)
class Rule:
    """How to speed up the instances of one class.

    Attributes:
        effect: The kernels, for the report.
        make: Takes the class's bare forward, and returns the one to run instead. It may raise `Unsupported`.
        probe: Takes a small copy of a module, and returns keyword arguments to call it with. The one named
            "x" is passed first, by position.
        check: Raises `Unsupported` for a module that the rule does not cover.
        formula: What a norm or an activation computes, for a block that fuses across it.
        pays_when_small: Whether it replaces enough ops to be quicker on a few rows too.
        takes_activations: Whether the first argument is a floating-point tensor that decides the back end.
    """

    effect: str
    make: Callable[[Forward], Forward]
    probe: Probe | None
    check: Callable[[Any], object] = lambda module: None
    formula: Callable[[Any], Any] | None = None
    pays_when_small: bool = False
    takes_activations: bool = True


@functools.lru_cache(256)
def replacement(rule: Rule, original: Forward, any_size: bool = False) -> Any:
    """A function with the signature of `original`, which it calls wherever the kernels add nothing."""
    fused = under_decorators(original, rule.make)  # One of them may be checkpointing.

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses these ops itself, and an exported model should need no fusedops.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if (current := type(self).forward) is not original:
            if not is_traced and is_same_forward(current, original):
                current = replacement(rule, current, any_size)
            return current(self, *args, **kwargs)
        if is_traced or REPLICATE not in self.__dict__:  # unpatched, while another library had wrapped this
            return original(self, *args, **kwargs)
        if rule.takes_activations:
            x = args[0] if args else kwargs.get("hidden_states")
            if type(x) is not Tensor or not _suits(x, any_size or rule.pays_when_small):
                return original(self, *args, **kwargs)
        return fused(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile counts its recompilations by code object
    functools.update_wrapper(forward, original, updated=())
    forward.__name__ = "forward"  # A bound method is pickled by its name, and so arrives as the class's.
    vars(forward).update(fusedops_rule=rule)
    return forward


def is_same_forward(a: Forward, b: Forward) -> bool:
    """Transformers decorates a layer's forward again for each subclass, such as the one that FSDP makes."""
    return inspect.unwrap(a) is inspect.unwrap(b)


def _suits(x: Tensor, any_size: bool) -> bool:
    is_dense = x.layout == torch.strided and not x.is_nested and x.is_floating_point() and x.dim() > 0
    return (
        is_dense
        and (any_size or x.numel() >= SMALL * (1 if x.is_cpu else _GPU_FACTOR))
        and backend(x) != "torch"
    )


def install(module: nn.Module, forward: Forward) -> None:
    vars(module).update({"forward": MethodType(forward, module), REPLICATE: MethodType(_replicate, module)})


def remove(module: nn.Module) -> None:
    if _is_ours(instance_function(module)):
        del vars(module)["forward"]
    if getattr(vars(module).get(REPLICATE), "__func__", None) is _replicate:
        del vars(module)[REPLICATE]


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and the copy's forward would still be bound to this one."""
    replica = getattr(type(module), REPLICATE)(module)
    if installed_rule(module):
        install(replica, instance_function(module))
    return replica


_replicate.__name__ = REPLICATE


def instance_function(module: nn.Module) -> Any:
    return getattr(vars(module).get("forward"), "__func__", None)


def _is_ours(function: Any) -> bool:
    # functools.wraps copies attributes onto another library's wrapper, but not the globals.
    return hasattr(function, "fusedops_rule") and function.__globals__ is globals()


def installed_rule(module: nn.Module) -> Rule | None:
    function = instance_function(module)
    return function.fusedops_rule if _is_ours(function) and REPLICATE in vars(module) else None


def has_foreign_forward(module: nn.Module) -> bool:
    function = instance_function(module)
    return "forward" in vars(module) and function is not type(module).forward and not _is_ours(function)


def shadowed(module: Any, attributes: dict[str, Any]) -> Any:
    """An object that shares everything with `module`, but answers to some names in another way."""
    shadow = object.__new__(type(module))
    vars(shadow).update(vars(module), **attributes)
    return shadow
