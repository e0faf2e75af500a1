"""Reporting a run: metrics.jsonl, a bar on a terminal or plain lines in a log, and what to do when it goes wrong."""

import json
import math
import os
import shlex
import sys
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from model import Transformer
from parts import devices
from parts.data.batches import Data
from parts.errors import UserError, command, note, printable
from parts.generation import Generator
from parts.training.run import Run
from parts.training.scoring import evaluating
from parts.training.trackers import Trackers

if TYPE_CHECKING:
    from train import Settings

_BAR_FORMAT = "{bar} {n}/{total} {elapsed}<{remaining}{postfix}"
_STEP_FORMATS = {
    "loss": "loss {:.4f}",
    "accuracy": "acc {:.3f}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.2f}",
    "tokens": "{:,} tokens",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "seconds": "{:.0f} s",
    "peak_memory_gb": "{:.2f} GB",
}
_WAIT_WORTH_A_WORD = 10  # seconds
_SECONDS_BETWEEN_LINES = 30  # without a terminal, unless log_interval is given
_ONLY_IN_THE_FILE = ("step", "skipped", "scored_tokens", "flops", "parameters")
_EVALUATED = [f"{split}_{name}" for split in ("val", "train") for name in ("loss", "accuracy", "bits_per_byte")]
_USUAL = {*_STEP_FORMATS, *_ONLY_IN_THE_FILE, *_EVALUATED}


def describe_run(cfg: "Settings", model: Transformer, data: Data, dtype: torch.dtype) -> None:
    world, parameters = data.world, sum(weight.numel() for weight in model.parameters())
    place = f"{world.size} x {world.device.type}" if world.is_group else world.device
    length = f"{cfg.max_iters:,} steps of {data.tokens_per_step:,} tokens"
    note(f"{parameters:,} parameters, {length}, on {place} in {str(dtype).removeprefix('torch.')}")
    note("\n".join(data.describe()))
    largest = data.sources[data.windows.index(max(data.windows))]
    begins = largest.begins or data.tokenizer.decode(data.example(1).tokens[0, :60].tolist())
    note(f"the data begins: {begins[:55]!r}")
    if cfg.warmup_iters > cfg.max_iters:
        note(f"warmup_iters ({cfg.warmup_iters}) is above max_iters, so the rate never reaches its peak")
    if data.rows_per_step < world.size:
        note(f"a step has {data.rows_per_step} rows, so of the {world.size} processes the others are idle")
    if cfg.fsdp and not world.is_group:
        note("one process has nothing to shard: for fsdp, start several with torchrun")


def project_run(data: Data, steps_left: int, step_seconds: float) -> None:
    """What a dry run has found."""
    if data.world.rank == 0:
        memory = devices.peak_memory(data.world.device)
        print(f"{data.cfg.max_iters:,} steps of {data.tokens_per_step:,} tokens", *data.describe(), sep="\n")
        print(f"step time: {step_seconds:.3f} s, or {data.tokens_per_step / step_seconds:,.0f} tokens/s")
        print(f"peak memory: {memory / 1e9:.2f} GB a process" if memory else "peak memory: not known on this system")
        duration = timedelta(seconds=round(steps_left * step_seconds))
        print(f"projected duration: {duration} for {steps_left:,} steps, without evaluation")


class Log(AbstractContextManager):
    """Every rank calls it; only rank 0 writes."""

    def __init__(self, cfg: "Settings", run: Run, data: Data, model: Transformer) -> None:
        self.cfg, self.run, self.progress, self.data, self.model = cfg, run, run.progress, data, model
        self.writes = run.world.rank == 0 and not cfg.dry_run
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.peak_flops = devices.peak_flops(run.world.device) * run.world.size * (cfg.dtype != "float32")
        self.trackers = Trackers(cfg, run) if self.writes else None
        self.bar = None
        if self.writes and sys.stderr.isatty():
            self.bar = tqdm(total=cfg.max_iters, initial=self.progress.step, bar_format=_BAR_FORMAT, dynamic_ncols=True)
        self.began = run.clock() - self.progress.seconds
        self.timed_steps, self.timed_seconds, self.all_seconds = 0, 0.0, 0.0
        self.last_line = run.clock()
        self.evaluations: list[dict[str, float]] = []
        self.ruin = ""
        self.said: set[str] = set()
        self.progress.record = self.progress.record or self._totals()

    def step(self, measured: dict[str, float], seconds: float) -> None:
        """Make the record of the step just taken. Its speed is the mean since the last line, of training time alone."""
        progress, memory = self.progress, devices.peak_memory(self.run.world.device)
        self.timed_steps, self.timed_seconds = self.timed_steps + 1, self.timed_seconds + seconds
        speed = self.timed_steps * self.data.tokens_per_step / max(self.timed_seconds, 1e-9)
        progress.seconds = self.run.clock() - self.began
        progress.record = record = self._totals() | measured | {"tokens_per_s": speed}
        if memory:
            record["peak_memory_gb"] = memory / 1e9
        if self.peak_flops:
            record["mfu"] = speed * progress.flops_per_token / self.peak_flops
        if self.cfg.curriculum:
            record["stage"] = self.data.mixture.stage(progress.step - 1, self.cfg.max_iters)
        if self.bar is not None:
            self.bar.total = self.cfg.max_iters  # which a budget corrects
            self.bar.set_postfix_str(f"loss {record['loss']:.4f}, {speed:,.0f} tokens/s", refresh=False)
            self.bar.update()
        if progress.skipped_in_a_row:
            self._say(f"step {progress.step} skipped: its loss or gradients are not finite")
        self.all_seconds += seconds
        if self.data.seconds_waited > max(_WAIT_WORTH_A_WORD, self.all_seconds / 5):
            way_out = "Tokenize it beforehand, with prepare.py --input=hf:OWNER/NAME, and keep it on a local disk."
            self._say_once("waiting", f"training spends over a fifth of its time waiting for data. {way_out}")

    def _totals(self) -> dict[str, float]:
        names = ("step", "tokens", "scored_tokens", "flops", "seconds", "skipped")
        return {name: getattr(self.progress, name) for name in names} | {"parameters": self.parameters}

    def write_if_due(self) -> None:
        record = self.progress.record
        if not (self.progress.every(self.cfg.log_interval) or "val_loss" in record or self.progress.skipped_in_a_row):
            return
        self.timed_steps, self.timed_seconds = 0, 0.0
        if not self.trackers:
            return
        path = self.run.current / "metrics.jsonl"
        try:
            with open(path, "a") as file:  # JSON has no NaN
                file.write(json.dumps({k: v if math.isfinite(v) else None for k, v in record.items()}) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Put that right, then --resume.") from None
        self._show(record)
        self.trackers.write(record)
        if math.isfinite(record.get("val_loss", math.nan)):
            self._sample()
            self._judge(record)

    def divergence(self) -> UserError:
        self.run.close(self.cfg)
        way_on = "--resume and " if (self.run.path / "latest.pt").exists() and not self.run.is_staged else ""
        return UserError(
            f"training diverged: at step {self.progress.step} the loss or gradients are not finite, so those weights "
            f"were not saved. Run again with {way_on}{self._lower_rate()}; --z_loss or --dtype=float32 may help too."
        )

    def conclude(self, finished: bool) -> None:
        cfg, progress = self.cfg, self.progress
        self._close_bar()
        how = "finished" if progress.step >= cfg.max_iters else "out of patience, so stopped early"
        self._say(f"{how if finished else 'stopped'} at step {progress.step}, saved in {self.run.path}")
        if progress.skipped:
            self._say(f"{progress.skipped} steps were skipped as not finite")
        if progress.best_step >= 0:
            self._say(f"best val_loss {progress.best_loss:.4f}, at step {progress.best_step}")
        if not finished:
            one_off = [key for key in ("overwrite", "stop_after") if getattr(cfg, key)]
            way_on = "run the same command" + "".join(f", without --{key}" for key in one_off)
            by_name = command("train", f"--out_dir={self.run.path}", "--resume")
            self._say(f"to continue, {f'run {by_name}' if cfg.resume_from else way_on}")
        if finished and progress.best_step == 0 < progress.step:
            way_out = f"Try more text, or --overwrite with {self._lower_rate()}."
            self._say(f"nothing beat the base, so best.pt is the base itself. {way_out}")
        elif self.ruin:
            self._say(self.ruin)
        elif finished:
            chat = ["--chat"] if self.data.holds_conversations else []
            self._say(f"to try it: {command('sample', f'--ckpt={self.run.path}', *chat)}")

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._close_bar()
        if self.trackers:
            self.trackers.close(failed=bool(error or self.ruin))

    def _close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _show(self, record: dict[str, float]) -> None:
        """An evaluation always, and a step where there is no bar. Metrics that an edit has added go with either."""
        added = {key: f"{key} {value:.4g}" for key, value in record.items() if key not in _USUAL and "/" not in key}
        of_the_step = [key for key in added if not key.startswith(("val_", "train_"))]
        pause = _SECONDS_BETWEEN_LINES if "log_interval" in self.cfg.followed else 0
        if "loss" in record and self.bar is None and self.run.clock() >= self.last_line + pause:
            figures = [form.format(record[key]) for key, form in _STEP_FORMATS.items() if key in record]
            self._say(f"step {record['step']}/{self.cfg.max_iters}", *figures, *(added[key] for key in of_the_step))
            self.last_line = self.run.clock()
        if "val_loss" in record:
            figures = [f"val_loss {record['val_loss']:.4f} ({record['val_bits_per_byte']:.3f} bits a byte)"]
            figures += [f"{key} {record[key]:.4f}" for key in record if key.startswith(("train_loss", "val_loss/"))]
            figures += [added[key] for key in added if key.startswith("val_")]
            figures += [added[key] for key in of_the_step if f"val_{key}" not in added]
            self._say(f"step {record['step']} evaluated", *figures)
            self.last_line = self.run.clock()

    def _sample(self) -> None:
        if self.cfg.sample_tokens:
            generator = Generator(self.model, self.data.tokenizer, seed=self.progress.step)
            with evaluating(self.model), suppress(UserError):  # broken weights are reported as a divergence
                self._say("sample: " + "".join(texts[0] for texts in generator.stream(self.cfg.sample_tokens)))

    def _judge(self, record: dict[str, float]) -> None:
        """After an evaluation: a word, once, when the run turns bad."""
        loss, progress, self.ruin = record["val_loss"], self.progress, ""
        if loss > 1.25 * progress.best_loss + 0.1:
            back = shlex.quote(f"--resume_from={self.run.path / 'best.pt'}")
            self.ruin = (
                f"warning: val_loss {loss:.4f} is far worse than the best, {progress.best_loss:.4f} at step "
                f"{progress.best_step}. To go back, run with {back} and {self._lower_rate()}."
            )
        elif loss > math.log(self.cfg.vocab_size) + 1:
            way_out = f"Start again, with --overwrite and {self._lower_rate()}."
            self.ruin = f"warning: val_loss {loss:.4f} is worse than guessing. {way_out}"
        self._say_once("ruin", self.ruin)
        self.evaluations = [*self.evaluations[-2:], record]
        val, train = ([each[key] for each in self.evaluations] for key in ("val_loss", "train_loss"))
        if len(val) == 3 and val[0] < val[1] < val[2] and train[0] > train[1] > train[2]:
            advice = "val_loss rises while train_loss falls: the model is memorising. Add text or --dropout."
            self._say_once("memorising", advice)

    def _lower_rate(self) -> str:
        """Muon's own too, in case a config file gives it."""
        keys = ["learning_rate", "muon_lr"] if self.cfg.optimizer.lower() == "muon" else ["learning_rate"]
        return "a lower rate, such as " + " ".join(f"--{key}={getattr(self.cfg, key) / 3:.2g}" for key in keys)

    def _say_once(self, subject: str, text: str) -> None:
        if text and subject not in self.said:
            self.said.add(subject)
            self._say(text)

    def _say(self, *fields: str) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` of a pipe, and the save is still to come
            if self.bar is not None:
                self.bar.write(printable(_folded(fields)))
            elif self.writes:
                print(printable(" | ".join(fields)), flush=True)


def _folded(fields: tuple[str, ...]) -> str:
    """As wide as the terminal, and broken only between fields."""
    width, lines = os.get_terminal_size(1 if sys.stdout.isatty() else 2).columns or math.inf, [fields[0]]
    for field in fields[1:]:
        if len(lines[-1]) + len(field) + 3 < width:
            lines[-1] += f" | {field}"
        else:
            lines.append(f"    {field}")
    return "\n".join(lines)
