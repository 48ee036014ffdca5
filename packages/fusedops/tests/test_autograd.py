import pytest
import torch
from cases import all_cases, in_float64, leaves, main_cases, with_gradients
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import fusedops


def positional(case, inputs):
    names = list(leaves(inputs))
    return lambda *tensors: case.fused(inputs | dict(zip(names, tensors, strict=True))), [
        inputs[n] for n in names
    ]


def random_grads(case, inputs):
    return [torch.randn_like(output) for output in case.eager(inputs)]


@all_cases
def test_gradcheck_to_second_order(case, device):
    function, tensors = positional(case, in_float64(case.inputs(torch.float32, (2, 2, 6))))
    assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@main_cases
def test_second_derivatives_through_the_kernels(case, device):
    def penalty(function, inputs):
        tensors = list(leaves(inputs).values())
        loss = sum(output.sin().sum() for output in function(inputs))
        grads = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    inputs = case.inputs(torch.float32, (2, 3, 8))
    expected = penalty(case.eager, in_float64(inputs))
    torch.testing.assert_close(penalty(case.fused, inputs), expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@main_cases
def test_nothing_is_written_and_a_graph_can_run_twice(case, device):
    inputs = case.inputs(torch.float32)
    grads = random_grads(case, inputs)
    before = [tensor.clone() for tensor in (*inputs.values(), *grads)]
    outputs, tensors = case.fused(inputs), list(leaves(inputs).values())
    runs = [torch.autograd.grad(outputs, tensors, grads, retain_graph=True) for _ in range(2)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    torch.testing.assert_close([*inputs.values(), *grads], before, rtol=0, atol=0)
    results = [*outputs, *runs[0], *runs[1]]
    assert len({t.data_ptr() for t in (*results, *inputs.values(), *grads)}) == len(results) + len(before)


@main_cases
def test_each_gradient_alone(case, device):
    inputs = case.inputs(torch.float32)
    grads = random_grads(case, inputs)
    together = with_gradients(case.fused, inputs, grads)
    for name in leaves(inputs):
        alone = {other: t.detach().requires_grad_(other == name) for other, t in inputs.items()}
        torch.testing.assert_close(with_gradients(case.fused, alone, grads)[name], together[name])


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output(used, device):
    residual, x = (torch.randn(3, 20, requires_grad=True) for _ in range(2))
    s, grad = residual + x, torch.randn(3, 20)
    expected = torch.autograd.grad([torch.rms_norm(s, [20], eps=1e-6), s][used], (residual, x), grad)
    result = torch.autograd.grad(fusedops.add_rms_norm(residual, x)[used], (residual, x), grad)
    torch.testing.assert_close(result, expected)


def bytes_kept(function):
    storages = {}

    def pack(tensor):
        storages[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storages.values())


def test_only_what_backward_reads_is_kept(device):
    x, y = (torch.randn(64, 256, requires_grad=True) for _ in range(2))
    row, half = torch.randn(256), torch.randn(128)
    assert bytes_kept(lambda: fusedops.mul_add(x, y, row)) // x.nbytes == 0
    assert bytes_kept(lambda: fusedops.rope(x, half, half)) // x.nbytes == 0
    assert bytes_kept(lambda: fusedops.add_rms_norm(x, y, row)) // x.nbytes == 1
    assert bytes_kept(lambda: fusedops.add_rms_norm(x, y, gate=row.requires_grad_())) // x.nbytes == 2


def test_changing_a_kept_input_is_noticed(device):
    x = torch.randn(4, 8, requires_grad=True) * 1
    y = fusedops.rms_norm(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@main_cases
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant, device):
    inputs = case.inputs(torch.float32)
    grads, (function, tensors) = random_grads(case, inputs), positional(case, inputs)
    expected = torch.autograd.grad(function(*tensors), tensors, grads)
    torch.autograd.backward(checkpoint(function, *tensors, use_reentrant=reentrant), grads)
    torch.testing.assert_close([t.grad for t in tensors], list(expected), rtol=0, atol=0)


def test_forward_mode_and_torch_func(device):
    x, tangent, weight = torch.randn(3, 4, 10)

    def results(norm):
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(norm(forward_ad.make_dual(x, tangent), weight[0])).tangent
        per_sample = torch.vmap(torch.func.grad(lambda w, row: norm(row, w).sin().sum()), (None, 0))(
            weight[0], x
        )
        return pushed, per_sample, torch.vmap(norm)(x, weight)

    torch.testing.assert_close(
        results(fusedops.rms_norm), results(lambda x, w: torch.rms_norm(x, [10], w, 1e-6))
    )
