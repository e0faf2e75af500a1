"""Keeping a run to its budget: timing the models that rule.py proposes, and correcting the length during the run."""

import gc
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from configurator import Values, defaults_of
from extras.budget import rule
from extras.budget.rule import Situation
from parts import devices, recipe
from parts.assembly import build_model, with_variant_settings
from parts.batches import Corpus
from parts.errors import UserError, has_extra, is_out_of_memory, note
from parts.run import Run
from parts.scoring import TRAIN_TOKENS, VAL_TOKENS
from parts.settings import BUDGETS, build_config
from parts.timing import StepCost, typical_time

_MIN_STEPS = 5
_EXIT_SECONDS = 0.7
_SAVED_BYTES_PER_SECOND = 2e8
_FIRST_GUESS = {"cpu": 1.2e10, "mps": 1.5e11, "cuda": 4.5e12}  # of a rank's speed; a better guess only saves a trial
_TOO_LITTLE_TEXT = "more epochs over so little text would only memorise it"


@dataclass
class Times:
    """What the parts of a run take, in seconds."""

    step: float
    set_up: float = 0  # building the model, and exiting
    eval_token: float = 0  # scoring one token
    save: float = 0
    val_tokens: float = 0  # This one is a count: the tokens in the validation split.

    def of_evaluation(self, values: Values) -> float:
        if values.get("eval_iters") is None:
            tokens = min(self.val_tokens, VAL_TOKENS) + TRAIN_TOKENS
        elif values["eval_iters"] == 0:
            tokens = 2 * self.val_tokens
        else:
            tokens = 2 * values["eval_iters"] * values["batch_size"] * values["block_size"]
        return tokens * self.eval_token + self.save

    def of_run(self, values: Values) -> float:
        steps = values["max_iters"]
        evaluations = math.ceil(steps / (values["eval_interval"] or max(1, steps)))
        return self.set_up + steps * self.step + evaluations * self.of_evaluation(values)


class Budget:
    def __init__(
        self, schema: type, corpus: Corpus, run: Run, measure_step: Callable[[Any, Corpus, float], StepCost]
    ) -> None:
        """`schema` is train.py's Settings, and `measure_step` its function that times a model."""
        self.schema: type[Any] = schema
        self.corpus = corpus
        self.run = run
        self.world = run.world
        self.measure_step = measure_step
        self.correction: LengthCorrection | None = None

    def choose_settings(self, settings: Values, given: Values) -> Values:
        """`settings`, and a value for each that is still open. For a resumed run, only a larger budget changes any."""
        self.defaults = defaults_of(with_variant_settings(self.schema, settings.get("variants", "")))
        self.has_clock = bool(settings["budget_minutes"])  # A budget in FLOPs is the same run on any machine.
        self.seconds = rule.budget_seconds(settings)  # what this command may spend
        if self.run.saved:
            self.seconds -= rule.budget_seconds(self.run.saved["settings"])
            chosen = self._extend(settings, given) if self.seconds > 0 else {}
        else:
            chosen = self._plan(settings)
        self.run.chosen |= chosen.keys()
        return settings | chosen

    def correct_length(self, settings: Values) -> Values:
        """The settings to change after this step. That happens once in a run, and otherwise there are none."""
        if not self.correction:
            return {}
        changes = self.correction.after_step(settings)
        if changes:
            self.correction = None
        return changes

    def _plan(self, settings: Values) -> Values:
        s = self._situation(settings)
        if not rule.choose(s):
            note("every setting is given, so there is nothing to choose")
            return {}
        chosen, s, times = self._fit_to_machine(s)
        values = chosen | s.given

        if s.is_fine_tune or "n_embd" in s.given:
            reason = "as given"
        else:
            reason = "the largest model that this budget and this much text can train"
        note(f"budget: {values['n_layer']} layers of width {values['n_embd']}, {reason}")
        note(recipe.describe_choices("budget", chosen, self.defaults))
        share = 1 + (times.of_run(values) - self._seconds_left()) / self.seconds
        if share < 0.9 and values["max_iters"] * recipe.tokens_per_step(values) > 0.95 * s.max_tokens:
            note(f"budget: the run will use about {share:.0%} of it, because {_TOO_LITTLE_TEXT}")
        elif not 0.8 < share < 1.2:
            note(f"budget: with the settings that were given, the run will take about {share:.0%} of it")
        self._prepare_correction(values, chosen, times, s)
        return chosen

    def _extend(self, settings: Values, given: Values) -> Values:
        """A stored run has got a larger budget, so the same model trains on for the added time."""
        values = vars(build_config(self.schema, settings, self.corpus))
        values = {key: values[key] for key in self.defaults}
        steps = values["max_iters"]
        for_a_new_run = ("vocab_size", "variants", "init_from", *BUDGETS)
        s = replace(self._situation(values), given={key: values[key] for key in for_a_new_run if values[key]})
        max_steps = s.max_tokens / recipe.tokens_per_step(values)
        if steps > 0.98 * max_steps:
            note(f"budget: the run gets no more steps, because {_TOO_LITTLE_TEXT}")
            return {}

        times = self._time(values)
        s = replace(s, seconds=self.seconds, speed=_speed(values, times))
        self.seconds += (steps - self.run.progress.step) * times.step  # An unfinished run keeps the time it had left.
        overhead = times.set_up + rule.evaluation_count(values, s) * times.of_evaluation(values)
        affordable = self.run.progress.step + (self._seconds_left() - overhead) / times.step
        new_steps = max(round(min(affordable, max_steps)), steps + _MIN_STEPS)
        chosen = {key: value for key, value in rule.lengthen(values, new_steps, s).items() if key not in given}
        note(f"budget: the same model continues to step {(values | chosen)['max_iters']:,}")
        note(recipe.describe_choices("budget", chosen, values))

        if not s.is_fine_tune:
            new = rule.choose(s)
            if new["n_layer"] * new["n_embd"] ** 2 > 2 * values["n_layer"] * values["n_embd"] ** 2:
                shape = f"{new['n_layer']} layers of width {new['n_embd']}"
                note(f"budget: in the added time, a fresh run in another --out_dir could train {shape}")
        self._prepare_correction(values | chosen, chosen, times, s)
        return chosen

    def _situation(self, settings: Values) -> Situation:
        given = {key: value for key, value in settings.items() if value is not None}
        for key in BUDGETS:
            if not given[key]:
                del given[key]
        text = recipe.measure_text(self.defaults | given, self.corpus)
        if not self.has_clock:
            return Situation(given, text, self.seconds, rule.FLOPS_PER_SECOND / 6.5, 1, on_cpu=True, memory=math.inf)

        device = self.world.device
        speed = _FIRST_GUESS[device.type] * self.world.size
        memory = min(self.world.gather(devices.total_memory(device)))
        s = Situation(given, text, self._seconds_left(), speed, self.world.size, device.type == "cpu", memory)
        return replace(s, can_sample_softmax=self._can_sample_softmax(s))

    def _can_sample_softmax(self, s: Situation) -> bool:
        # A GPU's large batch holds most ids anyway.
        if not s.on_cpu or s.is_fine_tune or s.given.get("curriculum") or not has_extra("sampled_softmax"):
            return False
        from extras.sampled_softmax import why_head_cannot_be_sampled

        smallest = rule.choose(replace(s, seconds=0)) | s.given
        return not why_head_cannot_be_sampled(build_model(vars(build_config(self.schema, smallest, self.corpus))))

    def _seconds_left(self) -> float:
        if not self.has_clock:
            return self.seconds
        return self.seconds - max(self.world.gather(self.run.clock()))

    def _fit_to_machine(self, s: Situation) -> tuple[Values, Situation, Times]:
        """The speed depends on the model, and the model on the speed. So choose and time in turn until they agree."""
        given = s.given

        def measure(values: Values) -> tuple[Situation, Times]:
            times = self._time(values)
            return replace(s, speed=_speed(values, times), seconds=self._seconds_left() - times.set_up), times

        trials = 0
        while trials < 4:
            chosen = rule.choose(s)
            guessed_speed = s.speed
            try:
                s, times = measure(chosen | given | {"compile": False})
            except (RuntimeError, MemoryError) as error:
                # With less memory, the rule chooses a smaller micro-batch, and then a smaller model.
                if not is_out_of_memory(error) or not 2**20 < s.memory < math.inf:
                    raise
                s = replace(s, memory=s.memory / 2)
                continue
            trials += 1
            if 0.75 < s.speed / guessed_speed < 1.33 or _are_alike(rule.choose(s) | given, chosen | given):
                break
        if (chosen | given)["compile"] and self.has_clock:
            s, times = measure(chosen | given)

        seconds_left = self._seconds_left()
        shortest = times.of_run(chosen | {"max_iters": _MIN_STEPS, "eval_interval": 0} | given)
        if shortest > seconds_left and "max_iters" not in given:
            key = "budget_minutes" if self.has_clock else "budget_flops"
            enough = 1.4 * given[key] * (1 + (shortest - seconds_left) / self.seconds)
            raise UserError(f"the budget is too small to start and take a few steps here. Give --{key}={enough:.2g}.")

        # The model that was timed stays. The other choices follow from the time that evaluating and saving leave.
        timed = {key: chosen[key] for key in rule.AFFECT_SPEED if key in chosen}
        s = replace(s, given=timed | given)
        for _ in range(2):
            values = rule.choose(s) | s.given
            overhead = times.of_run(values) - values["max_iters"] * times.step
            s = replace(s, seconds=max(seconds_left - overhead, _MIN_STEPS * times.step))
        return rule.choose(s) | timed, replace(s, given=given), times

    def _time(self, values: Values) -> Times:
        """Time the real model on the real data, so that every edit to the code is taken into account."""
        cfg: Any = build_config(self.schema, values | {"dry_run": False}, self.corpus)
        if not self.has_clock:
            return Times(step=self.measure_step(cfg, self.corpus, 0).flops / rule.FLOPS_PER_SECOND)

        self._free_memory()  # The trial before may have run out of it.
        trial_seconds = min(10, max(0.5, self.seconds / 100))
        started = self.run.clock()
        step = self.measure_step(cfg, self.corpus, trial_seconds).seconds
        set_up = max(0, max(self.world.gather(self.run.clock() - started)) - max(trial_seconds, 3 * step))
        self._free_memory()
        if cfg.compile:  # The real run finds the compiler's work in its cache.
            set_up *= 0.4

        # Evaluation uses the whole head, and a forward pass costs a third of a training pass.
        full_cost = rule.cost_per_token(values | {"sampled_softmax": 0})
        training_token = step / recipe.tokens_per_step(values) * full_cost / rule.cost_per_token(values)
        return Times(
            step=step,
            set_up=set_up + step + _EXIT_SECONDS,
            eval_token=training_token / 3,
            save=12 * full_cost / _SAVED_BYTES_PER_SECOND,
            val_tokens=sum(source.val.targets for source in self.corpus.sources),
        )

    def _free_memory(self) -> None:
        """A trial should count neither against the free memory nor in the peak of the real run."""
        gc.collect()
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.world.device)

    def _prepare_correction(self, values: Values, chosen: Values, times: Times, s: Situation) -> None:
        """The length can be corrected if the budget chose it, and if the early steps do not depend on it."""
        length_is_given = "max_iters" not in chosen or "lr_decay_iters" in s.given or values.get("epochs")
        early_steps_depend_on_it = values.get("curriculum") or values["schedule"] not in ("wsd", "averaged")
        if self.has_clock and not length_is_given and not early_steps_depend_on_it:
            max_steps = s.max_tokens / recipe.tokens_per_step(values)
            self.correction = LengthCorrection(self.run, times, self.seconds, max_steps, "eval_interval" in chosen)


def _speed(values: Values, times: Times) -> float:
    return rule.cost_per_token(values) * recipe.tokens_per_step(values) / times.step


def _are_alike(one: Values, other: Values) -> bool:
    """Whether two choices have the same model, and nearly the same batch."""
    is_same_model = all(one.get(key) == other.get(key) for key in rule.SHAPE)
    return is_same_model and 0.67 < recipe.tokens_per_step(one) / recipe.tokens_per_step(other) < 1.5


class LengthCorrection:
    """Sets max_iters by the speed so far, just before the learning rate starts to decay or the averaging begins.

    No step before that depends on max_iters, so the run is exactly the one that its final settings describe.
    """

    def __init__(self, run: Run, times: Times, deadline: float, max_steps: float, moves_evaluations: bool) -> None:
        self.run = run
        self.times = times
        self.deadline = deadline  # by run.clock
        self.max_steps = max_steps
        self.moves_evaluations = moves_evaluations
        self.first_step = run.progress.step
        self.last_reading = run.clock()
        self.step_times: deque[float] = deque(maxlen=3000)

    def after_step(self, settings: Values) -> Values:
        now = self.run.clock()
        self.step_times.append(now - self.last_reading)
        self.last_reading = now

        # These counts leave out the steps of earlier commands.
        done = self.run.progress.step - self.first_step
        planned = settings["max_iters"] - self.first_step
        stable_fraction = 1 - settings["decay_fraction"]
        if not _MIN_STEPS <= done <= stable_fraction * planned:
            return {}
        is_last_chance = done + 1 >= stable_fraction * planned
        if not is_last_chance and done % max(1, planned // 200):  # Looking 200 times is enough.
            return {}

        # All ranks use the same figures, so that they decide alike.
        agreed = self.run.world.mean({"now": now, "step": typical_time(self.step_times)})
        interval = settings["eval_interval"] or settings["max_iters"]
        evaluating = math.ceil((planned - done) / interval) * self.times.of_evaluation(settings)
        seconds_left = self.deadline - agreed["now"] - evaluating - _EXIT_SECONDS
        affordable = min(done + seconds_left / agreed["step"], self.max_steps - self.first_step)
        if done + 1 < stable_fraction * min(affordable, planned):  # It is not yet time for the decay.
            return {}

        steps = self.first_step + max(round(affordable), math.ceil(done / stable_fraction), done + 1)
        changes = {"max_iters": steps, "lr_decay_iters": steps}
        if self.moves_evaluations:
            changes["eval_interval"] = math.ceil(steps / math.ceil(settings["max_iters"] / interval))
        if steps != settings["max_iters"]:
            note(f"budget: at the speed so far, the run will have {steps:,} steps")
        return changes
