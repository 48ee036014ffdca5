import dataclasses
import functools
import sys
from collections import OrderedDict, deque
from typing import Generic, NamedTuple, TypeVar

import pytest
import safetensors.torch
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


@register
@dataclasses.dataclass
class Episode(Generic[TypeVar("T")]):
    rewards: list

    def __post_init__(self):
        self.returns = [2 * reward for reward in self.rewards]

    @functools.cached_property
    def total(self):
        return sum(self.rewards)


@register
class Scored(Sample):
    __slots__ = ("score", "unset")


@register
class Tagged(Pair):
    pass


def test_attributes_beside_the_fields_are_carried():
    episodes, scored, tagged = [Episode([1]), Episode[int]([2, 3])], Scored(torch.ones(1)), Tagged(1, 2)
    episodes[0].note = tagged.note = "late"
    object.__setattr__(scored, "score", 0.5)
    actual = unpack(pack([episodes, scored, tagged]))
    assert_same(actual, [episodes, scored, tagged])
    assert list(map(vars, actual[0])) == [vars(episodes[0]), {"rewards": [2, 3], "returns": [4, 6]}]
    assert (actual[1].score, hasattr(actual[1], "unset"), actual[2].note) == (0.5, False, "late")


def test_attributes_are_cut_only_if_they_have_an_item_for_each_row():
    episode = Episode([1, 2, 3])
    whole = {"names": ["a", "b"], "planes": [torch.ones(1)] * 4, "mean": torch.ones(5), "none": ()}
    vars(episode).update(whole, more={"axes": [0], "ids": torch.arange(3)})
    selected = unpack(pack({"episode": episode}).select(rows=[2]))["episode"]
    expected = {"rewards": [3], "returns": [6], **whole, "more": {"axes": [0], "ids": torch.tensor([2])}}
    assert_same(vars(selected), expected)
    assert_same(vars(unpack(pack(episode).select(rows=[2]))), expected)
    assert selected.total == 3


def test_the_value_of_a_cached_property_is_carried():
    episodes = [Episode([1]), Episode([2]), Episode([3, 4])]
    episodes[1].total = 50
    assert [episode.total for episode in unpack(pack(episodes).select(rows=[2, 1]))] == [7, 50]
    episodes[2].total = [30, 40]
    assert unpack(pack(episodes[2]).select(rows=[1])).total == [40]
    episodes[2].total = {30}
    with pytest.raises(TypeError, match=r"batch\[2\]\['total'\]: the type set"):
        pack(episodes)


def test_a_cached_value_does_not_outlast_the_rows_that_it_may_stand_for():
    episode = Episode([1, 2, 3])
    assert episode.total == 6
    with pytest.raises(ValueError, match=r"batch\['total'\].*cached_property.*delete"):
        pack(episode).select(rows=[2])
    del episode.total
    assert unpack(pack(episode).select(rows=[2])).total == 3


def test_an_unregistered_class_keeps_its_attributes_in_the_dict():
    value = dataclasses.make_dataclass("Unknown", ["x"])(1)
    value.y = 2
    assert unpack(pack(value)) == {"x": 1, "y": 2}
    value.y = {2}
    with pytest.raises(TypeError, match=r"batch\['y'\]: the type set"):
        pack(value)


@pytest.mark.parametrize("base", [list, set, deque, dict, bytearray, Exception])
def test_a_dataclass_that_is_also_something_else_is_refused(base):
    value = dataclasses.make_dataclass("Both", ["x"], bases=(base,))(1)
    base.__init__(value, {7: 8})
    with pytest.raises(TypeError, match=r"Both.* holds more than its fields"):
        pack(value)


def test_a_tuple_with_more_items_than_names_is_refused():
    with pytest.raises(TypeError, match=r"Long.* holds more than its fields"):
        pack(type("Long", (tuple,), {"_fields": ("x",), "x": 1})([1, 2]))


def test_a_tensorclass_is_refused():
    cls = pytest.importorskip("tensordict").tensorclass(type("Data", (), {"__annotations__": {"x": int}}))
    with pytest.raises(TypeError, match=r"to_tensordict\(\)"):
        pack(cls(torch.ones(2), batch_size=[2]))


def test_a_model_output_is_a_dict():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    output = outputs.CausalLMOutput(logits=torch.ones(1))
    output["extra"] = 3
    expected = {"loss": None, "logits": torch.ones(1), "hidden_states": None, "attentions": None, "extra": 3}
    assert_same(unpack(pack(output)), expected)


def test_a_state_dict_keeps_its_versions():
    weights = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    packed = pack(weights)
    unpack(packed)._metadata.clear()
    assert unpack(packed)._metadata == unpack(packed.select(["0.bias"]))._metadata == weights._metadata
    assert safetensors.torch.load(to_bytes(packed)).keys() == weights.keys()
    assert list(map(vars, unpack(pack([OrderedDict(weights), weights])))) == [{}, vars(weights)]
    for weights.extra in torch.ones(2), (1, 2), {1: 2}:
        with pytest.raises(TypeError, match=r"batch\[0\]: an OrderedDict with attributes"):
            pack([weights])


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
    with pytest.raises(ValueError, match="surrogates"):
        register(Pair, name="\ud83d" + "\ude00")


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
    batch.labels = [1, 0]
    with pytest.raises(TypeError, match=r"BatchEncoding.*labels"):
        pack(batch)
