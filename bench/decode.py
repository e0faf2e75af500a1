"""Greedy decoding of one sequence with the 42M shape, beside transformers and the limit of memory bandwidth."""

import copy
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import torch

from bench.baseline import build_model
from bench.running import print_row
from bench.throughput import SHAPES
from configurator import Count, configure
from extras.fast_decoding import speed_up_decoding
from model import ModelConfig, Transformer
from parts import devices
from parts.errors import run_script
from parts.generation import Generator
from parts.sampling import Sampling
from parts.tokenizer import Characters


@dataclass
class Settings:
    tokens: Count = 250  # in a sample
    rounds: Count = 5  # the contestants take turns, and the median counts
    device: str = "cpu"  # or cuda
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of the matmuls
    brief: bool = False  # leave out int8, and compiling except on CUDA


def main() -> None:
    cfg = configure(Settings)
    device = devices.choose_device(cfg.device)
    dtype = devices.choose_dtype(cfg.dtype, device)
    config = ModelConfig(vocab_size=32000, **SHAPES["42M"])  # type: ignore[arg-type]
    characters = ["", *map(chr, range(32, 32031))]  # speed depends on no text or weights
    tokenizer = Characters(json.dumps(characters).encode())
    plain = Transformer(config).to(device).eval()
    weights = torch.cat([weight.detach().flatten() for weight in plain.parameters()])

    def ours(int8: bool = False, compile: bool = False) -> Callable[[], object]:
        model = copy.deepcopy(plain)
        speed_up_decoding(model, int8, dtype)
        greedy = Sampling(temperature=0)
        generator = Generator(model, tokenizer, greedy, fixed_shapes=device.type == "cuda", compile=compile)

        def decode() -> object:
            generator.reset()
            with devices.autocast(device, dtype):
                return list(generator.stream(cfg.tokens, stop_at_end=False))

        return decode

    def theirs() -> Callable[[], object]:
        model = build_model(config, "llama").to(device, dtype).eval()
        start = torch.ones(1, 1, dtype=torch.long, device=device)
        return lambda: model.generate(start, min_new_tokens=cfg.tokens, max_new_tokens=cfg.tokens, do_sample=False)

    contestants = {"transformers": theirs()} if find_spec("transformers") else {}
    contestants["wrenlm"] = ours()
    if device.type == "cuda" or not cfg.brief:
        contestants["wrenlm, compiled"] = ours(compile=True)
    if not cfg.brief:
        contestants["wrenlm, int8"] = ours(int8=True)
        contestants["wrenlm, int8, compiled"] = ours(int8=True, compile=True)
    contestants["only reading the fp32 weights"] = lambda: [weights.sum().item() for _ in range(cfg.tokens)]

    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(cfg.rounds):
        for name, decode in contestants.items():
            began = time.perf_counter()
            decode()
            seconds[name].append(time.perf_counter() - began)
    speeds = [cfg.tokens / statistics.median(times) for times in seconds.values()]
    print_row("decoder", "tokens/s", "ratio", "of the fp32 bandwidth limit", "seconds, first round", header=True)
    for name, speed in zip(contestants, speeds, strict=True):
        ratio, of_limit = speed / speeds[0], speed / speeds[-1]
        print_row(name, f"{speed:.0f}", f"{ratio:.2f}x", f"{of_limit:.0%}", f"{seconds[name][0]:.1f}")


if __name__ == "__main__":
    run_script(main)
