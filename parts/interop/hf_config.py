"""A Hugging Face model's config.json, read and written."""

from parts.errors import UserError
from parts.interop.architecture import Architecture
from parts.tokenizers.importing import Json

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# In the order of ModelConfig.rope_scaling.
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def read_config(config: Json, name: str) -> Architecture:
    """Refused unless model.py can compute the model called `name`. A key that is missing raises KeyError."""
    family = config.get("model_type")
    if family not in _CLASSES:
        raise UserError(f"{name} is of the family {family}. Those that can be read are {', '.join(_CLASSES)}.")
    if config.get("quantization_config") or config.get("quantization"):
        raise UserError(f"{name} is quantized. Use the model that it was made from, in 16 or 32 bits.")
    architecture, unsupported = _read_gpt2(config) if family == "gpt2" else _read_llama(config)
    if features := [feature for feature, present in unsupported.items() if present]:
        raise UserError(f"{name} uses what model.py lacks: {', '.join(features)}. Choose another model.")
    return architecture


def _read_llama(config: Json) -> tuple[Architecture, dict[str, object]]:
    family, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    windows = _layer_windows(config)
    architecture = Architecture(
        is_gpt2=False,
        vocab_size=config["vocab_size"],
        block_size=config["max_position_embeddings"],
        n_layer=config["num_hidden_layers"],
        n_head=heads,
        n_kv_head=config.get("num_key_value_heads") or heads,
        n_embd=width,
        head_dim=config.get("head_dim") or (128 if family == "qwen3" else width // heads),
        mlp_hidden=config["intermediate_size"],
        tie_embeddings=config.get("tie_word_embeddings", False),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        window=max(windows),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2",
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta", 10000)),
        rope_scaling=[float(rope[key]) for key in _LLAMA3_ROPE] if rope_type == "llama3" else [],
    )
    return architecture, {
        f"rope_scaling of the type {rope_type}": rope_type not in ("default", "llama3"),
        "partial_rotary_factor": (config | rope).get("partial_rotary_factor", 1) != 1,
        "biases other than Qwen2's": family != "qwen2" and (config.get("attention_bias") or config.get("mlp_bias")),
        "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
        "a window in only some layers": len(windows) > 1,
    }


def _layer_windows(config: Json) -> set[int]:
    """The windows that its layers have, with 0 for none. The defaults are those of transformers."""
    window = config.get("sliding_window", 4096) or 0
    if config["model_type"] == "mistral":
        return {window}
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return {0}
    if config.get("layer_types"):
        return {window if kind == "sliding_attention" else 0 for kind in config["layer_types"]}
    first_with_window = config.get("max_window_layers", 28)
    return {window if layer >= first_with_window else 0 for layer in range(config["num_hidden_layers"])}


def _read_gpt2(config: Json) -> tuple[Architecture, dict[str, object]]:
    activation = config.get("activation_function", "gelu_new")
    architecture = Architecture(
        is_gpt2=True,
        vocab_size=config["vocab_size"],
        block_size=config["n_positions"],
        n_layer=config["n_layer"],
        n_head=config["n_head"],
        n_kv_head=config["n_head"],
        n_embd=config["n_embd"],
        head_dim=config["n_embd"] // config["n_head"],
        mlp_hidden=config.get("n_inner") or 4 * config["n_embd"],
        tie_embeddings=config.get("tie_word_embeddings", True),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        exact_gelu=activation == "gelu",
    )
    usual_scale = config.get("scale_attn_weights", True) and not config.get("scale_attn_by_inverse_layer_idx")
    return architecture, {
        "an activation other than GELU": activation not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
        "its own scaling of attention": not usual_scale,
    }


def write_config(architecture: Architecture) -> Json:
    """With the keys that both transformers 4 and 5 read."""
    family = architecture.family
    config: Json = {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        "vocab_size": architecture.vocab_size,
        "tie_word_embeddings": architecture.tie_embeddings,
    }
    if architecture.is_gpt2:
        return config | {
            "n_positions": architecture.block_size,
            "n_layer": architecture.n_layer,
            "n_head": architecture.n_head,
            "n_embd": architecture.n_embd,
            "n_inner": architecture.mlp_hidden,
            "activation_function": "gelu" if architecture.exact_gelu else "gelu_new",
            "layer_norm_epsilon": architecture.norm_eps,
        }
    config |= {
        "max_position_embeddings": architecture.block_size,
        "num_hidden_layers": architecture.n_layer,
        "num_attention_heads": architecture.n_head,
        "num_key_value_heads": architecture.n_kv_head,
        "hidden_size": architecture.n_embd,
        "head_dim": architecture.head_dim,
        "intermediate_size": architecture.mlp_hidden,
        "hidden_act": "silu",
        "rms_norm_eps": architecture.norm_eps,
        "rope_theta": architecture.rope_theta,
    }
    if family != "llama":
        config["sliding_window"] = architecture.window or None
    if family in ("qwen2", "qwen3"):
        config |= {"use_sliding_window": architecture.window > 0, "max_window_layers": 0}
    if architecture.rope_scaling:
        *factors, original_context = architecture.rope_scaling
        values = [*factors, int(original_context)]
        config["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_LLAMA3_ROPE, values, strict=True))}
    return config
