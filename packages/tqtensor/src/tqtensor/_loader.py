"""torch's DataLoader, with workers that hand their tensors over in recycled shared memory."""

import os
import pickle
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils import data

from . import _parcel
from ._devices import CPU
from ._private import collate_with
from ._regions import allocate_bytes
from ._segments import IS_SUPPORTED, Pool, Reader, Segment, Ticket

T_co = TypeVar("T_co", covariant=True)

MIN_SHARED_BYTES = 32 << 10  # Less goes through the workers' pipe as fast.
MAX_SEGMENTS_A_BATCH = 32


class DataLoader(data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with the same arguments, order, seeding and errors.

    Only the tensors' way from the workers differs. Off Linux, or without workers, it is torch's.

    >>> list(DataLoader(torch.arange(3), batch_size=2, num_workers=1))
    [tensor([0, 1]), tensor([2])]
    """

    def __iter__(self) -> Any:
        if not (self.num_workers and IS_SUPPORTED):
            return super().__iter__()
        collate_fn = self.collate_fn
        self.collate_fn = _Courier(collate_fn, patience=(self.prefetch_factor or 0) + 16)
        try:
            return super().__iter__()
        finally:
            self.collate_fn = collate_fn


class _Courier:
    """The workers' collate function. The iterator holds the original, which receives what the copies send."""

    originals: ClassVar["weakref.WeakValueDictionary[bytes, _Courier]"] = weakref.WeakValueDictionary()

    def __init__(self, collate_fn: Callable[[Any], Any], patience: int) -> None:
        self.collate_fn = collate_fn
        self.key, self.pool, self.reader = os.urandom(8), Pool(patience), Reader()
        self.originals[self.key] = self

    def __call__(self, samples: Any) -> Any:
        self.pool.next_turn()
        shipment = _Shipment(self.key, self.pool)
        if self.collate_fn is data.default_collate:
            batch = collate_with(samples, shipment.stack)
        else:
            batch = self.collate_fn(samples)
        shipment.parcel = _parcel.wrap(batch, shipment.stacked, shipment.allocate)
        return shipment


class _Shipment:
    """A batch on its way. torch's queue pickles it, and what is unpickled is the batch itself."""

    def __init__(self, key: bytes, pool: Pool) -> None:
        self._key, self._pool = key, pool
        self._stores: list[Segment | Tensor] = []
        self.stacked: dict[int, tuple[int, Tensor]] = {}
        self.parcel: Any = None

    def allocate(self, size: int) -> tuple[int, Tensor]:
        """New bytes that will travel, and their number."""
        shared = (
            size >= MIN_SHARED_BYTES and sum(type(s) is Segment for s in self._stores) < MAX_SEGMENTS_A_BATCH
        )
        store = self._pool.take(size) if shared else torch.empty(size, dtype=torch.uint8)
        self._stores.append(store)
        return len(self._stores) - 1, store.tensor() if isinstance(store, Segment) else store

    def stack(self, rows: list[Tensor]) -> Tensor | None:
        """Collate straight into the memory that travels."""
        first = rows[0]
        if not _parcel.is_plain(first):
            return None
        _parcel.check_tensors(rows)
        shape, size = (len(rows), *first.shape), len(rows) * first.numel() * first.itemsize
        if size < MIN_SHARED_BYTES:
            return torch.stack(rows, out=first.new_empty(shape))
        number, raw = self.allocate(size)
        result = torch.stack(rows, out=raw.view(first.dtype).view(shape))
        self.stacked[id(result)] = number, result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._stores:
            return pickle.loads, (self.parcel.skeleton,)
        return _deliver, (self._key, self.parcel, list(map(_label, self._stores)))


def _label(store: Segment | Tensor) -> Any:
    if isinstance(store, Tensor):
        return store.numpy().tobytes()
    # There is one reader, and it keeps its mappings. Passing a descriptor takes a connection of its own.
    if not store.close_descriptor.alive:
        return store.ticket(), None
    duplicate = reduction.DupFd(store.descriptor)
    store.close_descriptor()
    return store.ticket(), duplicate


def _deliver(key: bytes, parcel: Any, labels: list[Any]) -> Any:
    courier = _Courier.originals.get(key)
    if courier is None:  # The iterator is gone, and its pinning thread is about to follow.
        return None
    stores = [
        _copied(label) if isinstance(label, bytes) else _opened(courier.reader, *label) for label in labels
    ]
    return _parcel.unwrap(parcel, stores)


def _copied(content: bytes) -> Tensor:
    store = allocate_bytes(len(content), CPU)
    store.numpy().data[:] = content
    return store


def _opened(reader: Reader, ticket: Ticket, duplicate: Any) -> Tensor:
    descriptor = None if duplicate is None else duplicate.detach()
    try:
        return reader.open(ticket, descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)
