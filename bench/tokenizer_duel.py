"""lengthmax against BPE: tokens, speed, and bits per byte after training one model for equal steps, so equal time."""

import tempfile
import time
from dataclasses import dataclass

from bench.running import metrics, print_row, require_text, run
from configurator import Count, configure
from parts.datasets import open_dataset
from parts.errors import run_script
from parts.text import Reader, Reading


@dataclass
class Settings:
    input: str = ""  # the training text
    val_input: str = ""  # the validation text
    vocab_size: Count = 4096  # of both


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    texts = [chunk.text for chunk in Reader(cfg.val_input, Reading()).chunks()]
    print_row(
        "tokenizer", "prepare s", "validation tokens", "encoding MB/s", "training s", "bits per byte", header=True
    )
    for kind in ("bpe", "lengthmax"):
        with tempfile.TemporaryDirectory() as folder:
            _, preparing = run("prepare.py", **vars(cfg), tokenizer=kind, out_dir=f"{folder}/data")
            tokenizer, began = open_dataset(f"{folder}/data")[0], time.perf_counter()
            tokens = sum(len(tokenizer.encode(text)) for text in texts)
            speed = sum(len(text.encode()) for text in texts) / 1e6 / (time.perf_counter() - began)
            _, training = run(
                "train.py", "config/race_stories.py", dataset=f"{folder}/data", out_dir=f"{folder}/run", eval_iters=0
            )
            bits = metrics(f"{folder}/run")[-1]["val_bits_per_byte"]
            print_row(kind, f"{preparing:.0f}", f"{tokens:,}", f"{speed:.1f}", f"{training:.0f}", f"{bits:.4f}")


if __name__ == "__main__":
    run_script(main)
