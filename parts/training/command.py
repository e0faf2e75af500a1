"""From train.py's command line, and whatever the run starts from, to its settings."""

import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, TypeVar

from configurator import Values, build, check, marked, read_arguments
from model import ModelConfig
from parts.assembly import all_variants, model_settings, variant_names, variant_settings, with_variant_settings
from parts.data.batches import Data
from parts.errors import UserError, note
from parts.training.start import Start

_T = TypeVar("_T")
_Settings = TypeVar("_Settings", bound=ModelConfig)
_NANOGPTS_SETTINGS = {"always_save_checkpoint", "decay_lr", "bias", "eval_only", "backend"}
Once = Annotated[_T, "once"]  # a setting of one command, which is never stored


def read_command(schema: type[_Settings]) -> tuple[Values, _Settings]:
    """The settings given, and the defaults with those of them that say where to start.

    The others cannot be checked yet: stored settings and variants may join them.
    """
    shown = all_variants() if {"--help", "-h"} & set(sys.argv) else []
    given = read_arguments(schema, *(extra for name in shown for extra in variant_settings(name)))
    known = {entry.name for entry in fields(schema)}
    given |= check(schema, {key: given[key] for key in given.keys() & known})
    if given.get("init_from") == "resume":
        del given["init_from"]
        given["resume"] = True
    has_nanogpts_names = given.get("wandb_project") == "owt" or given.get("wandb_run_name") == "gpt2-124M"
    if has_nanogpts_names or (given.keys() - known) & _NANOGPTS_SETTINGS:
        from parts.interop.nanogpt_settings import translate

        ours = known | {key for name in all_variants() for key in model_settings(name)}  # a fork may have a `bias`
        given = translate(given, ours)
    if given.get("resume_from"):
        given = {"out_dir": str(Path(given["resume_from"]).parent)} | given | {"resume": True}
    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume and --resume_from continue a run, and --overwrite replaces it. Give only one.")
    if "variants" in given:
        given["variants"] = ",".join(variant_names(given["variants"]))
    if [key for key in given if key in ("epochs", "max_iters")][-1:] == ["max_iters"]:
        given["epochs"] = 0.0  # of the two ways to give the length, the later counts
    first_needed = marked(schema, "once") | {"device", "timeout_minutes", "out_dir", "init_from", "fsdp"}
    return given, build(schema, {key: given[key] for key in given.keys() & first_needed})


def resolve(schema: type[_Settings], given: Values, start: Start) -> _Settings:
    """The settings, as far as they are known before the data is open."""
    return build(*_combine(schema, given, start))


def settle(schema: type[_Settings], given: Values, start: Start, data: Data) -> tuple[_Settings, list[str]]:
    """The final settings, and the names of those that followed others, as min_lr follows learning_rate."""
    schema, values = _combine(schema, given, start)
    # An imported model may have more rows than its tokenizer has ids.
    vocab_size = start.origin["settings"]["vocab_size"] if start.origin else data.tokenizer.vocab_size
    if values.get("vocab_size", vocab_size) != vocab_size:
        note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
    values |= {"vocab_size": vocab_size, "n_source": len(data.sources), "max_iters": data.total_steps}
    followed_before = set(start.resumed["followed"]) - given.keys() if start.resumed else set()
    followed = [e.name for e in fields(schema) if values.get(e.name, e.default) is None or e.name in followed_before]
    return build(schema, values), followed


def stored_settings(cfg: ModelConfig) -> Values:
    once = marked(type(cfg), "once")
    return {key: value for key, value in asdict(cfg).items() if key not in once}


def _combine(schema: type[_Settings], given: Values, start: Start) -> tuple[type[_Settings], Values]:
    values = dict(given)
    if start.origin:
        from parts.training.continuing import with_inherited

        values = with_inherited(schema, given, start.origin, bool(start.resumed))
    schema = with_variant_settings(schema, values.get("variants", ""), given)
    known = {entry.name for entry in fields(schema)}
    return schema, check(schema, {key: value for key, value in values.items() if key in given or key in known})
