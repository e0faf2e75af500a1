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
_LEAST_MEMORY = 2**20  # bytes. What does not fit in a plan for so few is too large by the settings that were given
_TOO_LITTLE_TEXT = "more repeats of so little text would only memorise it"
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
    if set(budget.CHOICES) - set(budget.EXTRAS) <= fixed.keys():
        note("every setting is given, so there is nothing to choose")
        return {}, Pace()
    fixed = {key: value for key, value in fixed.items() if value or key not in budget.KINDS}
    if run.origin:  # its shape is fixed, even where the base names none
        fixed = {key: getattr(cfg, key) for key in marked(type(cfg), "shape") - {"block_size"}} | fixed
    situation, seconds = _situation(cfg, fixed, sources, run), budget.seconds_of(fixed)
    if seconds == math.inf:
        chosen = budget.choose(situation)
        note("\n".join(f"plan: {line}" for line in budget.explain(chosen, situation)))
        return chosen, Pace()

    trials = _Trials(cfg, tokenizer, sources, run, train, seconds)
    chosen, situation, timing = _fit(situation, trials)
    values, lines = chosen | fixed, budget.explain(chosen, situation)
    share = 1 + (timing.of_run(values) - trials.seconds_left()) / seconds
    if budget.epochs_of(values, situation) > 0.95 * budget.most_epochs(situation) and share < 0.9:
        lines.append(f"it stops after about {share:.0%} of it, as {_TOO_LITTLE_TEXT}")
    elif not 0.8 < share < 1.2:
        lines.append(f"with the settings that were given, the run will take about {share:.0%} of it")
    note("\n".join(f"budget: {line}" for line in lines))
    return chosen, trials.pace(values, chosen, timing, situation)


def extend(
    cfg: "Settings", given: Values, tokenizer: Tokenizer, sources: list[Source], run: Run, train: Train
) -> tuple[Values, "Pace"]:
    """What changes when a stored run gets a larger budget: the same model goes on, for the time that was added."""
    assert run.stored
    stored, step = {key: value for key, value in vars(cfg).items() if key != "followed"}, run.progress.step
    added = budget.seconds_of(stored) - budget.seconds_of(run.stored["settings"])
    fresh = {key: stored[key] for key in ("vocab_size", "variants", "init_from", *budget.KINDS) if stored[key]}
    s, trials = _situation(cfg, fresh, sources, run), _Trials(cfg, tokenizer, sources, run, train, added)
    most_steps = budget.most_steps(stored, s)
    if cfg.max_iters > 0.98 * most_steps:
        note(f"budget: the run gets no more steps, as {_TOO_LITTLE_TEXT}")
        return {}, Pace()

    timing = trials.time(stored, s)
    trials.seconds += (cfg.max_iters - step) * timing.step  # an unfinished run keeps the time that it had left
    s = replace(s, seconds=added, speed=budget.speed_of(stored, timing.step, s))
    evaluating = budget.saves(s) * timing.of_evaluation(cfg.eval_iters)
    steps = min(step + (trials.seconds_left() - timing.fixed - evaluating) / timing.step, most_steps)
    chosen = budget.lengthen(stored, max(round(steps), cfg.max_iters + _FEWEST_STEPS), s)
    chosen = {key: value for key, value in chosen.items() if key not in given}
    note(f"budget: the same model goes on to step {(stored | chosen)['max_iters']:,}")
    rival = budget.choose(s)
    if not s.fine_tunes and rival["n_layer"] * rival["n_embd"] ** 2 > 2 * cfg.n_layer * cfg.n_embd**2:
        shape = f"{rival['n_layer']} layers of width {rival['n_embd']}"
        note(f"budget: in the added time, a fresh run in another --out_dir would train {shape}, and do better")
    return chosen, trials.pace(stored | chosen, chosen, timing, s)


@dataclass
class _Trials:
    """Dry runs of a moment: the real loop on the real data, so that every edit is timed or counted too."""

    cfg: "Settings"
    tokenizer: Tokenizer
    sources: list[Source]
    run: Run
    train: Train
    seconds: float  # that this command may take

    def seconds_left(self) -> float:
        return self.seconds - (max(self.run.world.gather(self.run.clock())) if self.cfg.budget_minutes else 0)

    def time(self, values: Values, s: budget.Situation) -> Timing:
        self.free_memory()  # of one that ran out of it
        world, began, trial = self.run.world, self.run.clock(), self.run.for_trial()
        laps = Pace(trial_seconds=min(10, max(0.5, self.seconds / 100)) if self.cfg.budget_minutes else 0)
        tried = build(type(self.cfg), values | {"dry_run": True, "stop_after": 0})
        data = Data(self.tokenizer, self.sources, tried, world)
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):  # the real run says all this again
            self.train(tried, data, trial, laps)
        self.free_memory()
        if self.cfg.budget_flops:
            return Timing(trial.progress.flops_per_token * data.tokens_per_step / budget.FLOPS_A_SECOND)
        building = max(world.gather(laps.began - began)) * (0.4 if tried.compile else 1)  # the compiler has a cache
        whole_head = budget.matrix_weights(values | {"sampled_softmax": 0}, s)
        a_pass = laps.step_seconds / tried.gradient_accumulation_steps * whole_head / budget.matrix_weights(values, s)
        return Timing(
            step=laps.step_seconds,
            fixed=building + laps.step_seconds + _EXIT_SECONDS,
            batch=a_pass * 2 / 3,  # a third of training's, twice
            save=12 * whole_head / _SAVED_BYTES_PER_SECOND,
            val_batches=sum(tokens.targets for tokens in data.val) / (tried.block_size * tried.batch_size),
        )

    def free_memory(self) -> None:
        """So that a trial counts in neither the free memory nor the peak of what follows."""
        gc.collect()
        if self.run.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.run.world.device)

    def pace(self, values: Values, chosen: Values, timing: Timing, s: budget.Situation) -> "Pace":
        """One that corrects the run's length, if that is the budget's to choose and no earlier step depends on it."""
        is_fixed = "max_iters" not in chosen or "lr_decay_iters" in s.fixed or values.get("epochs")
        if is_fixed or self.cfg.curriculum or self.cfg.budget_flops or values["schedule"] not in ("wsd", "averaged"):
            return Pace()
        most_steps, first_step = budget.most_steps(values, s), self.run.progress.step
        return Pace(timing, self.seconds, first_step, most_steps, moves_evaluations="eval_interval" in chosen)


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


def _fit(s: budget.Situation, trials: _Trials) -> tuple[Values, budget.Situation, Timing]:
    """Speed depends on the shape, and the shape on the speed, so this goes round until the guess was near."""
    given, rounds = s.fixed, 4

    def measured(values: Values) -> tuple[budget.Situation, Timing]:
        timing = trials.time(values, s)
        speed = budget.speed_of(values, timing.step, s)
        return replace(s, speed=speed, seconds=trials.seconds_left() - timing.fixed), timing

    while rounds:
        chosen, guess = budget.choose(s), s.speed
        try:
            s, timing = measured(chosen | given | {"compile": False})
            rounds = 0 if budget.is_near_enough(chosen, s, guess) else rounds - 1
        except torch.OutOfMemoryError:  # less memory means a smaller pass, and then a smaller model
            if not _LEAST_MEMORY < s.memory < math.inf:
                raise
            s = replace(s, memory=s.memory / 2)
    if (chosen | given)["compile"] and "budget_minutes" in given:
        s, timing = measured(chosen | given)

    # What was timed stays. The rest follows the number of steps, which must leave room for evaluating and saving.
    timed = {key: chosen[key] for key in budget.TIMED if key in chosen}
    s, left = replace(s, fixed=timed | given), trials.seconds_left()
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
    one that its final settings describe. Steps that are added to a run are corrected after the same share of them.
    """

    timing: Timing | None = None  # of the budget's trials, while its length is still to be corrected
    deadline: float = math.inf  # on the command's clock
    first_step: int = 0  # at which this command took the run up
    most_steps: float = math.inf
    moves_evaluations: bool = False
    trial_seconds: float = 5.0  # for which a dry run goes on
    began: float = 0.0
    now: float = 0.0
    laps: deque[float] = field(default_factory=lambda: deque(maxlen=3000))

    def start(self, now: float) -> None:
        self.began = self.now = now

    def lap(self, now: float) -> None:
        self.laps.append(now - self.now)
        self.now = now

    @property
    def step_seconds(self) -> float:
        """The mean, as a shared machine is now fast and now slow. A lap with an evaluation or a stall counts less."""
        laps = list(self.laps)[len(self.laps) // 3 :]  # the first ones also allocate memory
        longest = 2 * statistics.median(laps)
        return max(1e-6, statistics.mean(min(lap, longest) for lap in laps))

    @property
    def has_timed_enough(self) -> bool:
        return len(self.laps) >= 3 and self.now - self.began >= self.trial_seconds

    def corrections(self, cfg: "Settings", step: int) -> Values:
        """The settings that change after `step`; nearly always none."""
        held, done, planned = 1 - cfg.decay_fraction, step - self.first_step, cfg.max_iters - self.first_step
        if not self.timing or done < _FEWEST_STEPS or done > held * planned:
            return {}
        if done + 1 < held * planned and done % max(1, planned // 200):  # a look takes a moment
            return {}
        interval = cfg.eval_interval or cfg.max_iters
        evaluations = math.ceil((planned - done) / interval)
        left = self.deadline - self.now - _EXIT_SECONDS - evaluations * self.timing.of_evaluation(cfg.eval_iters)
        possible = min(done + left / self.step_seconds, self.most_steps - self.first_step)
        if done + 1 < held * min(possible, planned):
            return {}
        self.timing, steps = None, self.first_step + max(round(possible), math.ceil(done / held), done + 1)
        changes = {"max_iters": steps, "lr_decay_iters": steps}
        if self.moves_evaluations:
            changes["eval_interval"] = math.ceil(steps / math.ceil(cfg.max_iters / interval))
        if steps != cfg.max_iters:
            note(f"budget: at the speed so far, the run will have {steps:,} steps")
        return changes
