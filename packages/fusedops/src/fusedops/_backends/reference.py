"""Runs a program on PyTorch's own ops: for float64, for other devices and for higher derivatives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compiler.expression import ALL, COMPLEX, Address
from .._compiler.program import Program, Step
from .._compiler.rows import Arguments, Rows, compute_dtype
from .._compiler.signature import OUTPUT

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "pair": lambda first, second: (first, second),
    "normal_cdf": lambda x: 0.5 * torch.erfc(x * -math.sqrt(0.5)),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "bounded_exp": torch.exp,
    "power_of_two": torch.exp2,
}


# Elements at a time, which bound the temporaries. Fewer would leave an accelerator waiting for launches.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 17, 1 << 20


def run_in_blocks(program: Program, args: Arguments, rows: Rows, outputs: list[Tensor]) -> list[Tensor]:
    """Fill `outputs`, without holding any step's values for all the rows at once."""
    args.check_storage(program.inputs)
    tensors = args.tensors()
    first, rank = next(iter(tensors.values())), len(rows.shape)
    blocks = math.prod(rows.shape) // (_CPU_BLOCK if first.is_cpu else _DEVICE_BLOCK)
    dims = [dim for dim in range(rank if rows.elementwise else rank - 1) if rows.shape[dim] > 1]
    if blocks < 2 or not dims:
        return [out.copy_(result) for out, result in zip(outputs, run(program, args, rows), strict=True)]

    dim = next((dim for dim in dims if rows.shape[dim] >= blocks), max(dims, key=rows.shape.__getitem__))
    size, step = rows.shape[dim], -(-rows.shape[dim] // blocks)

    def is_cut(name: str, tensor: Tensor) -> bool:
        return rows.padded(name, tensor.shape, 1)[dim] == size

    def cut(name: str, tensor: Tensor, start: int) -> Tensor:
        own_dim = dim - rank + (name in rows.per_row)
        return tensor.narrow(own_dim, start, min(step, size - start)) if is_cut(name, tensor) else tensor

    # An output that lacks the dimension is a sum over it.
    sum_dtype = torch.float64 if first.is_cpu or first.is_cuda else compute_dtype(*tensors.values())
    totals = {
        name: out if is_cut(name, out) else torch.zeros_like(out, dtype=sum_dtype)
        for name, out in zip(rows.outputs, outputs, strict=True)
    }
    for start in range(0, size, step):
        targets = {name: cut(name, total, start) for name, total in totals.items()}
        block = dataclasses.replace(
            rows,
            shape=(*rows.shape[:dim], min(step, size - start), *rows.shape[dim + 1 :]),
            outputs={name: (tuple(target.shape), target.dtype) for name, target in targets.items()},
        )
        operands = Arguments(args.op, args | {name: cut(name, t, start) for name, t in tensors.items()})
        results = run_in_blocks(program, operands, block, [torch.empty_like(t) for t in targets.values()])
        for (name, target), result in zip(targets.items(), results, strict=True):
            (target.copy_ if is_cut(name, totals[name]) else target.add_)(result)
    return [
        out if out is total else out.copy_(total) for out, total in zip(outputs, totals.values(), strict=True)
    ]


def run(program: Program, args: Arguments, rows: Rows) -> list[Tensor]:
    args.check_storage(program.inputs)
    tensors = [arg for arg in args.values() if isinstance(arg, Tensor)]
    dtype = compute_dtype(*tensors)
    device = tensors[0].device
    shape = rows.padded("", rows.shape, 1)
    width, half = shape[-1], rows.half
    widths = program.widths(width, half)

    def load(address: Address) -> Any:
        tensor = args[address.name]
        tensor = tensor.reshape(rows.padded(address.name, tensor.shape, 1))
        if tensor.is_complex():
            return tensor.real, tensor.imag
        if (part := address.part) and part != ALL:
            start, count = part.offset + part.halves_before * half, widths[part.domain]
            tensor = tensor.narrow(-1, start, count * (1 + part.paired))
            if part.paired:
                return tensor[..., 0::2].to(dtype), tensor[..., 1::2].to(dtype)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def evaluate(step: Step, *operands: Any) -> Any:
        match step.op:
            case "load":
                return load(step.attr)
            case "constant" | "option" | "width":
                number = width if step.op == "width" else args.get(step.attr, step.attr)
                return torch.full((), number, dtype=dtype, device=device)
            case "spread" if isinstance(operands[0], tuple):
                return operands[0]
            case "spread":
                return operands[0].expand(*shape[:-1], widths.get(step.domain or "", 1))
            case "max" if not operands[0].shape[-1]:
                return operands[0].sum(-1, keepdim=True) - math.inf
            case "max":  # Unless marked, it only keeps an exponential in range, and has no derivative.
                return (operands[0] if step.attr else operands[0].detach()).amax(-1, keepdim=True)
            case "to_float":
                return operands[0].to(dtype)
            case "member":
                return operands[0][step.attr]
            case "round":
                return operands[0].to(getattr(torch, step.attr)).to(dtype)
            case "equals":
                return operands[0] == step.attr
            case "is_in_range":
                return (operands[0] >= 0) & (operands[0] < width)
            case "is_column":
                return operands[0] == torch.arange(width, device=device)
        return (_FUNCTIONS.get(step.op) or getattr(torch, step.op))(*operands)

    stored = {store.step for store in program.stores}
    last_use = {arg: index for index, step in enumerate(program.steps) for arg in step.args}
    values: dict[int, Any] = {}
    for index, step in enumerate(program.steps):
        values[index] = evaluate(step, *(values[arg] for arg in step.args))
        for arg in set(step.args) - stored:
            if last_use[arg] == index:
                del values[arg]

    results = []
    for name, (own_shape, own_dtype) in rows.outputs.items():
        pieces = [
            _columns(
                values[store.step],
                store.address,
                (*shape[:-1], widths.get(program.steps[store.step].domain or "", 1)),
            )
            for store in program.stores
            if store.address.name == OUTPUT + name
        ]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        results.append(whole.sum_to_size(rows.padded(name, own_shape, 1)).reshape(own_shape).to(own_dtype))
    return results


def _columns(value: Any, address: Address, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(value, tuple):
        return value.expand(shape)
    members = [member.expand(shape) for member in value]
    if address.part == COMPLEX:
        return torch.complex(*members)
    return torch.stack(members, -1).reshape(*shape[:-1], 2 * shape[-1])
