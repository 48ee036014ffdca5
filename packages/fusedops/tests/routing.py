"""Sends CPU tensors to another back end."""

import contextlib
from unittest import mock

import numpy as np
import torch

from fusedops import _backends
from fusedops._runtime.kernel import forget_plans


def _interpreted_cast(original):
    """The interpreter truncates to bfloat16 and mishandles subnormals. GPUs round to nearest even."""
    from triton.runtime.interpreter import TensorHandle

    def cast(self, source, kind):
        before, after = source.dtype.scalar, kind.scalar
        data = np.ascontiguousarray(source.data)
        if before.is_fp32() and after.is_bf16():
            return TensorHandle(torch.tensor(data).bfloat16().view(torch.uint16).numpy(), after)
        if before.is_bf16() and after.is_fp32():
            return TensorHandle(torch.tensor(data).view(torch.bfloat16).float().numpy(), after)
        return original(self, source, kind)

    return cast


def _interpreted_float8(self, source, kind, rounding):
    """The interpreter loses subnormals and NaN. This rounds twice instead, as Triton 3.6 does on sm_89."""
    from triton.runtime.interpreter import TensorHandle

    dtype = torch.float8_e5m2 if kind.scalar.is_fp8e5() else torch.float8_e4m3fn
    truncated = (torch.tensor(source.data).view(torch.int32) & -1 << 13).view(torch.float32)
    return TensorHandle(truncated.to(dtype).view(torch.uint8).numpy(), kind.scalar)


@contextlib.contextmanager
def route_cpu_to(name):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_backends, "_device_backend", lambda device_type: name))
        stack.enter_context(mock.patch.dict(_backends._chosen, clear=True))
        forget_plans()
        stack.callback(forget_plans)
        if name == "triton":
            from triton.runtime.interpreter import InterpreterBuilder as Builder

            stack.enter_context(mock.patch.object(Builder, "cast_impl", _interpreted_cast(Builder.cast_impl)))
            stack.enter_context(mock.patch.object(Builder, "create_fp_to_fp", _interpreted_float8))
            stack.enter_context(np.errstate(all="ignore"))
        yield
