"""Huge pages for large CPU outputs: faulting them in 4 KB at a time costs more than the kernels do."""

import ctypes
import mmap
import sys

from torch import Tensor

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
