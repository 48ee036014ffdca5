"""Tensors without memory of their own give their true values or an error."""

import copy
import re

import pytest
import torch
from batches import assert_same, jagged
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import tqtensor
from tqtensor import pack, unpack


class Doubled(torch.Tensor):
    """Twice another tensor, worked out when an op asks for it."""

    def __new__(cls, half):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, half.shape, dtype=half.dtype, requires_grad=half.requires_grad
        )
        wrapper.half_of_it = half
        return wrapper

    def __tensor_flatten__(self):
        return ["half_of_it"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda wrapper: wrapper.half_of_it * 2, args), **kwargs or {})


class Opaque(Doubled):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError("no ops here")


def freed(start=0, dtype=torch.float32):
    tensor = torch.ones(100_000, dtype=dtype)[start:]
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    return FakeTensorMode(allow_non_fake_inputs=True).from_tensor(torch.ones(3))


def test_wrappers_pack_their_values():
    x = torch.randn(3, 2, requires_grad=True)
    twice = x.detach() * 2
    packed = pack({"one": Doubled(x), "rows": [Doubled(x), x[:1], Doubled(x[1:])], "odd": [None, Doubled(x)]})
    assert_same(unpack(packed), {"one": twice, "rows": [twice, x[:1], twice[1:]], "odd": [None, twice]})
    assert packed.padded("rows").shape == (3, 3, 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (freed, "freed"),
        (lambda: freed(7), "freed"),
        (lambda: torch.nn.Parameter(freed()), "freed"),
        (lambda: Doubled(freed()), "freed"),
        (lambda: torch.ones(3, device="meta"), "no values"),
        (fake, "no values"),
        (lambda: Doubled(fake()), "no values"),
        (lambda: Opaque(torch.ones(3)), "no ops here"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "MaskedTensor"),
    ],
)
def test_tensors_without_values_are_named(make, reason):
    for batch, path in [
        ({"x": make()}, "batch['x']"),
        ([torch.ones(0), torch.ones(2), make()], "batch[2]"),
    ]:
        with pytest.raises(TypeError, match=f"{re.escape(path)}: .*{reason}"):
            pack(batch)


def test_a_jagged_tensor_that_was_freed():
    for part in "values", "offsets":
        nested = jagged([2, 1])
        getattr(nested, part)().untyped_storage().resize_(0)
        with pytest.raises(TypeError, match=r"batch\['x'\]: .*freed"):
            pack({"x": nested})


def test_a_tensor_inside_vmap():
    with pytest.raises(TypeError, match=r"batch: .*no memory"):
        torch.vmap(pack)(torch.ones(2, 3))


def test_buffers_without_memory():
    for buffer in freed(0, torch.uint8), freed(16, torch.uint8), Doubled(torch.ones(999, dtype=torch.uint8)):
        with pytest.raises(ValueError, match="out must have memory"):
            pack(1, out=buffer)
        with pytest.raises(ValueError, match="the buffer must have memory"):
            unpack(buffer)


def test_a_buffer_that_is_freed_after_packing(tmp_path):
    packed = pack(torch.ones(3), out=torch.empty(999, dtype=torch.uint8))
    packed.buffer.untyped_storage().resize_(0)
    for use in unpack, lambda packed: tqtensor.save(packed, tmp_path / "batch"):
        with pytest.raises(ValueError, match="freed"):
            use(packed)


def test_a_worker_reports_a_freed_tensor():
    for options in {"batch_size": 2}, {"batch_size": 2, "collate_fn": copy.copy}:
        with pytest.raises(TypeError, match="freed"):
            list(tqtensor.DataLoader([freed(), freed()], num_workers=1, **options))
