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
GPT2_SIZES = (50257, 50304)  # as it is, and as nanoGPT pads it
_SAMPLE_TOKENS = 2**23
# llm.c's header is 256 int32: a magic number, a version and the count of tokens. The second is for Llama 3's ids.
_HEADER_BYTES = 1024
_MAGIC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLAMA2C_SHARD = re.compile(r"data\d+\.bin")
_VOCABULARIES = ("*tokenizer*.json", "*.model", "*vocab*", "*.tiktoken", "*merges*", "*.pkl")


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def open_token_folder(name: str, folder: Path, given: Tokenizer | None) -> tuple[Tokenizer, list[Source]]:
    paths = _find_splits(folder)
    tokenizer = given or _tokenizer_beside(folder)
    bare_type = token_type(tokenizer.vocab_size if tokenizer else GPT2_SIZES[0])
    shards = {split: [_open_shard(path, bare_type) for path in paths[split]] for split in paths}
    samples = {split: _sample(shards[split]) for split in shards}
    first_ids = shards["train"][0].map()[:4096]
    if len(first_ids) >= 16 and not first_ids[1::2].any():
        raise UserError(
            f"every second id in {folder} is 0, so they are wider than the {8 * bare_type.itemsize} bits that are read "
            f"for this vocabulary. Write them again with ids.astype('{bare_type.name}').tofile(PATH)."
        )
    tokenizer = tokenizer or _gpt2_if_it_fits(folder, samples["train"])
    highest = max(sample.max() for sample in samples.values())
    if highest >= tokenizer.vocab_size:
        raise UserError(
            f"{folder} holds id {highest}, outside the vocabulary of {tokenizer.vocab_size}. Its files are damaged, "
            f"or are not of {8 * bare_type.itemsize}-bit ids, or another --tokenizer made them."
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
        if tokenizer.vocab_size in GPT2_SIZES:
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
            return load_tokenizer("char", json.dumps([table[index] for index in range(len(table))]).encode())
        return load_tokenizer("numbers", b"%d" % meta["vocab_size"])
    except Exception as error:
        raise UserError(
            f"{path} holds neither a table of characters nor a vocab_size ({error}). "
            "Name the --tokenizer that made the ids, or prepare the text with prepare.py."
        ) from None


def _gpt2_if_it_fits(folder: Path, sample: np.ndarray) -> Tokenizer:
    """nanoGPT's convention for ids that come without a tokenizer."""
    way_out = "Name the one that made them with --tokenizer"
    others = [path for pattern in _VOCABULARIES for path in sorted(folder.glob(pattern)) if path.name != "meta.pkl"]
    if others:
        raise UserError(
            f"{folder} holds a vocabulary, so its ids are not taken for GPT-2's. "
            f"{way_out}, perhaps {quoted(f'--tokenizer={others[0]}')} or --tokenizer=gpt2"
        )
    not_gpt2s = UserError(f"{folder} names no tokenizer, and its ids (up to {sample.max()}) are not GPT-2's. {way_out}")
    if sample.max() > _GPT2_BOUNDARY or (folder / "data00.bin").exists():
        raise not_gpt2s
    from extras.huggingface.files import import_tokenizer

    try:
        tokenizer = import_tokenizer("gpt2")
    except UserError as error:
        raise UserError(f"{folder} names no tokenizer, so GPT-2's is tried, but {error} {way_out}") from None
    if _share_that_encodes_back(tokenizer, sample[:8192].tolist()) < 0.98:  # others' ids give up to 0.92
        raise not_gpt2s
    note(f"{folder}: using GPT-2's tokenizer, which gives these ids for their text")
    if _GPT2_BOUNDARY in sample:
        return tokenizer
    one_long_text = json.loads(tokenizer.blob) | {"boundary_id": None}
    return load_tokenizer(tokenizer.kind, json.dumps(one_long_text).encode())


def _share_that_encodes_back(tokenizer: Tokenizer, ids: list[int]) -> float:
    """Of the pairs of neighbours. Another tokenizer's ids spell a text that this one would cut in other places."""
    again: list[int] = []
    for is_boundary, group in groupby(ids, lambda index: index == tokenizer.boundary_id):
        run = list(group)
        again += run if is_boundary else tokenizer.encode(tokenizer.decode(run)).tolist()
    pairs = set(pairwise(again))
    return sum(pair in pairs for pair in pairwise(ids)) / max(1, len(ids) - 1)
