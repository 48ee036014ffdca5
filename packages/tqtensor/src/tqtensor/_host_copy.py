"""What the host keeps of a buffer that is on a device, so that decoding never has to wait for that device."""

from typing import Any

import numpy as np
from torch import Tensor

from ._format import Node
from ._header import Header

# The bytes of every entry but the values of tensors, by where they start. A writer adds the header, at 0.
HostCopy = dict[int, np.ndarray[Any, Any]]


def copy_for_host(buffer: Tensor, header: Header) -> HostCopy:
    """A real copy, since the owner of this host buffer may reuse it at once."""
    data, skipped = buffer.numpy(), tensor_entries(header.structure)
    spans = [entry.span for name, entry in header.entries.items() if name not in skipped]
    return {span.start: data[span].copy() for span in spans if span.start < span.stop}


def tensor_entries(structure: Node) -> set[str]:
    """The entries that only the device reads. The structure need not have been checked."""
    names, pending = set(), list[Any]([structure])
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and node.get("kind") == "tensor":
            names.add(name if isinstance(name := node.get("values"), str) else "")
        elif isinstance(node, dict):
            pending += [child for key, child in node.items() if key != "offsets"]
    return names
