"""One small regression, trained by each of the real trainers. It has a large gradient at every step."""

import math
import os
import sys
from datetime import timedelta

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard


def rows(count=32, spoiled=(), factor=math.inf):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "x": torch.randn(4, generator=generator),
            "weight": torch.tensor(factor if i in spoiled else 1.0 + i % 5),
        }
        for i in range(count)
    ]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(layers, x, weight):
    return ((layers(x).float().flatten() - 3).square() * weight).mean()


def sgd(params, fused=False):
    return torch.optim.SGD(params, 0.1, momentum=0.9, fused=fused)


def weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p.detach() for p in model.parameters()]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, weight):
        return {"loss": loss_of(self.layers, x, weight)}


def transformers_trainer(folder, data=None, model=None, scaled=False, **options):
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(folder, **defaults | options)
    trainer = transformers.Trainer(model or Model(), arguments, train_dataset=data or rows())
    trainer.remove_callback(transformers.PrinterCallback)
    if scaled:
        give_scaler(trainer.accelerator)
    return trainer


def give_scaler(accelerator):
    """What `mixed_precision="fp16"` sets up on a GPU, with the arithmetic left in float32."""
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(accelerator._optimizers[0].optimizer)


class Module(pl.LightningModule):
    def __init__(self, fused=False, sharded=False):
        super().__init__()
        self.layers, self.fused, self.sharded, self.norms = network(), fused, sharded, []

    def configure_model(self):
        for module in (self.layers[0], self.layers) if self.sharded else ():
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return loss_of(self.layers, **batch)

    def on_train_batch_end(self, *_):
        self.norms.append(self.trainer.callback_metrics.get("grad_norm"))

    def configure_optimizers(self):
        return sgd(self.parameters(), self.fused)


def lightning_trainer(scaled=False, **options):
    defaults = {"max_epochs": 1, "accumulate_grad_batches": 2, "accelerator": "cpu", "logger": False}
    defaults |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    if scaled:  # Given only `precision="16-mixed"`, Lightning takes bfloat16 on a CPU.
        scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=3)
        defaults["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    return pl.Trainer(**defaults | options)


def fit(trainer, module, data=None, **options):
    trainer.fit(module, torch.utils.data.DataLoader(data or rows(), batch_size=2), **options)
    return module


def on_two_ranks(function, folder):
    torch.multiprocessing.spawn(_run_rank, (function, folder), nprocs=2)


def _run_rank(rank, function, folder):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
    places |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
        "TORCHELASTIC_RUN_ID": "test",
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in places.items()})
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=90), world_size=2, rank=rank
    )
    function(folder)
    dist.barrier()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.
