"""Pipelines of PyTorch operations, fused forward and backward."""

from . import _fusions  # noqa: F401 (registers them)
from ._containers import Residual, Sequential
from ._ops.activation import GEGLU, GELU, GLU, QGEGLU, QGELU, ReGLU, ReLU, SiLU, SReGLU, SReLU, SwiGLU
from ._ops.extra import AddExtraInput, MakeExtraOutput
from ._ops.linear import BasicLinear, Bias, Linear
from ._ops.norm import LayerNorm, RMSNorm
from ._registry import (
    Pattern,
    register_backward_fusion,
    register_forward_backward_fusion,
    register_forward_fusion,
)
from .fuser import OperationFuser
from .op import BasicOperation, FusedOperation, FusibleOperation, OperationContext

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "FusedOperation",
    "FusibleOperation",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "OperationContext",
    "OperationFuser",
    "Pattern",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "Residual",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]
