import dataclasses
import sys
from typing import NamedTuple

import pytest
import torch
from batches import assert_same, jagged, to_bytes

from tqtensor import FormatError, pack, register, unpack


@register
class Pair(NamedTuple):
    left: object
    right: object


@register
@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    tokens: torch.Tensor
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "tokens", self.tokens + 1)
        object.__setattr__(self, "size", len(self.tokens))


def test_registered_types_come_back_as_they_were():
    batch = [Pair(Sample(torch.arange(n)), Pair(n, None)) for n in range(3)]
    assert_same(unpack(pack(batch)), batch)


def test_selecting_fields_gives_a_dict():
    assert unpack(pack(Pair(1, 2)).select(["right"])) == {"right": 2}


def test_unregistered_types_are_dicts_but_keep_their_name():
    late = dataclasses.make_dataclass("Late", ["rows"])
    packed = pack(late([1, 2])).select(rows=[1])
    assert unpack(packed) == {"rows": [2]}
    register(late)
    assert unpack(packed) == late([2])


def test_reading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    thing = dataclasses.make_dataclass("Thing", ["x"])
    thing.__module__ = "planted"
    data = to_bytes(pack(thing(1)))
    assert b"planted.Thing" in data
    assert unpack(data) == {"x": 1}
    assert "planted" not in sys.modules


def test_a_changed_class_is_reported():
    packed = pack(register(dataclasses.make_dataclass("Old", ["x"]), name="renamed")(1))
    register(dataclasses.make_dataclass("New", ["y"]), name="renamed")
    with pytest.raises(FormatError, match=r"\['x'\], but the class has \['y'\]"):
        unpack(packed)


def test_bad_registrations():
    with pytest.raises(TypeError, match="named tuple"):
        register(set)
    with pytest.raises(TypeError, match="also a collection"):
        register(dataclasses.make_dataclass("Output", ["x"], bases=(dict,)))
    with pytest.raises(ValueError, match="reserved"):
        register(Pair, name="TensorDict")


def test_tensordict():
    tensordict = pytest.importorskip("tensordict")
    fields = {"x": torch.randn(3, 2), "inner": {"y": torch.arange(3)}, "note": "same"}
    batch = tensordict.TensorDict(fields, batch_size=[3], names=["row"])
    batch["text"] = tensordict.NonTensorStack("a", "b", "c")
    packed = pack(batch)
    for actual, expected in [(unpack(packed), batch), (unpack(packed.select(rows=[2, 0])), batch[[2, 0]])]:
        assert type(actual) is type(actual["inner"]) is tensordict.TensorDict
        assert (actual.batch_size, actual.names) == (expected.batch_size, ["row"])
        for key in ("x", ("inner", "y"), "note", "text"):
            assert_same(actual[key], expected[key])
    assert unpack(packed.select(["x"], rows=slice(0))).batch_size == (0,)
    assert len(unpack(packed.select(rows=[]))) == 0
    assert pack(tensordict.TensorDict({"j": jagged([1, 3])}, [2])).padded("j").shape == (2, 3, 2)


def test_batch_encoding():
    transformers = pytest.importorskip("transformers")
    batch = transformers.BatchEncoding({"input_ids": [[1, 2], [3]], "mask": torch.ones(2, 2)}, n_sequences=1)
    actual = unpack(pack(batch))
    assert (type(actual), actual.n_sequences) == (transformers.BatchEncoding, 1)
    assert_same(actual.data, batch.data)
