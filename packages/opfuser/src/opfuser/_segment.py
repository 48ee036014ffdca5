"""A run of basic operations that becomes one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._node import Invocation, Pipeline
from ._plan import Plan
from ._registry import registered
from ._steps import new_context
from ._wiring import Wiring
from .op import BasicOperation


class Segment:
    def __init__(self, ops: Sequence[BasicOperation], recompute: str) -> None:
        self._ops = ops
        self._recompute = recompute
        self._plans: dict[int, Plan] = {}
        self.wiring = Wiring(ops)

    def __call__(
        self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Sequence[dict[str, Any]]
    ) -> Sequence[Tensor]:
        # Looked up on every call: FSDP2, functional_call and load_state_dict all replace parameters.
        parameters = [op.parameter_tensors() for op in self._ops]
        input_trained = x.requires_grad and torch.is_grad_enabled()
        first_trained = 0 if input_trained else self._first_trained(parameters, extra_inputs)
        plan = self._plan(first_trained)
        contexts = [
            new_context(tensors, input_trained or position > first_trained, position >= plan.backward_start)
            for position, tensors in enumerate(parameters)
        ]
        call = Invocation(self._ops, self.wiring, plan, contexts, kwargs, self._recompute)
        outputs = Pipeline.apply(call, x, *extra_inputs, *(p for tensors in parameters for p in tensors))
        return outputs[: 1 + len(self.wiring.outputs)]

    def _first_trained(self, parameters: Sequence[Sequence[Tensor]], extra_inputs: Sequence[Tensor]) -> int:
        if not torch.is_grad_enabled():
            return len(self._ops)
        trained = {
            wire for wire, extra in zip(self.wiring.inputs, extra_inputs, strict=True) if extra.requires_grad
        }
        for position, tensors in enumerate(parameters):
            if any(p.requires_grad for p in tensors) or trained.intersection(self.wiring.reads[position]):
                return position
        return len(self._ops)

    def _plan(self, first_trained: int) -> Plan:
        plan = self._plans.get(first_trained)
        if plan is None or plan.fusions is not registered():
            plan = self._plans[first_trained] = Plan(self._ops, first_trained, registered())
        return plan
