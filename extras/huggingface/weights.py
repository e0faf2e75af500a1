"""Converts weights between this repo's names and layout and those of Hugging Face's Llama and GPT-2 families."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from extras.huggingface.architecture import Architecture

Weights = dict[str, Tensor]

# Hugging Face's names for each layer of a block. Where there are several, our matrix is theirs concatenated by rows.
_LLAMA_BLOCK = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.out": ["mlp.down_proj"],
}
_GPT2_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.out": "mlp.c_proj",
}


def tensor_names(architecture: Architecture) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each of our tensors, with the names of the Hugging Face tensors that are stacked to make it."""
    if not architecture.tie_embeddings:
        yield "head.weight", ["lm_head.weight"]

    if architecture.is_gpt2:
        yield "embedding.weight", ["transformer.wte.weight"]
        yield "before_blocks.positions.table", ["transformer.wpe.weight"]
        for part in ("weight", "bias"):
            yield f"norm.{part}", [f"transformer.ln_f.{part}"]
            for i in range(architecture.n_layer):
                for ours, theirs in _GPT2_BLOCK.items():
                    yield f"blocks.{i}.{ours}.{part}", [f"transformer.h.{i}.{theirs}.{part}"]
        return

    yield "embedding.weight", ["model.embed_tokens.weight"]
    yield "norm.weight", ["model.norm.weight"]
    for i in range(architecture.n_layer):
        for ours, stacked in _LLAMA_BLOCK.items():
            if architecture.qk_norm or ours not in ("attention.q_norm", "attention.k_norm"):
                yield f"blocks.{i}.{ours}.weight", [f"model.layers.{i}.{name}.weight" for name in stacked]
            if architecture.qkv_bias and ours == "attention.qkv":
                yield f"blocks.{i}.{ours}.bias", [f"model.layers.{i}.{name}.bias" for name in stacked]


def expected_shape(name: str, architecture: Architecture) -> tuple[int, ...]:
    """Return the shape that our tensor `name` has in an unedited model.py."""
    width = architecture.n_embd
    hidden = architecture.mlp_hidden
    head_dim = architecture.head_dim
    shapes = {
        "embedding": (architecture.vocab_size, width),
        "head": (architecture.vocab_size, width),
        "before_blocks.positions": (architecture.max_context, width),
        "attention.qkv": ((architecture.n_head + 2 * architecture.n_kv_head) * head_dim, width),
        "attention.q_norm": (head_dim,),
        "attention.k_norm": (head_dim,),
        "attention.out": (width, architecture.n_head * head_dim),
        "mlp.gate_up": (2 * hidden, width),
        "mlp.up": (hidden, width),
        "mlp.out": (width, hidden),
    }
    layer, _, part = re.sub(r"^blocks\.\d+\.", "", name).rpartition(".")
    shape = shapes.get(layer, (width,))  # All other layers are norms.
    return shape[:1] if part == "bias" else shape


def hf_names(architecture: Architecture) -> list[str]:
    return [name for _, names in tensor_names(architecture) for name in names]


def flip_gpt2_matrices(weights: Weights) -> Weights:
    """Transpose the matrices of GPT-2's blocks. transformers stores them as (inputs, outputs), unlike nn.Linear."""
    return {
        name: tensor.T if name.startswith("transformer.h.") and tensor.dim() == 2 else tensor
        for name, tensor in weights.items()
    }


def to_hf(weights: Weights, architecture: Architecture) -> Weights:
    """Return views of our tensors under Hugging Face's names. Every matrix is still (outputs, inputs)."""
    query_rows = architecture.n_head * architecture.head_dim
    key_rows = architecture.n_kv_head * architecture.head_dim
    result: Weights = {}
    for ours, names in tensor_names(architecture):
        tensor = weights[ours]
        if len(names) == 3:  # With grouped-query attention, q has more rows than k and v.
            parts = tensor.split([query_rows, key_rows, key_rows])
        else:
            parts = tensor.chunk(len(names))
        result.update(zip(names, parts, strict=True))
    return result


def from_hf(weights: Weights, architecture: Architecture) -> Weights:
    """The inverse of `to_hf`, in float32."""
    result = {ours: torch.cat([weights[name] for name in names]).float() for ours, names in tensor_names(architecture)}
    result.setdefault("head.weight", result["embedding.weight"])
    return result


def reorder_rotary(weights: Weights, architecture: Architecture, to_neighbours: bool) -> Weights:
    """Permute the rows of the query and key projections from one RoPE convention to the other.

    We and Hugging Face rotate channels i and i + D/2 together. llama.cpp and llama2.c rotate neighbouring channels.
    """
    half = architecture.head_dim // 2
    head_shape = (2, half) if to_neighbours else (half, 2)
    result = dict(weights)
    for name, tensor in weights.items():
        if "q_proj" in name or "k_proj" in name:
            result[name] = tensor.unflatten(0, (-1, *head_shape)).transpose(1, 2).flatten(0, 2)
    return result
