"""One training step of each package on a device that is set up in Python, and has no values.

Run as a script, since a process can have only one such device. It prints as JSON, for each step, what a step
after the first asks of the device.
"""

import collections
import json
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import clipgrad
import fusedops
import opfuser as ops

aten = torch.ops.aten
backend_registration._setup_privateuseone_for_python_backend("other")
DEVICE = torch.device("other", 0)
FAKE = FakeTensorMode()
READS = {aten.item, aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}


class Audit(TorchDispatchMode):
    """Counts what makes the host wait, and what a GPU would compute otherwise than a CPU does."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back as ops on local tensors.
        if op.namespace == "fusedops":  # Look inside, at the implementation for a device without kernels.
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op.namespace == "prim" or torch._guards.active_fake_mode():  # DTensor works out shapes in one.
            return op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        there = [tensor for tensor in tensors if tensor.device == DEVICE]
        if not there and getattr(kwargs.get("device"), "type", None) != DEVICE.type:
            return op(*args, **kwargs)
        if op.overloadpacket in READS:
            self.counts["reads"] += 1
            return 1
        if op.overloadpacket in (aten.mul, aten.mul_, aten.div, aten.div_) and len(there) == 2:
            scale, other = sorted(there, key=torch.Tensor.dim)
            self.counts["rounded scales"] += (
                not scale.dim() and other.dim() and other.itemsize == 2 < scale.itemsize
            )
        args, kwargs = tree_map_only(torch.Tensor, as_fake, (args, kwargs))
        with FAKE:
            result = op(*args, **kwargs)
        self.counts["ops"] += not op.is_view and "empty" not in op.name()
        if op.overloadpacket in (aten._to_copy, aten.copy_) and result.device != tensors[-1].device:
            self.counts["uploads" if result.device == DEVICE else "reads"] += 1
        return result


def as_fake(tensor):
    return tensor if isinstance(tensor, FakeTensor) else FAKE.from_tensor(tensor.detach())


def read_at_once(tensor):
    """A real `tolist` waits once, and not for each element. These are a head's counted and wrong targets."""
    tensor.sum().item()
    return [3, 0]


def leaf(*shape):
    return torch.empty(shape, dtype=torch.bfloat16).to(DEVICE).requires_grad_()


def target(rows):
    return torch.zeros(rows, dtype=torch.int64, device=DEVICE)


def with_gradients(outputs, inputs):
    return outputs, torch.autograd.grad(outputs.sum(), inputs)


def row_ops():
    x, weight = leaf(4, 16), leaf(16)

    def step():
        y, s = fusedops.add_layer_norm(x, x, weight, weight, gate=weight)
        y = fusedops.glu(fusedops.rms_norm(y, weight), fusedops.bias_act(s, weight))
        y = fusedops.rope(fusedops.mul_add(y, s, weight), weight[:3], weight[:3])
        return with_gradients(fusedops.cross_entropy(y, target(4)), [x, weight]), fusedops.quantize(y)

    return step, list


def head():
    inputs = x, weight, bias = leaf(4, 16), leaf(50, 16), leaf(50)
    return lambda: with_gradients(
        fusedops.linear_cross_entropy(x, weight, target(4), bias=bias), inputs
    ), list


def pipeline(*layers, recipe=None, extra=(), prepare=lambda model: model, **options):
    model, x = prepare(ops.Sequential(*layers, **options).bfloat16().to(DEVICE)), leaf(32, 16)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        with ops.autocast(recipe is not None, recipe=recipe):
            y = model(x, *extra)
        return with_gradients(y, [x, *trained])

    return step, lambda: [m.amax_history for m in model.modules() if hasattr(m, "amax_history")]


def block(**parallel):
    column, row = (
        {"tensor_parallel_mode": mode, **parallel} if parallel else {} for mode in ("column", "row")
    )
    body = ops.RMSNorm(16), ops.Linear(16, 64, **column), ops.SwiGLU(), ops.Linear(32, 16, **row)
    return ops.Residual(*body)


def clipping(policy, marked=False, **options):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).bfloat16()).to(DEVICE)
    if marked:
        clipgrad.mark_sharded(model[0], dist.group.WORLD, dim=1)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    clipper = clipgrad.Clipper(model, policy, **options)

    def step():
        norms = [clipgrad.clip_grad_norm_(model, 1.0, p) for p in (2, 3)]
        clipgrad.clip_grad_value_(model, 1.0)
        return norms, clipper.clip(), [parameter.grad for parameter in model.parameters()]

    return step, lambda: list(clipper.policy.state.values())


STEPS = {
    "row ops": row_ops,
    "head": head,
    "linear": lambda: pipeline(ops.Linear(16, 16, bias=False)),
    "block": lambda: pipeline(block(), ops.Dropout(0.1), ops.LayerNorm(16)),
    "tiled block": lambda: pipeline(block(), recompute="tiled"),
    "pipeline head": lambda: pipeline(ops.Linear(16, 50), ops.CrossEntropy(), extra=[target(32)]),
    "tensor parallel": lambda: pipeline(block(sequence_parallel=True)),
    "fp8 linear": lambda: pipeline(ops.Linear(16, 16, bias=False), recipe=ops.CurrentScaling()),
    "fp8 rows": lambda: pipeline(block(), recipe=ops.CurrentScaling(rowwise=True)),
    "fp8 delayed": lambda: pipeline(block(), recipe=ops.DelayedScaling()),
    "fp8 evaluated": lambda: pipeline(block(), recipe=ops.DelayedScaling(), prepare=nn.Module.eval),
    "fp8 frozen": lambda: pipeline(
        block(), recipe=ops.DelayedScaling(), prepare=lambda m: m.requires_grad_(False)
    ),
    "zclip": lambda: clipping(clipgrad.ZClip(), unclipped=lambda name, _: "bias" in name),
    "autoclip": lambda: clipping(clipgrad.AutoClip()),
    "agc on two ranks": lambda: clipping(clipgrad.AGC(), marked=True),
}


def audited(build, audit):
    step, state = build()
    step()
    before = state()
    audit.counts.clear()
    results = tree_leaves(step())
    devices = {str(getattr(result, "_local_tensor", result).device) for result in (*results, *before)}
    moved = sum(old is not new for old, new in zip(before, state(), strict=True))
    return {"devices": sorted(devices), "state": len(before), "moved state": moved, **audit.counts}


if __name__ == "__main__":
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    dist.all_gather_object = lambda gathered, own, group: gathered.__setitem__(slice(None), [own] * 2)
    report = {}
    FakeTensor.tolist = read_at_once
    with Audit() as audit, torch.autograd.set_multithreading_enabled(False):
        for name, build in STEPS.items():
            try:
                report[name] = audited(build, audit)
            except Exception:
                report[name] = {"error": traceback.format_exc()}
    print(json.dumps(report))
