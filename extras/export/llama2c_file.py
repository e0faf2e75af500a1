"""The model file that llama2.c's run.c reads, and its tokenizer beside it."""

import math
import struct
from pathlib import Path

import numpy as np
import torch

from extras.export.common import Export, is_llama_bpe, refuse
from extras.export.reference import Reference
from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import Weights, reorder_rotary
from parts.tokenizer import SPACE_MARK, SentencePiece

_HEADER = struct.Struct("<7i")  # width, MLP width, layers, heads, KV heads, vocabulary, context
_ROPE_TABLES = "rope tables"  # run.c skips these tables, so they are written as zeros.


def write(export: Export, path: Path) -> None:
    architecture = export.architecture
    tokenizer = export.tokenizer
    unsupported = {
        f"{export.dtype} weights": export.dtype != "f32",
        "the variant classic": architecture.is_gpt2,
        "a sliding window": architecture.window,
        "qk_norm": architecture.qk_norm,
        "a rope_theta other than 10000": architecture.rope_theta != 10000,
        "a norm_eps other than 1e-5": architecture.norm_eps != 1e-5,
        "rope_scaling": architecture.rope_scaling,
        "qkv_bias": architecture.qkv_bias,
        "a head_dim other than n_embd / n_head": not architecture.has_usual_head_dim,
        f"this {tokenizer.kind} tokenizer": not is_llama_bpe(tokenizer),
        "prompts without the boundary token": not tokenizer.begins_with_boundary,
        "a vocabulary padded beyond the tokenizer's": architecture.vocab_size != tokenizer.vocab_size,
    }
    refuse("llama2c", unsupported, "Use another --format")
    assert isinstance(tokenizer, SentencePiece)

    # The model file is a header followed by the tensors, in float32.
    weights = reorder_rotary(export.weights, architecture, to_neighbours=True)
    sizes = [architecture.n_embd, architecture.mlp_hidden, architecture.n_layer]
    sizes += [architecture.n_head, architecture.n_kv_head]
    sign = 1 if architecture.tie_embeddings else -1  # A negative vocabulary size means that an untied head comes last.
    with open(path, "wb") as file:
        file.write(_HEADER.pack(*sizes, sign * architecture.vocab_size, architecture.max_context))
        for name, shape in _layout(architecture).items():
            tensor = torch.zeros(shape) if name == _ROPE_TABLES else weights[name]
            file.write(tensor.numpy().astype("<f4").tobytes())

    # The tokenizer file holds the length of the longest token, then each token's score, length and bytes.
    texts = [tokenizer.model.id_to_piece(i).replace(SPACE_MARK, " ").encode() for i in range(tokenizer.vocab_size)]
    texts[1:3] = b"\n<s>\n", b"\n</s>\n"  # The newlines keep ordinary text from merging into these tokens.
    with open(path.with_suffix(".tokenizer.bin"), "wb") as file:
        file.write(struct.pack("<i", max(map(len, texts))))
        for index, text in enumerate(texts):
            file.write(struct.pack("<fi", tokenizer.model.get_score(index), len(text)) + text)


def _layout(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the tensors' names and shapes in file order: one kind of matrix for all layers, then the next kind."""
    width = architecture.n_embd
    hidden = architecture.mlp_hidden
    key_rows = architecture.n_kv_head * architecture.head_dim
    in_each_layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_rows, width),
        "self_attn.v_proj": (key_rows, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
        "mlp.up_proj": (hidden, width),
    }
    layout: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (architecture.vocab_size, width)}
    for kind, shape in in_each_layer.items():
        for index in range(architecture.n_layer):
            layout[f"model.layers.{index}.{kind}.weight"] = shape
    layout["model.norm.weight"] = (width,)
    layout[_ROPE_TABLES] = (architecture.max_context, architecture.head_dim)
    if not architecture.tie_embeddings:
        layout["lm_head.weight"] = (architecture.vocab_size, width)
    return layout


def read(path: Path) -> Reference:
    width, hidden, layers, heads, kv_heads, vocab, context = np.fromfile(path, "<i4", 7).tolist()
    architecture = Architecture(
        is_gpt2=False,
        vocab_size=abs(vocab),
        max_context=context,
        n_layer=layers,
        n_head=heads,
        n_kv_head=kv_heads,
        n_embd=width,
        head_dim=width // heads,
        mlp_hidden=hidden,
        tie_embeddings=vocab > 0,
        norm_eps=1e-5,
    )
    weights: Weights = {}
    with open(path, "rb") as file:
        file.seek(_HEADER.size)
        for name, shape in _layout(architecture).items():
            weights[name] = torch.from_numpy(np.fromfile(file, "<f4", math.prod(shape)).reshape(shape))
    return Reference(architecture, weights, rope_turns_neighbours=True)
