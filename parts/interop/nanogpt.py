"""The ckpt.pt of nanoGPT, opened as the variant classic, and that of llama2.c, opened as the plain model."""

import shlex
import zipfile
from pathlib import Path

import torch

from configurator import Values
from parts.data.datasets import find_dataset
from parts.data.foreign import GPT2_SIZES, read_meta_pickle
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.interop.architecture import Architecture
from parts.interop.hf_layout import Weights, reorder_rotary
from parts.interop.huggingface import adopt_weights
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.importing import import_tokenizer
from parts.tokenizers.loading import load_tokenizer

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


def import_checkpoint(path: Path) -> Checkpoint | None:
    """From the file, or the folder that holds ckpt.pt. None if neither program wrote it."""
    file = path / "ckpt.pt" if path.is_dir() else path
    try:
        if zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
            return None
        saved = torch.load(file, map_location="cpu", weights_only=True)
        args, config = saved["model_args"], saved.get("config", {})
        # A compiled model's names have a prefix.
        weights = {name.removeprefix("_orig_mod."): tensor.detach() for name, tensor in saved["model"].items()}
    except Exception:
        return None
    is_nanogpt = "transformer.wte.weight" in weights
    if not is_nanogpt and "tok_embeddings.weight" not in weights:
        return None
    try:
        architecture, weights = _from_nanogpt(weights, args) if is_nanogpt else _from_llama2c(weights, args)
    except KeyError as error:
        raise UserError(f"{file} lacks {error}, so it was written by edited code, and cannot be read.") from None
    ours = adopt_weights(weights, architecture, str(file))

    # The file holds no tokenizer. Each program finds that from its own folder, which is usually two levels up.
    roots = [*file.resolve().parents[:3], Path.cwd()]
    if is_nanogpt:
        tokenizer = _nanogpt_tokenizer(file, roots, config.get("dataset", ""), architecture.vocab_size)
    else:
        tokenizer = _llama2c_tokenizer(file, roots, architecture.vocab_size)
    step = saved.get("iter_num", 0)
    note(f"loaded {file}, from step {step:,}, as the model of unedited {'nanoGPT' if is_nanogpt else 'llama2.c'}")
    return {"step": step, "settings": architecture.settings(), "model": ours, "tokenizer": tokenizer.state()}


def _from_nanogpt(weights: Weights, args: Values) -> tuple[Architecture, Weights]:
    """Its names are Hugging Face's."""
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
    zero_biases = {}  # which change nothing, for a model made with bias=False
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
        renamed[".".join(_LLAMA2C_NAMES.get(word, word) for word in name.split("."))] = tensor
    return architecture, reorder_rotary(renamed, architecture, to_neighbours=False)


def _nanogpt_tokenizer(file: Path, roots: list[Path], dataset: str, vocab_size: int) -> Tokenizer:
    if vocab_size in GPT2_SIZES:
        note("using GPT-2's tokenizer, as nanoGPT does for a vocabulary of this size")
        return import_tokenizer("gpt2")
    for path in [file.with_name("meta.pkl"), *(root / "data" / dataset / "meta.pkl" for root in roots)]:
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


# Its train_gpt2.py has no setting that train.py lacks. Any two of these give it away.
_TRAIN_GPT2 = {"wandb_project": "owt", "wandb_run_name": "gpt2-124M", "lr_decay_iters": 600_000}
_SHAPE = ("n_layer", "n_head", "n_embd", "block_size")


def translate(given: Values, their_keys: list[str]) -> Values:
    """`given` in train.py's terms. Whatever would run as something else than meant is refused, in one message."""
    theirs = {key: given[key] for key in their_keys}
    ours = {key: value for key, value in given.items() if key not in theirs}
    is_new_model = given.get("init_from", "scratch") == "scratch" and not (
        given.get("resume") or given.get("resume_from")
    )
    is_train_gpt2 = sum(given.get(key) == value for key, value in _TRAIN_GPT2.items()) >= 2
    shape_left_out = [key for key in _SHAPE if key not in given] if is_new_model else []
    if not theirs and not (is_train_gpt2 and shape_left_out):
        return given

    equivalents = []  # these can be carried out
    if "always_save_checkpoint" in theirs:
        equivalents.append("always_save_checkpoint is not needed, as both best.pt and latest.pt are kept")
    if "backend" in theirs:
        equivalents.append("backend follows --device, with nccl for cuda and otherwise gloo")
    eval_only = _is_true(theirs.get("eval_only"))
    if "eval_only" in theirs and not eval_only:
        equivalents.append("eval_only=False is not needed, as evaluate.py has that job")
    if _is_true(theirs.get("decay_lr")):
        equivalents.append("decay_lr=True is --schedule=cosine")
        ours["schedule"] = "cosine"
    elif "decay_lr" in theirs:
        equivalents.append("decay_lr=False is --schedule=constant --warmup_iters=0")
        ours |= {"schedule": "constant", "warmup_iters": 0}

    obstacles = []  # and these cannot
    if eval_only:
        obstacles.append(f"in place of eval_only, run `{_evaluate_command(given)}`")
    if "bias" in theirs:
        obstacles.append("leave out bias: the plain model has no biases, and --variants=classic has them all")
    if shape_left_out:
        obstacles.append(
            f"put config/124M.py first for nanoGPT's defaults: here {', '.join(shape_left_out)} and the learning rate "
            "default to those of a far smaller model"
        )
    elif is_new_model and "variants" not in given:
        obstacles.append("add --variants=classic for nanoGPT's GPT-2 block, or --variants= for the Llama block")
    dataset = given.get("dataset")
    if isinstance(dataset, str) and ":" not in dataset and not find_dataset(dataset):
        obstacles.append(
            f"there is no data/{dataset}: give the path of nanoGPT's folder as --dataset, or run prepare.py"
        )
    if obstacles:
        raise UserError(f"these are nanoGPT's settings. {_sentences(obstacles, equivalents)} See docs/training.md.")
    note(f"nanoGPT's settings: {'; '.join(equivalents)}")
    return ours


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def _evaluate_command(given: Values) -> str:
    model = given.get("init_from", "resume")
    if model in ("resume", "scratch"):
        model = given.get("out_dir", "RUN")
    return shlex.join(["python", "evaluate.py", f"--ckpt={model}", f"--dataset={given.get('dataset', 'openwebtext')}"])


def _sentences(obstacles: list[str], equivalents: list[str]) -> str:
    needed = " ".join(f"({number}) {text[0].upper()}{text[1:]}." for number, text in enumerate(obstacles, 1))
    return f"{needed} Also, {'; '.join(equivalents)}." if equivalents else needed
