"""Patched language models under the tools that people train and run them with."""

import copy
import io
import itertools
import os
import sys
from datetime import timedelta

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from small_models import CONFIGS, VOCABULARY, language_model, model_and_inputs, text
from test_patch_families import kernels_in

import fusedops

pytestmark = pytest.mark.usefixtures("any_size")


def pair(family="llama"):
    patched = language_model(family)
    fusedops.patch(patched)
    return patched, language_model(family)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("family", CONFIGS)
def test_generate_with_its_cache(family):
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    outputs = [model.generate(text()["input_ids"], pad_token_id=0, **options) for model in pair(family)]
    assert_close(*((output.sequences, output.logits) for output in outputs))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": text()["labels"].flip(1).contiguous()},
        {"ignore_index": int(text()["input_ids"][1, 3]), "labels": text()["input_ids"]},
        {"return_dict": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_loss_takes_the_librarys_options(family, options):
    models = pair(family)
    assert "linear_cross_entropy" in kernels_in(lambda: models[0](**text() | options))
    assert_close(*(gradients(model, model(**text() | options)[0]) for model in models))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def cross_entropy(logits, **options):
    return F.cross_entropy(logits.view(-1, VOCABULARY), text()["input_ids"].flatten(), **options)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.logsumexp(-1).square().mean(),
        lambda logits: logits[:, :-1].contiguous().sum() * logits.argmax(-1).sum() / 1e5,
        lambda logits: cross_entropy(logits, label_smoothing=0.1, reduction="none").sum(),
        lambda logits: cross_entropy(logits / 2),
        lambda logits: cross_entropy(logits, weight=torch.arange(float(VOCABULARY))),
        lambda logits: cross_entropy(logits.detach()),
        lambda logits: cross_entropy(logits.detach().requires_grad_()),
        lambda logits: cross_entropy(Reversed.apply(logits)),
        lambda logits: cross_entropy(logits.mul_(3)),
        lambda logits: (logits.view(-1).add_(torch.arange(logits.numel()) % 3), cross_entropy(logits))[1],
        lambda logits: (logits.clone().zero_(), cross_entropy(logits))[1],
    ],
)
def test_logits_take_part_in_a_loss_of_the_callers(use, family):
    outputs = [(model, model(**text())) for model in pair(family)]
    assert_close(*(gradients(model, output.loss + use(output.logits)) for model, output in outputs))


def test_logits_can_be_read_after_the_weights_have_changed():
    model, plain = pair("gemma2")
    output, expected = model(**text()), plain(**text()).logits.detach()
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    logits = output.logits.detach()
    torch.save(logits, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for form in (
        logits.cpu(),
        torch.tensor(logits.tolist()),
        torch.tensor(logits.numpy()),
        copy.deepcopy(logits),
        loaded,
    ):
        assert_close(form + 0, expected)
    assert repr(logits).startswith("tensor([[[")


def test_training_holds_no_logits():
    config = CONFIGS["llama"]()
    config.vocab_size, ids = 30_000, torch.randint(30_000, (16, 64))
    fusedops.patch(model := transformers.LlamaForCausalLM(config))
    with torch.profiler.profile(profile_memory=True) as recording:
        model(ids, labels=ids).loss.backward()
    assert max(event.self_cpu_memory_usage for event in recording.events()) < ids.numel() * 30_000 * 4 / 4


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "flux", "wan"])
def test_gradient_checkpointing(family):
    (model, inputs), found = model_and_inputs(family), []
    enable = getattr(model, "gradient_checkpointing_enable", None) or model.enable_gradient_checkpointing
    for prepare in model.train, lambda: (enable(), fusedops.patch(model)):
        prepare()
        torch.manual_seed(1)
        found.append(gradients(model, model(**inputs)[0].square().mean()))
    assert_close(*found)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("subclassed", [False, True])
def test_checkpointed_layers_keep_as_little(subclassed, reentrant):
    found, kept = [], []
    for model in pair():
        for layer in model.model.layers if subclassed else ():  # as FSDP does, after the patch
            layer.__class__ = type("Sharded", (type(layer),), {})
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept[-1].append(t.nbytes) or t, lambda t: t):
            hidden = model.model(text()["input_ids"]).last_hidden_state
        found.append(gradients(model, hidden[..., 0].mean()))
    assert_close(*found)
    assert sum(kept[0]) <= sum(kept[1])


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"target_modules": ["lm_head", "up_proj"]}, {"modules_to_save": ["lm_head"]}]
)
def test_lora(options, patch_first):
    def adapted(model):
        torch.manual_seed(1)
        defaults = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))

    model, plain = map(adapted, pair() if patch_first else (language_model(), language_model()))
    assert fusedops.patch(model).left == {}
    assert ("linear_cross_entropy" in kernels_in(lambda: model(**text()))) != ("target_modules" in options)
    assert_close(*(gradients(each, each(**text()).loss) for each in (model, plain)))


@pytest.mark.parametrize("family", ["gemma2", "wan"])
def test_compile(family):
    torch.compiler.reset()
    model, inputs = model_and_inputs(family)
    expected = gradients(model, model(**inputs)[0].square().mean())
    fusedops.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, compiled(**inputs)[0].square().mean()), expected)


def test_compiled_layers_under_a_fused_loss():
    torch.compiler.reset()
    model, plain = pair()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_close(*(gradients(each, each(**text(), use_cache=False).loss) for each in (model, plain)))
    assert "linear_cross_entropy" in kernels_in(lambda: model(**text(), use_cache=False))


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(bf16, tmp_path):
    rows = [dict(zip(text(), values, strict=True)) for values in zip(*text(8).values(), strict=True)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    options |= {"use_cpu": True, "bf16": bf16, "save_strategy": "no", "disable_tqdm": True, "optim": "sgd"}
    found, kernels = [], []
    for model in pair():
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **options)
        metric = lambda prediction: {"mean": abs(prediction.predictions).mean().item()}  # noqa: E731
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=metric
        )
        kernels.append(kernels_in(trainer.train))
        metrics = trainer.evaluate()
        found.append([trainer.state.log_history[0]["train_loss"], metrics["eval_loss"], metrics["eval_mean"]])
    assert "linear_cross_entropy" in kernels[0]
    assert found[0] == pytest.approx(found[1], rel=2**-8 if bf16 else 1e-5)


def wrappings():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def sharded(groups):
        def wrap(model):
            for group in *model.model.layers, *groups(model), model:
                fully_shard(group, mesh=mesh, reshard_after_forward=True)
            return model

        return wrap

    yield "qwen2", sharded(lambda model: [])
    yield "llama", sharded(lambda model: [model.lm_head])
    yield "llama", sharded(lambda model: [[model.model.norm, model.lm_head]])
    yield (
        "gemma2",
        lambda model: torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    )


def run_rank(rank, store):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fusedops._patch.rule.SMALL, fusedops._patch.head.saves_memory = 0, lambda *_: True
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), world_size=2, rank=rank)
    whole = {"input_ids": text(4)["input_ids"], "labels": text(4)["input_ids"]}
    share = {key: rows[2 * rank : 2 * rank + 2] for key, rows in whole.items()}
    for (family, wrap), patch_first in itertools.product(wrappings(), (False, True)):
        model, plain = pair(family) if patch_first else (language_model(family), language_model(family))
        model = wrap(model)
        assert (left := fusedops.patch(model).left) == {}, left
        with torch.no_grad():
            model(**share)
        for reads_logits in False, True, False:
            outputs = model(**share), plain(**whole)
            assert outputs[0].logits._source.tensor is None
            for each, output in zip((model, plain), outputs, strict=True):
                (output.loss + (output.logits.square().mean() if reads_logits else 0)).backward()
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                each.zero_grad()
            assert_close(outputs[0].logits + 0, outputs[1].logits[2 * rank : 2 * rank + 2])
        weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
        assert_close(weights, list(plain.parameters()))
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def test_fsdp2_and_ddp(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
