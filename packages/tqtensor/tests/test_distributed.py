"""Each test runs on three real processes, which start once for the whole file."""

import contextlib
import functools
import multiprocessing
import os
import random
import sys
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from batches import DTYPES, assert_same, jagged, noise, random_batch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tqtensor import Packed, pack, unpack
from tqtensor._regions import allocate_bytes
from tqtensor.distributed import broadcast, broadcast_state_dict, gather, recv, scatter, send

WORLD = 3
TIMEOUT = 120
BODIES = {}


def serve(rank, backend, store, connection):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group(backend, store.as_uri(), timeout, world_size=WORLD, rank=rank)
    while name := connection.recv():
        try:
            BODIES[name](rank)
            connection.send("")
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["gloo", "nccl"] if torch.cuda.device_count() >= WORLD else ["gloo"])
def ranks(request, tmp_path_factory):
    context, store = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("ranks") / "store"
    ours, theirs = zip(*(context.Pipe() for _ in range(WORLD)), strict=True)
    processes = [
        context.Process(target=serve, args=(rank, request.param, store, end), daemon=True)
        for rank, end in enumerate(theirs)
    ]
    for process, end in zip(processes, theirs, strict=True):
        process.start()
        end.close()  # so that a crash ends each test at once
    yield ours
    for connection in ours:
        connection.send(None)
    for process in processes:
        process.join(10)
        process.kill()


def on_every_rank(body):
    BODIES[body.__name__] = body

    def test(ranks):
        for connection in ranks:
            connection.send(body.__name__)
        failures = "".join(connection.recv() if connection.poll(TIMEOUT) else "hung" for connection in ranks)
        assert not failures, failures

    return test


@functools.cache
def corpus():
    rng = random.Random(0)
    lengths = [int(rng.paretovariate(1.5) * 10) for _ in range(61)]
    return {"tokens": [torch.arange(n) + row for row, n in enumerate(lengths)], "row": torch.arange(61)}


@on_every_rank
def test_send_and_recv_keep_order(rank):
    for seed in range(15):
        if rank == 0:
            send(pack(random_batch(seed)) if seed % 2 else random_batch(seed), 2)
        elif rank == 2:
            assert_same(recv(0), random_batch(seed))


@on_every_rank
def test_broadcast(rank):
    for seed in range(9):
        src = seed % WORLD
        assert_same(broadcast(random_batch(seed) if rank == src else "ignored", src), random_batch(seed))
    assert broadcast(None) is None
    assert isinstance(broadcast(1, packed=True), Packed)


@on_every_rank
def test_scatter_gives_consecutive_rows(rank):
    rows = torch.arange(61).tensor_split(WORLD)[rank]
    expected = {"tokens": [corpus()["tokens"][row] for row in rows], "row": rows}
    for batch in (corpus(), pack(corpus())):
        assert_same(scatter(batch if rank == 1 else None, src=1), expected)


@on_every_rank
def test_scatter_balances_tokens(rank):
    share = scatter(corpus() if rank == 0 else None, balance="tokens", packed=True)
    rows = unpack(share)["row"].tolist()
    assert rows == sorted(rows)
    expected = pad_sequence([corpus()["tokens"][row] for row in rows], batch_first=True, padding_value=-1)
    assert_same(share.padded("tokens", value=-1), expected)

    shares = gather(share)
    if rank == 0:
        assert sorted(torch.cat([share["row"] for share in shares]).tolist()) == list(range(61))
        loads = [sum(map(len, share["tokens"])) for share in shares]
        assert max(loads) - min(loads) <= 10  # the shortest row


@on_every_rank
def test_scatter_balances_every_kind_of_field(rank):
    lengths = [1, 6, 2, 3, 3, 3]
    assert sum(map(len, scatter({"x": jagged(lengths)}, balance="x")["x"].unbind())) == 6
    assert sum(len(row["x"]) for row in scatter([{"x": [0] * n} for n in lengths], balance="x")) == 6
    assert scatter({"a": {"x": [""] * 6}}, balance=("a", "x")) == {"a": {"x": ["", ""]}}


@on_every_rank
def test_scatter_with_fewer_rows_than_ranks(rank):
    assert scatter({"x": ["a", "b"], "step": 3}) == {"x": [["a"], ["b"], []][rank], "step": 3}


@on_every_rank
def test_gather(rank):
    assert_same(gather(random_batch(rank), dst=2), [*map(random_batch, range(WORLD))] if rank == 2 else None)


@on_every_rank
def test_subgroups_use_global_ranks(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not in the group"):
            broadcast(None, 2, group=group)
        return
    assert broadcast(rank, 2, group=group) == 2
    assert scatter(["a", "b"], 2, group=group) == ["ab"[rank - 1]]
    assert gather(rank, 1, group=group) == ([1, 2] if rank == 1 else None)
    assert (send("hello", 1, group=group) if rank == 2 else recv(2, group=group)) == [None, "hello", None][
        rank
    ]
    with pytest.raises(ValueError, match=r"whose ranks are \[1, 2\]"):
        scatter([1, 2], group=group)


@on_every_rank
def test_a_bad_batch_raises_on_every_rank_that_waits(rank):
    for call, error, message in [
        (lambda: broadcast({"x": object()}), TypeError, r"batch\['x'\]"),
        (lambda: scatter({"x": [1], "y": [1, 2]}), ValueError, "differ in their number of rows"),
        (lambda: scatter({"x": [[1]]}, balance="y"), KeyError, "no field 'y'"),
        (lambda: scatter({"x": [1]}, balance="x"), ValueError, "cannot balance by 'x'"),
    ]:
        with pytest.raises(error if rank == 0 else RuntimeError, match=message):
            call()
    if rank == 2:
        gather(None)
    else:
        with pytest.raises(TypeError if rank else RuntimeError, match="the type set"):
            gather({1} if rank else None)
    with pytest.raises(ValueError, match="itself"):
        send(1, rank)
    assert broadcast(rank) == 0


@on_every_rank
def test_received_fields_have_storages_of_their_own(rank):
    batch = {"a": torch.ones(3), "b": torch.ones(3)}
    for received in broadcast(batch), scatter(batch), *(gather(batch) or []):
        assert all(field.untyped_storage().nbytes() == field.nbytes for field in received.values())


@on_every_rank
def test_tensors_without_their_values_raise_on_every_rank(rank):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    freed = torch.ones(9)[3:]
    freed.untyped_storage().resize_(0)
    sharded = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (WORLD,)), [Shard(0)])
    for tensor, message in (freed, "freed"), (sharded, r"full_tensor\(\)"):
        for call in broadcast, scatter, functools.partial(scatter, balance="x"):
            with pytest.raises(RuntimeError if rank else TypeError, match=rf"batch\['x'\].*{message}"):
                call({"x": tensor})
        with pytest.raises(ValueError, match=message):
            broadcast_state_dict({"x": tensor})


def weights(seed):
    rng = random.Random(seed)
    shapes = [(), (0, 3), (7,), (3, 5), (2, 3, 41)]
    return {f"{dtype} {shape}": noise(rng, dtype, shape) for shape in shapes for dtype in DTYPES}


@on_every_rank
def test_state_dict_of_every_dtype(rank):
    for bucket_bytes in 100, 1 << 20:
        state = dict(sorted(weights(rank).items(), reverse=rank == 0))
        tensors = dict(state)
        broadcast_state_dict(state, 1, bucket_bytes=bucket_bytes)
        expected = weights(1)
        assert_same([tensors[key] for key in expected], list(expected.values()))


@on_every_rank
def test_state_dict_of_a_model_with_tied_and_strided_weights(rank):
    def make(seed, tied):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Embedding(600, 500), nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(500, 600)
        )
        model[3].weight = model[0].weight if tied else model[3].weight
        return model.to(memory_format=torch.channels_last) if seed == 1 else model

    for tied in (True, True, True), (True, False, True), (False, False, False):
        model, sizes = make(rank, tied[rank]), []
        loss = model[3](torch.ones(500, requires_grad=True)).sum()
        with watching_broadcasts(sizes):
            broadcast_state_dict(dict(model.named_parameters(remove_duplicate=False)), bucket_bytes=1_100_000)
        assert_same(model.state_dict(), make(0, tied[0]).state_dict())
        assert max(sizes) <= 1_100_000
        assert sum(sizes) // model[0].weight.nbytes == (1 if all(tied) else 2)
        if rank:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@contextlib.contextmanager
def watching_broadcasts(sizes):
    real = dist.broadcast
    dist.broadcast = lambda tensor, *args, **kwargs: (
        sizes.append(tensor.nbytes),
        real(tensor, *args, **kwargs),
    )[1]
    try:
        yield
    finally:
        dist.broadcast = real


@on_every_rank
def test_state_dict_needs_no_more_memory_than_a_bucket(rank):
    state = {f"small{i}": torch.full((10_000,), rank) for i in range(200)}
    state["transposed"] = torch.full((1000, 2000), rank).T
    with torch.inference_mode():
        state["inference"] = torch.full((3,), rank)
    # The profiler sees all but the bucket, which is NumPy's.
    with (
        mock.patch("tqtensor._state_dict.allocate_bytes", wraps=allocate_bytes) as allocate,
        torch.profiler.profile(profile_memory=True) as recording,
    ):
        broadcast_state_dict(state, 2, bucket_bytes=1 << 20)
    assert all((tensor == 2).all() for tensor in state.values())
    assert max(event.cpu_memory_usage for event in recording.events()) < 1 << 10
    assert 0 < sum(call.args[0] for call in allocate.call_args_list) <= 1 << 20


@on_every_rank
def test_state_dicts_that_differ_raise_everywhere_and_write_nothing(rank):
    shared = torch.full((2,), float(rank))
    faults = {
        "rank 2 lacks 'b'": lambda state: state.pop("b"),
        "rank 2 has 'c', which the source lacks": lambda state: state.update(c=shared),
        r"'b' as torch.float32 \(1, 2\), and the source has": lambda state: state.update(b=shared[None]),
        "'b' as torch.float64": lambda state: state.update(b=shared.double()),
        "ties 'b' to 'a', which differ": lambda state: state.update(b=shared),
        "shares memory between": lambda state: state.update(
            zip("ab", torch.ones(3).unfold(0, 2, 1), strict=True)
        ),
        "on rank 2, 'b' is a dict": lambda state: state.update(b={}),
        "on rank 2, 'b' is expanded": lambda state: state.update(b=torch.ones(1).expand(2)),
        "meta device": lambda state: state.update(b=shared.to("meta")),
    }
    for message, spoil in faults.items():
        state = {"a": shared, "b": torch.full((2,), 9.0)}
        if rank == 2:
            spoil(state)
        with pytest.raises(ValueError, match=message):
            broadcast_state_dict(state, 0)
        assert (shared == rank).all()
    broadcast_state_dict({"a": shared, "b": shared if rank else shared.clone()}, 0)
    assert not shared.any()


@on_every_rank
def test_state_dict_with_views_of_one_weight(rank):
    fused = torch.arange(12.0).view(3, 4) * (rank + 1)
    state = {
        "all": fused,
        "left": fused[:, :2],
        "turned": fused.T,
        "conjugate": torch.tensor([1j * rank]).conj(),
    }
    broadcast_state_dict({key: value.clone() for key, value in state.items()} if rank == 1 else state, 1)
    assert torch.equal(fused, torch.arange(12.0).view(3, 4) * 2)
    assert state["conjugate"] == -1j


@on_every_rank
def test_state_dict_in_a_subgroup(rank):
    group, state = dist.new_group([1, 2]), {"a": torch.tensor(rank)}
    if rank:
        broadcast_state_dict(state, 2, group=group)
    assert state["a"] == (2 if rank else 0)
