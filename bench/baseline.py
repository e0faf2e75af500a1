"""The baseline: transformers' GPT-2 or Llama, trained with AdamW and warmup-cosine. Prints one line of JSON."""

import json
import math
import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F

from configurator import Amount, Count, configure
from model import ModelConfig
from parts import devices
from parts.datasets import open_dataset
from parts.errors import run_script

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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
    device: str = "cpu"  # or cuda or mps
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of the matmuls
    log_interval: Count = 1  # steps that are timed together; only the last of them waits for the device


def build_model(cfg: ModelConfig, family: str) -> "PreTrainedModel":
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


def _learning_rate_at(step: int, cfg: Settings) -> float:
    if step < 100:
        return cfg.learning_rate * (step + 1) / 100
    height = (1 + math.cos(math.pi * (step - 100) / max(1, cfg.max_iters - 100))) / 2
    return cfg.min_lr + height * (cfg.learning_rate - cfg.min_lr)


def main() -> None:
    cfg = configure(Settings)
    tokenizer, (source, *_) = open_dataset(cfg.dataset)
    cfg.vocab_size = tokenizer.vocab_size
    device, dtype = torch.device(cfg.device), getattr(torch, cfg.dtype)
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
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def summed_loss(rows: torch.Tensor) -> torch.Tensor:
        with devices.autocast(device, dtype):
            logits = model(rows[:, :-1].clamp(min=0), use_cache=False).logits
            return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")

    training_loss = torch.compile(summed_loss) if cfg.compile else summed_loss
    random, tokens = np.random.default_rng(0), cfg.batch_size * cfg.block_size
    times = []
    for step in range(cfg.max_iters):
        for group in optimizer.param_groups:
            group["lr"] = _learning_rate_at(step, cfg)
        starts = random.integers(source.train.targets - cfg.block_size, size=cfg.batch_size)
        rows = torch.from_numpy(source.train.read(starts, cfg.block_size + 1))
        if device.type == "cuda":  # or the copy would wait for the step before
            rows = rows.pin_memory()
        loss = training_loss(rows.to(device, non_blocking=device.type == "cuda")) / tokens
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if (step + 1) % cfg.log_interval == 0:
            loss.item()
            times.append(time.perf_counter())

    seconds = statistics.median(np.diff(times[1:]))  # the first two intervals warm up
    result = {"tokens_per_s": tokens * cfg.log_interval / seconds, "import_seconds": import_seconds}
    result["peak_memory_gb"] = (devices.peak_memory(device) or math.nan) / 1e9
    if cfg.score:
        starts = np.arange(0, source.val.targets, cfg.block_size)
        windows = torch.from_numpy(source.val.read(starts, cfg.block_size + 1))
        with torch.no_grad():
            total = sum(summed_loss(rows.to(device)).item() for rows in windows.split(cfg.batch_size))
        result |= {"loss": total / source.val.targets, "bits_per_byte": total / math.log(2) / source.val.bytes}
    print(json.dumps(result))


if __name__ == "__main__":
    run_script(main)
