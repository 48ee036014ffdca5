"""Registers a pair of formulas as `torch.ops.fusedops.NAME` and `NAME_backward`."""

from __future__ import annotations

import builtins
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .._compiler.rows import FLOATS, Arguments, Rows
from .._compiler.signature import Formula
from .._torch_private import (
    any_requires_grad,
    bare_apply,
    below_autograd,
    empty_on_cpu,
    is_direct,
    is_transformed,
    is_watched,
    needs_dispatcher,
    parse_schema,
)
from .kernel import MAX_PLANS, Kernel
from .sharded import Sharding, is_dtensor

LIBRARY = torch.library.Library("fusedops", "DEF")


class Op:
    """A differentiable op.

    Args:
        schema: The torch schema, with tensors before options and with named outputs.
        describe: Checks the arguments and gives the call's geometry.
        forward: Takes the arguments by name, and returns the outputs by name.
        backward: Takes the arguments, `grad_NAME` for each output, and any outputs that it names. It
            returns each operand's gradient, before sums over broadcast dimensions. Gradients after
            the first may be None.
        constant: Outputs that have no gradient.
        verify: Looks at the outputs and the arguments after each run, to refuse bad values.
    """

    def __init__(
        self,
        schema: str,
        describe: Callable[[Arguments], Rows],
        forward: Formula,
        backward: Formula,
        *,
        constant: Sequence[str] = (),
        verify: Callable[..., None] | None = None,
    ) -> None:
        parsed = parse_schema(schema)
        name, arguments = parsed.name, parsed.arguments
        self._tensors = [arg.name for arg in arguments if "Tensor" in str(arg.type)]
        options = [arg.name for arg in arguments[len(self._tensors) :]]
        self._defaults = tuple(arg.default_value for arg in arguments)
        self._types = [_python_types(str(arg.type)) for arg in arguments]
        self._describe, self._verify = describe, verify
        self._outputs = [output.name for output in parsed.returns]
        self._graded = [i for i, output in enumerate(self._outputs) if output not in constant]
        self._constant = [i for i, output in enumerate(self._outputs) if output in constant]
        wanted = inspect.signature(backward).parameters
        self._kept = [i for i, output in enumerate(self._outputs) if output in wanted]
        self._unread: dict[tuple[Any, ...], list[int]] = {}

        grads = [f"grad_{self._outputs[i]}" for i in self._graded]
        kept = [self._outputs[i] for i in self._kept]
        self.forward = Kernel(name, self._tensors, options, describe, forward)
        self.backward = Kernel(
            f"{name}_backward",
            [*grads, *kept, *self._tensors],
            [*options, "needs"],
            self._describe_backward,
            lambda needs, **args: backward(**args),
        )
        declared = [
            part.split("=")[0].strip() for part in schema[len(name) + 1 : schema.index(")")].split(",")
        ]
        extra = [f"Tensor{'?' if tensor in grads[1:] else ''} {tensor}" for tensor in (*grads, *kept)]
        backward_schema = f"{name}_backward({', '.join([*extra, *declared])}, bool[] needs) -> Tensor[]"

        function = type(
            name.title().replace("_", ""),
            (torch.autograd.Function,),
            {"forward": staticmethod(self._record), "backward": staticmethod(self._differentiate)},
        )
        self._apply = bare_apply(function)
        self.call = register(
            schema,
            run=lambda *args: self._run(self._fill(args)),
            fake=lambda *args: _unwrap(self.forward.empty(self._fill(args))),
            composite=lambda *args: _unwrap(self.forward.composite(self._fill(args))),
            autograd=self._autograd,
        )
        self.call_backward = register(
            backward_schema,
            run=lambda *args: self.backward((*args[:-1], tuple(args[-1]))),
            fake=lambda *args: self.backward.empty(args),
            composite=lambda *args: self.backward.composite(args),
            autograd=self._autograd_of_backward,
        )

    def __call__(self, *args: Any) -> Any:
        # Each Python call on this path shows in the time of a few rows.
        if is_compiling() or is_watched():
            return self._dispatch(args)
        outputs = self.forward.attempt(args)
        if outputs is None:
            if not self._is_plain(args):
                return self._dispatch(args)
            outputs = self.forward(args)
        return self.finish(args, outputs)

    def finish(self, args: tuple[Any, ...], outputs: list[Tensor]) -> Any:
        """The result of an ordinary call, from what the forward kernel gave."""
        if self._verify:
            self._verify(outputs, *args)
        if is_grad_enabled() and any_requires_grad(*args):
            return self._apply(*args, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        if type(args[0]) is not Tensor:
            if is_dtensor(args[0]):
                return self._on_shards(args)
            if getattr(args[0], "is_nested", False):
                self.forward.describe(args)  # its error is clearer than the dispatcher's
        return self.call(*args)

    def _is_plain(self, args: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would have nothing to convert, refuse or redirect."""
        fits = all(type(arg) in allowed for arg, allowed in zip(args, self._types, strict=True))
        return fits and not needs_dispatcher(args[: len(self._tensors)])

    def _on_shards(self, args: tuple[Any, ...]) -> Any:
        named, rows = self.forward.describe(args)
        sharding = Sharding(args[0], whole_dims=[] if rows.elementwise else [args[0].dim() - 1])
        shapes = {
            name: (*t.shape, 1) if name in rows.per_row else t.shape for name, t in named.tensors().items()
        }
        result = self.call(
            *[sharding.local(a, shapes[name]) if name in shapes else a for name, a in named.items()]
        )
        outputs = zip(result if isinstance(result, tuple) else (result,), rows.outputs.values(), strict=True)
        order = rows.order(args[:1])
        return _unwrap(
            [sharding.whole(t, shape, rows.output_strides(shape, order)) for t, (shape, _) in outputs]
        )

    def _fill(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Put back the trailing defaults that the dispatcher drops."""
        return args + self._defaults[len(args) :]

    def _run(self, args: tuple[Any, ...]) -> Any:
        outputs = self.forward(args)
        if self._verify:
            self._verify(outputs, *args)
        return _unwrap(outputs)

    def _autograd(self, keys: Any, *args: Any) -> Any:
        args = self._fill(args)
        if is_transformed():
            return _unwrap(self.forward.composite(args))
        if is_grad_enabled() and any_requires_grad(*args):
            return self._apply(*args, keys)
        return self._run(args) if is_direct(keys) else below_autograd(self.call, keys, args)

    def _autograd_of_backward(self, keys: Any, *args: Any) -> list[Tensor]:
        if is_transformed() or (is_grad_enabled() and any_requires_grad(*args)):
            return self.backward.composite(args)
        if is_direct(keys):
            return self.backward((*args[:-1], tuple(args[-1])))
        return below_autograd(self.call_backward, keys, args)

    def _record(self, ctx: Any, *args: Any) -> Any:
        """The last argument is the outputs, if they have been computed, or else the dispatcher's keys."""
        args, outputs = args[:-1], args[-1]
        is_plain = type(outputs) is list
        if not is_plain:
            result = self._run(args) if is_direct(outputs) else below_autograd(self.call, outputs, args)
            outputs = result if isinstance(result, tuple) else (result,)
        count = self.forward.num_tensors
        saved = [*map(outputs.__getitem__, self._kept), *args[:count]]
        ctx.options = options = (*args[count:], ctx.needs_input_grad[:count])
        key = (saved[0].dtype, options, *map(type, saved))
        unread = self._unread.get(key)
        for index in self._find_unread(key, outputs, saved, options) if unread is None else unread:
            saved[index] = stand_in(saved[index], is_plain)
        ctx.save_for_backward(*saved)
        if len(outputs) == 1:
            return outputs[0]
        ctx.set_materialize_grads(False)
        ctx.first_output = outputs[0].shape
        ctx.mark_non_differentiable(*map(outputs.__getitem__, self._constant))
        return tuple(outputs)

    def _find_unread(
        self, key: tuple[Any, ...], outputs: Sequence[Tensor], saved: list[Any], options: tuple[Any, ...]
    ) -> list[int]:
        """Which of the saved tensors backward needs only the shapes of."""
        reads = self.backward.reads((*[outputs[i] for i in self._graded], *saved, *options))
        names = self.backward.names[len(self._graded) :]
        unread = [i for i, t in enumerate(saved) if t is not None and names[i] not in reads]
        if len(self._unread) >= MAX_PLANS:
            self._unread.clear()
        self._unread[key] = unread
        return unread

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if self._constant:
            grads = tuple(map(grads.__getitem__, self._graded))
        if grads[0] is None:
            grads = saved[0].new_zeros(()).expand(ctx.first_output), *grads[1:]
        args = grads + saved + ctx.options
        found = None
        if not (is_grad_enabled() or is_compiling() or is_watched()):
            found = self.backward.attempt(args)
            if found is None and not needs_dispatcher(args[: self.backward.num_tensors]):
                found = self.backward(args)
        results = iter(self.call_backward(*args) if found is None else found)
        return tuple([next(results) if needed else None for needed in ctx.needs_input_grad])

    def _describe_backward(self, args: Arguments) -> Rows:
        rows = self._describe(args)
        for index, (name, (shape, _)) in enumerate(rows.outputs.items()):
            if index == 0 or args.get(f"grad_{name}") is not None:
                args.check_shape(f"grad_{name}", shape)
            if index in self._kept:
                args.check_shape(name, shape)
        if len(args["needs"]) != len(self._tensors):
            raise args.error(f"needs must have one flag for each of {', '.join(self._tensors)}")
        needed = [name for name, flag in zip(self._tensors, args["needs"], strict=True) if flag]
        tensors = {name: args.tensor(name, (*FLOATS, torch.complex64)) for name in needed}
        return dataclasses.replace(
            rows,
            outputs={name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()},
            per_row=(*rows.per_row, *(f"grad_{name}" for name in rows.per_row)),
            halved=(*rows.halved, *(f"grad_{name}" for name in rows.halved)),
        )


def _python_types(declared: str) -> tuple[type, ...]:
    if declared.startswith("Optional["):
        return (type(None), *_python_types(declared[len("Optional[") : -1]))
    return (Tensor, torch.nn.Parameter) if declared == "Tensor" else (getattr(builtins, declared),)


def _unwrap(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def stand_in(tensor: Tensor, is_plain: bool = False) -> Tensor:
    """A tensor's shape and dtype without its memory."""
    shape = tensor.shape
    if is_plain and tensor.is_cpu:
        return empty_on_cpu(tuple(shape), (0,) * len(shape), tensor.dtype)
    return tensor.new_empty_strided(shape, (0,) * len(shape))


def define(schema: str, *, run: Any, fake: Any) -> Any:
    """Make an op that runs on every device and can be traced. Its autograd is up to the caller."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.fusedops, name).default


def register(schema: str, *, run: Any, fake: Any, composite: Any, autograd: Any) -> Any:
    op = define(schema, run=run, fake=fake)
    LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    for vmap in "FuncTorchBatched", "Batched":  # torch.func's, and autograd's for batched gradients
        LIBRARY.impl(op, composite, vmap)
    return op
