"""clipgrad in Lightning's `Trainer`, and in a loop under Fabric."""

import math
import pickle
import runpy
from pathlib import Path

import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from trainers import Module, fit, lightning_trainer, loss_of, network, on_two_ranks, rows, sgd, weights

import clipgrad

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[1] / "docs/examples/clip_in_lightning.py", run_name="__main__")
    assert "{'linear': " in capsys.readouterr().out


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_fixed_norm_trains_as_the_stock_trainer(fused, scaled):
    """Which refuses to clip for a fused optimizer under a scaler."""
    data = rows(spoiled=[0, 13] * scaled)
    ours, stock = (
        lightning_trainer(scaled, gradient_clip_val=0.01),
        lightning_trainer(scaled, gradient_clip_val=2),
    )
    clipgrad.attach(ours, 100.0)
    clipper = clipgrad.attach(ours, 2.0)
    module = fit(ours, Module(fused), data)
    assert_close(weights(module), weights(fit(stock, Module(), data)))
    assert module.norms[0] is None and module.norms[3] > 2
    assert (clipper.model, clipper.skipped_steps) == (module, 2 * scaled)
    assert ours.precision_plugin.state_dict() == stock.precision_plugin.state_dict()


@pytest.mark.parametrize(("factor", "scaled"), [(math.inf, False), (1e6, False), (30.0, True)])
def test_a_skipped_step_is_as_if_its_batches_had_not_been(factor, scaled):
    data, trainer = rows(spoiled=[0, 1, 2, 3], factor=factor), lightning_trainer(scaled)
    clipper = clipgrad.attach(trainer, 1.0, skip_above=100.0)
    stock = fit(lightning_trainer(scaled, gradient_clip_val=1), Module(), data[4:])
    assert_close(weights(fit(trainer, Module(fused=True), data)), weights(stock), rtol=1e-3, atol=1e-4)
    assert clipper.skipped_steps == 1


class Picky(Module):
    """It trains one layer without freezing the other, and passes over some batches."""

    def training_step(self, batch, index):
        return None if index in (2, 5) else super().training_step(batch)

    def configure_optimizers(self):
        return sgd(self.layers[2].parameters())


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("scaled", [False, True])
def test_unstepped_parameters_and_steps_of_none(scaled):
    module = Picky()
    clipgrad.attach(trainer := lightning_trainer(scaled), 2.0, unclipped=module.layers[0])
    stock = fit(lightning_trainer(scaled, gradient_clip_val=2), Picky())
    assert_close(weights(fit(trainer, module)), weights(stock), rtol=1e-3, atol=1e-4)


def adaptive(**options):
    trainer = lightning_trainer(**options)
    return trainer, clipgrad.attach(trainer, clipgrad.AutoClip(20, 12), skip_above=clipgrad.ZClip(warmup=3))


def test_a_resume_is_exact(tmp_path):
    data, results = rows(spoiled=[18], factor=1e3), []
    fit(trainer := adaptive()[0], Module(), data)
    trainer.save_checkpoint(tmp_path / "first.ckpt")
    for checkpoint in None, tmp_path / "first.ckpt":
        trainer, clipper = adaptive(max_epochs=2)
        module = fit(trainer, Module(), data, ckpt_path=checkpoint, weights_only=True)
        results.append((weights(module), clipper.state_dict()["state"], clipper.skipped_steps))
    assert_close(*results, rtol=0, atol=0)
    assert results[0][2] >= 2


def test_a_checkpoint_without_a_state_starts_a_new_history(tmp_path):
    fit(stock := lightning_trainer(), Module())
    stock.save_checkpoint(tmp_path / "stock.ckpt")
    trainer, clipper = adaptive(max_epochs=2)
    fit(trainer, fit(trainer, Module()), ckpt_path=tmp_path / "stock.ckpt")
    assert clipper.state_dict()["state"]["count"] == 8


def test_lbfgs_cannot_skip():
    (module := Module()).configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        fit(adaptive()[0], module)


def test_a_trainer_that_is_pickled_to_be_spawned():
    trainer, _ = adaptive()
    twin = pickle.loads(pickle.dumps(trainer))
    assert_close(weights(fit(twin, Module())), weights(fit(trainer, Module())))


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.clipper = False, clipgrad.Clipper(self.layers, 2.0)

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.clipper.step(self.optimizers())


@pytest.mark.parametrize("scaled", [False, True])
def test_manual_optimization_takes_a_clipper_and_no_attach(scaled):
    data, options = rows(spoiled=[5] * scaled), {"accumulate_grad_batches": 1}
    stock = fit(lightning_trainer(scaled, gradient_clip_val=2, **options), Module(), data)
    assert_close(
        weights(fit(trainer := lightning_trainer(scaled, **options), Manual(), data)), weights(stock)
    )
    assert trainer.global_step == 16
    clipgrad.attach(trainer := lightning_trainer(**options), 1.0)
    with pytest.raises(ValueError, match="manual optimization"):
        fit(trainer, Manual())


def test_deepspeed_is_refused():
    trainer = lightning_trainer()
    trainer.strategy.__class__ = pl.strategies.DeepSpeedStrategy
    with pytest.raises(ValueError, match="DeepSpeed"):
        clipgrad.attach(trainer, 1.0)


def check_two_ranks(folder):
    options = {"devices": 2, "use_distributed_sampler": False}
    data = rows(spoiled=[9], factor=1e6)[torch.distributed.get_rank() :: 2]
    stock = fit(
        lightning_trainer(strategy="ddp", gradient_clip_val=1, **options), Module(), data[:4] + data[8:]
    )
    for strategy in "ddp", pl.strategies.ModelParallelStrategy(2, 1):
        trainer = lightning_trainer(strategy=strategy, **options)
        clipper = clipgrad.attach(trainer, 1.0, skip_above=1e4)
        assert_close(weights(fit(trainer, Module(sharded=strategy != "ddp"), data)), weights(stock))
        assert clipper.skipped_steps == 1


def test_ddp_and_fsdp2(tmp_path):
    on_two_ranks(check_two_ranks, tmp_path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_fabric(fused, scaled):
    scaler = torch.amp.GradScaler("cpu", 256.0)
    plugins = [lightning_fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scaled
    fabric, model, plain = (
        lightning_fabric.Fabric(accelerator="cpu", devices=1, plugins=plugins),
        network(),
        network(),
    )
    wrapped, optimizer = fabric.setup(model, sgd(model.parameters(), fused))
    batch = next(iter(torch.utils.data.DataLoader(rows(), batch_size=4)))
    fabric.backward(loss_of(wrapped, **batch))
    loss_of(plain, **batch).backward()
    norms = (
        clipgrad.Clipper(wrapped, 0.5).step(optimizer),
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5),
    )
    sgd(plain.parameters()).step()
    tolerance = {"rtol": 2e-3, "atol": 1e-4} if scaled else {}  # float16 against float32
    assert_close((weights(model), norms[0]), (weights(plain), norms[1]), **tolerance)
