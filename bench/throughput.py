"""Training speed and memory beside transformers' Llama, the device's matmul limit and the loader's speed.

python -m bench.throughput                  # 42M in fp32
python -m bench.throughput --device=cuda    # 42M and 110M in 16 bits, compiled
"""

import json
import random
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch

import train
from bench.running import print_row, run, time_training
from configurator import Count, Values, configure
from parts import devices
from parts.batches import Corpus, Data
from parts.datasets import open_dataset
from parts.devices import peak_flops
from parts.distributed import World
from parts.errors import UserError, note, run_script

SHAPES: dict[str, Values] = {
    "5M": {"n_layer": 4, "n_head": 2, "n_embd": 128, "block_size": 64},
    "42M": {"n_layer": 8, "n_head": 8, "n_embd": 512, "block_size": 256},
    "110M": {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024},
}
_VOCAB_SIZE = 32000


@dataclass
class Settings:
    input: str = ""  # any text; random characters by default, since speed does not depend on it
    device: str = "cpu"  # or cuda or mps
    models: list[Literal["5M", "42M", "110M"]] = field(default_factory=list)  # by default 42M, and on CUDA 110M too
    steps: Count = 0  # of each contestant; 0 is 7, or on CUDA 70
    rounds: Count = 1  # runs of each contestant; a noisy machine needs several
    eager_only: bool = False  # leave out the compiled contestants
    brief: bool = False  # compile only on CUDA, and leave out the matmul limit and the loader


class Result(NamedTuple):
    tokens_per_s: float
    peak_gb: float
    flops_per_token: float = 0  # as train.py counts them


def _prepare(text: str, folder: Path) -> str:
    """A dataset with the presets' vocabulary of 32,000."""
    if text:
        run("prepare.py", out_dir=folder / "words", vocab_size=_VOCAB_SIZE)  # Python's library has words enough
        run("prepare.py", input=text, out_dir=folder / "data", tokenizer=folder / "words")
    else:
        characters = [chr(0x20000 + number) for number in range(_VOCAB_SIZE)] * 10
        random.Random(0).shuffle(characters)
        (folder / "random.txt").write_text("".join(characters), "utf-8")
        run("prepare.py", input=folder / "random.txt", out_dir=folder / "data", tokenizer="char", val_fraction=0.1)
    return str(folder / "data")


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best of many tries, at the shape of a 42M layer and at a large square one."""
    best, side = 0.0, 8192 if device.type == "cuda" else 2048
    for rows, inner, columns in [(2048, 512, 2752), (side, side, side)]:
        a, b = (torch.randn(size, inner, device=device, dtype=dtype) for size in (rows, columns))
        for _ in range(30):
            began = time.perf_counter()
            (a @ b.T)[0, 0].item()
            best = max(best, 2 * rows * inner * columns / (time.perf_counter() - began))
    return best


def _loader_tokens_per_s(dataset: str, accumulation: int) -> float:
    cfg = train.Settings(dataset=dataset, block_size=256, batch_size=32, gradient_accumulation_steps=accumulation)
    data = Data(Corpus(*open_dataset(dataset), World(torch.device("cpu"))), cfg)
    began = time.perf_counter()
    tokens = sum(batch.tokens.numel() for step in range(300) for batch in data.read_step(step))
    return tokens / (time.perf_counter() - began)


def _tokens_a_step(device: torch.device) -> int:
    """On a large card, its share of the presets' update on eight."""
    if device.type != "cuda":
        return 2048
    return 16384 if torch.cuda.get_device_properties(device).total_memory > 35e9 else 4096


def _take_turns(common: Values, modes: list[bool], rounds: int) -> dict[str, Result]:
    """Each trainer's medians. They take turns, so that a slow minute does not fall on one alone."""
    results: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for compiled in modes * rounds:
        suffix = ", compiled" if compiled else ""
        try:
            if find_spec("transformers"):
                theirs = json.loads(run("bench.baseline", **common, compile=compiled, score=False)[0])
                results[f"transformers{suffix}"].append((theirs["tokens_per_s"], theirs["peak_memory_gb"]))
        except UserError as error:  # wrenlm's own figures are still worth having.
            note(f"the baseline is left out: {error}")
        ours = time_training(common | {"compile": compiled}, untimed_steps=2 * common["log_interval"])
        results[f"wrenlm{suffix}"].append(ours)
    return {name: Result(*map(median, zip(*runs, strict=True))) for name, runs in results.items()}


def _print_rows(name: str, results: dict[str, Result], limit: float | None, peak: float | None) -> None:
    """The ratios are to transformers' first row."""
    flops = max(result.flops_per_token for result in results.values())
    baseline = next((result for trainer, result in results.items() if trainer.startswith("transformers")), None)
    for trainer, (speed, memory, _) in results.items():
        speed_ratio = f"{speed / baseline.tokens_per_s:.2f}x" if baseline else "-"
        memory_ratio = f"{memory / baseline.peak_gb:.2f}x" if baseline else "-"
        shares = [f"{speed * flops / most:.0%}" if most else "-" for most in (limit, peak)]
        print_row(name, trainer, f"{speed:,.0f}", speed_ratio, *shares, f"{memory:.2f}", memory_ratio)


def main() -> None:
    cfg = configure(Settings)
    device = devices.choose_device(cfg.device)
    on_cuda = device.type == "cuda"
    dtype = devices.choose_dtype("auto" if on_cuda else "float32", device)
    common: Values = {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
    common["max_iters"] = cfg.steps or (70 if on_cuda else 7)
    common["log_interval"] = max(1, common["max_iters"] // 7) if on_cuda else 1
    if common["max_iters"] < 3:
        raise UserError("steps must be at least 3, since the first two warm up.")
    modes = [True] if on_cuda else [False, True]  # whether compiled
    if cfg.eager_only or (cfg.brief and not on_cuda):
        modes = [False]

    with tempfile.TemporaryDirectory() as folder:
        common["dataset"] = dataset = _prepare(cfg.input, Path(folder))
        vocab_size = open_dataset(dataset)[0].vocab_size
        limit = None if cfg.brief else _matmul_flops(device, dtype)
        print(
            f"vocabulary {vocab_size:,}; {common['dtype']}"
            + (f" matmul limit {limit / 1e9:,.0f} GFLOP/s" if limit else "")
        )
        print()
        columns = ("tokens/s", "ratio", "of the matmul limit", "MFU", "peak GB", "ratio of memory")
        print_row("model", "trainer", *columns, header=True)
        fastest = 0.0
        for name in cfg.models or (["42M", "110M"] if on_cuda else ["42M"]):
            shape = SHAPES[name]
            rows = min(64 if on_cuda else 8, _tokens_a_step(device) // shape["block_size"])
            results = _take_turns(common | shape | {"batch_size": rows}, modes, cfg.rounds)
            peak = peak_flops(device) if device.type == "cuda" and dtype != torch.float32 else None
            _print_rows(name, results, limit, peak)
            fastest = max(fastest, *(speed for trainer, (speed, *_) in results.items() if "wrenlm" in trainer))
        if not cfg.brief:
            for accumulation in (16, 1):
                speed = _loader_tokens_per_s(dataset, accumulation)
                print(
                    f"loader, {accumulation} x 32 x 256: {speed / 1e6:.0f}M tokens/s, {speed / fastest:,.0f}x the model"
                )


if __name__ == "__main__":
    run_script(main)
