"""Settings that can be written in several ways, nanoGPT's among them, brought to one."""

from dataclasses import fields
from pathlib import Path

from configurator import Values
from parts.errors import UserError

_ONLY_NANOGPTS = ("always_save_checkpoint", "decay_lr", "bias", "eval_only", "backend")


def in_our_terms(given: Values, known: set[str]) -> Values:
    if given.get("init_from") == "resume":
        given = {key: value for key, value in given.items() if key != "init_from"} | {"resume": True}
    has_nanogpts_names = given.get("wandb_project") == "owt" or given.get("wandb_run_name") == "gpt2-124M"
    theirs = [key for key in _ONLY_NANOGPTS if key in given and key not in known]
    if has_nanogpts_names or theirs:
        from parts.assembly import settings_by_variant
        from parts.interop.nanogpt import translate

        ours = {entry.name for schema in settings_by_variant().values() for entry in fields(schema)}
        given = translate(given, [key for key in theirs if key not in ours])  # a fork's variant may have a `bias`
    if given.get("resume_from"):
        given = {"out_dir": str(Path(given["resume_from"]).parent)} | given | {"resume": True}
    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume and --resume_from continue a run, and --overwrite replaces it. Give only one.")
    if "variants" in given:
        from parts.assembly import variant_names

        given = given | {"variants": ",".join(variant_names(given["variants"]))}
    return given
