"""A model card, from what the checkpoint knows of its run. It names no folder of this machine."""

import math
from pathlib import Path

from parts.files import Checkpoint
from parts.interop.architecture import Architecture
from parts.tokenizers.base import Tokenizer


def model_card(title: str, saved: Checkpoint, architecture: Architecture, parameters: int, tokenizer: Tokenizer) -> str:
    settings, progress = saved["settings"], saved.get("progress", {})
    facts = {
        "Architecture": architecture.family,
        "Parameters": f"{parameters:,}",
        "Shape": f"depth {architecture.n_layer}, width {architecture.n_embd}, heads {architecture.n_head}",
        "Context": f"{architecture.block_size:,} tokens",
        "Tokenizer": f"{tokenizer.kind}, {tokenizer.vocab_size:,} ids",
    }
    header = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [wrenlm]"]
    source = settings.get("init_from", "scratch")
    if source != "scratch":
        facts["Fine-tuned from"] = _public_name(source)
        if _is_hub_model(source):
            header.append(f"base_model: {source.removeprefix('hf:')}")
    if progress:  # trained here
        datasets = [settings["dataset"]] if isinstance(settings["dataset"], str) else settings["dataset"]
        facts["Data"] = ", ".join(map(_public_name, datasets))
        facts["Training"] = (
            f"{saved['step']:,} of {settings['max_iters']:,} steps, {progress['tokens']:,} tokens, "
            f"{settings['block_size']:,} at a time"
        )
        facts["Optimizer"] = f"{settings['optimizer']}, {settings['schedule']}, peak {settings['learning_rate']:g}"
        if settings["variants"]:
            facts["Variants in training"] = settings["variants"]
        if math.isfinite(loss := progress["record"].get("val_loss", math.nan)):
            facts["Validation loss"] = f"{loss:.4f} a token"
    lines = ["---", *header, "---", "", f"# {title}", "", "A language model, exported by wrenlm.", ""]
    lines += ["| | |", "|---|---|", *(f"| {fact} | {value} |" for fact, value in facts.items())]
    lines += ["", "Before you publish it, add its licence, its intended use and where its data came from."]
    return "\n".join(lines) + "\n"


def _is_hub_model(name: str) -> bool:
    is_path = Path(name).expanduser().parent.exists() or name.startswith((".", "out/")) or name.endswith(".pt")
    return name.startswith("hf:") or (name.count("/") == 1 and not is_path)


def _public_name(name: str) -> str:
    return name if _is_hub_model(name) else Path(name).name
