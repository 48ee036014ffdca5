"""The table of ops that every contract test runs over, each beside its plain PyTorch equivalent."""

import itertools
import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import fusedops

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


class Eager:
    """What users write without fusedops."""

    @staticmethod
    def mul_add(a, b, c):
        return (a + b * c).to(a.dtype)

    @staticmethod
    def modulate(y, scale, shift):
        y = y if scale is None else y * (1 + scale)
        return y if shift is None else y + shift

    @staticmethod
    def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0, scale=None, shift=None):
        if weight is None or (weight.dtype == x.dtype and not weight_offset):
            y = F.rms_norm(x, x.shape[-1:], weight, eps)
        else:
            y = F.rms_norm(x, x.shape[-1:], None, eps) * (weight + weight_offset)
        return Eager.modulate(y, scale, shift).to(x.dtype)

    @staticmethod
    def layer_norm(x, weight=None, bias=None, eps=1e-5, scale=None, shift=None):
        mixed = any(t is not None and t.dtype != x.dtype for t in (weight, bias))
        operands = [t.float() if mixed and t is not None else t for t in (x, weight, bias)]
        y = F.layer_norm(operands[0], x.shape[-1:], *operands[1:], eps)
        return Eager.modulate(y, scale, shift).to(x.dtype)

    @staticmethod
    def add_rms_norm(residual, x, gate=None, **options):
        s = Eager.mul_add(residual, x, 1 if gate is None else gate)
        return Eager.rms_norm(s, **options), s

    @staticmethod
    def add_layer_norm(residual, x, gate=None, **options):
        s = Eager.mul_add(residual, x, 1 if gate is None else gate)
        return Eager.layer_norm(s, **options), s

    @staticmethod
    def glu(gate, up, act="silu"):
        return (ACTIVATIONS[act](gate) * up).to(gate.dtype)

    @staticmethod
    def packed_glu(x, act="silu"):
        return Eager.glu(*x.tensor_split(2, -1), act)

    @staticmethod
    def bias_act(x, bias=None, act="gelu"):
        return ACTIVATIONS[act](x if bias is None else x + bias).to(x.dtype)

    @staticmethod
    def rope(x, cos, sin, interleaved=False, full_tables=False):
        rotated, rest = x.tensor_split([2 * cos.shape[-1]], -1)
        if interleaved:
            turned = torch.stack([-rotated[..., 1::2], rotated[..., 0::2]], -1).flatten(-2)
            doubled = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
        else:
            first, second = rotated.tensor_split(2, -1)
            turned = torch.cat([-second, first], -1)
            doubled = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        cos, sin = (cos, sin) if full_tables else doubled
        return torch.cat([(rotated * cos + turned * sin).to(x.dtype), rest], -1)

    @staticmethod
    def rms_norm_rope(x, weight, cos, sin, interleaved=False, full_tables=False, **options):
        return Eager.rope(Eager.rms_norm(x, weight, **options), cos, sin, interleaved, full_tables)

    @staticmethod
    def cross_entropy(
        logits, target, reduction="mean", softcap=None, z_loss=0.0, ignore_index=-100, **options
    ):
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        flat = logits.flatten(0, -2), target.flatten().long()
        losses = F.cross_entropy(*flat, reduction="none", ignore_index=ignore_index, **options).view_as(
            target
        )
        counted = target != ignore_index
        if z_loss:
            losses = losses + z_loss * logits.logsumexp(-1).square() * counted
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]

    @staticmethod
    def linear_cross_entropy(x, weight, target, bias=None, **options):
        dtype = torch.promote_types(x.dtype, weight.dtype)
        logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return Eager.cross_entropy(logits, target, **options)


@dataclass
class Case:
    """An op with options. Operands are written as shapes in B, S and D; H is D / 2 and Q about D / 4."""

    op: str
    operands: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        names = [operand.split(":")[0] for operand in self.operands.split()]
        return "-".join([self.op, *names[1:], *map(str, self.options.values())])

    def inputs(self, dtype, shape=(2, 5, 72), others=None, classes=37):
        """The first operand has `dtype`, and the rest have `others` if that is given."""
        batch, length, width = shape
        width += width % 2 if self.op == "packed_glu" or "rope" in self.op else 0
        sizes = {
            "B": batch,
            "S": length,
            "D": width,
            "H": width // 2,
            "Q": -(-width // 4),
            "1": 1,
            "V": classes,
        }
        inputs = {}
        for operand in self.operands.split():
            name, letters = operand.split(":")
            size = [sizes[letter] for letter in letters]
            if name == "target":
                target = torch.randint(sizes["V" if "V" in self.operands else "D"], size)
                target.view(-1)[1::3] = self.options.get("ignore_index", -100)
                inputs[name] = target
            else:
                spread = max(width, 1) ** -0.5 if letters == "VD" else 1  # as a head is initialised
                inputs[name] = (
                    (torch.randn(size) * spread).to(others if inputs and others else dtype).requires_grad_()
                )
        return inputs

    def fused(self, inputs):
        return as_tuple(getattr(fusedops, self.op)(**inputs, **self.options))

    def eager(self, inputs):
        return as_tuple(getattr(Eager, self.op)(**inputs, **self.options))


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


LOSS_OPTIONS = {
    "label_smoothing": 0.1,
    "softcap": 3.0,
    "z_loss": 0.01,
    "ignore_index": 0,
    "reduction": "none",
}

# The fullest form of each op.
MAIN = [
    Case("mul_add", "a:BSD b:BSD c:B1D"),
    Case("rms_norm", "x:BSD weight:D scale:B1D shift:B1D", {"weight_offset": 1.0}),
    Case("layer_norm", "x:BSD weight:D bias:D scale:BSD shift:B1D"),
    Case("add_rms_norm", "residual:BSD x:BSD weight:D"),
    Case("add_layer_norm", "residual:BSD x:BSD gate:B1D scale:B1D shift:B1D"),
    Case("glu", "gate:BSD up:BSD"),
    Case("packed_glu", "x:BSD", {"act": "gelu_tanh"}),
    Case("bias_act", "x:BSD bias:D"),
    Case("rope", "x:BSD cos:SH sin:SH"),
    Case("rms_norm_rope", "x:BSD weight:D cos:B1Q sin:B1Q", {"interleaved": True}),
    Case("cross_entropy", "logits:BSD target:BS", LOSS_OPTIONS),
    Case("linear_cross_entropy", "x:BSD weight:VD target:BS bias:V", {"z_loss": 0.01}),
]
ALL = [
    *MAIN,
    Case("mul_add", "a:BSD b:SD c:"),
    Case("mul_add", "a:BSD b:BS1 c:D"),
    Case("rms_norm", "x:BSD weight:D", {"eps": 0.0}),
    Case("layer_norm", "x:BSD"),
    Case("add_rms_norm", "residual:BSD x:BSD gate:BS1 scale:SD"),
    Case("add_layer_norm", "residual:BSD x:BSD weight:D bias:D"),
    *(Case("glu", "gate:BSD up:BSD", {"act": act}) for act in ACTIVATIONS if act != "silu"),
    Case("bias_act", "x:BSD", {"act": "silu"}),
    Case("rope", "x:BSD cos:Q sin:Q"),
    Case("rope", "x:BSD cos:BSH sin:BSH", {"interleaved": True}),
    Case("rope", "x:BSD cos:SD sin:SD", {"full_tables": True}),
    Case("rms_norm_rope", "x:BSD weight:D cos:B1D sin:B1D", {"full_tables": True, "interleaved": True}),
    Case("rms_norm_rope", "x:BSD weight:D cos:SH sin:SH", {"weight_offset": 1.0}),
    Case("cross_entropy", "logits:BSD target:BS"),
    Case("linear_cross_entropy", "x:BSD weight:VD target:BS", LOSS_OPTIONS),
]

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

main_cases = pytest.mark.parametrize("case", MAIN, ids=str)
kernel_cases = pytest.mark.parametrize("case", [c for c in MAIN if c.op != "linear_cross_entropy"], ids=str)
all_cases = pytest.mark.parametrize("case", ALL, ids=str)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def leaves(inputs):
    return {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}


def with_gradients(function, inputs, grads):
    """Outputs and gradients by name."""
    outputs = function(inputs)
    grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(leaves(inputs).values()), grads)
    return {**dict(enumerate(outputs)), **dict(zip(leaves(inputs), gradients, strict=True))}


def in_float64(inputs):
    return {
        name: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in inputs.items()
    }


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def check_accuracy(case, inputs, grads=None):
    """No further from float64 than eager PyTorch is, in root mean square.

    Two sets of rounding errors compare only statistically, so the margin shrinks as the sample grows.
    On top come two units of float32 rounding, for where eager happens to be exact.
    """
    grads = grads or [torch.randn_like(output) for output in case.eager(inputs)]
    exact = with_gradients(case.eager, in_float64(inputs), grads)
    eager = with_gradients(case.eager, inputs, grads)
    for name, result in with_gradients(case.fused, inputs, grads).items():
        assert (result.shape, result.dtype) == (eager[name].shape, eager[name].dtype), name
        assert torch.equal(result.isnan(), exact[name].isnan()), name
        if (count := result.numel()) and not result.isnan().all():
            size, allowed = rms(exact[name]), rms(eager[name] - exact[name])
            if case.op == "linear_cross_entropy" and name in ("x", "weight"):
                # The documented exception: a chunk's product is rounded before it is added or scaled.
                allowed = math.hypot(allowed, torch.finfo(result.dtype).eps / 4 * size)
            unit = torch.finfo(torch.float32).eps
            if count < 16:  # a handful of numbers may all be lucky in eager
                unit = max(torch.finfo(t.dtype).eps for t in (result, next(iter(inputs.values()))))
            assert rms(result - exact[name]) <= allowed * (1 + 6 / count**0.5) + 2 * unit * size, name


def views(width):
    """Every order in memory of up to four dimensions, with and without gaps, repeats and sizes of one."""
    for shape in (5, width), (3, 1, width), (2, 3, width), (2, 3, 5, width), (2, 1, 5, width):
        for order in itertools.permutations(range(len(shape))):
            dense = torch.empty_permuted(shape, order).normal_()
            wide = torch.empty_permuted([2 * size for size in shape], order).normal_()
            yield dense
            yield wide[tuple(slice(None, None, 2) for _ in shape)]
            yield wide[tuple(map(slice, shape))]
            yield from (dense.narrow(dim, 0, 1).expand(shape) for dim in range(len(shape)))


def strides_that_count(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
