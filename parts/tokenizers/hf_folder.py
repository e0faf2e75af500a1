"""Fetching a Hugging Face model's files, and reading the tokenizer among them."""

import json
from pathlib import Path
from typing import Any

from parts.errors import UserError, import_extra
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer


def model_folder(name: str, patterns: list[str]) -> Path:
    """`name` if it is a folder, and otherwise a download of these files of the Hub's model."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    hub = import_extra("huggingface_hub", "downloading a model")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
        raise UserError(
            f"there is no file or folder {name}, and it cannot be fetched from Hugging Face ({reason}). "
            "Check the name and the connection."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Get the model again.") from None


def import_tokenizer(name: str) -> Tokenizer:
    folder = model_folder(name, ["config.json", "tokenizer.json", "tokenizer.model", "wrenlm_tokenizer.json"])
    if own := read_json(folder / "wrenlm_tokenizer.json"):  # left by export.py
        return load_tokenizer(own["kind"], own["blob"].encode())
    if (folder / "tokenizer.model").is_file():
        return load_tokenizer("sentencepiece", (folder / "tokenizer.model").read_bytes())
    if not (definition := read_json(folder / "tokenizer.json")):
        raise UserError(f"{name} has neither tokenizer.json nor tokenizer.model. Save its tokenizer there.")
    config = read_json(folder / "config.json")
    start, end = config.get("bos_token_id"), config.get("eos_token_id")
    end = end[0] if isinstance(end, list) else end
    wrapped = {"definition": definition, "boundary_id": end if start is None else start, "end_id": end}
    return load_tokenizer("huggingface", json.dumps(wrapped).encode())
