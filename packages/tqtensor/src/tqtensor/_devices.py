"""The devices that a batch can be on, and small transfers to them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def current_accelerator() -> torch.device:
    """Where a batch that left an accelerator arrives: on the CPU, if this process has none."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(device.type, torch.accelerator.current_device_index()) if device else CPU


def upload(array: np.ndarray[Any, Any], device: torch.device, out: Tensor | None = None) -> Tensor:
    """The array on `device`, without waiting for it. On the CPU, and without `out`, that is a view."""
    host = torch.from_numpy(array)
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    pins = accelerator is not None and accelerator.type == device.type
    host = host.pin_memory() if pins else host  # a copy, which PyTorch keeps until the device has read it
    return host.to(device, non_blocking=pins) if out is None else out.copy_(host, non_blocking=pins)
