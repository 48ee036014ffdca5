"""The maxima that delayed scaling remembers: a tensor with a row for each quantizer, latest first.

It is no buffer, since it describes one rank's tensors: DDP would overwrite it, `half()` would round it, and a
model's state-dict keys would depend on whether it has run in FP8.
"""

import itertools
from base64 import b64decode, b64encode
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._private import state_dict_key

NAME = "amax_history"

# The ranks reduce a table of one size whatever they ran. Layers that are 8192 apart share their cells.
TABLE_SIZE, CELLS_PER_LAYER = 1 << 16, 8

_layers_built = itertools.count()


class _Place:
    """A layer's place in the order of building, which is all that ranks know each other's layers by."""

    def __init__(self) -> None:
        self.number = next(_layers_built)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Place, ()  # A copy is another layer.


def enrol(module: nn.Module) -> None:
    """Prepare a layer that may get a history, as it is built."""
    if "_amax_place" not in vars(module):
        vars(module)["_amax_place"] = _Place()
        module.register_state_dict_post_hook(_after_saving)
        module.register_load_state_dict_pre_hook(_before_loading)


def history_of(module: nn.Module, rows: int, length: int, device: torch.device) -> Tensor:
    """The module's history, made, moved or resized as needed."""
    enrol(module)
    old = getattr(module, NAME, None)
    if old is None or (old.shape, old.device) != ((rows, length), device):
        with torch.inference_mode(False):
            new = torch.zeros(rows, length, dtype=torch.float32, device=device)
            if old is not None and not old.is_meta:
                new[:, : old.shape[1]] = old[:, :length]
        setattr(module, NAME, new)
    return getattr(module, NAME)


def forget_history(module: nn.Module) -> None:
    if hasattr(module, NAME):
        getattr(module, NAME).zero_()


def _after_saving(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    # `torch.save` keeps the metadata. Code that moves or packs a state dict expects no tensors there.
    if type(history := getattr(module, NAME, None)) is Tensor and not history.is_meta:
        metadata[NAME] = [b64encode(row.tobytes()).decode() for row in history.cpu().numpy().astype("<f4")]


def _before_loading(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    stored = state_dict.pop(prefix + NAME, None)
    if stored is None and NAME in metadata:
        rows = [np.frombuffer(b64decode(row), "<f4") for row in metadata[NAME]]
        stored = torch.from_numpy(np.array(rows, np.float32))
    if stored is not None and not stored.is_meta:
        old = getattr(module, NAME, stored)  # It stays where it is, since a CUDA graph may write there.
        history_of(module, len(stored), stored.shape[1], (stored if old.is_meta else old).device).copy_(
            stored
        )
    elif any(key.startswith(prefix) for key in state_dict):
        forget_history(module)


def stored_keys(checkpoint: Any, model: nn.Module) -> set[str]:
    """Those that a distributed checkpoint has for `model`, whose state dict it may hold inside another."""
    from torch.distributed.checkpoint import FileSystemReader, StorageReader  # slow to import

    reader = checkpoint if isinstance(checkpoint, StorageReader) else FileSystemReader(checkpoint)
    stored = reader.read_metadata().state_dict_metadata
    names = [state_dict_key("", name) for name, _ in model.named_parameters()]
    prefixes = {key.removesuffix(name) for name in names[:1] for key in stored if key.endswith(name)}
    fitting = [prefix for prefix in prefixes if all(prefix + name in stored for name in names)]
    # Of several such models, as with an average of the weights, any may be the one that is loaded.
    found = [{key.removeprefix(prefix) for key in stored if key.startswith(prefix)} for prefix in fitting]
    return set.intersection(*found) if found else set(stored)


class Row(NamedTuple):
    """One quantizer's part of a history."""

    maxima: Tensor
    place: tuple[int, int]  # the layer's, and the row's in its history


def rows_of(module: nn.Module) -> list[Row]:
    number = vars(module)["_amax_place"].number
    return [Row(maxima, (number, index)) for index, maxima in enumerate(getattr(module, NAME).data)]


def _cell(layer: int, row: int) -> int:
    return (layer * CELLS_PER_LAYER + row) % TABLE_SIZE


class Ledger:
    """Collects one pass's maxima, and enters them all with one collective."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self._entries: dict[tuple[int, int], tuple[Row, Tensor]] = {}

    def record(self, row: Row, amax: Tensor) -> None:
        amax, earlier = amax.nan_to_num(0, 0), self._entries.get(row.place)
        self._entries[row.place] = row, amax if earlier is None else torch.maximum(amax, earlier[1])

    def commit(self) -> None:
        entries, self._entries = list(self._entries.values()), {}
        if entries and self._group is not None:
            table = entries[0][1].new_zeros(TABLE_SIZE)
            entries = [(row, table[_cell(*row.place)].clamp_(min=amax)) for row, amax in entries]
            dist.all_reduce(table, dist.ReduceOp.MAX, self._group)
        for (maxima, _), amax in entries:
            # A zero says nothing of the next tensor's size, and would push out what does.
            maxima.copy_(torch.where(amax > 0, torch.cat([amax.view(1), maxima[:-1]]), maxima))
