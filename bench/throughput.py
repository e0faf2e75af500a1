"""Training speed and memory beside transformers' Llama, the device's matmul limit and the loader's speed.

python -m bench.throughput --input=TEXT                  # 42M in fp32
python -m bench.throughput --input=TEXT --device=cuda    # 42M and 110M in bf16, compiled
"""

import json
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import torch

import train
from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from model import Transformer
from parts import devices
from parts.data.datasets import open_dataset
from parts.data.opening import open_data
from parts.errors import run_script
from parts.processes import World

SHAPES = {
    "42M": {"n_layer": 8, "n_head": 8, "n_embd": 512, "block_size": 256},
    "110M": {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024},
}


@dataclass
class Settings:
    input: str = ""  # any text
    device: str = "cpu"  # or cuda
    steps: Count = 0  # of each contestant; 0 is 7 on a CPU and 50 on a GPU
    rounds: Count = 1  # runs of each contestant; a noisy machine needs several
    eager_only: bool = False  # leave out the compiled contestants


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best of many tries, at the shape of a 42M layer and at a large square one."""
    best = 0.0
    for rows, inner, columns in [(2048, 512, 2752), (2048,) * 3 if device.type == "cpu" else (8192,) * 3]:
        a, b = (torch.randn(size, inner, device=device, dtype=dtype) for size in (rows, columns))
        for _ in range(30):
            began = time.perf_counter()
            (a @ b.T)[0, 0].item()
            best = max(best, 2 * rows * inner * columns / (time.perf_counter() - began))
    return best


def _loader_tokens_per_s(dataset: str, batch_size: int, accumulation: int) -> float:
    cfg = train.Settings(
        dataset=dataset, block_size=256, batch_size=batch_size, gradient_accumulation_steps=accumulation
    )
    data, began = open_data(cfg, World(torch.device("cpu"))), time.perf_counter()
    return sum(b.tokens.numel() for step in range(300) for b in data.micro_batches(step)) / (
        time.perf_counter() - began
    )


def _take_turns(common: dict, dtype: str, modes: list[bool], rounds: int) -> dict[str, tuple[float, float]]:
    """Each trainer's median tokens/s and peak GB. They take turns, so that a slow minute does not fall on one alone."""
    results = defaultdict(list)
    for compiled in modes * rounds:
        theirs = json.loads(run("bench.baseline", **common, compile=compiled, score=False)[0])
        results["transformers" + ", compiled" * compiled].append((theirs["tokens_per_s"], theirs["peak_memory_gb"]))
        ours = time_training(common | {"compile": compiled, "dtype": dtype}, untimed_steps=2)
        results["wrenlm" + ", compiled" * compiled].append(ours)
    return {name: (median(s for s, _ in pairs), median(m for _, m in pairs)) for name, pairs in results.items()}


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    device = devices.choose_device(cfg.device)
    on_gpu = device.type == "cuda"
    dtype = "bfloat16" if on_gpu else "float32"
    with tempfile.TemporaryDirectory() as folder:
        dataset, fastest = f"{folder}/data", 0.0
        run("prepare.py", out_dir=f"{folder}/words", vocab_size=32000)  # Python's library has words enough for that
        run("prepare.py", input=cfg.input, out_dir=dataset, tokenizer=f"{folder}/words")
        vocab_size = open_dataset(dataset)[0].vocab_size
        limit, peak = _matmul_flops(device, getattr(torch, dtype)), devices.peak_flops(device, getattr(torch, dtype))
        print(f"vocabulary {vocab_size:,}; {dtype} matmul limit {limit / 1e9:,.0f} GFLOP/s\n")
        print_row(
            "model", "trainer", "tokens/s", "ratio", "of the matmul limit", "MFU", "peak GB", "ratio", header=True
        )
        for name in ["42M", "110M"] if on_gpu else ["42M"]:
            shape = train.Settings(vocab_size=vocab_size, **SHAPES[name])  # type: ignore[arg-type]
            flops = devices.flops_per_token(Transformer(shape))
            common = {"dataset": dataset, "device": cfg.device, "batch_size": 32 if on_gpu else 8, **SHAPES[name]}
            common["max_iters"] = cfg.steps or (50 if on_gpu else 7)
            modes = [False] if cfg.eager_only else [True] if on_gpu else [False, True]
            results = _take_turns(common, dtype, modes, cfg.rounds)
            fastest = max(fastest, *(speed for trainer, (speed, _) in results.items() if "wrenlm" in trainer))
            first_speed, first_memory = next(iter(results.values()))
            for trainer, (speed, memory) in results.items():
                shares = f"{speed * flops / limit:.0%}", f"{speed * flops / peak:.0%}" if peak else "-"
                speeds = f"{speed:,.0f}", f"{speed / first_speed:.2f}x"
                print_row(name, trainer, *speeds, *shares, f"{memory:.2f}", f"{memory / first_memory:.2f}x")
        for accumulation in (16, 1):
            speed = _loader_tokens_per_s(dataset, 32, accumulation)
            print(f"loader, {accumulation} x 32 x 256: {speed / 1e6:.0f}M tokens/s, {speed / fastest:,.0f}x the model")


if __name__ == "__main__":
    run_script(main)
