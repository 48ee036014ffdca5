"""Pipelines under the rest of PyTorch, each against the same model in torch.nn."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from opfuser_testing import (
    F64,
    WIDTH,
    Lambda,
    assert_same,
    blocks,
    count_nodes,
    loss_of,
    mlp,
    results,
    sample,
    twins,
    user_op_twins,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import opfuser as ops


def tiled_blocks():
    return blocks(bias=True, recompute="tiled")


def converted():
    fused, plain = twins(mlp(), mlp())
    return ops.fuse(fused), plain


@pytest.fixture(params=[blocks, user_op_twins, tiled_blocks, converted])
def models(request):
    return request.param()


def test_retain_graph(models):
    fused, plain = models
    x = sample()
    loss = loss_of(fused(x))
    for retain in (True, True, False):
        grads = torch.autograd.grad(loss, [x, *fused.parameters()], retain_graph=retain)
        assert_close(grads, results(plain, x)[1])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
@pytest.mark.parametrize("bias", [False, True])
def test_autocast(bias, recompute):
    def under_autocast(model, x):
        return results(model, x, call=torch.autocast("cpu", torch.bfloat16)(model))

    (fused, plain), x = blocks(torch.float32, bias, recompute=recompute), sample(dtype=torch.float32)
    actual, rival = under_autocast(fused, x), under_autocast(plain, x)
    exact = results(plain.double(), x.double())
    for ours, theirs, truth in zip(*((y, *grads) for y, grads in (actual, rival, exact)), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm() + 1e-5
    assert (actual[0] - exact[0]).norm() > 1e-3, "the products did not run in bfloat16"


def test_backward_ignores_an_autocast_that_forward_did_not_see():
    (fused, plain), x = blocks(torch.float32), sample(dtype=torch.float32)
    loss = loss_of(fused(x))
    with torch.autocast("cpu", torch.bfloat16):
        grads = torch.autograd.grad(loss, [x, *fused.parameters()])
    assert_close(grads, results(plain, x)[1])


def test_autocast_cache_is_left_clean():
    linear, x = ops.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x).dtype == torch.bfloat16
        assert nn.functional.linear(x, linear.weight).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(models, reentrant):
    (fused, plain), x, found = models, sample(), []
    fused.insert(0, ops.Dropout(0.5))
    torch.manual_seed(1)
    mask = fused[:1].append(ops.ConstantScale(1))(torch.ones_like(x))  # Tiles draw their own numbers.
    for model in fused, plain.insert(0, Lambda(lambda x: x * mask)):
        torch.manual_seed(1)
        loss_of(checkpoint(model, x, use_reentrant=reentrant)).backward()
        found.append([x.grad, *(p.grad for p in model.parameters())])
        x.grad = None
    assert_close(*found)


@pytest.mark.parametrize("recompute", ["cheap", "tiled"])
@pytest.mark.parametrize("bias", [False, True])
def test_selective_checkpointing(bias, recompute):
    def keep_products():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])

    def call(x):
        return checkpoint(fused, x, use_reentrant=False, context_fn=keep_products)

    fused, plain = (nn.Sequential(block, nn.SiLU()) for block in blocks(bias=bias, recompute=recompute))
    assert_same(fused, plain, sample(), call=call)


def test_saved_tensor_hooks(models):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().numpy().copy(), torch.from_numpy):
        assert_same(*models, sample())


def test_functional_call(models):
    x, found = sample(), []
    values = {name: torch.randn_like(p, requires_grad=True) for name, p in models[0].named_parameters()}
    for model in models:
        output = torch.func.functional_call(model, values, x)
        found.append((output, torch.autograd.grad(loss_of(output), [x, *values.values()])))
    assert_close(*found)
    assert_same(*models, x)


def test_per_sample_gradients():
    def per_sample(model):
        def loss(values, x):
            return loss_of(torch.func.functional_call(model, values, x))

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    x = sample()
    assert_close(*map(per_sample, blocks()))


def test_forward_mode():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(sample(), sample())
        assert_close(*(forward_ad.unpack_dual(model(x)) for model in blocks()))
        with pytest.raises(RuntimeError, match="cannot transform Scale"):
            user_op_twins()[0](x)


@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
def test_batched_gradients(dtype):
    x, grads = sample(dtype=dtype), sample(2, 3, 5, WIDTH, dtype=dtype)
    assert_close(*(torch.autograd.grad(m(x), x, grads, is_grads_batched=True) for m in blocks(dtype)))


def test_shared_parameters():
    pair = [lib.Linear(WIDTH, WIDTH) for lib in (ops, nn)]
    fused, plain = ops.Sequential(pair[0], ops.SiLU(), pair[0]), nn.Sequential(pair[1], nn.SiLU(), pair[1])
    assert_same(*twins(fused, plain), sample())


def test_replaced_parameters():
    (fused, plain), x = blocks(bias=True), sample()
    fused(x)
    state = {name: torch.randn_like(value) for name, value in plain.state_dict().items()}
    for model in (fused, plain):
        model.load_state_dict(copy.deepcopy(state), assign=True)
        model[0][3].bias = None
    assert_same(fused, plain, x)
    assert fused.float()(x.float()).dtype == torch.float32


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_computed_weights(wrap):
    fused, plain = blocks()
    for model in (fused, plain):
        wrap(model[0][1])
    assert_same(fused, plain, sample())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_are_independent(models, clone):
    (fused, plain), x = models, sample()
    fused(x)
    twin = clone(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert_same(twin, plain, x)


def test_meta_device():
    with torch.device("meta"):
        fused = ops.Sequential(ops.LayerNorm(WIDTH), ops.Linear(WIDTH, 6), ops.SwiGLU(), ops.Bias(3))
        assert results(fused, torch.empty(2, WIDTH))[0].shape == (2, 3)
    for module in fused.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert fused(torch.randn(2, WIDTH)).isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(models, mode):
    x = sample()
    with mode():
        assert_close(models[0](x), models[1](x))


@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
@pytest.mark.parametrize(
    "view", [lambda x: x[:0, :, :WIDTH], lambda x: x[..., ::2].transpose(0, 1), lambda x: x[0, 0, 1:9]]
)
def test_empty_and_strided_input(view, dtype):
    assert_same(*blocks(dtype), view(sample(3, 5, 2 * WIDTH, dtype=dtype)))


def test_hooks_on_a_child_fire_and_can_be_removed():
    (fused, plain), x = blocks(), sample()
    fused(x)
    handles = [
        handle
        for model in (fused, plain)
        for handle in (
            model[0][0].register_forward_pre_hook(lambda _, args: args[0] + 1),
            model[0][1].register_forward_hook(lambda _, args, y: 2 * y),
            model[0][2].register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)),
            model[0][3].register_full_backward_pre_hook(lambda _, grads: (5 * grads[0],)),
        )
    ]
    assert_same(fused, plain, x)
    for handle in handles:
        handle.remove()
    assert count_nodes(fused(x)) == 1


def test_global_hooks_fire():
    fused, called = blocks()[0], []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.append(module)):
        fused(sample())
    assert called == list(fused.modules())


def test_parameter_hooks_fire_once_when_building_a_graph():
    fused, plain = blocks()
    x, found = sample(), []
    for model in (fused, plain):
        model[0][0].weight.register_hook(lambda grad: 2 * grad)
        found.append(torch.autograd.grad(loss_of(model(x)), list(model.parameters()), create_graph=True))
    assert_close(*found)


@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
def test_callers_tensors_are_never_written(dtype):
    model = ops.Sequential(
        ops.MakeExtraOutput(), blocks()[0], ops.Linear(WIDTH, WIDTH), ops.AddExtraInput(in_place=True)
    ).to(dtype)
    tensors = x, extra, *grads = [sample(dtype=dtype) for _ in range(4)]
    before = [tensor.clone() for tensor in tensors]
    torch.autograd.backward(model(x, extra), grads)
    assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "RMSNorm"])
def test_the_output_can_be_written(name):
    arguments = {"out_features": WIDTH} if name == "Linear" else {"eps": 1e-5}
    fused, plain = twins(*(getattr(lib, name)(WIDTH, **arguments) for lib in (ops, nn)), torch.float32)
    assert_same(
        *(nn.Sequential(m, nn.ReLU(inplace=True)) for m in (fused, plain)), sample(dtype=torch.float32)
    )


@pytest.mark.parametrize("last", [ops.Reshape((-1,)), ops.Identity(), ops.Dropout().eval()], ids=repr)
@pytest.mark.parametrize("first", [ops.SiLU(), ops.Identity()], ids=repr)
def test_a_view_of_the_output_can_be_written(first, last):
    x = sample()
    fused, plain = (kind(first, last, nn.ReLU(inplace=True)) for kind in (ops.Sequential, nn.Sequential))
    assert_close(*(results(model, x, call=lambda x, model=model: model(x + 0)) for model in (fused, plain)))


def test_jagged_input():
    x = torch.nested.nested_tensor([sample(2, WIDTH), sample(3, WIDTH)], layout=torch.jagged)
    fused, plain = twins(*(lib.Sequential(lib.Linear(WIDTH, 3), lib.SiLU()) for lib in (ops, nn)))
    assert_close(fused(x).values(), plain(x).values())


def test_a_model_is_freed_without_the_garbage_collector(models):
    model = copy.deepcopy(models[0])
    results(model, sample())
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_shallow_copy_of_a_linear_reads_its_own_weight():
    linear, x = ops.Linear(WIDTH, 3, bias=False).double(), sample()
    replica = copy.copy(linear)
    replica._parameters = {"weight": sample(3, WIDTH), "bias": None}
    assert_close(replica(x), x @ replica.weight.T)


def test_writing_a_parameter_before_backward_raises(models):
    loss = loss_of(models[0](sample()))
    with torch.no_grad():
        for parameter in list(models[0].parameters())[-2:]:
            parameter.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
