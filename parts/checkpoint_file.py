"""Reading a checkpoint's file: onto the CPU, checked for damage, and without running any code in it."""

import errno
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import torch

from parts.errors import UserError, note
from parts.files import Checkpoint

FORMAT = 2  # the newest that this code reads


class DamagedCheckpoint(UserError):
    pass


def read_checkpoint(path: Path, peek: bool = False, mapped: bool = False) -> Checkpoint:
    """With `peek`, the tensors are neither read nor checked. `mapped` ones are checked, and read only when used."""
    saved = _load(path, not peek, peek or mapped)
    if isinstance(saved, dict) and isinstance(saved.get("format"), int):
        if saved["format"] > FORMAT:
            raise UserError(f"{path} has format {saved['format']}, newer than this code's {FORMAT}. Update wrenlm.")
        if saved.keys() >= {"step", "model", "settings", "tokenizer"}:
            for name, expected in {} if peek else saved.get("checksums", {}).items():  # of a sharded checkpoint
                if not (shard := path.parent / saved["shards"] / name).is_file() or checksum(shard) != expected:
                    raise DamagedCheckpoint(f"{path} needs {shard}, which is damaged or missing")
            return saved | {"file": path}
    raise DamagedCheckpoint(f"{path} is damaged, or is not a wrenlm checkpoint")


def checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


def _load(path: Path, checked: bool, mapped: bool) -> object:
    """None if the file is damaged."""
    with open(path, "rb") as file:  # a file that may not be read is not thereby damaged
        try:
            if checked and zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
                return None
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except Exception as error:
            is_the_disks_fault = isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)
            if is_the_disks_fault or isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            return _load(path, checked, False) if mapped else None  # some file systems cannot map files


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


def is_unfinished(saved: Checkpoint) -> bool:
    """Whether the run that wrote this file has steps left to take, judged by its latest.pt."""
    with suppress(OSError, UserError):
        saved = read_checkpoint(saved["file"].with_name("latest.pt"), peek=True)
    if "progress" not in saved:
        return False
    out_of_patience = 0 < saved["settings"]["patience"] <= saved["progress"]["evaluations_since_best"]
    return saved["step"] < saved["settings"]["max_iters"] and not out_of_patience
