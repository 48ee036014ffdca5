"""`glu` on the two halves of one tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fusedops


def plain(gate, up):
    return F.silu(gate) * up


@pytest.mark.parametrize("cut", [lambda h: h.chunk(2, -1), lambda h: h.split([128, 128], 2)])
@pytest.mark.parametrize("recomputed", [False, True])
def test_backward_copies_nothing(cut, recomputed):
    def block(glu):
        return glu(*cut((x * 2).view(4, 200, 256)))

    x, grad = torch.randn(800, 256, requires_grad=True), torch.randn(4, 200, 128)
    y = checkpoint(block, fusedops.glu, use_reentrant=False) if recomputed else block(fusedops.glu)
    with profile(profile_memory=True) as recording:
        result = torch.autograd.grad(y, x, grad)
    assert not any(event.cpu_memory_usage > 0 for event in recording.events() if event.name == "aten::cat")
    assert type(result[0]) is torch.Tensor
    torch.testing.assert_close(result, torch.autograd.grad(block(plain), x, grad))


USES = {
    "gradients of the halves": lambda glu, h, a, b: torch.autograd.grad(glu(a, b).sum(), (a, b, h)),
    "a half used again": lambda glu, h, a, b: torch.autograd.grad((glu(a, b) + a).sum(), h),
    "twice": lambda glu, h, a, b: torch.autograd.grad((glu(a, b) * glu(a, b)).sum(), h),
    "swapped": lambda glu, h, a, b: torch.autograd.grad(glu(b, a).sum(), h),
    "one half twice": lambda glu, h, a, b: torch.autograd.grad(glu(a, a).sum(), h),
    "a late hook": lambda glu, h, a, b: (
        y := glu(a, b).sum(),
        a.register_hook(lambda grad: 3 * grad) is None,
        torch.autograd.grad(y, h),
    )[2],
    "second order": lambda glu, h, a, b: torch.autograd.grad(
        torch.autograd.grad(glu(a, b).sum(), h, create_graph=True)[0].square().sum(), h
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dim", [0, -1])
def test_autograd_sees_the_halves_as_usual(use, dim, device):
    h = torch.randn(512, 512, requires_grad=True)
    results = [USES[use](glu, h, *h.chunk(2, dim)) for glu in (fusedops.glu, plain)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
