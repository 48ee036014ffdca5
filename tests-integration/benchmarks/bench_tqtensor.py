"""Packing, Channel, DataLoader and the collectives, each against what PyTorch users have today."""

import importlib.util
import os
import pickle
import tempfile
from functools import partial

import timer
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from timer import Race
from torch.nn.utils.rnn import pad_sequence

import tqtensor

CONTEXT = mp.get_context("spawn")
DTYPES = [torch.int64, torch.float32, torch.float32, torch.bool]


def ragged(fields, rows, longest):
    lengths = torch.randint(1, longest, (rows,), generator=torch.Generator().manual_seed(0)).tolist()
    return {f"f{i}": [torch.ones(n, dtype=DTYPES[i % 4]) for n in lengths] for i in range(fields)}


BATCHES = {
    "4x256": partial(ragged, 4, 256, 2048),
    "4x2560": partial(ragged, 4, 2560, 2048),
    "9x1024": partial(ragged, 9, 1024, 8192),
    "9x10240": partial(ragged, 9, 10240, 8192),
    "9x8MB": lambda: {f"f{i}": torch.ones(2 << 20) for i in range(9)},
    "9x80MB": lambda: {f"f{i}": torch.ones(20 << 20) for i in range(9)},
    "list512": lambda: [torch.ones(1024) for _ in range(512)],
    "dict512": lambda: {f"f{i}": torch.ones(1024) for i in range(512)},
    "dict5120": lambda: {f"f{i}": torch.ones(1024) for i in range(5120)},
    "tiny": lambda: {"x": torch.ones(4), "step": 3},
}


def round_trip(name, with_rivals=True):
    batch = BATCHES[name]()
    rivals = {"pickle": lambda: pickle.loads(pickle.dumps(batch, 5))}
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load, save

        rivals["safetensors"] = lambda: load(
            save({f"{key}.{i}": row for key, rows in batch.items() for i, row in enumerate(rows)})
        )
    if importlib.util.find_spec("tensordict"):
        from tensordict import TensorDict

        def consolidate():
            columns = {
                k: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for k, rows in batch.items()
            }
            return TensorDict(columns, batch_size=[len(batch["f0"])]).consolidate()

        rivals["tensordict, packing only"] = consolidate
        rivals["tensordict"] = lambda: {key: column.unbind() for key, column in consolidate().items()}
    return Race(lambda: tqtensor.unpack(tqtensor.pack(batch)), rivals if with_rivals else {})


def reused_buffer(name):
    batch = BATCHES[name]()
    out = tqtensor.pack(batch).buffer
    source = out.clone()
    return Race(partial(tqtensor.pack, batch, out=out), {"copy": partial(out.copy_, source)})


def padded(name):
    batch = BATCHES[name]()
    ours = partial(tqtensor.pack(batch).padded, "f0")
    return Race(ours, {"pad_sequence": partial(pad_sequence, batch["f0"], batch_first=True)})


def leaves(batch):
    return [t for t in (batch.values() if isinstance(batch, dict) else batch) if isinstance(t, torch.Tensor)]


def produce(name, orders, channel, queue):
    batch = BATCHES[name]()
    while order := orders.recv():
        if order == "channel":
            channel.put(batch)
        else:  # The queue moves a tensor into shared memory for good, so each turn needs new ones.
            queue.put(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, batch))


def channel(name, with_rival=True):
    """One batch at a time from another process. The consumer reads a number from each page."""
    (orders, theirs), ours, queue = CONTEXT.Pipe(), tqtensor.Channel(), CONTEXT.Queue()
    producer = CONTEXT.Process(target=produce, args=(name, theirs, ours, queue))
    producer.start()

    def fetch(order, source):
        orders.send(order)
        for tensor in leaves(source.get()):
            if tensor.numel() > 1024:
                tensor.numpy()[::1024].sum()

    try:
        rivals = {"Queue": partial(fetch, "queue", queue)} if with_rival else {}
        return timer.run(Race(partial(fetch, "channel", ours), rivals), 3)
    finally:
        orders.send(None)
        producer.join()


class Repeated(torch.utils.data.Dataset):
    """Samples that cost nothing to make, so that the hand-over is what is timed."""

    def __init__(self, samples, length):
        self.samples, self.length = samples, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


def as_columns(samples):
    return {key: [sample[key].clone() for sample in samples] for key in samples[0]}


def loader(kind):
    """An epoch on two persistent workers."""
    if kind == "ragged":
        columns = ragged(4, 64, 2048)
        samples = [{key: rows[i] for key, rows in columns.items()} for i in range(64)]
        dataset, options = Repeated(samples, 64 * 8), {"batch_size": 64, "collate_fn": as_columns}
    elif kind == "images":
        dataset = Repeated([(torch.ones(3, 224, 224), i) for i in range(64)], 64 * 16)
        options = {"batch_size": 64}
    elif kind == "tiny":
        dataset, options = Repeated([(torch.ones(8), 1)], 4 * 200), {"batch_size": 4}
    else:
        dataset, options = Repeated(["no tensors"], 4 * 200), {"batch_size": 4}

    def epoch(cls):
        batches = cls(dataset, num_workers=2, persistent_workers=True, **options)

        def run():
            for batch in batches:
                if kind == "images":
                    batch[0].numpy().ravel()[::1024].sum()

        return run

    return Race(epoch(tqtensor.DataLoader), {"torch": epoch(torch.utils.data.DataLoader)})


def collective_calls(name):
    if name in BATCHES:
        batch = BATCHES[name]() if dist.get_rank() == 0 else None
        rival = lambda: dist.broadcast_object_list([batch])  # noqa: E731
        return partial(tqtensor.distributed.broadcast, batch), {"broadcast_object_list": rival}
    count, size = {"1000small": (1000, 1024), "10000small": (10_000, 1024), "4large": (4, 32 << 20)}[name]
    state = {f"layers.{i}.weight": torch.ones(size) for i in range(count)}

    def one_by_one():
        for tensor in state.values():
            dist.broadcast(tensor, 0)

    return partial(tqtensor.distributed.broadcast_state_dict, state), {"one broadcast a tensor": one_by_one}


def run_rank(rank, name, store, results):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ours, rivals = collective_calls(name)

    def finished(call):
        return lambda: (call(), dist.barrier())

    race = Race(
        finished(ours), {key: finished(call) for key, call in rivals.items()}, setup=dist.barrier, rounds=9
    )
    result = timer.run(race, 0)
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()
    os._exit(0)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def collective(name):
    results = CONTEXT.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (name, f"{folder}/store", results), nprocs=2)
    return results.get()


def cases():
    for name in "4x256", "9x1024", "4x2560", "9x10240":
        yield f"round_trip {name}", partial(round_trip, name, with_rivals=not name.endswith("0"))
    for name in "9x8MB", "9x80MB":
        yield f"reused_buffer {name}", partial(reused_buffer, name)
    for name in "4x256", "9x1024":
        yield f"padded {name}", partial(padded, name)
    for name in "9x8MB", "list512", "dict512", "tiny", "9x80MB", "dict5120":
        yield f"channel {name}", partial(channel, name, with_rival=name not in ("9x80MB", "dict5120"))
    for kind in "ragged", "images", "tiny", "text":
        yield f"loader {kind}", partial(loader, kind)
    for name in "4x256", "4x2560":
        yield f"broadcast {name}", partial(collective, name)
    for name in "1000small", "10000small", "4large":
        yield f"state_dict {name}", partial(collective, name)
