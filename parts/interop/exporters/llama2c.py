"""The model file that llama2.c's run.c reads, and its tokenizer beside it."""

import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parts.interop.exporters import is_llama_bpe, refuse
from parts.interop.hf_layout import interleave_rotary, is_gpt2
from parts.tokenizers.base import SPACE_MARK

_ATTENTION = ("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_MLP = ("post_attention_layernorm", "mlp.gate_proj", "mlp.down_proj", "mlp.up_proj")


def write(weights: dict[str, Tensor], settings: dict[str, Any], tokenizer: Any, path: Path, dtype: str) -> None:
    refuse(
        "llama2c",
        {
            f"{dtype} weights": dtype != "f32",
            "the variant classic": is_gpt2(settings),
            "a sliding window": settings["window"],
            "qk_norm": settings["qk_norm"],
            "a rope_theta other than 10000": settings.get("rope_theta", 10000) != 10000,
            "a norm_eps other than 1e-5": settings["norm_eps"] != 1e-5,
            f"this {tokenizer.kind} tokenizer": not is_llama_bpe(tokenizer),
            "a vocabulary padded beyond the tokenizer's": settings["vocab_size"] != tokenizer.vocab_size,
        },
    )
    tensors = [weights["model.embed_tokens.weight"]]
    for part in _ATTENTION + _MLP:  # each kind of matrix for all layers, then the next kind
        heads = {"self_attn.q_proj": settings["n_head"], "self_attn.k_proj": settings["n_kv_head"]}.get(part)
        layers = (weights[f"model.layers.{i}.{part}.weight"] for i in range(settings["n_layer"]))
        tensors += [interleave_rotary(weight, heads) if heads else weight for weight in layers]
    unread_rope_tables = torch.zeros(settings["block_size"], settings["n_embd"] // settings["n_head"])
    tensors += [weights["model.norm.weight"], unread_rope_tables]
    tied = settings["tie_embeddings"]
    shape = [settings[key] for key in ("n_embd", "mlp_hidden", "n_layer", "n_head", "n_kv_head")]
    with open(path, "wb") as file:
        # A negative vocabulary size says that a head of its own comes last.
        file.write(struct.pack("<7i", *shape, settings["vocab_size"] * (1 if tied else -1), settings["block_size"]))
        for tensor in tensors if tied else [*tensors, weights["lm_head.weight"]]:
            file.write(tensor.numpy().astype("<f4").tobytes())

    texts = [tokenizer.model.id_to_piece(i).replace(SPACE_MARK, " ").encode() for i in range(tokenizer.vocab_size)]
    texts[1:3] = b"\n<s>\n", b"\n</s>\n"  # spelt so that no text merges into them
    with open(path.with_suffix(".tokenizer.bin"), "wb") as file:
        file.write(struct.pack("<i", max(map(len, texts))))
        for index, text in enumerate(texts):
            file.write(struct.pack("<fi", tokenizer.model.get_score(index), len(text)) + text)
