"""Wrong arguments get an error that names the op and the argument, and never reach a kernel."""

import pytest
import torch
from cases import leaves, main_cases
from torch.autograd import forward_ad

import fusedops

SPOILERS = {
    "too long": lambda t: torch.cat([t, t, t], -1),
    "extra dimensions": lambda t: t.expand(3, 3, 3, *t.shape),
    "dtype": lambda t: t.detach().to(torch.int16),
    "device": lambda t: t.to("meta"),
}


@main_cases
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_each_operand_is_checked(case, spoiler, device):
    inputs = case.inputs(torch.float32)
    case.fused(inputs)  # a cached plan must not let the next call through
    for name in list(inputs)[0 if spoiler == "dtype" else 1 :]:
        with pytest.raises(ValueError, match=rf"fusedops\.{case.op}: .*\b{name}\b"):
            case.fused(inputs | {name: SPOILERS[spoiler](inputs[name])})


ops, x, target = torch.ops.fusedops, torch.ones(3, 8), torch.tensor([0, 7, 2])
CALLS = {
    "rms_norm: x has 0 dimensions": lambda: ops.rms_norm(torch.tensor(1.0)),
    "rms_norm: weight has shape": lambda: ops.rms_norm(x, torch.ones(1)),
    "layer_norm: eps is nan": lambda: ops.layer_norm(x, eps=float("nan")),
    "mul_add: b must be a tensor": lambda: ops.mul_add(x, None, x),
    "mul_add: b must be a dense tensor": lambda: ops.mul_add(x, x.to_sparse(), x),
    "rms_norm: x must be a dense tensor": lambda: fusedops.rms_norm(
        torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    ),
    "glu: act is 'swish', but must be one of silu": lambda: ops.glu(x, x, "swish"),
    "packed_glu: x has 7 columns": lambda: ops.packed_glu(x[:, :7]),
    "rope: cos has 8 columns.*half as wide": lambda: ops.rope(x, x, x),
    "cross_entropy: target holds 8": lambda: ops.cross_entropy(x, target + 1),
    "cross_entropy: target holds -1": lambda: ops.cross_entropy(x, target - 1),
    "cross_entropy: target holds 4294967296": lambda: ops.cross_entropy(x, target + 2**32),
    "cross_entropy: label_smoothing is 1.5": lambda: ops.cross_entropy(x, target, label_smoothing=1.5),
    "cross_entropy: softcap is 0": lambda: ops.cross_entropy(x, target, softcap=0.0),
    "cross_entropy: ignore_index is 4294967296": lambda: ops.cross_entropy(x, target.int(), 2**32),
    "cross_entropy: z_loss is -1": lambda: ops.cross_entropy(x, target, z_loss=-1.0),
    "cross_entropy: reduction is 'avg'": lambda: fusedops.cross_entropy(x, target, reduction="avg"),
    "mul_add_backward: grad_y has shape": lambda: ops.mul_add_backward(x[:1], x, x, x, [True] * 3),
    "mul_add_backward: needs must have one flag": lambda: ops.mul_add_backward(x, x, x, x, [True]),
    "bias_act_backward: bias must be a tensor": lambda: ops.bias_act_backward(x, x, None, "gelu", [True] * 2),
    "add_rms_norm_backward: s has shape": lambda: ops.add_rms_norm_backward(
        x, None, x[:1], x, x, None, None, None, None, 1e-6, 0.0, [True] + [False] * 5
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_direct_calls(message):
    with pytest.raises(ValueError, match=message):
        CALLS[message]()


@pytest.mark.parametrize("bytes_left", [0, 16])
def test_a_freed_storage(bytes_left):
    """FSDP frees parameters this way."""
    weight = torch.ones(16)[8:]
    fusedops.rms_norm(x, weight)
    weight.untyped_storage().resize_(bytes_left)
    with pytest.raises(ValueError, match="rms_norm: the storage of weight"):
        fusedops.rms_norm(x, weight)


@main_cases
@pytest.mark.parametrize("mode", ["kernels", "float64", "autocast", "forward mode"])
def test_each_freed_operand_is_refused(case, mode, device):
    dtype = torch.float64 if mode == "float64" else torch.float32
    for name in case.inputs(dtype):
        inputs = case.inputs(dtype)
        inputs[name].untyped_storage().resize_(0)
        context = forward_ad.dual_level() if mode == "forward mode" else torch.autocast(device, enabled=False)
        with (
            torch.autocast(device) if mode == "autocast" else context,
            pytest.raises(ValueError, match=f"{case.op}: the storage of {name} "),
        ):
            case.fused(inputs)


@main_cases
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_operand_that_is_freed_before_backward_is_refused_or_not_read(case, create_graph, device):
    def gradients(freed):
        torch.manual_seed(0)
        inputs = case.inputs(torch.float32)
        outputs = case.fused(inputs)
        tensors = inputs | {"grad": torch.ones_like(outputs[0])}
        if freed:
            tensors[freed].untyped_storage().resize_(0)
        wanted = list(leaves(inputs).values())
        return torch.autograd.grad(outputs[0], wanted, tensors["grad"], create_graph=create_graph)

    expected = gradients(None)
    for name in *case.inputs(torch.float32), "grad":
        try:
            torch.testing.assert_close(gradients(name), expected)
        except ValueError as error:
            assert f"the storage of {name}" in str(error)


@pytest.mark.parametrize("name", ["x", "scale"])
def test_a_freed_operand_of_quantize(name):
    inputs = {"x": torch.ones(3, 8), "scale": torch.ones(())}
    inputs[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"quantize: the storage of {name} "):
        fusedops.quantize(**inputs)


def test_a_bad_target_under_torch_func_spoils_the_gradient():
    grad = torch.func.grad(fusedops.cross_entropy)(x, torch.tensor([0, 8, -100]))
    assert grad.isnan().all(1).tolist() == [False, True, False]
