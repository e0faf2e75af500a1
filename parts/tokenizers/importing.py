"""Fetching a Hugging Face model's files, and reading the tokenizer among them."""

import json
import re
from pathlib import Path
from typing import Any

from parts.errors import UserError, import_extra, note
from parts.tokenizers.base import Imported, Tokenizer
from parts.tokenizers.loading import FILE_NAMES, load_tokenizer
from parts.tokenizers.sentencepiece import IMPORTED_MARK

Json = dict[str, Any]  # a file of somebody else's, which may hold anything
_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
_FILES += ["tokenizer.json", "tokenizer.model", "chat_template.jinja", "wrenlm_tokenizer.json"]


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


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Get the model again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Get the model again.")
    return content


def import_tokenizer(name: str) -> Tokenizer:
    folder = model_folder(name, _FILES)
    if own := read_json(folder / "wrenlm_tokenizer.json"):  # left by export.py
        return load_tokenizer(own["kind"], own["blob"].encode())
    definition = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    template = _read_template(folder, settings)

    bare = _read_vocabulary(folder, definition, template)
    imported = _read_special_ids(folder, settings, bare)
    imported["prefix_rule"] = _prefix_rule(settings, definition)
    boundary = bare.boundary_id if bare.kind == "sentencepiece" else _read_boundary(folder, settings, bare)
    if template and boundary is not None and boundary == bare.special_ids.get("<|im_start|>"):
        imported["start_id"] = boundary  # called bos, but it opens a turn and not a document
        boundary = bare.special_ids.get("<|endoftext|>", next(iter(imported["end_ids"]), None))
    if boundary is None:
        note(
            f"warning: {name} names no bos or eos token, so nothing will stand between documents. "
            'To choose one, put {"eos_token": "ITS NAME"} in tokenizer_config.json.'
        )

    bare.boundary_id, bare.end_ids = boundary, imported["end_ids"]
    if template:
        from parts.tokenizers.chat import simple_template

        if template != simple_template(bare):  # which would be ours, back from export.py
            imported["chat_template"] = template
    if bare.kind == "sentencepiece":
        return load_tokenizer("sentencepiece", bare.blob + _protobuf_field(imported))
    wrapped = {"definition": definition, "boundary_id": boundary, "end_id": bare.end_id, "imported": imported}
    return load_tokenizer("huggingface", json.dumps(wrapped).encode())


def _read_template(folder: Path, settings: Json) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _read_vocabulary(folder: Path, definition: Json, template: str | None) -> Tokenizer:
    """tokenizer.model comes first, as more formats can export it, unless the template needs tokens that it lacks."""
    if (folder / "tokenizer.model").is_file():
        tokenizer = load_tokenizer("sentencepiece", (folder / "tokenizer.model").read_bytes())
        lacking = [token for token in definition.get("added_tokens") or [] if token["id"] >= tokenizer.vocab_size]
        if not any(token["content"] in (template or "") for token in lacking):
            return tokenizer
    if not definition:
        raise UserError(f"{folder} has neither tokenizer.json nor tokenizer.model. Save its tokenizer there.")
    wrapped = {"definition": definition, "boundary_id": None, "end_id": None}
    return load_tokenizer("huggingface", json.dumps(wrapped).encode())


def _ids_of(role: str, file: Json, tokenizer: Tokenizer) -> list[int]:
    """The ids that a file gives to bos, eos or pad: as a number, a list of numbers or a name."""
    given = file.get(f"{role}_token_id")
    if name := file.get(f"{role}_token"):
        given = tokenizer.special_ids.get(name["content"] if isinstance(name, dict) else name)
    ids = given if isinstance(given, list) else [given]
    return [index for index in ids if isinstance(index, int) and 0 <= index < tokenizer.vocab_size]


def _read_boundary(folder: Path, settings: Json, tokenizer: Tokenizer) -> int | None:
    for file in (read_json(folder / "config.json"), settings):
        if ids := _ids_of("bos", file, tokenizer) + _ids_of("eos", file, tokenizer):
            return ids[0]
    return None


def _read_special_ids(folder: Path, settings: Json, tokenizer: Tokenizer) -> Imported:
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    ends = [index for file in (settings, config, generation) for index in _ids_of("eos", file, tokenizer)]
    pads = _ids_of("pad", settings, tokenizer) + _ids_of("pad", config, tokenizer)
    return {"end_ids": list(dict.fromkeys(ends + tokenizer.end_ids)), "pad_id": pads[0] if pads else None}


def _prefix_rule(settings: Json, definition: Json) -> str:
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):  # this class overrides tokenizer.json
        return "always" if settings.get("legacy") else "first"
    stated = re.search(r'"prepend_scheme": "(first|always)"', json.dumps(definition.get("pre_tokenizer")))
    return stated[1] if stated else "each"


def _protobuf_field(imported: Imported) -> bytes:
    """Field 200, the first that sentencepiece leaves to others. A length has seven bits a byte, lowest first."""
    content = IMPORTED_MARK + json.dumps(imported).encode()
    length = [len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [len(content) >> 21]
    return b"\xc2\x0c" + bytes(length) + content


def read_tokenizer_file(path: Path) -> Tokenizer:
    kinds = {file_name: kind for kind, file_name in FILE_NAMES.items()}
    if path.suffix != ".json" or path.name in kinds:
        tokenizer = load_tokenizer(kinds.get(path.name, "sentencepiece"), path.read_bytes())
        if tokenizer.kind == "sentencepiece" and tokenizer.boundary_id is None:
            note(f"warning: {path} has no bos or eos token, so nothing will stand between documents")
        return tokenizer
    if path.name in ("tokenizer.json", "tokenizer_config.json"):  # the files beside it name the special tokens
        return import_tokenizer(str(path.parent))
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
