"""Channel, between real processes."""

import contextlib
import functools
import gc
import multiprocessing
import os
import queue
import signal
import stat
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import assert_same, random_batch
from processes import linux_only, mapped_segments, open_descriptors, running, segment_of

import tqtensor
from tqtensor import Channel, pack, unpack

pytestmark = linux_only
resource = pytest.importorskip("resource")
FORK, SPAWN = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")


def numbered(number, size=1000):
    return {"number": number, "values": torch.full((size + number % 7,), number)}


def check(batch):
    assert (batch["values"].numpy() == batch["number"]).all()
    return batch["number"]


def produce(channel, numbers):
    for number in numbers:
        channel.put(numbered(number))


def consume(channel, results):
    results.put([check(batch) for batch in iter(channel.get, None)])


def waiting(channel):
    with contextlib.suppress(queue.Empty):
        while True:
            yield channel.get(0)


def test_every_kind_of_batch():
    with Channel() as channel:
        for seed in range(60):
            channel.put(pack(random_batch(seed)) if seed % 2 else random_batch(seed))
            assert_same(unpack(channel.get(packed=True)) if seed % 3 else channel.get(), random_batch(seed))


@pytest.mark.parametrize("context", [FORK, SPAWN], ids=["fork", "spawn"])
def test_several_producers_and_consumers(context):
    channel, results = Channel(3), context.Queue()
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(running(context, consume, channel, results))
        evens, odds = (running(context, produce, channel, range(first, 600, 2)) for first in (0, 1))
        with evens, odds:
            pass
        for _ in range(2):
            channel.put(None)
        shares = [results.get(timeout=90) for _ in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(600))
    for share in shares:
        for parity in 0, 1:
            assert (numbers := [n for n in share if n % 2 == parity]) == sorted(numbers)


def test_a_pool_of_producers():
    with FORK.Pool(2, torch.set_num_threads, (1,)) as pool, Channel() as channel:
        pool.starmap_async(produce, [(channel, range(first, 40, 4)) for first in range(4)])
        assert sorted(check(channel.get(30)) for _ in range(40)) == list(range(40))


def test_arrays_stay_valid_when_a_tensor_beside_them_is_sent_on():
    with Channel() as channel:
        channel.put({"tensor": torch.ones(1000), "array": np.ones(1000)})
        batch = channel.get()
        batch["tensor"].share_memory_()
        channel.put({"tensor": torch.zeros(1000), "array": np.zeros(1000)})
    gc.collect()
    assert batch["array"].all()


def test_threads():
    with Channel(2) as channel:
        threads = [threading.Thread(target=produce, args=(channel, range(i, 300, 3))) for i in range(3)]
        for thread in threads:
            thread.start()
        assert sorted(check(channel.get(30)) for _ in range(300)) == list(range(300))
        for thread in threads:
            thread.join()


def test_the_backlog_is_bounded():
    with Channel(256) as channel:
        with pytest.raises(queue.Empty):
            channel.get(timeout=0)
        for number in range(256):
            channel.put(number, timeout=0)
        start = time.monotonic()
        with pytest.raises(queue.Full):
            channel.put(256, timeout=0.1)
        assert time.monotonic() - start >= 0.1
        assert channel.get() == 0
        channel.put(256, timeout=0)
        assert list(waiting(channel)) == list(range(1, 257))


def test_memory_is_shared_and_recycled_but_never_under_a_live_view():
    with Channel() as channel:
        channel.put(numbered(0))
        kept = channel.get()["values"][5:].numpy()
        segments = set()
        for number in range(1, 50):
            channel.put(numbered(number))
            segments.add(segment_of(channel.get()["values"]))
        assert len(segments) == 1
        assert None not in segments
    gc.collect()
    assert not kept.any()


def keep_everything(channel, count):
    tqtensor._segments.MAX_MAPPINGS = 500
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 20,) * 2)
    batches = [channel.get(30) for _ in range(count)]
    assert list(map(check, batches)) == list(range(count))
    assert len(mapped_segments()) < 600


def test_a_consumer_may_keep_every_batch():
    with Channel() as channel, running(FORK, keep_everything, channel, 1500):
        before = open_descriptors()
        produce(channel, range(1500))
        assert open_descriptors() < before + 50


def keep_from_many_channels():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    channels, kept = [Channel() for _ in range(32)], []
    before = open_descriptors()
    for number in range(50):
        for channel in channels:
            channel.put(numbered(number))
            kept.append(channel.get(0))
    assert list(map(check, kept)) == [number for number in range(50) for _ in channels]
    assert open_descriptors() <= before + 100


def test_batches_kept_from_many_channels_do_not_use_up_descriptors():
    with running(FORK, keep_from_many_channels):
        pass


def test_memory_is_recycled_behind_a_window_of_kept_batches():
    with Channel() as channel:
        window, segments = [], set()
        for number in range(100):
            channel.put(numbered(number))
            window = [*window[-15:], channel.get()]
            segments.add(segment_of(window[-1]["values"]))
        assert len(segments) == 17


def get_without_descriptors(channel):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, 1))
    with pytest.raises(OSError, match="Too many open files"):
        channel.get(0)


def test_running_out_of_descriptors_loses_no_batch():
    with Channel() as channel:
        channel.put("kept")
        with running(FORK, get_without_descriptors, channel):
            pass
        assert channel.get(0) == "kept"


def test_batches_outlive_their_producer_and_then_their_memory_goes():
    gc.collect()
    before = set(mapped_segments().values())
    with Channel() as channel:
        with running(FORK, produce, channel, range(5)):
            pass
        assert [check(channel.get(0)) for _ in range(5)] == list(range(5))
        with pytest.raises(queue.Empty):
            channel.get(0)
        assert set(mapped_segments().values()) <= before


def die_while_writing(channel):
    channel.put("whole")
    tqtensor._writer._Source.copy_to = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    channel.put({"written": torch.ones(16), "not yet": torch.ones(100_001)})


def test_a_producer_killed_while_writing_blocks_nobody():
    with Channel(2) as channel:
        for _ in range(3):
            with running(FORK, die_while_writing, channel, exitcode=-signal.SIGKILL):
                pass
            channel.put("after", timeout=0)
            assert [channel.get(0), channel.get(0)] == ["whole", "after"]
        assert list(waiting(channel)) == []


def test_processes_killed_at_any_moment():
    def flood(channel):
        for number in range(10**9):
            channel.put(numbered(number, 100_000))

    def drain(channel):
        while True:
            check(channel.get())

    with Channel(2) as channel:
        for turn in range(10):
            with (
                running(FORK, flood, channel, exitcode=-signal.SIGKILL) as producer,
                running(FORK, drain, channel, exitcode=-signal.SIGKILL) as consumer,
            ):
                for _ in range(turn + 1):
                    check(channel.get(30))
                producer.kill()
                consumer.kill()
        assert len(list(map(check, waiting(channel)))) <= 2


def put_too_much(channel):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
    with pytest.raises(OSError, match=r"cannot get \d+ bytes of shared memory"):
        channel.put(torch.ones(1 << 20))
    channel.put("small")


def test_no_memory_is_an_error_and_not_a_signal():
    with Channel() as channel:
        with running(FORK, put_too_much, channel):
            pass
        with pytest.raises(OSError, match="shared memory: Cannot allocate memory"):
            channel.put(torch.ones(1).expand(1 << 42))
        assert list(waiting(channel)) == ["small"]


def test_segments_have_no_name_and_are_private():
    with Channel() as channel:
        channel.put(1)
        paths = [
            path for path in Path("/proc/self/fd").iterdir() if "memfd:tqtensor" in os.path.realpath(path)
        ]
        assert {(stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in paths} == {(0o600, 0)}
        assert not any(os.get_inheritable(int(path.name)) for path in paths)


def test_a_forked_child_can_put_after_its_parent_used_threads():
    batch = torch.ones(1 << 20) + 1
    with Channel() as channel, running(FORK, channel.put, batch, threads=None):
        assert torch.equal(channel.get(20), batch)


@pytest.mark.parametrize("parent_keeps", [False, True])
def test_a_fork_leaves_received_tensors_valid_on_both_sides(parent_keeps):
    dropped, overwritten = FORK.Event(), FORK.Event()

    def child():
        if parent_keeps:
            held.clear()
        dropped.set()
        overwritten.wait(30)
        assert list(map(check, held)) == ([] if parent_keeps else [7])

    with Channel() as channel:
        channel.put(numbered(7))
        held = [channel.get()]
        with running(FORK, child):
            if not parent_keeps:
                held.clear()
            assert dropped.wait(30)
            channel.put(numbered(14))
            overwritten.set()
        assert list(map(check, held)) == ([7] if parent_keeps else [])


def test_closing_frees_everything_and_wakes_a_waiting_thread():
    gc.collect()
    before, errors = (open_descriptors(), len(mapped_segments())), []
    channel = Channel()
    channel.put(1)
    channel.get()

    def wait():
        try:
            channel.get(30)
        except ValueError as error:
            errors.append(str(error))

    thread = threading.Thread(target=wait)
    thread.start()
    time.sleep(0.1)
    channel.close()
    thread.join()
    assert (errors, (open_descriptors(), len(mapped_segments()))) == (["the channel is closed"], before)


def interrupted(call, moment):
    """Whether `call` got as far as a KeyboardInterrupt at the `moment`th call that the channel makes."""
    moments = iter(range(moment, -1, -1))

    def interrupt(frame, event, _):
        is_ours = frame.f_code.co_filename == tqtensor._channel.__file__
        if is_ours and event in ("call", "return", "c_return") and not next(moments):
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("method", ["put", "get"])
def test_an_interrupt_at_any_moment_leaks_no_descriptor(method):
    gc.collect()
    before, moment, is_interrupted = open_descriptors(), 0, True
    while is_interrupted:
        with Channel() as channel:
            channel.put(numbered(1))
            call = functools.partial(channel.put, numbered(2)) if method == "put" else channel.get
            is_interrupted = interrupted(call, moment)
            channel.put(numbered(3))
            assert list(map(check, waiting(channel)))[-1] == 3
        assert open_descriptors() == before, moment
        moment += 1
    assert moment > 10


def test_a_python_that_was_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with Channel() as channel:
        channel.put(numbered(1))
        assert check(channel.get(0)) == 1


def test_bad_input():
    with pytest.raises(ValueError, match="capacity must be"):
        Channel(0)
    with Channel() as channel:
        with pytest.raises(TypeError, match=r"batch\['a'\]: the type set"):
            channel.put({"a": set()})
        with pytest.raises(ValueError, match="timeout must be"):
            channel.get(-1)
        assert list(waiting(channel)) == []
    with pytest.raises(ValueError, match="closed"):
        channel.put(1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda():
    with Channel() as channel:
        channel.put([torch.ones(3, device="cuda"), torch.ones(2, device="cuda")])
        assert [(row.is_cuda, row.sum().item()) for row in channel.get()] == [(True, 3), (True, 2)]
