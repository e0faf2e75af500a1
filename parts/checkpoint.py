"""Opening a model by any of its names: a run, a .pt file, or a Hugging Face name or folder."""

import errno
import re
import zipfile
import zlib
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

from model import Transformer
from parts.assembly import build_model, model_settings
from parts.data.datasets import find_dataset, open_dataset
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.importing import import_tokenizer, read_tokenizer_file
from parts.tokenizers.loading import load_tokenizer
from parts.tokenizers.training import TRAINABLE


def load_model(name: str, device: torch.device | str = "cpu") -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    return model_of(saved).to(device), load_tokenizer(**saved["tokenizer"])


def open_checkpoint(name: str) -> Checkpoint:
    """A .pt file; a run folder's best.pt, else its latest.pt; nanoGPT's or llama2.c's; or a Hugging Face model."""
    path = Path(name).expanduser()
    if checkpoints_at(path):
        try:
            saved = read_file_or_run(path)
        except DamagedCheckpoint as error:
            return _open_other_programs(path, otherwise=error)
        if "shards" in saved:
            from parts.sharding import gather_tensors

            gather_tensors(saved, ("model",))
        steps = saved["settings"].get("max_iters")
        unfinished = "; that run is unfinished" if is_unfinished(saved) else ""
        note(f"loaded {saved['file']}, from step {saved['step']:,}{f' of {steps:,}' if steps else ''}{unfinished}")
        return saved
    if (path / "ckpt.pt").is_file() and not (path / "config.json").is_file():
        return _open_other_programs(path, UserError(f"{path / 'ckpt.pt'} is damaged, or not nanoGPT's or llama2.c's"))
    # Only what cannot be a mistyped path is looked for on the Hub.
    has_local_parent = "/" in name and (path.parent.exists() or path.parent == Path("out"))
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.pt)", name) and not (path.exists() or has_local_parent)
    if is_hub_name or name.startswith("hf:") or (path / "config.json").is_file():
        from parts.interop.huggingface import import_model

        saved = import_model(name.removeprefix("hf:"))
        note(f"loaded the Hugging Face model {name}")
        return saved
    raise UserError(f"there is no checkpoint at {name}. Train one with train.py, or name a run folder or a .pt file.")


def _open_other_programs(path: Path, otherwise: UserError) -> Checkpoint:
    from parts.interop.nanogpt import import_checkpoint

    if saved := import_checkpoint(path):
        return saved
    raise otherwise


def model_of(saved: Checkpoint) -> Transformer:
    """The stored model, on the CPU and ready to evaluate, with a warning if this code computes something else."""
    refuse_unknown_settings(saved)
    model = build_model(saved["settings"], saved["model"]).eval()
    check_probe(model, saved)
    return model


def refuse_unknown_settings(saved: Checkpoint) -> None:
    # The first release did not list the model's settings, but stored them ahead of "variants".
    stored = saved.get("model_settings") or takewhile(lambda key: key != "variants", saved["settings"])
    if "file" in saved and (unknown := set(stored) - set(model_settings(saved["settings"].get("variants", "")))):
        raise UserError(
            f"{saved['file']} has model settings that this code does not know: {', '.join(sorted(unknown))}. "
            "Open it with the code that trained it, which the run's folder records."
        )


def check_probe(model: Transformer, saved: Checkpoint) -> bool:
    """Whether `model`, holding the stored weights, answers as the code that saved them did."""
    same = "probe" not in saved or model.answers_probe(saved["probe"])
    if not same:
        note(
            f"WARNING: THE MODEL HAS CHANGED. This code computes other logits from {saved['file']} than the code "
            "that saved it, so results are not that run's. Compare model.py and the variants with the run's code/."
        )
    return same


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


def existing_tokenizer(name: str) -> Tokenizer:
    """A tokenizer's file, a dataset, a run or checkpoint, or a Hugging Face folder or name."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".pt":
        tokenizer = read_tokenizer_file(path)
    elif find_dataset(name):
        tokenizer = open_dataset(name)[0]
    elif path.is_file() or (path / "latest.pt").is_file() or (path / "best.pt").is_file():
        tokenizer = load_tokenizer(**read_file_or_run(path)["tokenizer"])
    elif path.suffix in (".model", ".pt", ".json") or (not path.exists() and name.count("/") > 1):
        raise UserError(f"there is no tokenizer at {name}. Check the path, or use one of: {', '.join(TRAINABLE)}")
    else:
        tokenizer = import_tokenizer(name.removeprefix("hf:"))
    awkward = "  a\n\n\tb  \ufb01 \U0001f426"
    if tokenizer.kind not in ("char", "numbers") and tokenizer.decode(tokenizer.encode(awkward)) != awkward:
        note(f"warning: {name} does not give back all text exactly (spaces, newlines or rare characters)")
    return tokenizer


def tokenizer_of_run(name: str, saved: Checkpoint | None) -> Tokenizer:
    """A run that is continued has its tokenizer in its checkpoint, and no longer needs the file."""
    if saved and saved["settings"]["tokenizer"] == name:
        return load_tokenizer(**saved["tokenizer"])
    return existing_tokenizer(name)
