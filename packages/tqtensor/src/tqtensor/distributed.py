"""Batches between the ranks of a `torch.distributed` group.

The receiver needs to know nothing beforehand: a batch travels as a small envelope and then one buffer. Ranks
are global, as in `torch.distributed`. Every function takes a `Packed` in place of a batch, and those that
receive return one with `packed=True`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._packed import Packed, as_packed, pack, unpack, unpack_to_repack
from ._regions import allocate_bytes
from ._rows import share_rows, take_rows

__all__ = ["broadcast", "gather", "recv", "scatter", "send"]

_CPU = torch.device("cpu")
_TAG = 0x7471  # keeps gloo from pairing these messages with the caller's own


def send(batch: object, dst: int, *, group: dist.ProcessGroup | None = None) -> None:
    """Send a batch to rank `dst`, which calls `recv`."""
    wire = _Wire(group, dst, is_peer=True)
    wire.send({dst: _Message(as_packed(batch))})


def recv(src: int, *, group: dist.ProcessGroup | None = None, packed: bool = False) -> Any:
    """Return the next batch that rank `src` sends."""
    return _Wire(group, src, is_peer=True).recv(src).open(src, packed)


def broadcast(
    batch: object = None, src: int = 0, *, group: dist.ProcessGroup | None = None, packed: bool = False
) -> Any:
    """Return rank `src`'s batch on every rank. What the other ranks pass is ignored."""
    wire = _Wire(group, src)

    def share(tensor: Tensor) -> None:
        dist.broadcast(tensor, src, group)

    if wire.rank != src:
        return wire.read(share).open(src, packed)
    [message] = _prepare(lambda: [as_packed(batch)], 1)
    for tensor in wire.frames(message):
        share(tensor)
    return message.open(src, packed)


def scatter(
    batch: object = None,
    src: int = 0,
    *,
    balance: Hashable | None = None,
    group: dist.ProcessGroup | None = None,
    packed: bool = False,
) -> Any:
    """Split rank `src`'s batch by rows, and return this rank's share.

    Args:
        batch: The batch, on `src`. Its rows are as for `Packed.select`.
        src: The rank that has it.
        balance: A field with a sequence in each row, such as "tokens". Ranks then get about the same total
            length, their rows still in order. By default they get consecutive rows, equally many within one.
        group: The ranks that take part.
        packed: Whether to return the share as a `Packed`.
    """
    wire = _Wire(group, src)
    if wire.rank != src:
        return wire.recv(src).open(src, packed)

    def split() -> list[Packed]:
        whole = unpack_to_repack(batch) if isinstance(batch, Packed) else batch
        return [pack(take_rows(whole, rows)) for rows in share_rows(whole, len(wire.ranks), balance)]

    messages = dict(zip(wire.ranks, _prepare(split, len(wire.ranks)), strict=True))
    own = messages.pop(src)
    wire.send(messages)
    return own.open(src, packed)


def gather(
    batch: object, dst: int = 0, *, group: dist.ProcessGroup | None = None, packed: bool = False
) -> list[Any] | None:
    """Return every rank's batch on rank `dst`, in the group's order, and None on the other ranks."""
    wire = _Wire(group, dst)
    [own] = _prepare(lambda: [as_packed(batch)], 1)
    if wire.rank != dst:
        wire.send({dst: own})
        own.check(wire.rank)
        return None
    messages = {rank: own if rank == dst else wire.recv(rank) for rank in wire.ranks}
    return [message.open(rank, packed) for rank, message in messages.items()]


class _Message(NamedTuple):
    """A batch, or the text of the error that kept a rank from sending one."""

    content: Packed
    failed: bool = False
    local_error: Exception | None = None

    def check(self, sender: int) -> None:
        if self.failed:
            raise self.local_error or RuntimeError(f"rank {sender} could not send: {unpack(self.content)}")

    def open(self, sender: int, packed: bool) -> Any:
        self.check(sender)
        return self.content if packed else unpack(self.content)


def _prepare(make: Callable[[], list[Packed]], count: int) -> list[_Message]:
    try:
        return [_Message(content) for content in make()]
    except Exception as error:  # the other ranks are waiting, and would hang if this one just raised
        return [_Message(pack(f"{type(error).__name__}: {error}"), True, error)] * count


class _Wire:
    """Carries messages over a group, on whichever device its back ends can serve."""

    def __init__(self, group: dist.ProcessGroup | None, other: int, is_peer: bool = False) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the group")
        self.group = group
        self.rank = dist.get_rank()
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        if other not in self.ranks:
            raise ValueError(f"rank {other} is not in the group, whose ranks are {self.ranks}")
        if is_peer and other == self.rank:
            raise ValueError(f"rank {other} cannot send to or receive from itself")
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def send(self, messages: dict[int, _Message]) -> None:
        frames = [(tensor, dst) for dst, message in messages.items() for tensor in self.frames(message)]
        for work in [dist.isend(tensor, dst, self.group, _TAG) for tensor, dst in frames]:
            assert work is not None
            work.wait()

    def recv(self, src: int) -> _Message:
        return self.read(lambda tensor: dist.recv(tensor, src, self.group, _TAG))

    def frames(self, message: _Message) -> list[Tensor]:
        buffer = message.content.buffer
        envelope = torch.tensor([len(buffer), buffer.is_cpu, message.failed], device=self._route(is_cpu=True))
        return [envelope, buffer.to(self._route(buffer.is_cpu))]

    def read(self, receive: Callable[[Tensor], object]) -> _Message:
        envelope = torch.empty(3, dtype=torch.int64, device=self._route(is_cpu=True))
        receive(envelope)
        size, is_cpu, failed = envelope.tolist()
        buffer = allocate_bytes(size, self._route(is_cpu))
        receive(buffer)
        return _Message(Packed(buffer.to(_CPU if is_cpu else _accelerator())), bool(failed))

    def _route(self, is_cpu: bool) -> torch.device:
        """Return the device that a buffer travels on: gloo sends only host memory, and NCCL none."""
        has_accelerator_backend = any(
            kind != "cpu" and name != "gloo" for kind, name in self.backends.items()
        )
        return _CPU if "cpu" in self.backends and (is_cpu or not has_accelerator_backend) else _accelerator()


def _accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(device.type, torch.accelerator.current_device_index()) if device else _CPU
