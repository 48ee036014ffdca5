"""What `explain` prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._backends import backend
from .._runtime.kernel import Kernel
from .trace import Trace


def lines(trace: Trace, a: tuple[Any, ...]) -> Iterator[str]:
    for fused, args in zip(trace.kernels, trace.arguments(a), strict=True):
        operands, numbers = args[: len(fused.graph.operands)], args[len(fused.graph.operands) :]
        names = {backend(tensor) for tensor in operands}
        yield f"{trace.name} runs on {'torch' if 'torch' in names else names.pop()}"
        operands = tuple(t.detach().to("meta").requires_grad_(t.requires_grad) for t in operands)
        yield f"  forward: {_traffic(fused.forward, (*operands, *numbers))}"
        # With no operand that requires a gradient, this describes a call in which all do.
        wanted = tuple(t.requires_grad or not any(t.requires_grad for t in operands) for t in operands)
        needs = fused.needs(wanted, (True,) * len(fused.graph.outputs))
        if any(needs):
            grads = fused.forward.empty((*operands, *numbers))
            yield f"  backward: {_traffic(fused.backward, (*grads, *operands, *numbers, needs))}"
            kept = [t for t, is_read in zip(operands, fused.kept(needs)[0], strict=True) if is_read]
            yield f"  kept for backward: {len(kept)} of the {len(operands)} operands, {_size(kept)}"
    if trace.opaque:
        yield f"It is traced at each call, since {trace.opaque} could change unseen."


def _traffic(kernel: Kernel, args: tuple[Any, ...]) -> str:
    named, rows = kernel.describe(args)
    program = kernel.program(named, rows)
    sweeps = [sweep for sweep in program.sweeps() if sweep.domain]
    steps = [
        [program.steps[i].args[0] for i in s.reductions] + [each.step for each in s.stores] for s in sweeps
    ]
    passes = len({program.steps[each[0]].level for each in steps}) or 1
    read, written = _size([named[name] for name in program.inputs]), _size(kernel.empty(args))
    return f"{passes} pass{'es' * (passes > 1)} over each row, reads {read}, writes {written}"


def _size(tensors: list[Tensor]) -> str:
    return f"{sum(tensor.nbytes for tensor in tensors):,} bytes"
