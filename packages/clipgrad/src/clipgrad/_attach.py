"""One line that puts a Clipper into a trainer."""

from __future__ import annotations

import sys

import torch.distributed as dist

from ._clipper import Clipper
from ._judge import Selection
from ._policies import Policy
from ._trainers import lightning, transformers
from ._trainers.attached import Attached

_LIBRARIES = {"transformers": transformers, "lightning.pytorch": lightning, "pytorch_lightning": lightning}


def attach(
    trainer: object,
    policy: Policy | float,
    *,
    skip_above: Policy | float | None = None,
    unclipped: Selection = (),
    norm_type: float | str = 2.0,
    pp_group: dist.ProcessGroup | None = None,
) -> Clipper:
    """Have one trainer clip by `policy`, in place of its own clipping and of an earlier `attach`.

    The norm goes to the trainer's log as "grad_norm", and the policy's state into its checkpoints. A step
    that is not finite is skipped.

    Args:
        trainer: A `Trainer` of Transformers, TRL or Lightning.
        policy, skip_above, unclipped, norm_type, pp_group: As for `Clipper`.

    Returns:
        The Clipper, for its `module_norms` and `skipped_steps`. It gets its model when training starts.
    """
    clipper = Attached(
        policy, skip_above=skip_above, unclipped=unclipped, norm_type=norm_type, pp_group=pp_group
    )
    for name, adapter in _LIBRARIES.items():
        if any(
            cls.__name__ == "Trainer" and cls.__module__.startswith(f"{name}.")
            for cls in type(trainer).__mro__
        ):
            adapter.attach(trainer, clipper, sys.modules[name])
            return clipper
    raise TypeError(
        f"expected a Trainer of Transformers or Lightning, not a {type(trainer).__name__}; in a loop of your "
        "own, under Accelerate or Fabric too, use a Clipper"
    )
