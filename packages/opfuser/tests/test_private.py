"""Each private PyTorch name that opfuser uses, so that a move fails here first."""

import pytest
import torch
from opfuser_testing import dispatched
from torch import nn
from torch.utils.checkpoint import checkpoint

from opfuser import _private

HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@pytest.mark.parametrize("kind", HOOKS)
def test_has_hooks(kind):
    module = nn.ReLU()
    for register in (
        getattr(module, f"register_{kind}"),
        getattr(nn.modules.module, f"register_module_{kind}"),
    ):
        with register(print):
            assert _private.has_hooks(module)
        assert not _private.has_hooks(module)


def test_has_hooks_can_ignore_a_pair():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    for expected in False, True:
        module.register_forward_hook(print)
        assert _private.has_hooks(module, ignored=1) == expected


def test_members_keeps_repeats():
    layer = nn.ReLU()
    assert _private.members(nn.Sequential(layer, layer)) == [layer, layer]


def test_state_dict_key():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for model in (linear := nn.Linear(1, 1, bias=False)), nn.Sequential(checkpoint_wrapper(linear)):
        (name,) = (name for name, module in model.named_modules() if module is linear)
        assert [_private.state_dict_key(name, "weight")] == list(model.state_dict())


def test_in_transform():
    assert not _private.in_transform()
    assert torch.func.grad(lambda x: x * _private.in_transform())(torch.tensor(2.0)) == 1


def test_in_dispatch_mode():
    with dispatched():
        assert _private.in_dispatch_mode()
    assert not _private.in_dispatch_mode()


def test_with_real_tensors():
    with torch._subclasses.FakeTensorMode(), _private.with_real_tensors():
        assert torch.ones(2).tolist() == [1, 1]


def test_what_a_backward_pass_can_tell():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append((_private.is_batched(grad), _private.keeps_graph())))
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, x)
    assert seen == [(True, True), (False, False)]


def test_is_wanted():
    a, b, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    y = a * b
    y.register_hook(lambda _: seen.extend(_private.is_wanted(node) for node, _ in y.grad_fn.next_functions))
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward(inputs=[b])
    assert seen == [True, False, False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_node(reentrant):
    seen, ended, products = [], [], []

    def square(x):
        products.append(_private.next_sequence_nr())
        seen.append(_private.running_node())
        if seen[-1]:
            _private.after_backward(lambda: ended.append(True))
        return x * x

    x, first = torch.ones((), requires_grad=True), _private.next_sequence_nr()
    checkpoint(square, x, use_reentrant=reentrant).backward()
    number = first if reentrant else products[0]
    assert (seen[0], seen[1].number, seen[1].is_reentrant, ended) == (None, number, reentrant, [True])


def test_a_reentrant_checkpoints_function_can_be_replaced():
    x, first = torch.ones((), requires_grad=True), _private.next_sequence_nr()
    y = checkpoint(torch.neg, x, use_reentrant=True)
    assert (_private.sequence_nr(y.grad_fn), _private.checkpointed_function(y.grad_fn)) == (first, torch.neg)
    assert _private.checkpointed_function((-x).grad_fn) is None
    _private.set_checkpointed_function(y.grad_fn, lambda x: 3 * x)
    y.backward()
    assert x.grad == 3


def test_child_named():
    model = nn.Sequential(layer := nn.ReLU())
    assert [_private.child_named(model, name) for name in ("0", "training")] == [layer, None]


def test_converting():
    class Doubling(_private.Converting, nn.PReLU):
        def converted(self, tensor):
            return 2 * tensor

    assert nn.Sequential(Doubling(init=1)).double()[0].weight == 2


def test_in_function_forward():
    seen = []
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            seen.append(_private.in_function_forward())
    x = torch.ones((), requires_grad=True)
    checkpoint(
        lambda x: x * (seen.append(_private.in_function_forward()) or 2), x, use_reentrant=True
    ).backward()
    assert seen == [False, False, True, False]


def test_views():
    x = torch.ones(4)
    assert _private.base_of(x[1:]) is _private.base_of(x) is x
    square = _private.reshaped(x, (2, 2))
    assert _private.base_of(square) is square


def test_rms_norm_with_rstd():
    found = _private.rms_norm_with_rstd(torch.tensor([[1.0, 7.0]]), [2], None, 0.0)
    torch.testing.assert_close(found, (torch.tensor([[0.2, 1.4]]), torch.tensor([[0.2]])))


def test_write_count():
    x = torch.ones(2)
    before = _private.write_count(x)
    assert _private.write_count(x.add_(1)) > before


def test_take_saved_tensors():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(node, x):
            node.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(node, grad):
            assert len(_private.take_saved_tensors(node)) == 1
            with pytest.raises(RuntimeError, match="freed"):
                _private.take_saved_tensors(node)
            return grad

    Probe.apply(torch.ones((), requires_grad=True)).backward()


def test_own_parameters():
    module, other = nn.Linear(2, 2, bias=False), torch.ones(2, 2)
    ((table, name, weight),) = _private.own_parameters(module)
    assert weight is module.weight
    table[name] = other
    assert module.weight is other


def test_rebound():
    module = nn.BatchNorm1d(2)
    weight, mean, earlier = module.weight, module.running_mean, _private.bindings([module])
    module.weight, module.running_mean = None, None
    with _private.rebound(earlier):
        assert module.weight is weight
        assert module.running_mean is mean
    assert (module.weight, module.running_mean) == (None, None)
