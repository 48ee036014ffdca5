"""How a packed batch travels over a process group: a small envelope, and then the buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._devices import CPU, current_accelerator
from ._packed import Packed, unpack
from ._regions import allocate_bytes

_TAG = 0x7471  # keeps gloo from pairing these messages with the caller's own


class Message(NamedTuple):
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


class Wire:
    """Carries messages over a group, on whichever device its back ends can serve."""

    def __init__(self, group: dist.ProcessGroup | None, other: int, is_peer: bool = False) -> None:
        if not dist.is_available():
            raise NotImplementedError(
                "tqtensor.distributed needs a torch that was built with torch.distributed"
            )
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

    def send(self, messages: dict[int, Message]) -> None:
        frames = [(tensor, dst) for dst, message in messages.items() for tensor in self.frames(message)]
        for work in [dist.isend(tensor, dst, self.group, _TAG) for tensor, dst in frames]:
            assert work is not None
            work.wait()

    def recv(self, src: int) -> Message:
        return self.read(lambda tensor: dist.recv(tensor, src, self.group, _TAG))

    def broadcast(self, message: Message | None, src: int) -> Message:
        if message is None:
            return self.read(lambda tensor: dist.broadcast(tensor, src, self.group))
        for tensor in self.frames(message):
            dist.broadcast(tensor, src, self.group)
        return message

    def all_equal(self, digest: bytes) -> bool:
        """Whether every rank passes the same bytes, whose number is a multiple of four."""
        own = torch.frombuffer(bytearray(digest), dtype=torch.int32).long()
        extremes = torch.stack([own, -own]).to(self.route(is_cpu=True))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return torch.equal(extremes[0], -extremes[1])

    def frames(self, message: Message) -> list[Tensor]:
        buffer = message.content.buffer
        envelope = torch.tensor([len(buffer), buffer.is_cpu, message.failed], device=self.route(is_cpu=True))
        return [envelope, buffer.to(self.route(buffer.is_cpu))]

    def read(self, receive: Callable[[Tensor], object]) -> Message:
        envelope = torch.empty(3, dtype=torch.int64, device=self.route(is_cpu=True))
        receive(envelope)
        size, is_cpu, failed = envelope.tolist()
        buffer = allocate_bytes(size, self.route(is_cpu))
        receive(buffer)
        return Message(Packed(buffer).to(CPU if is_cpu else current_accelerator()), bool(failed))

    def route(self, is_cpu: bool) -> torch.device:
        """Return the device that a buffer travels on: gloo sends only host memory, and NCCL none."""
        is_host_only = all(kind == "cpu" or name == "gloo" for kind, name in self.backends.items())
        return CPU if "cpu" in self.backends and (is_cpu or is_host_only) else current_accelerator()
