"""Values with named fields: dicts, named tuples, dataclasses, and the containers of other libraries."""

import dataclasses
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ._format import FormatError

C = TypeVar("C", bound=type)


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
        cls: The class. Instances are rebuilt from their fields, without running `__init__`.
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
    _classes[name], _names[cls] = cls, name
    return cls


def splitter(cls: type) -> Callable[[Any], Record] | None:
    """Return the function that takes instances of `cls` apart, or None if they are not records."""
    if cls is dict:
        return partial(Record, None)
    if cls is Record:
        return lambda record: record
    if cls is OrderedDict:
        return partial(Record, "OrderedDict")
    if (module := cls.__module__.partition(".")[0]) in ("tensordict", "transformers"):
        name = cls.__name__
        if name in _SPLITTERS and cls is getattr(sys.modules[module], name, None):
            return lambda value: Record(name, *_SPLITTERS[name](value))
    if (keys := _field_names(cls)) is not None:
        name = _names.get(cls) or _default_name(cls)
        return lambda value: Record(name, {key: getattr(value, key) for key in keys})
    return None


def as_record(value: object) -> Record | None:
    split = splitter(type(value))
    return split(value) if split else None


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
    if name in _BUILDERS:
        try:
            return _BUILDERS[name](fields, state)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"corrupt buffer: its {name} cannot be rebuilt ({error})") from error
    if name not in _classes:
        return fields
    cls = _classes[name]
    keys = _field_names(cls) or []
    if set(keys) != set(fields):
        raise FormatError(f"the buffer's {name} has the fields {list(fields)}, but the class has {keys}")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[key] for key in keys])
    value: object = object.__new__(cls)
    for key in keys:
        object.__setattr__(value, key, fields[key])
    return value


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
    "BatchEncoding": lambda value: (dict(value), {"n_sequences": value.n_sequences}),
}
_BUILDERS: dict[str | None, Callable[[dict[Any, Any], Any], Any]] = {
    "OrderedDict": lambda fields, _: OrderedDict(fields),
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
