"""What `jit` takes, what it refuses, and how it meets the rest of PyTorch."""

import collections
import copy
import functools
import inspect
import math
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from formulas import FORMULAS, gated_norm, plain_layer_norm
from routing import route_cpu_to
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops._backends import cpu
from fusedops._jit import trace

SCALE = 2.0
WEIGHT = torch.ones(4)


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each trace."""
    made, original = [], trace.Trace.__init__
    monkeypatch.setattr(trace.Trace, "__init__", lambda *args: made.append(original(*args)))
    return made


@fusedops.jit
def scaled(x, factor=1.0):
    return x * factor * SCALE


def test_floats_and_rows_change_without_a_new_trace_or_kernel(traces):
    def function(x, a, b):
        return F.leaky_relu(x.view(x.shape), a).clamp(max=b) * (1 - a / 2) + -b

    fused = fusedops.jit(function)
    fused(torch.randn(2, 64), 0.3, 1.0)
    kernels = cpu._row_function.cache_info().currsize
    for rows, a in enumerate([0.0, 0.5, -7.0, 1e10], 3):
        x = torch.randn(rows, 64)
        assert_close(fused(x, a, a + 1), function(x, a, a + 1))
    assert (len(traces), cpu._row_function.cache_info().currsize) == (1, kernels)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: x + 1 if v > 1 else x - 1,
        lambda x, v: x + 1 if v else x - 1,
        lambda x, v: x.abs() ** v,
        lambda x, v: x * math.sqrt(v),
        lambda x, v: x * max(v, 1.0),
        lambda x, v: x * math.copysign(1, v),
        lambda x, v: x * (3 if isinstance(v, float) else 4),
        lambda x, v: x / x.shape[0] + len(x) * v,
    ],
)
def test_what_the_function_looks_at_keys_the_trace(function):
    fused = fusedops.jit(function)
    for rows, value in (2, 0.0), (2, -0.0), (2, 2.0), (3, 2.0), (3, 0.5), (3, 2), (3, True), (2, 0.0):
        x = torch.randn(rows, 4, dtype=torch.float64)
        assert_close(fused(x, value), function(x, value))


def test_captured_numbers_never_go_stale(monkeypatch, traces):
    x, offset, config, table = torch.ones(4), 1, types.SimpleNamespace(gain=1.0), [1.0]

    def helper(x):
        return scaled(x) + offset

    simple = fusedops.jit(lambda x: helper(x) * config.gain)
    opaque = fusedops.jit(lambda x, more: x * table[0] + more.gain)
    assert [simple(x)[0], simple(x)[0], len(traces)] == [3, 3, 1]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert simple(x)[0] == 6
    offset = 2
    assert [simple(x)[0], opaque(x, config)[0]] == [7, 2]
    config.gain = table[0] = 10.0
    assert [simple(x)[0], opaque(x, config)[0]] == [70, 20]


def test_arguments_and_results_of_every_kind():
    pair = collections.namedtuple("pair", "first second")

    def function(x, bias=None, *, act=torch.relu, flip=False):
        y = act(x if bias is None else x + bias)
        return {"pair": pair(-y if flip else y, None), "same": [x], "pairs": torch.stack([y, x], -1)}

    fused, x, bias = fusedops.jit(function), torch.randn(3, 4).double(), torch.randn(4).double()
    calls = [
        ((x,), {}),
        ((x, bias), {}),
        ((x, x), {"flip": True}),
        ((), {"bias": bias, "x": x, "act": F.gelu}),
    ]
    for args, keywords in calls * 2:
        assert_close(fused(*args, **keywords), function(*args, **keywords))
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert list(inspect.signature(scaled).parameters) == ["x", "factor"]


def test_dtypes_are_eagers():
    dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bool, torch.int64

    def function(a, b):
        return a * b, torch.where(a > 0, a, b), b * 0.5, torch.cat([a, b.expand_as(a)], -1), b / a

    fused = fusedops.jit(function)
    with route_cpu_to("torch"):
        for first, second, shape in ((a, b, s) for a in dtypes[:4] for b in dtypes for s in ((), (3,))):
            args = torch.ones(3, dtype=first), torch.ones(shape, dtype=second)
            assert_close(fused(*args), function(*args))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


REFUSED = {
    "matmul": lambda x: x @ x,
    "linear": lambda x: F.linear(x, x),
    "cumsum": lambda x: x.cumsum(-1),
    "sum over dimension 0": lambda x: x.sum(0),
    "mean over all dimensions": lambda x: x.mean(),
    "softmax over dimension 0": lambda x: F.softmax(x, 0),
    "branch on a tensor": lambda x: x if x > 0 else -x,
    "item": lambda x: x * x.item(),
    "not an argument": lambda x: x * WEIGHT,
    "not an argument of": lambda x: WEIGHT + x,
    "in place": lambda x: x.mul_(2),
    "has a view": lambda x: (x + 1)[..., :2].add_(1),
    "setitem": lambda x: (x + 1).__setitem__(0, 1),
    "autograd function": lambda x: StraightThrough.apply(x),
    "dropout": lambda x: F.dropout(x, 0.5),
    "reshaping": lambda x: x.view(2, 8),
    "slicing over dimension 0": lambda x: x[1:],
    "indexing by a tensor": lambda x: x[x > 0],
    "step of 3": lambda x: x[..., ::3],
    "T is not": lambda x: x.T,
    "rounding_mode": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "cast from": lambda x: x.to(torch.int64),
    "index of a row's max": lambda x: x * x.max(-1, keepdim=True).indices,
    "do not broadcast": lambda x: x + x[..., :3],
    "rms_norm": lambda x: fusedops.rms_norm(x),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_anything_else_names_the_op_and_the_line(problem):
    function = REFUSED[problem]
    line = StraightThrough.forward if "autograd" in problem else function
    with pytest.raises(ValueError, match=rf"{problem}.*test_jit.py, line {line.__code__.co_firstlineno}\)"):
        fusedops.jit(function)(torch.ones(4, 4))


def test_bad_calls():
    add = fusedops.jit(lambda a, b: a + b)
    add(torch.ones(2, 4), torch.ones(2, 4))
    freed = torch.ones(2, 4)
    freed.untyped_storage().resize_(0)
    for other, problem in (
        (torch.ones(3, 4), "broadcast"),
        (freed, "freed"),
        (torch.ones(4).cfloat(), "complex"),
    ):
        with pytest.raises(ValueError, match=problem):
            add(torch.ones(2, 4), other)
    shuffled = fusedops.jit(lambda x: x * torch.cat([x[..., 1::2], x[..., ::2]], -1))
    with pytest.raises(ValueError, match="pairs of columns from pairs"):
        shuffled(torch.ones(8, requires_grad=True))
    with pytest.raises(ValueError, match="only floats can be returned"):
        fusedops.jit(lambda x: x > 0)(torch.ones(2))
    with pytest.raises(ValueError, match="more than 12 operands"):
        fusedops.jit(lambda *terms: sum(terms))(*torch.ones(13, 2))


def test_long_formulas_work_and_endless_ones_are_refused():
    def repeated(x, count):
        for _ in range(count):
            x = x * 1.001 + 0.001
        return x

    x = torch.ones(4, dtype=torch.float64, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x, 600).sum(), x) for f in (fusedops.jit(repeated), repeated)))
    with pytest.raises(ValueError, match="more than"):
        fusedops.jit(repeated)(x, 10**9)


def test_only_what_backward_reads_is_kept():
    fused, kept = fusedops.jit(lambda a, b, c: (a + b * c, c.detach() * 2)), []
    a, b, c = (torch.randn(5, 8, requires_grad=flag) for flag in (True, False, True))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y, constant = fused(a, b, c)
    assert [t.data_ptr() for t in kept if t.untyped_storage().nbytes() > 4] == [b.data_ptr()]
    assert not constant.requires_grad
    assert_close(torch.autograd.grad(y.sum(), (a, c)), (torch.ones(5, 8), b))


def test_a_trace_keeps_no_tensor_alive():
    fused, x = fusedops.jit(lambda x: x.exp() + 1), torch.ones(4, requires_grad=True)
    fused(x).sum().backward()
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_an_unused_output_gives_no_gradient():
    a, b = (torch.randn(5, 8, requires_grad=True) for _ in range(2))
    fusedops.jit(lambda a, b: (a * 2, a * b))(a, b)[0].sum().backward()
    assert (a.grad.unique().tolist(), b.grad) == ([2], None)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=True),
        lambda f: torch.vmap(f, in_dims=(0, 0, None)),
        torch.autocast("cpu", torch.float16),
    ],
    ids=["compile", "checkpoint", "reentrant", "vmap", "autocast"],
)
def test_with_the_rest_of_pytorch(wrap):
    formula = FORMULAS["gated_norm"]
    results = []
    for function in formula.jitted, wrap(formula.jitted):
        torch.manual_seed(0)
        inputs = formula.inputs(torch.float32, (3, 7, 142)).values()
        (y := function(*inputs)).backward(torch.ones_like(y))
        results.append([y, *(t.grad for t in inputs)])
    assert_close(*results, rtol=1e-5, atol=1e-4)


def test_the_function_sees_its_operands_own_dtypes_everywhere():
    fused = fusedops.jit(lambda x, mask: x.masked_fill(mask, torch.finfo(x.dtype).min))
    x, mask = torch.zeros(2, 4, dtype=torch.bfloat16), torch.ones(2, 4, dtype=torch.bool)
    for wrapped in fused, torch.vmap(fused), torch.compile(fused, fullgraph=True, backend="aot_eager"):
        assert wrapped(x, mask).unique().tolist() == [torch.finfo(torch.bfloat16).min]


@pytest.mark.parametrize("wrap", [lambda m: m.forward, lambda m: functools.partial(type(m).forward, m)])
def test_a_copy_of_a_module_reads_its_own_attributes(wrap):
    module = torch.nn.LeakyReLU(0.25)
    module.forward = fusedops.jit(wrap(module))
    twin = copy.deepcopy(module)
    twin.negative_slope = 0.5
    assert [each(-torch.ones(1)).item() for each in (module, twin)] == [-0.25, -0.5]


def test_tensors_in_tuples(traces):
    def function(x, tables, *, scales):
        return x * tables[0] + tables[1] * scales[0] * scales[1]

    fused = fusedops.jit(function)
    for rows in 2, 3:
        x, *others = torch.randn(4, rows, 8)
        scales = [others.pop(), rows / 7]
        assert_close(fused(x, tuple(others), scales=scales), function(x, others, scales=scales))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.cat([a, b * 2], -1).logsumexp(-1),
        lambda a, b: b * a[..., 1:].shape[-1],
        lambda a, b: ((a[:, 1:] * 2).sum(-1), a[:, 1:] + 1, a.softmax(-1), b[:, 4:].sum(-1)),
    ],
)
def test_empty_rows_and_slices(function, backend):
    fused = fusedops.jit(function)
    for width in 0, 1, 4, 0:
        args = torch.randn(3, width, requires_grad=True), torch.randn(3, 4)
        assert_close(fused(*args), function(*args))


def test_integer_masks(backend):
    def function(loss, mask):
        mean = (loss * mask).sum(-1) / mask.sum(-1).clamp(min=1)
        return mean * mask.any(-1), loss * (1 - mask * mask), loss * ((loss > 0) * mask.bool().all(-1, True))

    loss, mask = torch.randn(4, 50), torch.randint(2, (4, 50))
    mask[0], mask[1] = 0, 1
    assert_close(fusedops.jit(function)(loss, mask), function(loss, mask))
    late = torch.tensor([2**40 + 1, 2**40])
    assert fusedops.jit(lambda t: (t[1:] - t[:1]).float())(late).isnan().all()


def test_one_column_beside_an_elementary_function():
    """LLVM has aborted on these."""
    for function in (
        lambda x: F.gelu(torch.cat([x[..., :1], x[..., 1:] * 2], -1)),
        lambda x: (x + 1)[..., 0].unsqueeze(-1) - x.clamp(-0.5, 0.7).tanh(),
        lambda x: x.sum(-1) * (x[..., 0] > 0),
    ):
        x = torch.randn(4, 512, requires_grad=True)
        results = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fusedops.jit(function), function)]
        assert_close(*results, rtol=1e-4, atol=1e-4)


def test_export_meta_forward_mode_and_inference_mode():
    class Block(torch.nn.Module):
        def forward(self, x):
            return scaled(x, factor=3.0)

    x = torch.randn(3, 4)
    assert_close(torch.export.export(Block(), (x,)).module()(x), 6 * x)
    assert scaled(x.to("meta")).shape == (3, 4)
    assert_close(torch.func.jvp(scaled, (x,), (x,)), (2 * x, 2 * x))
    with torch.inference_mode():
        assert_close(fusedops.jit(lambda x: x * x)(x + 1), (x + 1) ** 2)


def test_explain(capsys):
    x, weight = torch.ones(10, 100, requires_grad=True), torch.ones(100)
    fusedops.jit(gated_norm).explain(x, x, weight)
    assert capsys.readouterr().out.splitlines() == [
        "gated_norm runs on numba",
        "  forward: 2 passes over each row, reads 8,400 bytes, writes 4,000 bytes",
        "  backward: 2 passes over each row, reads 12,400 bytes, writes 8,000 bytes",
        "  kept for backward: 3 of the 3 operands, 8,400 bytes",
    ]
    fusedops.jit(plain_layer_norm).explain(x, weight, weight)
    assert "backward: 3 passes" in capsys.readouterr().out
