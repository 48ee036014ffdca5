"""The modes of PyTorch that change how a pipeline has to run."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ._private import in_func_transform


def _is_graph_capturing() -> bool:
    """Whether torch.compile, torch.export or torch.func is following the computation.

    They need to see PyTorch's own ops, so pipelines then run unfused and touch no cache.
    """
    return torch.compiler.is_compiling() or in_func_transform()


class Autocast(NamedTuple):
    """The autocast setting of a forward pass, which its backward pass has to repeat."""

    device_type: str
    dtype: torch.dtype | None

    @classmethod
    def current(cls, device_type: str) -> "Autocast":
        enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return cls(device_type, torch.get_autocast_dtype(device_type) if enabled else None)

    def applied(self) -> AbstractContextManager[object]:
        if self.dtype is None and self == self.current(self.device_type):
            return nullcontext()
        # A cast made inside an autograd node has no history, so other modules must not find it cached.
        return torch.autocast(self.device_type, self.dtype, self.dtype is not None, cache_enabled=False)
