"""Activations, plain and gated."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _kernels
from .._kernels import Kernel
from .cheap import CheapOperation

# The keys are also fusedops' names for these functions.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}


class Activation(CheapOperation):
    """`f(x)`, or if gated `f(a) * b`, where `a` and `b` are the halves of the last dimension."""

    function: str
    gated = False

    def parameter_tensors(self) -> Sequence[Tensor]:
        return ()

    def check(self, x: Tensor) -> None:
        if self.gated and (x.ndim == 0 or x.shape[-1] % 2):
            raise ValueError(f"{type(self).__name__} needs an even last dimension, not {tuple(x.shape)}")

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        if not self.gated:
            return FUNCTIONS[self.function](x)
        gate, value = x.chunk(2, dim=-1)
        return FUNCTIONS[self.function](gate) * value

    def kernel(self, x: Tensor, *parameters: Tensor) -> Kernel | None:
        return (_kernels.gated_activation if self.gated else _kernels.activation)(x, self.function)


class _Gaussian(Activation):
    def __init__(self, *, approximate: str = "tanh") -> None:
        super().__init__()
        if approximate not in ("tanh", "none"):
            raise ValueError(f"{type(self).__name__}: approximate is 'tanh' or 'none', not {approximate!r}")
        self.function = "gelu_tanh" if approximate == "tanh" else "gelu"

    def extra_repr(self) -> str:
        return f"approximate={'tanh' if self.function == 'gelu_tanh' else 'none'!r}"


class GELU(_Gaussian):
    """GELU in its tanh form. `approximate="none"` gives torch.nn.GELU's default, the exact one."""


class GEGLU(_Gaussian):
    """`GELU(a) * b`, with GELU's `approximate` argument."""

    gated = True


class QGELU(Activation):
    """Quick GELU: `x * sigmoid(1.702 * x)`."""

    function = "quick_gelu"


class QGEGLU(Activation):
    """`QGELU(a) * b`."""

    function, gated = "quick_gelu", True


class ReLU(Activation):
    """`max(x, 0)`."""

    function = "relu"


class ReGLU(Activation):
    """`ReLU(a) * b`."""

    function, gated = "relu", True


class SReLU(Activation):
    """Squared ReLU: `max(x, 0) ** 2`."""

    function = "relu2"


class SReGLU(Activation):
    """`SReLU(a) * b`."""

    function, gated = "relu2", True


class SiLU(Activation):
    """`x * sigmoid(x)`."""

    function = "silu"


class SwiGLU(Activation):
    """`SiLU(a) * b`."""

    function, gated = "silu", True


class GLU(Activation):
    """`sigmoid(a) * b`. The first half is the gate, where torch.nn.GLU takes the second."""

    function, gated = "sigmoid", True
