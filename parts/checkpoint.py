"""Opening a model by any of its names: a run, a .pt file, or a Hugging Face name or folder."""

import re
from pathlib import Path

import torch

from model import Transformer
from parts.assembly import build_model
from parts.checkpoint_file import Checkpoint, checkpoints_at, read_file_or_run
from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer


def open_checkpoint(name: str) -> Checkpoint:
    """A .pt file; a run folder's best.pt, else its latest.pt; or a Hugging Face model's folder or name."""
    path = Path(name).expanduser()
    if checkpoints_at(path):
        return read_file_or_run(path)
    # Only what cannot be a mistyped path is looked for on the Hub.
    has_local_parent = "/" in name and (path.parent.exists() or path.parent == Path("out"))
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.pt)", name) and not (path.exists() or has_local_parent)
    if is_hub_name or name.startswith("hf:") or (path / "config.json").is_file():
        from parts.interop.hf_import import import_model

        return import_model(name.removeprefix("hf:"))
    raise UserError(f"there is no checkpoint at {name}. Train one with train.py, or name a run folder or a .pt file.")


def load_model(name: str, device: torch.device | str = "cpu") -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    return build_model(saved["settings"], saved["model"]).to(device).eval(), load_tokenizer(**saved["tokenizer"])
