"""A GGUF file for llama.cpp."""

from pathlib import Path
from typing import Any

from torch import Tensor

from parts.errors import import_extra
from parts.interop.exporters import is_llama_bpe, refuse
from parts.interop.hf_layout import interleave_rotary, is_gpt2, is_transposed
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.huggingface import HuggingFaceTokenizer

gguf: Any = import_extra("gguf", "--format=gguf")


def write(weights: dict[str, Tensor], settings: dict[str, Any], tokenizer: Tokenizer, path: Path, dtype: str) -> None:
    unknown_tokenizer = not (is_llama_bpe(tokenizer) or _splitting_rule(tokenizer))
    refuse("gguf", {"a sliding window": settings["window"], f"this {tokenizer.kind} tokenizer": unknown_tokenizer})
    family = "gpt2" if is_gpt2(settings) else "qwen3" if settings["qk_norm"] else "llama"
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[{"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(settings["block_size"])
    writer.add_block_count(settings["n_layer"])
    writer.add_embedding_length(settings["n_embd"])
    writer.add_feed_forward_length(settings["mlp_hidden"])
    writer.add_head_count(settings["n_head"])
    writer.add_head_count_kv(settings["n_kv_head"])
    if family == "gpt2":
        writer.add_layer_norm_eps(settings["norm_eps"])
    else:
        writer.add_layer_norm_rms_eps(settings["norm_eps"])
        writer.add_rope_freq_base(settings["rope_theta"])
    _add_tokenizer(writer, tokenizer, settings["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], settings["n_layer"])
    for name, tensor in weights.items():
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = interleave_rotary(tensor, settings["n_head" if "q_proj" in name else "n_kv_head"])
        array = (tensor.T if is_transposed(name, tensor) else tensor).contiguous().numpy()
        kind = "f32" if array.ndim == 1 or "wpe" in name else dtype
        stored = gguf.GGMLQuantizationType[
            "F16" if kind == "q8_0" and array.shape[1] % 32 else kind.upper()
        ]  # blocks of 32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _splitting_rule(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for the way that a byte-level BPE splits words, if it is one of the two known here."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.definition["normalizer"]:
        return None
    splitter = tokenizer.definition["pre_tokenizer"] or {"type": ""}
    steps = splitter.get("pretokenizers", [splitter])
    if any(
        s.get("add_prefix_space") or not s.get("use_regex", True) or not s.get("individual_digits", True) for s in steps
    ):
        return None
    return {"ByteLevel": "gpt-2", "Digits ByteLevel": "smollm"}.get(" ".join(step["type"] for step in steps))


def _add_tokenizer(writer: Any, tokenizer: Any, vocab_size: int) -> None:
    kinds, padding = gguf.TokenType, range(tokenizer.vocab_size, vocab_size)
    types = [kinds.NORMAL if piece else kinds.CONTROL for piece in tokenizer.pieces]
    if rule := _splitting_rule(tokenizer):
        model, added = tokenizer.definition["model"], tokenizer.definition["added_tokens"]
        by_id = {index: text for text, index in model["vocab"].items()} | {
            token["id"]: token["content"] for token in added
        }
        texts = [by_id[index] for index in range(tokenizer.vocab_size)]
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    else:
        texts = [tokenizer.model.id_to_piece(index) for index in range(tokenizer.vocab_size)]
        types[0], types[3:259] = kinds.UNKNOWN, [kinds.BYTE] * 256
        writer.add_token_scores(
            [tokenizer.model.get_score(i) for i in range(tokenizer.vocab_size)] + [0.0] * len(padding)
        )
        writer.add_add_space_prefix(True)
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_token_list(texts + [f"<padding {index}>" for index in padding])
    writer.add_token_types(types + [kinds.UNUSED] * len(padding))
    writer.add_add_bos_token(tokenizer.boundary_id is not None)
    if tokenizer.boundary_id is not None:  # the boundary also ends a document
        writer.add_bos_token_id(tokenizer.boundary_id)
        writer.add_eos_token_id(tokenizer.boundary_id)
