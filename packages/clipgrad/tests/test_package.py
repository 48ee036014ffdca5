"""Importing, the examples, and the private PyTorch names that need no second process."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import clipgrad
from clipgrad import _internals


def test_without_numba_use_loads_nothing_more():
    script = """
import sys, numpy.typing, torch
model = torch.nn.Linear(1, 1)
model.weight.grad = torch.ones(1, 1)
sys.modules["numba"] = None
before = set(sys.modules)
import clipgrad
clipgrad.clip_grad_norm_(model, 0.5)
print([name for name in set(sys.modules) - before if not name.startswith("clipgrad")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "function", [clipgrad.clip_grad_norm_, clipgrad.grad_norm, clipgrad.clip_grad_value_, clipgrad.Clipper]
)
def test_docstring_example(function):
    example = doctest.DocTestFinder().find(function, globs={"torch": torch, "clipgrad": clipgrad})[0]
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_readme_example():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})


def test_foreach_ops():
    tensors = [torch.tensor([3.0, 4.0])]
    _internals.foreach_mul_(tensors, torch.tensor(2.0))
    (norm,) = _internals.foreach_norm(tensors, 2, dtype=torch.float64)
    assert (norm.item(), norm.dtype) == (10, torch.float64)


def test_row_squares_are_not_rounded_to_16_bits():
    rows = torch.tensor([[256.0, 1.0], [3.0, 4.0]], dtype=torch.bfloat16)
    assert _internals.row_squares(rows).tolist() == [65537, 25]


def test_stored_values_are_a_view():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (1,), check_invariants=True)
    _internals.stored_values(sparse).mul_(2)
    assert sparse.to_dense().item() == 6
