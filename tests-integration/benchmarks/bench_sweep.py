"""Every public function, in each way of calling it, on awkward inputs. The rival is plain PyTorch."""

import io
import itertools
import pickle
import tempfile
from functools import partial
from pathlib import Path

import bench_clipgrad
import bench_fusedops
import bench_opfuser
import bench_patch
import bench_tqtensor
import torch
import torch.nn.functional as F
from bench_fusedops import DTYPES, as_tuple
from timer import Race, compiled
from torch import nn

import clipgrad
import fusedops
import opfuser as ops
import tqtensor

SHAPES = {
    "odd": (1237, 1531),
    "one_row": (1, 4099),
    "long": (3, 700_001),
    "single": (1, 2_000_003),
    "narrow": (300_000, 6),
    "thin": (50_000, 40),
    "sliced": (1237, 1531),
    "stepped": (1237, 1531),
    "transposed": (1237, 1531),
    "tenfold": (72_000, 4608),
}
VIEWS = {
    "sliced": lambda x: F.pad(x, (3, 2))[..., 3:-2],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
}


def quantize(x):
    scale = x.abs().amax().float() / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


OPS = bench_fusedops.OPS | {
    "packed_glu": ("heads", fusedops.packed_glu, bench_opfuser.SwiGLU()),
    "angle": ("x", fusedops.angle, torch.angle),
    "quantize": ("x", fusedops.quantize, quantize),
}
FORWARD_ONLY = ("angle", "quantize")


def operands(op, shape, dtype):
    kinds, (rows, width) = OPS[op][0].split(), SHAPES[shape]
    width += width % 2 if "heads" in kinds else 0
    sizes = {"x": (rows, width), "heads": (rows, width), "gate": (1, width), "table": (rows, width // 2)}
    for kind in kinds:
        if kind == "target":
            yield torch.randint(width, (rows,))
            continue
        tensor = torch.empty(sizes.get(kind, (width,)), dtype=DTYPES[dtype]).uniform_(-2, 2)
        tensor = VIEWS[shape](tensor) if shape in VIEWS and kind in ("x", "heads") else tensor
        yield tensor.requires_grad_(kind != "table")


def passes(direction, function, inputs, parameters=()):
    if direction == "forward":
        return torch.no_grad()(partial(function, *inputs))
    leaves = [*(tensor for tensor in inputs if tensor.requires_grad), *parameters]
    grads = [torch.ones_like(y, memory_format=torch.contiguous_format) for y in as_tuple(function(*inputs))]
    return lambda: torch.autograd.grad(function(*inputs), leaves, grads)


def op_race(op, shape, dtype, direction, way):
    (_, ours, plain), inputs = OPS[op], list(operands(op, shape, dtype))
    rivals = {"eager": plain}
    if way in ("compiled", "versus_compile"):
        rivals["compile"] = compiled(plain)
    if way == "compiled":
        ours = torch.compile(ours, fullgraph=True, dynamic=False)
    elif way == "torch.ops":
        ours = getattr(torch.ops.fusedops, op)
    calls = {name: passes(direction, function, inputs) for name, function in rivals.items()}
    return Race(passes(direction, ours, inputs), calls)


def varying_race(op, direction):
    """Each call has a number of rows that none had before, as unpadded batches do."""
    (kinds, *functions), inputs = OPS[op], list(operands(op, "odd", "bf16"))
    by_row = [kind not in ("weight", "head_weight", "gate") for kind in kinds.split()]

    def call(function, lengths):
        rows = next(lengths)
        cut = [t[:rows].detach() if flag else t for t, flag in zip(inputs, by_row, strict=True)]
        if direction == "forward":
            return passes(direction, function, cut)()
        leaves = [t.requires_grad_() for t, full in zip(cut, inputs, strict=True) if full.requires_grad]
        outputs = as_tuple(function(*cut))
        return torch.autograd.grad(outputs, leaves, outputs)

    ours, plain = (partial(call, function, itertools.count(256)) for function in functions)
    return Race(ours, {"eager": plain}, rounds=41)


def patched(module):
    return bench_patch.with_patched(module)[0]


def fused(module):
    return ops.fuse(nn.Sequential(*module))


def mlp(width):
    return nn.Sequential(*bench_opfuser.classic(nn, width, 4 * width))


# name: (ours, plain), each from the width
MODULES = {
    "fusedops.nn.RMSNorm": (fusedops.nn.RMSNorm, nn.RMSNorm),
    "fusedops.nn.LayerNorm": (fusedops.nn.LayerNorm, nn.LayerNorm),
    "patch.RMSNorm": (lambda width: patched(nn.RMSNorm(width)), nn.RMSNorm),
    "patch.LayerNorm": (lambda width: patched(nn.LayerNorm(width)), nn.LayerNorm),
    "patch.GELU": (lambda _: patched(nn.GELU()), lambda _: nn.GELU()),
    "opfuser.RMSNorm": (ops.RMSNorm, nn.RMSNorm),
    "opfuser.LayerNorm": (ops.LayerNorm, nn.LayerNorm),
    "opfuser.GELU": (lambda _: ops.GELU(), lambda _: nn.GELU("tanh")),
    "opfuser.ReLU": (lambda _: ops.ReLU(), lambda _: nn.ReLU()),
    "opfuser.Dropout": (lambda _: ops.Dropout(0.1), lambda _: nn.Dropout(0.1)),
    "opfuser.Linear": (lambda width: ops.Linear(width, 72), lambda width: nn.Linear(width, 72)),
}


def module_race(makers, x, direction):
    modules = [make(x.shape[-1]).to(x.dtype) for make in makers]
    ours, plain = (passes(direction, module, [x], list(module.parameters())) for module in modules)
    return Race(ours, {"eager": plain})


def layer_race(name, shape, dtype, direction):
    return module_race(MODULES[name], next(operands("angle", shape, dtype)), direction)


def patches_race(name, dtype, direction):
    """As a patch embedding leaves its tokens: a convolution's output, transposed."""
    x = torch.randn(4, 1152, 1024).to(DTYPES[dtype]).mT.requires_grad_()
    return module_race(MODULES[name], x, direction)


PIPELINES = {"one_row": (1, 600), "odd": (333, 151), "narrow": (50_000, 6), "short": (24, 1000)}


def pipeline_race(shape, direction):
    x = torch.randn(PIPELINES[shape], requires_grad=True)
    return module_race((lambda width: fused(mlp(width)), mlp), x, direction)


HEADS = {"one_row": (1, 600, 50_257), "odd": (333, 151, 5003), "few_classes": (20_000, 96, 10)}


def head_race(shape, direction):
    rows, width, classes = HEADS[shape]
    x, weight = (torch.randn(size, width, requires_grad=True) for size in (rows, classes))
    functions = fusedops.linear_cross_entropy, lambda x, w, target: F.cross_entropy(F.linear(x, w), target)
    inputs = x, weight, torch.randint(classes, (rows,))
    ours, plain = (passes(direction, function, inputs) for function in functions)
    return Race(ours, {"eager": plain})


GRADIENTS = bench_clipgrad.MODELS | {"single": [(30_000_001,)], "tiny": [(7,)] * 5000}
# name: (ours, PyTorch's), each on a list of parameters
CLIPPING = {
    f"grad_norm.{p}": (
        partial(clipgrad.grad_norm, norm_type=p),
        lambda params, p=p: nn.utils.get_total_norm([param.grad for param in params], p),
    )
    for p in (1, 2, 3, "inf")
} | {
    name: tuple(partial(getattr(module, name), **limit) for module in (clipgrad, nn.utils))
    for name, limit in {"clip_grad_norm_": {"max_norm": 1e9}, "clip_grad_value_": {"clip_value": 9}}.items()
}


def clipping_race(function, model, dtype):
    shapes = GRADIENTS.get(model, GRADIENTS["odd"])
    params = [nn.Parameter(torch.empty(shape, dtype=DTYPES[dtype])) for shape in shapes]
    for param in params:
        param.grad = VIEWS.get(model, torch.clone)(torch.empty_like(param).uniform_(-2, 2))
    ours, plain = (partial(call, params) for call in CLIPPING[function])
    return Race(ours, {"torch": plain})


BATCHES = {name: bench_tqtensor.BATCHES[name] for name in ("tiny", "dict5120", "4x256", "9x8MB")} | {
    "scalars": lambda: [torch.tensor(i) for i in range(5000)],
    "records": lambda: [{"x": torch.ones(i % 9), "name": str(i), "step": i} for i in range(2000)],
    "views": lambda: {name: view(torch.ones(1237, 1531)) for name, view in VIEWS.items()},
    "text": lambda: {"prompts": [f"prompt {i}" * 20 for i in range(5000)], "rewards": [0.5] * 5000},
}


def packing_race(name):
    batch = BATCHES[name]()

    def through_torch_save():
        torch.save(batch, file := io.BytesIO())
        file.seek(0)
        return torch.load(file)

    rivals = {"pickle": lambda: pickle.loads(pickle.dumps(batch, 5)), "torch.save": through_torch_save}
    return Race(lambda: tqtensor.unpack(tqtensor.pack(batch)), rivals)


def file_race(name):
    batch, folder = BATCHES[name](), tempfile.TemporaryDirectory()

    def through(save, load):
        path = Path(folder.name, save.__module__)
        save(batch, path)
        return load(path)

    theirs = partial(through, torch.save, partial(torch.load, mmap=True))
    return Race(partial(through, tqtensor.save, tqtensor.load), {"torch.save": theirs})


def column_race(function):
    batch, rows = BATCHES["4x256"](), torch.randperm(256)[:100].tolist()
    packed = tqtensor.pack(batch)
    if function == "jagged":
        theirs = partial(torch.nested.as_nested_tensor, batch["f0"], layout=torch.jagged)
        return Race(partial(packed.jagged, "f0"), {"torch": theirs})
    copies = lambda: {key: [column[row].clone() for row in rows] for key, column in batch.items()}  # noqa: E731
    return Race(partial(packed.select, rows=rows), {"torch": copies})


def regions_race():
    dtypes, shapes = [torch.float32, torch.int64] * 1000, [(i % 50, 3) for i in range(2000)]
    one_by_one = lambda: [torch.empty(s, dtype=d) for d, s in zip(dtypes, shapes, strict=True)]  # noqa: E731
    return Race(partial(tqtensor.allocate_empty_tensors, dtypes, shapes), {"torch": one_by_one})


def cases():
    def each(label, race, *axes):
        for words in itertools.product(*axes):
            if not (words[0] in FORWARD_ONLY and "both" in words):
                yield " ".join([label, *words]), partial(race, *words)

    directions, usual = ("forward", "both"), [shape for shape in SHAPES if shape != "tenfold"]
    yield from each("op", op_race, OPS, usual, DTYPES, directions, ["function"])
    yield from each("op", op_race, ["rms_norm", "glu"], ["tenfold"], ["bf16"], ["both"], ["function"])
    simple = ["mul_add", "rms_norm", "layer_norm", "glu", "rope"]
    yield from each("op", op_race, simple, ["odd", "one_row"], ["bf16"], directions, ["torch.ops"])
    # Each of these waits for the compiler.
    yield from each("op", op_race, simple, ["narrow", "long"], ["bf16"], ["both"], ["versus_compile"])
    yield from each("op", op_race, simple, ["odd"], ["bf16"], ["both"], ["compiled"])
    yield from each("varying", varying_race, OPS, directions)
    layers = ["odd", "one_row", "narrow", "transposed"]
    yield from each("layer", layer_race, MODULES, layers, ["bf16", "fp32"], directions)
    yield from each(
        "patches", patches_race, ["patch.RMSNorm", "patch.LayerNorm"], ["bf16", "fp32"], directions
    )
    yield from each("pipeline", pipeline_race, PIPELINES, directions)
    yield from each("head", head_race, HEADS, directions)
    models = ["few", "tiny", "odd", "single", "transposed", "sliced"]
    yield from each("clipping", clipping_race, CLIPPING, models, DTYPES)
    yield from each("packing", packing_race, BATCHES)
    yield from each("file", file_race, BATCHES)
    yield from each("column", column_race, ["select", "jagged"])
    yield "regions", regions_race
