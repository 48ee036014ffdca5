"""Diffusers' DiT, Flux and Wan transformers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._ops.activation import bias_act
from ..._ops.rope import rope
from ..blocks import block_rule
from ..layers import Norm, gelu_name, norm_rule
from ..probe import noise
from ..rebind import Unsupported, with_global, with_local
from ..rule import Forward, Probe, Rule, shadowed

TOKENS, TEXT_TOKENS = 6, 3
_WAN_IMAGE_TOKENS_FROM_END = 512  # Wan takes the last 512 tokens of its context for text.


def _flux_rotary(theirs: Forward) -> Forward:
    def rotate(x: Tensor, tables: Any, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs != {"sequence_dim": 1} or type(x) is not Tensor or tables[0].dim() != 2:
            return theirs(x, tables, *args, **kwargs)
        cos, sin = (table[:, None].to(x.device) for table in tables)
        return rope(x, cos, sin, interleaved=True, full_tables=True)

    return rotate


def _wan_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, cos[..., 0::2], sin[..., 1::2], interleaved=True)


def _rotary_rule(processor_name: str, rebind: Callable[[Forward], Forward], probe: Probe) -> Rule:
    """The RoPE is in the attention's processor, which users may swap at any time."""
    subclasses: dict[tuple[type, Forward], type] = {}

    def check(attention: Any) -> None:
        cls = type(attention.processor)
        if cls.__name__ != processor_name or not cls.__module__.startswith("diffusers."):
            raise Unsupported(f"its processor is a {cls.__name__}")
        if (cls, cls.__call__) not in subclasses:
            subclasses[cls, cls.__call__] = type(cls.__name__, (cls,), {"__call__": rebind(cls.__call__)})

    def make(original: Forward) -> Forward:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            cls = type(self.processor)
            if subclass := subclasses.get((cls, cls.__call__)):
                processor: Any = object.__new__(subclass)
                processor.__dict__ = vars(self.processor)
                self = shadowed(self, {"processor": processor})
            return original(self, *args, **kwargs)

        return forward

    return Rule("rope", make, probe, check)


def _with_fused_gelu(original: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        gelu = functools.partial(bias_act, act=gelu_name(self.approximate))
        return original(shadowed(self, {"gelu": gelu}), *args, **kwargs)

    return forward


def _run_locally(attention: Any) -> None:
    """The probe runs on the CPU, and on one process, whatever the model does."""
    attention.processor._attention_backend, attention.processor._parallel_config = "native", None


def _tables(attention: Any, *shape: int) -> tuple[Tensor, Tensor]:
    _run_locally(attention)
    width = attention.inner_dim // attention.heads
    return noise(*shape, width), noise(*shape, width)


def _flux_attention(attention: Any) -> dict[str, Any]:
    text_tokens = TEXT_TOKENS if attention.added_kv_proj_dim else 0
    return {
        "hidden_states": noise(2, TOKENS, attention.query_dim),
        "encoder_hidden_states": noise(2, text_tokens, attention.added_kv_proj_dim) if text_tokens else None,
        "image_rotary_emb": _tables(attention, TOKENS + text_tokens),
    }


def _flux_block(block: Any) -> dict[str, Any]:
    width = block.attn.query_dim
    return {
        "hidden_states": noise(2, TOKENS, width),
        "encoder_hidden_states": noise(2, TEXT_TOKENS, width),
        "temb": noise(2, width),
        "image_rotary_emb": _tables(block.attn, TOKENS + TEXT_TOKENS),
    }


def _wan_context(attention: Any, batch: int) -> Tensor:
    tokens = TEXT_TOKENS + (_WAN_IMAGE_TOKENS_FROM_END if attention.add_k_proj else 0)
    return noise(batch, tokens, attention.inner_dim)


def _wan_attention(attention: Any) -> dict[str, Any]:
    arguments = {"x": noise(1, TOKENS, attention.inner_dim), "rotary_emb": _tables(attention, 1, TOKENS, 1)}
    if attention.is_cross_attention:
        return arguments | {"encoder_hidden_states": _wan_context(attention, 1), "rotary_emb": None}
    return arguments


def _wan_block(block: Any) -> dict[str, Any]:
    _run_locally(block.attn2)
    width = block.attn1.inner_dim
    return {
        "x": noise(2, TOKENS, width),
        "encoder_hidden_states": _wan_context(block.attn2, 2),
        "temb": noise(2, 6, width),
        "rotary_emb": _tables(block.attn1, 1, TOKENS, 1),
    }


def _check_dit_block(block: Any) -> None:
    if block.norm_type not in ("ada_norm_zero", "ada_norm_single", "layer_norm"):
        raise Unsupported(f"its norm_type is {block.norm_type!r}")


def _dit_block(block: Any) -> dict[str, Any]:
    arguments = {"x": noise(2, TOKENS, block.dim)}
    if block.cross_attention_dim:
        arguments["encoder_hidden_states"] = noise(2, TEXT_TOKENS, block.cross_attention_dim)
    if block.norm_type == "ada_norm_zero":
        return arguments | _conditions()
    return arguments | ({"timestep": noise(2, 6 * block.dim)} if block.norm_type == "ada_norm_single" else {})


def _conditions() -> dict[str, Any]:
    return dict.fromkeys(("timestep", "class_labels"), noise(2).detach().gt(0).long())


def _modulation(norm: Any) -> dict[str, Any]:
    x, width = noise(2, TOKENS, norm.norm.normalized_shape[0]), norm.linear.in_features
    return {"x": x, **(_conditions() if getattr(norm, "emb", None) else {"emb": noise(2, width)})}


def _continuous_modulation(norm: Any) -> dict[str, Any]:
    x = noise(2, TOKENS, norm.linear.out_features // 2)
    return {"x": x, "conditioning_embedding": noise(2, norm.linear.in_features)}


_GATED = "add_layer_norm, mul_add"
RULES = {
    "FP32LayerNorm": norm_rule(
        "layer_norm", lambda m: Norm(True, m.normalized_shape, m.eps, m.weight, m.bias, is_native=True)
    ),
    "RMSNorm": norm_rule(
        "rms_norm", lambda m: Norm(False, m.dim, m.eps, m.weight, m.bias, mixed_dtype="unknown")
    ),
    "GELU": Rule(
        "bias_act", _with_fused_gelu, lambda gelu: {"x": 3 * noise(2, TOKENS, gelu.proj.in_features)}
    ),
    "AdaLayerNormZero": block_rule("modulated layer_norm", _modulation),
    "AdaLayerNormZeroSingle": block_rule("modulated layer_norm", _modulation),
    "AdaLayerNormContinuous": block_rule("modulated norm", _continuous_modulation),
    "BasicTransformerBlock": block_rule(_GATED, _dit_block, _check_dit_block),
    "FluxTransformerBlock": block_rule(_GATED, _flux_block),
    "FluxSingleTransformerBlock": block_rule("mul_add", _flux_block),
    "WanTransformerBlock": block_rule(_GATED, _wan_block),
    "FluxAttention": _rotary_rule(
        "FluxAttnProcessor", lambda call: with_global(call, "apply_rotary_emb", _flux_rotary), _flux_attention
    ),
    "WanAttention": _rotary_rule(
        "WanAttnProcessor", lambda call: with_local(call, "apply_rotary_emb", _wan_rotary), _wan_attention
    ),
}
