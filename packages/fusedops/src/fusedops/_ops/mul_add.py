"""The gated residual of diffusion transformers."""

from torch import Tensor

from .._compiler.expression import Value
from .._compiler.rows import Arguments, Rows
from .._runtime.op import Op


def _describe(args: Arguments) -> Rows:
    a = args.tensor("a")
    args.check_broadcasts("b", a.shape)
    args.check_broadcasts("c", a.shape)
    return Rows(a.shape, {"y": (a.shape, a.dtype)}, elementwise=True)


def _forward(a: Value, b: Value, c: Value) -> dict[str, Value]:
    return {"y": a + b * c}


def _backward(grad_y: Value, a: Value, b: Value, c: Value) -> dict[str, Value]:
    return {"a": grad_y, "b": grad_y * c, "c": grad_y * b}


_MUL_ADD = Op("mul_add(Tensor a, Tensor b, Tensor c) -> (Tensor y)", _describe, _forward, _backward)


def mul_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Compute `a + b * c` in float32, and round it once to `a`'s dtype.

    `b` and `c` broadcast to `a`'s shape, and may have their own dtypes.

    >>> a = torch.ones(2, 2, dtype=torch.bfloat16)
    >>> mul_add(a, a, torch.tensor([0.5, 2.0]))
    tensor([[1.5000, 3.0000],
            [1.5000, 3.0000]], dtype=torch.bfloat16)
    """
    return _MUL_ADD(a, b, c)
