"""A GGUF file for llama.cpp, and a Modelfile for Ollama beside it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from extras.export.common import Export, end_ids, is_llama_bpe, refuse, splitting_rule
from extras.export.reference import Reference, rope_divisors
from extras.huggingface.architecture import Architecture
from extras.huggingface.tokenizer import HuggingFaceTokenizer
from extras.huggingface.weights import hf_names, reorder_rotary
from parts.errors import UserError, import_optional
from parts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
_ROPE_DIVISORS = "rope_freqs.weight"
_PLACEHOLDER = "\ue000"  # This private-use character stands in for a message's text.


def write(export: Export, path: Path) -> None:
    gguf = import_optional("gguf", "--format=gguf")
    architecture = export.architecture
    family = architecture.family
    _refuse_unsupported(export)

    # The metadata holds the architecture and the tokenizer.
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[export.dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(architecture.max_context)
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
    _add_special_tokens(writer, export.tokenizer)

    # In the llama family, llama.cpp's RoPE rotates pairs of neighbouring channels.
    weights = export.weights
    if family == "llama":
        weights = reorder_rotary(weights, architecture, to_neighbours=True)

    # Add the tensors. Norms, biases and position embeddings always stay in f32.
    for name, gguf_name in _gguf_names(architecture).items():
        array = weights[name].contiguous().numpy()
        dtype = export.dtype
        if array.ndim == 1 or "wpe" in name:
            dtype = "f32"
        elif dtype == "q8_0" and array.shape[1] % 32:  # q8_0 packs each row in blocks of 32 values.
            dtype = "f16"
        ggml_type = gguf.GGMLQuantizationType[dtype.upper()]
        writer.add_tensor(gguf_name, gguf.quantize(array, ggml_type), raw_dtype=ggml_type)
    if architecture.rope_scaling:
        writer.add_tensor(_ROPE_DIVISORS, rope_divisors(architecture).numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _refuse_unsupported(export: Export) -> None:
    architecture = export.architecture
    tokenizer = export.tokenizer
    unsupported = {
        "a sliding window": architecture.window,
        "qk_norm with qkv_bias": architecture.qk_norm and architecture.qkv_bias,
        "rope_scaling with qk_norm or qkv_bias": architecture.family.startswith("qwen") and architecture.rope_scaling,
        "head_dim with qkv_bias": architecture.qkv_bias and not architecture.has_usual_head_dim,
        f"this {tokenizer.kind} tokenizer": not (is_llama_bpe(tokenizer) or splitting_rule(tokenizer)),
        "a chat tokenizer that puts no space after special tokens, as llama.cpp does": _spaces_differ(tokenizer),
    }
    refuse("gguf", unsupported, "Use --format=hf")


def _spaces_differ(tokenizer: Tokenizer) -> bool:
    """Whether llama.cpp would encode a chat differently. It adds the dummy prefix after every special token."""
    if not tokenizer.chat_template or not tokenizer.dummy_prefix or tokenizer.prefix_rule == "each":
        return False
    conversation = _render(tokenizer, ("user", "assistant", "user"), " a")
    texts = tokenizer.split_at_special_tokens(conversation)[::2]  # The special tokens are at the odd indices.
    for index, text in enumerate(texts):
        if not text:
            continue
        our_ids = tokenizer.encode_segment(text, True, after_special=index > 0)
        if our_ids != tokenizer.encode(text).tolist():
            return True
    return False


def _gguf_names(architecture: Architecture) -> dict[str, str]:
    """Map Hugging Face's name for each tensor to GGUF's."""
    import gguf

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.family.upper()], architecture.n_layer)
    return {name: str(table.get_name(name, (".weight", ".bias"))) for name in hf_names(architecture)}


def _add_vocabulary(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int) -> None:
    from gguf import TokenType

    # The embedding may have more rows than the tokenizer has ids. The extra ids keep these defaults.
    texts = [f"<padding {index}>" for index in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    if is_llama_bpe(tokenizer):
        scores = [0.0] * vocab_size
        for index, piece in enumerate(tokenizer.pieces):
            texts[index] = tokenizer.model.id_to_piece(index)
            scores[index] = tokenizer.model.get_score(index)
            types[index] = TokenType.NORMAL if piece else TokenType.CONTROL
        types[0] = TokenType.UNKNOWN
        types[3:259] = [TokenType.BYTE] * 256
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(True)
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        model = tokenizer.definition["model"]
        for text, index in model["vocab"].items():
            texts[index] = text
            types[index] = TokenType.NORMAL
        for token in tokenizer.definition["added_tokens"]:
            texts[token["id"]] = token["content"]
            types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(splitting_rule(tokenizer)))
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    writer.add_token_list(texts)
    writer.add_token_types(types)


def _add_special_tokens(writer: "GGUFWriter", tokenizer: Tokenizer) -> None:
    start = tokenizer.boundary_id if tokenizer.begins_with_boundary else tokenizer.start_id
    ends = end_ids(tokenizer)
    writer.add_add_bos_token(tokenizer.begins_with_boundary)
    if start is not None:
        writer.add_bos_token_id(start)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)

    # llama.cpp has three keys for the ids that end a text, and Ollama reads a list.
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for set_id, index in zip(setters, ends, strict=False):
        set_id(index)
    if len(ends) > 1:
        writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def read(path: Path) -> Reference:
    import gguf

    reader = gguf.GGUFReader(path)
    family = reader.fields["general.architecture"].contents()
    values = {key.partition(".")[2]: field.contents() for key, field in reader.fields.items() if key.startswith(family)}
    tensors = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    architecture = Architecture(
        is_gpt2=family == "gpt2",
        vocab_size=len(tensors["token_embd.weight"]),
        max_context=values["context_length"],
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
    weights = {name: tensors[gguf_name] for name, gguf_name in _gguf_names(architecture).items()}
    return Reference(
        architecture, weights, rope_turns_neighbours=family == "llama", rope_divisors=tensors.get(_ROPE_DIVISORS)
    )


def write_modelfile(export: Export, gguf_path: Path) -> None:
    """Write the file for `ollama create NAME -f NAME.Modelfile`."""
    tokenizer = export.tokenizer
    name = gguf_path.name
    try:
        template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    except (UserError, ValueError):
        template = ""

    splits_wrongly = export.architecture.family == "qwen3" and splitting_rule(tokenizer) != "qwen2"
    unsupported = {
        "qk_norm with a tokenizer other than Qwen's, which Ollama before 0.30 splits in Qwen's way": splits_wrongly,
        "this chat template": not template,
        "a file name with quotes or control characters": '"' in name or not name.isprintable(),
    }
    refuse("Ollama", unsupported, "Add --ollama=False to export for llama.cpp alone")

    # The repeat penalty is turned off, as it is in sample.py.
    lines = [f'FROM "./{name}"', f'TEMPLATE """{template}"""', "PARAMETER repeat_penalty 1"]
    modelfile = gguf_path.with_name(name.removesuffix(".gguf") + ".Modelfile")
    modelfile.write_text("\n".join(lines) + "\n", "utf-8")


def _go_template(tokenizer: Tokenizer) -> str:
    """Translate the chat template into a Go template, because Ollama cannot read Jinja."""
    # Render some short conversations, to see what the chat template writes around the messages.
    opening, generation_prompt = _texts_around_messages(tokenizer, "user")
    _, before_reply, after_reply, _ = _texts_around_messages(tokenizer, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _texts_around_messages(tokenizer, "system", "user")
    except (UserError, ValueError):  # Some templates take no system message.
        before_system = opening
        after_system = '{{ "\\n\\n" }}'

    # Write the same texts around Ollama's messages. $left counts the messages that remain, including this one.
    parts = [
        "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening + "{{ end }}",
        "{{ range $i, $message := .Messages }}{{ $left := len (slice $.Messages $i) }}",
        '{{ if eq .Role "user" }}{{ .Content }}',
        "{{ if eq $left 1 }}" + generation_prompt + "{{ else }}" + before_reply + "{{ end }}",
        # A last message from the assistant is left open, for the model to continue.
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if ne $left 1 }}' + after_reply + "{{ end }}{{ end }}",
        "{{ end }}",
    ]
    return "".join(parts)


def _texts_around_messages(tokenizer: Tokenizer, *roles: str) -> list[str]:
    """Return what the chat template writes before, between and after messages of these roles, as Go literals."""
    text = _render(tokenizer, roles, _PLACEHOLDER)
    for name, index in tokenizer.special_ids.items():
        if index == tokenizer.boundary_id and tokenizer.begins_with_boundary:  # Ollama adds this token itself.
            text = text.removeprefix(name)
    return [_go_literal(part) for part in text.split(_PLACEHOLDER)]


def _render(tokenizer: Tokenizer, roles: tuple[str, ...], content: str) -> str:
    """Return the prompt for a conversation in which each of these roles says `content`."""
    from extras.chat.template import Message, render

    return render(tokenizer, [Message(role=role, content=content) for role in roles], ask_for_reply=True)


def _go_literal(text: str) -> str:
    """Quote `text` for a Go template. Its own quotes are escaped, so that none ends the literal or the TEMPLATE."""
    escaped = re.sub(r'["\\]|[^ -~\n]', lambda found: f"\\U{ord(found[0]):08x}", text)
    return '{{ "' + escaped.replace("\n", "\\n") + '" }}'
