"""Each op against eager PyTorch and torch.compile, and against a copy into fresh huge pages."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from timer import Race, compiled, medians, peak_bytes

import fusedops
from fusedops._runtime.memory import advise_huge_pages

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SIZES = {"large": (7200, 4608), "medium": (256, 3072), "small": (4, 3072)}
HEAD = 128
FEW_ROWS = 4, 768


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_pairs(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def modulate(x, scale, shift):
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


# name: (operands, ours, plain PyTorch)
OPS = {
    "mul_add": ("x x gate", fusedops.mul_add, torch.addcmul),
    "rms_norm": ("x weight", fusedops.rms_norm, rms),
    "layer_norm": ("x weight weight", fusedops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "modulated_norm": ("x gate gate", lambda x, a, b: fusedops.layer_norm(x, scale=a, shift=b), modulate),
    "add_rms_norm": ("x x weight", fusedops.add_rms_norm, lambda r, x, w: (rms(s := r + x, w), s)),
    "add_layer_norm": (
        "x x gate gate gate",
        lambda r, x, g, a, b: fusedops.add_layer_norm(r, x, gate=g, scale=a, shift=b),
        lambda r, x, g, a, b: (modulate(s := torch.addcmul(r, x, g), a, b), s),
    ),
    "glu": ("x x", fusedops.glu, lambda gate, up: F.silu(gate) * up),
    "bias_act": ("x weight", fusedops.bias_act, lambda x, bias: F.gelu(x + bias)),
    "rope": ("heads table table", fusedops.rope, rotate),
    "rms_norm_rope": (
        "heads head_weight table table",
        partial(fusedops.rms_norm_rope, interleaved=True),
        lambda x, w, cos, sin: rotate_pairs(rms(x, w), cos, sin),
    ),
    "cross_entropy": ("x target", fusedops.cross_entropy, lambda x, t: F.cross_entropy(x.float(), t)),
}


def operand(kind, rows, width, dtype):
    if kind == "target":
        return torch.randint(width, (rows,))
    shape = {
        "x": (rows, width),
        "gate": (1, width),
        "weight": (width,),
        "heads": (1, rows, width // HEAD, HEAD),
        "head_weight": (HEAD,),
        "table": (rows, 1, HEAD // 2),
    }[kind]
    return torch.randn(shape).to(dtype).requires_grad_(kind != "table")


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def copy_of(tensor):
    source = tensor.detach()
    return lambda: advise_huge_pages(torch.empty_like(source)).copy_(source), 2 * source.nbytes


def forward_race(ours, plain, inputs):
    inputs = [tensor.detach() for tensor in inputs]
    rivals = {"eager": partial(plain, *inputs), "compile": partial(compiled(plain), *inputs)}
    moved = sum(tensor.nbytes for tensor in (*inputs, *as_tuple(ours(*inputs))))
    return Race(partial(ours, *inputs), rivals, moved, copy_of(inputs[0]))


def training_race(ours, plain, inputs):
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    grads = [torch.randn_like(output) for output in as_tuple(ours(*inputs))]

    def both_passes(function):
        return lambda: torch.autograd.grad(function(*inputs), leaves, grads)

    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        ours(*inputs)
    moved = sum(t.nbytes for t in (*inputs, *grads, *grads, *leaves))
    moved += sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    rivals = {"eager": both_passes(plain), "compile": both_passes(compiled(plain))}
    return Race(both_passes(ours), rivals, moved, copy_of(inputs[0]))


def op_race(op, size, dtype, race):
    kinds, ours, plain = OPS[op]
    inputs = [operand(kind, *SIZES[size], DTYPES[dtype]) for kind in kinds.split()]
    return race(ours, plain, [tensor[None] for tensor in inputs] if op == "mul_add" else inputs)


def angle_race(dtype, side):
    x = torch.randn(side, side, dtype=dtype)
    moved = x.nbytes + fusedops.angle(x).nbytes
    return Race(
        partial(fusedops.angle, x), {"eager": partial(torch.angle, x)}, moved, copy_of(x.real.contiguous())
    )


def head_race(dtype, rows=2048, width=576, classes=49152):
    x = torch.randn(rows, width).to(dtype).requires_grad_()
    weight = (torch.randn(classes, width) * 0.02).to(dtype).requires_grad_()
    target, logits = torch.randint(classes, (rows,)), torch.randn(rows, classes).to(dtype)
    grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)

    def plain(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).float(), target)

    def both_passes(loss):
        return lambda: torch.autograd.grad(loss(x, weight, target), (x, weight))

    @torch.no_grad()
    def products():
        torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_x)
        torch.mm(logits.T, x, out=grad_weight)

    ours = both_passes(fusedops.linear_cross_entropy)
    rivals = {"eager": both_passes(plain), "compile": both_passes(compiled(plain)), "products": products}
    peaks = f"{peak_bytes(ours) / 1e6:.0f} MB, eager {peak_bytes(rivals['eager']) / 1e6:.0f} MB"
    return Race(ours, rivals, notes={"peak": peaks})


def launch_race(op, race):
    """A few rows, against the eager code that the op replaces and against one native op."""
    kinds, ours, plain = OPS[op]
    plain = (lambda a, b, c: a + b * c) if op == "mul_add" else plain
    inputs = [operand(kind, *FEW_ROWS, torch.float32) for kind in kinds.split()]
    if race == "forward":
        inputs, x = [tensor.detach() for tensor in inputs], torch.randn(FEW_ROWS)
        native = medians({"ours": partial(ours, *inputs), "op": partial(torch.addcmul, x, x, x)}, 0.2)
        notes = {"time": f"{native['ours'] / native['op']:.1f} addcmuls"}
        return Race(partial(ours, *inputs), {"eager": partial(plain, *inputs)}, notes=notes)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    grads = [torch.randn_like(output) for output in as_tuple(ours(*inputs))]

    def both_passes(function):
        return lambda: torch.autograd.grad(function(*inputs), leaves, grads)

    return Race(both_passes(ours), {"eager": both_passes(plain)})


def new_rows_race(op):
    """Another number of rows at each call, against as many calls on their mean."""
    kinds, ours, plain = OPS[op]

    def calls(function, counts):
        batches = [[operand(k, n, HEAD, torch.float32).detach() for k in kinds.split()] for n in counts]

        def run():
            for inputs in batches:
                function(*inputs)

        return run

    counts = range(2, 63)
    repeated = medians({"new": calls(ours, counts), "same": calls(ours, [32] * len(counts))}, 0.2)
    notes = {"time": f"{repeated['new'] / repeated['same']:.2f} of a repeated shape's"}
    return Race(calls(ours, counts), {"eager": calls(plain, counts)}, notes=notes)


FIRST_CALL = """
import time, torch, fusedops
x = torch.ones(4, 64)
start = time.perf_counter()
fusedops.layer_norm(x, x[0], x[0])
print(time.perf_counter() - start)
"""


def first_call(script, warm):
    """Seconds in a new process, numba's import included: the median of five."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = []
        for run in range(6):
            cache = {"NUMBA_CACHE_DIR": f"{folder}/{0 if warm else run}"}
            seconds.append(
                float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | cache))
            )
    return {"ms": statistics.median(seconds[1:]) * 1e3}


def cases():
    yield "first_call cold", partial(first_call, FIRST_CALL, warm=False)
    yield "first_call warm", partial(first_call, FIRST_CALL, warm=True)
    yield "linear_cross_entropy fp32 both", partial(head_race, torch.float32)
    if torch.backends.cpu.get_cpu_capability() != "AVX2":  # there, one run of a rival takes minutes
        yield "linear_cross_entropy bf16 both", partial(head_race, torch.bfloat16)
    for name, dtype in (DTYPES | {"complex64": torch.complex64}).items():
        for side in 2048, 4096:
            yield f"angle {side}x{side} {name} forward", partial(angle_race, dtype, side)
    for op in OPS:
        for name in "forward", "both":
            yield f"launch {op} fp32 {name}", partial(launch_race, op, name)
        yield f"new_rows {op} fp32 forward", partial(new_rows_race, op)
    passes = {"forward": forward_race, "both": training_race}
    for size, dtype, name, op in itertools.product(SIZES, DTYPES, passes, OPS):
        yield f"{op} {size} {dtype} {name}", partial(op_race, op, size, dtype, passes[name])
