"""Spells a traced formula out by its rules, and takes gradients back through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .expression import Value, in_order, spread
from .rules import ACROSS_COLUMNS, RULES
from .sums import row_sum


class Tape:
    """Args:
    outputs: The traced formula.
    leaf: Gives the value for a node that has no operands.
    """

    def __init__(self, outputs: Sequence[Value], leaf: Callable[[Value], Value] = lambda node: node) -> None:
        self._outputs, self._nodes = outputs, list(in_order(outputs))
        self._is_elementwise = not any(node.op in ACROSS_COLUMNS for node in self._nodes)
        self._backs = {}
        values: dict[Value, Value] = {}
        for node in self._nodes:
            if node.args:
                value, self._backs[node] = RULES[node.op](*(values[arg] for arg in node.args), *node.attr)
                values[node] = _spanning(value, node.domain)
            else:
                values[node] = leaf(node)
        self.values = [values[output] for output in outputs]

    def gradients(self, given: Sequence[Value | None], *, unsummed: bool = False) -> dict[Value, Value]:
        """The gradients of the loads, before sums over the rows that they were broadcast to.

        With `unsummed`, that is left for the columns too, so that any dimension can serve as the row.
        """
        assert self._is_elementwise or not unsummed
        grads: dict[Value, Value] = {}

        def give(node: Value, grad: Value | None) -> None:
            if grad is not None and (node.args or node.op == "load"):
                grad = _spanning(grad, node.domain) if node.domain or unsummed else row_sum(grad)
                grads[node] = grads[node] + grad if node in grads else grad

        for output, grad in zip(self._outputs, given, strict=True):
            give(output, grad)
        for node in reversed(self._nodes):
            if node.args and node in grads:
                for arg, grad in zip(node.args, self._backs[node](grads.pop(node)), strict=False):
                    give(arg, grad)
        return grads


def _spanning(value: Value, domain: str | None) -> Value:
    return spread(value, domain) if domain else value
