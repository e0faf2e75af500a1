"""prepare.py end to end, tokenizer training included, beside sentencepiece's batched encode alone."""

import os
import tempfile
import time
from dataclasses import dataclass

import sentencepiece

from bench.running import require_text, run
from configurator import Count, configure
from parts.errors import run_script
from parts.text import Reader, Reading


@dataclass
class Settings:
    input: str = ""  # 100 MB of text or more
    vocab_size: Count = 4096  # of the BPE


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = run("prepare.py", input=cfg.input, out_dir=folder, vocab_size=cfg.vocab_size)
        model = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/tokenizer.model")
    texts = [chunk.text for chunk in Reader(cfg.input, Reading()).chunks()]
    megabytes, began = sum(len(text.encode()) for text in texts) / 1e6, time.perf_counter()
    for first in range(0, len(texts), 4096):
        model.encode(texts[first : first + 4096], num_threads=os.cpu_count())
    theirs = time.perf_counter() - began
    print(f"{megabytes:.0f} MB: sentencepiece {megabytes / theirs:.1f} MB/s, prepare.py {megabytes / seconds:.1f} MB/s")
    print(f"ratio {theirs / seconds:.2f}x")


if __name__ == "__main__":
    run_script(main)
