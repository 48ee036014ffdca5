"""tqtensor with what real models hand it, and the libraries that save them."""

import accelerate
import safetensors.torch
import torch
import transformers

import fusedops
import tqtensor


def llama():
    config = transformers.LlamaConfig(
        vocab_size=4096, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def test_accelerate_saves_every_weight_that_was_loaded(tmp_path):
    weights, model = llama().state_dict(), llama()
    tqtensor.save(weights, tmp_path / "weights")
    model.load_state_dict(tqtensor.load(tmp_path / "weights"), assign=True)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(weights), rtol=0, atol=0)


def test_the_logits_of_a_patched_model_are_packed():
    model, ids = llama(), torch.randint(4096, (2, 256))
    expected = model(ids, labels=ids).logits.detach()
    fusedops.patch(model)
    logits = model(ids, labels=ids).logits
    assert type(logits) is not torch.Tensor
    torch.testing.assert_close(tqtensor.unpack(tqtensor.pack({"logits": logits}))["logits"], expected)
