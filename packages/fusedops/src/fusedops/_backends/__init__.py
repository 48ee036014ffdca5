"""Which back end a tensor gets. numba and Triton are imported when their first kernel runs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from .._grid import Grid
from .._program import Expansions, Program

Launch = Callable[[list[Tensor]], None]

_MODULES = {"numba": ".cpu", "triton": ".gpu"}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int64, torch.int32)


class Backend(Protocol):
    """What a module that compiles programs provides."""

    EXPANSIONS: Expansions

    def __hash__(self) -> int: ...
    def supports(self, tensor: Tensor) -> bool: ...
    def tile(self, program: Program, grid: Grid) -> Grid: ...
    def launcher(self, name: str, program: Program, grid: Grid, options: list[float]) -> Launch: ...
    def transposer(self, name: str, grid: Grid, itemsize: int, apart: int) -> Launch | None:
        """A copy from a source whose columns lie `apart`, if there is a quicker one than PyTorch's."""


@functools.cache
def _device_backend(device_type: str) -> str:
    if device_type == "cuda" and importlib.util.find_spec("triton"):
        return "triton"
    return "numba" if device_type == "cpu" else "torch"


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __name__))


def backend(x: Tensor) -> str:
    """Name the back end that ops on `x` run on: "numba", "triton", or "torch" for PyTorch's own ops.

    >>> backend(torch.ones(3)), backend(torch.ones(3, dtype=torch.float64))
    ('numba', 'torch')
    """
    name = _device_backend("cpu" if x.is_cpu else x.device.type)
    return name if name != "torch" and x.dtype in _KERNEL_DTYPES and _load(name).supports(x) else "torch"


def compiled_backend(tensors: Sequence[Tensor]) -> Backend | None:
    names = {backend(tensor) for tensor in tensors}
    return None if "torch" in names else _load(names.pop())
