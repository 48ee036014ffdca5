"""What a parallel Linear means for the modules around it.

The answers are noted on the modules, so that they hold when a hook or FSDP makes one run by itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from .._layout import Call, Item, has_own_forward
from .._ops.activation import Activation
from .._ops.linear import BasicLinear, Bias
from .._ops.loss import CrossEntropy
from .._ops.norm import Norm
from .._ops.quantize import Quantize
from .._ops.simple import ConstantScale, Dropout, Identity, Reshape
from .._ops.weighted import Weighted
from .._private import members
from ..op import BasicOperation, FusibleOperation
from .replicas import sum_gradients
from .split import Split, unknown_pairing

_ELEMENTWISE = (Bias, Activation, ConstantScale, Dropout, Identity, Quantize, nn.Identity)
_NORMS = (Norm, nn.LayerNorm, nn.RMSNorm)


def inform_neighbours(items: Sequence[Item | nn.Module]) -> None:
    ops = list(_flattened(items))
    for position, op in enumerate(ops):
        if not (linears := _split_linears(op)):
            continue
        splits = [linear.split for linear in linears]
        if all(split.mode == "column" for split in splits) and not _has_collective(op):
            _inform_consumers(ops[position:], linears[-1])
        # A plain module is taken to run the Linears that it holds in their order.
        first = next((split for split in splits if split.mode != "row"), None)
        last = next((split for split in reversed(splits) if split.mode != "column"), None)
        for split, outside in (first, ops[:position][::-1]), (last, ops[position + 1 :]):
            if split is not None and split.splits_sequence:
                _inform_replicas(outside, split)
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
    for position, op in enumerate(ops[1:], 1):
        if isinstance(op, BasicLinear) or _communicates(op):
            return
        if isinstance(op, nn.GLU) or (isinstance(op, Activation) and op.gated):
            _pair_gates(ops[:position], op)
            width //= 2
        elif isinstance(op, Dropout):
            sum_gradients(op.owner, group)
        elif _mistakes_share_for_row(ops[:position], op, width):
            raise ValueError(
                f"{type(_owner(op)).__name__} needs whole rows, but follows a column-parallel Linear. "
                "If it is a norm of each head, put a Reshape before it"
            )
        else:
            for norm in _norms_of_heads(ops[:position], op, width):
                sum_gradients(norm, group)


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
    is_meant = getattr(op, "sequence_group", None) or any(
        isinstance(b, Reshape | nn.Unflatten) for b in before
    )
    return isinstance(op, _NORMS) and _size(op) == width and not is_meant


def _norms_of_heads(before: Sequence[Any], op: nn.Module, width: int) -> list[nn.Module]:
    if isinstance(op, Norm):
        return [op.owner] if _size(op) <= width else []
    plain = [module for module in (*before[1:], op) if not isinstance(module, BasicOperation)]
    if any(parameter.ndim > 1 for module in plain for parameter in module.parameters()):
        return []  # That may be a row-parallel layer of the user's own, after which rows are whole.
    return [norm for norm in _holds(op, _NORMS) if _size(norm) <= width]


def _size(norm: nn.Module) -> int:
    return math.prod(getattr(norm, "normalized_shape", ()))


def _inform_replicas(ops: Sequence[Any], split: Split) -> None:
    """`ops` lead away from a sequence-parallel Linear, on the side where the sequence is split."""
    for op in ops:
        if _communicates(op):
            return
        sum_gradients(_owner(op), split.group)
