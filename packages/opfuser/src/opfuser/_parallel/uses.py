"""Sum gradients where only the autograd graph of a module's call shows that they are partial.

A module's own code decides which parameters lie between its column and its row Linear, and a reentrant
checkpoint reads parameters again after the call has ended.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._ops.linear import Bias
from .._private import checkpointed_function, next_sequence_nr, sequence_nr, set_checkpointed_function
from .group import Group
from .parameters import is_distributed, summed_copy


class Gradient(IntEnum):
    """What one rank has of it. Where paths meet, the highest counts."""

    UNKNOWN = 0  # An output may be whole, or a share that is only returned besides, as attention weights are.
    PARTIAL = 1
    WHOLE = 2


class Region(NamedTuple):
    """The nodes that one call made."""

    group: Group
    first: int  # the number of the first
    arguments: Any
    by_tokens: bool  # whether all gradients are partial, and not only those between a column and a row


def sum_uses(region: Region, output: Any, of_output: Gradient) -> list[Gradient]:
    """Returns what reaches the arguments that are leaves."""
    arguments, of_arguments = set(map(id, _tensors(region.arguments))), []
    for node, index, leaf, gradient in _uses(region, [x.grad_fn for x in _tensors(output)], of_output):
        if leaf is None:
            _follow_checkpoint(region, node, gradient)
        elif id(leaf) in arguments:
            of_arguments.append(gradient)
        elif _needs_sum(leaf, gradient) and ("summed", index) not in node.metadata:
            node.metadata["summed", index] = True  # Calls can be nested.
            node.register_hook(partial(_sum_one, region.group, index))
    return of_arguments


def _needs_sum(leaf: Tensor | None, gradient: Gradient) -> bool:
    return gradient is Gradient.PARTIAL and isinstance(leaf, nn.Parameter) and not is_distributed(leaf)


def _sum_one(group: Group, index: int, grads: Sequence[Any], _: Any) -> tuple[Any, ...] | None:
    if grads[index] is None:
        return None
    return (*grads[:index], summed_copy(grads[index], group)(), *grads[index + 1 :])


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif is_dataclass(value):
        yield from _tensors([getattr(value, name, None) for name in value.__dataclass_fields__])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _uses(region: Region, ends: Sequence[Any], of_ends: Gradient) -> Iterator[tuple[Any, int, Any, Gradient]]:
    """Each edge to a leaf as (node, index, leaf, gradient). A reentrant checkpoint comes with no leaf.

    Nodes are taken latest first, so that every path to one is known before it is passed.
    """
    found: dict[Any, Gradient] = {}
    pending: list[tuple[int, int, Any]] = []

    def reach(node: Any, gradient: Gradient) -> None:
        if node is None or hasattr(node, "summed_over") or sequence_nr(node) < region.first:
            return
        if node not in found:
            heapq.heappush(pending, (-sequence_nr(node), len(found), node))
        found[node] = max(gradient, found.get(node, gradient))

    for node in ends:
        reach(node, of_ends)
    while pending:
        node = heapq.heappop(pending)[2]
        if checkpointed_function(node) is not None:
            yield node, 0, None, found[node]
        gradients = _of_inputs(node, found[node], region.by_tokens)
        for index, ((source, _), gradient) in enumerate(zip(node.next_functions, gradients, strict=True)):
            if hasattr(source, "variable"):
                yield node, index, source.variable, gradient
            else:
                reach(source, gradient)


def _of_inputs(node: Any, of_output: Gradient, by_tokens: bool) -> list[Gradient]:
    """Going backward, a row makes gradients partial, and a column or a collective makes them whole."""
    if not hasattr(node, "is_pipeline"):
        return [of_output] * len(node.next_functions)
    gradient = of_output
    of_parameters: list[Gradient] = []
    for op, count in reversed(node.call.parameters_by_op()):
        of_parameters[:0] = [Gradient.WHOLE if op.communicates else gradient] * count
        if op.communicates and not by_tokens and not isinstance(op, Bias):
            is_row = getattr(getattr(op, "parallel", None), "mode", None) == "row"
            gradient = Gradient.PARTIAL if is_row else Gradient.WHOLE
    extras = len(node.next_functions) - len(of_parameters) - 1
    return [gradient, *[of_output] * extras, *of_parameters]


def _follow_checkpoint(region: Region, node: Any, gradient: Gradient) -> None:
    """Until it is repeated, a checkpoint is taken to pass a gradient on as it came."""
    sources = [source for source, _ in node.next_functions]
    matters = not region.by_tokens and any(
        _needs_sum(leaf, found) for *_, leaf, found in _uses(region, sources, Gradient.PARTIAL)
    )
    function = checkpointed_function(node)
    set_checkpointed_function(
        node, partial(_repeat, function, region._replace(arguments=()), gradient, matters)
    )


def _repeat(
    function: Any, region: Region, gradient: Gradient, matters: bool, /, *args: Any, **kwargs: Any
) -> Any:
    region = region._replace(first=next_sequence_nr(), arguments=(args, kwargs))
    output = function(*args, **kwargs)
    of_inputs = max(sum_uses(region, output, gradient), default=gradient)
    if matters and (of_inputs is Gradient.PARTIAL) != (gradient is Gradient.PARTIAL):
        raise RuntimeError(
            "cannot tell which gradients to sum when a reentrant checkpoint holds only one of a column and a "
            "row Linear: pass use_reentrant=False, or checkpoint both"
        )
    return output
