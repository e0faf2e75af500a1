"""Reading a checkpoint's file: onto the CPU, checked for damage, and without running any code in it."""

import errno
import zipfile
from pathlib import Path
from typing import Any

import torch

from parts.errors import UserError, note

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


def checkpoints_at(path: Path) -> list[Path]:
    """The file itself, or a run folder's best.pt and latest.pt."""
    return [file for file in (path, path / "best.pt", path / "latest.pt") if file.is_file()]


def read_file_or_run(path: Path) -> Checkpoint:
    """The first intact one of `checkpoints_at(path)`."""
    *preferred, last = checkpoints_at(path)
    for file in preferred:
        try:
            return read_checkpoint(file)
        except DamagedCheckpoint as error:
            note(f"{error}; using {last}")
    return read_checkpoint(last)
