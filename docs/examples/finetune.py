"""Fine-tune a causal language model on your own text, and save it. It also runs under torchrun."""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from train import read

import clipgrad
import fusedops
import tqtensor

IGNORED = -100


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--output", type=Path, default=Path("finetuned"), help="a new folder (default: finetuned)"
    )
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    parser.add_argument(
        "--batch", type=int, default=4, help="passages in a step, over all ranks (default: 4)"
    )
    parser.add_argument("--context", type=int, default=256, help="tokens in a passage (default: 256)")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: 5e-5")
    args = parser.parse_intermixed_args()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if args.steps < 1 or args.context < 2 or args.batch < 1 or args.batch % ranks or not 0 < args.lr < 1:
        parser.error(f"needs --steps >= 1, 0 < --lr < 1, --context >= 2, and --batch a multiple of {ranks}")
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} exists already: choose another --output")
    return args


def load(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {' '.join(str(error).split())}")


@torch.no_grad()
def check(model, tokenizer, args):
    if args.context > (longest := getattr(model.config, "max_position_embeddings", args.context)):
        sys.exit(f"--context is {args.context}, but {args.model} takes at most {longest} tokens")
    if len(tokenizer) > (known := model.get_input_embeddings().num_embeddings):
        sys.exit(f"{args.model}: its tokenizer has {len(tokenizer)} tokens, and the model only {known}")
    first, second = (model(torch.tensor([[3, last]])).logits[0, 0] for last in (4, 5))
    if not torch.allclose(first, second, rtol=0, atol=1e-6):
        sys.exit(f"{args.model} is not a causal language model: a token sees the ones after it")


def cut(texts, tokenizer, context):
    """Passages that overlap by one token, so that every token but a file's first is a target once."""
    passages = []
    for text in texts:
        # Text that looks like a control token stays text.
        ids = tokenizer(text, split_special_tokens=True, verbose=False).input_ids
        ids = torch.tensor(ids + ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]))
        passages += [ids[start : start + context] for start in range(0, len(ids) - 1, context - 1)]
    return passages or sys.exit("the text is too short: it needs two tokens")


def collate(passages):
    return pad_sequence(passages, batch_first=True, padding_value=IGNORED)


def batches(passages, args, rank, ranks):
    """Every rank draws the same passages, and takes its share of each step's."""
    order = torch.utils.data.RandomSampler(
        passages, num_samples=args.steps * args.batch, generator=torch.Generator().manual_seed(0)
    )
    own = list(itertools.islice(order, rank, None, ranks))
    return tqtensor.DataLoader(passages, args.batch // ranks, sampler=own, num_workers=1, collate_fn=collate)


def total(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor := tensor.detach().clone())
    return tensor


def train(model, loader, args, device, ranks, say):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr, fused=True)
    for step, labels in enumerate(loader, 1):
        start, labels = time.perf_counter(), labels.to(device)
        count = total((labels[:, 1:] != IGNORED).sum())
        # Padding comes last, so no token that counts attends to it.
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(labels.clamp(min=0), labels=labels, num_items_in_batch=count, use_cache=False).loss
        (loss * ranks).backward()  # FSDP averages over ranks
        norm = clipgrad.clip_grad_norm_(model.parameters(), max_norm=1.0)
        if not norm.isfinite():
            sys.exit(f"the gradients overflowed at step {step}, and nothing was saved: try a lower --lr")
        optimizer.step()
        optimizer.zero_grad()
        loss, speed = total(loss).item(), count / (time.perf_counter() - start)
        say(
            f"step {step:4}/{args.steps}  loss {loss:.4f}  norm {norm:.3f}  {speed:,.0f} tokens/s", flush=True
        )


def main():
    args = parse_arguments()
    texts = [read(path) for path in args.files]
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    say = print if rank == 0 else lambda *args, **kwargs: None
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    transformers.logging.disable_progress_bar()
    tokenizer, model = load(args.model)
    check(model, tokenizer, args)
    try:
        args.output.mkdir(parents=True, exist_ok=True)  # now, and not after the training
    except OSError as error:
        sys.exit(f"{args.output}: {error.strerror}")
    say(fusedops.patch(model))
    if ranks > 1:
        mesh = init_device_mesh(device.type, (ranks,))
        layers = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model.to(device)

    torch.manual_seed(rank)
    train(model, batches(cut(texts, tokenizer, args.context), args, rank, ranks), args, device, ranks, say)

    weights = None
    if ranks > 1:
        weights = get_model_state_dict(
            model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        dist.destroy_process_group()
    if rank != 0:
        # A gloo thread that frees a tensor while Python shuts down aborts it, and torchrun would end rank 0.
        os._exit(0)
    if weights is not None:  # The sharded model's class has another name, which would go into its config.
        model = load(args.model)[1]
        model.load_state_dict(weights)
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    say(f"saved in {args.output}")


if __name__ == "__main__":
    main()
