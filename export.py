"""Write a model for other tools: Hugging Face transformers, llama.cpp or llama2.c.

python export.py --ckpt=out/mine --format=hf|gguf|llama2c --out=PATH
"""

import importlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from configurator import configure
from parts.assembly import build_model, import_variants
from parts.checkpoint import open_checkpoint
from parts.errors import UserError, note, run_script
from parts.interop.exporters import refuse
from parts.interop.hf_layout import from_hf, is_gpt2, to_hf
from parts.tokenizers.loading import load_tokenizer


@dataclass
class Settings:
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    format: Literal["hf", "gguf", "llama2c"] = "hf"  # for transformers, llama.cpp or llama2.c's run.c
    out: str = ""  # a folder for hf, otherwise a file; llama2c also writes NAME.tokenizer.bin
    dtype: Literal["f32", "f16", "q8_0"] = "f32"  # of the weights; f16 is for hf and gguf, q8_0 for gguf
    overwrite: bool = False  # replace an earlier export

    def __post_init__(self) -> None:
        if not self.out:
            raise ValueError("say where the export goes, with --out=PATH")


def _portable(saved: dict[str, Any], target: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The weights under Hugging Face's names, and the settings; refused unless they are all that the logits need."""
    settings = dict(saved["settings"])
    variants = {module.__name__.removeprefix("variants."): module for module in import_variants(settings["variants"])}
    left_out = [name for name, module in variants.items() if getattr(module, "TRAINING_ONLY", False)]
    refuse(target, {f"the variant {name}": name not in (*left_out, "classic") for name in variants})
    if left_out:
        note(f"leaving out {' and '.join(left_out)}, which only training uses")
    settings["variants"] = ",".join(name for name in variants if name not in left_out)
    settings["window"] *= settings["window"] < settings["block_size"]
    if is_gpt2(settings):
        grouped = settings["n_kv_head"] != settings["n_head"]
        features = {"n_kv_head": grouped, "a sliding window": settings["window"], "qk_norm": settings["qk_norm"]}
        refuse(f"{target}, for the variant classic,", features)
    needed = build_model(saved["settings"], saved["model"]).state_dict()
    weights = to_hf(needed, settings)
    extra = {key for key in needed.keys() - from_hf(weights, settings).keys() if not key.startswith("extra_losses.")}
    refuse(target, {f"weights added to model.py, such as {min(extra, default='')}": extra})
    return weights, settings


def main() -> None:
    cfg = configure(Settings)
    out = Path(cfg.out).expanduser().resolve()
    if cfg.format != "hf" and out.is_dir():
        out /= "model.gguf" if cfg.format == "gguf" else "model.bin"
    saved = open_checkpoint(cfg.ckpt)
    weights, settings = _portable(saved, cfg.format)
    exporter = importlib.import_module(f"parts.interop.exporters.{cfg.format}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as staging:  # so a failure leaves nothing
        exporter.write(weights, settings, load_tokenizer(**saved["tokenizer"]), Path(staging, out.name), cfg.dtype)
        moves = {file: out.parent / file.relative_to(staging) for file in Path(staging).rglob("*") if file.is_file()}
        for target in moves.values():
            if target.exists() and (not cfg.overwrite or target.suffix == ".pt"):
                raise UserError(
                    f"{target} exists. Choose another --out, or replace an earlier export with --overwrite."
                )
        if cfg.format == "hf":  # an earlier export's would be read in place of this one's tokenizer
            for name in ("tokenizer.model", "wrenlm_tokenizer.json") if (out / "config.json").exists() else ():
                (out / name).unlink(missing_ok=True)
        for file, target in sorted(moves.items()):
            target.parent.mkdir(exist_ok=True)
            os.replace(file, target)
            print(target)


if __name__ == "__main__":
    run_script(main)
