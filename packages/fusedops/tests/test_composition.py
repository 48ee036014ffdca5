"""The ops under PyTorch's compilers and modes."""

import shutil

import pytest
import torch
from cases import MAIN, Case, kernel_cases, leaves, main_cases, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops


class Calls(TorchDispatchMode):
    """Records the calls that reach `torch.ops.fusedops`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedops":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def run(function, case, inputs):
    torch.manual_seed(1)
    return with_gradients(function, inputs, [torch.randn_like(output) for output in case.eager(inputs)])


@pytest.mark.parametrize(
    "case", [*MAIN, Case("linear_cross_entropy", "x:BSD weight:VD target:BS", {"reduction": "none"})], ids=str
)
def test_opcheck(case, device):
    inputs = case.inputs(torch.bfloat16, others=torch.float32)
    inputs = {
        name: t.transpose(0, 1).contiguous().transpose(0, 1) if t.dim() > 1 else t
        for name, t in inputs.items()
    }
    with Calls() as mode:
        run(case.fused, case, inputs)
    (forward, args), *backward_calls = mode.calls

    def fresh(args, grad):
        return tuple(
            a.detach().requires_grad_(grad and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        )

    torch.library.opcheck(forward, fresh(args, True))
    for backward, args in backward_calls:
        torch.library.opcheck(backward, fresh(args, False))


@main_cases
def test_one_compiled_graph_serves_every_shape(case, device):
    torch.compiler.reset()
    compiled = torch.compile(case.fused, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in ((2, 5, 72), "default"), ((3, 11, 40), "fail_on_recompile"):
        inputs = case.inputs(torch.float32, shape)
        with torch.compiler.set_stance(stance):
            result = run(compiled, case, inputs)
        torch.testing.assert_close(result, run(case.fused, case, inputs))


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_gets_the_strides_that_it_was_promised(device):
    def block(x, weight, head, cos, sin, target):
        q = fusedops.rms_norm_rope(x.view(3, 5, 2, 8).transpose(1, 2), weight[:8], cos, sin)
        y, s = fusedops.add_rms_norm(x, q.transpose(1, 2).flatten(2), weight)
        hidden = fusedops.glu(*fusedops.mul_add(s, y, weight).chunk(2, -1))
        return fusedops.linear_cross_entropy(hidden, head, target)

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 16), (16,), (11, 8))]
    others = *torch.randn(2, 5, 4), torch.randint(11, (3, 5))
    torch.compiler.reset()
    losses = [function(*tensors, *others) for function in (torch.compile(block, fullgraph=True), block)]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss * 3, tensors)] for loss in losses))


@main_cases
def test_export(case, device):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return case.fused(inputs)

    inputs = case.inputs(torch.float32)
    shapes = {name: dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for name, t in inputs.items()}
    program = torch.export.export(Model(), (inputs,), dynamic_shapes=(shapes,))
    assert f"fusedops.{case.op}" in program.graph_module.code
    inputs = case.inputs(torch.float32, (3, 11, 40))
    torch.testing.assert_close(run(program.module(), case, inputs), run(case.fused, case, inputs))


@kernel_cases
def test_inference_mode_and_autocast_change_nothing(case, device):
    inputs = case.inputs(torch.bfloat16, others=torch.float32)
    expected = case.fused(inputs)
    with torch.inference_mode():
        torch.testing.assert_close(
            case.fused({n: t.clone() for n, t in inputs.items()}), expected, rtol=0, atol=0
        )
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(case.fused(inputs), expected, rtol=0, atol=0)


@main_cases
def test_meta_device(case):
    inputs = case.inputs(torch.bfloat16, others=torch.float32)
    meta = {name: t.detach().to("meta").requires_grad_(t.requires_grad) for name, t in inputs.items()}
    real, planned = run(case.fused, case, inputs), run(case.fused, case, meta)
    assert all(t.is_meta for t in planned.values())
    assert [(t.shape, t.dtype) for t in planned.values()] == [(t.shape, t.dtype) for t in real.values()]


@main_cases
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graph_replay(case):
    with torch.device("cuda"):
        inputs = case.inputs(torch.bfloat16)
        grads = [torch.randn_like(output) for output in case.eager(inputs)]
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradients(case.fused, inputs, grads)
    with torch.cuda.graph(graph, stream=side):
        replayed = with_gradients(case.fused, inputs, grads)
    for tensor in leaves(inputs).values():
        tensor.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, with_gradients(case.fused, inputs, grads), rtol=0, atol=0)
