"""The rule behind a budget and a fine-tune: from the time, the speed and the data's size to a model and its recipe.

"Measured" is on two CPU cores, with models of up to a million parameters; docs/training.md says on what. Larger runs
follow the published laws that are named here, and have not been tried.
"""

import math
from dataclasses import dataclass

import numpy as np

from configurator import Values

KINDS = ("budget_minutes", "budget_flops")
FLOPS_A_SECOND = 1e11  # a budget in FLOPs is the time that they would take on an imagined machine of this speed
_SHAPE = ("n_layer", "n_head", "n_embd", "mlp_hidden", "block_size", "tie_embeddings", "sampled_softmax", "qk_norm")
TIMED = (*_SHAPE, "batch_size", "gradient_accumulation_steps", "dropout", "compile")  # a step's time depends on these
EXTRAS = ("sampled_softmax", "qk_norm", "shift_windows")  # off if all else is given, as in a run's config.py
CHOICES = (
    *TIMED,
    *("rope_theta", "init_std", "shift_windows", "max_iters", "schedule", "warmup_iters", "decay_fraction", "min_lr"),
    *("optimizer", "learning_rate", "beta1", "beta2", "weight_decay", "muon_lr", "muon_momentum", "muon_split"),
    *("eval_interval", "eval_iters"),
)
_CANDIDATES = 1024  # of a sampled softmax; 768 and 1,536 did no better (measured)
_WIDE = 256  # from this width on, the rates are not measured, and a model gets what others use to keep it stable
_WIDTHS = (24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)


@dataclass
class Situation:
    fixed: Values  # the settings that the user gave, or that a fine-tuned model brings
    seconds: float  # for training; infinite for a fine-tune without a budget
    speed: float  # tokens a second of all processes, times the matrix_weights of the model that was last tried
    fresh_tokens: float  # until a source repeats
    all_tokens: float  # of all sources, as --epochs counts them
    val_tokens: float
    least_context: int  # that conversations ask for
    longest_context: float  # that the data or the fine-tuned model allows
    vocab_size: int
    processes: int
    on_cpu: bool
    memory: float  # bytes a process

    @property
    def fine_tunes(self) -> bool:
        return self.fixed.get("init_from", "scratch") != "scratch"

    def has_variant(self, name: str) -> bool:
        return name in self.fixed.get("variants", "").split(",")


def seconds_of(values: Values) -> float:
    """The budget that these settings give."""
    return 60 * values.get("budget_minutes", 0) or values.get("budget_flops", 0) / FLOPS_A_SECOND or math.inf


def choose(s: Situation) -> Values:
    """A value for each of CHOICES that applies and is not fixed."""
    # 1. The largest model that still gets the tokens that it needs, and that fits in memory.
    shapes = [_shape(width, s) for width in _WIDTHS]
    fitting = [shape for shape in shapes if _tokens(shape, s) >= _tokens_needed(shape, s) and _fits(shape, s)]
    values = fitting[-1] if fitting else shapes[0]
    # 2. Its steps. 3. What it takes to repeat the text that often. 4. Rates. 5. How often to look and save.
    values |= _steps(values, s) | s.fixed
    values |= _regularisation(values, s) | s.fixed
    values |= _rates(values, s) | s.fixed
    values |= _watching(values, s)
    return {key: value for key, value in values.items() if key not in s.fixed}


def _shape(width: int, s: Situation) -> Values:
    """Depth goes from 2 at width 96 (measured) to 11 at 768 and 39 at 4,096, near GPT-2's and Llama's."""
    width = s.fixed.get("n_embd", width)
    group = s.fixed.get("n_kv_head") or 1
    head_width = 32 if width <= 192 else 64 if width <= 1024 else 128
    heads = s.fixed.get("n_head") or group * max(1, round(width / head_width / group))
    if "n_embd" not in s.fixed:
        width = 2 * heads * math.ceil(width / (2 * heads))
    elif "n_head" not in s.fixed:  # the nearest that divides the width
        possible = [count for count in range(group, width, group) if width % (2 * count) == 0]
        heads = min(possible, key=lambda count: abs(count - heads), default=heads)
    shape = {"n_embd": width, "n_head": heads, "n_layer": max(2, round(width**0.75 / 13))}
    shape |= {"mlp_hidden": 32 * max(1, round(width * (2 if 64 < width <= 128 else 8 / 3) / 32)), "block_size": 128}
    # Context doubles for ten times the tokens: 128 at 2 million (measured), and GPT-2's 1,024 at 2 billion.
    context = 128 * 2 ** min(4, max(0, round(math.log10(_tokens_used(shape | s.fixed, s) / 2e6))))
    if s.has_variant("speedrun"):  # its recall makes use of twice as much (measured)
        context = min(2048, 2 * context)
    context = max(context, s.least_context or (512 if s.fine_tunes else 0))
    shape["block_size"] = int(max(1, min(context, s.longest_context)))
    shape["qk_norm"] = width >= _WIDE and s.has_variant("speedrun")  # llama2.c's format has none, for a plain model
    shape["sampled_softmax"] = _CANDIDATES if _gains_by_sampling(shape | s.fixed, s) else 0
    values = shape | s.fixed
    if values["sampled_softmax"] and _tokens(values, s) < _enough_of_the_text(values, s):
        # With the head cheap, the blocks are the cost, and depth gains least while the text is fresh (measured).
        shape["n_layer"] = max(2, int(width**0.75 / 13))
    return shape | s.fixed


def _gains_by_sampling(values: Values, s: Situation) -> bool:
    """A step learns up to 1% less, so it must save a fifth, in a run that the clock ends and not the text.

    A GPU's batch holds most ids anyway, and a budget in FLOPs is to be the same run on any processes.
    """
    if not (s.on_cpu and "budget_minutes" in s.fixed) or s.fine_tunes or s.fixed.get("curriculum"):
        return False
    whole, sampled = (matrix_weights(values | {"sampled_softmax": ids}, s) for ids in (0, _CANDIDATES))
    return sampled < 0.8 * whole and _tokens(values, s) < most_epochs(s) * s.fresh_tokens


def matrix_weights(values: Values, s: Situation) -> int:
    """Those that a token is multiplied by. In time, a sampled logit costs two (measured)."""
    return _capacity(values, min(s.vocab_size, 2 * values.get("sampled_softmax", 0) or s.vocab_size))


def _capacity(values: Values, logits: int = 4096) -> int:
    """Its weights with a head of the usual size, since the vocabulary hardly changes which model suits a text."""
    width = values["n_embd"]
    return values["n_layer"] * width * (4 * width + 3 * values["mlp_hidden"]) + width * logits


def tokens_per_step(values: Values) -> int:
    return values["batch_size"] * values["gradient_accumulation_steps"] * values["block_size"]


def speed_of(values: Values, step_seconds: float, s: Situation) -> float:
    return matrix_weights(values, s) * tokens_per_step(values) / step_seconds


def _tokens(values: Values, s: Situation) -> float:
    """How many the time buys."""
    weights = matrix_weights(values, s)
    return max(1, s.seconds * s.speed / weights) if s.seconds < math.inf else min(20 * weights, 3 * s.fresh_tokens)


def _tokens_used(values: Values, s: Situation) -> float:
    """Those, unless the text runs out first."""
    return min(_tokens(values, s), most_epochs(s) * s.fresh_tokens)


def _tokens_of_given_epochs(values: Values, s: Situation) -> float:
    return s.fixed["epochs"] * s.all_tokens * values["block_size"] / (s.fixed.get("stride") or values["block_size"])


def _tokens_needed(values: Values, s: Situation) -> float:
    """Tokens a weight: measured for the smallest models, and rising to 20 (Hoffmann et al., 2022).

    With a sampled softmax, or speedrun's tables, a narrow model lasts longer.
    """
    if s.fixed.get("epochs"):
        return _tokens_of_given_epochs(values, s)
    if {"max_iters", "batch_size"} <= s.fixed.keys():
        return s.fixed["max_iters"] * tokens_per_step({"gradient_accumulation_steps": 1} | values)
    weights, available = _capacity(values), most_epochs(s) * s.fresh_tokens
    each = 1.2 * (weights / 6e5) ** 1.5
    if values["sampled_softmax"]:
        each = float(np.interp(weights, (3.6e5, 5.8e5, 8.5e5, 4e6), (0.8, 1.3, 9, 20)))
    needed = weights * min(20, each * (2 if s.has_variant("speedrun") else 1))
    if "budget_flops" in s.fixed:  # by the clock a wide model gains from using the CPU better; by FLOPs it does not
        needed = max(needed, 2 * weights)  # measured: docs/benchmarks.md has the curves
    if values["n_embd"] <= 160:  # even on 200 KB, 160 does as well as 96, or better (measured)
        return min(needed, _enough_of_the_text(values, s))
    return needed if needed <= available else math.inf  # a model that the text cannot feed only memorises it sooner


def _enough_of_the_text(values: Values, s: Situation) -> float:
    """In tokens. A larger model gains more than the last epochs do, until it dwarfs the text (measured)."""
    return most_epochs(s) * s.fresh_tokens * (1 if _dwarfs_the_text(values, s) else 0.6)


def _dwarfs_the_text(values: Values, s: Situation) -> bool:
    return _capacity(values) > 3 * s.fresh_tokens


def _fits(values: Values, s: Situation) -> bool:
    """Weights, gradients and the optimizer's state take half the memory at most, and the least pass a quarter."""
    table_rows = s.vocab_size
    if s.has_variant("speedrun"):
        table_rows += (values["n_layer"] + 1) * s.vocab_size + s.fixed.get("ngram_rows", 2**15)
    weights = _capacity(values, s.vocab_size) + values["n_embd"] * table_rows
    state = 16 * weights / (s.processes if s.fixed.get("fsdp") else 1)
    return state <= s.memory / 2 and values.get("batch_size", 1) * values["block_size"] <= _largest_pass(values, s)


def _largest_pass(values: Values, s: Situation) -> float:
    """The tokens whose activations, kept for the backward pass, take a quarter of the memory."""
    return s.memory / 4 / (4 * (24 * values["n_layer"] * values["n_embd"] + 2 * s.vocab_size))


def most_epochs(s: Situation) -> float:
    """On 200 KB, no amount of dropout or decay made more than 8 pay (measured). A fine-tune gets the customary 3."""
    if "budget_flops" in s.fixed:  # runs are compared by it, so it is spent whatever the text
        return math.inf
    return 3 if s.fine_tunes else 8


def _steps(values: Values, s: Situation) -> Values:
    tokens, context = _tokens_used(values, s), values["block_size"]
    if s.fixed.get("epochs"):
        tokens = _tokens_of_given_epochs(values, s)
    # Measured in runs of a million tokens. It grows to half a million a step in one of 80 billion.
    per_step = 1792 * (tokens / 1e6) ** 0.5
    if "max_iters" in s.fixed and s.seconds < math.inf:
        per_step = tokens / max(1, s.fixed["max_iters"])
    rows = max(1, round(per_step / context / s.processes))  # of each process
    largest_pass = min(4096 if s.on_cpu else 32768, _largest_pass(values, s))
    if "gradient_accumulation_steps" in s.fixed:
        passes = s.fixed["gradient_accumulation_steps"]
    elif "batch_size" in s.fixed:
        passes = s.processes * max(1, round(rows / s.fixed["batch_size"])) if s.seconds < math.inf else 1
    else:
        passes = s.processes * math.ceil(rows / max(1, largest_pass // context))
    batch = {"batch_size": math.ceil(rows * s.processes / passes), "gradient_accumulation_steps": passes}
    batch |= {key: s.fixed[key] for key in batch if key in s.fixed}
    return batch | {"max_iters": max(1, round(tokens / tokens_per_step(values | batch)))}


def most_steps(values: Values, s: Situation) -> float:
    return most_epochs(s) * s.fresh_tokens / tokens_per_step(values)


def epochs_of(values: Values, s: Situation) -> float:
    return values["max_iters"] * tokens_per_step(values) / s.fresh_tokens


def _regularisation(values: Values, s: Situation) -> Values:
    """Up to 4 epochs are nearly as good as fresh text (Muennighoff et al.). The amounts beyond are measured."""
    if s.fine_tunes:
        return {"dropout": 0.0, "weight_decay": 0.0, "schedule": "wsd"}
    epochs = epochs_of(values, s)
    can_memorise = epochs >= 2 and _dwarfs_the_text(values, s)  # a falling rate goes into that, and averaging does not
    schedule, most = ("averaged", min(0.5, 0.3 * values["n_embd"] / 96)) if can_memorise else ("wsd", 0.6)
    least = 0.1 if values["n_embd"] >= _WIDE else 0.01  # which keeps Muon's weights from growing (Liu et al., 2025)
    most = min(most, 80 * tokens_per_step(values) / s.fresh_tokens)  # or an epoch's start is forgotten by its end
    decay = _short(max(least, min(most, 0.02 * epochs**2)))
    # On top of these, dropout and a tied head made the model worse on every text, from 200 KB to 1 MB.
    return {"dropout": 0.0, "tie_embeddings": False, "shift_windows": True, "weight_decay": decay, "schedule": schedule}


def _rates(values: Values, s: Situation) -> Values:
    steps, width = values["max_iters"], values["n_embd"]
    optimizer = s.fixed.get("optimizer", "adamw" if s.fine_tunes else "muon")
    rates = {"optimizer": optimizer, "decay_fraction": 0.3 if values["schedule"] == "averaged" else 0.6, "min_lr": 0.0}
    # llama2.c's format knows only one rope_theta. For a plain model, a smaller one gained nothing.
    rates["rope_theta"] = 4.0 * values["block_size"] if s.has_variant("speedrun") else 10000.0
    rates["init_std"] = _short(0.04 * (96 / width) ** 0.5)
    if s.fine_tunes:  # 2e-4 at SmolLM2's width, as in config/finetune.py, and five times that for LoRA
        rates["learning_rate"] = _short(2e-4 * 576 / width * (5 if s.has_variant("lora") else 1))
    elif optimizer == "adamw":  # llama2.c's 3e-3 at width 128, falling with the width as in Yang et al. (2022)
        rates["learning_rate"] = _short(3e-3 * 128 / width)
    if s.fine_tunes or optimizer != "muon":
        return rates | {"warmup_iters": min(1000, steps // 10)}
    # Measured at width 96. Longer runs want lower rates (Bjorck et al., 2024), and larger batches more momentum.
    length = (500 / max(250, steps)) ** 0.3
    rates["learning_rate"] = rate = _short(0.035 * length * (96 / max(96, width)) ** 0.5)
    rates["muon_lr"] = _short(0.022 * length * s.fixed.get("learning_rate", rate) / rate)  # a lower rate lowers both
    rates |= {
        "muon_momentum": 0.85 if steps < 1000 else 0.9 if steps < 3000 else 0.95,
        "beta1": 0.6 if steps < 3000 else 0.8,
    }
    rates |= {"beta2": 0.998 if tokens_per_step(values) < 2**14 else 0.95, "muon_split": True}
    return rates | {"warmup_iters": min(steps // 2, max(10, steps // 100))}


def saves(s: Situation) -> int:
    """One every 45 seconds, or 20 in a long run. A fine-tune's best may come early."""
    return 10 if s.fine_tunes else max(1, round(min(20, s.seconds / 45)))


def _watching(values: Values, s: Situation) -> Values:
    """Evaluating takes about 1% of the time. A fine-tune's best is chosen on enough text."""
    steps, count = values["max_iters"], max(1, min(values["max_iters"], saves(s)))
    batches = 0.015 * steps * values["gradient_accumulation_steps"] / count
    watching = {"eval_interval": math.ceil(steps / count), "eval_iters": min(100, max(4, round(batches)))}
    if s.fine_tunes:
        enough = math.ceil(2**14 / (values["batch_size"] * values["block_size"]))
        watching["eval_iters"] = max(enough, watching["eval_iters"]) if s.val_tokens > 2**14 else 0
    may_compile = s.seconds > (900 if s.on_cpu else 240)  # it takes a minute or more. The GPU's figure is a guess
    return watching | {"compile": "auto" if may_compile else False}


def lengthen(stored: Values, steps: int, s: Situation) -> Values:
    """What changes when a run goes on to `steps`. It joins the schedule that a run of that length would have had."""
    longer, slower = stored | {"max_iters": steps}, (stored["max_iters"] / steps) ** 0.3
    changes = {"max_iters": steps, "lr_decay_iters": steps, "epochs": 0.0}
    changes |= {key: _short(stored[key] * slower) for key in ("learning_rate", "muon_lr")}
    changes["weight_decay"] = max(stored["weight_decay"], _regularisation(longer, s)["weight_decay"])
    watching = _watching(longer | {"max_iters": max(1, steps - stored["max_iters"])}, s)
    return changes | {"eval_interval": watching["eval_interval"]}


def is_near_enough(chosen: Values, s: Situation, guessed_speed: float) -> bool:
    """Whether a choice that was made for `guessed_speed` will do for the measured one."""
    now = choose(s)
    is_same_model = all(now.get(key) == chosen.get(key) for key in _SHAPE)
    return 0.75 < s.speed / guessed_speed < 1.33 or (is_same_model and _is_like(now, chosen, s))


def _is_like(now: Values, chosen: Values, s: Situation) -> bool:
    return 0.67 < tokens_per_step(now | s.fixed) / tokens_per_step(chosen | s.fixed) < 1.5


def explain(chosen: Values, s: Situation) -> list[str]:
    values = s.fixed | chosen
    reason = "as given" if s.fine_tunes or "n_embd" in s.fixed else "the largest that it and the text can feed"
    recipe = f"{values['optimizer']} at a rate of {values['learning_rate']}, a context of {values['block_size']}"
    return [f"{values['n_layer']} layers of width {values['n_embd']}, {reason}", f"{recipe}; config.py has the rest"]


def _short(number: float) -> float:
    return float(f"{number:.2g}")
