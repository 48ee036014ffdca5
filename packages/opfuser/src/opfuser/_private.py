"""Every private PyTorch name that opfuser uses, each with its reason."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import _disable_current_modes

Binding = tuple[dict[str, Any], str, Any]


def has_hooks(module: nn.Module, ignored: int = 0) -> bool:
    """Whether calling `module` runs more than `forward` and `ignored` pairs of hooks around it.

    PyTorch has no public query.
    """
    return bool(
        len(module._forward_pre_hooks) > ignored
        or len(module._forward_hooks) > ignored
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    )


def members(container: nn.Module) -> list[nn.Module]:
    """The children in order. `children()` drops one that is listed twice."""
    return [child for child in container._modules.values() if child is not None]


def child_named(parent: nn.Module, name: str) -> nn.Module | None:
    """`getattr` would run the properties of a module that is still being built."""
    return parent._modules.get(name)


class Converting(nn.Module):
    """Sees each tensor that `to`, `cuda` or `to_empty` gives it. Those have no public hook."""

    def converted(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda tensor: self.converted(fn(tensor)), recurse)


def state_dict_key(module_name: str, name: str) -> str:
    """`checkpoint_wrapper` has its child in the module's name, and leaves it out of the state dict."""
    return f"{module_name}.{name}".lstrip(".").replace("_checkpoint_wrapped_module.", "")


def in_transform() -> bool:
    """Whether torch.func, forward mode or torch.jit.trace is running. The first two have no public query."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In torch 2.11, the public function is true under torch.compile as well. Later ones drop the flag."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


# Nothing public tells of these: a dispatch mode, `is_grads_batched`, and `retain_graph` during backward.
in_dispatch_mode = torch._C._len_torch_dispatch_stack
is_batched = torch._C._functorch.is_legacy_batchedtensor
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# A contiguous tensor in another shape that is not marked as a view: autograd forbids writing to a view that
# a node returns.
reshaped = torch.ops.aten._unsafe_view.default


def with_real_tensors() -> AbstractContextManager[Any]:
    """For bookkeeping on the host, whose values FakeTensorMode would lose. Nothing public leaves a mode."""
    return _disable_current_modes() if in_dispatch_mode() else nullcontext()


def has_saved_tensor_hooks() -> bool:
    """As under checkpointing or offloading. PyTorch has no public query."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_function_forward() -> bool:
    """As in a reentrant checkpoint's first run. Beside inference mode, only that turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def rms_norm_with_rstd(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float
) -> Sequence[Tensor]:
    """`F.rms_norm`, which drops the second result."""
    return torch._fused_rms_norm(x, tuple(shape), weight, eps)


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and has matrix products in `dtype` for this processor."""
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return False
    return dtype == torch.float32 or _onednn_supports("bf16" if dtype == torch.bfloat16 else "fp16")


@cache
def _onednn_supports(name: str) -> bool:
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32 by oneDNN, where the public functions call MKL. `right` must have no gaps."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> Tensor:
    """`(a * scale_a) @ (b * scale_b)` of FP8 matrices. The public `F.scaled_mm` is not on every device."""
    with torch.autocast("cpu", enabled=False):  # The CPU's kernel calls matmul.
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype)


class RunningNode(NamedTuple):
    task: int  # the backward pass; a nested one has a higher number
    number: int
    is_reentrant: bool  # whether it is a reentrant checkpoint's


def running_node() -> RunningNode | None:
    """None outside a backward pass."""
    if (node := torch._C._current_autograd_node()) is None:
        return None
    task, is_reentrant = torch._C._current_graph_task_id(), "CheckpointFunction" in node.name()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if is_reentrant and hooks and "_recomputation_hook" in getattr(hooks[0], "__qualname__", ""):
        # It is only fetching its input, from a checkpoint of the other kind around it.
        return RunningNode(task, node._sequence_nr() + 1, False)
    return RunningNode(task, node._sequence_nr(), is_reentrant)


def sequence_nr(node: Any) -> int:
    """Autograd numbers a thread's nodes as it makes them, which alone tells the nodes of one call."""
    return node._sequence_nr()


def checkpointed_function(node: Any) -> Callable[..., Any] | None:
    """What a reentrant checkpoint's node will run again. PyTorch has no hook around that."""
    return getattr(node, "run_function", None)


def set_checkpointed_function(node: Any, function: Callable[..., Any]) -> None:
    node.run_function = function


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


next_sequence_nr = torch._C._autograd._get_sequence_nr  # the number that autograd's next node will get
# `torch.compiler.disable` imports the whole compiler where it is applied.
never_compiled: Callable[[Any], Any] = torch._disable_dynamo


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` without its preparation for torch.func, which takes another path here."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def write_count(tensor: Tensor) -> int:
    """How often `tensor` was written in place. Nothing public shows a write."""
    return tensor._version


def take_saved_tensors(node: Any) -> tuple[Tensor, ...]:
    """Unpack a node's tensors and, unless the graph is retained, make the node let go of them.

    Otherwise autograd holds them all until the whole node has finished.
    """
    tensors = node.saved_tensors
    node.maybe_clear_saved_tensors()
    return tensors


def bindings(roots: Iterable[nn.Module]) -> list[Binding]:
    """Which tensor each parameter and buffer name stands for right now."""
    return [
        (table, name, tensor)
        for root in roots
        for module in root.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
    ]


def own_parameters(module: nn.Module) -> list[Binding]:
    """With the table that `rebound` needs."""
    return [(module._parameters, name, p) for name, p in module._parameters.items() if p is not None]


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass needs a gradient for `node`. `needs_input_grad` cannot tell."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for the leaves that `autograd.grad` was asked about.
        return True


@contextmanager
def rebound(earlier: list[Binding]) -> Iterator[None]:
    """Put earlier bindings back for a while. `setattr` refuses `functional_call`'s plain tensors."""
    changed = [(table, name, tensor) for table, name, tensor in earlier if table.get(name) is not tensor]
    current = [(table, name, table.get(name)) for table, name, _ in changed]
    for table, name, tensor in changed:
        table[name] = tensor
    try:
        yield
    finally:
        for table, name, tensor in current:
            table[name] = tensor
