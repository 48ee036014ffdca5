"""clipgrad in the `Trainer` of Transformers and TRL, and in a loop under Accelerate."""

import math

import accelerate
import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from small_models import VOCABULARY, language_model, text
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from trainers import (
    Model,
    give_scaler,
    loss_of,
    network,
    on_two_ranks,
    rows,
    sgd,
    transformers_trainer,
    weights,
)

import clipgrad


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def trained(trainer, **options):
    trainer.train(**options)
    log = [(entry["grad_norm"], entry["learning_rate"]) for entry in trainer.state.log_history[:-1]]
    return weights(trainer.model), torch.tensor(log).nan_to_num(math.inf, math.inf)


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("max_grad_norm", [0, 0.01])
def test_a_fixed_norm_trains_as_the_stock_trainer(optim, scaled, max_grad_norm, tmp_path):
    options = {"optim": optim, "scaled": scaled, "data": rows(spoiled=[0, 13] * scaled), "adam_epsilon": 0.1}
    ours = transformers_trainer(tmp_path, max_grad_norm=max_grad_norm, **options)
    earlier, clipper = clipgrad.attach(ours, 100.0), clipgrad.attach(ours, 2.0)
    found = trained(ours)
    stock = transformers_trainer(tmp_path, max_grad_norm=2.0, **options)
    assert_close(found, trained(stock))
    assert found[1][:, 0].min() > 2
    assert (clipper.model, clipper.skipped_steps, earlier.skipped_steps) == (ours.model, 2 * scaled, 0)
    assert ours.args.max_grad_norm == max_grad_norm
    if scaled:
        assert ours.accelerator.scaler.state_dict() == stock.accelerator.scaler.state_dict()


@pytest.mark.parametrize(("factor", "scaled"), [(math.inf, False), (1e6, False), (1e6, True)])
def test_a_skipped_step_moves_neither_weights_nor_schedule(factor, scaled, tmp_path):
    data = rows(spoiled=[1, 13], factor=factor)
    options = {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "optim": "adamw_torch_fused"}
    ours = transformers_trainer(tmp_path, data, scaled=scaled, **options)
    clipper = clipgrad.attach(ours, 1.0, skip_above=1e4)
    found, _ = trained(ours)
    assert_close(found, trained(transformers_trainer(tmp_path, data[4:12] + data[16:], **options))[0])
    assert clipper.skipped_steps == 2
    assert not scaled or ours.accelerator.scaler.get_scale() > 2**16


def adaptive(trainer):
    return clipgrad.attach(trainer, clipgrad.AutoClip(20, 6), skip_above=clipgrad.ZClip(warmup=3))


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_resume_is_exact(restores_callbacks, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 4, "data": rows(spoiled=[18], factor=1e3)}
    options["restore_callback_states_from_checkpoint"] = restores_callbacks
    results = []
    for checkpoint in None, str(tmp_path / "checkpoint-4"):
        clipper = adaptive(trainer := transformers_trainer(tmp_path, **options))
        state = trained(trainer, resume_from_checkpoint=checkpoint), clipper.state_dict()["state"]
        results.append((state, clipper.skipped_steps))
    assert_close(*results, rtol=0, atol=0)
    assert results[0][1] >= 1


def test_a_resume_from_a_run_with_other_clipping(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 4}
    transformers_trainer(tmp_path, **options).train()
    clipgrad.attach(trainer := transformers_trainer(tmp_path, **options), 1.0)
    trainer.train(str(tmp_path / "checkpoint-4"))
    adaptive(trainer := transformers_trainer(tmp_path, num_train_epochs=2))
    with pytest.warns(UserWarning, match="starts a new history, since the state is of FixedNorm"):
        trainer.train(str(tmp_path / "checkpoint-8"))


def test_each_run_gets_a_new_history(tmp_path):
    trainer = transformers_trainer(tmp_path)
    trainer.model_init = Model
    adaptive(trainer)
    assert_close(trained(trainer), trained(trainer), rtol=0, atol=0)


def test_deepspeed_is_refused(tmp_path):
    trainer = transformers_trainer(tmp_path)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        clipgrad.attach(trainer, 1.0)


def test_trl(tmp_path):
    vocabulary = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="0", bos_token="1", eos_token="2"
    )
    data = datasets.Dataset.from_dict({"input_ids": text(8)["input_ids"].tolist()})
    options = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1}
    options |= {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no"}
    results = []
    for max_grad_norm in 5.0, 0.2:
        arguments = trl.SFTConfig(tmp_path, max_grad_norm=max_grad_norm, **options)
        trainer = trl.SFTTrainer(language_model(), arguments, train_dataset=data, processing_class=tokenizer)
        if max_grad_norm == 5:
            clipgrad.attach(trainer, 0.2)
        results.append(trained(trainer))
    assert_close(*results)


def check_two_ranks(folder):
    data = rows(spoiled=[9], factor=1e6)
    options = {
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
    }
    stock = trained(transformers_trainer(folder, data[:8] + data[16:], **options))[0]
    for sharded in False, True:
        model = Model()
        for module in (model.layers[0], model) if sharded else ():
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        model.is_distributed_loading_by_transformers = sharded  # The Trainer then wraps it no further.
        trainer = transformers_trainer(folder, data, model, **options)
        clipper = clipgrad.attach(trainer, 1.0, skip_above=1e4)
        assert_close(trained(trainer)[0], stock)
        assert (trainer.args.world_size, clipper.skipped_steps) == (2, 1)


def test_ddp_and_fsdp2(tmp_path):
    on_two_ranks(check_two_ranks, tmp_path)


def accelerated(finish, scaled, fused, accumulation):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    if scaled:
        give_scaler(accelerator)
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.1, eps=0.1, fused=fused)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(rows(spoiled=[0, 13] * scaled), batch_size=2)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    clipper, norms = clipgrad.Clipper(model, 2.0), []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, **batch))
            norm = finish(accelerator, clipper, optimizer)
            norms += [norm.nan_to_num(math.inf, math.inf)] if accelerator.sync_gradients else []
            scheduler.step()
            optimizer.zero_grad()
    return weights(model), norms, scaled and accelerator.scaler.get_scale()


def accelerates_own(accelerator, clipper, optimizer):
    norm = (
        accelerator.clip_grad_norm_(clipper.model.parameters(), 2.0) if accelerator.sync_gradients else None
    )
    optimizer.step()
    return norm


@pytest.mark.parametrize("scaler", ["none", "implied", "passed"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_step_is_that_of_accelerates_own_loop(scaler, fused, accumulation):
    def ours(accelerator, clipper, optimizer):
        return clipper.step(optimizer, accelerator.scaler if scaler == "passed" else None)

    assert_close(
        *(accelerated(each, scaler != "none", fused, accumulation) for each in (ours, accelerates_own))
    )


def test_two_optimizers_on_accelerates_one_scaler():
    accelerator = accelerate.Accelerator(cpu=True)
    give_scaler(accelerator)
    model, plain = network(), network()
    optimizers = accelerator.prepare(*(sgd(model[index].parameters()) for index in (0, 2)))
    clipper, optimizer = clipgrad.Clipper(model, 1.0), sgd(plain.parameters())
    for batch in torch.utils.data.DataLoader(rows(), batch_size=4):
        model.zero_grad(), plain.zero_grad()
        accelerator.backward(loss_of(model, **batch))
        clipper.step(optimizers)
        loss_of(plain, **batch).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    assert_close(weights(model), weights(plain))
    with pytest.raises(ValueError, match="scaler of its own"):
        clipper.step(optimizers, torch.amp.GradScaler("cpu"))
