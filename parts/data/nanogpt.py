"""Opening a data folder made for nanoGPT: train.bin, val.bin, and meta.pkl unless they hold GPT-2 tokens."""

import hashlib
import json
import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from parts.data.shards import Source, Tokens
from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.characters import Characters

_GPT2, _GPT2_BOUNDARY = "openai-community/gpt2", 50256
_SAMPLE_TOKENS = 2**23


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def open_nanogpt(name: str, folder: Path) -> tuple[Tokenizer, list[Source]]:
    paths = {split: folder / f"{split}.bin" for split in ("train", "val")}
    for path in paths.values():
        if not path.is_file() or path.stat().st_size % 2 or path.stat().st_size < 4:
            raise UserError(f"{path} is missing, empty or cut short. Run the script that prepared it again.")
    samples = {split: _sample(path) for split, path in paths.items()}
    if (folder / "meta.pkl").is_file():
        tokenizer = _read_characters(folder / "meta.pkl")
    else:
        from parts.tokenizers.hf_folder import import_tokenizer
        from parts.tokenizers.huggingface import HuggingFaceTokenizer

        tokenizer = import_tokenizer(_GPT2)
        if _GPT2_BOUNDARY not in samples["train"]:  # one long text
            tokenizer = HuggingFaceTokenizer(json.dumps(json.loads(tokenizer.blob) | {"boundary_id": None}).encode())
    lengths = np.array([len(piece) for piece in tokenizer.pieces])
    sizes = {s: lengths.take(samples[s], mode="clip").mean() * (path.stat().st_size // 2) for s, path in paths.items()}
    content = b"".join(samples[split].tobytes() + b"%d" % path.stat().st_size for split, path in paths.items())
    train, val = (Tokens([path], tokenizer) for path in paths.values())
    return tokenizer, [Source(name, "", train, val, sizes, hashlib.sha256(content).hexdigest()[:32])]


def _sample(path: Path) -> np.ndarray:
    """All of a small file, and 64 evenly spread stretches of a large one."""
    tokens = np.memmap(path, "<u2", "r")
    return np.concatenate([part[: _SAMPLE_TOKENS // 64] for part in np.array_split(tokens, 64)])


def _read_characters(path: Path) -> Tokenizer:
    try:
        with open(path, "rb") as file:
            meta = _PlainDataOnly(file).load()
        table = meta.get("itos") or {index: character for character, index in meta["stoi"].items()}
        return Characters(json.dumps([table[index] for index in range(len(table))]).encode())
    except Exception as error:
        raise UserError(f"{path} is not a table of characters ({error}). Prepare the text with prepare.py.") from None
