"""From a name to a model: a run, a .pt file of any release, another program's checkpoint, or a Hugging Face model.

A file is read onto the CPU, checked for damage, and runs no code.
"""

import errno
import io
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from model import Transformer
from parts.assembly import build_model, load_weights, model_settings, variant_names, variants_marked
from parts.data.datasets import find_dataset, open_dataset
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.interop.huggingface import import_model
from parts.interop.nanogpt import import_checkpoint
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.importing import import_tokenizer, read_tokenizer_file
from parts.tokenizers.loading import load_tokenizer, tokenizer_to_store

FORMAT = 3

# What the .metadata of a folder of shards is made of. It is a pickle, and anything else in it could run code.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


class DamagedCheckpoint(UserError):
    pass


def load_model(
    name: str, device: torch.device | str = "cpu", allow_changed_model: bool = False
) -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    return model_of(saved, allow_changed_model).to(device), load_tokenizer(**saved["tokenizer"])


def open_checkpoint(name: str) -> Checkpoint:
    """A .pt file; a run folder's best.pt, else its latest.pt; nanoGPT's or llama2.c's; or a Hugging Face model."""
    path = Path(name).expanduser()
    files = _files_at(path)
    if not files:
        return import_model(name)
    for file in files:
        try:
            saved = read_checkpoint(file)
        except DamagedCheckpoint as error:
            if theirs := import_checkpoint(file):
                return theirs
            if file == files[-1]:
                raise
            note(f"{error}; trying the run's next checkpoint")
        else:
            break
    unfinished = "; that run is unfinished" if is_unfinished(saved) else ""
    note(f"loaded {saved['file']}, from step {saved['step']:,} of {saved['settings']['max_iters']:,}{unfinished}")
    return saved


def existing_tokenizer(name: str) -> Tokenizer:
    """A tokenizer's file, or that of a dataset or of any model."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".pt":
        return read_tokenizer_file(path)
    if find_dataset(name):
        return open_dataset(name)[0]
    return load_tokenizer(**open_checkpoint(name)["tokenizer"]) if _files_at(path) else import_tokenizer(name)


def _files_at(path: Path) -> list[Path]:
    names = ["best.pt", "latest.pt"] + ([] if (path / "config.json").is_file() else ["ckpt.pt"])
    return [file for file in (path, *(path / name for name in names)) if file.is_file()]


def is_unfinished(saved: Checkpoint) -> bool:
    """Whether the run that wrote this file has steps left to take, judged by its latest.pt."""
    with suppress(OSError, UserError):
        saved = read_checkpoint(saved["file"].with_name("latest.pt"), peek=True)
    if "progress" not in saved:
        return False
    out_of_patience = 0 < saved["settings"]["patience"] <= saved["progress"]["evaluations_since_best"]
    return saved["step"] < saved["settings"]["max_iters"] and not out_of_patience


def model_of(saved: Checkpoint, allow_changed_model: bool = False, **changes: object) -> Transformer:
    """The stored model, on the CPU and ready to evaluate, without the variants that only training uses."""
    refuse_unknown_settings(saved)
    names = variant_names(saved["settings"]["variants"])
    needed = sorted(set(names) - set(variants_marked(names, "TRAINING_ONLY")))
    model, weights = build_model(saved["settings"] | changes | {"variants": needed}), saved["model"]
    if needed != names:
        weights = {name: weights[name] for name in weights.keys() & model.state_dict().keys()}
    load_weights(model, weights)
    check_probe(model, saved, allow_changed_model)
    return model.eval()


def refuse_unknown_settings(saved: Checkpoint) -> None:
    if unknown := set(saved.get("model_settings", ())) - set(model_settings(saved["settings"]["variants"])):
        raise UserError(
            f"{saved['file']} has model settings that this code does not know: {', '.join(sorted(unknown))}. "
            "Open it with the code that trained it, which the run's folder records."
        )


def check_probe(model: Transformer, saved: Checkpoint, allow_changed_model: bool) -> bool:
    """Whether `model`, holding the stored weights, answers as the code that saved them did."""
    is_same = "probe" not in saved or model.answers_probe(saved["probe"])
    if not (is_same or allow_changed_model):
        raise UserError(
            f"the model has changed: this code computes other logits from {saved['file']} than the code that saved "
            "it. Copy model.py and any variants back from the run's code/STEP/, or add --allow_changed_model to use "
            "the old weights in the new model. A new run needs another --out_dir."
        )
    return is_same


def read_checkpoint(path: Path, peek: bool = False, mapped: bool = False) -> Checkpoint:
    """With `peek`, the large tensors are left out. `mapped` ones are checked, and read only when used."""
    while True:
        modified = path.stat().st_mtime_ns
        try:
            saved = _load(path, checked=not peek, mapped=peek or mapped)
            if not isinstance(saved, dict) or not saved.keys() >= {"format", "step", "model", "settings", "tokenizer"}:
                raise DamagedCheckpoint(f"{path} is damaged, or is not a wrenlm checkpoint")
            saved = upgrade(saved | {"file": path})
            if "probe" in saved:  # Windows cannot replace a file while any of it is mapped
                saved["probe"] = saved["probe"].clone()
            if peek:
                return saved | {"model": None, "optimizer": None}
            return _with_shards(saved) if "shards" in saved else saved
        except DamagedCheckpoint:
            if path.stat().st_mtime_ns == modified:  # or a run has saved again meanwhile, and removed those shards
                raise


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


def upgrade(saved: Checkpoint) -> Checkpoint:
    """A checkpoint of any release, as this one would have written it. No other code knows of older formats."""
    if saved["format"] > FORMAT:
        raise UserError(f"{saved['file']} has format {saved['format']}, newer than this code's. Update wrenlm.")
    if saved["format"] == FORMAT:
        return saved
    settings, data = saved["settings"], saved.get("data", {})
    saved.setdefault("model_settings", list(takewhile(lambda key: key != "variants", settings)))
    source = saved.setdefault("source", None) or {}
    has_base_context = source and "classic" not in variant_names(settings["variants"])  # whose positions were cut
    settings["max_context"] = source["block_size"] if has_base_context else settings["block_size"]
    if "lora" in variant_names(settings["variants"]):
        settings["chat_tokens"] = []
    if "speedrun" in variant_names(settings["variants"]):
        settings["copying"] = False
    tokenizer = load_tokenizer(**saved["tokenizer"])
    saved["tokenizer"] = tokenizer_to_store(tokenizer, tokenizer, data.setdefault("conversations", False)).state()
    if progress := saved.get("progress"):
        saved["optimizer"] = {"state": saved["optimizer"], "param_groups": []}
        progress["scored_tokens"] = progress["tokens"]
        if data["conversations"]:
            rows = saved["step"] * settings["batch_size"] * settings["gradient_accumulation_steps"]
            progress["tokens"] = rows * settings["block_size"]
    if len(data.get("places", ())) > 1 and data.get("whole_files", True):  # streams were dealt out in another way
        new_pass = [[max(place[0] for place in column) + 1, 0, 0, 0] for column in zip(*data["places"], strict=True)]
        data["places"] = [new_pass] * len(data["places"])
    return saved | {"format": FORMAT}


def checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


def _with_shards(saved: Checkpoint) -> Checkpoint:
    """With the weights from the folder of shards, and for each tensor of the optimizer a function that reads it."""
    folder = saved["file"].parent / saved["shards"]
    try:
        for name, expected in saved["checksums"].items():
            if checksum(folder / name) != expected:
                raise DamagedCheckpoint(f"{saved['file']} needs {folder / name}, which is damaged")
        for name, read in _tensors_in(folder).items():
            part, _, key = name.partition("/")
            if part == "model":
                saved["model"][key] = read()
            else:
                index, _, key = key.partition("/")
                saved["optimizer"]["state"].setdefault(int(index), {})[key] = read
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{saved['file']} needs {error.filename}, which is missing") from None
    saved["model"] |= {name: saved["model"][twin] for name, twin in saved["tied"].items()}
    return saved


def _tensors_in(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """As torch.distributed.checkpoint stores them: each process's rows of a tensor, somewhere in one of the files."""
    with open(folder / ".metadata", "rb") as file:
        metadata = _MetadataOnly(file).load()
    places = defaultdict(list)
    for index, place in metadata.storage_data.items():
        places[index.fqn].append((tuple(index.offset), Path(place.relative_path).name, place.offset, place.length))

    def read(name: str) -> Tensor:
        parts = []
        for _, file_name, offset, length in sorted(places[name]):
            with open(folder / file_name, "rb") as file:
                file.seek(offset)
                parts.append(torch.load(io.BytesIO(file.read(length)), map_location="cpu", weights_only=True))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    return {name: partial(read, name) for name in places}


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise UserError(f"a sharded checkpoint asks for {module}.{name}, which is no part of one. It is not read.")
        return super().find_class(module, name)
