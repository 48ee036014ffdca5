"""The only module that knows fusedops, which is optional."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._modes import _is_graph_capturing


@cache
def _fusedops() -> Any:
    return import_module("fusedops") if find_spec("fusedops") else None


def serves(operands: Sequence[Tensor]) -> bool:
    """Whether fusedops has a kernel for these tensors, and nothing needs to see inside it."""
    return (
        not _is_graph_capturing()
        and not torch.is_grad_enabled()
        and _fusedops() is not None
        and all(type(x) in (Tensor, nn.Parameter) and x.dtype in _DTYPES for x in operands)
        and operands[0].ndim > 0
        and _fusedops().backend(operands[0]) != "torch"
    )


_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Kernel(NamedTuple):
    """A call of a fusedops op: our operands, the optional tensors that we leave out, the options."""

    name: str
    operands: tuple[Tensor, ...]
    omitted: tuple[None, ...]
    options: tuple[float | str, ...]

    def forward(self) -> Tensor:
        return getattr(torch.ops.fusedops, self.name)(*self.operands, *self.omitted, *self.options)

    def backward(self, grad: Tensor, needs: list[bool]) -> Sequence[Tensor]:
        """The gradients of just those operands that `needs` flags."""
        op = getattr(torch.ops.fusedops, f"{self.name}_backward")
        return op(grad, *self.operands, *self.omitted, *self.options, needs + [False] * len(self.omitted))


def rms_norm(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Kernel:
    return Kernel("rms_norm", (x, weight), (None, None), (eps, weight_offset))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Kernel:
    return Kernel("layer_norm", (x, weight, bias), (None, None), (eps,))


def activation(x: Tensor, function: str) -> Kernel:
    return Kernel("bias_act", (x,), (None,), (function,))


def gated_activation(x: Tensor, function: str) -> Kernel:
    return Kernel("packed_glu", (x,), (), (function,))
