"""Starting from stored weights: which settings are inherited, and which changes are allowed."""

import shlex
from dataclasses import asdict, fields

from configurator import Values, marked
from model import ModelConfig
from parts.assembly import import_variants, model_settings, variant_names, with_variant_settings
from parts.checkpoint import refuse_unknown_settings
from parts.data.batches import Data
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.tokenizers.loading import load_tokenizer, tokenizers_match


def added_variants(origin: Checkpoint, variants: str) -> list[str]:
    return sorted(set(variant_names(variants)) - set(variant_names(origin["settings"]["variants"])))


def with_inherited(schema: type, given: Values, origin: Checkpoint, resumed: bool) -> Values:
    """`given`, and the stored settings that need not be typed: all on --resume, and a fine-tuned model's own."""
    refuse_unknown_settings(origin)
    stored, fine_tunes = origin["settings"], given.get("init_from", "scratch") != "scratch"
    if "variants" in given:
        given = given | {"variants": _variants(origin, given["variants"], fine_tunes, resumed)}
    schema = with_variant_settings(schema, stored["variants"])
    if given.get("resume"):
        # Settings that followed others are worked out again, if anything that matters has changed.
        matters = given.keys() - marked(schema, "once") - marked(schema, "free")
        changing = any(stored.get(key) != given[key] for key in matters)
        afresh = set(origin["followed"]) - marked(schema, "shape") if changing else set()
        inherited = stored.keys() - afresh - {"device", "out_dir"}
    elif fine_tunes:
        inherited = (
            {"variants", *model_settings(stored["variants"])} - marked(schema, "recipe") - marked(schema, "free")
        )
    else:
        inherited = set()
    known = inherited & {entry.name for entry in fields(schema)}
    return {key: value for key, value in stored.items() if key in known} | given


def _variants(origin: Checkpoint, given: str, fine_tunes: bool, resumed: bool) -> str:
    """Those of the stored weights. A fine-tune may add the kind that is made to be added, and need name only those."""
    stored = origin["settings"]["variants"]
    if given == stored:
        return stored
    new = import_variants(given if resumed else added_variants(origin, given))
    is_addition = fine_tunes and new and all(getattr(module, "ADDED_TO_TRAINED_MODEL", False) for module in new)
    if not is_addition or (resumed and added_variants(origin, given)):
        raise UserError(
            f"the stored weights have variants={stored!r}, and that cannot change. For a new model "
            "choose another --out_dir, without --init_from, or replace the run with --overwrite."
        )
    return ",".join(variant_names(f"{stored},{given}"))


def _changes(stored: Values, cfg: ModelConfig) -> dict[str, str]:
    """A setting that did not exist yet counts as having had its default."""
    was = asdict(ModelConfig(**{key: stored[key] for key in stored.keys() & model_settings("")})) | stored
    if "out_std" not in stored:  # it has had its effect
        del was["out_std"]
    changed = {key: now for key, now in asdict(cfg).items() if was.get(key, now) != now}
    return {key: f"{key} ({was[key]!r} -> {now!r})" for key, now in changed.items()}


def check_continuation(saved: Checkpoint, cfg: ModelConfig, data: Data) -> None:
    stored, settings, data_state = saved["settings"], asdict(cfg), data.state(saved["step"])
    changes = _changes(stored, cfg)
    fixed = [text for key, text in changes.items() if key in marked(type(cfg), "shape")]
    if not tokenizers_match(load_tokenizer(**saved["tokenizer"]), data.tokenizer):
        fixed.append("the tokenizer")
    if saved["data"]["sources"] != data_state["sources"]:
        fixed.append(f"the data (dataset {settings['dataset']} does not hold what the run began with)")

    harmless = marked(type(cfg), "free")
    if saved["data"]["mix"] == data_state["mix"]:  # at most the paths differ
        harmless |= {"dataset", "curriculum"}
    if stored["batch_size"] * stored["gradient_accumulation_steps"] == data.rows_per_step:
        harmless |= {"batch_size", "gradient_accumulation_steps"}
    if "lr_decay_iters" not in changes and not settings["curriculum"] and settings["schedule"] != "averaged":
        harmless |= {"max_iters", "epochs"}  # they only say when to stop
    unasked = [] if settings["resume"] else [text for key, text in changes.items() if key not in harmless]

    if fixed or unasked:
        way_on = "--resume continues it, with its settings for any you leave out"
        raise UserError(
            f"{settings['out_dir']} holds a run that differs in: {', '.join(dict.fromkeys(fixed + unasked))}. "
            f"{'Those cannot change' if settings['resume'] else way_on}. "
            "For a new run choose another --out_dir, or replace this one with --overwrite."
        )
    _keep_chat_template(saved, data)
    if changes:
        note(f"changed from the stored settings: {', '.join(changes.values())}")
    if "eval_iters" in changes:
        note("evaluation keeps the windows that the run began with, so that its losses compare")


def check_fine_tuning(origin: Checkpoint, cfg: ModelConfig, data: Data) -> None:
    settings = asdict(cfg)
    source = settings["init_from"]
    tokenizer = load_tokenizer(**origin["tokenizer"])
    if not tokenizers_match(tokenizer, data.tokenizer):
        same_ids = tokenizer.fingerprint == data.tokenizer.fingerprint
        difference = "the same ids but another boundary or chat template" if same_ids else "another tokenizer"
        raise UserError(
            f"{settings['dataset']} has {difference} than {source}. Prepare the text with the model's: "
            f"python prepare.py --input=YOUR_TEXT {shlex.quote(f'--tokenizer={source}')} --out_dir=data/NAME"
        )
    _keep_chat_template(origin, data)
    shape = marked(type(cfg), "shape") - {"n_source", "variants", "init_from"}
    if cfg.block_size <= origin["settings"]["block_size"]:
        shape -= {"block_size"}
    if fixed := [text for key, text in _changes(origin["settings"], cfg).items() if key in shape]:
        raise UserError(f"the shape comes from {source} and cannot change. Leave out: {', '.join(fixed)}")
    note(f"fine-tuning {source} from step 0")


def _keep_chat_template(origin: Checkpoint, data: Data) -> None:
    """A dataset of the first release lacks it, and the run's checkpoints store the data's tokenizer."""
    tokenizer = load_tokenizer(**origin["tokenizer"])
    if tokenizer.chat_template and not data.tokenizer.chat_template:
        if data.holds_conversations:
            raise UserError("these conversations are not in the model's chat template. Prepare with --tokenizer=MODEL.")
        data.tokenizer = tokenizer
