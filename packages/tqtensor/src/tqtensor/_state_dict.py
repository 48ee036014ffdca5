"""One rank's weights, written into the other ranks' own tensors."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._bits import bits
from ._overlap import Placement, first_conflict, overlapping
from ._packed import pack
from ._private import copy_each
from ._readable import PLAIN, has_no_address
from ._regions import allocate_bytes
from ._wire import Message, Wire

# From this size on, a message of its own costs a tensor less than two copies through a bucket.
_DIRECT_BYTES = 1 << 20


class _Manifest(NamedTuple):
    """What a rank has, by sorted key."""

    keys: list[str]
    types: list[str]
    first_alias: list[int]  # the first key that names the very same elements
    overlaps: list[list[Placement]]  # other tensors that may share elements
    is_cpu: bool
    bucket_bytes: int
    problem: str


def broadcast_state_dict(
    state_dict: Mapping[str, Tensor],
    src: int = 0,
    *,
    bucket_bytes: int = 64 << 20,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Overwrite the tensors of every rank's `state_dict`, in place, with those of rank `src`.

    Args:
        state_dict: On every rank, such as `model.state_dict()`. Order, strides and devices may differ.
        src: The rank that has the values.
        bucket_bytes: The largest message, and the most extra memory. That of `src` counts.
        group: The ranks that take part.

    Raises:
        ValueError: On every rank and before anything is written, if keys, shapes or dtypes differ.
    """
    wire = Wire(group, src)
    tensors, manifest = _describe(state_dict, bucket_bytes, is_written=wire.rank != src)
    digest = hashlib.blake2b(repr(manifest).encode(errors="replace"), digest_size=16).digest()
    if not wire.all_equal(digest):
        manifest = _reconcile(wire, src, tensors, manifest)
    if manifest.problem:
        raise ValueError(f"broadcast_state_dict: {manifest.problem}")

    distinct = [tensor for index, tensor in enumerate(tensors) if manifest.first_alias[index] == index]
    with torch.inference_mode():  # which may write to parameters and to inference tensors alike
        _transfer(wire, src, distinct, wire.route(manifest.is_cpu), manifest.bucket_bytes)
    if wire.rank != src:
        torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])


def _describe(state_dict: Any, bucket_bytes: int, is_written: bool) -> tuple[list[Tensor], _Manifest]:
    """A problem is reported and not raised, since the other ranks are waiting."""
    if problem := _find_problem(state_dict, bucket_bytes, is_written):
        return [], _Manifest([], [], [], [], True, 0, problem)
    keys = sorted(state_dict)
    tensors = [state_dict[key] for key in keys]
    types = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in tensors]
    seen: dict[Any, int] = {}
    first_alias = [
        seen.setdefault((t.data_ptr(), t.device, t.stride(), t.is_conj(), t.is_neg(), types[index]), index)
        for index, t in enumerate(tensors)
    ]
    overlaps = overlapping({index: tensors[index] for index in set(first_alias)})
    is_cpu = all(tensor.is_cpu for tensor in tensors)
    return tensors, _Manifest(keys, types, first_alias, overlaps, is_cpu, bucket_bytes, "")


def _find_problem(state_dict: Any, bucket_bytes: int, is_written: bool) -> str:
    if not isinstance(state_dict, Mapping):
        return f"expected a state dict, not a {type(state_dict).__name__}"
    if type(bucket_bytes) is not int or bucket_bytes < 16:
        return f"bucket_bytes must be an integer of at least 16, not {bucket_bytes!r}"
    for key, value in state_dict.items():
        if type(key) is not str:
            return f"the key {key!r} is not a string"
        if type(value) not in PLAIN:
            remedy = ": pass its full_tensor() or to_local()" if hasattr(value, "to_local") else ""
            return f"{key!r} is a {type(value).__name__} and not a plain tensor{remedy}"
        if value.layout is not torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return f"{key!r} is sparse, nested, quantized or on the meta device"
        if has_no_address(value):
            return f"the memory of {key!r} has been freed"
        if is_written and not value.is_contiguous() and _is_expanded(value):
            return f"{key!r} is expanded, so its elements cannot be written"
    return ""


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _reconcile(wire: Wire, src: int, tensors: list[Tensor], own: _Manifest) -> _Manifest:
    """Rank `src` looks at every manifest, and tells all ranks the one to follow."""
    if wire.rank != src:
        wire.send({src: Message(pack(tuple(own)))})
        return _Manifest(*wire.broadcast(None, src).open(src, packed=False))
    others = {
        rank: _Manifest(*wire.recv(rank).open(rank, packed=False)) for rank in wire.ranks if rank != src
    }
    problems = [f"on rank {rank}, {m.problem}" for rank, m in ({src: own} | others).items() if m.problem]
    if not problems:
        problems = [
            f"rank {rank} {text}" for rank, m in others.items() if (text := _difference(own, m, tensors))
        ]
    if problems:
        verdict = own._replace(problem="; ".join(problems[:4]))
    else:  # A tensor goes once only if its keys are tied on every rank.
        seen: dict[tuple[int, ...], int] = {}
        ties = zip(own.first_alias, *(manifest.first_alias for manifest in others.values()), strict=True)
        verdict = own._replace(first_alias=[seen.setdefault(tie, index) for index, tie in enumerate(ties)])
    wire.broadcast(Message(pack(tuple(verdict))), src)
    return verdict


def _difference(source: _Manifest, other: _Manifest, tensors: list[Tensor]) -> str:
    if missing := sorted(set(source.keys) - set(other.keys)):
        return f"lacks {_some(missing)}"
    if extra := sorted(set(other.keys) - set(source.keys)):
        return f"has {_some(extra)}, which the source lacks"
    for key, expected, found in zip(source.keys, source.types, other.types, strict=True):
        if expected != found:
            return f"has {key!r} as {found}, and the source has {expected}"
    for index, first in enumerate(other.first_alias):
        if source.first_alias[index] != source.first_alias[first]:
            pairs = zip(*(_pieces(tensors[i], source.bucket_bytes // 2) for i in (index, first)), strict=True)
            if not all(torch.equal(bits(a), bits(b).to(a.device)) for a, b in pairs):
                return f"ties {source.keys[index]!r} to {source.keys[first]!r}, which differ on the source"
    for placements in other.overlaps:
        if placements not in source.overlaps and (at := first_conflict(placements, tensors)) is not None:
            return f"shares memory between {source.keys[at]!r} and another key, which differ on the source"
    return ""


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def _pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` bytes. They follow from the shape alone, so every rank cuts alike."""
    if tensor.nbytes <= limit or tensor.ndim == 0:
        yield tensor
    elif (rows := limit // (tensor.nbytes // len(tensor))) or tensor.ndim == 1:
        yield from tensor.split(max(rows, 1))
    else:
        for row in tensor:
            yield from _pieces(row, limit)


def _messages(tensors: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Groups of one dtype, so that every member is aligned, and of at most `limit` bytes."""
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for piece in (piece for tensor in tensors if tensor.numel() for piece in _pieces(tensor, limit)):
        dtype, size = piece.dtype, piece.nbytes
        if size >= _DIRECT_BYTES:
            yield [piece]
            continue
        if sizes[dtype] + size > min(limit, 8 * _DIRECT_BYTES):  # A bucket that stays in cache is faster.
            yield groups.pop(dtype)
            sizes[dtype] = 0
        groups[dtype].append(piece)
        sizes[dtype] += size
    yield from groups.values()


def _transfer(wire: Wire, src: int, tensors: list[Tensor], device: torch.device, limit: int) -> None:
    def can_travel_itself(piece: Tensor) -> bool:
        return piece.device == device and piece.is_contiguous() and not (piece.is_conj() or piece.is_neg())

    messages = [(m, len(m) > 1 or not can_travel_itself(m[0])) for m in _messages(tensors, limit)]
    sizes = [sum(piece.nbytes for piece in pieces) for pieces, is_staged in messages if is_staged]
    bucket, pending = allocate_bytes(max(sizes, default=0), device), []
    for pieces, is_staged in messages:
        if not is_staged:
            pending.append(dist.broadcast(bits(pieces[0]), src, wire.group, async_op=True))
            continue
        counts = [piece.numel() for piece in pieces]
        raw = bucket[: sum(counts) * pieces[0].itemsize]
        slots = list(map(Tensor.view_as, raw.view(pieces[0].dtype).split_with_sizes(counts), pieces))
        if wire.rank == src:
            copy_each(slots, pieces)
        dist.broadcast(raw, src, wire.group)
        if wire.rank != src:
            copy_each(pieces, slots)
    for work in pending:
        work.wait()
