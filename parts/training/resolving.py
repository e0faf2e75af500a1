"""Which settings a run gets from its command and from stored weights, and which changes are allowed."""

import sys
from dataclasses import asdict
from typing import Any

from configurator import check, read_arguments
from parts.assembly import all_variants, variant_names, variant_settings, with_variant_settings
from parts.checkpoint_file import Checkpoint
from parts.data.batches import Data
from parts.errors import UserError, note
from parts.tokenizers.loading import load_tokenizer

Values = dict[str, Any]

# These belong to one invocation, and are never stored.
ONE_OFF = {"resume", "overwrite", "stop_after", "max_minutes", "dry_run"}
# These leave the result alone, so a run continues without --resume when they change.
_HARMLESS = {
    *("out_dir", "device", "dtype", "compile", "activation_checkpointing", "patience", "max_skipped"),
    *("log_interval", "eval_interval", "eval_iters", "save_interval", "snapshot_interval", "keep_last"),
    *("sample_tokens", "tensorboard_log", "wandb_log", "wandb_project", "wandb_run_name"),
}


def shape_keys(variants: str) -> set[str]:
    from configurator import marked
    from model import ModelConfig

    return marked(with_variant_settings(ModelConfig, variants), "shape") | {"variants"}


def read_command(schema: type) -> Values:
    """The settings given. A variant's stay unchecked until it is known which variants are on."""
    shown = all_variants() if {"--help", "-h"} & set(sys.argv) else []
    given = read_arguments(schema, *(extra for name in shown for extra in variant_settings(name)))
    given |= check(schema, {key: given[key] for key in given.keys() & asdict(schema())})
    if given.get("init_from") == "resume":
        given["resume"] = bool(given.pop("init_from"))
    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume continues a run and --overwrite discards it. Give only one.")
    if "variants" in given:
        given["variants"] = ",".join(variant_names(given["variants"]))
    if [key for key in given if key in ("epochs", "max_iters")][-1:] == ["max_iters"]:
        given["epochs"] = 0.0  # of the two ways to give the length, the later counts
    return given


def inherited(origin: Checkpoint, given: Values) -> Values:
    """The stored settings that need not be typed: all on --resume, and the shape of a model that is fine-tuned."""
    stored = origin["settings"]
    if given.get("variants", stored["variants"]) != stored["variants"]:
        raise UserError(
            f"the stored weights have variants={stored['variants']!r}, and that cannot change. For a new model "
            "choose another --out_dir, without --init_from, or discard the run with --overwrite."
        )
    shape = shape_keys(stored["variants"])
    if not given.get("resume"):
        return {key: stored[key] for key in shape & stored.keys() if given.get("init_from", "scratch") != "scratch"}
    # A setting that followed another, as min_lr follows learning_rate, follows it still.
    changing = any(stored.get(key) != given[key] for key in given.keys() - ONE_OFF - _HARMLESS)
    afresh = {"device", *(set(origin["followed"]) - shape if changing else ())}
    return {key: value for key, value in stored.items() if key not in afresh}


def _changes(stored: Values, settings: Values) -> dict[str, str]:
    return {key: f"{key} ({stored[key]!r} -> {now!r})" for key, now in settings.items() if stored.get(key, now) != now}


def check_continuation(saved: Checkpoint, settings: Values, data: Data, resume: bool) -> None:
    stored, data_state = saved["settings"], data.state(saved["step"])
    changes = _changes(stored, settings)
    fixed = [text for key, text in changes.items() if key in shape_keys(stored["variants"]) | {"init_from"}]
    if load_tokenizer(**saved["tokenizer"]).fingerprint != data.tokenizer.fingerprint:
        fixed.append("the tokenizer")
    if saved["data"]["sources"] != data_state["sources"]:
        fixed.append(f"the data (dataset {settings['dataset']} does not hold what the run began with)")
    harmless = _HARMLESS | {"tokenizer"}
    if saved["data"]["mix"] == data_state["mix"]:  # at most the paths differ
        harmless |= {"dataset", "curriculum"}
    if stored["batch_size"] * stored["gradient_accumulation_steps"] == data.rows_per_step:
        harmless |= {"batch_size", "gradient_accumulation_steps"}
    if "lr_decay_iters" not in changes and not settings["curriculum"]:  # then these only say when to stop
        harmless |= {"max_iters", "epochs"}
    unasked = [] if resume else [text for key, text in changes.items() if key not in harmless]
    if fixed or unasked:
        way_on = "Those cannot change" if resume else "--resume continues it, with its settings for any you leave out"
        raise UserError(
            f"{settings['out_dir']} holds a run that differs in: {', '.join(dict.fromkeys(fixed + unasked))}. "
            f"{way_on}. For a new run choose another --out_dir, or discard this one with --overwrite."
        )
    if changes:
        note(f"changed from the stored settings: {', '.join(changes.values())}")
    if "eval_iters" in changes:
        note("evaluation keeps the windows that the run began with, so that its losses compare")


def check_fine_tuning(origin: Checkpoint, settings: Values, data: Data) -> None:
    stored, source = origin["settings"], settings["init_from"]
    if load_tokenizer(**origin["tokenizer"]).fingerprint != data.tokenizer.fingerprint:
        raise UserError(
            f"{settings['dataset']} has another tokenizer than {source}. Prepare the text with the model's: "
            f"python prepare.py --input=YOUR_TEXT --tokenizer={source} --out_dir=data/NAME"
        )
    free = {"n_source", "block_size"} if settings["block_size"] <= stored["block_size"] else {"n_source"}
    shape = shape_keys(stored["variants"]) - free
    if fixed := [text for key, text in _changes(stored, settings).items() if key in shape]:
        raise UserError(f"the shape comes from {source} and cannot change. Leave out: {', '.join(fixed)}")
    note(f"fine-tuning {source} from step 0")
