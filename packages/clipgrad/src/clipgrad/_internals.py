"""Every private PyTorch name that clipgrad relies on, and why. Those of trainers are in `_trainers`."""

import itertools
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# One call for a list of tensors. The public wrappers offer neither a dtype nor a factor of our own.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
# `torch.cat` of the flattened tensors, without a Python call for each.
concatenated = torch._C._nn.flatten_dense_tensors

# On a DTensor, `to_local()` and even the public properties cost more than the norm of a small tensor.
local_shard = operator.attrgetter("_local_tensor")
_NO_SPEC = types.SimpleNamespace(mesh=None, placements=())


def meshes_and_placements(tensors: Sequence[Tensor]) -> tuple[Iterator[Any], Iterator[Any]]:
    specs = list(map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(_NO_SPEC)))
    return map(operator.attrgetter("mesh"), specs), map(operator.attrgetter("placements"), specs)


def attributes(tensors: Sequence[Tensor], name: str) -> list[Any]:
    """An attribute of each tensor, without the cost of asking subclasses first."""
    with torch._C.DisableTorchFunctionSubclass():
        return list(map(operator.attrgetter(name), tensors))


def foreach_clamp_(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


def row_squares(rows: Tensor) -> Tensor:
    """Each 16-bit row's sum of squares in float32, as the gradient of a batch norm's weight.

    No other CPU op gives a float32 sum without first making a float32 copy, which takes as long again.
    """
    ones, x = rows.new_ones(len(rows), dtype=torch.float32), rows[None]
    statistics = torch.zeros_like(ones), ones, None, None
    return torch.ops.aten.native_batch_norm_backward.default(
        x, x, ones, *statistics, False, 0.0, (False, True, False)
    )[1]


def dtensor_types() -> "tuple[type[DTensor], ...]":
    """DTensor, for `isinstance`. Its module is slow to import, and until then there can be no instance."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def stored_values(sparse: Tensor) -> Tensor:
    """`values()` refuses an uncoalesced tensor, and coalescing copies, so it cannot be scaled in place."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def has_fsdp1(params: list[Tensor]) -> bool:
    """FSDP1's shards are plain tensors, which only this attribute gives away."""
    return any(map(hasattr, params, itertools.repeat("_fsdp_flattened")))


def shards_behind() -> dict[int, Tensor]:
    """FSDP2's sharded parameters, by the id of each gathered one that a module shows in their place now.

    Nothing leads from a gathered parameter to its module, so this goes through all that FSDP2 manages.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    shards = {}
    states = registry and registry._module_state_mapping
    for reference in list(states.values()) if states else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one, or None
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for each in group.fsdp_params if group is not None and not group.is_sharded else ():
                for name in "_unsharded_param", "_sharded_post_forward_param":
                    shards[id(getattr(each, name, None))] = each.sharded_param
    return shards


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of its parameters and children, which outlast whatever replaces one of those."""
    return module._parameters, module._modules


def takes_grad_scale(optimizer: object) -> bool:
    """The flag by which GradScaler knows an optimizer that reads `grad_scale` and `found_inf`.

    A trainer's wrapper passes the flag on but not those two, so only PyTorch's own `step` is trusted.
    """
    step = getattr(type(optimizer), "step", None)
    is_pytorchs = getattr(step, "__module__", "").startswith("torch.optim.")
    return is_pytorchs and vars(optimizer).get("_step_supports_amp_scaling", False)


def scaler_stage(scaler: GradScaler, optimizer: object) -> str:
    """READY, UNSCALED or STEPPED. Nothing public says whether gradients were already unscaled."""
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name


def record_verdict(scaler: GradScaler, optimizer: object, stage: str, found_inf: Tensor) -> None:
    """What `unscale_` or `step` leaves behind. The public route costs a pass, and sees only one rank."""
    state = scaler._per_optimizer_states[id(optimizer)]
    state["stage"], state["found_inf_per_device"] = OptState[stage], {found_inf.device: found_inf}
