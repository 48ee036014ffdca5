"""A list of dense tensors as a table of chunks, so that one kernel call can share out all of them."""

import struct
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK = 1 << 16  # elements
_LARGEST_BUCKET = 1 << 40  # bytes

# A factor below this is applied in two steps, as float32 could not hold it.
SMALLEST_FACTOR = 2.0**-100


class Chunks(NamedTuple):
    addresses: NDArray[np.int64]
    sizes: NDArray[np.int64]
    bounds: NDArray[np.int64]  # tensor i has the chunks from bounds[i] to bounds[i + 1]: at least one


class Located(NamedTuple):
    places: bytes  # the address of each tensor, and then the size of each, as 64-bit integers
    tensors: int
    elements: int
    first: Tensor  # for the dtype and the device


def locate(tensors: list[Tensor]) -> Located:
    addresses, sizes = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))
    if min(addresses) < _LARGEST_BUCKET:
        check_allocated(tensors)
    return Located(struct.pack(f"{2 * len(sizes)}q", *addresses, *sizes), len(sizes), sum(sizes), tensors[0])


def check_allocated(tensors: list[Tensor]) -> None:
    """FSDP and Megatron-LM free memory under a tensor, whose address is then just its offset."""
    if torch.compiler.is_compiling() or not set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        return
    for tensor in tensors if min(map(Tensor.data_ptr, tensors)) < _LARGEST_BUCKET else ():
        if (
            tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
            and tensor.numel()
            and not tensor.is_meta
        ):
            raise ValueError("the storage of a gradient or of its parameter has been freed")


def cut(places: bytes, itemsize: int) -> Chunks:
    addresses, sizes = np.frombuffer(places, np.int64).reshape(2, -1)
    if sizes.max() <= CHUNK:
        return Chunks(addresses, sizes, np.arange(len(sizes) + 1))
    counts = np.maximum(-(-sizes // CHUNK), 1)
    bounds = np.concatenate([[0], counts.cumsum()])
    starts = (np.arange(bounds[-1]) - bounds[:-1].repeat(counts)) * CHUNK
    return Chunks(
        addresses.repeat(counts) + starts * itemsize, np.minimum(sizes.repeat(counts) - starts, CHUNK), bounds
    )
