import os
import pickle
import socket
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from batches import assert_same, join_file, random_batch, to_bytes

from tqtensor import FormatError, load, pack, save, unpack

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "batch.safetensors"


def test_round_trip(path):
    for seed in range(10):
        save(pack(random_batch(seed)) if seed % 2 else random_batch(seed), str(path))
        assert_same(load(path), random_batch(seed))
    assert os.listdir(path.parent) == [path.name]


@posix_only
def test_loaded_tensors_and_the_file_are_independent(path):
    save(torch.zeros(5000), path)
    first, second = load(path), load(path)
    first += 1
    assert not load(path).any()
    save(torch.ones(1), path)
    assert not second.any()


@posix_only
def test_readers_see_only_whole_files(path):
    save(torch.zeros(0), path)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [save(torch.full((size,), size), path) for size in [9000, 3] * 15])
        while not writer.done():
            tensor = load(path)
            assert (tensor == len(tensor)).all()
        writer.result()


@posix_only
def test_a_failed_write_loses_nothing(path):
    import resource

    save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*batch\.safetensors'"):
            save(torch.zeros(2**20), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (load(path), os.listdir(path.parent)) == ("old", [path.name])


@posix_only
def test_saving_keeps_links_and_permissions(path):
    save(1, path)
    path.chmod(0o400)
    (link := path.with_name("latest")).symlink_to(path)
    save(2, link)
    assert (load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o400)


@posix_only
def test_a_fifo_is_written_into_and_read_from(path):
    os.mkfifo(path)
    batch = {"x": torch.arange(100_000)}
    with ThreadPoolExecutor(1) as pool:
        for read in load, lambda path: unpack(path.read_bytes()):
            writer = pool.submit(save, batch, path)
            assert_same(read(path), batch)
            writer.result()
    assert path.is_fifo()


@posix_only
def test_a_device_is_written_into():
    import tty

    controller, terminal = os.openpty()
    tty.setraw(terminal)
    with open(controller, "rb") as output, open(terminal, "rb"):
        save(1, os.ttyname(terminal))
        assert output.read(len(pack(1).buffer)) == to_bytes(pack(1))
        assert stat.S_ISCHR(os.stat(os.ttyname(terminal)).st_mode)


@posix_only
def test_a_socket_is_refused_and_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path has to be short.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        with pytest.raises(OSError, match="'socket'"):
            save(1, "socket")
    assert (tmp_path / "socket").is_socket()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_open_file_without_a_name_is_written_into(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        save("kept", f"/proc/self/fd/{file.fileno()}")
        assert (unpack(file.read()), os.listdir(tmp_path)) == ("kept", [])


@posix_only
def test_loaded_batches_hold_no_descriptors(path):
    save(torch.ones(3), path)
    before = len(os.listdir("/dev/fd"))
    kept = [load(path) for _ in range(20)]
    assert len(os.listdir("/dev/fd")) < before + len(kept) // 2


@posix_only
def test_a_sparse_file_beyond_4_gib(path):
    size = 2**32 + 8
    entries = {
        "big": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "last": {"dtype": "U8", "shape": [1], "data_offsets": [size, size + 1]},
    }
    with open(path, "wb") as file:
        file.write(join_file(entries))
        file.seek(size, os.SEEK_CUR)
        file.write(b"\7")
    batch = load(path)
    path.unlink()
    assert (len(batch["big"]), batch["last"].item()) == (size, 7)


def test_errors_name_the_file(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path)
    with pytest.raises(FileNotFoundError, match=path.name):
        save(1, path / "below")
    for content in (b"", b"plain text, not a batch"):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=path.name):
            load(path)


@pytest.mark.parametrize("source", ["file", "ours", "torch's"])
def test_tensors_can_be_sent_on_and_their_neighbours_stay_valid(source, path):
    save(packed := pack({"tensor": torch.ones(100_000), "array": np.ones(100_000)}), path)
    batch = load(path) if source == "file" else unpack(packed if source == "ours" else packed.buffer.clone())
    del packed
    assert pickle.loads(ForkingPickler.dumps(batch["tensor"])).all()
    assert batch["array"].all()
