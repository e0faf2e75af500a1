"""The baseline: transformers' GPT-2 or Llama, trained with AdamW and warmup-cosine. Prints one line of JSON."""

import json
import math
import statistics
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from configurator import Amount, Count, configure
from model import ModelConfig
from parts import devices
from parts.data.datasets import open_dataset
from parts.errors import run_script


@dataclass
class Settings(ModelConfig):
    family: Literal["gpt2", "llama"] = "llama"  # the architecture
    dataset: str = ""  # made by prepare.py
    batch_size: Count = 16  # rows in a step
    max_iters: Count = 1400  # steps
    learning_rate: Amount = 3e-3  # at its peak, after 100 steps
    min_lr: Amount = 0.0  # at the end
    beta2: Amount = 0.95  # AdamW's
    score: bool = True  # finish by scoring the whole validation split
    compile: bool = False  # torch.compile
    device: str = "cpu"  # on cuda, in bf16


def build_model(cfg: Settings | ModelConfig, family: str) -> Any:
    import transformers

    if family == "gpt2":
        shape = {key: getattr(cfg, key) for key in ("vocab_size", "n_layer", "n_head", "n_embd")}
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        # "gelu" is torch's fused one; the default is several slow operations.
        config = transformers.GPT2Config(**shape, **no_dropout, n_positions=cfg.block_size, activation_function="gelu")
        return transformers.GPT2LMHeadModel(config)
    config = transformers.LlamaConfig(
        vocab_size=cfg.vocab_size,
        hidden_size=cfg.n_embd,
        intermediate_size=cfg.mlp_hidden,
        num_hidden_layers=cfg.n_layer,
        num_attention_heads=cfg.n_head,
        max_position_embeddings=cfg.block_size,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def main() -> None:
    cfg = configure(Settings)
    tokenizer, (source, *_) = open_dataset(cfg.dataset)
    cfg.vocab_size, device = tokenizer.vocab_size, torch.device(cfg.device)
    torch.manual_seed(0)
    import torch._dynamo as _  # noqa: F401  # any trainer with a torch optimizer pays for this, so it stays on the clock

    began = time.perf_counter()
    model = build_model(cfg, cfg.family).to(device)
    import_seconds = time.perf_counter() - began
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decayed], "weight_decay": 0.1 * decayed}
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, cfg.beta2), fused=True)

    def summed_loss(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(rows[:, :-1].clamp(min=0), use_cache=False).logits
            return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")

    training_loss = torch.compile(summed_loss) if cfg.compile else summed_loss
    random, step_seconds, tokens = np.random.default_rng(0), [], cfg.batch_size * cfg.block_size
    for step in range(cfg.max_iters):
        began = time.perf_counter()
        height = (1 + math.cos(math.pi * (step - 100) / max(1, cfg.max_iters - 100))) / 2
        for group in optimizer.param_groups:
            falling = cfg.min_lr + height * (cfg.learning_rate - cfg.min_lr)
            group["lr"] = cfg.learning_rate * (step + 1) / 100 if step < 100 else falling
        starts = random.integers(source.train.targets - cfg.block_size, size=cfg.batch_size)
        (training_loss(torch.from_numpy(source.train.read(starts, cfg.block_size + 1)).to(device)) / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        step_seconds.append(time.perf_counter() - began)

    result = {"tokens_per_s": tokens / statistics.median(step_seconds[2:]), "import_seconds": import_seconds}
    result["peak_memory_gb"] = (devices.peak_memory(device) or math.nan) / 1e9
    if cfg.score:
        windows = torch.from_numpy(
            source.val.read(np.arange(0, source.val.targets, cfg.block_size), cfg.block_size + 1)
        )
        with torch.no_grad():
            total = sum(summed_loss(rows.to(device)).item() for rows in windows.split(cfg.batch_size))
        result |= {"loss": total / source.val.targets, "bits_per_byte": total / math.log(2) / source.val.bytes}
    print(json.dumps(result))


if __name__ == "__main__":
    run_script(main)
