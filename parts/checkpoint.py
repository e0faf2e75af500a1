"""Opening a model by any of its names: a run, a .pt file, or a Hugging Face name or folder."""

import re
from itertools import takewhile
from pathlib import Path

import torch

from model import Transformer
from parts.assembly import build_model, model_settings
from parts.checkpoint_file import DamagedCheckpoint, checkpoints_at, is_unfinished, read_file_or_run
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer


def load_model(name: str, device: torch.device | str = "cpu") -> tuple[Transformer, Tokenizer]:
    saved = open_checkpoint(name)
    return model_of(saved).to(device), load_tokenizer(**saved["tokenizer"])


def open_checkpoint(name: str) -> Checkpoint:
    """A .pt file; a run folder's best.pt, else its latest.pt; nanoGPT's or llama2.c's; or a Hugging Face model."""
    path = Path(name).expanduser()
    if checkpoints_at(path):
        try:
            saved = read_file_or_run(path)
        except DamagedCheckpoint as error:
            return _open_other_programs(path, otherwise=error)
        if "shards" in saved:
            from parts.sharding import gather_tensors

            gather_tensors(saved, ("model",))
        steps = saved["settings"].get("max_iters")
        unfinished = "; that run is unfinished" if is_unfinished(saved) else ""
        note(f"loaded {saved['file']}, from step {saved['step']:,}{f' of {steps:,}' if steps else ''}{unfinished}")
        return saved
    if (path / "ckpt.pt").is_file() and not (path / "config.json").is_file():
        return _open_other_programs(path, UserError(f"{path / 'ckpt.pt'} is damaged, or not nanoGPT's or llama2.c's"))
    # Only what cannot be a mistyped path is looked for on the Hub.
    has_local_parent = "/" in name and (path.parent.exists() or path.parent == Path("out"))
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.pt)", name) and not (path.exists() or has_local_parent)
    if is_hub_name or name.startswith("hf:") or (path / "config.json").is_file():
        from parts.interop.hf_import import import_model

        saved = import_model(name.removeprefix("hf:"))
        note(f"loaded the Hugging Face model {name}")
        return saved
    raise UserError(f"there is no checkpoint at {name}. Train one with train.py, or name a run folder or a .pt file.")


def _open_other_programs(path: Path, otherwise: UserError) -> Checkpoint:
    from parts.interop.peer_checkpoints import import_checkpoint

    if saved := import_checkpoint(path):
        return saved
    raise otherwise


def model_of(saved: Checkpoint) -> Transformer:
    """The stored model, on the CPU and ready to evaluate, with a warning if this code computes something else."""
    refuse_unknown_settings(saved)
    model = build_model(saved["settings"], saved["model"]).eval()
    check_probe(model, saved)
    return model


def refuse_unknown_settings(saved: Checkpoint) -> None:
    # The first release did not list the model's settings, but stored them ahead of "variants".
    stored = saved.get("model_settings") or takewhile(lambda key: key != "variants", saved["settings"])
    if "file" in saved and (unknown := set(stored) - set(model_settings(saved["settings"].get("variants", "")))):
        raise UserError(
            f"{saved['file']} has model settings that this code does not know: {', '.join(sorted(unknown))}. "
            "Open it with the code that trained it, which the run's folder records."
        )


def check_probe(model: Transformer, saved: Checkpoint) -> bool:
    """Whether `model`, holding the stored weights, answers as the code that saved them did."""
    same = "probe" not in saved or model.answers_probe(saved["probe"])
    if not same:
        note(
            f"WARNING: THE MODEL HAS CHANGED. This code computes other logits from {saved['file']} than the code "
            "that saved it, so results are not that run's. Compare model.py and the variants with the run's code/."
        )
    return same
