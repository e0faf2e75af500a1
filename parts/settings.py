"""From train.py's command line to its settings, and the rules for which settings a run may change.

A later source overrides an earlier one: the defaults, the checkpoint, config files, flags. What is still open after
that may be chosen to suit the data, by parts/recipe.py or by a budget.
"""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from configurator import Values, build, check, defaults_of, marked, read_arguments, types_of
from parts import assembly, recipe
from parts.batches import Corpus, Data, count_windows
from parts.checkpoint import existing_tokenizer, refuse_unknown_settings
from parts.datasets import open_blend
from parts.errors import UserError, command, note
from parts.files import Checkpoint
from parts.run import Run
from parts.tokenizer import load_tokenizer, tokenizer_to_store, tokenizers_match

_Settings = TypeVar("_Settings")  # train.py's Settings, which a fork may have edited
BUDGETS = ("budget_minutes", "budget_flops")
_ONLY_NANOGPTS = ("always_save_checkpoint", "decay_lr", "bias", "eval_only", "backend")
# nanoGPT's config/train_gpt2.py counts on nanoGPT's default shape. Any two of these values give that file away.
_NANOGPTS_TRAIN_GPT2 = {"wandb_project": "owt", "wandb_run_name": "gpt2-124M", "lr_decay_iters": 600_000}
_LITTLE_TEXT = 20_000  # From fewer tokens than this, a new model learns no language.


def read_command(schema: type[_Settings]) -> tuple[Values, _Settings]:
    """The settings that config files and flags give; and a first config, which only says where and how to start."""
    given = read_arguments(schema, also_in_help=(settings for _, settings in assembly.settings_of_variants()))
    known = types_of(schema)
    given |= check(schema, {key: value for key, value in given.items() if key in known})

    # Some things can be said in several ways. Bring each to one.
    if given.get("init_from") == "resume":
        del given["init_from"]
        given["resume"] = True
    # A fork or a variant may have a setting of its own with one of nanoGPT's names.
    nanogpt_keys = [key for key in _ONLY_NANOGPTS if key in given and key not in known and not _variant_with(key)]
    is_train_gpt2 = sum(given.get(key) == value for key, value in _NANOGPTS_TRAIN_GPT2.items()) >= 2
    if nanogpt_keys or (is_train_gpt2 and not given.keys() >= {"n_layer", "n_head", "n_embd", "block_size"}):
        from extras.nanogpt.flags import translate

        given = translate(given, nanogpt_keys)
    if given.get("resume_from"):
        given.setdefault("out_dir", str(Path(given["resume_from"]).parent))
        given["resume"] = True
    if "variants" in given:
        given["variants"] = ",".join(assembly.variant_names(given["variants"]))
    lengths = [key for key in given if key in ("epochs", "max_iters")]
    if lengths and lengths[-1] == "max_iters":  # Of the two ways to give the length, the later one counts.
        given["epochs"] = 0.0

    if given.get("resume") and given.get("overwrite"):
        raise UserError("--resume and --resume_from continue a run, and --overwrite replaces it. Give only one.")
    to_start = marked(schema, "once") | {"device", "out_dir", "init_from"}
    return given, build(schema, {key: value for key, value in given.items() if key in to_start})


def resolve_settings(schema: type, given: Values, run: Run) -> tuple[Values, Corpus]:
    """Add to `given` what the checkpoint and the data decide, and open the data. A budget may still choose more."""
    settings, corpus = _add_checkpoint_and_data(schema, given, run)
    if run.interrupted and _is_same_run(schema, settings, corpus, run):
        run.continue_interrupted()
        settings, corpus = _add_checkpoint_and_data(schema, given, run)

    if run.saved:
        settings = _with_earlier_choices(settings, run.saved)
        _check_continuation(build_config(schema, settings, corpus), corpus, run)
        return settings, corpus

    if run.base:
        settings = _with_shape_of_base(schema, settings, run.base)
    else:
        _mention_little_text(corpus)
    if any(settings[key] for key in BUDGETS):
        return settings, corpus

    defaults = defaults_of(_with_variants(schema, settings))
    decided = {key: value for key, value in settings.items() if value is not None}
    if run.base:
        text = recipe.measure_text(defaults | decided, corpus)
        chosen = recipe.fine_tune_settings(decided, text, recipe.Limits())
        note(recipe.describe_choices("fine-tuning", chosen, defaults))
    else:
        chosen = recipe.new_model_settings(defaults, decided, corpus)
    run.chosen = chosen.keys() - decided.keys()
    return settings | {key: chosen[key] for key in run.chosen}, corpus


def build_config(schema: type[_Settings], settings: Values, corpus: Corpus) -> _Settings:
    """The checked `cfg`. It also has the settings of its variants, and `epochs` is turned into max_iters."""
    schema = _with_variants(schema, settings)
    cfg = build(schema, settings)
    values = vars(cfg)
    if not values["epochs"]:
        return cfg
    rows = sum(count_windows(source.train, values["block_size"], values["stride"]) for source in corpus.sources)
    steps = math.ceil(values["epochs"] * rows / (values["batch_size"] * values["gradient_accumulation_steps"]))
    return build(schema, settings | {"max_iters": steps})


def check_settings(values: Values) -> None:
    """Refuse values that cannot work together."""
    for name in ("batch_size", "gradient_accumulation_steps", "learning_rate", "max_skipped", "timeout_minutes"):
        if values[name] <= 0:
            raise ValueError(f"{name} must be above 0")
    for name in ("beta1", "beta2", "muon_momentum"):
        if values[name] >= 1:
            raise ValueError(f"{name} must be below 1")
    if values["decay_fraction"] > 1:
        raise ValueError("decay_fraction must be at most 1")
    if values["schedule"] in ("cosine", "wsd"):
        if values["min_lr"] > values["learning_rate"]:
            raise ValueError(
                f"min_lr ({values['min_lr']:g}) is above learning_rate ({values['learning_rate']:g}), so the rate "
                "would rise instead of decaying. Give a lower --min_lr, or --min_lr=auto"
            )
        if values["min_lr"] == 0 and values["lr_decay_iters"] < values["max_iters"]:
            raise ValueError("the steps after lr_decay_iters would have a rate of 0. Give --lr_decay_iters=auto")
    if values["sampled_softmax"] and values["curriculum"]:
        raise ValueError("sampled_softmax needs one mix of the data, and a curriculum changes it. Leave one out")
    if values["head_start"] and values["init_from"] != "scratch":
        raise ValueError("head_start would overwrite the weights that init_from brings. Leave one out")
    if all(values[key] for key in BUDGETS):
        raise ValueError("give either budget_minutes or budget_flops")


def _variant_with(key: str) -> str:
    """The name of the variant that has this setting, if any."""
    return next((name for name, settings in assembly.settings_of_variants() if key in types_of(settings)), "")


def _with_variants(schema: type[_Settings], settings: Values) -> type[_Settings]:
    schema = assembly.with_variant_settings(schema, settings.get("variants", ""))
    for key in sorted(settings.keys() - types_of(schema).keys()):
        if name := _variant_with(key):
            raise UserError(f"{key} is a setting of the variant {name}. Switch that on with --variants={name}")
    return schema


def _add_checkpoint_and_data(schema: type, given: Values, run: Run) -> tuple[Values, Corpus]:
    start = run.saved or run.base
    settings = _inherit(schema, given, start, is_resumed=bool(run.saved)) if start else dict(given)
    schema = _with_variants(schema, settings)
    settings = check(schema, settings)
    with_defaults = defaults_of(schema) | settings
    corpus = _open_corpus(with_defaults, run)

    # A stored model keeps its vocab_size, which may be larger than its tokenizer's.
    vocab_size = start["settings"]["vocab_size"] if start else corpus.tokenizer.vocab_size
    if settings.get("vocab_size", vocab_size) != vocab_size:
        note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
    settings |= {"vocab_size": vocab_size, "n_source": len(corpus.sources)}
    if "chat_tokens" in with_defaults and "chat_tokens" not in settings:  # The variant lora trains these ids.
        with suppress(ModuleNotFoundError):  # Without extras/chat there is no template.
            from extras.chat.template import special_ids_of_template

            settings["chat_tokens"] = special_ids_of_template(corpus.tokenizer)
    return settings | {key: with_defaults[key] for key in BUDGETS}, corpus


# What comes from a checkpoint.


def _inherit(schema: type, given: Values, start: Checkpoint, is_resumed: bool) -> Values:
    """`given`, plus the stored settings that need not be typed: all with --resume, and a fine-tuned model's shape."""
    refuse_unknown_settings(start)
    stored = start["settings"]
    is_fine_tune = given.get("init_from", "scratch") != "scratch"
    if "variants" in given:
        given = given | {"variants": _merge_variants(stored["variants"], given["variants"], is_fine_tune, is_resumed)}
    if is_resumed:
        _refuse_other_budget(given, start)
    schema = assembly.with_variant_settings(schema, stored["variants"])
    inherited = {key: stored[key] for key in stored.keys() & types_of(schema).keys() - {"device", "out_dir"}}

    if given.get("resume"):
        # The other learning rates keep their proportion to learning_rate.
        ratio = given.get("learning_rate", stored["learning_rate"]) / stored["learning_rate"]
        inherited["min_lr"] *= ratio
        inherited["muon_lr"] *= ratio
        # What was on auto is computed again, so that a longer run gets a longer decay.
        on_auto = set(start["followed"]) - marked(schema, "shape") - {"warmup_iters"}
        decays_to_zero = given.get("min_lr", stored["min_lr"]) == 0
        if decays_to_zero and given.get("max_iters", 0) > stored["lr_decay_iters"]:
            on_auto.add("lr_decay_iters")  # Otherwise the added steps would have a rate of 0.
        return inherited | dict.fromkeys(on_auto & inherited.keys()) | given
    if is_fine_tune:
        of_the_model = {"variants", *assembly.model_settings(stored["variants"])}
        of_the_model -= marked(schema, "recipe", "free") | {"block_size"}
        return {key: value for key, value in inherited.items() if key in of_the_model} | given
    return dict(given)


def _merge_variants(stored: str, given: str, is_fine_tune: bool, is_resumed: bool) -> str:
    """Stored weights keep their variants. A fine-tune may add some, such as lora, and need name only those."""
    merged = ",".join(assembly.variant_names(f"{stored},{given}"))
    if given == stored:
        return merged
    if is_resumed:  # The command that began the fine-tune names the added ones again.
        added = assembly.variant_names(given) if merged == stored else []
    else:
        added = sorted(set(assembly.variant_names(given)) - set(assembly.variant_names(stored)))
    if not (is_fine_tune and added and assembly.variants_marked(added, "ADDED_TO_TRAINED_MODEL") == added):
        raise UserError(
            f"the stored weights have variants={stored!r}, and that cannot change. For a new model "
            "choose another --out_dir, without --init_from, or replace the run with --overwrite."
        )
    return merged


def _refuse_other_budget(given: Values, saved: Checkpoint) -> None:
    """A run's budget can only grow, and only with --resume."""
    for key in BUDGETS:
        before = saved["settings"].get(key, 0)
        now = given.get(key, 0)
        if now in (0, before) or (given.get("resume") and 0 < before < now):
            continue
        if before:
            problem = f"a run with --{key}={before:g}. With --resume, a larger one continues that model"
        else:
            problem = "a run with no such budget"
        raise UserError(
            f"{saved['file'].parent} holds {problem}. "
            "For a new model choose another --out_dir, or replace the run with --overwrite."
        )


def _with_earlier_choices(settings: Values, saved: Checkpoint) -> Values:
    """What was chosen for a run when it began is not chosen again."""
    if settings.get("resume"):  # All stored settings are there already.
        return settings
    stored = saved["settings"]
    return settings | {key: stored[key] for key in saved["chosen"] if key in stored and settings.get(key) is None}


def _with_shape_of_base(schema: type, settings: Values, base: Checkpoint) -> Values:
    """Check a fine-tune against its base model, and fill in every shape setting, so that nothing can choose one."""
    name = settings["init_from"]
    stored = base["settings"]
    if settings.get("block_size", 0) > stored["max_context"]:
        raise UserError(f"{name} has a context of {stored['max_context']}, so --block_size must be at most that.")
    schema = _with_variants(schema, settings)
    shape = marked(schema, "shape") - {"n_source", "variants", "init_from", "block_size"}
    changed = [key for key in stored if key in shape and settings[key] != stored[key]]
    if changed:
        changes = ", ".join(f"{key} ({stored[key]!r} -> {settings[key]!r})" for key in changed)
        raise UserError(f"the shape comes from {name} and cannot change. Leave out: {changes}")
    note(f"fine-tuning {name} from step 0")
    defaults = defaults_of(schema)
    return {key: defaults[key] for key in shape} | settings


# Whether a command continues the run in its folder.


def _changes(stored: Values, cfg: Any) -> dict[str, str]:
    """A description of each setting that differs. One that did not exist yet counts as having had its default."""
    defaults = {key: value for key, value in defaults_of(type(cfg)).items() if value is not None}
    before = defaults | stored
    once = marked(type(cfg), "once")
    changes = {}
    for key, now in asdict(cfg).items():
        if key not in once and before.get(key, now) != now:
            changes[key] = f"{key} ({before[key]!r} -> {now!r})"
    for key in stored:
        if key not in vars(cfg):
            changes[key] = f"{key} ({stored[key]!r}, which this code lacks)"
    return changes


def _is_same_run(schema: type, settings: Values, corpus: Corpus, run: Run) -> bool:
    """Whether the run that the command would start has the settings, data and base model of the interrupted one."""
    interrupted = run.interrupted
    assert interrupted
    try:
        cfg: Any = build_config(schema, _with_earlier_choices(settings, interrupted), corpus)
    except UserError:  # The earlier choices do not go with these settings.
        return False
    return (
        not _changes(interrupted["settings"], cfg).keys() - {"out_dir"}
        and interrupted["data"]["sources"] == [source.fingerprint for source in corpus.sources]
        and tokenizers_match(load_tokenizer(**interrupted["tokenizer"]), corpus.tokenizer)
        and interrupted["source"] == run.source
    )


def _check_continuation(cfg: Any, corpus: Corpus, run: Run) -> None:
    """Refuse what cannot change, and what needs --resume to change."""
    saved = run.saved
    assert saved
    data = Data(corpus, cfg)
    data_now = data.state(saved["step"])
    changes = _changes(saved["settings"], cfg)
    refused = {key for key in changes if key in marked(type(cfg), "shape")}

    # Without --resume, only those settings may change that leave the trained weights as they would have been.
    if not cfg.resume:
        harmless = marked(type(cfg), "free")
        if saved["data"]["mix"] == data_now["mix"]:  # At most the paths differ.
            harmless |= {"dataset", "curriculum"}
        if saved["settings"]["batch_size"] * saved["settings"]["gradient_accumulation_steps"] == data.rows_per_step:
            harmless |= {"batch_size", "gradient_accumulation_steps"}
        if "lr_decay_iters" not in changes and not cfg.curriculum and cfg.schedule != "averaged":
            harmless |= {"max_iters", "epochs"}  # They only say when to stop.
        refused |= changes.keys() - harmless

    problems = [text for key, text in changes.items() if key in refused]
    if saved["data"]["sources"] != data_now["sources"]:
        problems.append(f"the data (dataset {cfg.dataset} does not hold what the run began with)")
    if problems:
        advice = "--resume continues it, with its settings for any you leave out"
        if cfg.resume:
            advice = "Those cannot change"
        raise UserError(
            f"{cfg.out_dir} holds a run that differs in: {', '.join(problems)}. {advice}. "
            "For a new run choose another --out_dir, or replace this one with --overwrite."
        )

    if changes:
        note(f"changed from the stored settings: {', '.join(changes.values())}")
    if "eval_iters" in changes:
        note("evaluation keeps the rows that the run began with, so that its losses stay comparable")
    if saved["data"]["mix"] != data_now["mix"]:
        run.forget_best("val_loss now weighs the sources differently")


# What comes from the data.


def _open_corpus(settings: Values, run: Run) -> Corpus:
    dataset = settings["dataset"]
    names = [str(name) for name in dataset] if isinstance(dataset, dict) else [dataset]
    if not names:
        raise UserError("dataset is empty. Name one, or map several to weights.")

    # A stored model brings its tokenizer. Streams and other programs' token files have none, so --tokenizer names it.
    start = run.saved or run.base
    stored_tokenizer = load_tokenizer(**start["tokenizer"]) if start else None
    if not settings["tokenizer"]:
        named_tokenizer = None
    elif run.saved and run.saved["settings"]["tokenizer"] == settings["tokenizer"]:
        named_tokenizer = stored_tokenizer  # The file that it was read from may be gone.
    else:
        named_tokenizer = existing_tokenizer(settings["tokenizer"])

    corpus: Corpus
    if any(name.startswith("hf:") for name in names):
        from extras.streams import open_streams

        corpus = open_streams(names, named_tokenizer or stored_tokenizer, settings, run.world, run.saved)
    elif settings["text_field"]:
        raise UserError("--text_field is for hf: streams. For a prepared dataset, give it to prepare.py.")
    else:
        corpus = Corpus(*open_blend(names, named_tokenizer), run.world)

    if stored_tokenizer and not tokenizers_match(stored_tokenizer, corpus.tokenizer):
        model = settings["out_dir"] if run.saved else settings["init_from"]
        difference = "another tokenizer"
        if stored_tokenizer.fingerprint == corpus.tokenizer.fingerprint:
            difference = "the same ids but another boundary or chat template"
        raise UserError(
            f"{dataset} has {difference} than {model}. Prepare the text with the tokenizer of that model: "
            + command("prepare", "--input=YOUR_TEXT", f"--tokenizer={model}", "--out_dir=data/NAME")
        )
    holds_conversations = any(source.train.holds_conversations for source in corpus.sources)
    corpus.tokenizer = tokenizer_to_store(corpus.tokenizer, stored_tokenizer, holds_conversations)
    return corpus


def _mention_little_text(corpus: Corpus) -> None:
    tokens = sum(source.train.targets for source in corpus.sources)
    if tokens < _LITTLE_TEXT and not corpus.is_streamed:
        model = "HuggingFaceTB/SmolLM2-135M"
        note(
            f"from {tokens:,} tokens a new model learns no language: it can only recite scraps of the text. "
            "To get text in this style, fine-tune a model that knows the language:\n"
            f"  {command('prepare')} --input=YOUR_TEXT --tokenizer={model} --out_dir=data/finetune\n"
            f"  {command('train')} --init_from={model} --dataset=finetune --out_dir=out/finetune"
        )
