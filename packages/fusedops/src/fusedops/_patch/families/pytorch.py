"""torch.nn's own layers, in any model."""

from typing import Any

from ..layers import Norm, activation_rule, gelu_name, norm_rule


def _layer_norm(m: Any) -> Norm:
    return Norm(
        True,
        m.normalized_shape,
        m.eps,
        m.weight,
        m.bias,
        mixed_dtype="unknown",
        autocasts=True,
        is_native=True,
    )


def _rms_norm(m: Any) -> Norm:
    return Norm(False, m.normalized_shape, m.eps, m.weight, autocasts=True, is_native=True)


RULES = {
    "LayerNorm": norm_rule("layer_norm", _layer_norm, is_one_op=True),
    "RMSNorm": norm_rule("rms_norm", _rms_norm, is_one_op=True),
    "GELU": activation_rule(lambda m: gelu_name(m.approximate)),
}
