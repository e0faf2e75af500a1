"""Keeping a run to its budget: trying the models that budget.py proposes, and correcting the length on the way."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from configurator import Values
from parts.errors import UserError, note
from parts.training import budget

if TYPE_CHECKING:
    from train import Settings

FEWEST_STEPS = 5
EXIT_SECONDS = 0.7


class Timing(NamedTuple):
    """In seconds."""

    step: float
    fixed: float = 0  # to open the data, build the model and leave
    batch: float = 0  # in an evaluation, for one batch of each split
    save: float = 0
    val_batches: float = 0  # how many the whole validation split has

    def of_evaluation(self, eval_iters: int) -> float:
        return self.batch * (eval_iters or self.val_batches) + self.save

    def of_run(self, values: Values) -> float:
        evaluations = math.ceil(values["max_iters"] / (values["eval_interval"] or values["max_iters"]))
        return self.fixed + values["max_iters"] * self.step + evaluations * self.of_evaluation(values["eval_iters"])


def fit_to_budget(
    s: budget.Situation, time_steps: Callable[[Values], Timing], seconds_left: Callable[[], float]
) -> tuple[Values, budget.Situation, Timing]:
    """Speed depends on the shape, and the shape on the speed, so this goes round until the guess was near."""
    given = s.fixed

    def measured(values: Values) -> tuple[budget.Situation, Timing]:
        timing = time_steps(values)
        speed = budget.matrix_weights(values, s) * budget.tokens_per_step(values) / timing.step
        return replace(s, speed=speed, seconds=seconds_left() - timing.fixed), timing

    for _ in range(4):
        chosen, guess = budget.choose(s), s.speed
        s, timing = measured(chosen | given | {"compile": False})
        if budget.is_near_enough(chosen, s, guess):
            break
    if (chosen | given)["compile"] and "budget_minutes" in given:
        s, timing = measured(chosen | given)

    # What was timed stays. The rest follows the number of steps, which must leave room for evaluating and saving.
    timed = {key: chosen[key] for key in budget.TIMED if key in chosen}
    s, left = replace(s, fixed=timed | given), seconds_left()
    needed = timing.of_run(chosen | {"max_iters": FEWEST_STEPS, "eval_interval": 0, "eval_iters": 1} | given)
    if needed > left and "max_iters" not in given:
        key = "budget_minutes" if "budget_minutes" in given else "budget_flops"
        least = 1.4 * given[key] * (1 + (needed - left) / budget.seconds_of(given))
        raise UserError(f"the budget is too small to start and take a few steps here. Give --{key}={least:.2g}.")
    for _ in range(2):
        values = budget.choose(s) | s.fixed
        overhead = timing.of_run(values) - values["max_iters"] * timing.step
        s = replace(s, seconds=max(left - overhead, FEWEST_STEPS * timing.step))
    return budget.choose(s) | timed, replace(s, fixed=given), timing


class Pace:
    """Times the steps, by a clock on which all processes agree. For a budget, it corrects their number once.

    That is just before the rate falls or averaging begins. No earlier step depends on the number, so the run is the
    one that its final settings describe.
    """

    def __init__(self, trial_seconds: float = 5.0) -> None:
        self.trial_seconds = trial_seconds  # for which a dry run goes on
        self.laps: deque[float] = deque(maxlen=200)
        self.began = self.now = 0.0
        self._plan: tuple[Timing, float, bool] | None = None

    def keep_to(self, timing: Timing, most_steps: float, moves_evaluations: bool) -> None:
        self._plan = timing, most_steps, moves_evaluations

    def start(self, now: float) -> None:
        self.began = self.now = now

    def lap(self, now: float) -> None:
        self.laps.append(now - self.now)
        self.now = now

    @property
    def step_seconds(self) -> float:
        laps = list(self.laps)
        return max(1e-6, statistics.median(laps[len(laps) // 3 :]))  # the first ones also allocate memory

    @property
    def has_timed_enough(self) -> bool:
        return len(self.laps) >= 3 and self.now - self.began >= self.trial_seconds

    def corrections(self, cfg: "Settings", step: int) -> Values:
        """The settings that change after `step`; nearly always none."""
        held = 1 - cfg.decay_fraction
        if not self._plan or step < FEWEST_STEPS or step > held * cfg.max_iters:
            return {}
        timing, most_steps, moves_evaluations = self._plan
        interval = cfg.eval_interval or cfg.max_iters
        evaluations = math.ceil((cfg.max_iters - step) / interval)
        left = 60 * cfg.budget_minutes - self.now - EXIT_SECONDS - evaluations * timing.of_evaluation(cfg.eval_iters)
        steps = min(step + left / self.step_seconds, most_steps)
        if step + 1 < held * min(steps, cfg.max_iters):
            return {}
        self._plan, steps = None, max(round(steps), math.ceil(step / held), step + 1)
        changes = {"max_iters": steps, "lr_decay_iters": steps}
        if moves_evaluations:
            changes["eval_interval"] = math.ceil(steps / math.ceil(cfg.max_iters / interval))
        if steps != cfg.max_iters:
            note(f"budget: at the speed so far, the run will have {steps:,} steps")
        return changes
