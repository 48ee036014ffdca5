"""Every private PyTorch name that the package uses."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

# What `torch.library.register_autograd` uses. It costs as much as a small kernel, so ops do its work here.
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad
parse_schema = torch._C.parse_schema

_DEVICE_KEYS = "CPU", "CUDA", "MPS", "XPU", "PrivateUse1"
_direct: dict[int, bool] = {}


def is_direct(keys: DispatchKeySet) -> bool:
    """Whether nothing (a mode, a subclass, a lazy conjugate) stands between autograd and the device."""
    bits = keys.raw_repr()
    if bits not in _direct:
        _direct[bits] = (keys & _AFTER_AUTOGRAD).highestPriorityTypeId().name in _DEVICE_KEYS
    return _direct[bits]


_PLAIN_KEYS = [
    *(kind + device for device in _DEVICE_KEYS for kind in ("", "Autograd", "Autocast")),
    *("ADInplaceOrView", "BackendSelect"),
]
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (DispatchKeySet(getattr(DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS)
)
_keys_of, _keys_of_thread = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode, _is_profiling = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._autograd._profiler_enabled,
)


def needs_dispatcher(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether a mode, a transform, a tracer, the profiler or a special tensor has a say in a call on these.

    If none has, an op can skip the dispatcher, which costs as much as a kernel on a few rows.
    """
    return are_special(tensors) or is_watched()


def is_watched() -> bool:
    """Whether a function mode or the profiler expects to see each op."""
    return _has_function_mode() or _is_profiling()


def escapes_guards() -> bool:
    """Whether a dispatch mode or forward-mode AD is active, which `tensor_guard` does not notice."""
    return forward_ad._current_level >= 0 or _count_dispatch_modes() > 0


def are_special(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether reading these tensors' memory would go round a dispatch mode, a transform or a tracer."""
    bits = _keys_of_thread().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            bits |= _keys_of(tensor).raw_repr()
    return bool(bits & _OTHER_KEYS) or forward_ad._current_level >= 0


# torch.compile's own guard and allocator. They are in C++, so using them does not import torch._dynamo.
_guards: Any = torch._C._dynamo.guards
empty_on_cpu = _guards._empty_strided_cpu
# The address of a tensor's implementation. A pointer to that word is a handle for the stable C interface.
IMPLEMENTATION = "_cdata"
is_deterministic = torch._C._get_deterministic_algorithms


def tensor_guard(
    tensors: Sequence[torch.Tensor], sizes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A test for these tensors' classes, dtypes, devices, `requires_grad`, and any sizes and strides.

    It also compares dispatch keys, with the thread's, so it notices torch.func and tracers.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def below_autograd(op: Any, keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. Neither has a public test."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_own_memory(tensor: Any) -> bool:
    """Whether this is an ordinary dense tensor. One of torch.func's has the same type, and no storage."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return is_plain and torch._C._has_storage(tensor) and not tensor.is_nested


def wrapper_like(subclass: Any, tensor: torch.Tensor, device: torch.device | None = None) -> Any:
    """An instance with a tensor's metadata and no memory, as `__torch_dispatch__` subclasses are made."""
    return torch.Tensor._make_wrapper_subclass(
        subclass, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device or tensor.device
    )


def forbid_raw_access(wrapper: torch.Tensor) -> None:
    """Raise where C++ would otherwise hand out the null pointer of a tensor that has no memory."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


@functools.cache
def before_data_is_taken(prepare: Callable[[torch.Tensor], None]) -> torch.library.Library:
    """Have `other.data = tensor` call `prepare(tensor)` first, if either is a `__torch_dispatch__` subclass.

    The assignment copies the tensor's null pointer without asking its class. This check is all that it
    dispatches, and ordinary tensors lack the key that is used here.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def prepare_and_check(target: torch.Tensor, source: torch.Tensor) -> bool:
        prepare(source)
        return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, prepare_and_check, "PythonTLSSnapshot")
    return library


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether this stands for many gradients, as under `is_grads_batched` or `torch.vmap`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def bare_apply(function: Any) -> Any:
    """`Function.apply` without its preparation for torch.func, which takes another path here."""
    return super(torch.autograd.Function, function).apply


@functools.cache
def is_slow_to_multiply(dtype: torch.dtype) -> bool:
    """Whether this processor's 16-bit products are scalar loops, many times slower than float32's."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None or not torch.backends.mkldnn.is_available():
        return name is not None
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def suits_onednn(weight: torch.Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return usable and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


@functools.cache
def onednn_beats_blas() -> bool:
    """In every shape, on AMD's Zen 5 and later, where MKL leaves half of each 512-bit unit idle."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_vp2intersect", False)


def onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`. With few rows, the public function's MKL can be much slower on any AMD processor."""
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """What calling `module` runs beside its `forward`. PyTorch has no public query."""
    shared = torch.nn.modules.module
    tables = (
        *(
            module._forward_pre_hooks,
            module._forward_hooks,
            module._backward_pre_hooks,
            module._backward_hooks,
        ),
        *(shared._global_forward_pre_hooks, shared._global_forward_hooks),
        *(shared._global_backward_pre_hooks, shared._global_backward_hooks),
    )
    return [hook for table in tables if table for hook in table.values()]


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write to the tensor's memory, outside inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own parameters, buffers and children. The public iterators drop None and second names."""
    return module._parameters, module._buffers, module._modules


# What DataParallel calls to copy a module for another device, and what `Module.compile` sets.
REPLICATE, COMPILED_CALL = "_replicate_for_data_parallel", "_compiled_call_impl"
# The documented way for a subclass's `__torch_function__` to call the ordinary implementation.
without_torch_function = torch._C.DisableTorchFunctionSubclass
# Lets a subclass that has been given memory run PyTorch's own kernels on it.
without_torch_dispatch = torch._C._DisableTorchDispatch
# Unlike a comparison of addresses, it takes tensors that have no storage.
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
# Fails on the device, as PyTorch's own losses do, so that the host need not wait.
assert_on_device = torch._assert_async
