"""A queue of batches between the processes of one host."""

import contextlib
import math
import os
import queue
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from io import FileIO
from multiprocessing import reduction
from typing import Any, Self

import torch

from ._devices import current_accelerator
from ._encode import encode
from ._packed import Packed, as_packed, unpack
from ._segments import IS_SUPPORTED, Pool, Reader, Segment, Ticket

if sys.platform == "linux":
    import fcntl
    import termios

MAX_CAPACITY = 256
_MESSAGE = struct.Struct("QQQQ?")  # a ticket, and whether the batch was on the CPU
_DESCRIPTOR = struct.Struct("i")
# How often a waiting call looks up: for a wake-up that a killed process took along, and for `close`.
_RECHECK_SECONDS = 0.05


class Channel:
    """Carries batches from any number of producers to any number of consumers, through shared memory.

    Pass it to `multiprocessing.Process` as an argument, under any start method. It needs Linux.

    Args:
        capacity: How many batches may wait, from 1 to 256. Producers that put at the same instant can
            each add one more.

    >>> with Channel() as channel:
    ...     channel.put({"ids": torch.arange(3)})
    ...     channel.get()
    {'ids': tensor([0, 1, 2])}
    """

    # The socket's messages are atomic, and each carries a descriptor of its segment. So the kernel keeps a
    # batch alive after its producer, delivers it whole and once, and counts the backlog.

    def __init__(self, capacity: int = 8) -> None:
        if not IS_SUPPORTED:
            raise NotImplementedError(f"tqtensor.Channel needs Linux's memfd and sockets, not {sys.platform}")
        if type(capacity) is not int or not 1 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"capacity must be an integer from 1 to {MAX_CAPACITY}, not {capacity!r}")
        inlet, outlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        inlet.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._open(capacity, outlet.detach(), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), inlet.detach())

    def _open(self, capacity: int, outlet: int, bell: int, inlet: int) -> None:
        self.capacity, self._pid = capacity, os.getpid()
        self._pool, self._reader = Pool(patience=capacity + 32), Reader()
        self._outlet, self._inlet = _socket(outlet), _socket(inlet)
        self._bell = FileIO(bell, "r+")  # rung when there is room
        os.set_inheritable(bell, False)

    def put(self, batch: object, timeout: float | None = None) -> None:
        """Copy a batch or a `Packed` into the channel. The caller may change it as soon as this returns.

        Raises:
            queue.Full: If there is no room within `timeout` seconds. Nothing was sent.
            OSError: If there is not enough memory. Nothing was sent.
        """
        deadline = _deadline(timeout)
        self._wait_for_room(deadline)
        segment, is_cpu = self._write(batch)
        message = _MESSAGE.pack(*segment.ticket(), is_cpu)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(segment.descriptor)
        try:
            while True:
                backlog = self._wait_for_room(deadline)
                with contextlib.suppress(BlockingIOError):
                    self._inlet.sendmsg([message], [rights])
                    break
                self._wait_for_bell(deadline)
        except queue.Full:
            segment.give_back()
            raise
        if backlog + 1 < self.capacity:
            self._ring()  # One wake-up may have stood for several.

    def get(self, timeout: float | None = None, *, packed: bool = False) -> Any:
        """Return the oldest batch, as views of shared memory that stay valid for as long as they live.

        Raises:
            queue.Empty: If none arrives within `timeout` seconds.
        """
        received: list[Any] = []
        descriptor = None
        try:
            self._receive(received, timeout)
            descriptor = _descriptor_in(received)
            self._ring()
            if descriptor is None:
                raise OSError("a batch was lost, because this process ran out of file descriptors")
            *ticket, is_cpu = _MESSAGE.unpack(received[0][0])
            batch = Packed(self._reader.open(Ticket(*ticket), descriptor))
        finally:
            # A KeyboardInterrupt may come before the descriptor is known. Left open, it would pin the memory.
            if descriptor is not None or (descriptor := _descriptor_in(received)) is not None:
                os.close(descriptor)
        batch = batch if is_cpu else batch.to(current_accelerator())
        return batch if packed else unpack(batch)

    def close(self) -> None:
        """End this process's use of the channel. Other processes go on, and no batch is affected."""
        for end in self._outlet, self._inlet, self._bell:
            end.close()
        self._pool.close()
        self._reader.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_bell"):
            self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        self._check_open()
        return self.capacity, [
            reduction.DupFd(end.fileno()) for end in (self._outlet, self._bell, self._inlet)
        ]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._open(state[0], *(duplicate.detach() for duplicate in state[1]))

    def _write(self, batch: object) -> tuple[Segment, bool]:
        taken: list[tuple[Segment, bool]] = []

        def allocate(size: int, device: torch.device) -> torch.Tensor:
            taken.append((self._pool.take(size), device.type == "cpu"))
            return taken[0][0].tensor()

        self._pool.next_turn()
        with _one_thread() if os.getpid() != self._pid else contextlib.nullcontext():
            if isinstance(batch, Packed):
                buffer = as_packed(batch).buffer
                allocate(len(buffer), buffer.device).copy_(buffer)
            else:
                encode(batch, allocate)
        return taken[0]

    def _receive(self, received: list[Any], timeout: float | None) -> None:
        """Add the next result of `recvmsg` to `received`.

        Signal handlers run between bytecodes. `map` leaves none between getting a descriptor and using it.
        """
        deadline, space = _deadline(timeout), socket.CMSG_SPACE(_DESCRIPTOR.size)
        while True:
            self._check_open()
            # A descriptor that finds no place is dropped with its batch. Better to fail here, before that.
            os.close(*map(os.dup, [self._outlet.fileno()]))
            try:
                received += map(self._outlet.recvmsg, [_MESSAGE.size], [space], [socket.MSG_CMSG_CLOEXEC])
                return
            except BlockingIOError:
                if not _wait(self._outlet, deadline):
                    self._reader.prune()
                if time.monotonic() >= deadline and not self._backlog():
                    raise queue.Empty(f"no batch arrived within {timeout} seconds") from None

    def _wait_for_room(self, deadline: float) -> int:
        """Return the backlog."""
        self._check_open()
        while (backlog := self._backlog()) >= self.capacity:
            self._wait_for_bell(deadline)
        return backlog

    def _wait_for_bell(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise queue.Full(f"the channel still holds its {self.capacity} batches")
        _wait(self._bell, deadline)
        self._check_open()
        self._bell.read(8)

    def _ring(self) -> None:
        with contextlib.suppress(ValueError):  # Another thread has closed it, but this call succeeded.
            os.eventfd_write(self._bell.fileno(), 1)

    def _backlog(self) -> int:
        waiting = fcntl.ioctl(self._outlet, termios.FIONREAD, bytes(_DESCRIPTOR.size))
        return int.from_bytes(waiting, sys.byteorder) // _MESSAGE.size

    def _check_open(self) -> None:
        if self._outlet.fileno() < 0:
            raise ValueError("the channel is closed")


def _socket(descriptor: int) -> socket.socket:
    end = socket.socket(fileno=descriptor)
    end.setblocking(False)
    end.set_inheritable(False)
    return end


def _descriptor_in(received: list[Any]) -> int | None:
    rights = received[0][1] if received else None
    return _DESCRIPTOR.unpack(rights[0][2])[0] if rights else None


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
    return math.inf if timeout is None else time.monotonic() + timeout


def _wait(file: socket.socket | FileIO, deadline: float) -> bool:
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(1000 * max(min(deadline - time.monotonic(), _RECHECK_SECONDS), 0)))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A forked child has its parent's thread pool without the threads, and a parallel copy would hang."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
