"""Opening tokens that other programs wrote: nanoGPT, llm.c, modded-nanogpt and llama2.c."""

import hashlib
import json
import pickle
import re
from itertools import groupby, pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from parts.errors import UserError, note, quoted
from parts.inputs import refuse_lfs_pointer
from parts.shards import Shard, Source, Tokens, token_type
from parts.tokenizer import Tokenizer, load_tokenizer

_GPT2_BOUNDARY = 50256
GPT2_SIZES = (50257, 50304)  # GPT-2's vocabulary size, and that size as nanoGPT pads it
_SAMPLE_TOKENS = 2**23
# llm.c's header is 256 int32 values. It starts with a magic number, a version and the number of tokens.
_HEADER_BYTES = 1024
_MAGIC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # The magic number gives the dtype. Llama 3's ids need 32 bits.
_LLAMA2C_SHARD = re.compile(r"data\d+\.bin")
_VOCABULARY_FILES = ("*tokenizer*.json", "*.model", "*vocab*", "*.tiktoken", "*merges*", "*.pkl")


class _PlainDataOnly(pickle.Unpickler):
    """Refuses every class and function, so that loading a meta.pkl cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def open_token_folder(name: str, folder: Path, given: Tokenizer | None) -> tuple[Tokenizer, list[Source]]:
    # Open the shards. For a file without a header, the vocabulary size determines the dtype.
    paths = _find_splits(folder)
    tokenizer = given or _tokenizer_beside(folder)
    raw_dtype = token_type(tokenizer.vocab_size if tokenizer else GPT2_SIZES[0])
    shards = {split: [_open_shard(path, raw_dtype) for path in paths[split]] for split in paths}
    samples = {split: _sample(shards[split]) for split in shards}

    # Ids that are read with too narrow a dtype have a 0 in every second place.
    first_ids = shards["train"][0].map()[:4096]
    if len(first_ids) >= 16 and not first_ids[1::2].any():
        raise UserError(
            f"every second id in {folder} is 0, so they are wider than the {8 * raw_dtype.itemsize} bits that are read "
            f"for this vocabulary. Write them again with ids.astype('{raw_dtype.name}').tofile(PATH)."
        )

    # Fall back to GPT-2's tokenizer, and check that the ids fit the vocabulary.
    tokenizer = tokenizer or _gpt2_if_it_fits(folder, samples["train"])
    highest = max(sample.max() for sample in samples.values())
    if highest >= tokenizer.vocab_size:
        raise UserError(
            f"{folder} holds id {highest}, outside the vocabulary of {tokenizer.vocab_size}. Its files are damaged, "
            f"or are not of {8 * raw_dtype.itemsize}-bit ids, or another --tokenizer made them."
        )

    # Use the samples to estimate each split's bytes of text, and to fingerprint the dataset.
    piece_sizes = np.array([len(piece) for piece in tokenizer.pieces])
    splits = {}
    digest = hashlib.sha256()
    for split, sample in samples.items():
        n_tokens = sum(len(shard) for shard in shards[split])
        text_bytes = piece_sizes[sample].mean() * n_tokens
        splits[split] = Tokens(shards[split], tokenizer, text_bytes)
        file_bytes = sum(shard.size for shard in shards[split])
        digest.update(sample.tobytes() + b"%d" % file_bytes)
    return tokenizer, [Source(name, "", splits["train"], splits["val"], digest.hexdigest()[:32])]


def _find_splits(folder: Path) -> dict[str, list[Path]]:
    """Return the files of the train and val splits, by the naming scheme of whichever program wrote them."""
    files = sorted(folder.glob("*.bin"))
    if (folder / "train.bin").is_file():
        return {"train": [folder / "train.bin"], "val": [folder / "val.bin"]}
    if any(re.fullmatch(r"train_\d{5}\.bin", path.name) for path in files) and (folder / ".lock").exists():
        raise UserError(f"{folder} has no meta.json, so prepare.py did not finish. Run its command again.")

    if all(_LLAMA2C_SHARD.fullmatch(path.name) for path in files):  # llama2.c validates on its first shard.
        splits = {"train": files[1:], "val": files[:1]}
    else:  # The split is a word of the name, as in fineweb_train_000001.bin.
        splits = {}
        for split in ("train", "val"):
            splits[split] = [path for path in files if split in path.stem.split("_")]
    if not all(splits.values()):
        raise UserError(
            f"{folder} does not have both training and validation tokens. They are named train.bin and val.bin, "
            "NAME_train_N.bin and NAME_val_N.bin, or data00.bin (validation), data01.bin and so on."
        )
    others = sorted(set(files) - {*splits["train"], *splits["val"]})
    if others:
        note(f"skipped, as neither train nor val: {', '.join(path.name for path in others)}")
    return splits


def _open_shard(path: Path, raw_dtype: np.dtype) -> Shard:
    """Open a file that has llm.c's header, or else one that holds nothing but ids of `raw_dtype`."""
    if path.is_file() and path.stat().st_size >= 2 * raw_dtype.itemsize:
        refuse_lfs_pointer(path)
        header = np.fromfile(path, "<i4", 3).tolist()
        if len(header) == 3 and header[0] in _MAGIC_TYPES:
            shard = Shard(path, np.dtype(_MAGIC_TYPES[header[0]]), _HEADER_BYTES)
            count = header[2]
        else:
            shard = Shard(path, raw_dtype)
            count = len(shard)
        if count and shard.size == shard.header_bytes + count * shard.dtype.itemsize:
            return shard
    raise UserError(f"{path} is missing, empty or cut short. Run the script that prepared it again.")


def _sample(shards: list[Shard]) -> np.ndarray:
    """Return all the ids of a small split, or evenly spaced slices of a large one."""
    slices_per_shard = max(1, 64 // len(shards))
    length = _SAMPLE_TOKENS // (slices_per_shard * len(shards))
    slices = []
    for shard in shards:
        slices += [part[:length].copy() for part in np.array_split(shard.map(), slices_per_shard)]
    return np.concatenate(slices)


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
        if tokenizer.vocab_size in GPT2_SIZES:
            return None
        note(f"{folder} has no text for its ids: name their --tokenizer to get samples and bits per byte")
    return tokenizer


def read_meta_pickle(path: Path) -> Tokenizer:
    """Return a tokenizer for nanoGPT's table of characters, or one of plain numbers if there is only a vocab_size."""
    try:
        with open(path, "rb") as file:
            meta = _PlainDataOnly(file).load()
        if "itos" in meta or "stoi" in meta:
            table = meta.get("itos") or {index: character for character, index in meta["stoi"].items()}
            characters = [table[index] for index in range(len(table))]
            return load_tokenizer("char", json.dumps(characters).encode())
        return load_tokenizer("numbers", b"%d" % meta["vocab_size"])
    except Exception as error:
        raise UserError(
            f"{path} holds neither a table of characters nor a vocab_size ({error}). "
            "Name the --tokenizer that made the ids, or prepare the text with prepare.py."
        ) from None


def _gpt2_if_it_fits(folder: Path, sample: np.ndarray) -> Tokenizer:
    """Assume, as nanoGPT does, that ids without a tokenizer are GPT-2's. Refuse them if there are signs against it."""
    advice = "Name the one that made them with --tokenizer"

    # The ids are not GPT-2's if the folder has its own vocabulary, if they are too large, or if llama2.c wrote them.
    others = [path for pattern in _VOCABULARY_FILES for path in sorted(folder.glob(pattern)) if path.name != "meta.pkl"]
    if others:
        raise UserError(
            f"{folder} holds a vocabulary, so its ids are not taken for GPT-2's. "
            f"{advice}, perhaps {quoted(f'--tokenizer={others[0]}')} or --tokenizer=gpt2"
        )
    not_gpt2_error = UserError(
        f"{folder} names no tokenizer, and its ids (up to {sample.max()}) are not GPT-2's. {advice}"
    )
    if sample.max() > _GPT2_BOUNDARY or (folder / "data00.bin").exists():
        raise not_gpt2_error

    # GPT-2's own ids come back when they are decoded and encoded again.
    from extras.huggingface.files import import_tokenizer

    try:
        tokenizer = import_tokenizer("gpt2")
    except UserError as error:
        raise UserError(f"{folder} names no tokenizer, so GPT-2's is tried, but {error} {advice}") from None
    if _round_trip_agreement(tokenizer, sample[:8192].tolist()) < 0.98:  # Other tokenizers' ids score up to 0.92.
        raise not_gpt2_error
    note(f"{folder}: using GPT-2's tokenizer, which gives these ids for their text")

    # If <|endoftext|> never occurs, the data is one long text, so the tokenizer gets no boundary token.
    if _GPT2_BOUNDARY in sample:
        return tokenizer
    one_long_text = json.loads(tokenizer.blob) | {"boundary_id": None}
    return load_tokenizer(tokenizer.kind, json.dumps(one_long_text).encode())


def _round_trip_agreement(tokenizer: Tokenizer, ids: list[int]) -> float:
    """Decode and re-encode `ids`, and return the fraction of neighbouring pairs that come back.

    Another tokenizer's ids score low, because they decode to a text that this tokenizer splits in other places.
    """
    reencoded: list[int] = []
    for is_boundary, group in groupby(ids, lambda index: index == tokenizer.boundary_id):
        run = list(group)
        if is_boundary:
            reencoded += run
        else:
            reencoded += tokenizer.encode(tokenizer.decode(run)).tolist()
    pairs = set(pairwise(reencoded))
    return sum(pair in pairs for pair in pairwise(ids)) / max(1, len(ids) - 1)
