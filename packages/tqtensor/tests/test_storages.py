"""Fields share a buffer's memory, but nothing that goes by storages takes one for another."""

import copy
import gc
import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
from batches import assert_same, jagged, random_batch, to_bytes
from processes import linux_only, running

import tqtensor
from tqtensor import Channel, load, pack, save, unpack
from tqtensor._private import CAN_SWAP_MEMORY

SECRET = b"a private prompt"
views_of_torch_memory = pytest.mark.skipif(not CAN_SWAP_MEMORY, reason="this torch gets copies")


def secret():
    return torch.tensor(list(SECRET), dtype=torch.uint8)


def scratch():
    return secret().repeat(1000)


def through_a_file(batch, folder):
    save(batch, folder / "batch")
    return load(folder / "batch")


def through_a_channel(batch, _):
    with Channel() as channel:
        channel.put(batch)
        return channel.get()


def through_a_worker(batch, _):
    [received] = tqtensor.DataLoader([batch], None, num_workers=1, collate_fn=copy.copy)
    return received


ROUTES = [
    pytest.param(lambda batch, _: unpack(pack(batch)), id="pack"),
    pytest.param(lambda batch, _: unpack(to_bytes(pack(batch))), id="bytes"),
    pytest.param(lambda batch, _: unpack(pack(batch, out=scratch())), id="out"),
    pytest.param(lambda batch, _: unpack(pack(batch, out=scratch().share_memory_())), id="shared"),
    pytest.param(lambda batch, _: unpack(pack(batch).select()), id="select"),
    through_a_file,
    pytest.param(through_a_channel, marks=linux_only),
    through_a_worker,
]


def serialized(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue() + pickle.dumps(value)


@pytest.mark.parametrize("route", ROUTES)
def test_a_saved_field_holds_no_other(route, tmp_path):
    ones = torch.ones(2, 3, dtype=torch.uint8)
    public = {
        "flat": ones[0].clone(),
        "grid": ones,
        "rows": [ones[0, :1].clone(), ones[0].clone()],
        "empty": torch.ones(0, dtype=torch.uint8),
        "complex": torch.ones(2, dtype=torch.complex128),
        "array": np.ones(5000, np.uint8),
    }
    private = {"prompt": SECRET.decode(), "ids": secret(), "bytes": np.tile(secret().numpy(), 300)}
    batch = route(public | private, tmp_path)
    assert_same(batch, public | private)
    assert SECRET in serialized(batch["ids"])
    assert [key for key in public if SECRET in serialized(batch[key])] == []
    assert SECRET in serialized(batch)  # which torch.save refuses if several dtypes share a storage


@pytest.mark.parametrize("route", ROUTES)
def test_the_items_of_a_tuple_are_fields(route, tmp_path):
    pair = {"ids": secret()}, {"ids": torch.ones(3, dtype=torch.uint8)}
    for batch in pair, tuple(item["ids"] for item in pair):
        received = route(batch, tmp_path)
        assert_same(received, batch)
        assert SECRET not in serialized(received[1])


@pytest.mark.parametrize("route", ROUTES)
def test_safetensors_saves_every_weight_of_a_model(route, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    expected = sorted(copy.deepcopy(model.state_dict()).items())
    model.load_state_dict(route(model.state_dict(), tmp_path), assign=True)
    safetensors.torch.save_model(model, tmp_path / "model")
    assert_same(sorted(safetensors.torch.load_file(tmp_path / "model").items()), expected)


def test_jagged_tensors_have_only_their_values():
    packed = pack({"ids": secret(), "rows": [torch.ones(2), torch.ones(1)], "nested": jagged([1, 2])})
    for nested in packed.jagged("rows"), packed.jagged("nested"), unpack(packed)["nested"]:
        assert nested.values().untyped_storage().nbytes() == nested.values().nbytes


def test_a_pickled_packed_holds_nothing_of_an_earlier_batch():
    packed = pack({"x": torch.ones(3)}, out=scratch())
    assert SECRET not in serialized(packed)
    assert_same(unpack(pickle.loads(ForkingPickler.dumps(packed))), {"x": torch.ones(3)})


@pytest.mark.parametrize("out", [None, pytest.param(scratch, marks=views_of_torch_memory)])
def test_fields_are_not_copied(out):
    batch = {"x": torch.ones(2, 3), "rows": [torch.ones(1)] * 2, "pair": (torch.ones(1),) * 2}
    packed = pack(batch | {"array": np.ones(3)}, out=out and out())
    fields = unpack(packed)
    packed.buffer.zero_()
    assert not any(part.any() for part in [fields["x"], *fields["rows"], *fields["pair"], fields["array"]])


@pytest.mark.parametrize("can_swap", {False, CAN_SWAP_MEMORY})
def test_fields_outlast_a_buffer_that_is_sent_to_another_process(can_swap, monkeypatch):
    monkeypatch.setattr("tqtensor._views.CAN_SWAP_MEMORY", can_swap)
    batch = {"tensor": torch.ones(10_000_000), "array": np.ones(10)}  # so large that freeing it unmaps it
    out = torch.empty(41_000_000, dtype=torch.uint8)
    fields = unpack(pack(batch, out=out))
    out.share_memory_()
    del out
    gc.collect()
    assert fields["tensor"].all()
    assert fields["array"].all()
    assert fields["tensor"].untyped_storage().nbytes() == batch["tensor"].nbytes


def add_one(field, rows, packed):
    assert field.is_shared()
    assert SECRET not in serialized((field, rows))
    for tensor in field, rows[1], unpack(packed)["last"].share_memory_():
        tensor.add_(1)


@pytest.fixture(params=sorted(torch.multiprocessing.get_all_sharing_strategies()))
def strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield request.param
    torch.multiprocessing.set_sharing_strategy(before)


def test_fields_in_shared_memory_stay_attached_in_another_process():
    def batch(x, y):
        rows = [torch.full((2,), x), torch.full((3,), y)]
        return {"ids": secret(), "w": torch.full((2, 2), y), "rows": rows, "last": torch.tensor(y)}

    out = scratch().share_memory_()[64:]
    packed = pack(batch(0.0, 0.0), out=out)
    fields = unpack(packed)
    with running(multiprocessing.get_context("spawn"), add_one, fields["w"], fields["rows"], packed):
        pass
    assert_same([fields, unpack(packed)], [batch(0.0, 1.0)] * 2)
    pack(batch(5.0, 6.0), out=out)
    assert_same(fields, batch(5.0, 6.0))


@pytest.mark.usefixtures("strategy")
def test_a_shared_field_is_never_moved():
    packed = pack({"ids": secret(), "x": torch.ones(4, dtype=torch.uint16)})
    packed.buffer.share_memory_()
    field = unpack(packed)["x"]
    assert field.is_shared()
    assert field.untyped_storage().share_memory_() is field.untyped_storage()
    sent = field.share_memory_()
    for _ in range(2):
        sent = pickle.loads(ForkingPickler.dumps(sent))
    own = copy.deepcopy(sent)
    torch.save(sent, file := io.BytesIO())
    assert SECRET not in file.getvalue()
    packed.buffer.zero_()
    assert (field.tolist(), sent.tolist(), own.tolist(), own.is_shared()) == (
        [0] * 4,
        [0] * 4,
        [1] * 4,
        False,
    )
    assert pickle.loads(ForkingPickler.dumps(own)).tolist() == [1] * 4


@linux_only
def test_a_change_of_sharing_strategy_does_not_free_a_field(strategy):
    field = unpack(pack(torch.ones(3), out=scratch().share_memory_()))
    torch.multiprocessing.set_sharing_strategy(
        *torch.multiprocessing.get_all_sharing_strategies() - {strategy}
    )
    with pytest.raises(RuntimeError, match="another sharing strategy"):
        ForkingPickler.dumps(field)
    assert field.all()


def test_a_field_of_a_mapped_file_can_be_sent(tmp_path):
    save(torch.ones(3), path := tmp_path / "batch")
    field = unpack(torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))
    assert pickle.loads(ForkingPickler.dumps(field)).tolist() == [1] * 3


def test_fields_that_have_to_be_copied(monkeypatch):
    monkeypatch.setattr("tqtensor._views.CAN_SWAP_MEMORY", False)  # the way of accelerators too
    for seed in range(100):
        packed = pack(random_batch(seed), out=scratch().repeat(9))
        batches = unpack(packed), unpack(packed.select())
        packed.buffer.zero_()
        assert_same(batches, (random_batch(seed),) * 2)


def test_torch_still_swaps_memory():
    assert CAN_SWAP_MEMORY or torch.__version__ < "2.13"


def test_a_buffer_cannot_be_resized_under_its_fields():
    fields = unpack(pack(torch.ones(3), out=(out := scratch())))
    with pytest.raises(RuntimeError, match="not resizable"):
        out.resize_(1 << 20)
    assert fields.all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_and_pinned_fields():
    packed = pack({"ids": secret(), "x": torch.ones(3)})
    pinned, moved = unpack(packed.pin_memory())["x"], unpack(packed.to("cuda"))["x"]
    assert (pinned.is_pinned(), moved.is_cuda) == (True, True)
    assert pinned.untyped_storage().nbytes() == moved.untyped_storage().nbytes() == 12
