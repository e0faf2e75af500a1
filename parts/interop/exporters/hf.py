"""A folder that transformers' AutoModelForCausalLM and AutoTokenizer load without remote code."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from parts.errors import import_extra
from parts.interop.exporters import is_llama_bpe, refuse
from parts.interop.hf_layout import is_gpt2
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceTokenizer
from parts.tokenizers.lengthmax import longest_match_pattern
from parts.tokenizers.sentencepiece import SentencePiece


def write(weights: dict[str, Tensor], settings: dict[str, Any], tokenizer: Tokenizer, path: Path, dtype: str) -> None:
    safetensors = import_extra("safetensors.torch", "--format=hf")
    lossy = tokenizer.kind == "sentencepiece" and not is_llama_bpe(tokenizer)
    refuse("hf", {"q8_0 weights": dtype == "q8_0", "a sentencepiece model other than lossless BPE": lossy})
    ends = sorted({index for index in (tokenizer.boundary_id, tokenizer.end_id) if index is not None})
    ids = {
        "bos_token_id": tokenizer.boundary_id,
        "eos_token_id": tokenizer.boundary_id if tokenizer.end_id is None else tokenizer.end_id,
    }
    config = _config(settings) | ids | {"dtype": "float16" if dtype == "f16" else "float32"}
    encoder = _encoder(tokenizer)
    special = {key.removesuffix("_id"): encoder.id_to_token(index) for key, index in ids.items() if index is not None}
    files = {
        "config.json": config,
        "generation_config.json": ids | {"eos_token_id": ends or None, "pad_token_id": tokenizer.boundary_id},
        "tokenizer.json": json.loads(encoder.to_str()),
        "tokenizer_config.json": special
        | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": settings["block_size"],
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": True,
        },
    }
    path.mkdir()
    if isinstance(tokenizer, SentencePiece):  # the original too, so that the folder comes back as the same tokenizer
        (path / "tokenizer.model").write_bytes(tokenizer.blob)
    elif tokenizer.kind != "huggingface":
        files["wrenlm_tokenizer.json"] = {"kind": tokenizer.kind, "blob": tokenizer.blob.decode()}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=1), "utf-8")
    weights = {name: tensor.half() if dtype == "f16" else tensor for name, tensor in weights.items()}
    (path / "model.safetensors").write_bytes(safetensors.save(weights, {"format": "pt"}))


def _config(settings: dict[str, Any]) -> dict[str, Any]:
    common = {"vocab_size": settings["vocab_size"], "tie_word_embeddings": settings["tie_embeddings"]}
    if is_gpt2(settings):
        return common | {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            **{key: settings[key] for key in ("n_layer", "n_head", "n_embd")},
            "n_positions": settings["block_size"],
            "n_inner": settings["mlp_hidden"],
            "activation_function": "gelu_new",
            "layer_norm_epsilon": settings["norm_eps"],
        }
    window = settings["window"] or None
    family = "Qwen3" if settings["qk_norm"] else "Mistral" if window else "Llama"
    windows = {"Llama": {}, "Mistral": {"sliding_window": window}}
    windows["Qwen3"] = {"sliding_window": window, "use_sliding_window": bool(window), "max_window_layers": 0}
    return (
        common
        | windows[family]
        | {
            "architectures": [f"{family}ForCausalLM"],
            "model_type": family.lower(),
            "max_position_embeddings": settings["block_size"],
            "num_hidden_layers": settings["n_layer"],
            "num_attention_heads": settings["n_head"],
            "num_key_value_heads": settings["n_kv_head"],
            "hidden_size": settings["n_embd"],
            "head_dim": settings["n_embd"] // settings["n_head"],
            "intermediate_size": settings["mlp_hidden"],
            "hidden_act": "silu",
            "rms_norm_eps": settings["norm_eps"],
            "rope_theta": settings["rope_theta"],
        }
    )


def _encoder(tokenizer: Tokenizer) -> Any:
    """The same tokenizer, built from the parts of the `tokenizers` library."""
    lib = import_extra("tokenizers", "--format=hf")
    specials = ["<unk>", "<s>", "</s>"]
    if isinstance(tokenizer, HuggingFaceTokenizer):
        encoder, specials = lib.Tokenizer.from_str(json.dumps(tokenizer.definition)), []
    elif isinstance(tokenizer, SentencePiece):
        # Spaces stay spaces, so that a literal U+2581 is spelt in bytes, as here.
        words = [piece.decode() for piece in tokenizer.pieces[259:]]
        vocab = {word: i for i, word in enumerate([*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *words])}
        ranked = sorted(words, key=lambda word: -tokenizer.model.get_score(vocab[word]))
        merges = [
            (w[:cut], w[cut:]) for w in ranked for cut in range(1, len(w)) if w[:cut] in vocab and w[cut:] in vocab
        ]
        encoder = lib.Tokenizer(lib.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        encoder.normalizer = lib.normalizers.Prepend(" ")
        encoder.decoder = lib.decoders.Sequence(
            [lib.decoders.ByteFallback(), lib.decoders.Fuse(), lib.decoders.Strip(" ", 1, 0)]
        )
    elif tokenizer.kind == "lengthmax":
        words = ["".join(BYTE_LETTERS[byte] for byte in piece) for piece in tokenizer.pieces[3:]]
        refuse("hf", {f"a lengthmax entry spelt {word}": word in words for word in specials})
        encoder = lib.Tokenizer(lib.models.WordLevel({word: i for i, word in enumerate(specials + words)}, "<unk>"))
        longest_match = lib.pre_tokenizers.Split(lib.Regex(longest_match_pattern(sorted(words))), "isolated")
        as_letters = lib.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        encoder.pre_tokenizer, encoder.decoder = (
            lib.pre_tokenizers.Sequence([as_letters, longest_match]),
            lib.decoders.ByteLevel(),
        )
    else:  # characters; "<unk>" is not among them, so an unknown one is an error there too
        vocab = {piece.decode() or "<s>": index for index, piece in enumerate(tokenizer.pieces)}
        encoder, specials = lib.Tokenizer(lib.models.BPE(vocab, [], unk_token="<unk>")), ["<s>"] * ("<s>" in vocab)
        encoder.decoder = lib.decoders.Fuse()
    encoder.add_special_tokens(specials)
    if tokenizer.boundary_id is not None:
        boundary = encoder.id_to_token(tokenizer.boundary_id)
        encoder.post_processor = lib.processors.TemplateProcessing(
            single=[boundary, "$A"],
            pair=[boundary, "$A", boundary, "$B"],
            special_tokens=[(boundary, tokenizer.boundary_id)],
        )
    return encoder
