"""Transformers' language models."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.rope import rope
from ..blocks import block_rule
from ..head import head_rule
from ..layers import Norm, activation_rule, norm_rule
from ..probe import noise
from ..rebind import Unsupported, with_global
from ..rule import Forward, Rule, installed_rule

TOKENS = 6


def _rotary(theirs: Forward) -> Forward:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or cos.dim() != 3 or cos.shape[-1] != q.shape[-1] or type(q) is not Tensor:
            return theirs(q, k, cos, sin, *args, **kwargs)
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        widened = [
            x if x.dtype == cos.dtype else x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k)
        ]
        return tuple([rope(x, cos, sin, full_tables=True) for x in widened])

    return rotate


def _check_gate(mlp: Any) -> None:
    activation = getattr(mlp, "act_fn", None)
    if not (isinstance(activation, torch.nn.Module) and installed_rule(activation)):
        raise Unsupported(f"its activation, a {type(activation).__name__}, was not replaced")


def _attention_probe(attention: Any) -> dict[str, Any]:
    attention.config._attn_implementation = "eager"
    return {
        "hidden_states": noise(2, TOKENS, attention.q_proj.in_features),
        "position_embeddings": (noise(2, TOKENS, attention.head_dim), noise(2, TOKENS, attention.head_dim)),
        "attention_mask": None,
    }


def _gpt2_block_probe(block: Any) -> dict[str, Any]:
    block.attn.config._attn_implementation = "eager"
    return {"x": noise(2, TOKENS, *block.ln_1.normalized_shape)}


_LLAMA_NORM = norm_rule(
    "rms_norm", lambda m: Norm(False, (w := m.weight).shape, m.variance_epsilon, w, mixed_dtype="promoted")
)
_GEMMA_NORM = norm_rule("rms_norm", lambda m: Norm(False, (w := m.weight).shape, m.eps, w, weight_offset=1.0))
_NORMS = dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3"), _LLAMA_NORM)
_NORMS |= dict.fromkeys(("Gemma2", "Gemma3"), _GEMMA_NORM)
_HEAD = head_rule()
_LLAMA_PARTS = {
    "MLP": block_rule("glu", lambda mlp: {"x": noise(2, TOKENS, mlp.gate_proj.in_features)}, _check_gate),
    "Attention": Rule(
        "rope",
        lambda forward: with_global(forward, "apply_rotary_pos_emb", _rotary),
        _attention_probe,
        pays_when_small=True,
    ),
    "DecoderLayer": block_rule("add_rms_norm", lambda layer: _attention_probe(layer.self_attn)),
    "ForCausalLM": _HEAD,
}

RULES = {
    **{f"{family}RMSNorm": rule for family, rule in _NORMS.items()},
    **{f"{family}{part}": rule for family in _NORMS for part, rule in _LLAMA_PARTS.items()},
    "GPT2Block": block_rule("add_layer_norm", _gpt2_block_probe),
    "GPT2LMHeadModel": _HEAD,
    "SiLUActivation": activation_rule(lambda m: "silu"),
    "GELUActivation": activation_rule(lambda m: "gelu"),
    "GELUTanh": activation_rule(lambda m: "gelu_tanh"),
    "NewGELUActivation": activation_rule(lambda m: "gelu_tanh", ops=8),
}
