"""Shared memory that a writer lends to readers, and takes back when they have let go of it.

A segment is a file without a name, so the kernel frees it with the last process that holds it, however
that process ends. Its first bytes say whose turn it is. No lock is shared, so none can die locked.
"""

import ctypes
import errno
import itertools
import mmap
import os
import sys
import threading
import weakref
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from ._format import ALIGNMENT
from ._views import tensor_over

IS_SUPPORTED = sys.platform == "linux"

_STATE, _RETIRED = 0, 1  # positions in a segment
_FREE, _SENT, _HELD = 0, 1, 2
# Linux allows a process 65,530 mappings by default. Past this many, what is received is copied.
MAX_MAPPINGS = 16_384
_MAX_SEGMENTS = 320
# Sending a segment again takes its descriptor. A process keeps this many for batches that readers hold, and
# one more for each pool.
_MAX_HELD = 32


class Ticket(NamedTuple):
    """What a reader needs to find its bytes, apart from the segment's descriptor."""

    key: int
    writer: int
    capacity: int
    size: int


class _Mapping:
    """Unlike Python's mmap, this holds no descriptor."""

    live: ClassVar["weakref.WeakSet[_Mapping]"] = weakref.WeakSet()

    def __init__(self, descriptor: int, capacity: int) -> None:
        libc = _libc()
        self.address = libc.mmap(
            None, capacity, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
        )
        if self.address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {capacity} bytes of shared memory: {os.strerror(code)}")
        weakref.finalize(self, libc.munmap, self.address, capacity).atexit = False
        self.flags = (ctypes.c_uint8 * 2).from_address(self.address)
        self.live.add(self)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc


def _nameless_file() -> int:
    """`os.memfd_create`, which a Python built for an old glibc lacks, as many of conda's and uv's do."""
    close_on_exec = 1
    if (descriptor := _libc().memfd_create(b"tqtensor", close_on_exec)) < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


class _Window:
    """A segment's bytes, for NumPy to keep alive as long as any array or tensor views them."""

    def __init__(self, mapping: _Mapping, size: int) -> None:
        self.mapping = mapping
        data = mapping.address + ALIGNMENT, False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}

    def tensor(self) -> Tensor:
        return tensor_over(np.asarray(self))


class _Lease(_Window):
    forks = 0

    def __init__(self, mapping: _Mapping, size: int) -> None:
        self._forks = self.forks
        super().__init__(mapping, size)
        mapping.flags[_STATE] = _HELD

    def __del__(self, state: int = _STATE, free: int = _FREE) -> None:  # Globals may be gone at exit.
        # After a fork two processes hold this, and neither knows when the other is done.
        if self._forks == self.forks:
            self.mapping.flags[state] = free


class Segment:
    """The writer's side. Its file is sparse, and gets memory as far as it has been filled."""

    def __init__(self, capacity: int) -> None:
        self.descriptor = _nameless_file()
        self.close_descriptor = weakref.finalize(self, os.close, self.descriptor)
        self.close_descriptor.atexit = False
        os.fchmod(self.descriptor, 0o600)
        self.key, self.capacity = int.from_bytes(os.urandom(8)), capacity
        self.last_turn = self.last_taken = self.size = self._reserved = 0
        os.ftruncate(self.descriptor, capacity)
        self._mapping = _Mapping(self.descriptor, capacity)

    def is_free(self) -> bool:
        return self._mapping.flags[_STATE] == _FREE

    def is_held(self) -> bool:
        return self._mapping.flags[_STATE] == _HELD

    def claim(self, size: int) -> None:
        """Reserve the memory now: a write that found none would end the process with SIGBUS."""
        start, stop = self._reserved, -(-(ALIGNMENT + size) // mmap.PAGESIZE) * mmap.PAGESIZE
        if stop > start:
            if stop - start >= 1 << 24 and stop - start > _available_bytes():
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            os.posix_fallocate(self.descriptor, start, stop - start)
            populate_write = 23  # Much cheaper than a fault a page. Kernels before 5.14 just refuse it.
            _libc().madvise(self._mapping.address + start, stop - start, populate_write)
            self._reserved = stop
        self.size, self._mapping.flags[_STATE] = size, _SENT

    def tensor(self) -> Tensor:
        return _Window(self._mapping, self.size).tensor()

    def ticket(self) -> Ticket:
        return Ticket(self.key, os.getpid(), self.capacity, self.size)

    def give_back(self) -> None:
        """Free a segment whose ticket was never sent."""
        self._mapping.flags[_STATE] = _FREE

    def retire(self) -> None:
        self._mapping.flags[_RETIRED] = 1


def _available_bytes() -> float:
    """These files have no quota, so without asking, the kernel would kill a process to make room."""
    with open("/proc/meminfo", "rb") as file:
        sizes = dict(line.split()[:2] for line in file)
    return 1024 * (int(sizes.get(b"MemAvailable:", sys.maxsize)) + int(sizes.get(b"SwapFree:", 0)))


class _PerProcess:
    """State that a copy, or a forked child, starts afresh."""

    instances: ClassVar["weakref.WeakSet[_PerProcess]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.reset()
        self.instances.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a channel while this is held.
        self._entries: dict[int, Any] = {}


class Pool(_PerProcess):
    """A writer's segments. One that has not come back within `patience` turns is left to its reader."""

    _in_use: ClassVar["weakref.WeakValueDictionary[int, Pool]"] = weakref.WeakValueDictionary()
    _clock = itertools.count()

    def __init__(self, patience: int) -> None:
        super().__init__()
        self._patience, self._turn = patience, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._patience,)

    def next_turn(self) -> None:
        with self._lock:
            self._turn += 1
            while self._entries:
                oldest = next(iter(self._entries.values()))
                if oldest.last_turn >= self._turn - self._patience and len(self._entries) < _MAX_SEGMENTS:
                    break
                self._entries.pop(oldest.key).retire()

    def take(self, size: int) -> Segment:
        capacity = max(1 << (ALIGNMENT + size - 1).bit_length(), mmap.PAGESIZE)
        with self._lock:
            # The latest first: it is the warmest, and the ones that are not needed get old.
            free = (s for s in reversed(self._entries.values()) if s.capacity == capacity and s.is_free())
            try:
                recycled = next(free, None)
                segment: Segment = recycled or Segment(capacity)
                segment.claim(size)
            except OSError as error:
                raise OSError(
                    error.errno, f"cannot get {size} bytes of shared memory: {error.strerror}"
                ) from None
            segment.last_turn, segment.last_taken = self._turn, next(self._clock)
            self._entries.pop(segment.key, None)
            self._entries[segment.key] = segment
        if not recycled:
            self._in_use[id(self)] = self
            self._leave_oldest_to_readers()
        return segment

    @classmethod
    def _leave_oldest_to_readers(cls) -> None:
        """Keep batches that are never let go from using up this process's descriptors."""
        pools = [pool for reference in cls._in_use.valuerefs() if (pool := reference())]
        held = [
            (segment.last_taken, pool, segment)
            for pool in pools
            for segment in list(pool._entries.values())
            if segment.is_held() and segment.close_descriptor.alive
        ]
        for _, pool, segment in sorted(held)[: -_MAX_HELD - len(pools)]:
            with pool._lock:
                pool._entries.pop(segment.key, None)
                segment.retire()

    def close(self) -> None:
        self._in_use.pop(id(self), None)
        with self._lock:
            while self._entries:
                self._entries.popitem()[1].retire()


class Reader(_PerProcess):
    """Keeps segments mapped while their writer may send them again: a new mapping faults on every page."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, ()

    def open(self, ticket: Ticket, descriptor: int | None) -> Tensor:
        """The ticket's bytes, lent until nothing views them. A segment needs a descriptor the first time."""
        with self._lock:
            if ticket.key not in self._entries:
                if descriptor is None:
                    raise ConnectionError(f"process {ticket.writer} ended before its batch was read")
                self._prune()
                self._entries[ticket.key] = _Mapping(descriptor, ticket.capacity), ticket.writer
            mapping = self._entries[ticket.key][0]
        tensor = _Lease(mapping, ticket.size).tensor()
        return tensor if len(_Mapping.live) < MAX_MAPPINGS else tensor_over(tensor.numpy().copy())

    def prune(self) -> None:
        with self._lock:
            self._prune()

    def _prune(self) -> None:
        ended = {pid for pid in {pid for _, pid in self._entries.values()} if not _is_running(pid)}
        for key, (mapping, pid) in list(self._entries.items()):
            if pid in ended or (mapping.flags[_RETIRED] and mapping.flags[_STATE] != _SENT):
                del self._entries[key]


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def _count_fork() -> None:
    _Lease.forks += 1


def _reset_in_child() -> None:
    _count_fork()
    for instance in _PerProcess.instances:
        instance.reset()


if IS_SUPPORTED:
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_reset_in_child)
