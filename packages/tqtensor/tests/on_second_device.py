"""Tests that `test_devices.py` runs in a process of their own, since a device cannot be unregistered."""

import contextlib
import multiprocessing
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from batches import DTYPES, assert_same, jagged, noise, random_batch, to_bytes
from processes import linux_only, running
from second_device import DEVICE, waits

from tqtensor import Packed, pack, unpack
from tqtensor.distributed import broadcast_state_dict

LENGTHS = [3, 0, 5, 1]


@contextlib.contextmanager
def no_waiting():
    waits.clear()
    yield
    assert waits == []


def moved(value, source, target):
    """The value with its tensors on `target`, after checking that each is on `source`."""
    if isinstance(value, torch.Tensor):
        assert value.device.type == source
        if value.is_nested:
            parts = [moved(part, source, target) for part in (value.values(), value.offsets())]
            axis = [isinstance(size, int) for size in value.shape].index(False)
            return torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=axis)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(
            value.itemsize, value.dtype
        )
        return value.view(bits).to(target).view(value.dtype)
    if isinstance(value, dict):
        return type(value)((key, moved(item, source, target)) for key, item in value.items())
    return type(value)(moved(v, source, target) for v in value) if isinstance(value, list | tuple) else value


def fetched(value):
    return moved(value, DEVICE.type, "cpu")


def sent(batch):
    """The batch on the device, with the buffer that it came from overwritten."""
    packed = pack(batch)
    result = packed.to(DEVICE, non_blocking=True)
    packed.buffer.fill_(255)
    return result


def table(dtype):
    rng = random.Random(0)
    values, offsets = noise(rng, dtype, (2, sum(LENGTHS))), torch.tensor([0, *LENGTHS]).cumsum(0)
    return {
        "first": [noise(rng, dtype, (n, 2)) for n in LENGTHS],
        "last": [noise(rng, dtype, (2, n)) for n in LENGTHS],
        "both": [noise(rng, dtype, (n + 1, 6 - n)).T for n in LENGTHS],
        "scalars": [noise(rng, dtype, ()) for _ in LENGTHS],
        "nested": torch.nested.nested_tensor_from_jagged(values.T, offsets.int()),
        "across": torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=2),
        "dense": noise(rng, dtype, (3, 4)).T,
        "host": {
            "text": ["a", "é", "", "d"],
            "score": [1, 2.5, None, 1 << 70],
            "array": np.arange(4),
            "step": 7,
        },
    }


def test_the_device_notices_waits_and_missing_kernels():
    waits.clear()
    ones = torch.ones(2).to(DEVICE, non_blocking=True)
    assert (ones.cpu().tolist(), ones[0].item()) == ([1, 1], 1)
    assert waits == ["upload", "read", "aten._local_scalar_dense.default"]
    with pytest.raises(NotImplementedError, match="uint32"):
        ones.view(torch.uint32).fill_(0)


def test_unpack_and_pack():
    for seed in range(60):
        batch = {"any": random_batch(seed), "tensor": torch.ones(1)}
        packed = sent(batch)
        with no_waiting():
            results = unpack(packed), unpack(packed.select())
        again = pack(results[0])
        with no_waiting():
            results += (unpack(again),)
        assert again.buffer.device == DEVICE
        assert to_bytes(again.to("cpu")) == to_bytes(pack(batch))
        assert_same(fetched((*results, unpack(Packed(packed.buffer)))), (batch,) * 4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_gives_what_it_does_on_the_host(dtype):
    def results(packed):
        value = 0 if dtype == torch.float4_e2m1fn_x2 else 1
        return [
            [packed.padded(key, value) for key in ("first", "last", "both", "scalars", "nested", "across")],
            [packed.jagged(key) for key in ("first", "last", "nested", "across")],
            [unpack(packed.select(rows=rows)) for rows in ([3, 0, 2], slice(1, 3), [])],
        ]

    batch = table(dtype)
    packed = sent(batch)
    with no_waiting():
        actual = results(packed)
    assert_same(fetched(actual), results(pack(batch)))
    on_device = moved(batch, "cpu", DEVICE)
    for out in None, torch.empty(1 << 14, dtype=torch.uint8):
        assert to_bytes(pack(on_device, out=out).to("cpu")) == to_bytes(pack(batch))


def test_batches_with_little_in_them():
    packed = sent(
        {"text": ["a", "b"], "empty": [torch.ones(0, dtype=torch.uint16)] * 2, "rows": jagged([0, 0])}
    )
    with no_waiting():
        text, none = packed.select(["text"], rows=[1]), packed.select(rows=[])
        assert unpack(text) == {"text": ["b"]}
        results = [packed.padded("empty"), packed.padded("rows"), none.padded("empty"), none.jagged("empty")]
    assert text.buffer.device == DEVICE
    assert [result.size(0) for result in fetched(results)] == [2, 2, 0, 0]


def test_a_further_move_reads_nothing_back():
    batch, other = table(torch.int64), torch.device(DEVICE.type, 1)
    for packed in sent(batch), sent(batch).select():
        with no_waiting():
            result = unpack(packed.to(other))
        assert result["dense"].device == result["nested"].offsets().device == other
        assert_same(fetched(result), batch)


def test_tensors_are_not_copied_on_the_host():
    rows = [torch.ones(n << 18, dtype=torch.uint8) for n in LENGTHS]
    packed = pack({"rows": rows, "nested": torch.nested.nested_tensor(rows, layout=torch.jagged)})
    packed.to(DEVICE).padded("nested")  # which imports what it needs
    tracemalloc.start()  # It sees NumPy's memory, and not the device's.
    try:
        packed.to(DEVICE, non_blocking=True).select(rows=[2, 0]).padded("rows")
        assert tracemalloc.get_traced_memory()[1] < 1 << 19
    finally:
        tracemalloc.stop()


def weights(seed):
    rng = random.Random(seed)
    return {f"{dtype}{at}": noise(rng, dtype, (2, 3)).T for dtype in DTYPES for at in range(2)}


def follow_rank_0(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    own = moved(weights(rank), "cpu", DEVICE)
    tie = {"tied": own["torch.uint160"] if rank else moved(weights(0)["torch.uint160"], "cpu", DEVICE)}
    broadcast_state_dict(own | tie)
    assert_same(fetched(own), weights(0))
    dist.destroy_process_group()


@linux_only
def test_broadcast_state_dict(tmp_path):
    fork, store = multiprocessing.get_context("fork"), str(tmp_path / "store")
    with running(fork, follow_rank_0, 0, store), running(fork, follow_rank_0, 1, store):
        pass
