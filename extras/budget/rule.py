"""The rule of a budget: from the time, the speed and the size of the text to a model and its recipe.

"Measured" means on two CPU cores, with models of up to a million parameters; docs/training.md says on what texts.
Larger runs follow the published scaling laws that are named here, and have not been tried.
"""

import math
from dataclasses import dataclass

import numpy as np

from configurator import Values
from parts import recipe
from parts.errors import has_extra
from parts.recipe import TextSize, has_variant, matmul_weights, tokens_per_step, two_digits

FLOPS_PER_SECOND = 1e11  # A budget in FLOPs is treated as the time that they would take on a machine of this speed.
SHAPE = ("n_layer", "n_head", "n_embd", "mlp_hidden", "block_size", "tie_embeddings", "sampled_softmax", "qk_norm")
AFFECT_SPEED = (*SHAPE, "batch_size", "gradient_accumulation_steps", "dropout", "compile")
_CANDIDATES = 1024  # for a sampled softmax; 768 and 1,536 did no better (measured)
_WIDE = 256  # From this width on, nothing was measured, and a model gets what others use to keep training stable.
_WIDTHS = (24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)


@dataclass
class Situation:
    given: Values  # the settings that the user gave, or that the base model of a fine-tune brings
    text: TextSize
    seconds: float  # for training steps
    speed: float  # of all ranks together: tokens per second, times the `cost_per_token` of the model
    ranks: int
    on_cpu: bool
    memory: float  # bytes per rank
    can_sample_softmax: bool = False

    @property
    def is_fine_tune(self) -> bool:
        return self.given.get("init_from", "scratch") != "scratch"

    @property
    def has_head_start(self) -> bool:
        """A budget in FLOPs gets none: it is for comparing edits, and a head start would favour the stock attention."""
        if "head_start" in self.given:
            return self.given["head_start"]
        return "budget_minutes" in self.given and not self.given.get("tie_embeddings") and has_extra("head_start")

    @property
    def max_tokens(self) -> float:
        """How much training the text allows. On 200 KB, no dropout or decay made more than 8 epochs pay (measured)."""
        if "budget_flops" in self.given:  # Runs are compared at equal FLOPs, so these are spent whatever the text.
            return math.inf
        epochs = recipe.FINE_TUNE_EPOCHS if self.is_fine_tune else 8
        return epochs * self.text.unique_tokens


def budget_seconds(settings: Values) -> float:
    return 60 * settings.get("budget_minutes", 0) + settings.get("budget_flops", 0) / FLOPS_PER_SECOND


def choose(s: Situation) -> Values:
    """A value for each setting that the rule decides and that is not given."""
    if s.is_fine_tune:
        values = recipe.fine_tune_settings(s.given, s.text, _limits(s.given, s), _trained_tokens(s.given, s))
    else:
        # Take the largest model that gets the tokens it needs, and that fits in memory.
        shapes = [_shape(width, s) for width in _WIDTHS]
        trainable = [shape for shape in shapes if _affordable_tokens(shape, s) >= _tokens_needed(shape, s)]
        fitting = [shape for shape in trainable if _fits_in_memory(shape, s)]
        values = fitting[-1] if fitting else shapes[0]

        # Each of these builds on the choices before it.
        tokens = _trained_tokens(values, s)
        values |= recipe.batch_settings(tokens, values["block_size"], s.given, s.text, _limits(values, s))
        values |= _regularisation(values, s) | s.given
        values |= {"head_start": s.has_head_start}
        values |= _optimizer(values, s) | s.given
        values["eval_interval"] = math.ceil(values["max_iters"] / evaluation_count(values, s))

    # Compiling takes a minute or more. The figure for a GPU is a guess.
    is_long = s.seconds > (900 if s.on_cpu else 240)
    values["compile"] = "auto" if is_long else False
    return {key: value for key, value in values.items() if key not in s.given}


# The size of the model.


def _shape(width: int, s: Situation) -> Values:
    """A model of about this width. Its depth goes from 2 at width 96 (measured) to 11 at 768 and 39 at 4,096."""
    width, heads = _width_and_heads(s.given.get("n_embd", width), s.given)
    depth = width**0.75 / 13
    mlp_ratio = 2 if 64 < width <= 128 else 8 / 3
    shape = {"n_embd": width, "n_head": heads, "n_layer": max(2, round(depth))}
    shape["mlp_hidden"] = 32 * max(1, round(width * mlp_ratio / 32))
    # The plain model gets no QK-norm, because llama2.c's format has none.
    shape["qk_norm"] = width >= _WIDE and has_variant(s.given, "speedrun")

    tokens = _trained_tokens(shape | s.given, s)  # without the gain of a sampled softmax, which is chosen below
    context = recipe.context_for_tokens(tokens, s.given)
    # A head start's induction circuit gains from a longer context, unless the text is repeated (measured).
    if _gets_induction_circuit(shape | s.given, s) and tokens < 2 * s.text.unique_tokens:
        context = max(context, 256)
    shape["block_size"] = int(min(max(context, s.text.min_context), s.text.max_context))
    shape["sampled_softmax"] = _CANDIDATES if _gains_by_sampled_softmax(shape | s.given, s) else 0

    # With a cheap head, the blocks are the cost, and depth gains least while the text is not repeated (measured).
    values = shape | s.given
    if values["sampled_softmax"] and _affordable_tokens(values, s) < _useful_tokens(values, s):
        shape["n_layer"] = max(2, int(depth))
    return shape | s.given


def _gets_induction_circuit(values: Values, s: Situation) -> bool:
    if not s.has_head_start:
        return False
    from extras.head_start import why_shape_has_no_circuit

    head_dim = values.get("head_dim") or values["n_embd"] // values["n_head"]
    return not why_shape_has_no_circuit(values["n_layer"], values["n_embd"], head_dim, values["qk_norm"])


def _width_and_heads(width: int, given: Values) -> tuple[int, int]:
    """Heads have 32 channels in a small model and 128 in a large one. The width must be an even multiple of them."""
    if width <= 192:
        head_dim = 32
    elif width <= 1024:
        head_dim = 64
    else:
        head_dim = 128
    kv_heads = given.get("n_kv_head") or 1
    heads = given.get("n_head") or kv_heads * max(1, round(width / head_dim / kv_heads))
    if "n_embd" not in given:
        return 2 * heads * math.ceil(width / (2 * heads)), heads
    if "n_head" not in given:
        possible = [count for count in range(kv_heads, width, kv_heads) if width % (2 * count) == 0]
        return width, min(possible, key=lambda count: abs(count - heads), default=heads)
    return width, heads


def _gains_by_sampled_softmax(values: Values, s: Situation) -> bool:
    """A step learns up to 1% less, so it must get a fifth cheaper, in a run that is short of time and not of text."""
    if not s.can_sample_softmax:
        return False
    full = cost_per_token(values | {"sampled_softmax": 0})
    sampled = cost_per_token(values | {"sampled_softmax": _CANDIDATES})
    return sampled < 0.8 * full and _affordable_tokens(values, s) < s.max_tokens


def cost_per_token(values: Values) -> int:
    """The weights that a token is multiplied by. A sampled logit takes as long as two plain ones (measured)."""
    logits = values["vocab_size"]
    if values.get("sampled_softmax"):
        logits = min(logits, 2 * values["sampled_softmax"])
    return matmul_weights(values, logits)


def _model_size(values: Values) -> int:
    """The weights with a head of 4,096 ids, because the vocabulary hardly changes which model suits a text."""
    return matmul_weights(values, 4096)


def _affordable_tokens(values: Values, s: Situation) -> float:
    return max(1, s.seconds * s.speed / cost_per_token(values))


def _trained_tokens(values: Values, s: Situation) -> float:
    return min(_affordable_tokens(values, s), s.max_tokens)


def _tokens_needed(values: Values, s: Situation) -> float:
    """The fewest tokens for which this model beats a narrower one."""
    # A length that the user has given must be affordable.
    if s.given.get("epochs"):
        return recipe.tokens_in_epochs(s.given, values["block_size"], s.text)
    if "max_iters" in s.given and "batch_size" in s.given:
        return s.given["max_iters"] * tokens_per_step({"gradient_accumulation_steps": 1} | values)

    # Tokens per weight were measured for the smallest models, and rise to 20 (Hoffmann et al., 2022).
    # With a sampled softmax, or with speedrun's tables, a narrow model stays ahead for longer.
    # With a head start, the plain model of width 128 overtakes that of width 96 much sooner.
    weights = _model_size(values)
    is_speedrun = has_variant(s.given, "speedrun")
    if values["sampled_softmax"]:
        at_width_128 = 2.1 if s.has_head_start and not is_speedrun else 9
        per_weight = float(np.interp(weights, (3.6e5, 5.8e5, 8.5e5, 4e6), (0.8, 1.3, at_width_128, 20)))
    else:
        per_weight = 1.2 * (weights / 6e5) ** 1.5
    if is_speedrun:
        per_weight *= 2
    # By the clock, a wide model gains from using the CPU better. By FLOPs it does not (measured).
    if "budget_flops" in s.given:
        per_weight = max(per_weight, 2)
    needed = weights * min(20, per_weight)

    if values["n_embd"] <= 160:  # Even on 200 KB, width 160 does at least as well as 96 (measured).
        return min(needed, _useful_tokens(values, s))
    if needed > s.max_tokens:  # A model that is too large for the text only memorises it sooner.
        return math.inf
    return needed


def _useful_tokens(values: Values, s: Situation) -> float:
    """Beyond these, a larger model gains more than further epochs do, unless it can memorise the text (measured)."""
    return s.max_tokens if _can_memorise(values, s) else 0.6 * s.max_tokens


def _can_memorise(values: Values, s: Situation) -> bool:
    return _model_size(values) > 3 * s.text.unique_tokens


def _fits_in_memory(values: Values, s: Situation) -> bool:
    """Weights, gradients and optimizer state may take half the memory, and the smallest micro-batch a quarter."""
    vocab_size = values["vocab_size"]
    table_rows = vocab_size
    if has_variant(values, "speedrun"):
        table_rows += (values["n_layer"] + 1) * vocab_size + values.get("ngram_rows", 2**15)
    state_bytes = 16.0 * (matmul_weights(values, vocab_size) + values["n_embd"] * table_rows)
    if values.get("fsdp"):
        state_bytes /= s.ranks
    smallest_micro_batch = values.get("batch_size", 1) * values["block_size"]
    return state_bytes <= s.memory / 2 and smallest_micro_batch <= _tokens_that_fit(values, s)


def _tokens_that_fit(values: Values, s: Situation) -> float:
    """The tokens whose activations take a quarter of the memory."""
    bytes_per_token = 4 * (24 * values["n_layer"] * values["n_embd"] + 3 * values["vocab_size"])
    return s.memory / 4 / bytes_per_token


def _limits(values: Values, s: Situation) -> recipe.Limits:
    micro_batch_tokens = min(4096 if s.on_cpu else 32768, _tokens_that_fit(values, s))
    return recipe.Limits(_affordable_tokens(values, s), s.ranks, micro_batch_tokens)


# The recipe.


def epochs_of(values: Values, s: Situation) -> float:
    return values["max_iters"] * tokens_per_step(values) / s.text.unique_tokens


def _regularisation(values: Values, s: Situation) -> Values:
    """Up to 4 epochs are nearly as good as new text (Muennighoff et al., 2023). The amounts beyond are measured."""
    epochs = epochs_of(values, s)
    # Where the model can memorise the text, a decaying rate helps it to do so, and averaging the weights does not.
    if epochs >= 2 and _can_memorise(values, s):
        schedule = "averaged"
        max_decay = min(0.5, 0.3 * values["n_embd"] / 96)
    else:
        schedule = "wsd"
        max_decay = 0.6
    # With more weight decay than this, the start of an epoch is forgotten by its end.
    max_decay = min(max_decay, 80 * tokens_per_step(values) / s.text.unique_tokens)
    # Some weight decay keeps Muon's weights from growing (Liu et al., 2025).
    min_decay = 0.1 if values["n_embd"] >= _WIDE else 0.01
    weight_decay = two_digits(max(min_decay, min(max_decay, 0.02 * epochs**2)))
    # On top of these, dropout and a tied head made the model worse on every text from 200 KB to 1 MB.
    return {
        "schedule": schedule,
        "weight_decay": weight_decay,
        "shift_windows": True,
        "dropout": 0.0,
        "tie_embeddings": False,
    }


def _optimizer(values: Values, s: Situation) -> Values:
    steps = values["max_iters"]
    width = values["n_embd"]
    chosen = {
        "optimizer": s.given.get("optimizer", "muon" if has_extra("muon") else "adamw"),
        "init_std": two_digits(0.04 * (96 / width) ** 0.5),
        "decay_fraction": 0.3 if values["schedule"] == "averaged" else 0.6,
        "min_lr": 0.0,
        "warmup_iters": min(1000, steps // 10),
        # llama2.c's format has only this rope_theta. In the plain model, a smaller one gained nothing.
        "rope_theta": 4.0 * values["block_size"] if has_variant(values, "speedrun") else 10000.0,
    }
    if chosen["optimizer"] == "adamw":  # This is llama2.c's 3e-3 at width 128, scaled as in Yang et al. (2022).
        chosen["learning_rate"] = two_digits(3e-3 * 128 / width)
    if chosen["optimizer"] != "muon":  # Any other optimizer keeps train.py's default learning rate.
        return chosen

    # These were measured at width 96. Longer runs want lower rates (Bjorck et al., 2024) and more momentum.
    length_factor = (500 / max(250, steps)) ** 0.3
    learning_rate = 0.035 * length_factor * (96 / max(96, width)) ** 0.5
    muon_lr = 0.022 * length_factor
    # After a head start, the embedding and the head have less to learn, and the blocks can learn faster. But on text
    # that is repeated, the higher rate for the embedding still wins (measured).
    if values["head_start"]:
        epochs = epochs_of(values, s)
        learning_rate *= float(np.interp(epochs, (2, 5), (0.5, 1)))
        muon_lr *= float(np.interp(epochs, (2, 5), (1.35, 1)))
    learning_rate = two_digits(learning_rate)
    users_factor = s.given.get("learning_rate", learning_rate) / learning_rate  # A given rate scales Muon's too.
    if steps < 1000:
        momentum = 0.85
    elif steps < 3000:
        momentum = 0.9
    else:
        momentum = 0.95
    return chosen | {
        "learning_rate": learning_rate,
        "muon_lr": two_digits(muon_lr * users_factor),
        "muon_momentum": momentum,
        "muon_split": True,
        "beta1": 0.6 if steps < 3000 else 0.8,
        "beta2": 0.998 if tokens_per_step(values) < 2**14 else 0.95,
        "warmup_iters": min(steps // 2, max(10, steps // 100)),
    }


def evaluation_count(values: Values, s: Situation) -> int:
    """One evaluation and checkpoint every 90 seconds, and at most 20."""
    if s.is_fine_tune:
        return recipe.fine_tune_evaluations(_affordable_tokens(values, s), s.text)
    return max(1, round(min(20, s.seconds / 90)))


def lengthen(stored: Values, steps: int, s: Situation) -> Values:
    """The changes for a run that continues to `steps`. It joins the schedule that a run of that length would have."""
    changes: Values = {"max_iters": steps, "lr_decay_iters": steps, "epochs": 0.0}
    for key in ("learning_rate", "muon_lr"):
        changes[key] = two_digits(stored[key] * (stored["max_iters"] / steps) ** 0.3)
    if not s.is_fine_tune:
        changes["weight_decay"] = max(stored["weight_decay"], _regularisation(stored | changes, s)["weight_decay"])
    changes["eval_interval"] = math.ceil(max(1, steps - stored["max_iters"]) / evaluation_count(stored, s))
    return changes
