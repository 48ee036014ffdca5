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

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.log("grad_norm", clipgrad.clip_grad_norm_(self, gradient_clip_val))


def fit(model):
    trainer = pl.Trainer(
        max_epochs=1, gradient_clip_val=1.0, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8))
    return trainer.callback_metrics


if __name__ == "__main__":
    print(fit(Regression()))
