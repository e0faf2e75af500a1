"""Defaults that depend on the data: the length of a run on little text, and the recipe of a fine-tune."""

import math
import textwrap
from dataclasses import dataclass

from configurator import Values
from parts.assembly import variant_names
from parts.batches import Corpus
from parts.conversations import context_for
from parts.mixture import Mixture
from parts.scoring import VAL_TOKENS

FINE_TUNE_EPOCHS = 3
_MAX_DEFAULT_EPOCHS = 40  # Beyond this, the plain recipe does nothing but memorise.


@dataclass
class TextSize:
    unique_tokens: float  # how many tokens a run can train on before a source repeats
    all_tokens: float  # of all sources, as --epochs counts them
    val_tokens: float
    min_context: int  # what the conversations need; 0 for plain text
    max_context: float  # what the data and the base model of a fine-tune allow


@dataclass
class Limits:
    """What a budget can afford. The defaults are for a run without one."""

    tokens: float = math.inf
    ranks: int = 1
    micro_batch_tokens: float = 4096


def measure_text(settings: Values, corpus: Corpus) -> TextSize:
    """`settings` must include the defaults."""
    sizes = [source.train.targets for source in corpus.sources]
    shares = Mixture(settings["dataset"], settings["curriculum"], corpus.sources, sizes).shares
    lengths = [math.inf if corpus.is_streamed else size for size in sizes]
    used = [(max(1, length), share) for length, share in zip(lengths, shares, strict=True) if share]

    max_context = math.inf
    if settings["init_from"] != "scratch":
        max_context = settings["max_context"]
    if not corpus.is_streamed:  # Every source should fill at least four rows.
        max_context = min(max_context, *(max(16, length // 4) for length, _ in used))
    return TextSize(
        unique_tokens=min(length / share for length, share in used),
        all_tokens=sum(lengths),
        val_tokens=sum(source.val.targets for source in corpus.sources),
        min_context=context_for(corpus.sources),
        max_context=max_context,
    )


def new_model_settings(defaults: Values, given: Values, corpus: Corpus) -> Values:
    """Changes to train.py's defaults, where those would cut conversations short or memorise a small text."""
    chosen: Values = {}
    context = context_for(corpus.sources)
    if "block_size" not in given and context > defaults["block_size"]:
        chosen["block_size"] = context
        chosen["batch_size"] = max(1, defaults["batch_size"] * defaults["block_size"] // context)
    if "max_iters" not in given and "epochs" not in given and not corpus.is_streamed:
        tokens = _MAX_DEFAULT_EPOCHS * sum(source.train.targets for source in corpus.sources)
        steps = math.ceil(tokens / max(1, tokens_per_step(defaults | chosen | given)))
        if steps < defaults["max_iters"]:
            chosen["max_iters"] = steps
            chosen["eval_interval"] = math.ceil(steps / 8)
    return chosen


def fine_tune_settings(given: Values, text: TextSize, limits: Limits, tokens: float | None = None) -> Values:
    """Three epochs of AdamW, or a budget's `tokens`, at a customary rate. `given` has the base model's shape."""
    if tokens is None:  # A stream has no epochs, so the run also ends at 20 tokens per weight, as pre-training would.
        tokens = min(FINE_TUNE_EPOCHS * text.unique_tokens, 20 * matmul_weights(given, given["vocab_size"]))
    context = max(context_for_tokens(tokens, given), text.min_context or 512)
    values = {"block_size": int(min(context, text.max_context))} | given
    values |= batch_settings(tokens, values["block_size"], given, text, limits)
    steps = values["max_iters"]

    # This is 2e-4 at the width of SmolLM2-135M, as in config/finetune.py. LoRA takes five times as much.
    learning_rate = 2e-4 * 576 / given["n_embd"]
    if has_variant(given, "lora"):
        learning_rate *= 5
    values["learning_rate"] = two_digits(learning_rate)
    values |= {"schedule": "wsd", "decay_fraction": 0.6, "min_lr": 0.0, "warmup_iters": min(1000, steps // 10)}
    values["weight_decay"] = 0.0

    values["eval_interval"] = math.ceil(steps / fine_tune_evaluations(steps * tokens_per_step(values), text))
    return {key: value for key, value in values.items() if key not in given}


def fine_tune_evaluations(tokens: float, text: TextSize) -> int:
    """Ten, because the best weights may come early; or fewer, if they would take over a third of training's time."""
    return int(max(1, min(10, tokens / max(1, min(text.val_tokens, VAL_TOKENS)))))


def context_for_tokens(tokens: float, given: Values) -> int:
    """The context doubles for ten times the tokens: 128 at 2 million (measured), and GPT-2's 1,024 at 2 billion."""
    doublings = max(0, round(math.log10(tokens / 2e6)))
    if has_variant(given, "speedrun"):  # Its recall makes use of twice as much (measured).
        doublings += 1
    return 128 * 2 ** min(4, doublings)


def batch_settings(tokens: float, block_size: int, given: Values, text: TextSize, limits: Limits) -> Values:
    """batch_size, gradient_accumulation_steps and max_iters for a run of `tokens`. Those that are given are kept."""
    has_budget = limits.tokens < math.inf
    if given.get("epochs"):
        tokens = tokens_in_epochs(given, block_size, text)
    # This was measured in runs of a million tokens. It grows to half a million a step in a run of 80 billion.
    step_tokens = 1792 * (tokens / 1e6) ** 0.5
    if "max_iters" in given and has_budget:
        step_tokens = tokens / max(1, given["max_iters"])
    rows_per_rank = max(1, round(step_tokens / block_size / limits.ranks))

    if "gradient_accumulation_steps" in given:
        micro_batches = given["gradient_accumulation_steps"]
    elif "batch_size" not in given:
        max_rows = max(1, limits.micro_batch_tokens // block_size)
        micro_batches = limits.ranks * math.ceil(rows_per_rank / max_rows)
    elif has_budget:
        micro_batches = limits.ranks * max(1, round(rows_per_rank / max(1, given["batch_size"])))
    else:
        micro_batches = 1
    batch_size = given.get("batch_size", math.ceil(rows_per_rank * limits.ranks / max(1, micro_batches)))
    steps = given.get("max_iters", max(1, round(tokens / max(1, batch_size * micro_batches * block_size))))
    return {"batch_size": batch_size, "gradient_accumulation_steps": micro_batches, "max_iters": steps}


def tokens_in_epochs(given: Values, block_size: int, text: TextSize) -> float:
    return given["epochs"] * text.all_tokens * block_size / (given.get("stride") or block_size)


def tokens_per_step(values: Values) -> int:
    return values["batch_size"] * values["gradient_accumulation_steps"] * values["block_size"]


def matmul_weights(values: Values, logits: int) -> int:
    """The number of weights that each token is multiplied by, with a head that gives this many logits."""
    width = values["n_embd"]
    return values["n_layer"] * width * (4 * width + 3 * values["mlp_hidden"]) + width * logits


def has_variant(values: Values, name: str) -> bool:
    return name in variant_names(values.get("variants", ""))


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")


def describe_choices(label: str, chosen: Values, defaults: Values) -> str:
    """Every chosen setting that differs from train.py's default, written as flags."""
    flags = " ".join(f"--{key}={chosen[key]}" for key in defaults if chosen.get(key, defaults[key]) != defaults[key])
    return textwrap.fill(f"{label}: chose {flags}", 79, subsequent_indent="    ", break_on_hyphens=False)
