"""Each test runs on three real processes, which start once for the whole file."""

import functools
import multiprocessing
import os
import random
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from batches import assert_same, jagged, random_batch
from torch.nn.utils.rnn import pad_sequence

from tqtensor import Packed, pack, unpack
from tqtensor.distributed import broadcast, gather, recv, scatter, send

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
    for process in processes:
        process.start()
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
