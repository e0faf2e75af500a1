"""A folder that transformers' AutoModelForCausalLM and AutoTokenizer load without remote code."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from parts.errors import UserError, import_extra, note
from parts.interop.exporters import Export, refuse, splitting_rule
from parts.interop.exporters.hf_tokenizer import build_encoder
from parts.interop.hf_config import read_config, write_config
from parts.interop.hf_layout import flip_gpt2_matrices
from parts.interop.huggingface import read_weights
from parts.interop.reference import Reference
from parts.tokenizers.importing import Json, read_json

_CHECKSUMS = "wrenlm_files.json"  # tells a later export which files it may replace


def write(export: Export, path: Path) -> None:
    safetensors = import_extra("safetensors.torch", "--format=hf")
    refuse("hf", {"q8_0 weights": export.dtype == "q8_0"})
    tokenizer = export.tokenizer
    files = _settings_files(export)
    if export.architecture.family == "qwen2" and splitting_rule(tokenizer) != "qwen2":
        note(
            "warning: for a qwen2 model, AutoTokenizer splits text in Qwen's way, which is wrong for this tokenizer. "
            "Load it with PreTrainedTokenizerFast.from_pretrained."
        )
    path.mkdir()
    # The original tokenizer too, so that the folder comes back as the same one.
    if tokenizer.kind == "sentencepiece":
        (path / "tokenizer.model").write_bytes(tokenizer.blob)
    elif tokenizer.kind != "huggingface":
        files["wrenlm_tokenizer.json"] = {"kind": tokenizer.kind, "blob": tokenizer.blob.decode()}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=1), "utf-8")
    (path / "README.md").write_text(export.card, "utf-8")

    weights = {}
    for name, tensor in flip_gpt2_matrices(export.weights).items():
        weights[name] = (tensor.half() if export.dtype == "f16" else tensor).contiguous()
    (path / "model.safetensors").write_bytes(safetensors.save(weights, {"format": "pt"}))
    checksums = {file.name: _checksum(file) for file in sorted(path.iterdir())}
    (path / _CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def _settings_files(export: Export) -> dict[str, Json]:
    tokenizer, template = export.tokenizer, export.chat_template
    encoder = build_encoder(export)
    start = tokenizer.start_id
    end = export.end_ids[0] if export.tuned_to_chat else tokenizer.end_id
    ids = {"bos": start, "eos": tokenizer.boundary_id if end is None else end, "pad": tokenizer.pad_id}

    config = write_config(export.architecture) | {f"{role}_token_id": index for role, index in ids.items()}
    config["dtype"] = "float16" if export.dtype == "f16" else "float32"
    generation_config = {
        "bos_token_id": start,
        "eos_token_id": sorted(export.end_ids) or None,
        "pad_token_id": tokenizer.boundary_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }
    tokenizer_config: Json = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": export.architecture.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not template,  # a template writes special tokens by name
    }
    for role, index in ids.items():
        if index is not None:
            tokenizer_config[f"{role}_token"] = encoder.id_to_token(index)
    if template:
        tokenizer_config["chat_template"] = template
    return {
        "config.json": config,
        "generation_config.json": generation_config,
        "tokenizer.json": json.loads(encoder.to_str()),
        "tokenizer_config.json": tokenizer_config,
    }


def read(path: Path) -> Reference:
    architecture = read_config(read_json(path / "config.json"), str(path))
    return Reference(architecture, flip_gpt2_matrices(read_weights(str(path))))


def own_files(path: Path) -> set[Path]:
    with suppress(UserError, AttributeError):  # somebody else's JSON
        if checksums := read_json(path / _CHECKSUMS):
            listed = [file for file in path.iterdir() if file.name in checksums and file.is_file()]
            return {path / _CHECKSUMS} | {file for file in listed if _checksum(file) == checksums[file.name]}
        return _files_without_checksums(path)
    return set()


def _files_without_checksums(path: Path) -> set[Path]:
    """Version 0.1 left no list. Its folders have a tokenizer_config.json with just these keys, in this order."""
    keys = [key for key in read_json(path / "tokenizer_config.json") if key not in ("bos_token", "eos_token")]
    expected = "tokenizer_class model_max_length model_input_names clean_up_tokenization_spaces split_special_tokens"
    config = read_json(path / "config.json")
    if keys != expected.split() or list(config)[-3:] != ["bos_token_id", "eos_token_id", "dtype"]:
        return set()
    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    is_sentencepiece = read_json(path / "tokenizer.json").get("normalizer") == {"type": "Prepend", "prepend": " "}
    names.append("tokenizer.model" if is_sentencepiece else "wrenlm_tokenizer.json")
    return {path / name for name in names}


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
