"""Rules for how large a gradient may be.

Their state is tensors on the norm's device, updated without branches, so that the host never waits.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._arguments import Parameters, checked_limit, unique_tensors


class Policy:
    """The base of all policies. Keep whatever must survive a checkpoint in `self.state`."""

    def __init__(self, **state: Tensor) -> None:
        self.state = {name: tensor.clone() for name, tensor in state.items()}

    def limit(self, norm: Tensor) -> Tensor | float:
        """The largest norm to let through at this step, given its own: 0-d, and in float64 if possible."""
        return math.inf

    def _remember(self, norm: Tensor, **changes: Tensor) -> None:
        """A step whose norm is zero or not finite says nothing about the usual size, and changes nothing."""
        counts = (norm > 0) & (norm < math.inf)
        self.state |= {name: torch.where(counts, value, self.state[name]) for name, value in changes.items()}


def keep_in_place(policy: Policy, homes: dict[str, Tensor]) -> None:
    """Move the policy's new state into the tensors that held the old, wherever it fits."""
    for name, new in policy.state.items():
        home = homes.get(name, new)
        if (home.shape, home.dtype, home.device) == (new.shape, new.dtype, new.device):
            policy.state[name] = home.copy_(new)


class FixedNorm(Policy):
    """The same limit at every step."""

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        self.max_norm = checked_limit(max_norm)

    def limit(self, norm: Tensor) -> float:
        return self.max_norm


class AutoClip(Policy):
    """Clip to a percentile of recent norms, this step's included (Seetharaman et al., 2020).

    Args:
        percentile: From 0 to 100. Values between two norms are interpolated.
        history: How many steps to remember.
    """

    def __init__(self, percentile: float = 10.0, history: int = 1000) -> None:
        if not 0 <= percentile <= 100:
            raise ValueError(f"percentile must be from 0 to 100, not {percentile}")
        if not (isinstance(history, int) and 1 <= history <= 1_000_000):
            raise ValueError(f"history must be a whole number from 1 to 1,000,000, not {history}")
        super().__init__(norms=torch.zeros(history, dtype=torch.float64), count=torch.tensor(0))
        self.percentile = percentile

    def limit(self, norm: Tensor) -> Tensor:
        norms, count = self.state["norms"], self.state["count"]
        oldest = torch.arange(len(norms), device=norm.device) == count % len(norms)
        self._remember(norm, norms=torch.where(oldest, norm, norms), count=count + 1)
        # Unused places hold zero, so they sort first.
        used = self.state["count"].clamp(1, len(norms))
        rank = len(norms) - used + (used - 1).to(norm) * (self.percentile / 100)
        neighbours = (
            self.state["norms"].sort().values.gather(0, torch.stack([rank.floor(), rank.ceil()]).long())
        )
        return torch.lerp(neighbours[0], neighbours[1], rank.frac())


class ZClip(Policy):
    """Clip only spikes, found by their z-score against a moving mean and variance (Kumar et al., 2025).

    A norm whose z-score is above `threshold` is cut to `mean + threshold**2 / z * std`, and it is the cut
    norm that moves the statistics.

    Args:
        threshold: The z-score above which a norm is a spike.
        alpha: The weight of the past in each update.
        warmup: Steps that only gather statistics.
        max_norm: A limit that holds at every step besides, the warm-up included.
        patience: So many spikes in a row are a lasting change, and start a new warm-up.
    """

    def __init__(
        self,
        threshold: float = 2.5,
        alpha: float = 0.97,
        warmup: int = 25,
        max_norm: float = math.inf,
        patience: int = 50,
    ) -> None:
        if not 0 < threshold < math.inf:
            raise ValueError(f"threshold must be above zero and finite, not {threshold}")
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must be between 0 and 1, not {alpha}")
        if not warmup >= 2:
            raise ValueError(f"warmup must be at least 2 steps, to give a variance, not {warmup}")
        if not patience >= 1:
            raise ValueError(f"patience must be at least 1 step, not {patience}")
        zero = torch.zeros((), dtype=torch.float64)
        super().__init__(mean=zero, variance=zero, count=torch.tensor(0), streak=torch.tensor(0))
        self.threshold, self.alpha, self.warmup, self.patience = threshold, alpha, warmup, patience
        self.max_norm = checked_limit(max_norm)

    def limit(self, norm: Tensor) -> Tensor:
        mean, variance, count = (self.state[name] for name in ("mean", "variance", "count"))
        is_warm = count >= self.warmup
        std = variance.sqrt() + 1e-6 * mean  # equal norms have no spread
        z = (norm - mean) / std
        is_spike = is_warm & (z > self.threshold)
        kept = torch.where(is_spike, mean + self.threshold**2 / z * std, norm)

        # The warm-up's updates give the plain mean and variance of its norms.
        rate = torch.where(is_warm, 1 - self.alpha, 1 / (count + 1).to(norm))
        new_mean = torch.lerp(mean, kept, rate)
        spread = (kept - new_mean) * (kept - torch.where(is_warm, new_mean, mean))
        # Cut norms shrink the variance, so the statistics alone would never catch up with a lasting rise.
        streak = torch.where(is_spike, self.state["streak"] + 1, 0)
        count = torch.where(streak >= self.patience, 0, count + 1)
        variance = torch.lerp(variance, spread, rate)
        self._remember(norm, mean=new_mean, variance=variance, count=count, streak=streak)
        return torch.where(is_spike, kept, math.inf).clamp(max=self.max_norm)


class AGC(Policy):
    """Clip each unit's gradient to a fraction of its weights' norm (Brock et al., 2021).

    A unit is `weight[i]`, or the whole of a parameter with fewer than two dimensions.

    Args:
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The least that a weight norm counts as, so that weights at zero can move.
        exclude: Parameters to leave alone, usually the last layer's. A module is looked at on each step.
    """

    def __init__(self, clipping: float = 0.01, eps: float = 1e-3, exclude: Parameters = ()) -> None:
        if not (0 < clipping < math.inf and 0 <= eps < math.inf):
            raise ValueError(f"clipping must be above zero and eps zero or more, not {clipping} and {eps}")
        super().__init__()
        self.clipping, self.eps = clipping, eps
        self.exclude = exclude if isinstance(exclude, torch.nn.Module) else unique_tensors(exclude, "exclude")
