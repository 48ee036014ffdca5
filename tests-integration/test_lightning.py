import runpy
from pathlib import Path

import pytorch_lightning as pl
import torch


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
