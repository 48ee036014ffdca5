"""Run a list of modules as few autograd nodes as they allow."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, TypeVar

from torch import Tensor, nn

from ._layout import Call, Item, lay_out, lay_out_inside
from ._modes import _is_graph_capturing
from ._registry import register_backward_fusion, register_forward_backward_fusion, register_forward_fusion
from ._segment import Segment
from ._traced import run_traced
from ._wiring import Wiring
from .op import BasicOperation, FusibleOperation

__all__ = [
    "OperationFuser",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]

T = TypeVar("T")
Kwargs = tuple[dict[str, Any], ...]

RECOMPUTE_MODES = ("cheap", "none")
DEFAULT_RECOMPUTE = "cheap"


def check_recompute(recompute: str) -> None:
    if recompute not in RECOMPUTE_MODES:
        raise ValueError(f"recompute must be one of {RECOMPUTE_MODES}, not {recompute!r}")


def _split_tuple(items: tuple[T, ...], index: int) -> tuple[tuple[T, ...], tuple[T, ...]]:
    return items[:index], items[index:]


class OperationFuser:
    """A pipeline that is not a module: it runs `ops` in order and owns none of them.

    Args:
        ops: Operations. A plain module, or an operation with a hook, splits the pipeline in two.
        recompute: As for `Sequential`.
    """

    def __init__(self, ops: Iterable[nn.Module], *, recompute: str = DEFAULT_RECOMPUTE) -> None:
        check_recompute(recompute)
        self._ops = list(ops)
        for op in self._ops:
            if not isinstance(op, nn.Module):
                raise TypeError(f"OperationFuser takes modules, not {type(op).__name__}")
        self._recompute = recompute
        self._runner = Runner()

    def __call__(
        self, input: Tensor, *extra_inputs: Tensor, basic_op_kwargs: Sequence[dict[str, Any]] | None = None
    ) -> Any:
        """Return the output, or `(output, *extra_outputs)`. `basic_op_kwargs` has a dict per basic op."""
        items = lay_out(self._ops, self._recompute)
        return self._runner.run(items, self._recompute, input, extra_inputs, basic_op_kwargs)


class _Stage:
    """Items that run in one go: a segment, a module call, or one traced operation."""

    def __init__(self, items: Sequence[Any], segment: Segment | None = None) -> None:
        self.items, self.segment = items, segment
        self.wiring = Wiring(items) if segment is None else segment.wiring

    def __call__(self, x: Any, extra_inputs: Sequence[Tensor], kwargs: Kwargs) -> Sequence[Any]:
        first = self.items[0]
        if isinstance(first, Call):
            result = first.module(x, *extra_inputs, **kwargs[0])
            return result if first.num_extra_outputs else (result,)
        for tensor in (x, *extra_inputs):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"a pipeline's inputs must be tensors, not {type(tensor).__name__}")
        if self.segment is None:
            return run_traced(first, x, extra_inputs, kwargs[0])
        return self.segment(x, extra_inputs, kwargs)


class Runner:
    """Runs layouts, and keeps the stages of the last one with their plans."""

    def __init__(self) -> None:
        self._cached: tuple[list[Item], str, list[_Stage]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, ()  # Copies and pickles plan afresh.

    def run_module(
        self, module: FusibleOperation, x: Tensor, extra_inputs: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> Any:
        if kwargs and not isinstance(module, BasicOperation):
            raise TypeError(f"{type(module).__name__} takes no keyword arguments, but got {list(kwargs)}")
        recompute = module.recompute or DEFAULT_RECOMPUTE
        items = lay_out_inside(module, recompute)
        return self.run(items, recompute, x, extra_inputs, [kwargs] if kwargs else None)

    def run(
        self,
        items: list[Item],
        recompute: str,
        x: Tensor,
        extra_inputs: tuple[Tensor, ...],
        item_kwargs: Sequence[dict[str, Any]] | None,
    ) -> Any:
        expected = sum([item.num_extra_inputs for item in items if not item.is_skip_end])
        if len(extra_inputs) != expected:
            raise ValueError(f"the pipeline takes {expected} extra inputs, but got {len(extra_inputs)}")
        kwargs: Kwargs = tuple([{} for _ in items] if item_kwargs is None else item_kwargs)
        if len(kwargs) != len(items):
            raise ValueError(f"basic_op_kwargs needs {len(items)} entries, but has {len(kwargs)}")

        skips: list[Tensor] = []  # Of the Residuals that span several stages, innermost last.
        extra_outputs: list[Tensor] = []
        for stage in self._stages(items, recompute):
            stage_kwargs, kwargs = _split_tuple(kwargs, len(stage.items))
            stage_inputs = []
            for wire in stage.wiring.inputs:
                if wire in stage.wiring.skips:
                    stage_inputs.append(skips.pop())
                else:
                    (tensor,), extra_inputs = _split_tuple(extra_inputs, 1)
                    stage_inputs.append(tensor)
            x, *stage_outputs = stage(x, stage_inputs, stage_kwargs)
            for wire, tensor in zip(stage.wiring.outputs, stage_outputs, strict=True):
                (skips if wire in stage.wiring.skips else extra_outputs).append(tensor)
        return (x, *extra_outputs) if extra_outputs else x

    def _stages(self, items: list[Item], recompute: str) -> list[_Stage]:
        if _is_graph_capturing():
            return [_Stage([item]) for item in items]
        cached = self._cached
        if cached is None or cached[:2] != (items, recompute):
            cached = self._cached = (items, recompute, _group(items, recompute))
        return cached[2]


def _group(items: list[Item], recompute: str) -> list[_Stage]:
    check_recompute(recompute)
    stages = []
    for fusible, group in groupby(items, lambda item: isinstance(item, BasicOperation)):
        run: list[Any] = list(group)
        stages += [_Stage(run, Segment(run, recompute))] if fusible else [_Stage([call]) for call in run]
    return stages
