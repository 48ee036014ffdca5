"""The true gradient norm, and clipping, on every parallel layout."""

from . import fsdp
from ._clip import clip_grad_norm_, grad_norm
from ._marks import mark_replicated, mark_sharded

__all__ = ["clip_grad_norm_", "fsdp", "grad_norm", "mark_replicated", "mark_sharded"]
