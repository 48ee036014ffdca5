"""A device with real values in host memory, which logs what would make a GPU's host wait.

Importing this changes the process for good. Its tensors are plain ones, with storages and addresses.
"""

import ctypes
import weakref
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
DEVICE = torch.device("second", 0)
waits = []

aten = torch.ops.aten
# The dtypes that every CUDA kernel we use has a case for. Here the others can only be viewed and memcpy'd.
_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_SERVED = {getattr(torch, name) for name in _NAMES.split()}
_VIEWS = aten.as_strided.default, aten.view.default, aten._reshape_alias.default
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_pinned = weakref.WeakSet()

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _like(host, index):
    """New memory on the device, laid out as `host` and filled with a pattern."""
    size = host.untyped_storage().nbytes()
    capsule = torch.utils.dlpack.to_dlpack(torch.full((size + 16 - size % 16,), 0x55, dtype=torch.uint8))
    (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)[:] = 12, index  # kDLExtDev
    return torch.from_dlpack(capsule).view(host.dtype).as_strided(host.shape, host.stride()).data


def _on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    raw = torch.frombuffer(
        (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), dtype=tensor.dtype
    )
    raw = raw.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return raw.conj() if tensor.is_conj() else raw


def _require_kernel(name, tensors):
    for tensor in tensors:
        if not tensor.is_cpu and tensor.dtype not in _SERVED:
            raise NotImplementedError(f"{name} is not implemented for {tensor.dtype}")


def _copy(source, target, non_blocking=False):
    if not (source.is_contiguous() and target.is_contiguous() and source.dtype == target.dtype):
        _require_kernel("copy_", [source, target])
    if target.is_cpu:
        waits.append("read")
    elif source.is_cpu and not (non_blocking and source.untyped_storage() in _pinned):
        waits.append("upload")
    _on_host(target).copy_(_on_host(source))
    return target


def _copy_each(targets, sources, non_blocking=False):
    _require_kernel("_foreach_copy_", [*targets, *sources])
    for target, source in zip(targets, sources, strict=True):
        _copy(source, target, non_blocking)


def _run(op, *args, **kwargs):
    if op in _VIEWS:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    _require_kernel(op, tensors)
    assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), f"{op} mixes devices"
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        waits.append(str(op))
    host_args, host_kwargs = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
    result = op(*host_args, **tree_map(lambda v: "cpu" if isinstance(v, torch.device) else v, host_kwargs))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    if not isinstance(result, torch.Tensor):
        return result
    moved = _like(result, (kwargs.get("device") or tensors[0].device).index or 0)
    if "empty" not in str(op):
        _on_host(moved).copy_(result)
    return moved


def _pin(tensor):
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy


torch.Tensor.pin_memory = _pin
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("arange", partial(_run, aten.arange.default), "PrivateUse1")  # Torch's own resizes a tensor.
_kernels.impl("_copy_from", _copy, "PrivateUse1")
_kernels.impl("_foreach_copy_", _copy_each, "PrivateUse1")
