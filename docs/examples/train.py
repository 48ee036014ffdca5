"""Train a small byte-level transformer under FSDP2, beside the same model in plain PyTorch."""

import argparse
import itertools
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import clipgrad
import fusedops
import opfuser as ops
import tqtensor

WIDTH, HIDDEN, HEADS, LAYERS, CONTEXT = 96, 336, 3, 2, 128
ROWS = 24  # passages in a step, over all ranks
PAD = -100  # the target that the loss ignores


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = ops.Sequential(ops.RMSNorm(WIDTH), ops.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        up, down = ops.Linear(WIDTH, 2 * HIDDEN, bias=False), ops.Linear(HIDDEN, WIDTH, bias=False)
        self.mlp = ops.Sequential(ops.Residual(ops.RMSNorm(WIDTH), up, ops.SwiGLU(), down))

    def forward(self, x, cos, sin):
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2))
        attended = F.scaled_dot_product_attention(
            self.place(q, cos, sin), self.place(k, cos, sin), v, is_causal=True
        )
        return self.mlp(x + self.out(attended.transpose(1, 2).flatten(2)))

    def place(self, heads, cos, sin):
        return fusedops.rms_norm_rope(heads, None, cos, sin)


class Model(nn.Module):
    block, norm, loss = Block, ops.RMSNorm, staticmethod(fusedops.cross_entropy)
    clip = staticmethod(clipgrad.clip_grad_norm_)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(LAYERS))
        self.head = nn.Sequential(self.norm(WIDTH, eps=1e-5), nn.Linear(WIDTH, 256, bias=False))
        angles = torch.outer(torch.arange(CONTEXT), torch.logspace(0, -3, WIDTH // HEADS // 2))
        self.register_buffer("tables", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1].clamp(min=0))
        for block in self.blocks:
            x = block(x, *self.tables[:, : x.shape[1]])
        return self.loss(self.head(x).flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")


class PlainMLP(nn.Sequential):
    def forward(self, x):
        norm, up, down = self
        gate, value = up(norm(x)).chunk(2, -1)
        return x + down(F.silu(gate) * value)


class PlainBlock(Block):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        up, down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.mlp = PlainMLP(nn.RMSNorm(WIDTH, 1e-5), up, down)

    def place(self, heads, cos, sin):
        a, b = F.rms_norm(heads, heads.shape[-1:], eps=1e-6).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class PlainModel(Model):
    """The same model in plain PyTorch, for comparison."""

    block, norm, loss = PlainBlock, nn.RMSNorm, staticmethod(F.cross_entropy)
    clip = staticmethod(nn.utils.clip_grad_norm_)


class Trainer:
    def __init__(self, model, mesh):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        self.losses, self.seconds = [], []

    def step(self, tokens, count):
        """Train on this rank's share of a batch that has `count` targets in all."""
        start = time.perf_counter()
        loss = self.model(tokens) / count
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks
        self.model.clip(self.model.parameters(), max_norm=1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def peak_bytes(self, tokens):
        """The most tensor memory that a forward and backward pass adds on this rank."""
        with torch.profiler.profile(profile_memory=True) as recording:
            self.model(tokens).backward()
        events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
        events = [event for event in events if event.device_type().name.lower() == tokens.device.type]
        return max(
            itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
        )


def train(rank, ranks, store, passages, steps):
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store, rank=rank, world_size=ranks)
    say = print if rank == 0 else lambda *args, **kwargs: None

    torch.manual_seed(0)
    models, mesh = (Model().to(device), PlainModel().to(device)), init_device_mesh(device.type, (ranks,))
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        theirs.detach().copy_(ours)
    fused, plain = (Trainer(model, mesh) for model in models)

    chooser, counts = random.Random(0), []
    for step in range(1, steps + 1):
        batch = None
        if rank == 0:
            batch = {"tokens": [torch.tensor(list(passage)) for passage in chooser.choices(passages, k=ROWS)]}
        share = tqtensor.distributed.scatter(batch, balance="tokens", packed=True)
        tokens = share.to(device).padded("tokens", value=PAD)
        dist.all_reduce(count := (tokens[:, 1:] != PAD).sum())
        counts.append(count.item())
        fused.step(tokens, count)
        plain.step(tokens, count)
        if step == 1 or step % max(steps // 10, 1) == 0:
            say(
                f"step {step:4}/{steps}  loss {fused.losses[-1]:.4f}  plain {plain.losses[-1]:.4f}",
                flush=True,
            )

    say(f"\n{'':14}{'tokens/s':>10}{'peak MB':>10}")
    timed = slice(min(steps - 1, 1), None)  # the first step compiles kernels
    for name, trainer in ("fused", fused), ("plain PyTorch", plain):
        speed = sum(counts[timed]) / sum(trainer.seconds[timed])
        say(f"{name:14}{speed:10,.0f}{trainer.peak_bytes(tokens) / 1e6:10.1f}")
    say(f"\nloss {fused.losses[0]:.4f} -> {fused.losses[-1]:.4f}", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def read(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path}: not UTF-8 text; save it as UTF-8")
    return text if text.strip() else sys.exit(f"{path}: the file is empty")


def cut(text):
    """Paragraphs, in pieces that fit the context, each after a newline so that every byte is a target."""
    paragraphs = [paragraph.strip().encode() for paragraph in re.split(r"\n\s*\n", text)]
    return [b"\n" + p[start : start + CONTEXT] for p in paragraphs for start in range(0, len(p), CONTEXT)]


def main():
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="UTF-8 text (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=150, metavar="N", help="default: 150")
    parser.add_argument("--ranks", type=int, default=gpus or 2, metavar="N", help="default: one a GPU, or 2")
    args = parser.parse_intermixed_args()
    if args.steps < 1 or not 1 <= args.ranks <= (gpus or ROWS):
        parser.error(f"--steps must be at least 1, and --ranks from 1 to {gpus or ROWS}")

    passages = [passage for text in [*map(read, args.files)] or topics.values() for passage in cut(text)]
    print(f"{len(passages):,} passages, {args.ranks} {'GPU' if gpus else 'CPU'} rank(s)", flush=True)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the memory profiler quiet
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # every rank is on this machine
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(train, (args.ranks, store, passages, args.steps), nprocs=args.ranks)


if __name__ == "__main__":
    main()
