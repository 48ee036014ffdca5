"""DTensors on two real processes, against the same call on whole tensors."""

import os
import sys

import torch
import torch.distributed as dist
from cases import MAIN, Case, leaves, with_gradients
from formulas import FORMULAS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

MEANS = [
    Case("cross_entropy", "logits:BSD target:BS"),
    Case("linear_cross_entropy", "x:BSD weight:VD target:BS"),
]


def check(case, mesh, dim, shape, plain_operands=False, wrap=lambda function: function):
    torch.manual_seed(0)
    inputs = case.inputs(torch.float32, shape)
    grads = [torch.randn_like(output) for output in case.eager(inputs)]
    expected = with_gradients(case.fused, inputs, grads)

    def spread(tensor, cut):
        placed = distribute_tensor(
            tensor.detach(), mesh, [Shard(dim) if cut else Replicate()], src_data_rank=None
        )
        return placed.requires_grad_(tensor.requires_grad)

    main = next(iter(inputs))
    sharded = {
        name: tensor if plain_operands and name != main else spread(tensor, name == main)
        for name, tensor in inputs.items()
    }
    with CommDebugMode() as communication:
        outputs = case.fused(sharded)
    if dim < 2 and outputs[0].dim():
        assert communication.get_total_counts() == 0
        assert all(output.placements == (Shard(dim),) for output in outputs)
    if not outputs[0].dim():
        torch.testing.assert_close(outputs[0].to_local(), expected[0])
    whole = [output.full_tensor() for output in wrap(case.fused)(sharded)]
    gradients = torch.autograd.grad(whole, list(leaves(sharded).values()), grads)
    results = [*whole, *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients)]
    torch.testing.assert_close(
        results, list(expected.values()), rtol=1e-4, atol=1e-4, msg=lambda m: f"{case} {dim} {m}"
    )


def rank_main(rank, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for case in (*MAIN, *MEANS):
        for dim in range(3):
            check(case, mesh, dim, (4, 5, 16))  # the sequence does not divide
        check(case, mesh, 1, (2, 6, 16), plain_operands=True)
        check(case, mesh, 0, (1, 6, 16))  # one rank has no rows
    for formula in FORMULAS["gated_norm"], FORMULAS["geglu_clamped"], FORMULAS["snake"], FORMULAS["entropy"]:
        for dim in range(3):
            check(formula, mesh, dim, (4, 5, 16))
        check(formula, mesh, 1, (2, 6, 16), plain_operands=True)
    for case in MAIN[1], *MEANS:
        check(case, mesh, 1, (2, 6, 16), wrap=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def test_rows_stay_sharded(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, ((tmp_path / "store").as_uri(),), nprocs=2)
