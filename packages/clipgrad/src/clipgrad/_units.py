"""Clipping unit by unit, where a unit may be cut across ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ._backends.chunks import check_allocated
from ._gradients import gradient_of, local_tensor
from ._groups import all_reduce_, message_device, ranks_of, ranks_on
from ._internals import dtensor_types
from ._local import as_real
from ._marks import Marks, marks_of_each
from ._powers import DOUBLE_DTYPES, wide_dtype, widened

_WIDENED_ELEMENTS = 1 << 22  # at a time, to bound the memory of a float64 copy

Groups = tuple["dist.ProcessGroup", ...]


def sort_by_groups(named: Mapping[str, Tensor]) -> dict[Groups, list[Tensor]]:
    """Trainable parameters, by the groups across which their units are cut."""
    batches = defaultdict(list)
    for (name, param), marks in zip(named.items(), marks_of_each([*named.values()]), strict=True):
        if param.requires_grad:
            batches[_cutting_groups(name, param, marks or Marks())].append(param)
    return batches


def _cutting_groups(name: str, param: Tensor, marks: Marks) -> Groups:
    def cuts_units(dim: int) -> bool:
        return param.ndim < 2 or dim % param.ndim != 0

    groups, on_mesh = [], frozenset[int]()
    if isinstance(param, dtensor_types()):
        mesh = param.device_mesh
        if mesh.get_coordinate() is None:
            return ()
        on_mesh = ranks_on(mesh)
        for axis, placement in enumerate(param.placements):
            if hasattr(placement, "dim") and cuts_units(placement.dim):
                groups.append(mesh.get_group(axis))
    for group, dim in zip(marks.sharded, marks.dims, strict=True):
        if group.size() == 1 or ranks_of(group) <= on_mesh or dim == "whole":
            continue
        if dim is None:
            raise ValueError(
                f"AGC needs to know how {name} is sharded: give mark_sharded the dim that is cut, "
                'or dim="whole" if each rank holds a complete tensor, as with experts'
            )
        if cuts_units(dim):
            groups.append(group)
    return tuple(group for group in groups if group.size() > 1)


def clip_units_(
    batches: dict[Groups, list[Tensor]], clipping: float, eps: float, unscale: Tensor | float, finite: Tensor
) -> None:
    """Bring each unit of `unscale * gradient` within its limit, if `finite`. One collective a group."""
    for groups, params in batches.items():
        # Where there is a collective, a missing gradient takes part as zeros.
        params = params if groups else [param for param in params if gradient_of(param) is not None]
        squares = [torch.stack([_unit_squares(p, p), _unit_squares(p, gradient_of(p))]) for p in params]
        if groups:
            device = message_device(groups, params[0].device)
            message = torch.cat([each.to(device) for each in squares], 1)
            all_reduce_(message, [("unit's", group) for group in groups], dist.ReduceOp.SUM)
            squares = list(message.split([each.shape[1] for each in squares], 1))
        for param, each in zip(params, squares, strict=True):
            if (grad := gradient_of(param)) is None:
                continue
            grad = local_tensor(grad)
            weight_norms, grad_norms = each.to(grad.device).sqrt()
            limits, grad_norms = clipping * weight_norms.clamp(min=eps), grad_norms * unscale
            factors = torch.where((grad_norms > limits) & finite.to(grad.device), limits / grad_norms, 1.0)
            _scale_units_(grad, factors if grad.dtype in DOUBLE_DTYPES else factors.float())


def _unit_squares(param: Tensor, tensor: Tensor | None) -> Tensor:
    """The sum of squares in this rank's part of each unit."""
    weight = local_tensor(param)
    units = len(weight) if weight.ndim > 1 else 1
    if tensor is None or not weight.numel():
        return weight.new_zeros(units, dtype=wide_dtype(weight.device))
    if isinstance(tensor, dtensor_types()) and tensor.placements != getattr(param, "placements", None):
        raise ValueError(f"AGC needs each gradient placed as its parameter is, not as {tensor.placements}")
    local = local_tensor(tensor).detach().to_dense()
    check_allocated([local])
    rows = (local if local.ndim > 1 else local.reshape(1, -1)).split(
        math.ceil(_WIDENED_ELEMENTS * units / local.numel())
    )
    wide = widened(local.dtype, local.device)
    return torch.cat(
        [torch.linalg.vector_norm(block.flatten(1), dim=1, dtype=wide) for block in rows]
    ).square()


def _scale_units_(grad: Tensor, factors: Tensor) -> None:
    if not grad.numel():
        return
    if grad.layout != torch.strided:
        grad.copy_(grad * factors.view([-1] * bool(grad.ndim) + [1] * (grad.ndim - 1)).to(grad.dtype))
        return
    grad = as_real(grad[None] if grad.ndim < 2 else grad)
    grad.mul_(factors.view(-1, *[1] * (grad.ndim - 1)))
