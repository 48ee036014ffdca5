"""A run of basic operations that becomes one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._fp8 import scope
from ._fp8.scope import Quantizers
from ._node import Invocation
from ._parallel.parameters import with_summed_gradients
from ._plan import Plan
from ._registry import Fusions
from ._steps import has_preparations, new_context, run_preparations
from ._wiring import Wiring
from .op import BasicOperation

Kwargs = Sequence[dict[str, Any]]
Parameters = Sequence[Sequence[Tensor]]


class Segment:
    def __init__(self, ops: Sequence[BasicOperation], fusions: Fusions, recomputes: bool) -> None:
        self.items, self.wiring = ops, Wiring(ops)
        self._fusions, self._recomputes = fusions, recomputes
        self._preparing = [op for op in ops if has_preparations(op)]
        self._quantizing = [item for item in enumerate(ops) if any(map(item[1].num_quantizers, scope.MODES))]
        self._plans: dict[int, Plan] = {}

    def __call__(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Kwargs) -> Sequence[Tensor]:
        return self.invocation(x, extra_inputs, self.parameters(), self.quantizers(x), kwargs).run(
            x, extra_inputs
        )

    def parameters(self) -> Parameters:
        """Looked up on every call: FSDP2, functional_call and load_state_dict all replace parameters."""
        for op in self._preparing:
            run_preparations(op, torch.is_grad_enabled())
        return [
            op.parameter_tensors()
            if op.sequence_group is None
            else with_summed_gradients(op.parameter_tensors(), op.sequence_group)
            for op in self.items
        ]

    def quantizers(self, x: Tensor) -> dict[int, Quantizers]:
        """By the operation's position, and empty without FP8."""
        if not scope.is_needed():
            return {}
        found = {position: scope.quantizers_for(op, x.device) for position, op in self._quantizing}
        return {position: quantizers for position, quantizers in found.items() if quantizers is not None}

    def invocation(
        self,
        x: Tensor,
        extra_inputs: Sequence[Tensor],
        parameters: Parameters,
        quantizers: dict[int, Quantizers],
        kwargs: Kwargs,
    ) -> Invocation:
        input_trained = x.requires_grad and torch.is_grad_enabled()
        first = 0 if input_trained else self.first_trained(parameters, extra_inputs)
        if (plan := self._plans.get(first)) is None:
            plan = self._plans[first] = Plan(self.items, first, self._fusions)
        start, checked = plan.backward_start, plan.has_users_code
        contexts = [
            new_context(tensors, input_trained or position > first, position >= start, checked)
            for position, tensors in enumerate(parameters)
        ]
        for position in quantizers:
            contexts[position].quantizers = quantizers[position]
        return Invocation(self.items, self.wiring, plan, contexts, kwargs, self._recomputes, bool(quantizers))

    def first_trained(self, parameters: Parameters, extra_inputs: Sequence[Tensor]) -> int:
        """The position of the first operation with a parameter or extra input that needs a gradient."""
        if not torch.is_grad_enabled():
            return len(self.items)
        trained = {
            wire for wire, extra in zip(self.wiring.inputs, extra_inputs, strict=True) if extra.requires_grad
        }
        for position, tensors in enumerate(parameters):
            if any(p.requires_grad for p in tensors) or trained.intersection(self.wiring.reads[position]):
                return position
        return len(self.items)
