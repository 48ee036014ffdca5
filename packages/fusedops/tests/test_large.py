"""Offsets and counts beyond 32 bits."""

import os

import pytest
import torch
from cases import Case, check_accuracy

import fusedops

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
pytestmark = pytest.mark.skipif(MEMORY < 14 << 30, reason="needs 14 GB of memory")


def test_more_than_two_billion_elements(device):
    rows, width = (1 << 21) + 3, 1024
    column, row = (torch.arange(rows) % 251).bfloat16()[:, None], torch.randn(width).bfloat16()
    x = fusedops.mul_add(column.expand(rows, width), row, row)
    ends = [0, rows // 2, rows - 1]
    expected = (column[ends].float() + row.float() * row.float()).bfloat16()
    assert torch.equal(x[ends], expected)
    assert torch.equal(fusedops.layer_norm(x)[ends], fusedops.layer_norm(expected))
    flat = fusedops.bias_act(x.view(-1), act="relu2")
    assert torch.equal(flat[-width:], expected[-1].square())


def test_rows_that_lie_far_apart(backend):
    storage = torch.UntypedStorage(6 << 30, device=torch.get_default_device())  # hardly any of it is touched
    x = torch.empty(0, dtype=torch.bfloat16).set_(storage, 0, (3, 100), (1 << 30, 1))
    x.copy_(torch.randn(3, 100))
    check_accuracy(Case("rms_norm", ""), {"x": x.requires_grad_()})
