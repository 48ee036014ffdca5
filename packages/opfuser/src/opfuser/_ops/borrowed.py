"""Basic operations that compute with the parameters and settings of another module."""

import weakref
from typing import Any

from torch import nn

from ..op import BasicOperation, FusibleOperation


class Borrowed(BasicOperation):
    """Mixed in before an operation, it takes the place of its constructor and reads from `owner`.

    The owner holds this, so this holds the owner weakly: in a cycle, weights would outlive their model.
    """

    def __init__(self, owner: nn.Module) -> None:
        FusibleOperation.__init__(self)
        self._owner = weakref.ref(owner)

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def sequence_group(self) -> Any:
        return self._owner().__dict__.get("sequence_group")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_owner": self.owner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _owner=weakref.ref(state["_owner"]))


def lent(name: str) -> Any:
    """An attribute of a `Borrowed` operation that is its owner's."""
    return property(lambda op: getattr(op._owner(), name), lambda op, value: None)


def lent_if_present(name: str) -> Any:
    """The same, and None for an owner from torch.nn."""
    return property(lambda op: op._owner().__dict__.get(name))
