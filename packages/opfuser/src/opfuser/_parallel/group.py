"""The collectives of one process group. Sequences are split along the first dimension."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._private import with_real_tensors

Pending = Callable[[], Tensor]  # waits for a collective, and returns its result


class Group:
    """Made from a process group, a one-dimensional DeviceMesh, or None for all ranks."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("tensor parallelism needs torch.distributed.init_process_group first")
        self._mesh = group if isinstance(group, dist.device_mesh.DeviceMesh) else None
        if self._mesh is not None and self._mesh.ndim != 1:
            raise ValueError(f"expected a one-dimensional mesh, such as mesh['tp'], not {self._mesh}")
        self.group: Any = (group or dist.group.WORLD) if self._mesh is None else self._mesh.get_group()
        self._meshes = {} if self._mesh is None else {self._mesh.device_type: self._mesh}
        self.size, self.rank = dist.get_world_size(self.group), dist.get_rank(self.group)

    def __deepcopy__(self, memo: Any) -> "Group":
        return self

    def first_mesh(self, device: torch.device) -> Any:
        """For a new parameter: the caller's, if there is one."""
        if self._mesh is not None:
            return self._mesh
        if device.type == "meta":
            return self.mesh("cpu" if "cpu" in dist.get_backend_config(self.group) else "cuda")
        return self.mesh(device.type)

    def mesh(self, device_type: str) -> Any:
        if device_type not in self._meshes:
            with with_real_tensors():
                self._meshes[device_type] = dist.device_mesh.DeviceMesh.from_group(self.group, device_type)
        return self._meshes[device_type]

    def share_of(self, name: str, size: int) -> int:
        if size % self.size:
            raise ValueError(f"{name} is {size}, which does not divide among {self.size} ranks")
        return size // self.size

    def all_reduce(self, owned: Tensor) -> Pending:
        return _pending(dist.all_reduce(owned, group=self.group, async_op=True), owned)

    def all_gather(self, x: Tensor) -> Pending:
        _check_sequence(x)
        whole = x.new_empty((len(x) * self.size, *x.shape[1:]))
        return _pending(_all_gather(whole, x.contiguous(), self.group, async_op=True), whole)

    def reduce_scatter(self, x: Tensor) -> Pending:
        _check_sequence(x)
        part = x.new_empty((self.share_of("the first dimension", len(x)), *x.shape[1:]))
        return _pending(_reduce_scatter(part, x.contiguous(), group=self.group, async_op=True), part)

    def pair_halves(self, shard: Tensor, undo: bool) -> Tensor:
        """From this rank's rows of `[gate; value]` to its rows of each of the two, or back."""
        half = len(shard) // 2
        sent, received = [0] * self.size, [0] * self.size
        blocks = 2 * self.rank, 2 * self.rank + 1  # The whole has two for each rank, and deals them in turn.
        for block in blocks:
            sent[block % self.size] += half
        for block in self.rank, self.size + self.rank:
            received[block // 2] += half
        swap = blocks[0] % self.size > blocks[1] % self.size  # The middle rank of an odd number.
        source = (shard.roll(half, 0) if swap and not undo else shard).contiguous()
        result = torch.empty_like(source)
        dist.all_to_all_single(result, source, *((sent, received) if undo else (received, sent)), self.group)
        return result.roll(half, 0) if swap and undo else result


def _all_gather(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def _reduce_scatter(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


def _check_sequence(x: Tensor) -> None:
    if x.ndim == 0:
        raise ValueError("a tensor without dimensions cannot be split among ranks")


def _pending(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait
