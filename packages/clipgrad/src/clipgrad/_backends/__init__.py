"""The passes over gradient memory, on the best back end for each tensor.

None but `norm_on_host` waits for an accelerator.
"""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from . import plain
from .chunks import locate

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_KERNEL_ORDERS = (2, 1, math.inf)


_SWITCH = "CLIPGRAD_DISABLE_KERNELS"
_chosen: dict[torch.device, Any] = {}


def _module(device_type: str) -> Any:
    """numba and Triton are optional, and slow to import."""
    name, library = {"cpu": (".cpu", "numba"), "cuda": (".gpu", "triton")}.get(device_type, ("", ""))
    if not name or sys.modules.get(library, True) is None or not importlib.util.find_spec(library):
        return None
    return importlib.import_module(name, __name__)


def _kernels(device: torch.device) -> Any:
    """A device's kernels, if they are wanted and work. Triton needs a C compiler, for one."""
    if device in _chosen:
        return _chosen[device]
    try:
        kernels = _module(device.type) if os.environ.get(_SWITCH, "0") in ("", "0") else None
        if kernels is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return kernels  # A graph allows no look at a result, so the trial has to wait.
        trial = torch.full((9,), 2.0, dtype=torch.float32, device=device)
        if kernels is not None and kernels.supports(trial) and kernels.norms(locate([trial]), 2).item() != 6:
            raise RuntimeError("a trial kernel gave a wrong result")
    except Exception as error:
        warnings.warn(
            f"clipgrad uses PyTorch's ops on {device}, since its kernels do not work there "
            f"({type(error).__name__}: {error}). Set {_SWITCH}=1 to choose that without this warning.",
            stacklevel=2,
        )
        kernels = None
    _chosen[device] = kernels
    return kernels


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


class Batch:
    """Strided local tensors of one device and dtype. Locating small ones takes longer than a pass does."""

    def __init__(self, grads: list[Tensor]) -> None:
        self._grads, self._kernels = grads, _kernels_for(grads)
        self._dense, self._rest = grads, list[Tensor]()
        if self._kernels is not None and not all(map(Tensor.is_contiguous, grads)):
            # Each back end sees an empty tensor in place of the other's, whose norm is zero.
            empty, flags = grads[0].new_empty(0), list(map(_is_dense, grads))
            self._dense = [grad if flag else empty for grad, flag in zip(grads, flags, strict=True)]
            self._rest = [] if all(flags) else [empty if f else g for g, f in zip(grads, flags, strict=True)]
        self._located = None if self._kernels is None else locate(self._dense)

    def norms(self, p: float) -> Tensor:
        """One for each tensor, in float64 if the device has it."""
        if self._kernels is None or p not in _KERNEL_ORDERS:
            return plain.norms(self._grads, p)
        norms = self._kernels.norms(self._located, p)
        return norms + plain.norms(self._rest, p) if self._rest else norms

    def norm_on_host(self) -> float:
        """The 2-norm of them all."""
        if self._kernels is None:
            return plain.norm_on_host(self._grads)
        if self._rest or not hasattr(self._kernels, "norm_on_host"):
            return float(self.norms(2).norm())
        return self._kernels.norm_on_host(self._located)

    def scale_(self, factor: Tensor) -> None:
        """Multiply real tensors by a 0-d factor on their device."""
        self._write("scale_", factor)

    def clamp_(self, limit: float) -> None:
        """Clamp real tensors to `[-limit, limit]`, which their dtype must be able to hold."""
        self._write("clamp_", limit)

    def _write(self, job: str, operand: Any) -> None:
        if not hasattr(self._kernels, job):
            getattr(plain, job)(self._grads, operand)
            return
        if self._rest:
            getattr(plain, job)(self._rest, operand)
        getattr(self._kernels, job)(self._located, operand)
        torch.autograd.graph.increment_version(self._dense)


def _kernels_for(grads: list[Tensor]) -> Any:
    first = grads[0]
    if (
        torch.compiler.is_compiling()
        or first.dtype not in _KERNEL_DTYPES
        or set(map(type, grads)) != {Tensor}
    ):
        return None
    kernels = _kernels(first.device)
    return kernels if kernels is not None and kernels.supports(first) else None
