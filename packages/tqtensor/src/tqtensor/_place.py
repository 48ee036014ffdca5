"""Where a column sits in a batch, for naming its entries and for error messages."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ._format import MAX_DEPTH
from ._records import as_record


class Place(NamedTuple):
    name: str = ""
    path: Callable[[int], str] = lambda row: "batch"
    """Spells out where a row of the column came from. It runs only on errors."""
    enclosing: tuple[set[int], ...] = ()
    """The ids of the containers at each level above."""

    def entry(self, role: str = "") -> str:
        return (self.name or "batch") + role

    def field(self, key: object) -> "Place":
        name = f"{self.name}.{key}" if self.name else str(key)
        return Place(name, lambda row: f"{self.path(row)}[{key!r}]", self.enclosing)

    def part(self, role: str) -> "Place":
        return self._replace(name=self.entry(role))

    def subset(self, role: str, rows: list[int]) -> "Place":
        return Place(self.entry(role), lambda row: self.path(rows[row]), self.enclosing)

    def items(self, lengths: list[int]) -> "Place":
        def path(item: int) -> str:
            row = 0
            while item >= lengths[row]:
                item, row = item - lengths[row], row + 1
            return f"{self.path(row)}[{item}]"

        return self._replace(path=path)

    def inside(self, containers: list[Any]) -> "Place":
        if len(self.enclosing) == MAX_DEPTH:
            raise ValueError(f"cannot pack {self.path(0)}: it is nested more than {MAX_DEPTH} deep")
        ids = set(map(id, containers))
        # A cycle that branches would exhaust memory long before the depth limit.
        if repeated := set().union(*(ids & level for level in self.enclosing)):
            for row, container in enumerate(containers):
                if id(container) in repeated and _contains_itself(container):
                    raise ValueError(f"cannot pack {self.path(row)}: it contains itself")
                repeated.discard(id(container))
        return self._replace(enclosing=(*self.enclosing, ids))

    def refuse(self, what: str) -> TypeError:
        return TypeError(f"cannot pack {self.path(0)}: {what} is not supported")


def _contains_itself(container: object) -> bool:
    seen: dict[int, object] = {}
    pending = list(_children(container))
    while pending:
        value = pending.pop()
        if value is container:
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_children(value))
    return False


def _children(value: Any) -> Iterable[object]:
    if record := as_record(value):
        return record.fields.values()
    if isinstance(value, list | tuple):
        return value
    return value.flat if getattr(value, "dtype", None) == "O" else ()
