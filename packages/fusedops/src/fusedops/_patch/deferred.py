"""Values that are computed only when something needs their elements, by one kernel if they have a known form.

Their sums, products, casts, norms and activations only build an expression. Anything else computes it first.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._ops.activation import glu
from .._ops.mul_add import mul_add
from .._torch_private import share_storage, version_of
from .strides import is_row_major


class Expressions:
    """Those of one call of a block. They have to be computed before anything writes to their operands."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Deferred]] = []

    def start(self, value: Any) -> Any:
        is_activation = type(value) is Tensor and _is_operand(value) and value.dim() > 1
        return Deferred(self, "tensor", None, (value,), value.shape, value.dtype) if is_activation else value

    def add(self, expression: Deferred) -> None:
        self._references.append(weakref.ref(expression))

    def compute_all(self) -> None:
        computed(self._waiting())

    def compute_readers_of(self, arguments: Any) -> None:
        for expression in self._waiting():
            if any(share_storage(a, b) for a in _tensors(expression) for b in _tensors(arguments)):
                computed(expression)

    def _waiting(self) -> list[Deferred]:
        """The last comes first, so that it can still fuse with its parts."""
        alive = [reference() for reference in reversed(self._references)]
        return [each for each in alive if each is not None and each._function is not None]


class Deferred:
    """`function(*operands)`, not computed until something needs its elements."""

    def __init__(
        self,
        pending: Expressions,
        kind: str,
        function: Callable[..., Tensor] | None,
        operands: tuple[Any, ...],
        shape: torch.Size,
        dtype: torch.dtype,
        formula: Any = None,
    ) -> None:
        self._pending, self._kind, self._function = pending, kind, function
        self._operands, self._formula = operands, formula
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.device: torch.device = operands[0].device
        self.is_cpu = self.device.type == "cpu"
        if function is not None:
            self._versions = {tensor: version_of(tensor) for tensor in _tensors(operands)}
            pending.add(self)

    def _settle(self, tensor: Tensor) -> Tensor:
        self._kind, self._function, self._operands, self._versions = "tensor", None, (tensor,), {}
        return tensor

    def _tensor(self) -> Tensor:
        if self._function is None:
            return self._operands[0]
        if any(t in self._versions and version_of(t) != self._versions[t] for t in _tensors(self)):
            raise RuntimeError(
                "a child of a patched block wrote in place to a tensor that it was not given, and that the "
                "block had yet to read: have it write to a copy, or call fusedops.unpatch on that block"
            )
        # A cast at the end only chooses the dtype that the kernel rounds to.
        expression = self._operands[0] if self._kind == "cast" else self
        for fuse in _modulated_norm, _gated_sum, _gated_activation:
            if (fused := fuse(expression, self.dtype)) is not None:
                return self._settle(fused)
        return self._settle(self._function(*map(computed, self._operands)))

    def _cast(self, dtype: torch.dtype) -> Deferred:
        if dtype == self.dtype:
            return self
        return Deferred(self._pending, "cast", lambda x: x.to(dtype), (self,), self.shape, dtype)

    def float(self) -> Deferred:
        return self._cast(torch.float32)

    def type_as(self, other: Any) -> Any:
        is_cast = other.dtype.is_floating_point and other.device == self.device
        return self._cast(other.dtype) if is_cast else self._tensor().type_as(computed(other))

    def __add__(self, other: Any) -> Any:
        return _binary("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return _binary("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._tensor(), name)
        if callable(found):
            return lambda *args, **kwargs: self._call(name, found, args, kwargs)
        return found

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.add, Tensor.mul) and len(args) == 2 and not kwargs:  # a tensor on the left
            return _binary(function.__name__, *args)
        first = next(value for value in _leaves((args, kwargs)) if type(value) is cls)
        return first._call(function.__name__, function, args, kwargs or {})

    def _call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_in_place = name.strip("_") in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place or "out" in kwargs or kwargs.get("inplace"):
            self._pending.compute_all()
        return function(*computed(args), **computed(kwargs))


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


# Python looks for these on the class, and never asks `__getattr__`.
_READERS = "getitem len iter neg sub rsub truediv rtruediv pow matmul rmatmul eq ne lt le gt ge"
_WRITERS = ("setitem", "iadd", "isub", "imul", "itruediv")
for _name in (*_READERS.split(), *_WRITERS):
    setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))


def computed(value: Any) -> Any:
    if type(value) is Deferred:
        return value._tensor()
    if type(value) in (tuple, list):
        return type(value)(map(computed, value))
    return {key: computed(item) for key, item in value.items()} if type(value) is dict else value


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _tensors(value: Any) -> Iterator[Tensor]:
    """Those in the arguments of a call, or those that an expression has yet to read."""
    for leaf in _leaves(value):
        if type(leaf) is Deferred:
            yield from _tensors(leaf._operands)
        elif isinstance(leaf, Tensor):
            yield leaf


def _is_operand(x: Any) -> bool:
    """With others, a kernel's result could have other strides than PyTorch's."""
    return type(x) in (Tensor, nn.Parameter) and x.is_floating_point() and is_row_major(x) and x.dim() > 0


def _binary(kind: str, a: Any, b: Any) -> Any:
    function = getattr(operator, kind)
    if not all(type(x) is Deferred or _is_operand(x) for x in (a, b)):
        return function(computed(a), computed(b))
    shape = a.shape if a.shape == b.shape else torch.Size(np.broadcast_shapes(a.shape, b.shape))
    pending = (a if type(a) is Deferred else b)._pending
    return Deferred(pending, kind, function, (a, b), shape, torch.promote_types(a.dtype, b.dtype))


def _is(value: Any, kind: str) -> bool:
    return type(value) is Deferred and value._kind == kind


def _unwidened(value: Any) -> Any:
    """Kernels compute in float32 anyway, so a cast that loses nothing can go."""
    while _is(value, "cast") and value.dtype.itemsize > value._operands[0].dtype.itemsize:
        value = value._operands[0]
    return value


def _beside(value: Any, kind: str, inner_kind: str) -> tuple[Any, Any]:
    """If `value` is a sum or product, with a full-size operand of `inner_kind`: that, and the other."""
    for inner, other in (value._operands, value._operands[::-1]) if _is(value, kind) else ():
        if _is(inner, inner_kind) and inner.shape == value.shape:
            return inner, other
    return None, None


def _sum_parts(value: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """`(residual, x, gate)` if `value` is `residual + x [* gate]` and `residual` has `dtype`."""
    if not _is(value, "add"):
        return None
    product, residual = _beside(value, "add", "mul")
    residual, *terms = map(_unwidened, value._operands if product is None else (residual, *product._operands))
    if residual.shape != value.shape or residual.dtype != dtype:
        return None
    x, *gate = sorted(terms, key=lambda term: term.shape != value.shape)
    return computed(residual), computed(x), computed(gate[0]) if gate else None


def _modulated_norm(value: Any, dtype: torch.dtype) -> Tensor | None:
    """`norm(x) * gain + shift` or `norm(x)`, where `x` may be a sum that has not been computed either."""
    product, shift = _beside(value, "add", "mul")
    norm, gain = (value, None) if product is None else _beside(product, "mul", "norm")
    if not _is(norm, "norm") or (x := _unwidened(norm._operands[0])).dtype != dtype:
        return None
    gain, shift = computed(gain), computed(shift)
    if (parts := _sum_parts(x._operands[0] if _is(x, "cast") else x, dtype)) is None:
        return norm._formula(computed(x), gain, shift)
    normalized, total = norm._formula.of_sum(*parts, gain, shift)
    x._settle(total)
    return normalized


def _gated_sum(value: Any, dtype: torch.dtype) -> Tensor | None:
    if _beside(value, "add", "mul")[0] is None or (parts := _sum_parts(value, dtype)) is None:
        return None
    return mul_add(*parts)  # type: ignore[arg-type]


def _gated_activation(value: Any, dtype: torch.dtype) -> Tensor | None:
    activation, up = _beside(value, "mul", "activation")
    if activation is None or activation.dtype != dtype:
        return None
    return glu(computed(activation._operands[0]), computed(up), act=activation._formula)
