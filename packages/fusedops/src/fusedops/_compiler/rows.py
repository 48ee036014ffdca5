"""How an op sees its arguments, as rows of one width, and the checks that lead there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch_private import has_own_memory
from .expression import ALL, COMPLEX, LOW, Part, fixed

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Shape = tuple[int, ...]


class ArgumentError(ValueError, RuntimeError):
    """A wrong argument. PyTorch's own ops raise RuntimeError for these, so it is one too."""


@dataclass(frozen=True)
class Rows:
    """A call's geometry. Every tensor broadcasts against `shape`, whose last dimension is the row."""

    shape: Shape
    outputs: Mapping[str, tuple[Shape, torch.dtype]]
    half: int = 0  # the number of pairs at the start of a row
    halved: tuple[str, ...] = ()  # tensors with one column a pair
    per_row: tuple[str, ...] = ()  # tensors that lack the last dimension
    overwrites: str = ""  # an output that may take the place of the first input, which must be dense
    elementwise: bool = False  # any dimension may serve as the row
    shared: tuple[
        str, ...
    ] = ()  # tensors without leading dimensions, where costly work on them may be reused
    numbers: tuple[str, ...] = ()  # float options that neither the checks nor the program depend on

    def padded(self, name: str, values: Sequence[int], fill: int) -> Shape:
        """A tensor's sizes or strides, with an entry for each dimension of `shape` and at least one."""
        values = (*values, fill) if name in self.per_row else values
        return (fill,) * (max(len(self.shape), 1) - len(values)) + tuple(values)

    def part(self, name: str, shape: Shape, dtype: torch.dtype, column: int = -1) -> Part | None:
        """The part of a row that a tensor covers, or None if it has one number a row."""
        if dtype.is_complex:
            return COMPLEX
        if name in self.per_row:
            return None
        if name in self.halved:
            return LOW
        width = self.padded(name, shape, 1)[column]
        if width == self.padded("", self.shape, 1)[column]:
            return ALL
        return None if width == 1 else Part(fixed(width))

    def order(self, tensors: Sequence[Tensor]) -> list[int]:
        """Dimensions from outermost to innermost, as the first whole tensor lies in memory."""
        order = list(range(len(self.shape)))
        for tensor in tensors:
            strides = tensor.stride()
            if same_shape(tensor.shape, self.shape) and all(stride != 0 for stride in strides):
                if not tensor.is_contiguous():
                    free = len(order) if self.elementwise else len(order) - 1
                    order[:free] = sorted(order[:free], key=lambda dim: -strides[dim])
                break
        if self.elementwise:
            order.sort(key=lambda dim: bool(self.shape[dim] != 1))
        return order

    def output_strides(self, shape: Shape, order: Sequence[int]) -> Shape:
        """Outputs that have the call's trailing dimensions lie in the order of the walk."""
        missing = len(self.shape) - len(shape)
        if self.elementwise or missing == 0:
            return dense_strides(shape, [dim - missing for dim in order if dim >= missing])
        return dense_strides(shape, range(len(shape)))


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    # Lengths first: comparing symbolic sizes of unrelated dimensions would add guards.
    return len(a) == len(b) and tuple(a) == tuple(b)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * (max if isinstance(shape[dim], int) else torch.sym_max)(shape[dim], 1)
    return tuple(strides)


def extent(tensor: Tensor) -> int:
    """Elements from a tensor's first to its last, in memory."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Arguments(dict[str, Any]):
    """A call's arguments by name."""

    def __init__(self, op: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.op = op

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"fusedops.{self.op}: {message}")

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.items() if isinstance(value, Tensor)}

    def check_devices(self) -> None:
        tensors = self.tensors()
        if not tensors:
            raise self.error(f"{next(iter(self))} must be a tensor")
        first, device = next((name, tensor.device) for name, tensor in tensors.items())
        for name, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_nested:
                raise self.error(f"{name} must be a dense tensor, not a sparse or nested one")
            if tensor.device != device:
                raise self.error(f"{name} is on {tensor.device}, but {first} is on {device}")

    def check_storage(self, names: Iterable[str]) -> None:
        """FSDP frees memory under a tensor, and PyTorch's own ops would then end the process."""
        for name in names:
            tensor = self[name]
            if has_own_memory(tensor) and tensor.numel():
                needed = (tensor.storage_offset() + extent(tensor)) * tensor.itemsize
                if needed > tensor.untyped_storage().nbytes():
                    raise self.error(f"the storage of {name} has been freed or shrunk")

    def tensor(self, name: str, dtypes: Sequence[torch.dtype] = FLOATS, *, min_dim: int = 0) -> Tensor:
        tensor = self[name]
        if tensor is None:
            raise self.error(f"{name} must be a tensor, not None")
        if tensor.dtype not in dtypes:
            raise self.error(f"{name} is {tensor.dtype}, but must be one of {', '.join(map(str, dtypes))}")
        if tensor.dim() < min_dim:
            raise self.error(f"{name} has {tensor.dim()} dimensions, but needs at least {min_dim}")
        return tensor

    def check_shape(self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS) -> None:
        if not same_shape(self.tensor(name, dtypes).shape, shape):
            raise self.error(f"{name} has shape {tuple(self[name].shape)}, but must have {tuple(shape)}")

    def check_broadcasts(self, name: str, shape: Sequence[int]) -> None:
        own = self.tensor(name).shape
        sizes = zip(reversed(own), reversed(shape), strict=False)
        if len(own) > len(shape) or any(size != 1 and size != full for size, full in sizes):
            raise self.error(f"{name} has shape {tuple(own)}, which does not broadcast to {tuple(shape)}")

    def check_optional(self, shape: Sequence[int], *names: str) -> None:
        """Check that those of the named operands that were given broadcast to `shape`."""
        for name in names:
            if self.get(name) is not None:
                self.check_broadcasts(name, shape)
