"""Pipelines of PyTorch operations, fused forward and backward."""

from . import _fusions  # noqa: F401 (registers them)
from ._containers import Residual, Sequential
from ._fp8.quantizer import QuantizedTensor, Quantizer
from ._fp8.recipes import CurrentScaling, DelayedScaling, Recipe
from ._fp8.scope import add_histories, autocast
from ._fuse import fuse
from ._ops.activation import GEGLU, GELU, GLU, QGEGLU, QGELU, ReGLU, ReLU, SiLU, SReGLU, SReLU, SwiGLU
from ._ops.collectives import AllGather, AllReduce, ReduceScatter
from ._ops.extra import AddExtraInput, MakeExtraOutput
from ._ops.linear import BasicLinear, Bias, Linear
from ._ops.loss import CrossEntropy
from ._ops.norm import L2Normalization, LayerNorm, RMSNorm
from ._ops.quantize import Quantize
from ._ops.simple import ConstantScale, Dropout, Identity, Reshape
from ._parallel.replicas import sequence_parallel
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
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ConstantScale",
    "CrossEntropy",
    "CurrentScaling",
    "DelayedScaling",
    "Dropout",
    "FusedOperation",
    "FusibleOperation",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "OperationContext",
    "OperationFuser",
    "Pattern",
    "Quantize",
    "QuantizedTensor",
    "Quantizer",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "Recipe",
    "ReduceScatter",
    "Reshape",
    "Residual",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "add_histories",
    "autocast",
    "fuse",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
    "sequence_parallel",
]
