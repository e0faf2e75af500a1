"""Timing this machine on the models that budget_rule.py proposes, until the rule and the clock agree."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar, cast

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from configurator import Values, marked
from model import ModelConfig
from parts import devices
from parts.data.batches import Data
from parts.errors import UserError
from parts.processes import World
from parts.protocols import DataSettings
from parts.training import budget_rule as rule
from parts.training import command, setup
from parts.training.memory import device_bytes
from parts.training.progress import SECONDS_BEFORE, STARTED, UNDER_TORCHRUN
from parts.training.start import Start

_Settings = TypeVar("_Settings", bound=ModelConfig)

FEWEST_STEPS = 5
_TIMING_SHARE = 0.01  # of the budget
EXIT_SECONDS = 0.7
_SAVED_BYTES_PER_SECOND = 2e8
_FIRST_GUESS = {"cpu": 8e10, "mps": 1e12, "cuda": 3e13}  # FLOP/s of a process. A better one only saves a round

_BEGAN = STARTED - SECONDS_BEFORE * (1 + UNDER_TORCHRUN)  # torchrun has loaded Python and torch once already


class Step(NamedTuple):
    """train.py's own functions, so that an edit to them is timed too."""

    build_optimizer: Callable[..., Optimizer]
    accumulate: Callable[..., dict[str, Tensor]]
    update: Callable[..., dict[str, float]]


class Timing(NamedTuple):
    step: float  # seconds
    fixed: float  # seconds to open the data, build the model and leave
    save: float
    val_batches: float  # in the whole validation split


def elapsed(world: World) -> float:
    return max(world.gather(time.monotonic() - _BEGAN))


def duration(values: Values, timing: Timing) -> float:
    evaluations = math.ceil(values["max_iters"] / (values["eval_interval"] or values["max_iters"]))
    return timing.fixed + values["max_iters"] * timing.step + evaluations * evaluating(values, timing)


def evaluating(values: Values, timing: Timing) -> float:
    """Seconds, with the save. A batch takes a third as long as in training, and there are two splits."""
    batches = values["eval_iters"] or timing.val_batches
    return timing.step * 2 / 3 * batches / values["gradient_accumulation_steps"] + timing.save


class Trials(Generic[_Settings]):
    def __init__(self, schema: type[_Settings], given: Values, start: Start | None, world: World, step: Step) -> None:
        self.schema, self.start, self.world, self.step = schema, start, world, step
        self.budget = 60 * given["budget_minutes"]
        self.fixed = start.inherit(schema, given) if start else dict(given)
        self.longest_context = math.inf
        if start:  # a fine-tune keeps its shape, but may shorten its context
            inherited = command.resolve(schema, self.fixed)
            self.fixed |= {key: getattr(inherited, key) for key in marked(schema, "shape") & set(rule.CHOICES)}
            if "block_size" not in given:
                self.longest_context = self.fixed.pop("block_size")
        began = time.monotonic()
        self.data = self._open_data()
        self.opening_seconds = time.monotonic() - began

    def _open_data(self) -> Data:
        def with_context(length: int) -> Data:
            values = {"block_size": length, "batch_size": max(16, self.world.size), "max_iters": 1} | self.fixed
            values["eval_iters"] = 0  # so that a stream reads a sample that is large enough for any context
            return setup.open_data(cast(DataSettings, command.resolve(self.schema, values)), self.world)

        with suppress(UserError):  # a tiny text needs a short context, and conversations a long one
            return with_context(rule.SHORTEST_CONTEXT)
        return with_context(rule.CONVERSATION_CONTEXT)

    def _situation(self) -> rule.Situation:
        data, world = self.data, self.world
        context = self.fixed.get("block_size", min(rule.CONVERSATION_CONTEXT, self.longest_context))
        lengths: list[float] = [source.train.in_windows(context, packed=True).targets for source in data.sources]
        if any(source.dataset.startswith("hf:") for source in data.sources):  # only a sample has been read
            lengths = [math.inf] * len(lengths)
        in_use = [(length, share) for length, share in zip(lengths, data.shares, strict=True) if share]
        return rule.Situation(
            fixed=self.fixed,
            seconds=self.budget - elapsed(world),
            flops_per_second=_FIRST_GUESS[world.device.type] * world.size,
            fresh_tokens=min(length / share for length, share in in_use),
            all_tokens=sum(lengths),
            longest_context=min(self.longest_context, *(length / 4 for length, _ in in_use)),
            vocab_size=data.tokenizer.vocab_size,
            conversations=data.holds_conversations,
            processes=world.size,
            on_cpu=world.device.type == "cpu",
            memory=min(world.gather(device_bytes(world.device))),
        )

    def settle(self) -> tuple[Values, rule.Situation, Timing]:
        """Speed depends on the shape, and the shape on the speed, so this goes round until the guess was near."""
        situation = self._situation()
        for _ in range(4):
            chosen = rule.choose(situation)
            timing = self._time(chosen | self.fixed | {"compile": False})
            guess, situation = situation.flops_per_second, self._measured(situation, chosen, timing)
            if rule.is_near_enough(chosen, situation, guess):
                break
        if (chosen | self.fixed)["compile"]:
            timing = self._time(chosen | self.fixed)
            situation = self._measured(situation, chosen, timing)

        # What was timed stays. The rest follows the number of steps, which must leave room for evaluating and saving.
        timed = {key: chosen[key] for key in rule.TIMED if key in chosen}
        situation, left = replace(situation, fixed=timed | self.fixed), self.budget - elapsed(self.world)
        briefest = chosen | {"max_iters": FEWEST_STEPS, "eval_interval": 0, "eval_iters": 1}
        if (needed := duration(briefest | self.fixed, timing)) > left and "max_iters" not in self.fixed:
            least = math.ceil(100 * 1.3 * (self.budget - left + needed) / 60) / 100
            raise UserError(f"the budget is too small to start and take a step here. Give --budget_minutes={least:g}.")
        for _ in range(2):
            values = rule.choose(situation) | situation.fixed
            overhead = duration(values, timing) - values["max_iters"] * timing.step
            situation = replace(situation, seconds=max(left - overhead, FEWEST_STEPS * timing.step))
        return rule.choose(situation) | timed, situation, timing

    def _measured(self, situation: rule.Situation, chosen: Values, timing: Timing) -> rule.Situation:
        speed = rule.flops_per_step(chosen | self.fixed, situation) / timing.step
        return replace(situation, flops_per_second=speed, seconds=self.budget - elapsed(self.world) - timing.fixed)

    def _time(self, values: Values) -> Timing:
        """Train a model of these settings on the real data for a moment, set up as the real one will be."""
        began, world = time.monotonic(), self.world
        cfg = command.settle(self.schema, values, self.data, self.start)
        vars(cfg)["max_iters"] = values["max_iters"]  # on which compile=auto depends
        data = Data(self.data.tokenizer, self.data.sources, cast(DataSettings, cfg), world)
        settings = command.stored_settings(cfg)
        dtype = devices.choose_dtype(settings["dtype"], world.device)
        model = setup.place_model(settings, None, data, dtype, dry_run=False)
        optimizer = self.step.build_optimizer(model, cfg)
        for group in optimizer.param_groups:
            group["lr"] = settings["learning_rate"] * group.get("lr_scale", 1.0) / 10
        scaler = GradScaler(enabled=False)
        net, score = setup.distribute_and_compile(model, data, dtype, scaler, settings["compile"], settings["fsdp"])
        # The real run finds what was compiled here in the compiler's cache.
        building = (time.monotonic() - began) * (0.4 if settings["compile"] else 1)

        def take_step(step: int) -> float:
            began, batches = time.monotonic(), [batch.to(world.device) for batch in data.micro_batches(step)]
            net.zero_grad()
            parts = self.step.accumulate(net, batches, score, dtype, scaler, world)
            self.step.update(parts, optimizer, scaler, cfg, world)
            return max(world.gather(time.monotonic() - began))

        allowance, times = min(10, max(0.5, _TIMING_SHARE * self.budget)), [take_step(0)]
        while len(times) < 2 or sum(times[1:]) < allowance:
            times.append(take_step(len(times)))
        step = statistics.median(times[len(times) // 3 or 1 :])  # the first ones also allocate memory
        size = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in model.parameters())
        fixed = max(world.gather(self.opening_seconds + building)) + step + EXIT_SECONDS
        val_batches = sum(tokens.targets for tokens in data.val) / (cfg.block_size * settings["batch_size"])
        return Timing(step, fixed, size / _SAVED_BYTES_PER_SECOND, val_batches)
