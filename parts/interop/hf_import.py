"""A Hugging Face model of the Llama or GPT-2 family, read as if it were one of this repo's checkpoints."""

from pathlib import Path
from typing import Any

import torch

from parts.errors import UserError, import_extra
from parts.interop.hf_layout import from_hf
from parts.tokenizers.hf_folder import import_tokenizer, model_folder, read_json


def import_model(name: str) -> dict[str, Any]:
    config = read_json(model_folder(name, ["config.json"]) / "config.json")
    family = config.get("model_type")
    if family not in ("llama", "mistral", "qwen3", "gpt2"):
        raise UserError(f"{name} is of the family {family}. Those that can be read are llama, mistral, qwen3 and gpt2.")
    try:
        settings, unsupported = _gpt2_settings(config) if family == "gpt2" else _llama_settings(config)
        if features := [feature for feature, present in unsupported.items() if present]:
            raise UserError(f"{name} uses what model.py lacks: {', '.join(features)}. Choose another model.")
        weights = from_hf(_read_weights(name), settings)
    except KeyError as error:
        raise UserError(f"{name} is incomplete: it lacks {error}. Get the model again.") from None
    return {"step": 0, "settings": settings, "model": weights, "tokenizer": import_tokenizer(name).state()}


def _llama_settings(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    family, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    layer_types = set(config.get("layer_types") or ())
    windowed = family == "mistral" or (config.get("use_sliding_window") and layer_types != {"full_attention"})
    settings = {
        "variants": "",
        "vocab_size": config["vocab_size"],
        "block_size": config["max_position_embeddings"],
        "n_layer": config["num_hidden_layers"],
        "n_head": heads,
        "n_kv_head": config.get("num_key_value_heads") or heads,
        "n_embd": width,
        "mlp_hidden": config["intermediate_size"],
        "window": (config.get("sliding_window") or 0) if windowed else 0,
        "qk_norm": family == "qwen3",
        "tie_embeddings": config.get("tie_word_embeddings", False),
        "rope_theta": float(rope.get("rope_theta") or config.get("rope_theta", 10000)),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
    }
    return settings, {
        "rope_scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
        "partial_rotary_factor": (config | rope).get("partial_rotary_factor", 1) != 1,
        "biases": config.get("attention_bias") or config.get("mlp_bias"),
        "a head_dim other than hidden_size / heads": (config.get("head_dim") or width // heads) * heads != width,
        "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
        "a window in only some layers": len(layer_types) > 1
        or (windowed and not layer_types and config.get("max_window_layers")),
    }


def _gpt2_settings(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = {key: config[key] for key in ("vocab_size", "n_layer", "n_head", "n_embd")} | {
        "variants": "classic",
        "positions": "learned",
        "block_size": config["n_positions"],
        "n_kv_head": config["n_head"],
        "mlp_hidden": config.get("n_inner") or 4 * config["n_embd"],
        "window": 0,
        "qk_norm": False,
        "tie_embeddings": config.get("tie_word_embeddings", True),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
    }
    return settings, {
        "an activation other than gelu_new": config.get("activation_function", "gelu_new")
        not in ("gelu_new", "gelu_pytorch_tanh"),
        "its own scaling of attention": config.get("scale_attn_by_inverse_layer_idx")
        or not config.get("scale_attn_weights", True),
    }


def _read_weights(name: str) -> dict[str, torch.Tensor]:
    files: list[Path] = []
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        files = files or sorted(model_folder(name, [pattern]).glob(pattern))
    if not files:
        raise UserError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")
    weights: dict[str, torch.Tensor] = {}
    for file in files:
        safetensors = import_extra("safetensors.torch", "reading this model") if file.suffix != ".bin" else None
        try:
            weights |= safetensors.load_file(file) if safetensors else torch.load(file, "cpu", weights_only=True)
        except Exception:
            raise UserError(f"{file} is damaged, or holds more than tensors. Get the model again.") from None
    return weights
