"""Every variant, trained on the same text for the same tokens with the recipe of config/race_stories.py."""

import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.running import metrics, print_row, require_text, run
from configurator import Count, configure
from model import Cache
from parts.assembly import all_variants
from parts.checkpoint import load_model
from parts.errors import run_script
from parts.text import Reader, Reading

_SWITCHES = dict.fromkeys(("rings", "controllers", "specialists", "fractal_seed"), True)


@dataclass
class Settings:
    input: str = ""  # the training text
    val_input: str = ""  # the validation text
    max_iters: Count = 300  # steps of each run
    seeds: Count = 3  # runs of each variant
    only: str = ""  # the rows to run, separated by commas; all by default


def _with_domains(text: str, path: Path) -> Path:
    """The variant `domain` needs labels, so a rule gives some: documents with quoted speech, and without."""
    documents: list[str] = []
    for chunk in Reader(text, Reading()).chunks():
        documents.append(chunk.text if chunk.first else documents.pop() + chunk.text)
    path.write_text(
        "".join(json.dumps({"text": d, "domain": "speech" if '"' in d else "plain"}) + "\n" for d in documents)
    )
    return path


def _cache_numbers_per_token(out_dir: str) -> int:
    cache = Cache(capacity=1)
    with torch.no_grad():
        load_model(out_dir)[0].logits(torch.zeros(1, 1, dtype=torch.long), cache)
    return sum(buffer.numel() for buffer in cache.buffers.values())


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    rows: dict[str, dict] = {"plain": {}} | {name: {"variants": name} for name in all_variants() if name != "lora"}
    if "oscillators" in rows:
        rows["oscillators + switches"] = {"variants": "oscillators"} | _SWITCHES
    with tempfile.TemporaryDirectory() as folder:
        texts = {key: _with_domains(getattr(cfg, key), Path(folder, f"{key}.jsonl")) for key in ("input", "val_input")}
        run("prepare.py", **texts, domain_field="domain", vocab_size=4096, out_dir=f"{folder}/data")
        print_row("variant", "bits per byte", "spread", "tokens/s", "parameters", "cache numbers a token", header=True)
        for name, settings in rows.items():
            if cfg.only and name not in cfg.only.split(","):
                continue
            bits, speeds = [], []
            for seed in range(cfg.seeds):
                out_dir = f"{folder}/{name}{seed}"
                common = {"dataset": f"{folder}/data", "out_dir": out_dir, "max_iters": cfg.max_iters, "eval_iters": 0}
                run("train.py", "config/race_stories.py", **common, **settings, seed=seed, log_interval=10)
                bits.append(metrics(out_dir)[-1]["val_bits_per_byte"])
                speeds += [line["tokens_per_s"] for line in metrics(out_dir)]
            parameters = metrics(out_dir)[-1]["parameters"]
            scores = f"{statistics.mean(bits):.4f}", f"{max(bits) - min(bits):.4f}", f"{statistics.median(speeds):,.0f}"
            print_row(name, *scores, f"{parameters:,}", _cache_numbers_per_token(out_dir))


if __name__ == "__main__":
    run_script(main)
