"""From train.py's command line to its one `cfg`: defaults <- the stored run <- a budget's choices <- files <- flags."""

import math
from contextlib import suppress
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from configurator import Values, build, check, marked, read_arguments, types_of
from parts import assembly, devices
from parts.checkpoint import existing_tokenizer, refuse_unknown_settings
from parts.data.batches import Data, count_windows
from parts.data.conversations import context_for
from parts.data.datasets import open_blend
from parts.data.shards import Source
from parts.data.streams import StreamedData, StreamSource, open_streams
from parts.distributed import join
from parts.errors import UserError, command, note
from parts.files import Checkpoint
from parts.interop.nanogpt import translate
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.chat import Message, encode_conversation
from parts.tokenizers.loading import load_tokenizer, tokenizer_to_store, tokenizers_match
from parts.training import budget
from parts.training.pace import Pace, Train, extend, plan
from parts.training.run import Run

if TYPE_CHECKING:
    from train import Settings

_T = TypeVar("_T")
Once = Annotated[_T, "once"]  # a setting of one command, which is never stored

_ONLY_NANOGPTS = ("always_save_checkpoint", "decay_lr", "bias", "eval_only", "backend")
_KEPT_BY_A_RUN = ("warmup_iters", "shortlist", "copying")  # unless given, since their defaults depend on the release
_LITTLE_TEXT = 20_000  # tokens, from which a new model learns no language
_MOST_EPOCHS = 40  # by default. The plain recipe then does nothing but memorise


def settle(schema: type["Settings"], train: Train) -> tuple["Settings", Data, Run, Pace]:
    # 1. The command. Some of it says which processes there are, and where to start.
    given = _read_command(schema)
    where = marked(schema, "once") | {"device", "out_dir", "init_from"}
    cfg = build(schema, {key: given[key] for key in where & given.keys()})
    run = Run(cfg, join(devices.choose_device(cfg.device), cfg.timeout_minutes))

    # 2. What a stored run, or a model to fine-tune, brings along.
    values = _with_inherited(schema, given, run.origin, run.resumes) if run.origin else given

    # 3. The data, and what follows from it.
    has_a_budget = any(values.get(key) for key in budget.KINDS) and values.get("init_from", "scratch") == "scratch"
    unfinished = ("n_embd", "n_head", "n_kv_head") if has_a_budget else ()  # it will fit the others to those given
    cfg = _resolve(schema, {key: value for key, value in values.items() if key not in unfinished})
    tokenizer, sources = _open_sources(cfg, run)
    values |= _from_data(cfg, values, tokenizer, sources, run.origin)

    # 4. What is still open may be chosen: by a budget, for a fine-tune, or to suit the data. A run keeps its choices.
    fixed, pace = {key: value for key, value in values.items() if value is not None}, Pace()
    has_a_plan = has_a_budget or cfg.init_from != "scratch"
    if run.stored:
        kept = budget.CHOICES if has_a_plan else _suited_to_data(cfg, fixed, sources)
        still_open = set() if cfg.resume else {*kept, *_KEPT_BY_A_RUN} - fixed.keys()
        values |= {key: value for key, value in run.stored["settings"].items() if key in still_open}
        if cfg.resume and budget.seconds_of(run.stored["settings"]) < budget.seconds_of(values) < math.inf:
            chosen, pace = extend(_resolve(schema, values), given, tokenizer, sources, run, train)
            values |= chosen
    elif has_a_plan:
        chosen, pace = plan(cfg, fixed, tokenizer, sources, run, train)
        values |= chosen
    else:
        values |= _suited_to_data(cfg, fixed, sources)
    cfg = _with_epochs(schema, values, sources)

    # 5. Whether all this suits the stored weights.
    data: Data
    if isinstance(sources[0], StreamSource):
        data = StreamedData(tokenizer, sources, cfg, run.world, run.stored)
    else:
        data = Data(tokenizer, sources, cfg, run.world)
    if run.stored:
        _check_continuation(cfg, data, run.stored, run)
    else:
        run.progress.eval_rows = cfg.eval_iters * cfg.batch_size
        if run.origin:
            _check_fine_tuning(cfg, run.origin)
        else:
            _mention_little_text(sources)
    return cfg, data, run, pace


def _read_command(schema: type) -> Values:
    """Only what is given. Settings that can be written in several ways, nanoGPT's among them, are brought to one."""
    given = read_arguments(schema, also_in_help=(theirs for _, theirs in assembly.settings_of_variants()))
    given |= check(schema, {key: given[key] for key in given.keys() & types_of(schema).keys()})
    if given.get("init_from") == "resume":
        given = {key: value for key, value in given.items() if key != "init_from"} | {"resume": True}
    unknown = [key for key in _ONLY_NANOGPTS if key in given and key not in types_of(schema)]
    given = translate(given, [key for key in unknown if not _variant_with(key)])  # a fork's variant may have a `bias`
    if given.get("resume_from"):
        given = {"out_dir": str(Path(given["resume_from"]).parent)} | given | {"resume": True}
    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume and --resume_from continue a run, and --overwrite replaces it. Give only one.")
    if "variants" in given:
        given["variants"] = ",".join(assembly.variant_names(given["variants"]))
    if [key for key in given if key in ("epochs", "max_iters")][-1:] == ["max_iters"]:
        given["epochs"] = 0.0  # of the two ways to give the length, the later counts
    return given


def _variant_with(key: str) -> str:
    return next((name for name, theirs in assembly.settings_of_variants() if key in types_of(theirs)), "")


def _resolve(schema: type["Settings"], values: Values) -> "Settings":
    schema = assembly.with_variant_settings(schema, values.get("variants", ""))
    for key in sorted(values.keys() - types_of(schema).keys()):
        if name := _variant_with(key):
            raise UserError(f"{key} is a setting of the variant {name}. Switch that on with --variants={name}")
    return build(schema, values)


def _with_epochs(schema: type["Settings"], values: Values, sources: list[Source]) -> "Settings":
    cfg = _resolve(schema, values)
    rows = cfg.epochs and cfg.epochs * sum(count_windows(source.train, cfg) for source in sources)
    steps = math.ceil(rows / (cfg.batch_size * cfg.gradient_accumulation_steps))
    return _resolve(schema, values | {"max_iters": steps}) if steps else cfg


# What is inherited, and which changes are allowed.


def _with_inherited(schema: type, given: Values, origin: Checkpoint, is_own: bool) -> Values:
    """`given`, and the stored settings that need not be typed: all on --resume, and a fine-tuned model's own."""
    refuse_unknown_settings(origin)
    stored, fine_tunes = origin["settings"], given.get("init_from", "scratch") != "scratch"
    if "variants" in given:
        given = given | {"variants": _variants(stored["variants"], given["variants"], fine_tunes, is_own)}
    for key in budget.KINDS:
        before, now = stored.get(key, 0), given.get(key, 0)
        if is_own and now and now != before and not (0 < before < now and given.get("resume")):
            way_on = "With --resume, a larger one goes on with that model. " if before else ""
            raise UserError(
                f"{origin['file'].parent} holds a run with {f'--{key}={before:g}' if before else 'no such budget'}. "
                f"{way_on}For a new model choose another --out_dir, or replace the run with --overwrite."
            )
    schema = assembly.with_variant_settings(schema, stored["variants"])
    inherited: Values = {key: stored[key] for key in stored.keys() & types_of(schema).keys() - {"device", "out_dir"}}
    if not given.get("resume"):
        of_the_model = {"variants", *assembly.model_settings(stored["variants"])} if fine_tunes else set()
        keys = of_the_model - marked(schema, "recipe", "free") - {"block_size"}
        return {key: inherited[key] for key in keys & inherited.keys()} | given

    # The other rates keep their proportion to learning_rate, and what followed other settings follows them again.
    ratio = given.get("learning_rate", stored["learning_rate"]) / stored["learning_rate"]
    inherited |= {key: stored[key] * ratio for key in ("min_lr", "muon_lr")}
    following = set(origin["followed"]) - marked(schema, "shape") - {"warmup_iters"}
    if not given.get("min_lr", stored["min_lr"]) and given.get("max_iters", 0) > stored["lr_decay_iters"]:
        following.add("lr_decay_iters")  # or the added steps would have a rate of 0
    return inherited | dict.fromkeys(following & inherited.keys()) | given


def _variants(stored: str, given: str, fine_tunes: bool, is_own: bool) -> str:
    """Those of the stored weights. A fine-tune may add the kind that is made to be added, and need name only those."""
    both = ",".join(assembly.variant_names(f"{stored},{given}"))
    new = sorted(set(assembly.variant_names(given)) - set(assembly.variant_names("" if is_own else stored)))
    is_addition = fine_tunes and new and assembly.variants_marked(new, "ADDED_TO_TRAINED_MODEL") == new
    if given != stored and (not is_addition or (is_own and both != stored)):
        raise UserError(
            f"the stored weights have variants={stored!r}, and that cannot change. For a new model "
            "choose another --out_dir, without --init_from, or replace the run with --overwrite."
        )
    return both


def _changes(stored: Values, cfg: "Settings") -> dict[str, str]:
    """A setting that did not exist yet counts as having had its default. One that the code has lost is a change."""
    defaults = {entry.name: entry.default for entry in fields(cfg) if entry.default not in (None, MISSING)}
    was, once = defaults | stored, marked(type(cfg), "once")
    changed = {key: now for key, now in asdict(cfg).items() if was.get(key, now) != now and key not in once}
    lost = {key: f"{key} ({stored[key]!r}, which this code lacks)" for key in stored if key not in vars(cfg)}
    return {key: f"{key} ({was[key]!r} -> {now!r})" for key, now in changed.items()} | lost


def _check_continuation(cfg: "Settings", data: Data, stored: Checkpoint, run: Run) -> None:
    before, now = stored["data"], data.state(stored["step"])
    changes = _changes(stored["settings"], cfg)
    fixed = [text for key, text in changes.items() if key in marked(type(cfg), "shape")]
    if before["sources"] != now["sources"]:
        fixed.append(f"the data (dataset {cfg.dataset} does not hold what the run began with)")

    harmless = marked(type(cfg), "free")
    if before["mix"] == now["mix"]:  # at most the paths differ
        harmless |= {"dataset", "curriculum"}
    if stored["settings"]["batch_size"] * stored["settings"]["gradient_accumulation_steps"] == data.rows_per_step:
        harmless |= {"batch_size", "gradient_accumulation_steps"}
    if "lr_decay_iters" not in changes and not cfg.curriculum and cfg.schedule != "averaged":
        harmless |= {"max_iters", "epochs"}  # they only say when to stop
    unasked = [] if cfg.resume else [text for key, text in changes.items() if key not in harmless]

    if fixed or unasked:
        way_on = (
            "Those cannot change" if cfg.resume else "--resume continues it, with its settings for any you leave out"
        )
        raise UserError(
            f"{cfg.out_dir} holds a run that differs in: {', '.join(dict.fromkeys(fixed + unasked))}. {way_on}. "
            "For a new run choose another --out_dir, or replace this one with --overwrite."
        )
    if changes:
        note(f"changed from the stored settings: {', '.join(changes.values())}")
    if "eval_iters" in changes:
        note("evaluation keeps the windows that the run began with, so that its losses compare")
    if before["mix"] != now["mix"]:
        run.forget_best("val_loss now weighs the sources differently")


def _check_fine_tuning(cfg: "Settings", base: Checkpoint) -> None:
    if cfg.block_size > (context := base["settings"]["max_context"]):
        raise UserError(f"{cfg.init_from} has a context of {context}, and block_size can be no longer.")
    shape = marked(type(cfg), "shape") & base["settings"].keys() - {"n_source", "variants", "init_from", "block_size"}
    if fixed := [text for key, text in _changes(base["settings"], cfg).items() if key in shape]:
        raise UserError(f"the shape comes from {cfg.init_from} and cannot change. Leave out: {', '.join(fixed)}")
    note(f"fine-tuning {cfg.init_from} from step 0")


# What follows from the data.


def _open_sources(cfg: "Settings", run: Run) -> tuple[Tokenizer, list[Source]]:
    """With the tokenizer that the run's checkpoints will keep."""
    names = [str(name) for name in cfg.dataset] if isinstance(cfg.dataset, dict) else [cfg.dataset]
    if not names:
        raise UserError("dataset is empty. Name one, or map several to weights.")
    models = load_tokenizer(**run.origin["tokenizer"]) if run.origin else None
    is_as_stored = run.stored and run.stored["settings"]["tokenizer"] == cfg.tokenizer  # its file may be gone
    named = None if not cfg.tokenizer else models if is_as_stored else existing_tokenizer(cfg.tokenizer)
    if any(name.startswith("hf:") for name in names):
        tokenizer, sources = open_streams(names, named or models, cfg, run.world, run.stored)
    elif cfg.text_field:
        raise UserError("--text_field is for hf: streams. For a prepared dataset, give it to prepare.py.")
    else:
        tokenizer, sources = open_blend(names, named)
    if models and not tokenizers_match(models, tokenizer):
        model = cfg.out_dir if run.resumes else cfg.init_from
        same_ids = models.fingerprint == tokenizer.fingerprint
        difference = "the same ids but another boundary or chat template" if same_ids else "another tokenizer"
        raise UserError(
            f"{cfg.dataset} has {difference} than {model}. Prepare the text with the tokenizer of that model: "
            + command("prepare", "--input=YOUR_TEXT", f"--tokenizer={model}", "--out_dir=data/NAME")
        )
    return tokenizer_to_store(tokenizer, models, any(source.train.holds_conversations for source in sources)), sources


def _from_data(
    cfg: "Settings", values: Values, tokenizer: Tokenizer, sources: list[Source], origin: Checkpoint | None
) -> Values:
    vocab_size = origin["settings"]["vocab_size"] if origin else tokenizer.vocab_size  # it may have spare rows
    if values.get("vocab_size", vocab_size) != vocab_size:
        note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
    found: Values = {"vocab_size": vocab_size, "n_source": len(sources)}
    if hasattr(cfg, "chat_tokens") and "chat_tokens" not in values:  # a variant asks for the template's special ids
        with suppress(UserError):  # not every tokenizer can hold a conversation
            exchange = [Message(role="user", content="?"), Message(role="assistant", content="!")]
            ids = encode_conversation(tokenizer, exchange)[0].tolist()
            found["chat_tokens"] = sorted(set(ids) & set(tokenizer.special_ids.values()))
    return found


def _suited_to_data(cfg: "Settings", fixed: Values, sources: list[Source]) -> Values:
    """Where the plain defaults would do harm."""
    chosen: Values = {}
    if "block_size" not in fixed and (context := context_for(sources)) > cfg.block_size:
        chosen = {"block_size": context, "batch_size": max(1, cfg.batch_size * cfg.block_size // context)}
    if not fixed.keys() & {"max_iters", "epochs"} and not isinstance(sources[0], StreamSource):
        tokens = _MOST_EPOCHS * sum(source.train.targets for source in sources)
        if (steps := math.ceil(tokens / budget.tokens_per_step(vars(cfg) | chosen | fixed))) < cfg.max_iters:
            chosen |= {"max_iters": steps, "eval_interval": math.ceil(steps / 8)}
    return {key: value for key, value in chosen.items() if key not in fixed}


def _mention_little_text(sources: list[Source]) -> None:
    tokens, model = sum(source.train.targets for source in sources), "HuggingFaceTB/SmolLM2-135M"
    if tokens < _LITTLE_TEXT and not isinstance(sources[0], StreamSource):
        note(
            f"from {tokens:,} tokens a new model learns no language: it can only recite scraps of the text. "
            "To get text in this style, fine-tune a model that knows the language:\n"
            f"  {command('prepare')} --input=YOUR_TEXT --tokenizer={model} --out_dir=data/finetune\n"
            f"  {command('train')} --init_from={model} --dataset=finetune --out_dir=out/finetune"
        )
