"""Which back end a tensor gets. numba and Triton are imported when their first kernel runs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from .._compiler.program import Expansions, Program
from .grid import Grid

Launch = Callable[[list[Tensor]], None]

_SWITCH = "FUSEDOPS_DISABLE_KERNELS"
_MODULES = {"numba": ".cpu", "triton": ".gpu"}
_KERNEL_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.int64,
    torch.int32,
    torch.bool,
)


FREED = -1


class Table(NamedTuple):
    """A launch. `start` takes fresh bytes: these words, the options, and the tensors' implementations.

    It returns 0 if it ran, and `FREED`, with nothing written, if a tensor's storage is too short.
    """

    start: Callable[[bytes], int]
    words: list[int]


class Backend(Protocol):
    """What a module that compiles programs provides."""

    EXPANSIONS: Expansions

    def __hash__(self) -> int: ...
    def try_out(self, device: torch.device) -> None:
        """Raise if kernels do not work on this device."""

    def supports(self, tensor: Tensor) -> bool: ...
    def tile(self, program: Program, grid: Grid) -> Grid: ...


class TableBackend(Backend, Protocol):
    """One that is given addresses. Its grids hold a plan's `Size`s, and so stand for any number of rows."""

    def table(self, program: Program, grid: Grid, extents: list[int]) -> Table:
        """`extents` are the elements that each tensor's storage must hold from its offset on."""

    def transposing_table(self, grid: Grid, itemsize: int, apart: int, extent: int) -> Table | None:
        """A copy from a source whose columns lie `apart`, if there is a quicker one than PyTorch's."""


class TensorBackend(Backend, Protocol):
    """One that is given tensors, and is asked again for each exact shape."""

    def launcher(self, name: str, program: Program, grid: Grid, options: list[float]) -> Launch: ...
    def transposer(self, name: str, grid: Grid, itemsize: int, apart: int) -> Launch | None:
        """A copy from a source whose columns lie `apart`, if there is a quicker one than PyTorch's."""


def _device_backend(device_type: str) -> str:
    if device_type == "cuda" and importlib.util.find_spec("triton"):
        return "triton"
    return "numba" if device_type == "cpu" else "torch"


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __name__))


_chosen: dict[torch.device, str] = {}


def _choose(device: torch.device) -> str:
    """A device's kernels, if they are wanted and work. Triton needs a C compiler, for one."""
    name = "torch" if os.environ.get(_SWITCH, "0") not in ("", "0") else _device_backend(device.type)
    if device.type == "cuda" and name != "torch" and torch.cuda.is_current_stream_capturing():
        return name  # A graph allows no look at a result, so the trial has to wait.
    try:
        if name != "torch":
            _load(name).try_out(device)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".strip()
        warnings.warn(
            f"fusedops uses PyTorch's ops on {device}, since its {name} kernels do not work there "
            f"({reason}). Set {_SWITCH}=1 to choose that without this warning.",
            stacklevel=2,
        )
        name = "torch"
    _chosen[device] = name
    return name


def backend(x: Tensor) -> str:
    """Name the back end that ops on `x` run on: "numba", "triton", or "torch" for PyTorch's own ops.

    >>> backend(torch.ones(3)), backend(torch.ones(3, dtype=torch.float64))
    ('numba', 'torch')
    """
    name = _chosen.get(x.device) or _choose(x.device)
    return name if name != "torch" and x.dtype in _KERNEL_DTYPES and _load(name).supports(x) else "torch"


def compiled_backend(tensors: Sequence[Tensor]) -> Backend | None:
    names = {backend(tensor) for tensor in tensors}
    return None if "torch" in names else _load(names.pop())
