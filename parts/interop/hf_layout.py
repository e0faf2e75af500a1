"""How this repo's weights are named and cut in Hugging Face's Llama and GPT-2 families, in both directions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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


def is_gpt2(settings: dict[str, Any]) -> bool:
    return "classic" in settings["variants"].split(",")


def _pairs(settings: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each of our tensors, with those that are stacked to make it."""
    if not settings["tie_embeddings"]:
        yield "head.weight", ["lm_head.weight"]
    if is_gpt2(settings):
        yield "embedding.weight", ["transformer.wte.weight"]
        yield "before_blocks.positions.table", ["transformer.wpe.weight"]
        for part in ("weight", "bias"):
            yield f"norm.{part}", [f"transformer.ln_f.{part}"]
            for i in range(settings["n_layer"]):
                for ours, theirs in _GPT2_BLOCK.items():
                    yield f"blocks.{i}.{ours}.{part}", [f"transformer.h.{i}.{theirs}.{part}"]
        return
    yield "embedding.weight", ["model.embed_tokens.weight"]
    yield "norm.weight", ["model.norm.weight"]
    for i in range(settings["n_layer"]):
        for ours, stacked in _LLAMA_BLOCK.items():
            if settings["qk_norm"] or ours not in ("attention.q_norm", "attention.k_norm"):
                yield f"blocks.{i}.{ours}.weight", [f"model.layers.{i}.{name}.weight" for name in stacked]


def is_transposed(name: str, tensor: Tensor) -> bool:
    """GPT-2 keeps its blocks' matrices as (inputs, outputs)."""
    return name.startswith("transformer.h.") and tensor.dim() == 2


def to_hf(weights: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    kv_rows = settings["n_embd"] // settings["n_head"] * settings["n_kv_head"]
    result = {}
    for ours, names in _pairs(settings):
        tensor = weights[ours]
        parts = tensor.split([settings["n_embd"], kv_rows, kv_rows]) if len(names) == 3 else tensor.chunk(len(names))
        for name, part in zip(names, parts, strict=True):
            result[name] = (part.T if is_transposed(name, part) else part).clone(memory_format=torch.contiguous_format)
    return result


def from_hf(weights: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    result = {}
    for ours, names in _pairs(settings):
        # A model saved without its head lacks the first word of each name.
        tensor = torch.cat([weights[name if name in weights else name.partition(".")[2]] for name in names]).float()
        result[ours] = tensor.T if is_transposed(names[0], tensor) else tensor
    return {"head.weight": result["embedding.weight"]} | result


def interleave_rotary(weight: Tensor, heads: int) -> Tensor:
    """Reorder a query or key matrix for a RoPE that turns neighbouring channels together, as llama.cpp's does."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
