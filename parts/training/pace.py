"""Keeping a run to its budget: trying the models that budget.py proposes, and correcting the length on the way."""

import gc
import io
import math
import statistics
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from configurator import Values, build, marked
from parts import devices
from parts.data.batches import Data
from parts.data.conversations import context_for
from parts.data.mixture import Mixture
from parts.data.shards import Source
from parts.data.streams import StreamSource
from parts.errors import UserError, note
from parts.tokenizers.base import Tokenizer
from parts.training import budget
from parts.training.run import Run

if TYPE_CHECKING:
    from train import Settings

_FEWEST_STEPS = 5
_EXIT_SECONDS = 0.7
_SAVED_BYTES_PER_SECOND = 2e8
_FIRST_GUESS = {"cpu": 1.2e10, "mps": 1.5e11, "cuda": 4.5e12}  # of a process's speed. A better one only saves a round

Train = Callable[["Settings", Data, Run, "Pace"], None]  # train.py's loop, with which a budget tries its models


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


def plan(
    cfg: "Settings", fixed: Values, tokenizer: Tokenizer, sources: list[Source], run: Run, train: Train
) -> tuple[Values, "Pace"]:
    """A choice for each setting that is not `fixed`, for a budget or a fine-tune."""
    if set(budget.CHOICES) <= fixed.keys():
        note("every setting is given, so there is nothing to choose")
        return {}, Pace()
    fixed = {key: value for key, value in fixed.items() if value or key not in budget.KINDS}
    if run.origin:  # its shape is fixed, even where the base names none
        fixed = {key: getattr(cfg, key) for key in marked(type(cfg), "shape") - {"block_size"}} | fixed
    situation, seconds, world = _situation(cfg, fixed, sources, run), budget.seconds_of(fixed), run.world
    if seconds == math.inf:
        chosen = budget.choose(situation)
        note("\n".join(f"plan: {line}" for line in budget.explain(chosen, situation)))
        return chosen, Pace()

    def seconds_left() -> float:
        return seconds - max(world.gather(run.clock())) if cfg.budget_minutes else seconds

    def time_steps(values: Values) -> Timing:
        """A dry run of a moment: the real loop on the real data, so that every edit is timed or counted too."""
        began, trial, laps = (
            run.clock(),
            run.for_trial(),
            Pace(trial_seconds=min(10, max(0.5, cfg.budget_minutes * 0.6))),
        )
        tried = build(type(cfg), values | {"dry_run": True, "stop_after": 0})
        data = Data(tokenizer, sources, tried, world)
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):  # the real run says all this again
            train(tried, data, trial, laps)
        gc.collect()  # so that a trial counts in neither the free memory nor the peak of what follows
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(world.device)
        if cfg.budget_flops:
            return Timing(trial.progress.flops_per_token * data.tokens_per_step / budget.FLOPS_A_SECOND)
        building = max(world.gather(laps.began - began)) * (0.4 if tried.compile else 1)  # the compiler has a cache
        return Timing(
            step=laps.step_seconds,
            fixed=building + laps.step_seconds + _EXIT_SECONDS,
            batch=laps.step_seconds * 2 / 3 / tried.gradient_accumulation_steps,  # a third of training's, twice
            save=12 * budget.matrix_weights(values, situation) / _SAVED_BYTES_PER_SECOND,
            val_batches=sum(tokens.targets for tokens in data.val) / (tried.block_size * tried.batch_size),
        )

    chosen, situation, timing = _fit(situation, time_steps, seconds_left)
    values, lines = chosen | fixed, budget.explain(chosen, situation)
    share = 1 + (timing.of_run(values) - seconds_left()) / seconds
    if budget.epochs_of(values, situation) > 0.95 * budget.most_epochs(situation) and share < 0.9:
        lines.append(
            f"it stops after about {share:.0%} of it, as more repeats of so little text would only memorise it"
        )
    elif not 0.8 < share < 1.2:
        lines.append(f"with the settings that were given, the run will take about {share:.0%} of it")
    note("\n".join(f"budget: {line}" for line in lines))
    has_fixed_length = fixed.keys() & {"max_iters", "lr_decay_iters"} or cfg.epochs or cfg.curriculum
    if cfg.budget_minutes and not has_fixed_length and values["schedule"] in ("wsd", "averaged"):
        return chosen, Pace(timing, budget.most_steps(values, situation), moves_evaluations="eval_interval" in chosen)
    return chosen, Pace()


def _situation(cfg: "Settings", fixed: Values, sources: list[Source], run: Run) -> budget.Situation:
    """Without a clock, it is the same for any processes on any device, and so is the run."""
    world, has_clock = run.world, bool(cfg.budget_minutes)
    shares = Mixture(cfg.dataset, cfg.curriculum, sources, [source.train.targets for source in sources]).shares
    lengths = [math.inf if isinstance(source, StreamSource) else source.train.targets for source in sources]
    in_use = [(max(1, length), share) for length, share in zip(lengths, shares, strict=True) if share]
    context = run.origin["settings"]["max_context"] if run.origin else math.inf
    return budget.Situation(
        fixed=fixed,
        seconds=budget.seconds_of(fixed) - (max(world.gather(run.clock())) if has_clock else 0),
        speed=_FIRST_GUESS[world.device.type] * world.size if has_clock else budget.FLOPS_A_SECOND / 6.5,
        fresh_tokens=min(length / share for length, share in in_use),
        all_tokens=sum(lengths),
        val_tokens=sum(source.val.targets for source in sources),
        least_context=context_for(sources),
        longest_context=min(context, *(max(16, length // 4 if length < math.inf else length) for length, _ in in_use)),
        vocab_size=fixed["vocab_size"],
        processes=world.size if has_clock else 1,
        on_cpu=world.device.type == "cpu" or not has_clock,
        memory=min(world.gather(devices.total_memory(world.device))) if has_clock else math.inf,
    )


def _fit(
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
    needed = timing.of_run(chosen | {"max_iters": _FEWEST_STEPS, "eval_interval": 0, "eval_iters": 1} | given)
    if needed > left and "max_iters" not in given:
        key = "budget_minutes" if "budget_minutes" in given else "budget_flops"
        least = 1.4 * given[key] * (1 + (needed - left) / budget.seconds_of(given))
        raise UserError(f"the budget is too small to start and take a few steps here. Give --{key}={least:.2g}.")
    for _ in range(2):
        values = budget.choose(s) | s.fixed
        overhead = timing.of_run(values) - values["max_iters"] * timing.step
        s = replace(s, seconds=max(left - overhead, _FEWEST_STEPS * timing.step))
    return budget.choose(s) | timed, replace(s, fixed=given), timing


@dataclass
class Pace:
    """Times the steps, by a clock on which all processes agree. For a budget, it corrects their number once.

    That is just before the rate falls or averaging begins. No earlier step depends on the number, so the run is the
    one that its final settings describe.
    """

    timing: Timing | None = None  # of the budget's trials, while its length is still to be corrected
    most_steps: float = math.inf
    moves_evaluations: bool = False
    trial_seconds: float = 5.0  # for which a dry run goes on
    began: float = 0.0
    now: float = 0.0
    laps: deque[float] = field(default_factory=lambda: deque(maxlen=200))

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
        if not self.timing or step < _FEWEST_STEPS or step > held * cfg.max_iters:
            return {}
        interval = cfg.eval_interval or cfg.max_iters
        evaluations = math.ceil((cfg.max_iters - step) / interval)
        left = (
            60 * cfg.budget_minutes - self.now - _EXIT_SECONDS - evaluations * self.timing.of_evaluation(cfg.eval_iters)
        )
        steps = min(step + left / self.step_seconds, self.most_steps)
        if step + 1 < held * min(steps, cfg.max_iters):
            return {}
        self.timing, steps = None, max(round(steps), math.ceil(step / held), step + 1)
        changes = {"max_iters": steps, "lr_decay_iters": steps}
        if self.moves_evaluations:
            changes["eval_interval"] = math.ceil(steps / math.ceil(cfg.max_iters / interval))
        if steps != cfg.max_iters:
            note(f"budget: at the speed so far, the run will have {steps:,} steps")
        return changes
