"""A folder that transformers' AutoModelForCausalLM and AutoTokenizer load without remote code."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from extras.export.common import Export, end_ids, is_llama_bpe, refuse, splitting_rule
from extras.export.reference import Reference
from extras.huggingface.files import Json, read_json
from extras.huggingface.models import read_config, read_weights, write_config
from extras.huggingface.tokenizer import BYTE_LETTERS, HuggingFaceTokenizer
from extras.huggingface.weights import Weights, flip_gpt2_matrices
from parts.errors import UserError, import_optional
from parts.tokenizer import SentencePiece, Tokenizer

if TYPE_CHECKING:
    import tokenizers

_SPECIALS = ["<unk>", "<s>", "</s>"]


def write(export: Export, path: Path) -> None:
    architecture = export.architecture
    family = architecture.family
    weights = flip_gpt2_matrices(export.weights)

    # AutoTokenizer assumes that a qwen2 model has Qwen's tokenizer. With any other, the model is written as llama.
    if family == "qwen2" and splitting_rule(export.tokenizer) != "qwen2":
        refuse("hf", {"qkv_bias with a window and a tokenizer other than Qwen's": architecture.window})
        family = "llama"

    # Except in qwen2, all of attention's projections have a bias or none has. So the output projection gets zeros.
    if architecture.qkv_bias and family != "qwen2":
        for layer in range(architecture.n_layer):
            weights[f"model.layers.{layer}.self_attn.o_proj.bias"] = torch.zeros(architecture.n_embd)

    config = write_config(architecture, family)
    write_folder(path, config, weights, export.tokenizer, architecture.max_context, export.dtype)


def read(path: Path) -> Reference:
    architecture = read_config(read_json(path / "config.json"), str(path))
    return Reference(architecture, flip_gpt2_matrices(read_weights(str(path))))


def write_folder(path: Path, config: Json, weights: Weights, tokenizer: Tokenizer, context: int, dtype: str) -> None:
    safetensors = import_optional("safetensors.torch", "--format=hf")
    refuse("hf", {"q8_0 weights": dtype == "q8_0"}, "Use --dtype=f16")
    config = config | {"dtype": "float16" if dtype == "f16" else "float32"}
    files = _settings_files(config, tokenizer, context)
    path.mkdir()

    # Store the original tokenizer too, so that wrenlm gets exactly the same one when it loads this folder.
    if tokenizer.kind == "sentencepiece":
        (path / "tokenizer.model").write_bytes(tokenizer.blob)
    elif tokenizer.kind != "huggingface":
        files["wrenlm_tokenizer.json"] = {"kind": tokenizer.kind, "blob": tokenizer.blob.decode()}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=1), "utf-8")

    # Write the weights.
    stored = {}
    for name, tensor in weights.items():
        if dtype == "f16" and tensor.is_floating_point():
            tensor = tensor.half()
        stored[name] = tensor.contiguous()
    (path / "model.safetensors").write_bytes(safetensors.save(stored, {"format": "pt"}))


def _settings_files(config: Json, tokenizer: Tokenizer, context: int) -> dict[str, Json]:
    """Return the contents of the folder's JSON files, by file name."""
    encoder = _build_encoder(tokenizer)

    # The eos token is a single id, but generation can stop at several.
    ends = end_ids(tokenizer)
    end = tokenizer.end_id
    if ends and (tokenizer.chat_template or end is None):
        end = ends[0]
    ids = {"bos": tokenizer.start_id, "eos": end, "pad": tokenizer.pad_id}
    generation_config = {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": sorted(ends) or None,
        "pad_token_id": tokenizer.boundary_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not tokenizer.chat_template,  # A chat template writes special tokens by name.
        **{f"{role}_token": encoder.id_to_token(index) for role, index in ids.items() if index is not None},
    }

    # A batch of prompts is padded on the left. Prefer an id that never occurs in text, and fall back to the end token.
    pads = [index for index in (tokenizer.pad_id, tokenizer.special_ids.get("<unk>"), end) if index is not None]
    if pads:
        tokenizer_config |= {"pad_token": encoder.id_to_token(pads[0]), "padding_side": "left"}
    if tokenizer.chat_template:
        tokenizer_config["chat_template"] = tokenizer.chat_template
    return {
        "config.json": config | {f"{role}_token_id": index for role, index in ids.items()},
        "generation_config.json": generation_config,
        "tokenizer.json": json.loads(encoder.to_str()),
        "tokenizer_config.json": tokenizer_config,
    }


def _build_encoder(tokenizer: Tokenizer) -> "tokenizers.Tokenizer":
    """Rebuild our tokenizer with Hugging Face's `tokenizers` library."""
    tokenizers = import_optional("tokenizers", "--format=hf")
    if isinstance(tokenizer, HuggingFaceTokenizer):
        encoder = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.definition))
    elif is_llama_bpe(tokenizer):
        prefix_rule = tokenizer.prefix_rule if tokenizer.chat_template else "each"
        encoder = _from_sentencepiece(tokenizer, prefix_rule)
    elif tokenizer.kind == "lengthmax":
        encoder = _from_lengthmax(tokenizer)
    elif tokenizer.kind == "char":
        encoder = _from_characters(tokenizer)
    else:
        raise UserError(
            f"hf cannot represent this {tokenizer.kind} tokenizer: it loses text, or has no text for its ids. "
            "docs/using.md lists the tokenizers that can be exported."
        )

    # If the model's prompts begin with the boundary token, the encoder adds it.
    start = [encoder.id_to_token(tokenizer.boundary_id)] if tokenizer.begins_with_boundary else []
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*start, "$A"],
        pair=[*start, "$A", *start, "$B"],
        special_tokens=[(name, tokenizer.boundary_id) for name in start],
    )
    return encoder


def _from_sentencepiece(tokenizer: SentencePiece, prefix_rule: str) -> "tokenizers.Tokenizer":
    import tokenizers

    # Spaces are not replaced with U+2581, so that a literal U+2581 is encoded as bytes, as our tokenizer does it.
    words = [piece.decode() for piece in tokenizer.pieces[259:]]
    byte_names = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {word: index for index, word in enumerate(_SPECIALS + byte_names + words)}

    # sentencepiece stores scores instead of merges. Each split of a token into two tokens is a merge, best score first.
    merges = []
    for word in sorted(words, key=lambda word: -tokenizer.model.get_score(vocab[word])):
        for cut in range(1, len(word)):
            if word[:cut] in vocab and word[cut:] in vocab:
                merges.append((word[:cut], word[cut:]))

    # The encoder adds the dummy prefix, which is a leading space, and the decoder strips it.
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if prefix_rule == "each":
        encoder.normalizer = tokenizers.normalizers.Prepend(" ")
    else:
        encoder.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(" ", prefix_rule, split=False)
    decoders = tokenizers.decoders
    encoder.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    encoder.add_special_tokens(_SPECIALS)
    return encoder


def _from_lengthmax(tokenizer: Tokenizer) -> "tokenizers.Tokenizer":
    import tokenizers

    from extras.lengthmax import longest_match_pattern

    words = ["".join(BYTE_LETTERS[byte] for byte in piece) for piece in tokenizer.pieces[3:]]
    refuse("hf", {f"a lengthmax entry spelt {word}": word in words for word in _SPECIALS}, "Train another tokenizer")
    vocab = {word: index for index, word in enumerate(_SPECIALS + words)}
    encoder = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))

    # A regex cuts the text into the longest matching tokens, so the model only has to look each one up.
    splitters = tokenizers.pre_tokenizers
    as_letters = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    longest_match = splitters.Split(tokenizers.Regex(longest_match_pattern(sorted(words))), "isolated")
    encoder.pre_tokenizer = splitters.Sequence([as_letters, longest_match])
    encoder.decoder = tokenizers.decoders.ByteLevel()
    encoder.add_special_tokens(_SPECIALS)
    return encoder


def _from_characters(tokenizer: Tokenizer) -> "tokenizers.Tokenizer":
    import tokenizers

    vocab = {piece.decode() or "<s>": index for index, piece in enumerate(tokenizer.pieces)}
    # "<unk>" has no id, so an unknown character is an error in transformers too.
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    encoder.decoder = tokenizers.decoders.Fuse()
    if "<s>" in vocab:
        encoder.add_special_tokens(["<s>"])
    return encoder
