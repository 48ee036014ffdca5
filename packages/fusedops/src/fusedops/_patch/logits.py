"""Logits that are computed only if something other than the cross-entropy reads them.

The model's own code reshapes, caps and widens them, and shifts the labels, as it always does. When it reaches
`F.cross_entropy`, that becomes `linear_cross_entropy`. To autograd and to the caller they are an ordinary
tensor. They hold a copy of the head's weight, since an optimizer may change it, or FSDP free it, before
they are read.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.linear_cross_entropy import linear_cross_entropy
from .._torch_private import (
    before_data_is_taken,
    forbid_raw_access,
    without_torch_dispatch,
    without_torch_function,
    wrapper_like,
)

aten = torch.ops.aten
_ALIASES = (aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default)
_SCALINGS = (aten.div.Tensor, aten.mul.Tensor)
_STEP_NODES = {
    f"{op}Backward0" for op in ("View", "UnsafeView", "Alias", "ToCopy", "Clone", "Div", "Mul", "Tanh")
}
# These read the memory without going through the dispatcher, or are how people get a tensor to keep.
_READERS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage),
    *(Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
    *(Tensor.detach, torch.detach, Tensor.data.__get__),  # type: ignore[attr-defined]
}
_EDGE = Tensor.output_nr.__get__  # type: ignore[attr-defined]  # `get_gradient_edge` reads it
# These change what the tensor itself points at.
_REBINDERS = {Tensor.data.__set__, Tensor.share_memory_}  # type: ignore[attr-defined]


def lazy_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear` in `dtype`, not yet computed."""
    before_data_is_taken(_give_memory)
    product = _Product(*(t if t is None else t.to(dtype, copy=True) for t in (x, weight, bias)))
    return _Linear.apply(product, *product.operands)


class _Watchers:
    """Who may want the gradient of some logits, which a fused loss would go round."""

    def __init__(self) -> None:
        self.have_asked = False
        self.tensors: list[weakref.ref[Tensor]] = []

    def __bool__(self) -> bool:
        return self.have_asked or any(
            t is not None and t.retains_grad for t in map(operator.call, self.tensors)
        )


class _Product:
    """The operands, with their history."""

    def __init__(self, x: Any, weight: Any, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias = self.operands = x, weight, bias
        self.watchers = _Watchers()


class _Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _evaluate(operands: Sequence[Any], steps: Sequence[_Step]) -> Tensor:
    with torch.autocast(operands[0].device.type, enabled=False):
        tensor = F.linear(*operands)
        for op, args, kwargs in steps:
            tensor = op(tensor, *args, **kwargs)
    return tensor


class _Values:
    """The elements that some lazy tensors view: the product after elementwise steps."""

    def __init__(self, product: _Product, steps: tuple[_Step, ...] = ()) -> None:
        self.product, self.steps = product, steps
        self.tensor: Tensor | None = None

    def compute(self) -> Tensor:
        if self.tensor is None:
            with torch.inference_mode(False), torch.no_grad():
                self.tensor = _evaluate(self.product.operands, self.steps)
        return self.tensor


class Logits(Tensor):
    _source: _Values
    _has_memory = False

    def __new__(cls, values: _Values, meta: Tensor) -> Logits:
        logits = wrapper_like(cls, meta, values.product.x.device)
        logits._source = values
        values.product.watchers.tensors.append(weakref.ref(logits))
        forbid_raw_access(logits)
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            if function is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if function in _READERS:
                return function(_plain(args[0]).detach(), *args[1:], **kwargs)
            if function is torch.autograd.grad:
                _watch(args[1])
            elif function == _EDGE or (
                function is Tensor.register_hook and not only_moves_tensors(*args[1:])
            ):
                _watch(args[:1])
            elif function in _REBINDERS:
                _give_memory(args[0])
            elif function in (Tensor.clone, torch.clone) and args and torch.is_grad_enabled():  # not DDP's
                args[0]._source.compute()
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if type(first) is cls and first._source.tensor is None and not torch.is_inference_mode_enabled():
            values = first._source
            if op in _ALIASES or _is_step(op, first, args[1:], kwargs):
                meta = torch.empty(first.shape, dtype=first.dtype, device="meta")
                meta = op(meta, *args[1:], **kwargs | ({"device": meta.device} if "device" in kwargs else {}))
                if op not in _ALIASES:
                    values = _Values(values.product, (*values.steps, _Step(op, args[1:], kwargs)))
                return cls(values, meta)
        kwargs = {name: _plain(value) for name, value in kwargs.items()}
        if type(first) is cls and torch.Tag.inplace_view in op.tags:
            _give_memory(first)
            others = _plain(args[1:])
            with without_torch_dispatch():
                return op(first, *others, **kwargs)
        return op(*_plain(args), **kwargs)


def _give_memory(tensor: Tensor) -> None:
    """Make lazy logits point at their values themselves, as an ordinary tensor does."""
    if type(tensor) is Logits and not tensor._has_memory:
        with torch.inference_mode(False), without_torch_function():
            values, tensor._has_memory = _plain(tensor), True
            tensor.data = values


def _is_step(op: Any, logits: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op is aten._to_copy.default:
        is_here = kwargs.get("device") in (None, logits.device) and not kwargs.get("pin_memory")
        return (
            is_here
            and kwargs.get("dtype", logits.dtype).is_floating_point
            and not kwargs.get("memory_format")
        )
    if op in _SCALINGS:
        return type(args[0]) in (int, float)
    return op in (aten.tanh.default, aten.clone.default) and not kwargs


def _plain(value: Any) -> Any:
    if type(value) is Logits and value._has_memory:
        with without_torch_dispatch(), without_torch_function():
            return value.detach()
    if type(value) is Logits:
        return value._source.compute().view(value.shape)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def only_moves_tensors(hook: Any = None) -> bool:
    """Whether a hook or a wrapper is FSDP's or that of Accelerate's `device_map`, which read no values."""
    module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return module.startswith(("torch.distributed.fsdp.", "accelerate.hooks"))


def _watch(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if type(tensor) is Logits:
            tensor._source.product.watchers.have_asked = True


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: _Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return Logits(_Values(product), x.new_empty((*x.shape[:-1], len(weight)), device="meta"))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), (_, *needs), rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        formulas: list[Callable[[], Tensor]] = [
            lambda: grad @ weight,
            lambda: rows.T @ x.flatten(0, -2),
            lambda: rows.sum(0),
        ]
        return None, *(formula() if need else None for formula, need in zip(formulas, needs, strict=True))


class _Junction(torch.autograd.Function):
    """A fused loss, whose gradient goes through the logits after all if someone is waiting for it there.

    Otherwise they get None, which still fires the hooks that FSDP has hung on them.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Logits, target: Tensor, options: dict[str, Any]) -> Tensor:
        product = logits._source.product
        ctx.save_for_backward(target, *product.operands)
        ctx.watchers, ctx.steps, ctx.options = product.watchers, logits._source.steps, options
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or not ctx.watchers:
            return grad, None, None, None
        (target, *operands), create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            logits = _evaluate(operands, ctx.steps).flatten(0, -2)
            loss = F.cross_entropy(logits, target, **ctx.options)
        return None, *torch.autograd.grad(loss, logits, grad, create_graph=create_graph), None, None


def _fused_loss(logits: Any, target: Tensor, **options: Any) -> Tensor | None:
    """None unless this is the plain or soft-capped product, with a class index for each row."""
    if type(logits) is not Logits or logits._source.tensor is not None or type(target) is not Tensor:
        return None
    product, softcap = logits._source.product, _softcap(logits._source.steps)
    known = {
        name: options.pop(name)
        for name in ("ignore_index", "reduction", "label_smoothing")
        if name in options
    }
    if product.watchers or softcap is None or any(value is not None for value in options.values()):
        return None
    if (
        logits.shape != (*target.shape, len(product.weight))
        or target.dim() != 1
        or target.dtype != torch.int64
    ):
        return None
    if logits.dtype != torch.float32 or (torch.is_grad_enabled() and not _has_plain_history(logits)):
        return None
    x, weight, bias = product.operands
    with torch.autocast(x.device.type, enabled=False):
        loss = linear_cross_entropy(
            x.flatten(0, -2), weight, target, bias=bias, softcap=softcap or None, **known
        )
    return _Junction.apply(loss, logits, target, known)


def _has_plain_history(logits: Tensor) -> bool:
    """Whether a gradient would come straight back to the product, past no `detach` and no one's Function."""
    node: Any = logits.grad_fn
    while node is not None and node.name() in _STEP_NODES:
        node = node.next_functions[0][0]
    return node is not None and node.name() == "_LinearBackward"


def _softcap(steps: tuple[_Step, ...]) -> float | None:
    """The cap, 0 if the steps change no value, or None if they compute anything else."""
    casts = [step.kwargs.get("dtype", torch.float32) for step in steps if step.op is aten._to_copy.default]
    arithmetic = [
        (op, args) for op, args, _ in steps if op not in (aten._to_copy.default, aten.clone.default)
    ]
    if any(dtype != torch.float32 for dtype in casts):
        return None
    if not arithmetic:
        return 0
    cap = arithmetic[0][1][:1]
    is_capped = arithmetic == [(aten.div.Tensor, cap), (aten.tanh.default, ()), (aten.mul.Tensor, cap)]
    return float(cap[0]) if is_capped and 0 < cap[0] < float("inf") else None
