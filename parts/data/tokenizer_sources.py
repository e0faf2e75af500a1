"""Taking a tokenizer from a file, a dataset, a run or a Hugging Face model."""

import json
from collections.abc import Mapping
from pathlib import Path

from parts.data.datasets import open_dataset
from parts.data.prepared import find_dataset
from parts.errors import UserError, note
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer
from parts.tokenizers.stored import FILE_NAMES

TRAINABLE = ("bpe", "char", "lengthmax")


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


def tokenizer_of_run(name: str, saved: Mapping | None) -> Tokenizer:
    """A run that is continued has its tokenizer in its checkpoint, and no longer needs the file."""
    if saved and saved["settings"]["tokenizer"] == name:
        return load_tokenizer(**saved["tokenizer"])
    return existing_tokenizer(name)


def _import(name: str) -> Tokenizer:
    from parts.tokenizers.hf_folder import import_tokenizer

    return import_tokenizer(name)


def _read_file(path: Path) -> Tokenizer:
    kinds = {file_name: kind for kind, file_name in FILE_NAMES.items()}
    if path.suffix != ".json" or path.name in kinds:
        tokenizer = load_tokenizer(kinds.get(path.name, "sentencepiece"), path.read_bytes())
        if tokenizer.kind == "sentencepiece" and tokenizer.boundary_id is None:
            note(f"warning: {path} has no bos or eos token, so nothing will stand between documents")
        return tokenizer
    if path.name in ("tokenizer.json", "tokenizer_config.json"):  # the files beside it name the special tokens
        return _import(str(path.parent))
    try:
        table = json.loads(path.read_bytes())
        characters = {index: character for character, index in table.items() if len(character) == 1}
        in_order = [characters[index] for index in range(len(table))]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f'{path} is not a table of characters, such as {{"a": 0, "b": 1}}. '
            "A Hugging Face tokenizer's file must be named tokenizer.json."
        ) from None
    return load_tokenizer("char", json.dumps(in_order).encode())
