"""Patched Transformers and Diffusers models, against the same model unpatched. The weights are random."""

import copy
import time
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from timer import Race, peak_bytes
from torch import nn

import fusedops

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def with_patched(model):
    patched = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    assert not fusedops.patch(patched).left
    return patched, model


def smollm2(dtype):
    import transformers

    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, **sizes
    )
    return with_patched(transformers.LlamaForCausalLM(config).to(dtype))


def training_step(dtype, is_timed):
    (ours, plain), ids = smollm2(dtype), torch.randint(49152, (4, 512))

    def step(model):
        def run():
            model(ids, labels=ids, use_cache=False).loss.backward()
            model.zero_grad()

        return run

    start = time.perf_counter()
    peaks = ", unpatched ".join(f"{peak_bytes(step(model)) / 1e9:.2f} GB" for model in (ours, plain))
    if not is_timed:
        return {"ms": 1e3 * (time.perf_counter() - start), "notes": {"peak": peaks}}
    torch.compiler.reset()
    rivals = {"unpatched": step(plain), "compile": step(torch.compile(plain))}
    return Race(step(ours), rivals, rounds=3, notes={"peak": peaks})


def decoding(dtype):
    options = {"inputs": torch.randint(49152, (1, 8)), "min_new_tokens": 24, "max_new_tokens": 24}
    ours, plain = (partial(m.eval().generate, **options, pad_token_id=0) for m in smollm2(dtype))
    return Race(ours, {"unpatched": plain}, rounds=7)


class Free(torch.autograd.Function):
    """Stands for a product or attention, and takes no time: its results lie ready."""

    @staticmethod
    def forward(ctx, ready, shape, *inputs):
        ctx.ready, ctx.shapes = ready, [x.shape for x in inputs]
        return ready(shape)

    @staticmethod
    def backward(ctx, grad):
        return None, None, *map(ctx.ready, ctx.shapes)


def outside_products(block, inputs, dtype):
    """Forward and backward, with every linear layer and attention costing nothing."""
    tensors = {}

    def ready(shape):
        if shape not in tensors:
            tensors[shape] = torch.randn(shape).to(dtype)
        return tensors[shape].detach()

    def linear(layer, x):
        return Free.apply(ready, torch.Size([*x.shape[:-1], layer.out_features]), x)

    def attention(query, key, value, **_):
        swapped = [x.transpose(1, 2) for x in (query, key, value)]  # as they lie in memory
        return Free.apply(ready, swapped[0].shape, *swapped).transpose(1, 2)

    def both_passes(model):
        def run():
            with (
                mock.patch.object(nn.Linear, "forward", linear),
                mock.patch.object(F, "scaled_dot_product_attention", attention),
            ):
                outputs = model(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            leaves = [t for t in (*inputs[:3], *model.parameters()) if t.requires_grad]
            torch.autograd.grad(outputs, leaves, [ready(y.shape) for y in outputs], allow_unused=True)

        return run

    ours, plain = map(both_passes, with_patched(block.to(dtype)))
    return Race(ours, {"unpatched": plain})


def activations(dtype, *shape):
    return torch.randn(shape).to(dtype).requires_grad_()


def wan(dtype, per_token, tokens=7800):
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    block = WanTransformerBlock(1536, 8960, 12, cross_attn_norm=True)
    condition = activations(dtype, 1, *([tokens] if per_token else []), 6, 1536)
    streams = activations(dtype, 1, tokens, 1536), activations(dtype, 1, 512, 1536)
    return outside_products(block, (*streams, condition, torch.randn(2, 1, tokens, 1, 128).unbind()), dtype)


def flux(dtype, single):
    from diffusers.models.transformers import transformer_flux as flux

    block = (flux.FluxSingleTransformerBlock if single else flux.FluxTransformerBlock)(3072, 24, 128)
    streams = activations(dtype, 1, 4096, 3072), activations(dtype, 1, 512, 3072)
    return outside_products(
        block, (*streams, activations(dtype, 1, 3072), torch.randn(2, 4608, 128).unbind()), dtype
    )


def cases():
    for name, dtype in DTYPES.items():
        yield f"wan {name} per_sample", partial(wan, dtype, per_token=False)
        yield f"wan {name} per_token", partial(wan, dtype, per_token=True)
        yield f"flux {name} double", partial(flux, dtype, single=False)
        yield f"flux {name} single", partial(flux, dtype, single=True)
        yield f"decoding {name}", partial(decoding, dtype)
        # Without 16-bit matrix instructions a step takes minutes, nearly all of them in the products.
        is_timed = dtype == torch.float32 or torch.backends.cpu.get_cpu_capability() != "AVX2"
        yield f"training {name}", partial(training_step, dtype, is_timed)
