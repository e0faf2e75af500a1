"""--budget_minutes: time this machine on the model that budget_rule.py proposes, and then keep the run to the clock."""

import io
import math
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from configurator import Values
from model import ModelConfig, Transformer
from parts import devices
from parts.data.batches import Data, DataSettings
from parts.data.opening import open_data
from parts.errors import UserError, note
from parts.processes import World
from parts.training import budget_rule as rule
from parts.training import command, setup
from parts.training.memory import device_bytes
from parts.training.progress import STARTED, UNDER_TORCHRUN
from parts.training.start import Start

_Settings = TypeVar("_Settings", bound=ModelConfig)

_FEWEST_STEPS = 5
_TIMING_SHARE = 0.01  # of the budget
_EXIT_SECONDS = 0.7
_SAVED_BYTES_PER_SECOND = 2e8
_FIRST_GUESS = {"cpu": 8e10, "mps": 1e12, "cuda": 3e13}  # FLOP/s of a process. A better one only saves a round

# Python and torch loaded before our clock began, keeping a core busy. torchrun had loaded them once already.
_BEGAN = min(STARTED, time.monotonic() - time.process_time() * (1 + UNDER_TORCHRUN))


class _Timing(NamedTuple):
    step: float  # seconds
    fixed: float  # seconds to open the data, build the model and leave
    save: float


def fit_to_budget(
    schema: type[_Settings],
    given: Values,
    start: Start | None,
    world: World,
    build_optimizer: Callable[[Transformer, _Settings], Optimizer],
) -> tuple[Values, "Pace | None"]:
    """`given`, and the budget's choice for each setting that it leaves open. With a Pace, the steps may yet change."""
    if start and start.resumed:
        return _as_chosen_before(given, start.resumed["settings"]), None
    if set(rule.CHOICES) <= given.keys():
        note("budget: every setting is given, so there is nothing to choose")
        return given, None
    given = {key: value for key, value in given.items() if value is not None}  # "auto" leaves it to the budget
    trials = _Trials(schema, given, start, world, build_optimizer)
    with redirect_stderr(io.StringIO()):  # the real run says all this again
        chosen, situation, timing = trials.settle()
    seconds = _elapsed(world) + _duration(chosen | given, timing)
    note("\n".join(f"budget: {line}" for line in rule.explain(chosen, situation, given, seconds)))
    values = chosen | given
    if given.keys() & {"max_iters", "epochs", "lr_decay_iters", "curriculum"} or values["schedule"] != "wsd":
        return values, None
    most_steps = rule.most_steps(chosen | situation.fixed, situation)
    return values, Pace(world, timing, most_steps, moves_evaluations="eval_interval" in chosen)


class Pace:
    """Corrects the number of steps once, by the speed of the run itself, just before the rate would begin to fall.

    No earlier step depends on that number, so the run is the one that its final settings describe.
    """

    def __init__(self, world: World, timing: _Timing, most_steps: float, moves_evaluations: bool) -> None:
        self.world, self.timing, self.most_steps, self.moves_evaluations = world, timing, most_steps, moves_evaluations
        self.clock: list[float] = []  # at each step
        self.is_done = False

    def correct(self, cfg: ModelConfig, settings: Values) -> None:
        """After 0 steps, and after each further one. It changes `cfg` and `settings` alike."""
        if self.is_done:
            return
        step, planned, held = len(self.clock), settings["max_iters"], 1 - settings["decay_fraction"]
        self.clock.append(_elapsed(self.world))
        if step < _FEWEST_STEPS:
            self.is_done = step + 1 >= held * planned  # too short a run to correct
            return
        seconds = (self.clock[-1] - self.clock[step // 4]) / (step - step // 4)  # evaluations included, start-up not
        ending = _EXIT_SECONDS + _evaluating(settings, self.timing)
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


def _elapsed(world: World) -> float:
    return max(world.gather(time.monotonic() - _BEGAN))


def _duration(values: Values, timing: _Timing) -> float:
    evaluations = math.ceil(values["max_iters"] / (values["eval_interval"] or values["max_iters"]))
    return timing.fixed + values["max_iters"] * timing.step + evaluations * _evaluating(values, timing)


def _evaluating(values: Values, timing: _Timing) -> float:
    """Seconds, with the save. A batch takes a third as long as in training, and there are two splits."""
    return timing.step * 2 / 3 * values["eval_iters"] / values["gradient_accumulation_steps"] + timing.save


class _Trials(Generic[_Settings]):
    def __init__(
        self,
        schema: type[_Settings],
        given: Values,
        start: Start | None,
        world: World,
        build_optimizer: Callable[[Transformer, _Settings], Optimizer],
    ) -> None:
        self.schema, self.start, self.world, self.build_optimizer = schema, start, world, build_optimizer
        self.budget = 60 * given["budget_minutes"]
        self.fixed = start.inherit(schema, given) if start else dict(given)
        self.longest_context = math.inf
        if start and "block_size" not in given:  # a fine-tune may shorten it
            self.longest_context = self.fixed.pop("block_size")
        began = time.monotonic()
        self.data = self._open_data()
        self.opening_seconds = time.monotonic() - began

    def _open_data(self) -> Data:
        def with_context(length: int) -> Data:
            values = {"block_size": length, "batch_size": max(16, self.world.size), "max_iters": 1} | self.fixed
            return open_data(cast(DataSettings, command.resolve(self.schema, values)), self.world)

        with suppress(UserError):  # a tiny text needs a short context, and conversations a long one
            return with_context(rule.SHORTEST_CONTEXT)
        return with_context(rule.CONVERSATION_CONTEXT)

    def _situation(self) -> rule.Situation:
        data, world = self.data, self.world
        shares = data.mixture.overall_shares()
        lengths = [source.train.in_windows(rule.CONVERSATION_CONTEXT, packed=True).targets for source in data.sources]
        in_use = [(length, share) for length, share in zip(lengths, shares, strict=True) if share]
        is_stream = any(source.dataset.startswith("hf:") for source in data.sources)
        return rule.Situation(
            fixed=self.fixed,
            seconds=self.budget - _elapsed(world),
            flops_per_second=_FIRST_GUESS[world.device.type] * world.size,
            fresh_tokens=math.inf if is_stream else min(length / share for length, share in in_use),
            longest_context=min(self.longest_context, *(length / 4 for length, _ in in_use)),
            vocab_size=data.tokenizer.vocab_size,
            conversations=data.holds_conversations,
            processes=world.size,
            on_cpu=world.device.type == "cpu",
            memory=min(world.gather(device_bytes(world.device))),
        )

    def settle(self) -> tuple[Values, rule.Situation, _Timing]:
        """Speed depends on the shape, and the shape on the speed, so this goes round until the guess was near."""
        situation = self._situation()
        for _ in range(4):
            chosen = rule.choose(situation)
            timing = self._time(chosen | self.fixed | {"compile": False})
            guess, situation = situation.flops_per_second, self._measured(situation, chosen, timing)
            if rule.is_near_enough(chosen, situation, guess):
                break
        if self.fixed.get("compile", chosen["compile"]):
            timing = self._time(chosen | self.fixed)
            situation = self._measured(situation, chosen, timing)

        # What was timed stays. The rest follows the number of steps, which must leave room for evaluating and saving.
        timed = {key: chosen[key] for key in rule.TIMED if key in chosen}
        situation, left = replace(situation, fixed=timed | self.fixed), self.budget - _elapsed(self.world)
        briefest = chosen | {"max_iters": _FEWEST_STEPS, "eval_interval": 0, "eval_iters": 1}
        if (needed := _duration(briefest | self.fixed, timing)) > left and "max_iters" not in self.fixed:
            least = math.ceil(100 * 1.3 * (self.budget - left + needed) / 60) / 100
            raise UserError(f"the budget is too small to start and take a step here. Give --budget_minutes={least:g}.")
        for _ in range(2):
            values = rule.choose(situation) | situation.fixed
            overhead = _duration(values, timing) - values["max_iters"] * timing.step
            situation = replace(situation, seconds=max(left - overhead, _FEWEST_STEPS * timing.step))
        return rule.choose(situation) | timed, situation, timing

    def _measured(self, situation: rule.Situation, chosen: Values, timing: _Timing) -> rule.Situation:
        speed = rule.flops_per_step(chosen | self.fixed, situation) / timing.step
        return replace(situation, flops_per_second=speed, seconds=self.budget - _elapsed(self.world) - timing.fixed)

    def _time(self, values: Values) -> _Timing:
        """Train a model of these settings on the real data for a moment, set up as the real one will be."""
        began, world = time.monotonic(), self.world
        cfg = command.settle(self.schema, values, self.data, self.start)
        cfg = replace(cfg, **{"max_iters": values["max_iters"]})
        data = Data(self.data.tokenizer, self.data.sources, cast(DataSettings, cfg), world)
        settings = command.stored_settings(cfg)
        dtype = devices.choose_dtype(settings["dtype"], world.device)
        model = setup.place_model(settings, None, data, dtype, dry_run=False)
        optimizer = self.build_optimizer(model, cfg)
        for group in optimizer.param_groups:
            group["lr"] = settings["learning_rate"] * group.get("lr_scale", 1.0) / 10
        scaler = GradScaler(enabled=False)
        net, score = setup.distribute_and_compile(model, data, dtype, scaler, settings["compile"], settings["fsdp"])
        # The real run finds what was compiled here in the compiler's cache.
        building = (time.monotonic() - began) * (0.4 if settings["compile"] else 1)

        def take_step(step: int) -> float:
            began, batches = time.monotonic(), data.micro_batches(step)
            net.zero_grad()
            for batch in batches:
                with world.keeping_gradients_local(net if batch is not batches[-1] else model):
                    with devices.autocast(world.device, dtype):
                        objective = net(*batch.to(world.device), score=score).objective
                    objective.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            world.whole(norm).item()  # waits for the device
            return max(world.gather(time.monotonic() - began))

        allowance, times = min(10, max(0.5, _TIMING_SHARE * self.budget)), [take_step(0)]
        while len(times) < 2 or sum(times) < allowance:
            times.append(take_step(len(times)))
        step = statistics.median(times[len(times) // 3 or 1 :])  # the first ones also allocate memory
        size = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in model.parameters())
        fixed = max(world.gather(self.opening_seconds + building)) + step + _EXIT_SECONDS
        return _Timing(step, fixed, size / _SAVED_BYTES_PER_SECOND)
