"""Loads a ckpt.pt from nanoGPT as the variant classic, or one from llama2.c as the plain model."""

from pathlib import Path

import torch

from configurator import Values
from extras.huggingface.architecture import Architecture
from extras.huggingface.files import import_tokenizer
from extras.huggingface.models import adopt_weights
from extras.huggingface.weights import Weights, reorder_rotary
from extras.nanogpt.token_folders import GPT2_SIZES, read_meta_pickle
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.tokenizer import Tokenizer, load_tokenizer

# Hugging Face's word for each part of a llama2.c weight's name.
_LLAMA2C_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


def import_checkpoint(file: Path, saved: Checkpoint) -> Checkpoint:
    """Convert `saved`, which torch.load has read from `file`, to one of our checkpoints."""
    args = saved["model_args"]
    config = saved.get("config", {})

    # Convert the weights. torch.compile may have added a prefix to their names.
    weights = {name.removeprefix("_orig_mod."): tensor.detach() for name, tensor in saved.get("model", {}).items()}
    is_nanogpt = "transformer.wte.weight" in weights
    try:
        if is_nanogpt:
            architecture, weights = _from_nanogpt(weights, args)
        else:
            architecture, weights = _from_llama2c(weights, args)
    except KeyError as error:
        raise UserError(f"{file} lacks {error}, so it was written by edited code, and cannot be read.") from None
    ours = adopt_weights(weights, architecture, str(file))

    # The file holds no tokenizer. Both programs keep it under their repo's root, which is usually two levels up.
    roots = [*file.resolve().parents[:3], Path.cwd()]
    if is_nanogpt:
        tokenizer = _nanogpt_tokenizer(file, roots, config.get("dataset", ""), architecture.vocab_size)
    else:
        tokenizer = _llama2c_tokenizer(file, roots, architecture.vocab_size)

    step = saved.get("iter_num", 0)
    program = "nanoGPT" if is_nanogpt else "llama2.c"
    note(f"loaded {file}, from step {step:,}, as the model of unedited {program}")
    return {"step": step, "settings": architecture.settings(), "model": ours, "tokenizer": tokenizer.state()}


def _from_nanogpt(weights: Weights, args: Values) -> tuple[Architecture, Weights]:
    """nanoGPT's weights already have Hugging Face's names."""
    architecture = Architecture(
        is_gpt2=True,
        vocab_size=len(weights["transformer.wte.weight"]),
        max_context=len(weights["transformer.wpe.weight"]),
        n_layer=args["n_layer"],
        n_head=args["n_head"],
        n_kv_head=args["n_head"],
        n_embd=args["n_embd"],
        head_dim=args["n_embd"] // args["n_head"],
        mlp_hidden=len(weights["transformer.h.0.mlp.c_fc.weight"]),
        tie_embeddings=True,
        norm_eps=1e-5,
        exact_gelu=True,
    )

    # A model trained with bias=False gets biases of zero, which do not change its logits.
    zero_biases = {}
    for name, tensor in weights.items():
        if name.startswith(("transformer.h.", "transformer.ln_f.")) and name.endswith(".weight"):
            zero_biases[name.removesuffix("weight") + "bias"] = torch.zeros(len(tensor))
    return architecture, zero_biases | weights


def _from_llama2c(weights: Weights, args: Values) -> tuple[Architecture, Weights]:
    architecture = Architecture(
        is_gpt2=False,
        vocab_size=len(weights["tok_embeddings.weight"]),
        max_context=args["max_seq_len"],
        n_layer=args["n_layers"],
        n_head=args["n_heads"],
        n_kv_head=args.get("n_kv_heads") or args["n_heads"],
        n_embd=args["dim"],
        head_dim=args["dim"] // args["n_heads"],
        mlp_hidden=len(weights["layers.0.feed_forward.w1.weight"]),
        tie_embeddings=True,
        norm_eps=args.get("norm_eps", 1e-5),
    )
    renamed = {}
    for name, tensor in weights.items():
        hf_name = ".".join(_LLAMA2C_NAMES.get(word, word) for word in name.split("."))
        renamed[hf_name] = tensor
    return architecture, reorder_rotary(renamed, architecture, to_neighbours=False)


def _nanogpt_tokenizer(file: Path, roots: list[Path], dataset: str, vocab_size: int) -> Tokenizer:
    if vocab_size in GPT2_SIZES:
        note("using GPT-2's tokenizer, as nanoGPT does for a vocabulary of this size")
        return import_tokenizer("gpt2")
    paths = [file.with_name("meta.pkl")]
    paths += [root / "data" / dataset / "meta.pkl" for root in roots]
    for path in paths:
        tokenizer = read_meta_pickle(path) if path.is_file() else None
        if tokenizer and tokenizer.vocab_size == vocab_size:
            note(f"using the tokenizer in {path}")
            return tokenizer
    raise UserError(
        f"{file} holds no tokenizer, and there is no data/{dataset}/meta.pkl of {vocab_size:,} ids near it. "
        "Copy the dataset's meta.pkl beside it."
    )


def _llama2c_tokenizer(file: Path, roots: list[Path], vocab_size: int) -> Tokenizer:
    names = [f"tok{vocab_size}.model", f"data/tok{vocab_size}.model", "tokenizer.model"]
    for path in [root / name for root in roots for name in names]:
        tokenizer = load_tokenizer("sentencepiece", path.read_bytes()) if path.is_file() else None
        if tokenizer and tokenizer.vocab_size == vocab_size:
            note(f"using the tokenizer {path}")
            return tokenizer
    raise UserError(
        f"{file} holds no tokenizer, and there is no tokenizer.model or tok{vocab_size}.model of {vocab_size:,} ids "
        "near it. Copy the one that it was trained with beside it."
    )
