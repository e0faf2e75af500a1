"""Loads a Hugging Face model of the Llama or GPT-2 families as a checkpoint, and reads and writes its config.json."""

import re

import torch

from extras.huggingface.architecture import Architecture
from extras.huggingface.files import Json, import_tokenizer, model_folder, read_json
from extras.huggingface.weights import Weights, flip_gpt2_matrices, from_hf, hf_names
from parts.errors import UserError, import_optional, note
from parts.files import Checkpoint

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# config.json's key for each of our settings.
_LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "max_context": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_size",
    "head_dim": "head_dim",
    "mlp_hidden": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "max_context": "n_positions",
    "n_layer": "n_layer",
    "n_head": "n_head",
    "n_embd": "n_embd",
    "mlp_hidden": "n_inner",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
}
# config.json's key for each number of our rope_scaling, in order.
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Old files store these buffers along with the weights.
_CONSTANT_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")


def import_model(name: str) -> Checkpoint:
    folder = model_folder(name, ["config.json", "adapter_config.json"])
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{name} holds a PEFT adapter, which is not applied here. Merge it into a new folder with "
            "peft.AutoPeftModelForCausalLM.from_pretrained(OLD).merge_and_unload().save_pretrained(NEW), "
            "and save the tokenizer there too."
        )
    if not (folder / "config.json").is_file():
        raise UserError(f"there is no checkpoint at {name}. Train one with train.py, or name a run or a .pt file.")

    # Check the small files before the weights are downloaded.
    architecture = read_config(read_json(folder / "config.json"), name)
    tokenizer = import_tokenizer(name)
    if tokenizer.vocab_size > architecture.vocab_size:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.vocab_size:,} ids, but its embedding has only "
            f"{architecture.vocab_size:,} rows. In transformers, call model.resize_token_embeddings(len(tokenizer)) "
            "and save the model again."
        )

    # Read the weights. If the model was saved without its head, their names lack the usual prefix.
    weights = read_weights(name)
    prefix = "transformer." if architecture.is_gpt2 else "model."
    if not any(key.startswith(prefix) for key in weights):
        weights = {key if key.startswith("lm_head.") else prefix + key: tensor for key, tensor in weights.items()}
    ours = adopt_weights(flip_gpt2_matrices(weights), architecture, name)
    return {"step": 0, "settings": architecture.settings(), "model": ours, "tokenizer": tokenizer.state()}


def adopt_weights(weights: Weights, architecture: Architecture, name: str) -> Weights:
    """Convert weights from Hugging Face's names to ours. Refuse the model if one is missing or left over.

    If the weights hold a head that differs from the embedding, this sets `architecture.tie_embeddings` to False.
    """
    # Drop the constant buffers, and any all-zero bias of attention's output projection, which export.py may add.
    weights = {key: tensor for key, tensor in weights.items() if not _CONSTANT_BUFFERS.search(key)}
    weights = {key: tensor for key, tensor in weights.items() if not key.endswith("o_proj.bias") or tensor.any()}
    for key, tensor in weights.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(f"{name} is quantized: {key} is {tensor.dtype}. Use the model that it was made from.")

    # Tied embeddings may be stored under the embedding's name, the head's name or both.
    if architecture.tie_embeddings and "lm_head.weight" in weights:
        embedding = "transformer.wte.weight" if architecture.is_gpt2 else "model.embed_tokens.weight"
        weights.setdefault(embedding, weights["lm_head.weight"])
        if torch.equal(weights[embedding], weights["lm_head.weight"]):
            del weights["lm_head.weight"]
        else:
            note(f"{name} should have tied embeddings, but stores another head. Using that head.")
            architecture.tie_embeddings = False

    # The names must be exactly those that the architecture has.
    expected = set(hf_names(architecture))
    missing = expected - weights.keys()
    if missing:
        raise UserError(f"{name} is incomplete: it lacks {min(missing)}. Get the model again.")
    left_over = weights.keys() - expected
    if left_over:
        raise UserError(
            f"{name} has weights that model.py has no place for, such as {min(left_over)}. "
            "Without them it would be another model, so it cannot be read."
        )
    return from_hf(weights, architecture)


def read_weights(name: str) -> Weights:
    # Prefer safetensors. The older .bin files are downloaded only if there are none.
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        files = sorted(model_folder(name, [pattern]).glob(pattern))
        if files:
            break
    else:
        raise UserError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")

    # A large model is split over several files.
    weights: Weights = {}
    for file in files:
        safetensors = import_optional("safetensors.torch", "reading this model") if file.suffix != ".bin" else None
        try:
            if safetensors:
                tensors = safetensors.load_file(file)
            else:
                tensors = torch.load(file, "cpu", weights_only=True)
        except Exception:
            raise UserError(f"{file} is damaged, or holds more than tensors. Get the model again.") from None
        repeated = tensors.keys() & weights.keys()
        if repeated:
            raise UserError(
                f"{name} has {min(repeated)} both in {file.name} and in another file. Keep one model there."
            )
        weights |= tensors
    return weights


def read_config(config: Json, name: str) -> Architecture:
    """Read the config.json of the model `name`. Refuse the model if model.py cannot compute it."""
    family = config.get("model_type")
    if family == "wrenlm":
        raise UserError(f"{name} carries its own code, which wrenlm never runs. Open the run that it was made from.")
    if family not in _CLASSES:
        raise UserError(f"{name} is of the family {family}. The supported families are {', '.join(_CLASSES)}.")
    if config.get("quantization_config") or config.get("quantization"):
        raise UserError(f"{name} is quantized. Use the model that it was made from, in 16 or 32 bits.")

    # A null stands for the default, except that a null sliding_window means no window.
    stated = {key: value for key, value in config.items() if value is not None or key == "sliding_window"}
    try:
        if family == "gpt2":
            architecture, unsupported = _read_gpt2(stated)
        else:
            architecture, unsupported = _read_llama(stated)
    except KeyError as error:
        raise UserError(f"{name} is incomplete: its config.json lacks {error}. Get the model again.") from None
    features = [feature for feature, present in unsupported.items() if present]
    if features:
        raise UserError(f"{name} uses features that model.py lacks: {', '.join(features)}. Choose another model.")
    return architecture


def _read_llama(config: Json) -> tuple[Architecture, dict[str, object]]:
    """Return the architecture, and for each feature that model.py lacks, whether this model uses it."""
    family = config["model_type"]
    heads = config["num_attention_heads"]
    defaults = {
        "num_key_value_heads": heads,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "head_dim": 128 if family == "qwen3" else config["hidden_size"] // heads,
    }
    config = defaults | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    windows = _layer_windows(config)
    architecture = Architecture(
        is_gpt2=False,
        **{ours: config[theirs] for ours, theirs in _LLAMA_KEYS.items()},
        window=max(windows),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or config.get("attention_bias", False),
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta", 10000)),
        rope_scaling=[float(rope[key]) for key in _LLAMA3_ROPE] if rope_type == "llama3" else [],
    )
    return architecture, {
        f"rope_scaling of the type {rope_type}": rope_type not in ("default", "llama3"),
        "partial_rotary_factor": (config | rope).get("partial_rotary_factor", 1) != 1,
        "biases in the MLP": config.get("mlp_bias"),
        "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
        "a window in only some layers": len(windows) > 1,
    }


def _layer_windows(config: Json) -> set[int]:
    """Return the layers' sliding window sizes, with 0 for no window. The defaults are those of transformers."""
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
    """Return the architecture, and for each feature that model.py lacks, whether this model uses it."""
    config = {"n_inner": 4 * config["n_embd"], "tie_word_embeddings": True, "layer_norm_epsilon": 1e-5} | config
    activation = config.get("activation_function", "gelu_new")
    architecture = Architecture(
        is_gpt2=True,
        **{ours: config[theirs] for ours, theirs in _GPT2_KEYS.items()},
        n_kv_head=config["n_head"],
        head_dim=config["n_embd"] // config["n_head"],
        exact_gelu=activation == "gelu",
    )
    usual_scale = config.get("scale_attn_weights", True) and not config.get("scale_attn_by_inverse_layer_idx")
    return architecture, {
        "an activation other than GELU": activation not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
        "its own scaling of attention": not usual_scale,
    }


def write_config(architecture: Architecture, family: str) -> Json:
    """Return the content of config.json, with the keys that both transformers 4 and 5 read."""
    keys = _GPT2_KEYS if architecture.is_gpt2 else _LLAMA_KEYS
    config: Json = {"architectures": [_CLASSES[family]], "model_type": family}
    config |= {theirs: getattr(architecture, ours) for ours, theirs in keys.items()}
    if architecture.is_gpt2:
        return config | {"activation_function": "gelu" if architecture.exact_gelu else "gelu_new"}
    config |= {"hidden_act": "silu", "rope_theta": architecture.rope_theta}
    if family in ("llama", "qwen3"):
        config["attention_bias"] = architecture.qkv_bias
    if family != "llama":
        config["sliding_window"] = architecture.window or None
    if family in ("qwen2", "qwen3"):
        config |= {"use_sliding_window": architecture.window > 0, "max_window_layers": 0}
    if architecture.rope_scaling:
        *factors, original_context = architecture.rope_scaling
        values = [*factors, int(original_context)]
        config["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_LLAMA3_ROPE, values, strict=True))}
    return config
