"""The classes that operations and fusions derive from."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ._fp8.history import enrol

Gradients = Sequence[Tensor | None]
ForwardResult = tuple[Tensor, Sequence[Sequence[Tensor]]]
BackwardResult = tuple[Tensor | None, Sequence[Gradients], Sequence[Gradients]]
Parts = tuple[Sequence[Any], Sequence[nn.Module], Sequence["BasicOperation"]]

PASS_METHODS = ("op_forward", "op_backward", "fuser_forward", "fuser_backward")
PROMISES = ("transparent", "recomputable", "tokenwise", "makes_new_gradient", "takes_quantized")


class OperationContext:
    """What one call of a basic operation carries from its forward pass to its backward pass.

    Tensors go through `save_for_backward`. Anything else can be set as an attribute.

    Attributes:
        requires_grad: Whether the backward pass will run at all.
        input_requires_grad: Whether it has to return the input's gradient.
        parameters_require_grad: The same for each parameter.
        parameters: The operation's parameters in this call. Forward pass only.
        saved_tensors: What `save_for_backward` was given. Backward pass only.
        quantizers: Under FP8, the operation's "forward" and "backward" lists of quantizers. Otherwise None.
        generator: What to draw random numbers from. It is None, PyTorch's default, unless the call is tiled.
        backend: What the operation ran on, for `explain`.
        input_is_kept: Whether saving the input costs nothing, because it is kept or recomputed anyway.
        output_is_unused: Whether only the output's shape and dtype will be read.
        owns_grad_output: Whether the backward pass may overwrite the gradient that it is given.
        recomputable: Set it to False for a call whose output `recompute_output` cannot make.
    """

    requires_grad = input_requires_grad = recomputable = True
    input_is_kept = output_is_unused = owns_grad_output = False
    backend = "torch"
    quantizers: Any = None
    generator: torch.Generator | None = None
    parameters: Sequence[Tensor] = ()
    parameters_require_grad: Sequence[bool] = ()
    to_save: tuple[Tensor | None, ...] | None = None
    saved_tensors: tuple[Any, ...] = ()
    # What the gradients are checked against. A fusion hides the inputs of all its ops but the first.
    input_shape: torch.Size | None = None
    input_dtype: torch.dtype | None = None
    parameter_shapes: Sequence[torch.Size] = ()
    extra_input_shapes: Sequence[torch.Size] = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep `tensors` until the backward pass, in sight of checkpointing and saved-tensor hooks."""
        self.to_save = tensors


class FusibleOperation(nn.Module):
    """A module that a pipeline can merge with its neighbours into one autograd node.

    Attributes:
        transparent: A promise that both passes are differentiable PyTorch code, take parameters
            from the context only, and save nothing but the input (first) and parameters. Second
            derivatives need it. A subclass that overrides a pass has to make each promise again.
        makes_new_gradient: A promise that nothing else refers to the input gradient that it returns.
        takes_quantized: A promise that its input, or its output's gradient, may be a `QuantizedTensor`.
    """

    transparent = makes_new_gradient = takes_quantized = False
    # Only a Sequential chooses. Everything else follows the pipeline around it.
    recompute: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(method in vars(cls) for method in PASS_METHODS):
            for promise in PROMISES:
                setattr(cls, promise, vars(cls).get(promise, False))

    def __init__(self, *args: Any) -> None:
        from .fuser import Runner  # The fuser is built on this module.

        super().__init__(*args)
        self._runner = Runner()

    @property
    def is_fused_op(self) -> bool:
        """Whether this stands for several basic operations."""
        return not isinstance(self, BasicOperation)

    @property
    def display_name(self) -> str:
        """Its name in errors and in `explain`."""
        return type(self).__name__

    def parts(self) -> Parts:
        """What a call runs: items that are laid out already, child modules, and more such items."""
        raise NotImplementedError(f"{type(self).__name__} must derive from BasicOperation or FusedOperation")

    def forward(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        """Return the output, or `(output, *extra_outputs)` if there are extra outputs."""
        return self._runner.run_module(self, input, extra_inputs, kwargs)

    def explain(self, input: Tensor, *extra_inputs: Tensor) -> str:
        """Run a forward pass, and return a table of what fused, what did not and why, and the bytes kept.

        Gradients, buffers and the random generators stay as they were.
        """
        return self._runner.explain_module(self, input, extra_inputs)

    def fuser_forward(
        self,
        basic_op_ctxs: Sequence[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: Sequence[Sequence[Tensor]],
        prev_op_grad_output_quantizer: Any,
        next_op_input_quantizer: Any,
        basic_op_kwargs: Sequence[dict[str, Any]],
    ) -> ForwardResult:
        """Return the output and each basic operation's extra outputs, and write to no argument.

        Each `basic_op_` argument has one entry per basic operation. The quantizers are the neighbours'.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward pass")

    def fuser_backward(
        self,
        basic_op_ctxs: Sequence[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: Sequence[Sequence[Tensor]],
    ) -> BackwardResult:
        """Return the gradients of the input, of each op's parameters, and of each op's extra inputs."""
        raise NotImplementedError(f"{type(self).__name__} has no backward pass")


class BasicOperation(FusibleOperation):
    """One step of a pipeline, and the owner of that step's parameters.

    Implement `op_forward` and `op_backward`. With extra inputs or outputs, set their numbers and
    implement `fuser_forward` and `fuser_backward` instead.

    Attributes:
        recomputable: Whether `recompute_output` exists and is cheap next to a matrix product.
        tokenwise: A promise that each row (a vector of the last dimension) is treated alone, and gives one
            row. Such operations can be run a tile at a time.
    """

    num_extra_inputs = 0
    num_extra_outputs = 0
    recomputable = tokenwise = False
    # False where the input, saved first, is there for `recompute_output` alone.
    backward_reads_input = True
    communicates = False  # with other ranks
    # The ranks that each see only some tokens or heads here, over which parameters' gradients are summed.
    sequence_group: Any = None
    may_return_input = False  # or a view of it
    # The two ends of a Residual pass their extra tensor to each other and not to the caller.
    is_skip_end = False

    def __init__(self) -> None:
        super().__init__()
        if type(self).num_quantizers is not BasicOperation.num_quantizers:
            enrol(self)

    def parts(self) -> Parts:
        return (self,), (), ()

    @property
    def owner(self) -> nn.Module:
        """The module that holds this operation's parameters."""
        return self

    def parameter_tensors(self) -> Sequence[Tensor]:
        """The tensors that `op_backward` returns gradients for: by default, `parameters()`."""
        named = dict(self.named_parameters())
        if any("parametrizations." in name for name in named):
            raise RuntimeError(
                f"{type(self).__name__} is parametrized, so its gradients are not those of its parameters: "
                "override parameter_tensors() to return the tensors that it computes with"
            )
        return tuple(named.values())

    def num_quantizers(self, mode: str) -> int:
        """How many quantizers `ctx.quantizers[mode]` should have. `mode` is "forward" or "backward"."""
        return 0

    def edge_quantizer(self, ctx: OperationContext, mode: str) -> Any:
        """The quantizer to lend to the neighbour that makes the input, or the output's gradient."""
        return None

    def pre_first_fuser_forward(self) -> None:
        """Runs once, before the first forward pass."""

    def pre_fuser_forward(self, *, requires_grad: bool) -> None:
        """Runs before each call of the pipeline."""

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        """Return the output. `kwargs` holds the caller's and the two quantizer arguments."""
        raise NotImplementedError(f"{type(self).__name__} must implement op_forward")

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor | None, Gradients]:
        """Return the input's gradient and one gradient per parameter, None where `ctx` wants none."""
        raise NotImplementedError(f"{type(self).__name__} must implement op_backward")

    def recompute_output(self, ctx: OperationContext) -> Tensor:
        """Make the output again from `ctx.saved_tensors`."""
        raise NotImplementedError(f"{type(self).__name__} must implement recompute_output")

    def fuser_forward(
        self, basic_op_ctxs: Sequence[OperationContext], input_: Tensor, **call: Any
    ) -> ForwardResult:
        output = self.op_forward(
            basic_op_ctxs[0],
            input_,
            prev_op_grad_output_quantizer=call["prev_op_grad_output_quantizer"],
            next_op_input_quantizer=call["next_op_input_quantizer"],
            **call["basic_op_kwargs"][0],
        )
        return output, [()]

    def fuser_backward(
        self, basic_op_ctxs: Sequence[OperationContext], grad_output: Tensor, **call: Any
    ) -> BackwardResult:
        result = self.op_backward(basic_op_ctxs[0], grad_output)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise RuntimeError(
                f"{type(self).__name__}.op_backward must return (input gradient, parameter gradients)"
            )
        return result[0], [result[1]], [()]


class FusedOperation(FusibleOperation):
    """Neighbouring basic operations run as one. It only borrows their parameters.

    Implement `fuser_forward`, `fuser_backward` or both, and register the class as a fusion. In a
    direction that is not implemented, the basic operations run one by one.
    """

    def __init__(self, basic_ops: Iterable[BasicOperation]) -> None:
        super().__init__()
        ops = list(basic_ops)
        if not ops:
            raise ValueError(f"{type(self).__name__} needs at least one basic operation")
        for op in ops:
            if not isinstance(op, BasicOperation):
                raise TypeError(f"{type(self).__name__} takes basic operations, not {type(op).__name__}")
        self.basic_ops: Any = nn.ModuleList(ops)

    @property
    def display_name(self) -> str:
        return " + ".join(op.display_name for op in self.basic_ops)

    def parts(self) -> Parts:
        return (), list(self.basic_ops), ()
