"""Decide what runs in each direction for a run of basic operations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ._registry import FusionFunction, Fusions, encloses_skip, skips_communication
from ._steps import basic_ops_of, is_built_in
from .op import BasicOperation, FusedOperation, FusibleOperation


class Step(NamedTuple):
    """An operation, and the positions of the basic operations that it stands for."""

    op: FusibleOperation
    start: int
    stop: int
    is_users: bool  # Only a user's code has its results checked.
    owns_gradient: bool = False


class Plan:
    """The steps of both passes. It depends on no shape, dtype or device.

    Args:
        ops: The basic operations.
        first_trained: The position of the first one that a gradient has to reach.
        fusions: The fusions to try.
    """

    def __init__(self, ops: Sequence[BasicOperation], first_trained: int, fusions: Fusions) -> None:
        self.fusions = fusions
        joint = jointly_fused(ops, fusions)
        trained = [step for step in joint if step.stop > first_trained]
        self.backward_start = trained[0].start if trained else len(ops)

        forward = _fuse([step.op for step in joint], fusions.forward)
        backward = _fuse([step.op for step in trained], fusions.backward)
        self.forward = _steps(_implementing("fuser_forward", forward), 0)
        self.backward = _owning(_steps(_implementing("fuser_backward", backward), self.backward_start))
        # Second derivatives enter between any two operations, so they cannot use backward fusions.
        self.unfused_backward = trained
        self.opaque = [step.op for step in trained if not step.op.transparent]
        self.reads_modules = not all(step.op.transparent for step in self.backward)
        self.has_users_code = any(step.is_users for step in (*self.forward, *self.backward, *trained))
        # The gradient of an unused output is None, which among ops with extra outputs only ours can take.
        self.needs_zeros = any(
            s.is_users and any(op.num_extra_outputs for op in ops[s.start : s.stop]) for s in trained
        )
        # What a joint fusion saves is its own business, so nothing can be recomputed from it.
        self.recomputable = {
            step.start for step in trained if isinstance(step.op, BasicOperation) and step.op.recomputable
        }


def jointly_fused(ops: Sequence[BasicOperation], fusions: Fusions) -> list[Step]:
    return _steps(_fuse(ops, fusions.joint), 0)


def _fuse(ops: Sequence[FusibleOperation], functions: Sequence[FusionFunction]) -> list[FusibleOperation]:
    ops = list(ops)
    expected = _flatten(ops)
    for function in functions:
        ops = list(function(ops) or ())
        valid = all(isinstance(op, (BasicOperation, FusedOperation)) for op in ops)
        if not valid or _flatten(ops) != expected:
            raise RuntimeError(f"the fusion {function!r} must return the operations it was given, in order")
        if any(encloses_skip(basic_ops_of(op)) for op in ops):
            raise RuntimeError(f"the fusion {function!r} must not cover both ends of a Residual")
        ops = [part for op in ops for part in _unless_parallel(op)]
    return ops


def _unless_parallel(op: FusibleOperation) -> Sequence[FusibleOperation]:
    return basic_ops_of(op) if skips_communication(op, basic_ops_of(op)) else [op]


def _flatten(ops: Sequence[FusibleOperation]) -> list[BasicOperation]:
    return [basic for op in ops for basic in basic_ops_of(op)]


def _implementing(method: str, ops: Sequence[FusibleOperation]) -> list[FusibleOperation]:
    """Take apart the fused operations that lack `method`."""
    missing = getattr(FusedOperation, method)
    return [
        part for op in ops for part in (basic_ops_of(op) if getattr(type(op), method) is missing else [op])
    ]


def _steps(ops: Sequence[FusibleOperation], start: int) -> list[Step]:
    steps = []
    for op in ops:
        members = basic_ops_of(op)
        is_users = not all(map(is_built_in, (op, *members)))
        steps.append(Step(op, start, start + len(members), is_users))
        start = steps[-1].stop
    return steps


def _owning(steps: list[Step]) -> list[Step]:
    owning = [step._replace(owns_gradient=later.op.makes_new_gradient) for step, later in pairwise(steps)]
    return owning + steps[-1:]
