"""clipgrad against `torch.nn.utils.clip_grad_norm_`, with and without numba."""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import timer
import torch
import torch.distributed as dist
from timer import Race, peak_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import clipgrad
from clipgrad import _backends

GPT2_BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]
MODELS = {
    "gpt2": [(50257, 768), (1024, 768), *GPT2_BLOCK * 12, (768,), (768,)],
    "lora": [(16, 1024)] * 1000,
    "tiny": [(256,)] * 3000,
    "odd": [(37 * i % 500 + 1, 53 * i % 700 + 1) for i in range(200)],
    "few": [(64, 64), (64,)] * 4,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def parameters(model, dtype):
    params = [nn.Parameter(torch.zeros(shape, dtype=DTYPES[dtype])) for shape in MODELS[model]]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def without_numba(call):
    def plain_call():
        kernels, _backends._kernels = _backends._kernels, lambda device_type: None
        call()
        _backends._kernels = kernels

    return plain_call


def clip_race(params, clipping, numba=True):
    start = clipgrad.grad_norm(params).item()
    limit = [start * (1 if clipping else 2)]

    def call(function, **options):
        limit[0] *= 0.98 if clipping else 1  # so that every call has to scale
        if limit[0] < start / 2**20:  # before the gradients vanish
            limit[0] *= 2**20
            for param in params:
                param.grad *= 2**20
        function(params, limit[0], **options)

    ours = partial(call, clipgrad.clip_grad_norm_)
    ours = ours if numba else without_numba(ours)
    rivals = {"torch": partial(call, nn.utils.clip_grad_norm_)}  # on CPU, its default is the foreach path
    return Race(ours, rivals)


def local_race(model, dtype, clipping, numba):
    params = parameters(model, dtype)
    race, size = clip_race(params, clipping, numba), sum(param.nbytes for param in params)
    race.bytes_moved = size * (3 if clipping else 1)
    race.notes["extra memory"] = f"{peak_bytes(race.ours) / size:.2%}"
    return race


def step_race():
    model = nn.ParameterList(parameters("gpt2", "fp32"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    clipper = clipgrad.Clipper(model, 1.0)

    def theirs():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def restore():
        for param in model:
            param.grad.mul_(2)

    return Race(
        partial(clipper.step, optimizer), {"torch": theirs, "step alone": optimizer.step}, setup=restore
    )


def fsdp_rank(rank, folder, count):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(count // 2)))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))(torch.randn(4, 32)).sum().backward()
    race = clip_race(list(model.parameters()), clipping=False)
    race.rivals["collective"] = partial(dist.all_reduce, torch.zeros(count + 1, dtype=torch.float64))
    race.setup = dist.barrier
    result = timer.run(race, seconds=float("inf"))  # both ranks must make the same calls
    if rank == 0:
        torch.save(result, Path(folder, "result"))
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def fsdp_race(count):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.multiprocessing.spawn(fsdp_rank, (folder, count), nprocs=2)
        return torch.load(Path(folder, "result"))


def cases():
    for numba, model, dtype, clipping in itertools.product((True, False), MODELS, DTYPES, (False, True)):
        name = f"clip {model} {dtype} {'above' if clipping else 'within'} {'numba' if numba else 'plain'}"
        yield name, partial(local_race, model, dtype, clipping, numba)
    yield "clip gpt2 fp32 above step", step_race
    for count in 500, 2000:
        yield f"clip fsdp2 {count} within numba", partial(fsdp_race, count)
