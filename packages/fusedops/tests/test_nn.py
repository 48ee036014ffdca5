import pytest
import torch

import fusedops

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
