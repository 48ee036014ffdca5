import copy

import pytest
import torch
from cases import as_tuple, strides_that_count, views

import fusedops
from fusedops._patch import RULES, blocks, layers, probe

MODULES = [
    ("RMSNorm", (24,), {}),
    ("RMSNorm", ((5, 24),), {"eps": 0.1}),
    ("RMSNorm", (24,), {"elementwise_affine": False}),
    ("LayerNorm", (24,), {}),
    ("LayerNorm", ([5, 24],), {"bias": False}),
    ("LayerNorm", (24, 0.1, False), {}),
]


@pytest.mark.parametrize(("name", "args", "options"), MODULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_modules_match_torch(name, args, options, dtype, device):
    ours, theirs = (getattr(nn, name)(*args, **options, dtype=dtype) for nn in (fusedops.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = (torch.randn(3, 5, 24, dtype=dtype) * 1e-3).requires_grad_()  # small enough for eps to matter
    grad = torch.randn_like(x)
    results = [[y := m(x), *torch.autograd.grad(y, [x, *m.parameters()], grad)] for m in (ours, theirs)]
    for result, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            result, expected, rtol=0, atol=4 * torch.finfo(dtype).eps * expected.abs().max().item()
        )


def test_the_width_is_checked_without_a_weight():
    with pytest.raises(ValueError, match=r"layer_norm: x has shape \(2, 3\), but normalized_shape is \(4,\)"):
        fusedops.nn.LayerNorm(4, elementwise_affine=False)(torch.ones(2, 3))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_nested_tensors_and_fx(name):
    module, x = getattr(fusedops.nn, name)(8), torch.randn(5, 8)
    nested = torch.nested.nested_tensor(list(x.split(3)), layout=torch.jagged)
    torch.testing.assert_close(module(nested).values(), module(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(torch.nn.Sequential(module))(x), module(x))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("dims", [1, 2])
def test_strides_are_torchs(name, dims, device):
    for x in views(8):
        ours, theirs = (getattr(nn, name)(x.shape[-dims:])(x) for nn in (fusedops.nn, torch.nn))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
        assert strides_that_count(ours) == strides_that_count(theirs), x.stride()


class Chain(torch.nn.RMSNorm):
    """As model libraries write it."""

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = torch.nn.LayerNorm(8), torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        y = self.norm(x)
        return x + y * self.gate, x * self.gate + y, self.norm(y + x) * x + self.gate


def test_strides_of_patched_modules(monkeypatch):
    monkeypatch.setattr("fusedops._patch.rule.SMALL", 0)
    chain = layers.norm_rule("", lambda m: layers.Norm(False, m.normalized_shape, m.eps, m.weight))
    monkeypatch.setitem(RULES, (__name__, "Chain"), chain)
    monkeypatch.setitem(RULES, (__name__, "Gated"), blocks.block_rule("", lambda _: {"x": probe.noise(3, 8)}))
    for module in torch.nn.LayerNorm(8), torch.nn.RMSNorm(8), torch.nn.GELU(), Chain(8, 1e-6), Gated():
        patched = copy.deepcopy(module)
        assert not fusedops.patch(patched).left
        for x in views(8):
            for ours, theirs in zip(as_tuple(patched(x)), as_tuple(module(x)), strict=True):
                assert strides_that_count(ours) == strides_that_count(theirs), (module, x.shape, x.stride())
