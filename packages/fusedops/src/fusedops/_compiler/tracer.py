"""Runs a PyTorch function on stand-ins for its arguments, and records what it does to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import without_torch_dispatch
from .derivative import Tape
from .expression import Value
from .functions import FUNCTIONS, cast, from_float
from .row_functions import ROW_FUNCTIONS, Extreme
from .rows import FLOATS
from .symbol import Operand, Recording, Size, Traced, are_equal, domain_of, node, plain, refusal

MAX_OPERATIONS = 5000


def _to(
    input: Traced, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False
) -> Traced:
    for target in *targets, device:
        if isinstance(target, Traced | torch.dtype):
            dtype = getattr(target, "dtype", target)
        elif target is not None and torch.device(target) != input.recording.device:
            raise refusal(f"a move to {target} is not fused")
    return cast(input, dtype)


def _detached(x: Traced) -> Value:
    return x.value if x.dtype == torch.bool else node("detach", x.value)


def _shape(x: Traced) -> tuple[Any, ...]:
    return (*x.leading, *map(plain, x.sizes[len(x.leading) :]))


_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_ALIASES = (
    "clip=clamp subtract=sub multiply=mul divide=div true_divide=div negative=neg absolute=abs sgn=sign"
    " arcsin=asin arccos=acos arctan=atan arctan2=atan2 arcsinh=asinh arccosh=acosh arctanh=atanh"
    " special_expit=sigmoid special_erf=erf special_erfc=erfc concat=cat concatenate=cat view=reshape"
    " view_as=reshape_as type=to type_as=to _threshold=threshold"
)
KNOWN: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    **ROW_FUNCTIONS,
    **{name: functools.partial(cast, dtype=getattr(torch, dtype)) for name, dtype in _CASTS.items()},
    "to": _to,
    "contiguous": lambda input: input,
    "positive": lambda input: input,
    "clone": lambda input: input.but(),
    "detach": lambda input: input.viewed(value=_detached(input)),
    "size": lambda input, dim=slice(None): _shape(input)[dim],
    "dim": lambda input: len(input.sizes),
    "numel": lambda input: functools.reduce(lambda a, b: a * b, input.sizes, 1),
    "is_floating_point": lambda input: input.dtype.is_floating_point,
    "is_complex": lambda input: False,
}
KNOWN |= {alias: KNOWN[name] for alias, name in (pair.split("=") for pair in _ALIASES.split())}

_PROPERTIES: dict[str, Callable[[Traced], Any]] = {
    "shape": _shape,
    "ndim": KNOWN["dim"],
    "dtype": lambda x: x.dtype,
    "device": lambda x: x.recording.device,
    "is_nested": lambda x: False,
    "is_cuda": lambda x: x.recording.device.type == "cuda",
    "is_cpu": lambda x: x.recording.device.type == "cpu",
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def _call(name: str, /, *args: Any, **keywords: Any) -> Any:
    in_place = keywords.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
    function = KNOWN.get(name.removesuffix("_"))
    if function is None:
        raise refusal(f"{name} is not fused: it is not among the operations on rows that jit knows")
    keywords = {
        _KEYWORDS.get(key, key): _traced(value)
        for key, value in keywords.items()
        if key != "_stacklevel" and not (value is None and key in ("out", "rounding_mode"))
    }
    args = _traced(args)
    try:
        result = function(*args, **keywords)
    except TypeError as error:
        raise refusal(f"{name} is not fused with these arguments: {error}") from None
    if in_place:
        result = _written(args[0], result)
    return _symbols(result)


def _written(target: Traced, result: Traced) -> Traced:
    if target.is_shared:
        raise refusal("writing in place to an argument, a view or a tensor that has a view is not fused")
    fits = len(result.sizes) == len(target.sizes) and all(map(are_equal, result.sizes, target.sizes))
    if not fits or result.dtype.is_floating_point != target.dtype.is_floating_point:
        raise refusal("the result does not fit the tensor that it is written to")
    target.value, target.row_dims = result.value, result.row_dims
    return target


def _traced(arg: Any) -> Any:
    if type(arg) is Symbol:
        return arg.traced
    if isinstance(arg, Tensor):
        raise refusal("a tensor that is not an argument of the function is used: pass it as one")
    return tuple(map(_traced, arg)) if type(arg) in (list, tuple) else arg


def _symbols(result: Any) -> Any:
    if type(result) in (tuple, Extreme):
        return type(result)(map(_symbols, result))
    if not isinstance(result, Traced):
        return result
    if result.recording.operations > MAX_OPERATIONS:
        raise refusal(f"the function takes more than {MAX_OPERATIONS} steps")
    if not torch.is_grad_enabled():
        # An autograd function's own backward would be lost, and only a guess could tell it from `no_grad`.
        raise refusal("autograd functions and no_grad are not fused: use detach()")
    return symbol(result)


def symbol(traced: Traced) -> Any:
    with without_torch_dispatch():  # The package may be imported under a mode, such as fake tensors.
        stand_in = torch.empty((), device="meta").as_subclass(Symbol)
    stand_in.traced = traced
    return stand_in


class Symbol(Tensor):
    """A real subclass, so that `isinstance` and PyTorch's functions take it. It has no numbers."""

    traced: Traced

    def __getattribute__(self, name: str) -> Any:
        if name == "traced" or name.startswith("__") or not hasattr(Tensor, name):
            return object.__getattribute__(self, name)
        if name in _PROPERTIES:
            return _PROPERTIES[name](self.traced)
        if name == "where":
            return lambda condition, other: _call(name, condition, self, other)
        method = functools.partial(_call, name, self)
        return method if callable(getattr(Tensor, name)) else method()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        module = getattr(function, "__module__", None) or "torch"
        if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
            raise refusal(f"{getattr(function, '__name__', function)} of {module} is not fused")
        _traced(args)
        return _call(function.__name__, *args, **(keywords or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced tensor of {self.traced.dtype}>"

    def __len__(self) -> int:
        return int(self.traced.sizes[0])

    __hash__ = object.__hash__


def _operator(name: str, *, swap: bool = False) -> Callable[..., Any]:
    return lambda *args: _call(name, *(args[::-1] if swap else args))


def _refusing(problem: str) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        raise refusal(problem)

    return method


_BINARY = {"truediv": "div", **{name: f"bitwise_{name}" for name in ("and", "or", "xor")}}
for _name in *_BINARY, "add", "sub", "mul", "pow", "matmul", "mod", "floordiv":
    _function = _BINARY.get(_name, _name)
    setattr(Symbol, f"__{_name}__", _operator(_function))
    setattr(Symbol, f"__r{_name}__", _operator(_function, swap=True))
    setattr(Symbol, f"__i{_name}__", _operator(f"{_function}_"))
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem", "setitem", "pos", "invert"]:
    setattr(Symbol, f"__{_name}__", _operator({"pos": "positive", "invert": "bitwise_not"}.get(_name, _name)))
for _name in "bool", "float", "int", "index":
    setattr(
        Symbol,
        f"__{_name}__",
        _refusing("a branch on a tensor's value, or its use as a number, is not fused"),
    )
Symbol.__iter__ = _refusing("a loop over a tensor's first dimension is not fused")  # type: ignore[method-assign]


def argument(recording: Recording, position: int, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """The stand-in for a tensor argument."""
    source, width = f"a[{position}]", shape[-1] if shape else None
    operand = Operand(source, position, dtype, len(shape), width)
    value = Value("load", attr=operand, domain=domain_of(shape[-1]) if shape else None)
    if dtype not in FLOATS:
        value = from_float(node("to_float", value), dtype)
    sizes = tuple(Size(recording, f"{source}.shape[{dim}]", size) for dim, size in enumerate(shape))
    return symbol(Traced(recording, value, dtype, sizes, min(len(shape), 1), is_shared=True))


def as_formula(
    function: Callable[[Tensor], Tensor],
) -> Callable[[Value], tuple[Value, Callable[[Value], Value]]]:
    """An elementwise PyTorch function, for use in a built-in op: its value, and the way back through it."""
    with torch.inference_mode(False), torch.enable_grad():
        x = argument(Recording(torch.device("meta"), folds_numbers=True), 0, torch.float32, ())
        graph = function(x).traced.value  # type: ignore[attr-defined]

    def formula(value: Value) -> tuple[Value, Callable[[Value], Value]]:
        tape = Tape([graph], lambda leaf: value if leaf.op == "load" else leaf)
        return tape.values[0], lambda grad: tape.gradients([grad], unsummed=True)[x.traced.value]

    return formula
