"""Fused kernels as torch ops: numba on CPU, Triton on GPU."""

from . import nn
from ._backends import backend
from ._jit import jit
from ._ops.activation import bias_act, glu, packed_glu
from ._ops.angle import angle
from ._ops.cross_entropy import cross_entropy
from ._ops.linear_cross_entropy import linear_cross_entropy
from ._ops.mul_add import mul_add
from ._ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from ._ops.quantize import quantize
from ._ops.rope import rms_norm_rope, rope
from ._patch import Report, patch, unpatch

__all__ = [
    "Report",
    "add_layer_norm",
    "add_rms_norm",
    "angle",
    "backend",
    "bias_act",
    "cross_entropy",
    "glu",
    "jit",
    "layer_norm",
    "linear_cross_entropy",
    "mul_add",
    "nn",
    "packed_glu",
    "patch",
    "quantize",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "unpatch",
]
