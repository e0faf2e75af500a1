"""Opening checkpoints: onto the CPU, checked for damage, and without running any code in them."""

import errno
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from model import Transformer
from parts.assembly import build_model
from parts.errors import UserError, note
from parts.tokenizer import Tokenizer, load_tokenizer

FORMAT = 1
Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    pass


def read_checkpoint(path: Path, peek: bool = False) -> Checkpoint:
    """With `peek`, the tensors are neither read nor checked."""
    with open(path, "rb") as file:  # a file that may not be read is not thereby damaged
        try:
            intact = peek or zipfile.ZipFile(file).testzip() is None  # torch.load ignores the checksums
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=peek) if intact else None
        except Exception as error:
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            if isinstance(error, OSError) and error.errno in (
                errno.EIO,
                errno.ESTALE,
            ):  # the disk's fault, perhaps briefly
                raise
            if peek:  # some file systems cannot map files
                return read_checkpoint(path)
            saved = None
    if isinstance(saved, dict) and isinstance(saved.get("format"), int):
        if saved["format"] > FORMAT:
            raise UserError(f"{path} has format {saved['format']}, newer than this code's {FORMAT}. Update wrenlm.")
        if saved.keys() >= {"step", "model", "settings", "tokenizer"}:
            return saved
    raise DamagedCheckpoint(f"{path} is damaged, or is not a wrenlm checkpoint")


def open_checkpoint(name: str) -> Checkpoint:
    """A .pt file; a run folder's best.pt, else its latest.pt; or a Hugging Face model's folder or name."""
    path = Path(name).expanduser()
    files = [path] if path.is_file() else [f for f in (path / "best.pt", path / "latest.pt") if f.is_file()]
    for file in files:
        try:
            return read_checkpoint(file)
        except DamagedCheckpoint as error:
            if file == files[-1]:
                raise
            note(f"{error}; using {files[-1]}")
    # Only what cannot be a mistyped path is looked for on the Hub.
    has_local_parent = "/" in name and (path.parent.exists() or path.parent == Path("out"))
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.pt)", name) and not (path.exists() or has_local_parent)
    if is_hub_name or name.startswith("hf:") or (path / "config.json").is_file():
        from parts.hf_import import import_model

        return import_model(name.removeprefix("hf:"))
    raise UserError(f"there is no checkpoint at {name}. Train one with train.py, or name a run folder or a .pt file.")


def load_model(name: str, device: torch.device | str = "cpu") -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    return build_model(saved["settings"], saved["model"]).to(device).eval(), load_tokenizer(**saved["tokenizer"])
