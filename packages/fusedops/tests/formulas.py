"""Formulas as models write them, with the interface of `cases.Case`."""

import math

import torch
import torch.nn.functional as F

import fusedops

FORMULAS = {}


class Formula:
    """Shapes are letters: B and S count rows, D is the width, H is half of it, T thrice, and 1 is one."""

    op = "jit"

    def __init__(self, function, shapes):
        self.function, self.jitted, self.shapes = function, fusedops.jit(function), shapes.split()

    def __str__(self):
        return self.function.__name__

    def inputs(self, dtype, shape):
        batch, tokens, width = shape
        sizes = {"B": batch, "S": tokens, "D": width, "H": width // 2, "T": 3 * width, "1": 1, "2": 2}
        tensors = [torch.randn([sizes[c] for c in spec.strip("?.")]).to(dtype) for spec in self.shapes]
        return {
            f"t{i}": tensor > -0.5 if spec.endswith("?") else tensor.requires_grad_()
            for i, (spec, tensor) in enumerate(zip(self.shapes, tensors, strict=True))
        }

    def eager(self, inputs):
        return as_tuple(self.function(*inputs.values()))

    def fused(self, inputs):
        return as_tuple(self.jitted(*inputs.values()))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def formula(shapes):
    def register(function):
        FORMULAS[function.__name__] = Formula(function, shapes)
        return function

    return register


@formula("BSD BSD D")
def gated_norm(x, gate, weight, eps=1e-6):
    y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    return y * weight * F.silu(gate)


@formula("BSD D D")
def plain_layer_norm(x, weight, bias):
    centered = x - x.mean(-1, keepdim=True)
    return centered / torch.sqrt(centered.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


@formula("BSD BSD BT")
def modulated(x, update, modulation):
    shift, scale, gate = modulation[:, None].chunk(3, dim=-1)
    x = x + gate * update
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift, x


@formula("BSD")
def geglu_clamped(x):
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(min=-1.5, max=1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def rotate_half(x):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-second, first), dim=-1)


@formula("B2SD B1SD BSD BSD")
def grouped_rope(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


@formula("BSD D SH SH")
def normed_pairs(x, weight, cos, sin):
    x = F.rms_norm(x, weight.shape, weight, 1e-6)
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


@formula("BSD BSD")
def partial_pairs(x, other):
    first, second, rest = x[..., 0:4:2], x[..., 1:4:2], x[..., 4:]
    mixed = torch.cat([torch.stack((first * second, second - first), -1).flatten(-2), rest.exp()], -1)
    return mixed.softmax(-1) * other[..., :1], (mixed * other).amin(-1)


@formula("BSD B1D?")
def capped_softmax(scores, mask, cap=3.0):
    scores = (cap * torch.tanh(scores / cap)).masked_fill(~mask, torch.finfo(torch.float16).min)
    return F.softmax(scores, dim=-1)


@formula("BSD BS BS?")
def entropy(logits, weight, counts):
    log_p = F.log_softmax(logits, -1)
    return -(log_p.exp() * log_p).sum(-1) * weight * counts, torch.logsumexp(logits, -1)


@formula("BSD D")
def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / (alpha.abs() + 0.5)


@formula("BSD BSD D H")
def decaying(x, gate, decay, rate):
    log_a = -torch.sigmoid(gate) * F.softplus(decay) * torch.cat([rate.exp(), rate.cos()], -1)
    return F.normalize(log_a.tanh() * x, dim=-1) * decay.exp()


@formula("BSD BSD")
def similar(a, b):
    return torch.logaddexp(a, b), F.cosine_similarity(a, b, dim=-1)


@formula("BSD . D D")
def dynamic_tanh(x, alpha, weight, bias):
    return torch.tanh(alpha * x) * weight + bias


@formula("B1D 1SD BS")
def outer(a, b, scale):
    y = F.normalize(a * b, dim=-1)
    y += a.std(-1, keepdim=True) * math.sqrt(2)
    return y * scale.sigmoid()[..., None]
