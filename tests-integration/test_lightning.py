import runpy
from pathlib import Path

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric

import clipgrad


def test_the_example_trains_as_lightnings_own_clipping_does():
    example = runpy.run_path(Path(__file__).parents[1] / "docs/examples/clip_in_lightning.py")

    class Unchanged(example["Regression"]):
        configure_gradient_clipping = pl.LightningModule.configure_gradient_clipping

    results = []
    for kind in example["Regression"], Unchanged:
        torch.manual_seed(0)
        results.append((model := kind(), example["fit"](model)))
    (ours, metrics), (theirs, _) = results
    assert metrics["grad_norm"] > 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_wrapped_fused_optimizer_is_clipped():
    model = torch.nn.Linear(4, 1, bias=False)
    before = model.weight.clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    fabric = Fabric(accelerator="cpu", devices=1)
    wrapped, optimizer = fabric.setup(model, optimizer)
    fabric.backward(wrapped(torch.ones(4)).sum() * 100)
    clipgrad.Clipper(wrapped, 0.5).step(optimizer)
    torch.testing.assert_close((model.weight - before).norm(), torch.tensor(0.5))
