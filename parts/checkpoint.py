"""Loads a model by name: a run, a .pt file of any release, another program's checkpoint, or a Hugging Face model.

A file is checked for damage and read onto the CPU. Reading it never runs code from it.
"""

import errno
import json
import zipfile
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

from model import Transformer
from parts.assembly import build_model, load_weights, model_settings, variant_names, variants_marked
from parts.datasets import find_dataset, open_dataset
from parts.errors import DamagedCheckpoint, UserError, note
from parts.files import Checkpoint
from parts.hub import hub_repo
from parts.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer, tokenizer_to_store

FORMAT = 3

# `upgrade` uses these. Earlier releases chose the first group of settings automatically for any run, and the second
# group for a run with a budget or a fine-tune.
_CHOSEN_FOR_ANY_RUN = (
    *("block_size", "batch_size", "max_iters", "warmup_iters", "eval_interval", "eval_iters"),
    *("shortlist", "copying"),
)
_CHOSEN_FOR_A_PLAN = (
    *("n_layer", "n_head", "n_embd", "mlp_hidden", "tie_embeddings", "qk_norm", "rope_theta", "init_std", "dropout"),
    *("gradient_accumulation_steps", "shift_windows", "sampled_softmax", "compile"),
    *("schedule", "decay_fraction", "min_lr", "learning_rate", "optimizer", "beta1", "beta2", "weight_decay"),
    *("muon_lr", "muon_momentum", "muon_split"),
)


def load_model(
    name: str, device: torch.device | str = "cpu", allow_changed_model: bool = False
) -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    model = model_of(saved, allow_changed_model).to(device)
    return model, load_tokenizer(**saved["tokenizer"])


def open_checkpoint(name: str) -> Checkpoint:
    """Open a .pt file, a run folder, a checkpoint of nanoGPT or llama2.c, or a Hugging Face model."""
    path = Path(name).expanduser()
    files = _checkpoint_files(path)

    # A name without any checkpoint file can only be a Hugging Face model.
    if not files:
        if not hub_repo(name) and not any(path.glob("*config.json")):
            raise UserError(
                f"there is no checkpoint at {name}. Name a run, a .pt file, or a Hugging Face model as hf:OWNER/NAME."
            )
        from extras.huggingface.models import import_model

        return import_model(name)

    # Use the first file that can be read. In a run folder, best.pt comes before latest.pt.
    for file in files:
        try:
            saved = read_checkpoint(file)
        except DamagedCheckpoint as error:
            content = _load(file, checked=True, mapped=False)
            if isinstance(content, dict) and "model_args" in content:  # nanoGPT and llama2.c both write this key.
                from extras.nanogpt.checkpoints import import_checkpoint

                return import_checkpoint(file, content)
            if file == files[-1]:
                raise
            note(f"{error}; trying the run's next checkpoint")
        else:
            break

    unfinished = "; that run is unfinished" if is_unfinished(saved) else ""
    note(f"loaded {saved['file']}, from step {saved['step']:,} of {saved['settings']['max_iters']:,}{unfinished}")
    return saved


def existing_tokenizer(name: str) -> Tokenizer:
    """Load the tokenizer that `name` refers to: a tokenizer file, a dataset's tokenizer or a model's."""
    path = Path(name).expanduser()
    is_hugging_face_file = path.is_file() and path.name in ("tokenizer.json", "tokenizer_config.json")
    if path.is_file() and path.suffix != ".pt" and not is_hugging_face_file:
        return _read_tokenizer_file(path)
    if find_dataset(name):
        return open_dataset(name)[0]
    if _checkpoint_files(path) and not is_hugging_face_file:
        return load_tokenizer(**open_checkpoint(name)["tokenizer"])
    if not path.exists() and not hub_repo(name):
        raise UserError(f"there is no tokenizer at {name}. Check the path, or name a Hub model as hf:OWNER/NAME.")
    from extras.huggingface.files import import_tokenizer

    # The files beside a tokenizer.json name its special tokens, so its whole folder is read.
    return import_tokenizer(str(path.parent) if is_hugging_face_file else name)


def _read_tokenizer_file(path: Path) -> Tokenizer:
    """Read one of a dataset's tokenizer files, a sentencepiece model, or a JSON table of characters."""
    kinds = {file_name: kind for kind, file_name in FILE_NAMES.items()}
    if path.suffix != ".json" or path.name in kinds:
        return load_tokenizer(kinds.get(path.name, "sentencepiece"), path.read_bytes())
    try:
        table = json.loads(path.read_bytes())
        characters = {index: character for character, index in table.items() if len(character) == 1}
        in_order = [characters[index] for index in range(len(table))]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f'{path} is not a table of characters, such as {{"a": 0, "b": 1}}. '
            "A Hugging Face tokenizer's file must be named tokenizer.json."
        ) from None
    return load_tokenizer("char", json.dumps(in_order).encode())


def _checkpoint_files(path: Path) -> list[Path]:
    """Return the checkpoint files at `path`, in order of preference."""
    candidates = [path, path / "best.pt", path / "latest.pt"]
    if not (path / "config.json").is_file():
        candidates.append(path / "ckpt.pt")  # nanoGPT and llama2.c use this name.
    return [file for file in candidates if file.is_file()]


def is_unfinished(saved: Checkpoint) -> bool:
    """Whether the run that wrote this file has steps left to take, judged by its latest.pt."""
    with suppress(OSError, UserError):
        saved = read_checkpoint(saved["file"].with_name("latest.pt"), peek=True)
    if "progress" not in saved:
        return False
    out_of_patience = 0 < saved["settings"]["patience"] <= saved["progress"]["evaluations_since_best"]
    return saved["step"] < saved["settings"]["max_iters"] and not out_of_patience


def training_data_of(saved: Checkpoint) -> dict[str, list[str]]:
    """Return the "names" and "fingerprints" of the datasets that trained this model and its base models."""
    earlier = (saved.get("source") or {}).get("trained_on", {})
    dataset = saved["settings"].get("dataset", [])
    names = [dataset] if isinstance(dataset, str) else list(dataset)
    return {
        "names": earlier.get("names", []) + names,
        "fingerprints": earlier.get("fingerprints", []) + saved.get("data", {}).get("sources", []),
    }


def model_of(saved: Checkpoint, allow_changed_model: bool = False, **changes: object) -> Transformer:
    """Build the stored model on the CPU, in eval mode, without the variants that only training uses."""
    refuse_unknown_settings(saved)
    names = variant_names(saved["settings"]["variants"])
    needed = sorted(set(names) - set(variants_marked(names, "TRAINING_ONLY")))
    model = build_model(saved["settings"] | changes | {"variants": needed})
    weights = saved["model"]
    if needed != names:
        weights = {name: weights[name] for name in weights.keys() & model.state_dict().keys()}
    load_weights(model, weights)
    check_probe(model, saved, allow_changed_model)
    return model.eval()


def refuse_unknown_settings(saved: Checkpoint) -> None:
    known = model_settings(saved["settings"]["variants"])
    unknown = set(saved.get("model_settings", ())) - set(known)
    if unknown:
        raise UserError(
            f"{saved['file']} has model settings that this code does not know: {', '.join(sorted(unknown))}. "
            "Open it with the code that trained it, which the run's folder records."
        )


def check_probe(model: Transformer, saved: Checkpoint, allow_changed_model: bool) -> bool:
    """Return whether `model`, with the stored weights, gives the logits that it gave when it was saved."""
    is_same = "probe" not in saved or model.answers_probe(saved["probe"])
    if not (is_same or allow_changed_model):
        raise UserError(
            f"the model has changed: this code computes different logits from {saved['file']} than the code that saved "
            "it. Copy model.py and any variants back from the run's code/STEP/, or add --allow_changed_model to use "
            "the old weights in the new model. A new run needs another --out_dir."
        )
    return is_same


def read_checkpoint(path: Path, peek: bool = False) -> Checkpoint:
    """Read a checkpoint. `peek` is quick: it neither reads nor checks the weights and the optimizer state."""
    while True:
        modified = path.stat().st_mtime_ns
        try:
            saved = _load(path, checked=not peek, mapped=peek)
            if not isinstance(saved, dict) or not saved.keys() >= {"format", "step", "model", "settings", "tokenizer"}:
                raise DamagedCheckpoint(f"{path} is damaged, or is not a wrenlm checkpoint")
            saved = upgrade(saved | {"file": path})
            if peek:
                if "probe" in saved:  # Windows cannot replace a file while any part of it is memory-mapped.
                    saved["probe"] = saved["probe"].clone()
                return saved | {"model": None, "optimizer": None}
            if "shards" in saved:
                from extras.fsdp import read_shards

                return read_shards(saved)
            return saved
        except DamagedCheckpoint:
            # If the file has changed, a run saved again during the read and removed the old shards. Then try again.
            if path.stat().st_mtime_ns == modified:
                raise


def _load(path: Path, checked: bool, mapped: bool) -> object:
    """Call torch.load, and return None if the file is damaged."""
    with open(path, "rb") as file:  # This is outside the try, because a lack of permission is not damage.
        try:
            if checked and zipfile.ZipFile(file).testzip():  # torch.load does not verify the checksums.
                return None
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except Exception as error:
            # A failing disk or a lack of memory does not mean that the file is damaged.
            is_disk_error = isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)
            if is_disk_error or isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            if mapped:  # Some file systems do not support mmap.
                return _load(path, checked, mapped=False)
            return None


def upgrade(saved: Checkpoint) -> Checkpoint:
    """Convert a checkpoint of any release to the current format. No other code handles older formats."""
    if saved["format"] > FORMAT:
        raise UserError(f"{saved['file']} has format {saved['format']}, newer than this code's. Update wrenlm.")
    if saved["format"] < 3:
        _upgrade_to_format_3(saved)
    settings = saved["settings"]
    if "chosen" not in saved:
        # Which settings the program chose was not recorded, so list all that it may have chosen.
        has_plan = settings.get("budget_minutes") or settings.get("budget_flops") or saved["source"]
        saved["chosen"] = [*_CHOSEN_FOR_ANY_RUN, *(_CHOSEN_FOR_A_PLAN if has_plan else ())]
        # These runs computed the whole softmax, whatever the setting said.
        if any(settings.get(key) for key in ("z_loss", "logit_penalty", "shortlist")):
            settings["sampled_softmax"] = 0
    return saved | {"format": FORMAT}


def _upgrade_to_format_3(saved: Checkpoint) -> None:
    settings = saved["settings"]
    data = saved.get("data", {})

    # Fill in the settings that older formats lack.
    saved.setdefault("model_settings", list(takewhile(lambda key: key != "variants", settings)))
    source = saved.setdefault("source", None) or {}
    # A fine-tune keeps its base model's context, except with `classic`, whose position embeddings were cropped.
    has_base_context = source and "classic" not in variant_names(settings["variants"])
    settings["max_context"] = source["block_size"] if has_base_context else settings["block_size"]
    if "lora" in variant_names(settings["variants"]):
        settings["chat_tokens"] = []
    if "speedrun" in variant_names(settings["variants"]):
        settings["copying"] = False

    # Add the tokenizer's Usage.
    tokenizer = load_tokenizer(**saved["tokenizer"])
    holds_conversations = data.setdefault("conversations", False)
    saved["tokenizer"] = tokenizer_to_store(tokenizer, tokenizer, holds_conversations).state()

    # Convert the optimizer state and the token counts.
    progress = saved.get("progress")
    if progress:
        saved["optimizer"] = {"state": saved["optimizer"], "param_groups": []}
        progress["scored_tokens"] = progress["tokens"]
        if data["conversations"]:
            rows = saved["step"] * settings["batch_size"] * settings["gradient_accumulation_steps"]
            progress["tokens"] = rows * settings["block_size"]

    # Older formats divided a stream between the ranks differently, so every rank starts a new pass over it.
    if len(data.get("places", ())) > 1 and data.get("whole_files", True):
        new_pass = [[max(place[0] for place in column) + 1, 0, 0, 0] for column in zip(*data["places"], strict=True)]
        data["places"] = [new_pass] * len(data["places"])
