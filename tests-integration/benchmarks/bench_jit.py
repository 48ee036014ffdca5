"""`fusedops.jit` on formulas of real models, against torch.compile, and against the built-in ops."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from bench_fusedops import as_tuple, first_call, forward_race, training_race
from timer import Race

import fusedops

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
SIZES = {"large": (4096, 4096), "medium": (512, 2048), "small": (4, 768)}


def gated_norm(x, gate, weight):  # Mamba-2, Qwen3-Next
    y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return y * weight * F.silu(gate)


def sandwich_norm(residual, x, after, before):  # Gemma 2
    def norm(x, weight):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).type_as(
            x
        )

    residual = residual + norm(x, after)
    return norm(residual, before), residual


def clamped_glu(x):  # gpt-oss
    gate, up = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(min=-7.0, max=7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def capped_softmax(scores, mask):  # Gemma 2's attention
    return F.softmax((50 * torch.tanh(scores / 50)).masked_fill(mask, -1e4), dim=-1)


def entropy(logits):  # reinforcement learning
    log_p = F.log_softmax(logits.float(), dim=-1)
    return -(log_p.exp() * log_p).sum(-1)


def dynamic_tanh(x, alpha, weight, bias):  # DyT
    return torch.tanh(alpha * x) * weight + bias


def snake(x, alpha):  # BigVGAN, DAC
    return x + torch.sin(alpha * x).pow(2) / (alpha + 1e-9)


def spherical_step(x, update, rate):  # nGPT
    x = F.normalize(x, dim=-1)
    return F.normalize(x + rate.abs() * (F.normalize(update, dim=-1) - x), dim=-1)


def polynomial_norm(x, a, b, c):  # PolyNorm
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    return a * norm(x**3) + b * norm(x**2) + c * norm(x)


def recurrence_gate(x, reset, update, decay):  # RecurrentGemma
    log_a = -8 * torch.sigmoid(reset) * F.softplus(decay)
    return torch.exp(log_a), torch.sqrt(1 - torch.exp(2 * log_a) + 1e-6) * torch.sigmoid(update) * x


FORMULAS = {
    gated_norm: "x x weight",
    sandwich_norm: "x x weight weight",
    clamped_glu: "x",
    capped_softmax: "x mask",
    entropy: "x",
    dynamic_tanh: "x number weight weight",
    snake: "x weight",
    spherical_step: "x x weight",
    polynomial_norm: "x number number number",
    recurrence_gate: "x x x weight",
}


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight + bias


def glu(gate, up):
    return F.silu(gate) * up


BUILT_IN = {rms_norm: "x weight", layer_norm: "x weight weight", glu: "x x"}


def operands(kinds, size, dtype):
    rows, width = SIZES[size]
    shapes = {"x": (rows, width), "weight": (width,), "number": (1,)}
    return [
        torch.rand(width) < 0.1 if kind == "mask" else torch.randn(shapes[kind]).to(dtype).requires_grad_()
        for kind in kinds.split()
    ]


def formula_race(function, size, dtype, race):
    return race(fusedops.jit(function), function, operands(FORMULAS[function], size, DTYPES[dtype]))


def built_in_race(function, size, dtype, passes):
    inputs = operands(BUILT_IN[function], size, DTYPES[dtype])
    grads = [torch.randn_like(output) for output in as_tuple(function(*inputs))]

    def call(op):
        if passes == "forward":
            return partial(op, *(tensor.detach() for tensor in inputs))
        return lambda: torch.autograd.grad(op(*inputs), inputs, grads)

    return Race(call(fusedops.jit(function)), {"built in": call(getattr(fusedops, function.__name__))})


def launch_race():
    inputs = [tensor.detach() for tensor in operands("x x weight", "small", torch.float32)]
    ours = fusedops.jit(lambda a, b, c: a + b * c)
    return Race(partial(ours, *inputs), {"addcmul": partial(torch.addcmul, *inputs)})


FIRST_CALL = """
import time, torch, fusedops
x = torch.ones(4, 64)
start = time.perf_counter()
fusedops.jit(lambda x, g: x * x.pow(2).mean(-1, keepdim=True).rsqrt() * torch.nn.functional.silu(g))(x, x + 1)
print(time.perf_counter() - start)
"""


def cases():
    yield "jit first_call cold", partial(first_call, FIRST_CALL, warm=False)
    yield "jit first_call warm", partial(first_call, FIRST_CALL, warm=True)
    yield "jit launch", launch_race
    passes = {"forward": forward_race, "both": training_race}
    for size, dtype, name in itertools.product(SIZES, DTYPES, passes):
        for function in FORMULAS:
            race = partial(formula_race, function, size, dtype, passes[name])
            yield f"jit {function.__name__} {size} {dtype} {name}", race
        for function in BUILT_IN:
            race = partial(built_in_race, function, size, dtype, name)
            yield f"jit plain {function.__name__} {size} {dtype} {name}", race
