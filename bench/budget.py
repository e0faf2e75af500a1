"""The README's three lines on a text, beside two compressors. The clock is train.py's whole process."""

import bz2
import itertools
import json
import lzma
import runpy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.running import ROOT, metrics, print_row, require_text, run
from configurator import configure
from parts.errors import run_script


@dataclass
class Settings:
    input: str = ""  # the training text
    val_input: str = ""  # the text to score on, which prepare.py and train.py never see
    minutes: list[float] = field(default_factory=lambda: [1.0, 3.0])  # the budgets
    seeds: list[int] = field(default_factory=lambda: [1337])  # a run for each
    speedrun: bool = True  # also with --variants=speedrun
    against: str = ""  # another checkout, such as one from before your edit, whose runs take turns with these


def compressed_bits(compress: Callable[[bytes], bytes], known: bytes, new: bytes) -> float:
    """For each byte of `new`, by how much it lengthens the compressed `known`."""
    return 8 * (len(compress(known + new)) - len(compress(known))) / len(new)


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    print_row("model", "minutes", "seconds", "ids", "shape", "tokens", "peak GB", "bits a byte", header=True)
    known, new = Path(cfg.input).read_bytes(), Path(cfg.val_input).read_bytes()
    for name, compress in (("bz2", bz2.compress), ("lzma", partial(lzma.compress, preset=9))):
        print_row(name, *[""] * 6, f"{compressed_bits(compress, known, new):.3f}")

    checkouts = {"": ROOT} | ({f"{cfg.against}: ": Path(cfg.against).absolute()} if cfg.against else {})
    with tempfile.TemporaryDirectory() as folder:

        def contest(label: str, minutes: float, variants: str, seed: int) -> None:
            root, out_dir = checkouts[label], tempfile.mkdtemp(dir=folder)
            data = f"{folder}/data{len(label)}"
            run(f"{root}/prepare.py", input=cfg.input, out_dir=data)
            settings = {"budget_minutes": minutes, "variants": variants, "seed": seed}
            _, seconds = run(f"{root}/train.py", dataset=data, out_dir=out_dir, **settings)
            score = json.loads(run(f"{root}/evaluate.py", ckpt=out_dir, input=cfg.val_input, json=True)[0])
            chosen, last = runpy.run_path(f"{out_dir}/config.py"), metrics(out_dir)[-1]
            model = (chosen["vocab_size"], f"{chosen['n_layer']} x {chosen['n_embd']}", f"{last['tokens']:,}")
            figures = (f"{last['peak_memory_gb']:.2f}", f"{score['bits_per_byte']:.3f}")
            print_row(label + (variants or "default"), f"{minutes:g}", f"{seconds:.0f}", *model, *figures)

        kinds = ["", "speedrun"] if cfg.speedrun else [""]
        for minutes, variants, seed, label in itertools.product(cfg.minutes, kinds, cfg.seeds, checkouts):
            contest(label, minutes, variants, seed)


if __name__ == "__main__":
    run_script(main)
