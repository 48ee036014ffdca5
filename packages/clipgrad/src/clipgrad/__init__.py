"""The true gradient norm, and clipping, on every parallel layout."""

from . import fsdp
from ._attach import attach
from ._clip import clip_grad_norm_, clip_grad_value_, grad_norm
from ._clipper import Clipper
from ._marks import mark_replicated, mark_sharded
from ._policies import AGC, AutoClip, FixedNorm, Policy, ZClip

__all__ = [
    "AGC",
    "AutoClip",
    "Clipper",
    "FixedNorm",
    "Policy",
    "ZClip",
    "attach",
    "clip_grad_norm_",
    "clip_grad_value_",
    "fsdp",
    "grad_norm",
    "mark_replicated",
    "mark_sharded",
]
