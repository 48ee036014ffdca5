"""Runs a program on PyTorch's own ops: for float64, for other devices and for higher derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._expression import Address
from .._program import Program, Step
from .._rows import Arguments, Rows, compute_dtype
from .._trace import OUTPUT

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "pair": lambda first, second: (first, second),
    "normal_cdf": lambda x: 0.5 * torch.erfc(x * -math.sqrt(0.5)),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True).detach(),
}


def run(program: Program, args: Arguments, rows: Rows) -> list[Tensor]:
    args.check_storage(program.inputs)
    tensors = [arg for arg in args.values() if isinstance(arg, Tensor)]
    dtype = compute_dtype(*tensors)
    device = tensors[0].device
    shape = rows.padded("", rows.shape, 1)
    width, half = shape[-1], rows.half
    widths = {None: 1, "all": width, "half": half, "rest": width - 2 * half}

    def load(address: Address) -> Any:
        tensor = args[address.name]
        tensor = tensor.reshape(rows.padded(address.name, tensor.shape, 1))
        if tensor.is_complex():
            return tensor.real, tensor.imag
        if address.part == "pairs":
            return tensor[..., 0 : 2 * half : 2].to(dtype), tensor[..., 1 : 2 * half : 2].to(dtype)
        cuts = {"low": (0, half), "high": (half, half), "rest": (2 * half, width - 2 * half)}
        tensor = tensor.narrow(-1, *cuts[address.part]) if address.part in cuts else tensor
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
                return operands[0].expand(*shape[:-1], widths[step.domain])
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
                values[store.step], store.address, (*shape[:-1], widths[program.steps[store.step].domain])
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
    if address.part == "complex":
        return torch.complex(*members)
    return torch.stack(members, -1).reshape(*shape[:-1], 2 * shape[-1])
