"""Taking a tokenizer from a file, a dataset, a run or a Hugging Face model."""

import json
from pathlib import Path

from parts.data.datasets import find_dataset, open_dataset
from parts.errors import UserError, note
from parts.tokenizers.base import FILE_NAMES, Tokenizer
from parts.tokenizers.loading import load_tokenizer

TRAINABLE = ("bpe", "char", "lengthmax")
_HUGGING_FACE_FILES = ("tokenizer.json", "tokenizer_config.json")


def existing_tokenizer(name: str) -> Tokenizer:
    """A tokenizer's file, a dataset, a run or checkpoint, or a Hugging Face folder or name."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".pt":
        tokenizer = _read_file(path)
    elif find_dataset(name):
        tokenizer = open_dataset(name)[0]
    elif path.is_file() or (path / "latest.pt").is_file() or (path / "best.pt").is_file():
        from parts.checkpoint_file import read_file_or_run

        tokenizer = load_tokenizer(**read_file_or_run(path)["tokenizer"])
    elif path.suffix in (".model", ".pt", ".json") or (not path.exists() and name.count("/") > 1):
        raise UserError(f"there is no tokenizer at {name}. Check the path, or use one of: {', '.join(TRAINABLE)}")
    else:
        tokenizer = _import(name.removeprefix("hf:"))
    awkward = "  a\n\n\tb  \ufb01 \U0001f426"
    if tokenizer.kind not in ("char", "numbers") and tokenizer.decode(tokenizer.encode(awkward)) != awkward:
        note(f"warning: {name} does not give back all text exactly (spaces, newlines or rare characters)")
    return tokenizer


def _import(name: str) -> Tokenizer:
    from parts.tokenizers.hf_folder import import_tokenizer

    return import_tokenizer(name)


def _read_file(path: Path) -> Tokenizer:
    if path.name in _HUGGING_FACE_FILES:  # the files beside it name the boundary
        return _import(str(path.parent))
    for kind, file_name in FILE_NAMES.items():
        if path.name == file_name:
            return load_tokenizer(kind, path.read_bytes())
    if path.suffix != ".json":
        return load_tokenizer("sentencepiece", path.read_bytes())
    try:  # a table such as {"a": 0, "b": 1}
        characters = {index: character for character, index in json.loads(path.read_bytes()).items()}
        return load_tokenizer("char", json.dumps([characters[index] for index in range(len(characters))]).encode())
    except (UserError, ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f"{path} is not a table from single characters to ids. "
            "A Hugging Face tokenizer is read from a folder in which it is named tokenizer.json."
        ) from None
