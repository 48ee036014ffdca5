"""Values with named fields: dicts, named tuples, dataclasses, and the containers of other libraries."""

import dataclasses
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple, TypeVar

from ._format import FormatError, has_surrogate_pair

C = TypeVar("C", bound=type)

ORDERED_DICT = "OrderedDict"


class Record(NamedTuple):
    """A value taken apart. `state` is whatever else it takes to put it together again."""

    type_name: str | None
    fields: dict[Any, Any]
    state: Any = None


_classes: dict[str, type] = {}
_names: dict[type, str] = {}


def register(cls: C, name: str | None = None) -> C:
    """Let a named tuple or dataclass come back as itself instead of as a dict. Works as a decorator.

    Args:
        cls: The class. Instances get their fields and other attributes back, and `__init__` does not run.
        name: What buffers call it, on both sides. The default is its module and qualified name.

    >>> @register
    ... class Step(NamedTuple):
    ...     reward: float
    >>> tqtensor.unpack(tqtensor.pack(Step(0.5)))
    Step(reward=0.5)
    """
    if not isinstance(cls, type) or _field_names(cls) is None:
        raise TypeError(f"only named tuple classes and dataclasses can be registered, not {cls!r}")
    if issubclass(cls, dict | list | set):
        raise TypeError(f"{cls.__qualname__} is also a collection, so its fields alone would not rebuild it")
    name = name or _default_name(cls)
    if name in _BUILDERS:
        raise ValueError(f"the name {name!r} is reserved")
    if has_surrogate_pair([name]):
        raise ValueError(f"the name {name!r} has lone surrogates, which a buffer's header would join")
    _classes[name], _names[cls] = cls, name
    return cls


def splitter(cls: type) -> Callable[[Any], Record] | None:
    """Return the function that takes instances of `cls` apart, or None if they are not records."""
    if cls is dict:
        return partial(Record, None)
    if cls is Record:
        return lambda record: record
    if cls is OrderedDict:
        return lambda value: Record(ORDERED_DICT, value, vars(value))
    if (module := cls.__module__.partition(".")[0]) in ("tensordict", "transformers"):
        name = cls.__name__
        if name in _SPLITTERS and cls is getattr(sys.modules[module], name, None):
            return lambda value: Record(name, *_SPLITTERS[name](value))
    layout = _layout(cls)
    return layout and partial(_split_instance, _names.get(cls) or _default_name(cls), layout)


class _Layout(NamedTuple):
    """Where the instances of a named tuple class or a dataclass keep their state."""

    fields: list[str]
    slots: list[str]  # those that are not fields
    known: set[str]  # the fields, and the names in an instance's dict that hold no state
    cached: set[str]  # its cached properties
    bases: set[type]  # the built-in ones, which hold state that no attribute shows


@lru_cache(maxsize=256)
def _layout(cls: type) -> _Layout | None:
    if (fields := _field_names(cls)) is None:
        return None
    members = {key: member for base in reversed(cls.__mro__) for key, member in vars(base).items()}
    slots = [key for key, m in members.items() if isinstance(m, MemberDescriptorType) and key not in fields]
    cached = {key for key, member in members.items() if isinstance(member, cached_property)}
    built_in = {base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType)}
    return _Layout(fields, slots, {*fields, "__orig_class__"}, cached, built_in - {object})


def _split_instance(name: str, layout: _Layout, value: Any) -> Record:
    """Attributes beside the fields are stored as further fields, which the state names."""
    keys, slots, known, cached, bases = layout
    fields = dict(zip(keys, value, strict=False)) if tuple in bases else {k: getattr(value, k) for k in keys}
    attributes, state = getattr(value, "__dict__", {}), None
    if slots or not known.issuperset(attributes):
        if "_tensordict" in attributes:
            raise TypeError(f"cannot pack the tensorclass {name}: pack its to_tensordict()")
        others = {key: item for key, item in attributes.items() if key not in known}
        others |= {key: getattr(value, key) for key in slots if hasattr(value, key)}
        fields, state = fields | others, {"attributes": list(others)} if others else None
        if state and not cached.isdisjoint(others):
            state["cached"] = [key for key in others if key in cached]
    if bases and not _holds_only(value, fields, layout):
        raise TypeError(f"cannot pack a {name}: it holds more than its fields")
    return Record(name, fields, state)


def _holds_only(value: Any, fields: dict[str, Any], layout: _Layout) -> bool:
    if layout.bases <= {dict, OrderedDict}:  # as the outputs of Transformers' models are
        return all(key in fields and fields[key] is item for key, item in value.items())
    return layout.bases == {tuple} and len(value) == len(layout.fields)


def as_record(value: object) -> Record | None:
    split = splitter(type(value))
    return split(value) if split else None


def named_in_state(record: Record, key: str) -> list[Any]:
    """The fields of an instance that are its other "attributes", or those of them that are "cached"."""
    names = record.state.get(key) if isinstance(record.state, dict) else None
    return names if isinstance(names, list) and record.type_name not in _BUILDERS else []


def has_fixed_fields(type_name: str) -> bool:
    return type_name not in _BUILDERS


def pick(fields: dict[Any, Any], keys: list[Any]) -> list[Any]:
    for key in keys:
        if key not in fields:
            raise KeyError(f"the batch has no field {key!r}, only {list(fields)!r:.200}")
    return [fields[key] for key in keys]


def rebuild(record: Record) -> Any:
    """Put a record together. Its name is only ever looked up, never imported."""
    name, fields, state = record
    if name not in _BUILDERS and name not in _classes:
        return fields
    try:
        if name in _BUILDERS:
            return _BUILDERS[name](fields, state)
        return _build_instance(str(name), fields, state["attributes"] if state else [])
    except FormatError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"corrupt buffer: its {name} cannot be rebuilt ({error})") from error


def _build_instance(name: str, fields: dict[Any, Any], others: list[str]) -> Any:
    cls = _classes[name]
    keys = _field_names(cls) or []
    if {*keys, *others} != set(fields):
        raise FormatError(f"the buffer's {name} has the fields {list(fields)}, but the class has {keys}")
    is_tuple = issubclass(cls, tuple)
    value: object = tuple.__new__(cls, [fields[key] for key in keys]) if is_tuple else object.__new__(cls)
    for key in others if is_tuple else [*keys, *others]:
        object.__setattr__(value, key, fields[key])
    return value


def _build_ordered_dict(fields: dict[Any, Any], attributes: Any) -> Any:
    value = OrderedDict(fields)
    vars(value).update(attributes or {})
    return value


def _split_batch_encoding(value: Any) -> tuple[dict[Any, Any], Any]:
    if others := [key for key in vars(value) if key != "data" and not key.startswith("_")]:
        raise TypeError(f"cannot pack a BatchEncoding with the attributes {others}: store them as items")
    return dict(value), {"n_sequences": value.n_sequences}


def _field_names(cls: type) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _default_name(cls: type) -> str:
    # A spawned child knows the parent's __main__ as __mp_main__.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _tensordict() -> Any:
    return importlib.import_module("tensordict")


_SPLITTERS: dict[str, Callable[[Any], tuple[dict[Any, Any], Any]]] = {
    "TensorDict": lambda value: (dict(value.items()), {"batch_size": value.batch_size, "names": value.names}),
    "NonTensorData": lambda value: ({}, {"batch_size": value.batch_size, "data": value.data}),
    "NonTensorStack": lambda value: ({"items": list(value.unbind(0))}, None),
    "BatchEncoding": _split_batch_encoding,
}
_BUILDERS: dict[str | None, Callable[[dict[Any, Any], Any], Any]] = {
    ORDERED_DICT: _build_ordered_dict,
    "TensorDict": lambda fields, state: _tensordict().TensorDict(
        fields, batch_size=state["batch_size"], names=state["names"] if any(state["names"]) else None
    ),
    "NonTensorData": lambda _, state: _tensordict().NonTensorData(
        data=state["data"], batch_size=state["batch_size"]
    ),
    "NonTensorStack": lambda fields, _: _tensordict().NonTensorStack(*fields["items"]),
    "BatchEncoding": lambda fields, state: importlib.import_module("transformers").BatchEncoding(
        fields, n_sequences=state["n_sequences"]
    ),
}
