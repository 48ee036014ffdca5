"""Lets autograd notice when a buffer is reused under tensors that were unpacked from it.

Each unpacked tensor has a version counter of its own, so a write through the buffer does not reach it.
"""

import weakref

import torch
from torch import Tensor

_ATTRIBUTE = "_tqtensor_views"


def watched(view: Tensor) -> Tensor:
    notes = vars(view.untyped_storage())
    if _ATTRIBUTE not in notes:
        notes[_ATTRIBUTE] = weakref.WeakValueDictionary()
    notes[_ATTRIBUTE][id(view)] = view
    return view


def mark_overwritten(buffer: Tensor) -> None:
    start, stop = buffer.data_ptr(), buffer.data_ptr() + len(buffer)
    views = vars(buffer.untyped_storage()).get(_ATTRIBUTE, {}).values()
    torch.autograd.graph.increment_version(
        [view for view in views if start - view.nbytes < view.data_ptr() < stop]
    )
