"""Opening tokens that other programs wrote: nanoGPT, llm.c, modded-nanogpt and llama2.c."""

import hashlib
import json
import pickle
import re
import shlex
from pathlib import Path
from typing import NoReturn

import numpy as np

from parts.data.shards import Shard, Source, Tokens
from parts.errors import UserError, note
from parts.text.documents import excerpt
from parts.text.files import refuse_lfs_pointer
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.characters import Characters
from parts.tokenizers.loading import load_tokenizer

_GPT2, _GPT2_BOUNDARY = "openai-community/gpt2", 50256
_GPT2_SIZES = (50257, 50304)  # as it is, and as nanoGPT pads it
_SAMPLE_TOKENS = 2**23
# llm.c's header is 256 int32: a magic number, a version and the count of tokens. The second is for Llama 3's ids.
_HEADER_BYTES = 1024
_MAGIC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLAMA2C_SHARD = re.compile(r"data\d+\.bin")


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def open_token_folder(name: str, folder: Path, given: Tokenizer | None) -> tuple[Tokenizer, list[Source]]:
    paths = _find_splits(folder)
    bare_type = _guess_type(paths["train"][0])
    shards = {split: [_open_shard(path, bare_type) for path in paths[split]] for split in paths}
    samples = {split: _sample(shards[split]) for split in shards}
    tokenizer = given or _tokenizer_beside(folder) or _assume_gpt2(folder, samples["train"])
    highest = max(sample.max() for sample in samples.values())
    if highest >= tokenizer.vocab_size:
        raise UserError(
            f"{folder} holds id {highest}, outside the vocabulary of {tokenizer.vocab_size}. Its files are damaged, "
            "or are not of 16-, 32- or 64-bit ids, or another --tokenizer made them."
        )
    piece_sizes = np.array([len(piece) for piece in tokenizer.pieces])
    splits, digest = {}, hashlib.sha256()
    for split, sample in samples.items():
        splits[split] = Tokens(shards[split], tokenizer, piece_sizes[sample].mean() * sum(map(len, shards[split])))
        digest.update(sample.tobytes() + b"%d" % sum(shard.size for shard in shards[split]))
    return tokenizer, [Source(name, "", splits["train"], splits["val"], digest.hexdigest()[:32])]


def _find_splits(folder: Path) -> dict[str, list[Path]]:
    files = sorted(folder.glob("*.bin"))
    if (folder / "train.bin").is_file():
        return {"train": [folder / "train.bin"], "val": [folder / "val.bin"]}
    if any(re.fullmatch(r"train_\d{5}\.bin", path.name) for path in files) and (folder / ".lock").exists():
        raise UserError(f"{folder} has no meta.json, so prepare.py did not finish. Run its command again.")
    if all(_LLAMA2C_SHARD.fullmatch(path.name) for path in files):  # llama2.c validates on its first shard
        splits = {"train": files[1:], "val": files[:1]}
    else:  # as in fineweb_train_000001.bin
        splits = {split: [path for path in files if split in path.stem.split("_")] for split in ("train", "val")}
    if not all(splits.values()):
        raise UserError(
            f"{folder} does not have both training and validation tokens. They are named train.bin and val.bin, "
            "NAME_train_N.bin and NAME_val_N.bin, or data00.bin (validation), data01.bin and so on."
        )
    if others := sorted(set(files) - {*splits["train"], *splits["val"]}):
        note(f"skipped, as neither train nor val: {', '.join(path.name for path in others)}")
    return splits


def _guess_type(path: Path) -> np.dtype:
    """Read in 16 bits, wider ids show as an id and then upper halves that are zero, or nearly so."""
    halves = np.fromfile(path, "<u2", 2**16)
    if len(halves) < 16:
        return np.dtype("<u2")
    lower, upper = halves[0::2], halves[1::2]
    if upper.max() == 0 or (upper.max() < 16 and lower.max() >= 4096):
        return np.dtype("<u4" if lower[1::2].any() else "<u8")
    return np.dtype("<u2")


def _open_shard(path: Path, bare_type: np.dtype) -> Shard:
    if path.is_file() and path.stat().st_size >= 2 * bare_type.itemsize:
        refuse_lfs_pointer(path)
        header = np.fromfile(path, "<i4", 3).tolist()
        if len(header) == 3 and header[0] in _MAGIC_TYPES:
            shard, count = Shard(path, np.dtype(_MAGIC_TYPES[header[0]]), _HEADER_BYTES), header[2]
        else:
            shard = Shard(path, bare_type)
            count = len(shard)
        if count and shard.size == shard.header_bytes + count * shard.dtype.itemsize:
            return shard
    raise UserError(f"{path} is missing, empty or cut short. Run the script that prepared it again.")


def _sample(shards: list[Shard]) -> np.ndarray:
    """All of a small split, and evenly spread stretches of a large one."""
    count = max(1, 64 // len(shards))
    length = _SAMPLE_TOKENS // (count * len(shards))
    stretches = [part[:length].copy() for shard in shards for part in np.array_split(shard.map(), count)]
    return np.concatenate(stretches)


def _tokenizer_beside(folder: Path) -> Tokenizer | None:
    """llama2.c keeps tok4096.model beside the folder tok4096, and nanoGPT keeps meta.pkl in the folder."""
    model = folder.absolute().with_name(f"{folder.absolute().name}.model")
    if model.is_file():
        note(f"{folder}: using the tokenizer {model}")
        return load_tokenizer("sentencepiece", model.read_bytes())
    if not (folder / "meta.pkl").is_file():
        return None
    tokenizer = read_meta_pickle(folder / "meta.pkl")
    if tokenizer.kind == "numbers":
        if tokenizer.vocab_size in _GPT2_SIZES:
            return None
        note(f"{folder} has no text for its ids: name their --tokenizer to get samples and bits per byte")
    return tokenizer


def read_meta_pickle(path: Path) -> Tokenizer:
    """nanoGPT's table of characters; or bare numbers, where the file gives only the size of the vocabulary."""
    try:
        with open(path, "rb") as file:
            meta = _PlainDataOnly(file).load()
        if "itos" in meta or "stoi" in meta:
            table = meta.get("itos") or {index: character for character, index in meta["stoi"].items()}
            return Characters(json.dumps([table[index] for index in range(len(table))]).encode())
        return load_tokenizer("numbers", b"%d" % meta["vocab_size"])
    except Exception as error:
        raise UserError(
            f"{path} holds neither a table of characters nor a vocab_size ({error}). "
            "Name the --tokenizer that made the ids, or prepare the text with prepare.py."
        ) from None


def _assume_gpt2(folder: Path, sample: np.ndarray) -> Tokenizer:
    from parts.tokenizers.importing import import_tokenizer

    way_out = "name the one that made them with --tokenizer"
    for path in (folder / "tokenizer.json", folder / "tokenizer.model", folder / "vocab.json"):
        if path.is_file():
            way_out += f", perhaps --tokenizer={shlex.quote(str(path))}"
            break
    if sample.max() > _GPT2_BOUNDARY or (folder / "data00.bin").exists():
        raise UserError(f"{folder} names no tokenizer, and its ids (up to {sample.max()}) are not GPT-2's: {way_out}")
    try:
        tokenizer = import_tokenizer(_GPT2)
    except UserError as error:
        raise UserError(f"{folder} names no tokenizer, so GPT-2's is assumed, but {error} Or {way_out}") from None
    note(
        f"{folder} names no tokenizer, so its ids (up to {sample.max()}) are taken for GPT-2's. They then read "
        f"{excerpt(tokenizer.decode(sample[:60].tolist()))}. If that is not your text, {way_out}"
    )
    if _GPT2_BOUNDARY in sample:
        return tokenizer
    one_long_text = json.loads(tokenizer.blob) | {"boundary_id": None}
    return load_tokenizer(tokenizer.kind, json.dumps(one_long_text).encode())
