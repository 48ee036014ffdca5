"""Keeps the fields of a buffer in shared memory attached to it when they go to another process.

PyTorch takes a storage for shared only if it is a whole mapping. It would move a field's to a new one.
"""

import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from ._private import is_sent_in_place

_MAPPING = "_tqtensor_mapping"


def mapping_of(storage: UntypedStorage) -> UntypedStorage | None:
    """The storage in shared memory that this one is, or is part of."""
    if not storage.is_shared():
        return None
    return vars(storage).get(_MAPPING, storage if is_sent_in_place(storage) else None)


def attach(part: UntypedStorage, mapping: UntypedStorage) -> UntypedStorage:
    """Make a storage that lies within `mapping` act as a shared one."""
    # Not a subclass, which torch.save would not recognise. Calling the weak reference returns the storage.
    vars(part).update({_MAPPING: mapping, "is_shared": mapping.is_shared, "share_memory_": weakref.ref(part)})
    ForkingPickler.register(torch.UntypedStorage, _reduce)  # only now, so that importing changes nothing
    return part


def _reduce(storage: UntypedStorage) -> Any:
    if (mapping := vars(storage).get(_MAPPING)) is None:
        return reduce_storage(storage)
    if not is_sent_in_place(mapping):
        raise RuntimeError(
            "cannot send a field whose buffer was shared under another sharing strategy: send its clone()"
        )
    return _rebuild, (mapping, storage.data_ptr() - mapping.data_ptr(), storage.nbytes())


def _rebuild(mapping: UntypedStorage, start: int, size: int) -> UntypedStorage:
    return attach(mapping[start : start + size], mapping)
