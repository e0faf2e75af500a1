"""A Hugging Face model of the Llama or GPT-2 family, read as if it were one of this repo's checkpoints."""

import re

import torch

from parts.errors import UserError, import_extra, note
from parts.files import Checkpoint
from parts.interop.architecture import Architecture
from parts.interop.hf_config import read_config
from parts.interop.hf_layout import Weights, flip_gpt2_matrices, from_hf, hf_names
from parts.tokenizers.importing import import_tokenizer, model_folder, read_json

_CONSTANTS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")  # old files store these buffers


def import_model(name: str) -> Checkpoint:
    config = read_json(model_folder(name, ["config.json"]) / "config.json")
    try:
        architecture = read_config(config, name)
    except KeyError as error:
        raise UserError(f"{name} is incomplete: its config.json lacks {error}. Get the model again.") from None
    weights = read_weights(name)
    prefix = "transformer." if architecture.is_gpt2 else "model."
    if not any(key.startswith(prefix) for key in weights):  # saved without its head
        weights = {key if key.startswith("lm_head.") else prefix + key: tensor for key, tensor in weights.items()}
    ours = adopt_weights(flip_gpt2_matrices(weights), architecture, name)
    tokenizer = import_tokenizer(name).state()
    return {"step": 0, "settings": architecture.settings(), "model": ours, "tokenizer": tokenizer}


def adopt_weights(weights: Weights, architecture: Architecture, name: str) -> Weights:
    """Ours from theirs, provided that each of theirs has a place. A head of its own unties `architecture`."""
    weights = {key: tensor for key, tensor in weights.items() if not _CONSTANTS.search(key)}
    for key, tensor in weights.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(f"{name} is quantized: {key} is {tensor.dtype}. Use the model that it was made from.")
    if architecture.tie_embeddings and "lm_head.weight" in weights:
        embedding = "transformer.wte.weight" if architecture.is_gpt2 else "model.embed_tokens.weight"
        weights.setdefault(embedding, weights["lm_head.weight"])  # tied tensors are stored under either name
        if torch.equal(weights[embedding], weights["lm_head.weight"]):
            del weights["lm_head.weight"]
        else:
            note(f"{name} should have tied embeddings, but stores another head. Using that head.")
            architecture.tie_embeddings = False
    expected = set(hf_names(architecture))
    if missing := expected - weights.keys():
        raise UserError(f"{name} is incomplete: it lacks {min(missing)}. Get the model again.")
    if left_over := weights.keys() - expected:
        raise UserError(
            f"{name} has weights that model.py has no place for, such as {min(left_over)}. "
            "Without them it would be another model, so it cannot be read."
        )
    return from_hf(weights, architecture)


def read_weights(name: str) -> Weights:
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := sorted(model_folder(name, [pattern]).glob(pattern)):
            break
    else:
        raise UserError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")
    weights: Weights = {}
    for file in files:
        safetensors = import_extra("safetensors.torch", "reading this model") if file.suffix != ".bin" else None
        try:
            tensors = safetensors.load_file(file) if safetensors else torch.load(file, "cpu", weights_only=True)
        except Exception:
            raise UserError(f"{file} is damaged, or holds more than tensors. Get the model again.") from None
        if repeated := tensors.keys() & weights.keys():
            raise UserError(
                f"{name} has {min(repeated)} both in {file.name} and in another file. Keep one model there."
            )
        weights |= tensors
    return weights
