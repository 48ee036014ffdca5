"""PyTorch's elementwise functions on traced tensors, under their own names and with their arguments."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from .expression import Value, as_value
from .rows import FLOATS
from .rules import UNARY
from .symbol import Number, Traced, broadcast, node, plain, refusal

_EXACT_INTEGERS = 2**24
_KEEP_INTEGERS = ("add", "sub", "mul", "power", "neg", "abs", "choice", "relu", "sign")
_TRUE, _FALSE = (node(op, as_value(0.0), as_value(0.0)) for op in ("le", "lt"))


def as_float(operand: Any, like: Traced) -> Value:
    if isinstance(operand, Traced):
        is_bool = operand.dtype == torch.bool
        return node("where", operand.value, as_value(1.0), as_value(0.0)) if is_bool else operand.value
    if not isinstance(operand, numbers.Real):
        raise refusal(f"{operand!r} is neither a tensor argument nor a real number")
    return like.recording.number(operand)


def _as_bool(operand: Any, like: Traced) -> Value:
    if not isinstance(operand, Traced):
        return _TRUE if operand else _FALSE
    if operand.dtype == torch.bool:
        return operand.value
    return node("where", node("eq", operand.value, as_value(0.0)), _FALSE, _TRUE)


def _aligned(*operands: Any) -> tuple[Traced, list[Any]]:
    """A tensor with the shape that they broadcast to, and the operands with their rows in step."""
    tensors = [operand for operand in operands if isinstance(operand, Traced)]
    sizes = functools.reduce(broadcast, (tensor.sizes for tensor in tensors))
    rows = {tensor.row if tensor.row_dims > 1 else tensor.row_dims for tensor in tensors if tensor.sizes}
    if rows == {0, 1}:  # One has a number a row, so the others' last dimension counts rows too.
        operands = tuple(
            x.but().unsqueezed(len(x.sizes)).but(sizes=x.sizes, row_dims=0)
            if isinstance(x, Traced) and x.row_dims
            else x
            for x in operands
        )
    elif len(rows) > 1:
        raise refusal("flatten a row of pairs or halves before broadcasting it")
    row_dims = min((tensor.row_dims for tensor in tensors if tensor.sizes), default=0)
    return tensors[0].but(sizes=sizes, row_dims=row_dims), list(operands)


def _result_type(*operands: Any) -> torch.dtype:
    """As in PyTorch: of the highest kind present, tensors with dimensions decide, then those without."""
    ranked: dict[tuple[int, int], torch.dtype] = {}
    for operand in operands:
        if isinstance(operand, Traced):
            dtype, say = operand.dtype, 1 + bool(operand.sizes)
        elif isinstance(operand, numbers.Integral):
            dtype, say = torch.bool if isinstance(operand, bool) else torch.int64, 0
        else:
            dtype, say = torch.get_default_dtype(), 0
        rank = 2 if dtype.is_floating_point else dtype != torch.bool, say
        ranked[rank] = torch.promote_types(ranked.get(rank, dtype), dtype)
    return ranked[max(ranked)]


def pointwise(op: str, *operands: Any, attr: tuple[Any, ...] = ()) -> Traced:
    dtype = _result_type(*operands)
    if not dtype.is_floating_point and op not in _KEEP_INTEGERS:
        dtype = torch.get_default_dtype()
    result, aligned = _aligned(*operands)
    values = [as_float(x, result) for x in aligned]
    if dtype.is_floating_point:
        return result.but(value=node(op, *values, attr=attr), dtype=dtype)
    return _valued(result, saturated(node(op, *map(saturated, values), attr=attr)), dtype)


def saturated(integer: Value) -> Value:
    """Integers are held as floats. One that is too large to be exact becomes infinite, and so shows."""
    is_exact = node("lt", node("abs", integer), as_value(_EXACT_INTEGERS))
    return node("where", is_exact, integer, node("mul", integer, as_value(math.inf)))


def from_float(value: Value, dtype: torch.dtype) -> Value:
    """The inverse of `as_float`."""
    return node("lt", as_value(0.0), value) if dtype == torch.bool else value


def _valued(like: Traced, value: Value, dtype: torch.dtype) -> Traced:
    return like.but(value=from_float(value, dtype), dtype=dtype)


def cast(x: Traced, dtype: torch.dtype | None) -> Traced:
    if dtype in (None, x.dtype):
        return x
    if dtype == torch.bool:
        return x.but(value=_as_bool(x, x), dtype=dtype)
    if dtype not in FLOATS and (x.dtype in FLOATS or dtype not in (torch.int64, torch.int32)):
        raise refusal(f"a cast from {x.dtype} to {dtype} is not fused")
    value = as_float(x, x)
    is_narrowing = dtype.itemsize == 2 or x.dtype == torch.float64
    if is_narrowing and x.dtype != torch.bool:
        value = node("cast", value, attr=(str(dtype).removeprefix("torch."),))
    return x.but(value=value, dtype=dtype)


def _compare(op: str, a: Any, b: Any) -> Traced:
    dtype = _result_type(a, b)
    if dtype.is_floating_point:
        # PyTorch rounds a number to the tensor's dtype before it compares.
        a, b = (x if isinstance(x, Traced) else _rounded(x, a if x is b else b, dtype) for x in (a, b))
    elif all(_may_be_large(x) for x in (a, b)):
        raise refusal(f"integers are compared only with a number below {_EXACT_INTEGERS}")
    result, aligned = _aligned(a, b)
    return result.but(value=node(op, *(as_float(x, result) for x in aligned)), dtype=torch.bool)


def _rounded(number: Any, like: Traced, dtype: torch.dtype) -> Traced:
    exact = like.but(value=as_float(number, like), dtype=torch.float32, sizes=(), row_dims=0)
    return cast(exact, dtype) if dtype.itemsize == 2 else exact


def _may_be_large(x: Any) -> bool:
    return x.dtype != torch.bool if isinstance(x, Traced) else abs(x) >= _EXACT_INTEGERS


def _logical(combine: Callable[..., Value], *, bitwise: bool = False) -> Callable[..., Traced]:
    def function(*operands: Any) -> Traced:
        if bitwise and _result_type(*operands) != torch.bool:
            raise refusal("bitwise operations are fused only for torch.bool")
        result, aligned = _aligned(*operands)
        return result.but(value=combine(*(_as_bool(x, result) for x in aligned)), dtype=torch.bool)

    return function


_LOGIC: dict[str, Callable[..., Value]] = {
    "not": lambda a: node("where", a, _FALSE, _TRUE),
    "and": lambda a, b: node("where", a, b, _FALSE),
    "or": lambda a, b: node("where", a, _TRUE, b),
    "xor": lambda a, b: node("where", a, node("where", b, _FALSE, _TRUE), b),
}
_not = _logical(_LOGIC["not"])


def where(condition: Traced, input: Any, other: Any) -> Traced:
    if condition.dtype != torch.bool:
        raise refusal(f"a condition must be of torch.bool, not of {condition.dtype}")
    result, (condition, *branches) = _aligned(condition, input, other)
    value = node("where", condition.value, *(as_float(x, result) for x in branches))
    return _valued(result, value, _result_type(input, other))


def add(input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return pointwise("add", input, other if alpha is None else _scaled(other, alpha))


def sub(input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return pointwise("sub", input, other if alpha is None else _scaled(other, alpha))


def mul(input: Any, other: Any) -> Traced:
    return pointwise("mul", input, other)


def div(input: Any, other: Any) -> Traced:
    return pointwise("div", input, other)


def _scaled(x: Any, factor: Any) -> Any:
    return mul(x, factor) if isinstance(x, Traced) else x * factor


def power(input: Any, exponent: Any) -> Traced:
    if isinstance(exponent, Traced):
        return pointwise("pow", input, exponent)
    base = input if input.dtype.is_floating_point else cast(input, _result_type(input, exponent))
    return pointwise("power", base, attr=(float(exponent),))


def clamp(input: Traced, min: Any = None, max: Any = None) -> Traced:
    for bound, larger in (min, True), (max, False):
        if bound is not None:
            input = pointwise("choice", input, bound, attr=(larger, 1.0))
    return input


def full_like(input: Traced, fill_value: Any, *, dtype: torch.dtype | None = None) -> Traced:
    dtype = dtype or input.dtype
    filled = input.but(value=node("like", input.value, as_float(fill_value, input)), dtype=torch.float32)
    return cast(filled, dtype)


def _activation(op: str) -> Callable[..., Traced]:
    return lambda input: pointwise(op, input)


def _gelu(input: Traced, approximate: str = "none") -> Traced:
    if approximate not in ("none", "tanh"):
        raise refusal(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", input)


def _elu(input: Traced, alpha: Any = 1.0) -> Traced:
    return where(_compare("lt", 0, input), input, mul(pointwise("expm1", clamp(input, max=0)), alpha))


def _softplus(input: Traced, beta: Any = None, threshold: Any = 20.0) -> Traced:
    scaled = input if beta is None else mul(input, beta)
    soft = pointwise("neg", pointwise("log_sigmoid", pointwise("neg", scaled)))
    return where(_compare("lt", threshold, scaled), input, soft if beta is None else div(soft, beta))


def _hardtanh(input: Traced, min_val: Any = -1.0, max_val: Any = 1.0) -> Traced:
    # Unlike `clamp`, it has no gradient at the bounds.
    inner = where(_compare("le", max_val, input), max_val, input)
    return where(_compare("le", input, min_val), min_val, inner)


def _hardsigmoid(input: Traced) -> Traced:
    return div(_hardtanh(add(input, 3), 0, 6), 6)


def _is_within(x: Traced, bound: Any) -> Traced:
    return _compare("le", pointwise("abs", x), bound)


def _dropout(input: Traced, p: Any = 0.5, training: bool = True) -> Traced:
    if training and p:
        raise refusal("dropout is fused only when it is off")
    return input


def _nan_to_num(input: Traced, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    largest = torch.finfo(input.dtype).max
    result = where(_compare("eq", input, input), input, 0.0 if nan is None else nan)
    result = where(_compare("eq", input, math.inf), largest if posinf is None else posinf, result)
    return where(_compare("eq", input, -math.inf), -largest if neginf is None else neginf, result)


def _logaddexp(input: Traced, other: Traced) -> Traced:
    larger = pointwise("choice", input, other, attr=(True, 0.5))
    gap = pointwise("abs", where(_compare("eq", input, other), 0, sub(input, other)))
    return sub(larger, pointwise("log_sigmoid", gap))


def _masked_fill(input: Traced, mask: Traced, value: Any) -> Traced:
    if not (input.dtype.is_floating_point or isinstance(value, Traced) or type(value) is Number):
        value = bool(value) if input.dtype == torch.bool else int(plain(value))
    return cast(where(mask, value, input), input.dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _activation(name) for name in (*UNARY, "relu", "silu")},
    **{f"logical_{name}": _logical(combine) for name, combine in _LOGIC.items()},
    **{f"bitwise_{name}": _logical(combine, bitwise=True) for name, combine in _LOGIC.items()},
    "add": add,
    "sub": sub,
    "rsub": lambda input, other: sub(other, input),
    "mul": mul,
    "div": div,
    "pow": power,
    "square": lambda input: power(input, 2),
    "addcmul": lambda input, tensor1, tensor2, *, value=None: add(input, mul(tensor1, tensor2), alpha=value),
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: add(input, div(tensor1, tensor2), alpha=value),
    "lerp": lambda input, end, weight: add(input, mul(sub(end, input), weight)),
    "logaddexp": _logaddexp,
    "atan2": lambda input, other: pointwise("atan2", input, other),
    "maximum": lambda input, other: pointwise("choice", input, other, attr=(True, 0.5)),
    "minimum": lambda input, other: pointwise("choice", input, other, attr=(False, 0.5)),
    "clamp": clamp,
    "clamp_min": lambda input, min: clamp(input, min),
    "clamp_max": lambda input, max: clamp(input, None, max),
    "lt": lambda input, other: _compare("lt", input, other),
    "le": lambda input, other: _compare("le", input, other),
    "gt": lambda input, other: _compare("lt", other, input),
    "ge": lambda input, other: _compare("le", other, input),
    "eq": lambda input, other: _compare("eq", input, other),
    "ne": lambda input, other: _not(_compare("eq", input, other)),
    "isnan": lambda input: _not(_compare("eq", input, input)),
    "isinf": lambda input: _compare("eq", pointwise("abs", input), math.inf),
    "isfinite": lambda input: _compare("lt", pointwise("abs", input), math.inf),
    "where": where,
    "masked_fill": _masked_fill,
    "nan_to_num": _nan_to_num,
    "full_like": full_like,
    "zeros_like": functools.partial(full_like, fill_value=0),
    "ones_like": functools.partial(full_like, fill_value=1),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda input, alpha=1.0: where(
        _compare("lt", 0, input), input, mul(pointwise("expm1", div(clamp(input, max=0), alpha)), alpha)
    ),
    "selu": lambda input: mul(_elu(input, 1.6732632423543772), 1.0507009873554805),
    "leaky_relu": lambda input, negative_slope=0.01: where(
        _compare("lt", 0, input), input, mul(input, negative_slope)
    ),
    "softplus": _softplus,
    "mish": lambda input: mul(input, pointwise("tanh", _softplus(input))),
    "softsign": lambda input: div(input, add(pointwise("abs", input), 1)),
    "tanhshrink": lambda input: sub(input, pointwise("tanh", input)),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input: mul(input, _hardsigmoid(input)),
    "hardshrink": lambda input, lambd=0.5: where(_is_within(input, lambd), 0, input),
    "softshrink": lambda input, lambd=0.5: where(
        _is_within(input, lambd), 0, sub(input, mul(pointwise("sign", input), lambd))
    ),
    "threshold": lambda input, threshold, value: where(_compare("le", input, threshold), value, input),
    "dropout": _dropout,
}
