"""Allocates outputs. Large ones on CPU get huge pages: faults of 4 KB would cost more than the kernels do."""

import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

from .._compiler.rows import Shape
from .._torch_private import are_special, empty_on_cpu, is_deterministic
from .script import Script

HUGE_PAGE = 2 << 20
WORTHWHILE_BYTES = 2 * HUGE_PAGE

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advise_huge_pages(fresh: Tensor) -> Tensor:
    if sys.platform == "linux" and fresh.is_cpu and fresh.nbytes >= WORTHWHILE_BYTES:
        start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        stop = (fresh.data_ptr() + fresh.nbytes) // HUGE_PAGE * HUGE_PAGE
        # Only advice: where the system refuses it, ordinary pages serve.
        _madvise(start, stop - start, mmap.MADV_HUGEPAGE)
    return fresh


class Allocator:
    """Writes the lines of a plan that make tensors on the device of `like`, which goes by `variable`."""

    def __init__(self, script: Script, variable: str, like: Tensor) -> None:
        self._script, self._like, self._count = script, variable, 0
        self._is_cpu = like.is_cpu
        self._is_plain = (
            like.is_cpu and type(like) in (Tensor, torch.nn.Parameter) and not are_special([like])
        )

    def __call__(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> str:
        script, name, kind = self._script, f"t{self._count}", self._script.constant(dtype)
        self._count += 1
        source = f"{self._like}.new_empty_strided({tuple(shape)}, {strides}, dtype={kind})"
        if self._is_plain:
            # Deterministic mode fills new tensors, which the quick way does not.
            must_fill = script.variable(f"{script.constant(is_deterministic, 'is_deterministic')}()")
            source += (
                f" if {must_fill} else {script.constant(empty_on_cpu)}({tuple(shape)}, {strides}, {kind})"
            )
        script.do(f"{name} = {source}")
        if self._is_cpu:
            size = math.prod(shape) * dtype.itemsize
            script.do(f"if {size!r} >= {WORTHWHILE_BYTES}: {script.constant(advise_huge_pages)}({name})")
        return name
