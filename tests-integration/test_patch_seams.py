"""Where a patched model's deferred values and lazy logits meet other code."""

import copy
import io
import pickle

import accelerate
import numpy as np
import pytest
import torch
import transformers
from benchmarks.timer import peak_bytes
from small_models import CONFIGS, VOCABULARY, language_model, text
from test_patch_families import kernels_in
from test_patch_training import assert_close, gradients, pair
from torch import nn

import fusedops
import tqtensor

any_size = pytest.mark.usefixtures("any_size")


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x.sin() / 8)
    backward = staticmethod(lambda ctx, grad: grad)


class Quantizer(nn.Module):
    def forward(self, x):
        assert type(x) is torch.Tensor
        return StraightThrough.apply(x)


@any_size
@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.down_proj", "model.layers.0.mlp.act_fn", "model.layers.1.mlp", "lm_head"]
)
@pytest.mark.parametrize("as_hook", [False, True])
def test_code_that_is_added_after_the_patch_sees_real_tensors(name, as_hook):
    models = pair()
    for model in models:
        module = model.get_submodule(name)
        if as_hook:
            module.register_forward_pre_hook(lambda _, args: Quantizer()(*args))
            module.register_forward_hook(lambda _, args, y: Quantizer()(y))
        else:
            model.set_submodule(name, nn.Sequential(Quantizer(), module, Quantizer()))
    assert_close(*(gradients(model, model(**text()).loss) for model in models))


@any_size
def test_a_head_that_accelerate_places_keeps_its_fused_loss():
    model, plain = pair()
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.AlignDevicesHook("cpu"))
    assert "linear_cross_entropy" in kernels_in(lambda: model(**text()))
    assert_close(*(gradients(each, each(**text()).loss) for each in (model, plain)))


def assigned(target, source):
    target.data = source
    return target


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "other.data": lambda logits: assigned(torch.zeros(1), logits),
    "parameter.data": lambda logits: assigned(nn.Parameter(torch.zeros(1)), logits.view(-1)),
    "shared data": lambda logits: (assigned(torch.zeros(1), logits).zero_(), logits)[1],
    "own data": lambda logits: assigned(logits, torch.ones(3)),
    "set_": lambda logits: torch.zeros(1).set_(logits.detach()),
    "view": lambda logits: logits.view(-1, VOCABULARY),
    "reshape": lambda logits: logits.reshape(-1).float().div(2).tanh(),
    "slice": lambda logits: logits[:, -1].softmax(-1),
    "unsqueeze_": lambda logits: logits.unsqueeze_(0).transpose_(1, 2).mul_(2),
    "detach_": lambda logits: logits.detach_(),
    "share_memory_": lambda logits: torch.tensor(logits.share_memory_().is_shared()),
    "cat": lambda logits: torch.cat([logits, logits.double()]),
    "numpy": lambda logits: torch.tensor(np.asarray(logits.data)),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "copy": lambda logits: copy.copy(logits),
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "save": reloaded,
    "pack": lambda logits: tqtensor.unpack(tqtensor.pack({"logits": [logits, logits]}))["logits"][1],
    "fusedops": lambda logits: fusedops.rms_norm(logits),
}


@any_size
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_ordinary_uses_of_the_logits(family, mode):
    models = pair(family)
    assert type(models[0](**text()).logits) is not torch.Tensor
    for name, use in USES.items():
        ours, theirs = (model(**text()).logits for model in models)
        with mode():
            assert_close({name: use(ours) + 0}, {name: use(theirs) + 0})


@any_size
def test_logits_that_were_reshaped_in_place_still_train():
    outputs = [(model, model(**text())) for model in pair()]
    assert_close(*(gradients(m, out.loss + out.logits.transpose_(0, 2)[3].sum()) for m, out in outputs))


def hooked(loss, logits):
    logits.register_hook((seen := []).append)
    loss.backward()
    return seen


@any_size
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "ask",
    [
        hooked,
        lambda loss, logits: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(logits)),
        lambda loss, logits: (logits.retain_grad(), loss.backward(), logits.grad),
        lambda loss, logits: torch.autograd.grad(loss + logits.mean(), logits),
        lambda loss, logits: (loss.backward(inputs=[logits]), logits.grad),
        lambda loss, logits: (logits.register_hook(torch.neg), loss.backward())[1],
        lambda loss, logits: (
            torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum().backward()
        ),
    ],
)
def test_the_gradient_of_the_logits_after_a_fused_loss(ask, family):
    found = [(ask(*m(**text())[:2]), [p.grad for p in m.parameters()]) for m in pair(family)]
    assert_close(*found)


@any_size
def test_ordinary_logits_are_at_hand_and_raw_access_raises():
    model = pair()[0]
    for take in torch.Tensor.detach, torch.Tensor.clone, lambda logits: logits.data:
        assert type(take(model(**text()).logits)) is torch.Tensor
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(model(**text()).logits)
    model = language_model()
    assert fusedops.patch(model, loss=False).left == {"": "loss=False"}
    assert type(model(**text()).logits) is torch.Tensor


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "widened bfloat16", "autocast", "frozen", "read"])
def test_the_peak_never_rises(mode, monkeypatch):
    def step():
        with torch.autocast("cpu", enabled=mode == "autocast"):
            loss, logits = model(ids, labels=ids)[:2]
        loss, logits = loss + (logits.logsumexp(-1).mean() if mode == "read" else 0), None
        loss.backward()
        model.zero_grad()

    module = "fusedops._ops.linear_cross_entropy.is_slow_to_multiply"
    monkeypatch.setattr(module, lambda dtype: dtype.itemsize == 2 and mode.startswith("widened"))
    config = CONFIGS["llama"]()
    config.hidden_size, config.vocab_size, config.num_hidden_layers = 128, 6000, 1
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if "bfloat16" in mode else torch.float32)
    model.lm_head.requires_grad_(mode != "frozen")
    for tokens in 64, 128, 144, 192, 256, 512:
        ids = torch.randint(6000, (1, tokens))
        fusedops.unpatch(model)
        plain = peak_bytes(step)
        fusedops.patch(model)
        assert peak_bytes(step) <= plain, tokens
    assert "linear_cross_entropy" in kernels_in(step)
