"""The training example, run as users run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "docs/examples/train.py"
TEXT = "A first paragraph, née short.\n\n" + "And a second one,\nlonger than the context. " * 9 + "\n\n!\n"


def demo(*args):
    command = [sys.executable, SCRIPT, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def curves(run):
    assert run.returncode == 0, run.stderr
    steps = re.findall(r"loss (\S+)  plain (\S+)", run.stdout)
    return [float(fused) for fused, _ in steps], [float(plain) for _, plain in steps]


def test_the_loss_falls_as_the_plain_models_does():
    run = demo("--steps", 30)
    fused, plain = curves(run)
    assert len(fused) == 11
    assert fused == pytest.approx(plain, abs=3e-4)  # printed to four places
    assert fused[-1] < 0.55 * fused[0]
    assert run.stdout.splitlines()[-1] == f"loss {fused[0]:.4f} -> {fused[-1]:.4f}"
    fused_peak, plain_peak = map(
        float, re.findall(r"^(?:fused|plain PyTorch) +[\d,]+ +(\S+)$", run.stdout, re.M)
    )
    assert 0 < fused_peak < 0.8 * plain_peak


def test_neither_the_ranks_nor_the_way_a_file_was_saved_matter(tmp_path):
    clean, windows = tmp_path / "clean.txt", tmp_path / "windows.txt"
    clean.write_text(TEXT, encoding="utf-8")
    windows.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    alone, _ = curves(demo("--steps", 5, "--ranks", 1, clean))
    shared, _ = curves(demo("--steps", 5, windows))
    assert len(alone) == 5
    assert shared == pytest.approx(alone, abs=3e-4)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b" \n", "empty"), ("text".encode("utf-16"), "not UTF-8")]
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    run = demo(path)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1
    assert str(path) in line
    assert cause in line
