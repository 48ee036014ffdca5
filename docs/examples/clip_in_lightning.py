"""Let clipgrad do a Lightning trainer's gradient clipping."""

import pytorch_lightning as pl
import torch

import clipgrad


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, x):
        return (self.linear(x) - 100).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = pl.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    clipper = clipgrad.attach(trainer, clipgrad.ZClip(max_norm=1.0))
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8))
    print(trainer.callback_metrics["grad_norm"], clipper.module_norms())
