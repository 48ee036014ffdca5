"""The one timer: rivals take turns in one run, and each gets its median."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

SAMPLE_SECONDS = 0.004
MIN_ROUNDS, MAX_ROUNDS = 5, 41
# These do only a part of the job. They show the limit, and are no rivals.
LIMITS = ("products", "copy", "step alone", "collective", "tensordict, packing only")


@dataclass
class Race:
    """Our call, and the calls that do the same job."""

    ours: Callable
    rivals: dict[str, Callable]
    bytes_moved: int = 0  # the least that the job must read and write
    copy: tuple[Callable, int] | None = None  # a plain copy, and the bytes that it moves
    setup: Callable | None = None  # runs before each call, untimed
    rounds: int | None = None  # exactly this many single calls: for slow ones, or to keep ranks in step
    on_device: bool = False  # by the GPU's own clock, and not the wall's
    notes: dict[str, str] = field(default_factory=dict)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def _sample(call, repeats, setup, on_device=False):
    if setup:
        setup()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if on_device else 0)]
    start = time.perf_counter()
    for event in events[:1]:
        event.record()
    for _ in range(repeats):
        call()
    for event in events[1:]:
        event.record()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (events[0].elapsed_time(events[1]) / 1e3 if events else time.perf_counter() - start) / repeats


def medians(calls, seconds, setup=None, rounds=None, on_device=False):
    """Seconds for one call of each, after about `seconds` of turns."""
    for call in calls.values():
        _sample(call, 1, setup)
    repeats = {
        name: 1 if setup or rounds else max(round(SAMPLE_SECONDS / _sample(call, 1, setup)), 1)
        for name, call in calls.items()
    }
    samples = {name: [] for name in calls}
    names, deadline = list(calls), time.perf_counter() + seconds
    gc.disable()
    try:
        for turn in range(rounds or MAX_ROUNDS):
            if not rounds and turn >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            # Shuffled, since a call inherits the caches and the freed memory of the one before it.
            for name in random.Random(turn).sample(names, len(names)):
                samples[name].append(_sample(calls[name], repeats[name], setup, on_device))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call, device=None):
    """The most tensor memory that a call adds at once, by default on the CPU."""
    if device is not None and device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as recording:
        call()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0)
    )


def run(race, seconds):
    """Our time, each rival's time as a multiple of it, and our bandwidth."""
    calls = {"ours": race.ours, **race.rivals, **({"copy": race.copy[0]} if race.copy else {})}
    times = medians(calls, seconds, race.setup, race.rounds, race.on_device)
    result = {
        "ms": times["ours"] * 1e3,
        "ratios": {name: times[name] / times["ours"] for name in race.rivals},
    }
    if race.bytes_moved:
        result["GB/s"] = race.bytes_moved / times["ours"] / 1e9
    if race.copy:
        result["of copy"] = result["GB/s"] / (race.copy[1] / times["copy"] / 1e9)
    return result | {"notes": race.notes}


def against_best(result):
    """The ratio to the quickest rival, or None if there is none."""
    return min(
        (ratio for name, ratio in result.get("ratios", {}).items() if name not in LIMITS), default=None
    )
