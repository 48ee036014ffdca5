"""A language model's head and its loss, a chunk of rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compiler.expression import Value
from .._compiler.rows import Arguments, Rows, compute_dtype, dense_strides
from .._runtime.kernel import Kernel
from .._runtime.memory import advise_huge_pages
from .._runtime.op import LIBRARY, define
from .._runtime.sharded import Sharding, is_dtensor
from .._torch_private import (
    is_batched,
    is_slow_to_multiply,
    is_transformed,
    onednn_beats_blas,
    onednn_product,
    suits_onednn,
)
from .cross_entropy import (
    INTEGERS,
    Loss,
    Reduction,
    check_options,
    check_reduction,
    check_targets,
    cross_entropy,
    is_capturing,
    reduced,
    wrong_targets,
)

_NAME = "linear_cross_entropy"
_OPERANDS = ("x", "weight", "bias")
_OPTIONS = ("ignore_index", "label_smoothing", "softcap", "z_loss")
_ARGUMENTS = (*_OPERANDS, "target", "reduction", *_OPTIONS)
_MIN_CHUNK_ROWS, _MIN_CHUNK_BYTES = 128, 8 << 20
_MIN_ONEDNN_WORK = 1 << 25
_MAX_ONEDNN_TERMS = 2048  # In torch 2.16 it adds them all in one run, so its error grows with their number.


def _describe_chunk(args: Arguments) -> Rows:
    logits, bias = args["logits"], args["bias"]
    outputs = {"loss": (logits.shape[:1], compute_dtype(logits, bias))}
    if args["grad_loss"] is not None:
        outputs["grad_logits"] = logits.shape, logits.dtype
        if args["needs_bias"]:
            outputs["grad_bias"] = bias.shape, bias.dtype
    return Rows(logits.shape, outputs, per_row=("target", "grad_loss", "loss"), overwrites="grad_logits")


def _chunk(
    logits: Value, bias: Value | None, grad_loss: Value | None, needs_bias: bool, **args: Any
) -> dict[str, Value | None]:
    loss = Loss(logits + bias if bias else logits, **args)
    grad = loss.gradient(grad_loss) if grad_loss else None
    return {"loss": loss.loss, "grad_logits": grad, "grad_bias": grad}


_CHUNK = Kernel(
    _NAME, ("logits", "bias", "target", "grad_loss"), (*_OPTIONS, "needs_bias"), _describe_chunk, _chunk
)


def _describe_sum(args: Arguments) -> Rows:
    total = args["total"]
    return Rows(total.shape, {"sum": (total.shape, total.dtype)}, overwrites="sum")


# On a CPU, `add_` would first copy a 16-bit operand to float32.
_ADD = Kernel(_NAME, ("total", "part"), (), _describe_sum, lambda total, part: {"sum": total + part})


def _checked(values: Sequence[Any], needs: Sequence[bool], **more: Tensor) -> Arguments:
    args = Arguments(_NAME, dict(zip(_ARGUMENTS, values, strict=True)) | more)
    args.check_devices()
    args.check_storage(args.tensors())
    x, weight = args.tensor("x", min_dim=1), args.tensor("weight", min_dim=2)
    args.check_shape("weight", (weight.shape[0], x.shape[-1]))
    if weight.shape[0] == 0:
        raise args.error("weight has no classes")
    if args["bias"] is not None:
        args.check_shape("bias", weight.shape[:1])
    args.check_shape("target", x.shape[:-1], INTEGERS)
    check_reduction(_NAME, args["reduction"])
    check_options(args)
    if len(needs) != 3 or (needs[2] and args["bias"] is None):
        raise args.error("needs must have one flag for each of x, weight and bias, and none set for None")
    if more:
        args.check_shape("grad_loss", _loss_shape(args))
    return args


def _check_storage(*tensors: Tensor | None, **more: Tensor) -> None:
    if not torch.compiler.is_compiling():
        args = Arguments(_NAME, dict(zip(_ARGUMENTS, tensors, strict=False)) | more)
        args.check_storage(args)


def _loss_shape(args: Arguments) -> Sequence[int]:
    return args["target"].shape if args["reduction"] == "none" else ()


def _dtypes(args: Arguments) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of the matrix products and of sums."""
    wide = compute_dtype(*(args[name] for name in _OPERANDS))
    narrow = torch.promote_types(args["x"].dtype, args["weight"].dtype)
    return wide if wide == torch.float64 or (
        args["x"].is_cpu and is_slow_to_multiply(narrow)
    ) else narrow, wide


def _buffers(args: Arguments, needs: Sequence[bool]) -> list[Tensor]:
    """The loss and the gradients, not yet written. Gradients that are not needed are empty."""
    x, (narrow, wide) = args["x"], _dtypes(args)
    shapes = [args[name].shape if needed else (0,) for name, needed in zip(_OPERANDS, needs, strict=True)]
    layouts = zip([_loss_shape(args), *shapes], (wide, narrow, wide, wide), strict=True)
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in layouts]


def _chunk_rows(classes: int, width: int, dtype: torch.dtype) -> int:
    """A chunk of logits takes about a quarter of the memory of the weight's gradient."""
    return max(width // dtype.itemsize, _MIN_CHUNK_ROWS, _MIN_CHUNK_BYTES // (classes * dtype.itemsize))


def peak_bytes(rows: int, weight: Tensor, dtype: torch.dtype) -> int:
    """The most memory that a loss and its gradients take beside their operands, which have `dtype`."""
    classes, width = weight.shape
    narrow = torch.float32 if weight.is_cpu and is_slow_to_multiply(dtype) else dtype
    gradients = rows * width * narrow.itemsize + weight.requires_grad * weight.numel() * 4
    chunk_rows = min(rows, _chunk_rows(classes, width, narrow))
    chunk = chunk_rows * (classes + 2 * width) * narrow.itemsize
    blocks = weight.is_cpu * min(classes, _MAX_ONEDNN_TERMS) * (chunk_rows + width) * narrow.itemsize
    widened = (narrow != dtype) * weight.numel() * 4
    rounded = (dtype != torch.float32) * (rows + weight.requires_grad * classes) * width * dtype.itemsize
    return gradients + max(chunk + blocks + widened, rounded)


def _onednn_in_runs(left: Tensor, right: Tensor) -> Tensor:
    parts = map(onednn_product, left.split(_MAX_ONEDNN_TERMS, 1), right.split(_MAX_ONEDNN_TERMS))
    return functools.reduce(Tensor.add_, parts)


@functools.cache
def _adds_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether one op adds a 16-bit product to float32. cuBLAS can, but not every PyTorch lets it."""
    total, factor = (torch.zeros(16, 16, dtype=each, device=device) for each in (torch.float32, dtype))
    try:
        torch.addmm(total, factor, factor, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return True


def _add_product_(total: Tensor, left: Tensor, right: Tensor, on_onednn: bool) -> None:
    if total.dtype == left.dtype and not on_onednn:
        total.addmm_(left, right)
        return
    if not total.is_cpu and _adds_into_float32(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        return
    step = 1024 if total.is_cpu else max(total.shape[0] // 16, 1024)  # a CPU's block should stay in cache
    for rows, block in zip(total.split(step), left.split(step), strict=True):
        if on_onednn:
            rows.add_(_onednn_in_runs(block, right))
            continue
        part = torch.mm(block, right, out=block.new_empty(rows.shape))
        if rows.is_cpu:
            rows.copy_(*_ADD((rows, part)))  # nothing is copied if the kernel wrote in place
        else:
            rows.add_(part)


def _counted_rows(target: Tensor, counted: Tensor, ignore_index: int, classes: int) -> Tensor:
    """Their indices. This is a call's one wait for the device, so it checks the targets too."""
    count = len(target)
    if not is_capturing(target):
        count, wrong = torch.stack([counted, wrong_targets(target, ignore_index, classes)]).sum(1).tolist()
        if wrong:
            check_targets(_NAME, target, ignore_index, classes)
    if count == len(target):
        return torch.arange(count, device=target.device)
    return counted.to(torch.uint8).argsort(descending=True, stable=True)[:count]


def _sweep(args: Arguments, needs: Sequence[bool], grad_loss: Tensor | None = None) -> list[Tensor]:
    """The loss, and the gradients that follow from `grad_loss`, which is 1 unless given."""
    (narrow, wide), (classes, width) = _dtypes(args), args["weight"].shape
    target, weight = args["target"].flatten(), args["weight"].to(narrow)
    x, bias = args["x"].reshape(len(target), width), None if args["bias"] is None else args["bias"].to(wide)
    loss, grad_x, grad_weight, grad_bias = (advise_huge_pages(each).zero_() for each in _buffers(args, needs))

    counted = target != args["ignore_index"]
    rows = _counted_rows(target, counted, args["ignore_index"], classes)
    divisor = counted.sum() if args["reduction"] == "mean" else 1
    losses = loss.view(-1) if args["reduction"] == "none" else loss.new_zeros(len(target))
    row_grads = (loss.new_ones(()) if grad_loss is None else grad_loss.to(wide).flatten()) / divisor

    most = _chunk_rows(classes, width, narrow)
    chunks = rows.tensor_split(math.ceil(len(rows) / most)) if len(rows) else ()
    on_onednn = 0 < width <= _MAX_ONEDNN_TERMS and suits_onednn(weight)
    all_on_onednn = on_onednn and onednn_beats_blas() and len(rows) * weight.numel() >= _MIN_ONEDNN_WORK
    scratch = advise_huge_pages(weight.new_empty(len(chunks[0]) if chunks and not on_onednn else 0, classes))
    options = [*(args[name] for name in _OPTIONS), needs[2]]
    # A float32 sum over thousands of chunks would drift. Other devices may have no float64.
    bias_sum = grad_bias.double() if x.is_cpu or x.is_cuda else grad_bias
    start = 0
    for chunk in chunks:
        count = len(chunk)
        index = slice(start, start := start + count) if len(rows) == len(target) else chunk  # copies nothing
        inputs = x[index].to(narrow)
        logits = (
            onednn_product(inputs, weight.T) if on_onednn else torch.mm(inputs, weight.T, out=scratch[:count])
        )
        grads = row_grads.expand(len(target))[index] if any(needs) else None
        losses[index], *results = _CHUNK((logits, bias, target[index], grads, *options))
        if needs[1]:
            _add_product_(grad_weight, results[0].T, inputs, all_on_onednn)
        if needs[0] and all_on_onednn:
            grad_x.view(x.shape)[index] = _onednn_in_runs(results[0], weight)
        elif needs[0] and isinstance(index, slice):
            torch.mm(results[0], weight, out=grad_x.view(x.shape)[index])
        elif needs[0]:
            grad_x.view(x.shape)[index] = torch.mm(results[0], weight, out=inputs)
        if needs[2]:
            bias_sum += results[1]
        del logits, results  # before the next chunk is allocated
    grad_bias = bias_sum.to(wide)
    return [loss if args["reduction"] == "none" else losses.sum() / divisor, grad_x, grad_weight, grad_bias]


def _rounded(grad: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.dtype == dtype or type(grad) is not Tensor or torch.compiler.is_compiling():
        return grad.to(dtype)
    return advise_huge_pages(torch.empty_like(grad, dtype=dtype)).copy_(grad)


def _gradients(grads: Sequence[Tensor], args: Arguments, needs: Sequence[bool]) -> list[Tensor]:
    return [
        _rounded(g, args[name].dtype)
        for g, name, needed in zip(grads, _OPERANDS, needs, strict=True)
        if needed
    ]


def _forward(compute: Any, *values: Any) -> tuple[Tensor, ...]:
    return tuple(compute(_checked(values[:-1], values[-1]), values[-1]))


def _backward(compute: Any, grad_loss: Tensor, *values: Any) -> list[Tensor]:
    args, needs = _checked(values[:-1], values[-1], grad_loss=grad_loss), values[-1]
    return _gradients(compute(args, needs, grad_loss)[1:], args, needs)


def _composite(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *options: Any) -> Tensor:
    """The same loss from all the logits at once, for derivatives that the sweep cannot give."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    logits = x.to(dtype) @ weight.to(dtype).T
    named = dict(zip(_ARGUMENTS[4:], options, strict=True))
    return cross_entropy(logits if bias is None else logits + bias, target, **named)


def _composite_gradients(
    grad_loss: Tensor, tensors: Sequence[Any], options: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [None if t is None else t.view_as(t) for t in tensors]  # one may be passed twice
        wanted = [tensor for tensor, needed in zip(tensors, needs, strict=False) if needed]
        loss = _composite(*tensors, *options)
        return list(torch.autograd.grad(loss, wanted, grad_loss, create_graph=create_graph))


def _record(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options, ctx.ready = inputs[4:-1], list(inputs[-1])
    ctx.is_early, ctx.is_spent = any(ctx.ready) and inputs[4] != "none", False
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *tensors, grad_x, grad_weight, grad_bias = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:3])
    if grad_loss is None:
        return (None,) * len(ctx.needs_input_grad)
    _check_storage(grad_loss=grad_loss)
    if torch.is_grad_enabled() or is_batched(grad_loss):
        _check_storage(*tensors)
        grads = _composite_gradients(grad_loss, tensors, ctx.options, needs)
    elif ctx.is_early and ctx.ready == needs:
        early = (
            _FORWARD(*tensors, *ctx.options, needs)[1:] if ctx.is_spent else (grad_x, grad_weight, grad_bias)
        )
        # The weight's gradient is too large to copy, so it is handed over, and a later pass makes a new one.
        ctx.is_spent = type(grad_weight) is Tensor and not torch.compiler.is_compiling()
        scale = grad_loss if grad_loss.is_cpu else grad_loss[None]  # A device rounds a 0-d one to 16 bits.
        scaled = [grad.data.mul_(scale) if ctx.is_spent else grad * scale for grad in early]
        grads = _gradients(scaled, Arguments(_NAME, dict(zip(_OPERANDS, tensors, strict=False))), needs)
    else:
        grads = _BACKWARD(grad_loss, *tensors, *ctx.options, needs)
    return tuple(grads.pop(0) if needed else None for needed in ctx.needs_input_grad)


def _register(schema: str, function: Any) -> Any:
    fake = functools.partial(function, lambda args, needs, *_: _buffers(args, needs))
    return define(schema, run=functools.partial(function, _sweep), fake=fake)


_DECLARED = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, str reduction, int ignore_index,"
    " float label_smoothing, float? softcap, float z_loss, bool[] needs"
)
_FORWARD = _register(f"{_NAME}({_DECLARED}) -> (Tensor, Tensor, Tensor, Tensor)", _forward)
_BACKWARD = _register(f"{_NAME}_backward(Tensor grad_loss, {_DECLARED}) -> Tensor[]", _backward)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_record, lib=LIBRARY)


def _on_shards(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: str, *options: Any
) -> Tensor:
    _checked((x, weight, bias, target, reduction, *options), [False] * 3)
    sharding = Sharding(x, whole_dims=[x.dim() - 1])
    local = _loss(
        sharding.local(x, x.shape),
        sharding.local(weight, ()),
        None if bias is None else sharding.local(bias, ()),
        sharding.local(target, (*target.shape, 1)),
        "none" if reduction == "none" else "sum",
        *options,
    )
    if reduction == "none":
        return sharding.whole(local, target.shape, dense_strides(target.shape, range(target.dim())))
    return reduced(sharding.whole(local, (), ()), target, options[0], reduction)


def _loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: str, *options: Any
) -> Tensor:
    if is_dtensor(x):
        return _on_shards(x, weight, bias, target, reduction, *options)
    if not torch.compiler.is_compiling() and is_transformed():
        return _composite(x, weight, bias, target, reduction, *options)
    # Taking the gradients in this pass saves a product. float16 has to wait for the loss's scale.
    early = torch.is_grad_enabled() and reduction != "none" and not x.dtype == weight.dtype == torch.float16
    needs = [early and tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
    return _FORWARD(x, weight, bias, target, reduction, *options, needs)[0]


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, target)`, without holding all the logits or computing ignored rows.

    Args:
        x: `[..., width]`.
        weight: `[classes, width]`, as in `torch.nn.Linear`. Under autocast, it and `x` are cast as there.
        target: `[...]`. It and the options are as in `cross_entropy`.
        bias: `[classes]`.

    >>> linear_cross_entropy(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    _check_storage(x, weight, bias, target)  # before PyTorch's own ops read them
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, weight = (t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for t in (x, weight))
    return _loss(x, weight, bias, target, reduction, ignore_index, label_smoothing, softcap, z_loss)
