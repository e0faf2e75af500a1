"""A GGUF file for llama.cpp, and a Modelfile for Ollama beside it."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from parts.errors import import_extra, note
from parts.interop.architecture import Architecture
from parts.interop.exporters import Export, is_llama_bpe, modelfile, refuse, splitting_rule
from parts.interop.hf_layout import hf_names, reorder_rotary
from parts.interop.reference import Reference, rope_divisors
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.huggingface import HuggingFaceTokenizer

if TYPE_CHECKING:
    import gguf
else:
    gguf = import_extra("gguf", "--format=gguf")

_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
_ROPE_DIVISORS = "rope_freqs.weight"


def write(export: Export, path: Path) -> None:
    architecture, family = export.architecture, export.architecture.family
    _check(export)
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(path.stem)  # own_files knows a file by its first keys, so keep their order
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[export.dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(architecture.block_size)
    writer.add_block_count(architecture.n_layer)
    writer.add_embedding_length(architecture.n_embd)
    writer.add_feed_forward_length(architecture.mlp_hidden)
    writer.add_head_count(architecture.n_head)
    writer.add_head_count_kv(architecture.n_kv_head)
    writer.add_key_length(architecture.head_dim)
    writer.add_value_length(architecture.head_dim)
    if architecture.is_gpt2:
        writer.add_layer_norm_eps(architecture.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(architecture.norm_eps)
        writer.add_rope_freq_base(architecture.rope_theta)
        writer.add_rope_dimension_count(architecture.head_dim)
    _add_vocabulary(writer, export.tokenizer, architecture.vocab_size)
    _add_special_tokens(writer, export)

    weights = reorder_rotary(export.weights, architecture, to_neighbours=True) if family == "llama" else export.weights
    for name, their_name in _names(architecture).items():
        array = weights[name].contiguous().numpy()
        dtype = export.dtype
        if array.ndim == 1 or "wpe" in name:
            dtype = "f32"
        elif dtype == "q8_0" and array.shape[1] % 32:  # it packs blocks of 32
            dtype = "f16"
        stored = gguf.GGMLQuantizationType[dtype.upper()]
        writer.add_tensor(their_name, gguf.quantize(array, stored), raw_dtype=stored)
    if architecture.rope_scaling:
        writer.add_tensor(_ROPE_DIVISORS, rope_divisors(architecture).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    modelfile.write(export, path)


def _check(export: Export) -> None:
    architecture, tokenizer = export.architecture, export.tokenizer
    is_qwen = architecture.family in ("qwen2", "qwen3")
    unsupported = {
        "a sliding window": architecture.window,
        "rope_scaling with qk_norm or qkv_bias": is_qwen and architecture.rope_scaling,
        "head_dim with qkv_bias": architecture.family == "qwen2" and not architecture.has_usual_head_dim,
        f"this {tokenizer.kind} tokenizer": not (is_llama_bpe(tokenizer) or splitting_rule(tokenizer)),
    }
    refuse("gguf", unsupported)
    if architecture.family == "qwen3" and tokenizer.kind == "sentencepiece":
        note(
            "warning: Ollama 0.24 tokenizes a qwen3 GGUF with a sentencepiece vocabulary wrongly. "
            "llama.cpp runs it rightly. For Ollama, train without qk_norm."
        )
    if export.chat_template and tokenizer.dummy_prefix and tokenizer.prefix_rule != "each":
        note("warning: llama.cpp puts a space after each special token of a conversation, and this tokenizer does not.")


def _names(architecture: Architecture) -> dict[str, str]:
    """GGUF's name for each of Hugging Face's."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.family.upper()], architecture.n_layer)
    return {name: str(table.get_name(name, (".weight", ".bias"))) for name in hf_names(architecture)}


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    kinds = gguf.TokenType
    texts = [f"<padding {index}>" for index in range(vocab_size)]
    types = [kinds.UNUSED] * vocab_size
    if is_llama_bpe(tokenizer):
        scores = [0.0] * vocab_size
        for index, piece in enumerate(tokenizer.pieces):
            texts[index] = tokenizer.model.id_to_piece(index)
            scores[index] = tokenizer.model.get_score(index)
            types[index] = kinds.NORMAL if piece else kinds.CONTROL
        types[0] = kinds.UNKNOWN
        types[3:259] = [kinds.BYTE] * 256
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(True)
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        model = tokenizer.definition["model"]
        for text, index in model["vocab"].items():
            texts[index] = text
            types[index] = kinds.NORMAL
        for token in tokenizer.definition["added_tokens"]:
            texts[token["id"]] = token["content"]
            types[token["id"]] = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(splitting_rule(tokenizer)))
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    writer.add_token_list(texts)
    writer.add_token_types(types)


def _add_special_tokens(writer: gguf.GGUFWriter, export: Export) -> None:
    tokenizer, template = export.tokenizer, export.chat_template
    start = tokenizer.boundary_id if export.prompts_begin_with_boundary else tokenizer.start_id
    writer.add_add_bos_token(export.prompts_begin_with_boundary)
    if start is not None:
        writer.add_bos_token_id(start)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    # llama.cpp has three places for ids that end a text, and Ollama reads a list.
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(places, export.end_ids, strict=False):
        add(index)
    if len(export.end_ids) > 1:
        writer.add_array("tokenizer.ggml.eos_token_ids", export.end_ids)
    if template:
        writer.add_chat_template(template)


def read(path: Path) -> Reference:
    reader = gguf.GGUFReader(path)
    family = reader.fields["general.architecture"].contents()
    values = {key.partition(".")[2]: field.contents() for key, field in reader.fields.items() if key.startswith(family)}
    tensors = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    architecture = Architecture(
        is_gpt2=family == "gpt2",
        vocab_size=len(tensors["token_embd.weight"]),
        block_size=values["context_length"],
        n_layer=values["block_count"],
        n_head=values["attention.head_count"],
        n_kv_head=values["attention.head_count_kv"],
        n_embd=values["embedding_length"],
        head_dim=values["attention.key_length"],
        mlp_hidden=values["feed_forward_length"],
        tie_embeddings="output.weight" not in tensors,
        norm_eps=values["attention.layer_norm_epsilon" if family == "gpt2" else "attention.layer_norm_rms_epsilon"],
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2",
        rope_theta=values.get("rope.freq_base", 10000.0),
    )
    weights = {name: tensors[their_name] for name, their_name in _names(architecture).items()}
    return Reference(architecture, weights, family == "llama", tensors.get(_ROPE_DIVISORS))


def own_files(path: Path) -> set[Path]:
    """llama.cpp's converter and its quantizer both put the keys of a file in other orders than `write` does."""
    try:
        keys = [key.partition(".")[2] for key in gguf.GGUFReader(path).fields if not key.startswith("GGUF.")]
    except Exception:  # no file, or no GGUF
        keys = []
    ours = ["architecture", "name", "file_type", "quantization_version", "context_length", "block_count"]
    ours += ["embedding_length", "feed_forward_length", "attention.head_count", "attention.head_count_kv"]
    return modelfile.own_files(path) | ({path} if keys[: len(ours)] == ours else set())
