"""--budget_minutes: fill in the settings that were not given, and keep the run to the clock."""

import gc
import io
import math
from contextlib import redirect_stderr

import torch

from configurator import Values
from model import ModelConfig
from parts.errors import UserError, note
from parts.processes import World
from parts.training import budget_rule as rule
from parts.training.budget_timing import EXIT_SECONDS, FEWEST_STEPS, Step, Timing, Trials, duration, elapsed, evaluating
from parts.training.start import Start

_ANNOUNCED = ("optimizer", "schedule", "learning_rate", "muon_lr", "weight_decay")


def fit_to_budget(
    schema: type[ModelConfig], given: Values, start: Start | None, world: World, step: Step
) -> tuple[Values, "Pace | None"]:
    """`given`, and the budget's choice for each setting that it leaves open. With a Pace, the steps may yet change."""
    given = {key: value for key, value in given.items() if value is not None}  # "auto" leaves it to the budget
    if start and start.resumed:
        return _as_chosen_before(given, start.resumed["settings"]), None
    if set(rule.CHOICES) <= given.keys():
        note("budget: every setting is given, so there is nothing to choose")
        return given, None
    trials = Trials(schema, given, start, world, step)
    with redirect_stderr(io.StringIO()):  # the real run says all this again
        chosen, situation, timing = trials.settle()
    if world.device.type == "cuda":  # so that the trials count in neither the free memory nor the peak
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)
    seconds = elapsed(world) + duration(chosen | given, timing)
    note("\n".join(f"budget: {line}" for line in _explain(chosen, situation, given, seconds)))
    values = chosen | given
    has_fixed_length = given.keys() & {"max_iters", "epochs", "lr_decay_iters", "curriculum"}
    if has_fixed_length or values["schedule"] not in ("wsd", "averaged"):
        return values, None
    most_steps = rule.most_steps(chosen | situation.fixed, situation)
    return values, Pace(world, timing, most_steps, moves_evaluations="eval_interval" in chosen)


class Pace:
    """Corrects the number of steps once, by the run's own speed, just before the rate falls or averaging begins.

    No earlier step depends on that number, so the run is the one that its final settings describe.
    """

    def __init__(self, world: World, timing: Timing, most_steps: float, moves_evaluations: bool) -> None:
        self.world, self.timing, self.most_steps, self.moves_evaluations = world, timing, most_steps, moves_evaluations
        self.clock: list[float] = []  # at each step
        self.is_done = False

    def correct(self, step: int, cfg: ModelConfig, settings: Values) -> None:
        """After 0 steps, and after each further one. It changes `cfg` and `settings` alike."""
        if self.is_done:
            return
        planned, held = settings["max_iters"], 1 - settings["decay_fraction"]
        self.clock.append(elapsed(self.world))
        if step < FEWEST_STEPS:
            self.is_done = step + 1 >= held * planned  # too short a run to correct
            return
        seconds = (self.clock[-1] - self.clock[step // 4]) / (step - step // 4)  # evaluations included, start-up not
        ending = EXIT_SECONDS + evaluating(settings, self.timing)
        steps = min(step + (60 * settings["budget_minutes"] - self.clock[-1] - ending) / seconds, self.most_steps)
        if step + 1 < held * min(steps, planned):
            return
        self.is_done, steps = True, max(round(steps), math.ceil(step / held), step + 1)
        changes = {"max_iters": steps, "lr_decay_iters": steps}
        if self.moves_evaluations:
            changes["eval_interval"] = math.ceil(steps / math.ceil(planned / settings["eval_interval"]))
        settings.update(changes)
        vars(cfg).update(changes)
        if steps != planned:
            note(f"budget: at the speed so far, the run will have {steps:,} steps")


def _as_chosen_before(given: Values, stored: Values) -> Values:
    if (before := stored.get("budget_minutes", 0)) != given["budget_minutes"]:
        raise UserError(
            f"{stored['out_dir']} holds a run with {f'--budget_minutes={before:g}' if before else 'no budget'}, and "
            "a budget chooses a new model. Choose another --out_dir, or replace the run with --overwrite."
        )
    return given if given.get("resume") else {key: stored[key] for key in rule.CHOICES} | given


def _explain(chosen: Values, s: rule.Situation, given: Values, projected_seconds: float) -> list[str]:
    values = s.fixed | chosen
    tokens, epochs = values["max_iters"] * rule.tokens_per_step(values), rule.epochs_of(values, s)
    speed = s.flops_per_second / rule.flops_per_token(values, s)
    reason = "as given" if s.fine_tunes or "n_embd" in given else "the largest that the time and the text can feed"
    recipe = [key for key in _ANNOUNCED if key in values]
    lines = [
        f"{values['n_layer']} layers of width {values['n_embd']}, {reason}, with a context of {values['block_size']}",
        f"at {speed:,.0f} tokens/s, {values['max_iters']:,} steps of {rule.tokens_per_step(values):,} tokens: "
        f"{tokens / rule.matrix_weights(values, s):.2g} a weight" + (f", and {epochs:.2g} epochs" if epochs else ""),
        " ".join(f"{key}={values[key]}" for key in recipe) + "; the run's config.py has the rest",
    ]
    share = projected_seconds / (60 * given["budget_minutes"])
    projection = f"{projected_seconds:.0f} s" if projected_seconds < 600 else f"{projected_seconds / 60:.0f} minutes"
    if epochs > 0.95 * rule.most_epochs(s) and share < 0.9:
        lines.append(f"it stops after about {projection}, as more repeats of so little text would only memorise it")
    elif not 0.8 < share < 1.2:
        lines.append(f"warning: with the settings that were given, the run will take about {projection}")
    return lines
