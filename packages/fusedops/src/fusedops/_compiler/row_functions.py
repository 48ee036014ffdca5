"""PyTorch's reductions, norms and views on traced tensors. Each works on the last dimension alone."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .expression import Value, fixed
from .functions import (
    FUNCTIONS,
    add,
    as_float,
    cast,
    clamp,
    div,
    from_float,
    mul,
    pointwise,
    power,
    saturated,
    sub,
)
from .symbol import Traced, are_equal, domain_of, peek, plain, refusal


def _index(dim: Any, rank: int) -> int:
    if not -rank <= operator.index(dim) < rank:
        raise refusal(f"dimension {dim} is out of range for {rank} dimensions")
    return operator.index(dim) % rank


def _width(x: Traced, dim: Any, what: str) -> int:
    """The width of the row, which `dim` must name."""
    dims = range(len(x.sizes)) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    if x.row_dims != 1 and x.sizes:
        state = "is folded in two" if x.row_dims else "has been reduced, so its last dimension counts rows"
        raise refusal(f"{what} is not fused on a tensor whose row {state}")
    if not x.sizes or [_index(each, len(x.sizes)) for each in dims] != [len(x.sizes) - 1]:
        over = "all dimensions" if dim is None else f"dimension {dim}"
        raise refusal(f"{what} over {over} is not fused: only the last dimension can be")
    return x.row[0]


def _reduced(op: str, x: Traced, dim: Any, keepdim: bool, what: str) -> Traced:
    _width(x, dim, what)
    if not x.dtype.is_floating_point and op != "sum":
        raise refusal(f"{what} of {x.dtype} is not fused: cast it to a float first")
    dtype, sizes = x.dtype if x.dtype.is_floating_point else torch.int64, (*x.leading, *[1][:keepdim])
    exact = saturated if dtype == torch.int64 else lambda value: value
    return x.but(
        value=exact(Value(op, (exact(as_float(x, x)),), ())), dtype=dtype, sizes=sizes, row_dims=int(keepdim)
    )


def _reduction(op: str) -> Callable[..., Traced]:
    def function(input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
        return _reduced(op, cast(input, dtype), dim, keepdim, op)

    return function


_sum, _mean, _amax = map(_reduction, ("sum", "mean", "amax"))


def _amin(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return pointwise("neg", _reduced("amax", pointwise("neg", input), dim, keepdim, "amin"))


class Extreme(tuple[Any, Any]):
    """What `max` and `min` give along a dimension. The indices can be unpacked, but not used."""

    values = property(operator.itemgetter(0))
    indices = property(operator.itemgetter(1))


def _extreme(reduce: Callable[..., Traced], name: str) -> Callable[..., Any]:
    def function(input: Traced, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Traced):
            return FUNCTIONS[f"{name}imum"](input, dim if other is None else other)
        _width(input, dim, name)
        values = reduce(input, dim, keepdim)
        return values if dim is None else Extreme((values, f"the index of a row's {name}"))

    return function


def _var(
    input: Traced, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Traced:
    freedom = max(_width(input, dim, "var") - (unbiased if correction is None else correction), 0)
    return div(_sum(power(sub(input, _mean(input, -1, True)), 2), -1, keepdim), freedom)


def _var_mean(
    input: Traced, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **options: Any
) -> Any:
    return _var(input, dim, unbiased, keepdim, **options), _mean(input, dim, keepdim)


def _vector_norm(
    x: Traced, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Traced:
    _width(x, dim, "norm")
    x, order = cast(x, dtype), 2 if ord in (None, "fro") else plain(ord)
    if order == 2:
        return pointwise("root", _sum(power(x, 2), -1, keepdim))
    if order not in (1, math.inf):
        raise refusal(f"a norm of order {order} is not fused: 1, 2 and inf are")
    return (_sum if order == 1 else _amax)(pointwise("abs", x), -1, keepdim)


def _normalize(input: Traced, p: Any = 2.0, dim: int = 1, eps: Any = 1e-12) -> Traced:
    return div(input, clamp(_vector_norm(input, p, dim, True), eps))


def _cosine_similarity(x1: Traced, x2: Traced, dim: int = 1, eps: Any = 1e-8) -> Traced:
    first, second = (clamp(_vector_norm(x, 2, dim), eps) for x in (x1, x2))
    if x1.row != x2.row:
        raise refusal("cosine_similarity is fused only for rows of one width")
    return div(div(_sum(mul(x1, x2), dim), first), second)


def _any(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return cast(_reduced("sum", cast(input, torch.bool), dim, keepdim, "any"), torch.bool)


def _all(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return FUNCTIONS["logical_not"](_any(FUNCTIONS["logical_not"](input), dim, keepdim))


def _softmax(op: str) -> Callable[..., Traced]:
    def function(input: Traced, dim: Any, dtype: Any = None) -> Traced:
        _width(input, dim, op)
        return pointwise(op, cast(input, dtype))

    return function


def _norm(x: Traced, shape: Sequence[Any], weight: Any, bias: Any, eps: Any, *, center: bool) -> Traced:
    width = _width(x, range(-len(shape), 0) if len(shape) != 1 else -1, "a norm")
    if any(sizes != (width,) for sizes in (tuple(shape), *(t.row for t in (weight, bias) if t))):
        raise refusal(f"the shape, weight and bias of this norm must all be ({width},)")
    y = pointwise("norm", x, eps, attr=(center,))
    y = mul(y, weight) if weight else y
    return (add(y, bias) if bias else y).but(dtype=x.dtype)


def _rms_norm(input: Traced, normalized_shape: Sequence[Any], weight: Any = None, eps: Any = None) -> Traced:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _norm(input, normalized_shape, weight, None, eps, center=False)


def _columns(x: Traced, columns: range) -> Traced:
    """A view of some columns of the flat row."""
    if len(columns) > 1 and columns.step > 2:
        raise refusal(f"a slice with a step of {columns.step} is not fused: 1 and 2 are")
    value = x.value
    if len(columns) != math.prod(x.row):
        place = columns.start if columns else 0, len(columns), columns.step if len(columns) > 1 else 1
        value = Value("slice", (as_float(x, x),), place, fixed(len(columns)))
        value = Value("sum", (value,), ()) if len(columns) == 1 else value
        value = from_float(value, x.dtype)
    return x.viewed(value=value, sizes=(*x.leading, len(columns)), row_dims=1)


def _select(input: Traced, dim: int, index: int) -> Traced:
    row = input.row
    if len(row) == 2 and _index(dim, len(input.sizes)) >= len(input.leading):
        columns = range(math.prod(row))
        if _index(dim, len(input.sizes)) == len(input.leading):
            return _columns(input, columns[range(row[0])[index] * row[1] :][: row[1]])
        return _columns(input, columns[range(row[1])[index] :: row[1]])
    column = range(_width(input, dim, "indexing"))[index]
    return _columns(input, range(column, column + 1)).viewed(sizes=input.leading, row_dims=0)


def _unsqueeze(input: Traced, dim: int) -> Traced:
    return input.unsqueezed(_index(dim, len(input.sizes) + 1))


def _squeeze(input: Traced, dim: Any = None) -> Traced:
    return _select(input, dim, 0) if _width(input, dim, "squeeze") == 1 else input


def _getitem(x: Traced, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or isinstance(item, slice | int) for item in items) or any(
        isinstance(item, bool) for item in items
    ):
        raise refusal("indexing by a tensor or a list is not fused")
    skipped, dim = len(x.sizes) - sum(item is not None and item is not ... for item in items), 0
    for item in items:
        if item is None:
            x = _unsqueeze(x, dim)
        elif isinstance(item, int):
            x, dim = _select(x, dim, plain(item)), dim - 1
        elif item is not ... and item != slice(None):
            x = _columns(x, range(_width(x, dim, "slicing"))[item])
        dim += skipped if item is ... else 1
    return x


def _split(tensor: Traced, split_size_or_sections: Any, dim: int = 0) -> tuple[Traced, ...]:
    columns, sizes = range(_width(tensor, dim, "splitting")), split_size_or_sections
    if not isinstance(sizes, Sequence):
        return tuple(_columns(tensor, columns[start:][:sizes]) for start in columns[::sizes])
    if sum(sizes) != len(columns):
        raise refusal(f"sections of {list(sizes)} do not add up to {len(columns)} columns")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(_columns(tensor, columns[start:stop]) for start, stop in edges)


def _chunk(input: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    width = _width(input, dim, "chunk")
    return _split(input, -(-width // chunks), dim) if width else (input,) * chunks


def _joined(op: str, tensors: Sequence[Traced], row: tuple[int, ...]) -> Traced:
    first, dtype = tensors[0], tensors[0].dtype
    for tensor in tensors:
        leading = tensor.leading
        if len(leading) != len(first.leading) or not all(map(are_equal, leading, first.leading)):
            raise refusal("tensors that are joined must have the same leading sizes")
        dtype = torch.promote_types(dtype, tensor.dtype)
    pieces = tuple(as_float(tensor, first) for tensor in tensors if math.prod(tensor.row))
    value = Value(op, pieces, (), domain_of(math.prod(row))) if len(pieces) > 1 else None
    value = value or (pieces[0] if pieces else as_float(first, first))
    return first.but(
        value=from_float(value, dtype), dtype=dtype, sizes=(*first.leading, *row), row_dims=len(row)
    )


def _cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    return _joined("cat", tensors, (sum(_width(tensor, dim, "cat") for tensor in tensors),))


def _stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    first, count = tensors[0], len(tensors)
    after = len(first.sizes) - _index(dim, len(first.sizes) + 1)
    if any(tensor.row != first.row for tensor in tensors):
        raise refusal("tensors that are stacked must have the same shape")
    if after == first.row_dims < 2:
        return _joined("cat", tensors, (count, *first.row))
    if (after, first.row_dims, count) != (0, 1, 2):
        raise refusal(
            f"stack of {count} tensors at dimension {dim} is not fused: pairs and halves of a row are"
        )
    return _joined("zip", tensors, (*first.row, 2))


def _reshape(input: Traced, *shape: Any) -> Traced:
    """It may add dimensions of size 1, and fold the row in two or unfold it."""
    wanted = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    flat = (*input.leading, math.prod(input.row)) if input.row_dims > 1 else input.sizes
    x, free = input.viewed(sizes=flat, row_dims=min(input.row_dims, 1)), None
    if -1 in map(peek, wanted):
        free = list(map(peek, wanted)).index(-1)
        others = -math.prod(map(peek, wanted))
        wanted[free] = math.prod(map(peek, flat)) // others if others else 0
    for dim, size in enumerate(wanted):
        folds = x.row_dims and dim == len(x.sizes) - 1 == len(wanted) - 2 and peek(wanted[-1]) != 1
        if folds and (dim == free or peek(size) != 1) and size * wanted[-1] == x.row[0]:
            return x.viewed(sizes=(*x.leading, *map(plain, wanted[-2:])), row_dims=2)
        if dim < len(x.sizes) and (
            peek(x.sizes[dim]) == size if dim == free else are_equal(x.sizes[dim], size)
        ):
            continue
        if size != 1:
            break
        x = x.unsqueezed(dim)
    if list(map(peek, x.sizes)) != list(map(peek, wanted)):
        shapes = [tuple(map(peek, sizes)) for sizes in (input.sizes, wanted)]
        raise refusal("reshaping {} to {} is not fused: only the row can be folded".format(*shapes))
    return x


def _flatten(input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    start, end = (_index(dim, len(input.sizes)) for dim in (start_dim, end_dim))
    if start != end and start != len(input.leading):
        raise refusal("flatten is fused only within the row")
    return input if start == end else input.viewed(sizes=(*input.leading, math.prod(input.row)), row_dims=1)


def _unflatten(input: Traced, dim: int, sizes: Sequence[Any]) -> Traced:
    _width(input, dim, "unflatten")
    return _reshape(input, *input.leading, *sizes)


def _repeat_interleave(input: Traced, repeats: int, dim: Any = None) -> Traced:
    _width(input, dim, "repeat_interleave")
    return _flatten(_stack([input] * repeats, -1), -2)


def _glu(input: Traced, dim: int = -1) -> Traced:
    value, gate = _split(input, [_width(input, dim, "glu") // 2] * 2, dim)
    return mul(value, pointwise("sigmoid", gate))


def _expand_as(input: Traced, other: Traced) -> Traced:
    everywhere = FUNCTIONS["ones_like"](other, dtype=torch.bool)
    return FUNCTIONS["where"](everywhere, input, input).viewed()


ROW_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "amin": _amin,
    "max": _extreme(_amax, "max"),
    "min": _extreme(_amin, "min"),
    "logsumexp": _reduction("logsumexp"),
    "any": _any,
    "all": _all,
    "cosine_similarity": _cosine_similarity,
    "var": _var,
    "std": lambda *args, **options: pointwise("root", _var(*args, **options)),
    "var_mean": _var_mean,
    "norm": lambda input, p=2, dim=None, keepdim=False, dtype=None: _vector_norm(
        input, p, dim, keepdim, dtype
    ),
    "linalg_norm": _vector_norm,
    "linalg_vector_norm": _vector_norm,
    "normalize": _normalize,
    "softmax": _softmax("softmax"),
    "log_softmax": _softmax("log_softmax"),
    "softmin": lambda input, dim, dtype=None: _softmax("softmax")(pointwise("neg", input), dim, dtype),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _norm(
        input, normalized_shape, weight, bias, eps, center=True
    ),
    "rms_norm": _rms_norm,
    "glu": _glu,
    "getitem": _getitem,
    "select": _select,
    "narrow": lambda input, dim, start, length: _columns(
        input, range(_width(input, dim, "narrow"))[start:][:length]
    ),
    "split": _split,
    "chunk": _chunk,
    "unbind": lambda input, dim=0: tuple(_select(input, dim, i) for i in range(input.sizes[dim])),
    "cat": _cat,
    "stack": _stack,
    "repeat_interleave": _repeat_interleave,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "reshape": _reshape,
    "reshape_as": lambda input, other: _reshape(input, other.sizes),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "expand_as": _expand_as,
}
