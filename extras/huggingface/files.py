"""Fetching a Hugging Face model's files, and reading the tokenizer among them."""

import json
import re
from pathlib import Path
from typing import Any

from parts.errors import UserError, import_optional
from parts.hub import hub_repo
from parts.tokenizer import Imported, SentencePiece, Tokenizer, Usage, load_tokenizer

Json = dict[str, Any]  # Other programs write these files, so they may hold anything.
_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
_FILES += ["tokenizer.json", "tokenizer.model", "chat_template.jinja", "wrenlm_tokenizer.json"]
_USUAL_BOUNDARIES = ("<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>", "</s>", "<eos>", "<|im_end|>")


def model_folder(name: str, patterns: list[str], wanted: str = "checkpoint") -> Path:
    """Return the folder `name`, or download the Hub model's files that match `patterns`. Only this function fetches."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    repo = hub_repo(name)
    if not repo:
        raise UserError(f"there is no {wanted} at {name}. Check the path, or name a Hub model as hf:OWNER/NAME.")
    hub = import_optional("huggingface_hub", "downloading a model")
    try:
        return Path(hub.snapshot_download(repo, allow_patterns=patterns))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line[:200]}"
        raise UserError(
            f"there is no file or folder {name}, and it cannot be fetched from Hugging Face ({reason}). "
            "Check the name and the connection."
        ) from None


def read_json(path: Path) -> Json:
    """A missing file reads as an empty dict."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Get the model again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Get the model again.")
    return content


def import_tokenizer(name: str) -> Tokenizer:
    """Load a model's tokenizer, with its chat template and with whether its prompts begin with the boundary token."""
    folder = model_folder(name, _FILES, "tokenizer")
    definition = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    template = _read_template(folder, settings)

    # A folder that export.py wrote may hold our original tokenizer.
    original = read_json(folder / "wrenlm_tokenizer.json")
    if original:
        tokenizer = load_tokenizer(original["kind"], original["blob"].encode())
    else:
        tokenizer = _read_tokenizer(folder, definition, settings, template)

    # Find out whether transformers would add the boundary token to a prompt.
    if definition:
        added_ids = re.findall(r'"ids": \[(\d+)\]', json.dumps(definition.get("post_processor")))
        adds_boundary = str(tokenizer.boundary_id) in added_ids
    else:
        adds_boundary = tokenizer.boundary_id is not None and settings.get("add_bos_token", True)
    usage = Usage(chat_template=template, tuned_to_chat=False, begins_with_boundary=adds_boundary)
    return load_tokenizer(tokenizer.kind, tokenizer.blob, usage)


def _read_tokenizer(folder: Path, definition: Json, settings: Json, template: str | None) -> Tokenizer:
    """`definition` is the content of tokenizer.json, and `settings` that of tokenizer_config.json."""
    bare = _read_vocabulary(folder, definition, template)
    imported = _read_special_ids(folder, settings, bare)

    # Find the boundary token, which separates documents.
    if isinstance(bare, SentencePiece):
        boundary = bare.boundary_id
    else:
        boundary = _read_boundary(folder, settings, bare)
    if template and boundary is not None and boundary == bare.special_ids.get("<|im_start|>"):
        # The model calls this token bos, but it opens a chat turn and not a document.
        imported["start_id"] = boundary
        first_end_id = next(iter(imported["end_ids"]), None)
        boundary = bare.special_ids.get("<|endoftext|>", first_end_id)

    # A sentencepiece model without a chat template can use any prefix rule, so it gets the one that every format has.
    if isinstance(bare, SentencePiece) and not template:
        imported["prefix_rule"] = "each"
    else:
        imported["prefix_rule"] = _prefix_rule(settings, definition)

    # Record the model's chat template, unless it is our own simple template that export.py wrote.
    bare.boundary_id = boundary
    bare.end_ids = imported["end_ids"]
    if template:
        from extras.chat.template import simple_template

        if template != simple_template(bare):
            imported["chat_template"] = template

    # Build the tokenizer again, with all of this stored in its blob.
    if isinstance(bare, SentencePiece):
        return load_tokenizer("sentencepiece", bare.blob_with(imported))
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
    """Prefer tokenizer.model, which more formats can export, unless the chat template uses tokens that it lacks."""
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
    """Return the ids for the role bos, eos or pad. A file gives them as a number, a list of numbers or a name."""
    given = file.get(f"{role}_token_id")
    token = file.get(f"{role}_token")
    if token:
        name = token["content"] if isinstance(token, dict) else token
        given = tokenizer.special_ids.get(name)
    ids = given if isinstance(given, list) else [given]
    return [index for index in ids if isinstance(index, int) and 0 <= index < tokenizer.vocab_size]


def _read_boundary(folder: Path, settings: Json, tokenizer: Tokenizer) -> int | None:
    """Return the id that separates documents: bos, or else eos, or else a special token with one of the usual names."""
    for file in (read_json(folder / "config.json"), settings):
        ids = _ids_of("bos", file, tokenizer) + _ids_of("eos", file, tokenizer)
        if ids:
            return ids[0]
    for name in _USUAL_BOUNDARIES:
        if name in tokenizer.special_ids:
            return tokenizer.special_ids[name]
    if tokenizer.special_ids:
        raise UserError(
            f"{folder} does not say which of its special tokens stands between documents. "
            'Put {"eos_token": "ITS NAME"} in its tokenizer_config.json.'
        )
    return None


def _read_special_ids(folder: Path, settings: Json, tokenizer: Tokenizer) -> Imported:
    config = read_json(folder / "config.json")
    generation_config = read_json(folder / "generation_config.json")
    ends: list[int] = []
    for file in (settings, config, generation_config):
        ends += _ids_of("eos", file, tokenizer)
    pads = _ids_of("pad", settings, tokenizer) + _ids_of("pad", config, tokenizer)
    return {"end_ids": list(dict.fromkeys(ends + tokenizer.end_ids)), "pad_id": pads[0] if pads else None}


def _prefix_rule(settings: Json, definition: Json) -> str:
    """Return the rule for which texts get the dummy prefix. Tokenizer.encode_segment explains the three rules."""
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):  # This class overrides tokenizer.json.
        return "always" if settings.get("legacy") else "first"
    stated = re.search(r'"prepend_scheme": "(first|always)"', json.dumps(definition.get("pre_tokenizer")))
    return stated[1] if stated else "each"
