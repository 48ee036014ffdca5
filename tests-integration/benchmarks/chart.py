"""Draw every case of some benchmark runs as a dot, at its ratio to the best rival."""

import argparse
import json
import random
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from timer import against_best

# label: a suite, and the words that a case's name has, or with a dash lacks
ROWS = {
    "clipgrad with numba": ("clipgrad", "numba"),
    "clipgrad without": ("clipgrad", "plain"),
    "fusedops, large": ("fusedops", "large"),
    "fusedops, medium": ("fusedops", "medium"),
    "fusedops, a few rows": ("fusedops", "small"),
    "Patched blocks, outside products": ("patch", "-decoding -training"),
    "Patched models, whole": ("patch", "-wan -flux"),
    "opfuser, fp32, medium and large": ("opfuser", "fp32 -small"),
    "opfuser, fp32, small": ("opfuser", "fp32 small"),
    "opfuser, bf16": ("opfuser", "bf16"),
    "tqtensor": ("tqtensor", ""),
    "Sweep, one row": ("sweep", "one_row"),
    "Sweep, the rest": ("sweep", "-one_row"),
}
WIN, LOSS = "#1f6fb4", "#d1600a"


def ratios(results, suite, words):
    def matches(name):
        return all((word.lstrip("-") in name.split()) != word.startswith("-") for word in words.split())

    found = [against_best(r) for name, r in results.items() if r["suite"] == suite and matches(name)]
    return [ratio for ratio in found if ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON", help="what run.py --json wrote")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "docs/benchmarks.png")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.runs]
    results = {name: result for run in runs for name, result in run["results"].items()}
    rows = {label: found for label, row in ROWS.items() if (found := ratios(results, *row))}

    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.4 * len(rows)), layout="constrained")
    jitter = random.Random(0)
    for y, found in enumerate(rows.values()):
        ys, colors = [y + jitter.uniform(-0.25, 0.25) for _ in found], [LOSS if r < 1 else WIN for r in found]
        axes.scatter(found, ys, s=12 if len(found) < 100 else 5, c=colors, alpha=0.65, linewidths=0)
        axes.vlines(statistics.median(found), y - 0.36, y + 0.36, color="black", linewidth=1.6)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [f"{label} ({len(found)})" for label, found in rows.items()])
    axes.set_xlabel("The best rival's time over ours. A dot is a case, orange a loss, and a bar the median.")
    axes.set_title(runs[0]["machine"], fontsize=9, loc="right")
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
