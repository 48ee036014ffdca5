"""Models in plain PyTorch to compare with, and ways to watch a pipeline run."""

import contextlib
import importlib.util
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opfuser as ops

WIDTH, INNER = 8, 28
F64 = torch.float64
HAS_KERNELS = importlib.util.find_spec("fusedops") is not None


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def swiglu(x):
    half = x.shape[-1] // 2
    return F.silu(x[..., :half]) * x[..., half:]


def randomize(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.4)
    return module


def twins(fused, plain, dtype=F64):
    """Give both the same random parameters. Loading is strict, so this also checks the keys."""
    plain.to(dtype).load_state_dict(randomize(fused.to(dtype)).state_dict())
    return fused, plain


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def copy_into(parallel, plain):
    from torch.distributed.tensor import DTensor, distribute_tensor

    for ours, theirs in zip(parallel.parameters(), plain.parameters(), strict=True):
        is_sharded = isinstance(ours, DTensor)
        ours.detach().copy_(
            distribute_tensor(theirs.detach(), ours.device_mesh, ours.placements) if is_sharded else theirs
        )


def blocks(dtype=F64, bias=False, **options):
    """A gated MLP block from opfuser, and the same from torch.nn."""

    def body(lib, activation):
        up, down = lib.Linear(WIDTH, 2 * INNER, bias=bias), lib.Linear(INNER, WIDTH, bias=bias)
        return lib.RMSNorm(WIDTH, eps=1e-5), up, activation, down

    fused = ops.Sequential(ops.Residual(*body(ops, ops.SwiGLU())), **options)
    return twins(fused, nn.Sequential(Skip(*body(nn, Lambda(swiglu)))), dtype)


def mlp():
    layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH)
    return nn.Sequential(*layers)


def sample(*shape, dtype=F64):
    return torch.randn(shape or (3, 5, WIDTH), dtype=dtype, requires_grad=True)


def loss_of(outputs):
    """Weights every element differently, and the same way each time."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    ramps = [torch.arange(y.numel()).view(y.shape).add(i).cos() for i, y in enumerate(outputs)]
    return sum((y * ramp.to(y)).sum() for y, ramp in zip(outputs, ramps, strict=True))


def results(model, *inputs, call=None):
    """The outputs, and the gradients of every input and parameter that has one."""
    outputs = (model if call is None else call)(*inputs)
    wanted = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return outputs, torch.autograd.grad(loss_of(outputs), wanted)


def assert_same(fused, plain, *inputs, call=None, **tolerances):
    torch.testing.assert_close(results(fused, *inputs, call=call), results(plain, *inputs), **tolerances)


def count_nodes(output):
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and not hasattr(node, "variable"):
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return len(seen)


def kept_bytes(model, x):
    """The bytes that a call saves for backward, apart from parameters."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


class _Watcher(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def dispatched():
    """Yield a list that collects the name of each op that reaches PyTorch's dispatcher."""
    names = []
    with _Watcher(names):
        yield names


def fusions(model, *inputs):
    """The steps of the forward pass and of the backward pass, as `explain` names them."""
    tables = model.explain(*inputs).split("\n\n")[:2]
    return [[line.split("  ")[0] for line in table.splitlines()[1:]] for table in tables]


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as recording:
        call()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


class Scale(ops.BasicOperation):
    """A user's operation, written the usual way: both passes read `self.factor`."""

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.randn(WIDTH, dtype=F64))

    def op_forward(self, ctx, input_, **kwargs):
        ctx.save_for_backward(input_)
        return input_ * self.factor

    def op_backward(self, ctx, grad_output):
        (x,) = ctx.saved_tensors
        return grad_output * self.factor, [(grad_output * x).reshape(-1, WIDTH).sum(0)]


class PlainScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.randn(WIDTH, dtype=F64))

    def forward(self, x):
        return x * self.factor


def user_op_twins():
    fused = ops.Sequential(ops.Linear(WIDTH, WIDTH), ops.SiLU(), Scale())
    return twins(fused, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), PlainScale()))
