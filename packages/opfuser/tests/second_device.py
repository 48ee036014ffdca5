"""Moves parallel layers to a device that exists only as fake tensors. test_devices.py runs this script."""

import itertools

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import opfuser as ops


def block(group):
    column, row = ({"tensor_parallel_mode": m, "tensor_parallel_group": group} for m in ("column", "row"))
    bias = ops.Bias(32, tensor_parallel=True, tensor_parallel_group=group)
    return ops.Sequential(ops.BasicLinear(16, 32, **column), bias, ops.ReLU(), ops.Linear(32, 16, **row))


def main():
    _setup_privateuseone_for_python_backend("card")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for group, start in itertools.product((None, mesh), ("cpu", "meta")):
        with FakeTensorMode(allow_non_fake_inputs=True):
            with torch.device(start):
                model = block(group)
            before = list(model.parameters())
            for device in "card:0", "cpu":
                model.to_empty(device=device) if before[0].is_meta else model.to(device)
                model(torch.ones(4, 16, device=device)).sum().backward()
                kind = torch.device(device).type
                for old, new in zip(before, model.parameters(), strict=True):
                    assert old is new
                    for tensor in new, new.grad:
                        assert tensor.to_local().device.type == tensor.device_mesh.device_type == kind


if __name__ == "__main__":
    main()
