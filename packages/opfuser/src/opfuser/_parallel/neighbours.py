"""What a parallel Linear means for the modules around it.

The answers are noted on the modules, so that they hold when a hook or FSDP makes one run by itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._layout import Call, Item, has_own_forward
from .._ops.activation import Activation
from .._ops.collectives import AllGather
from .._ops.linear import BasicLinear, Bias
from .._ops.loss import CrossEntropy
from .._ops.norm import Norm
from .._ops.quantize import Quantize
from .._ops.simple import ConstantScale, Dropout, Identity, Reshape
from .._ops.weighted import Weighted
from .._private import members
from ..op import BasicOperation, FusibleOperation
from .parameters import is_distributed
from .replicas import has_summing_hooks, sum_gradients, sum_gradients_before_rows
from .split import Split, unknown_pairing

_ELEMENTWISE = (Bias, Activation, ConstantScale, Dropout, Identity, Quantize, nn.Identity)


def inform_neighbours(items: Sequence[Item | nn.Module]) -> None:
    ops = list(_flattened(items))
    for position, op in enumerate(ops):
        if not (linears := _split_linears(op)):
            continue
        splits = [linear.split for linear in linears]
        modes = {split.mode for split in splits}
        if modes == {"column"} and not _has_collective(op):
            _inform_consumers(ops[position:], linears[-1])
        elif modes >= {"column", "row"}:
            sum_gradients_before_rows(op, splits[0].group, precedes_row=False)
        # A plain module is taken to run the Linears that it holds in their order.
        first = next((split for split in splits if split.mode != "row"), None)
        last = next((split for split in reversed(splits) if split.mode != "column"), None)
        if first is not None and first.splits_sequence:
            _inform_replicas(ops[:position][::-1], first)
        if last is not None and last.splits_sequence:
            _inform_gathered(_inform_replicas(ops[position + 1 :], last))
        if all(split.splits_sequence for split in splits):
            sum_gradients(_owner(op), splits[0].group)


def _flattened(items: Sequence[Any]) -> Iterator[Any]:
    """Basic operations, and the modules that are more than a list of them."""
    for item in items:
        module = item.module if isinstance(item, Call) else item
        if isinstance(module, BasicOperation):
            yield module
        elif isinstance(module, FusibleOperation) and not has_own_forward(module, FusibleOperation):
            for part in module.parts():
                yield from _flattened(part)
        elif not has_own_forward(module, nn.Sequential) and _holds(module, FusibleOperation):
            yield from _flattened(members(module))
        else:
            yield module


def _owner(op: nn.Module) -> nn.Module:
    return op.owner if isinstance(op, BasicOperation) else op


def _holds(op: nn.Module, kind: Any) -> list[Any]:
    return [module for module in _owner(op).modules() if isinstance(module, kind)]


def _split_linears(op: nn.Module) -> list[Any]:
    return [] if isinstance(op, Bias) else [linear for linear in _holds(op, Weighted) if linear.split]


def _has_collective(op: nn.Module) -> bool:
    """Whether it holds an operation, other than a Linear, that exchanges tensors."""
    return any(
        part.communicates and not isinstance(part, BasicLinear | Bias) for part in _holds(op, BasicOperation)
    )


def _communicates(op: nn.Module) -> bool:
    return _has_collective(op) or any(linear.parallel for linear in _split_linears(op))


def _keeps_features(ops: Sequence[Any]) -> bool:
    """Whether the column that starts `ops` has each of its features still in its place at their end."""
    # A module around the Linear may add something that does not follow its pairing.
    return isinstance(ops[0], BasicLinear) and all(
        isinstance(op, _ELEMENTWISE) or getattr(op, "is_skip_end", False) for op in ops[1:]
    )


def _inform_consumers(ops: Sequence[Any], linear: Any) -> None:
    """`ops` start with the column-parallel `linear`, or a module around it."""
    group = linear.parallel.group
    width = linear.out_features // group.size
    end = next((position for position in range(1, len(ops)) if _communicates(ops[position])), len(ops))
    has_row = end < len(ops) and [row.split.mode for row in _split_linears(ops[end])][:1] == ["row"]
    if has_row:
        sum_gradients_before_rows(_owner(ops[0]), group, precedes_row=True)
        sum_gradients_before_rows(_owner(ops[end]), group, precedes_row=False)
    for position, op in enumerate(ops[1:end], 1):
        replicas = _replicas(op)
        if not has_row and any(p.ndim > 1 for p in replicas):
            return  # That may be a row-parallel layer of the user's own, after which rows are whole.
        if isinstance(op, nn.GLU) or (isinstance(op, Activation) and op.gated):
            _pair_gates(ops[:position], op)
            width //= 2
        elif _mistakes_share_for_row(ops[:position], op, width):
            raise ValueError(
                f"{type(_owner(op)).__name__} needs whole rows, but follows a column-parallel Linear. If it "
                "works on each head, put a Reshape before it. Parameters that are shards must be DTensors"
            )
        elif not has_row and any(p.numel() > width for p in replicas):
            return  # The user's code has joined the shares.
        elif replicas or _holds(op, Dropout):
            sum_gradients(_owner(op), group)


def _replicas(op: nn.Module) -> list[Tensor]:
    """Its parameters, unless it is a parallel operation."""
    return [] if getattr(op, "communicates", False) else list(_owner(op).parameters())


def _pair_gates(before: Sequence[Any], activation: nn.Module) -> None:
    if all(column.gated is not None for column in _split_linears(before[0])):
        return
    if not _keeps_features(before) or getattr(activation, "dim", -1) != -1:
        raise unknown_pairing(type(activation).__name__)
    for producer in before:
        if isinstance(producer, BasicLinear | Bias):
            vars(producer.owner)["gated"] = True


def _mistakes_share_for_row(before: Sequence[Any], op: nn.Module, width: int) -> bool:
    if isinstance(op, Norm | CrossEntropy) and _keeps_features(before):
        return True
    is_meant = getattr(op, "sequence_group", None) or has_summing_hooks(op)
    if is_meant or any(isinstance(other, Reshape | nn.Unflatten) for other in before):
        return False
    sizes = [p.numel() for p in _replicas(op) if p.ndim == 1 and not is_distributed(p)]
    return width > 1 and width in [*sizes, math.prod(getattr(op, "normalized_shape", ()))]


def _inform_replicas(ops: Sequence[Any], split: Split) -> Sequence[Any]:
    """`ops` lead away from a sequence-parallel Linear, on the side where the sequence is split.

    Returns those from the next exchange on.
    """
    for position, op in enumerate(ops):
        if _communicates(op):
            return ops[position:]
        sum_gradients(_owner(op), split.group)
    return ()


def _inform_gathered(ops: Sequence[Any]) -> None:
    """An AllGather's gradient is that of the sum of the ranks' losses, so those after it must be too.

    Before another exchange, the members are a parallel pair of the user's own.
    """
    if ops and isinstance(ops[0], AllGather) and not any(map(_communicates, ops[1:])):
        for op in filter(_replicas, ops[1:]):
            sum_gradients(_owner(op), ops[0].group)
