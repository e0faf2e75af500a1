"""Reporting a run: metrics.jsonl, and a bar on a terminal or plain lines in a log. full_log.py has the options."""

import json
import math
import sys
import time
from contextlib import AbstractContextManager, suppress

import torch

from configurator import Values
from model import Transformer
from parts.data.batches import Data
from parts.devices import peak_memory
from parts.errors import UserError, note, printable
from parts.training.folder import RunFolder
from parts.training.progress import Progress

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


def describe_run(model: Transformer, data: Data, dtype: torch.dtype, settings: Values) -> None:
    world, parameters = data.world, sum(weight.numel() for weight in model.parameters())
    note(f"device: {world.device}, dtype: {str(dtype).removeprefix('torch.')}, processes: {world.size}")
    note(f"{parameters:,} parameters, {data.total_steps:,} steps of {data.tokens_per_step:,} tokens")
    note("\n".join([*data.describe(), *data.advice()]))
    largest = data.sources[data.windows.index(max(data.windows))]
    begins = largest.begins or data.tokenizer.decode(data.example(1).tokens[0, :60].tolist())
    note(f"the data begins: {begins[:60]!r}")
    if settings["warmup_iters"] > settings["max_iters"]:
        note(f"warmup_iters ({settings['warmup_iters']}) is above max_iters, so the rate never reaches its peak")


class Log(AbstractContextManager):
    """Every rank may call it; only rank 0 writes."""

    def __init__(self, settings: Values, folder: RunFolder, progress: Progress, data: Data) -> None:
        self.settings, self.folder, self.progress, self.data = settings, folder, progress, data
        self.writes = data.world.rank == 0
        self.began = time.monotonic() - progress.seconds
        self.timed_tokens, self.timed_seconds = 0.0, 0.0
        self.evaluations: list[dict[str, float]] = []
        self.ruin = self.memorising = ""  # what the evaluations have given cause to say
        self.terminal = None
        if self.writes and sys.stderr.isatty():
            from parts.training.terminal import Terminal

            self.terminal = Terminal(progress.step, settings["max_iters"])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def step(self, measured: dict[str, float], seconds: float) -> dict[str, float]:
        """The record of the step just taken. Its speed is the mean since the last line, of training time alone."""
        progress, memory = self.progress, peak_memory(self.data.world.device)
        self.timed_tokens += measured["tokens"]
        self.timed_seconds += seconds
        speed = self.timed_tokens / self.timed_seconds
        record = {"step": progress.step, **measured, "tokens": progress.tokens, "tokens_per_s": speed}
        record |= {"seconds": self.seconds, "skipped": progress.skipped}
        if memory:
            record["peak_memory_gb"] = memory / 1e9
        if self.terminal:
            self.terminal.advance(self.settings["max_iters"])
        if progress.skipped_in_a_row:
            self._say(f"step {progress.step} skipped: its loss or gradients are not finite")
        return record

    def write(self, record: dict[str, float]) -> None:
        self.timed_tokens = self.timed_seconds = 0.0
        if not self.writes:
            return
        record, path = {"step": self.progress.step} | record, self.folder.current / "metrics.jsonl"
        try:
            with open(path, "a") as file:  # JSON has no NaN
                file.write(json.dumps({k: v if math.isfinite(v) else None for k, v in record.items()}) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Put that right, then --resume.") from None
        self._show(record)
        if math.isfinite(record.get("val_loss", math.nan)):
            self._review(record)

    def divergence(self) -> UserError:
        from parts.training import trouble

        return trouble.divergence(self.progress.step, self.folder)

    def conclude(self, finished: bool, one_off_flags: list[str]) -> None:
        progress = self.progress
        how = "finished" if progress.step >= self.settings["max_iters"] else "out of patience, so stopped early"
        self._say(f"{how if finished else 'stopped'} at step {progress.step}, saved in {self.folder.path}")
        if not finished:
            self._say("to continue, run the same command" + "".join(f", without --{key}" for key in one_off_flags))
        if progress.skipped:
            self._say(f"{progress.skipped} steps were skipped as not finite")
        if progress.best_step >= 0:
            self._say(f"best val_loss {progress.best_loss:.4f}, at step {progress.best_step}")
        if self.ruin:
            self._say(self.ruin)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.terminal:
            self.terminal.close()

    def _show(self, record: dict[str, float]) -> None:
        scores = {key: f"{key} {value:.4f}" for key, value in record.items() if key.startswith(("val_", "train_"))}
        figures = {key: form.format(record[key]) for key, form in _STEP_FORMATS.items() if key in record}
        others = [key for key in record if key not in {*scores, *figures, "step", "skipped"} and "/" not in key]
        figures |= {key: f"{key} {record[key]:.4g}" for key in others}
        if self.terminal:
            self.terminal.show(figures)
        if figures and (scores or not self.terminal):
            self._say(f"step {record['step']}/{self.settings['max_iters']}", *figures.values())
        if scores:
            self._say(f"step {record['step']} evaluated", *scores.values())

    def _review(self, record: dict[str, float]) -> None:
        """After an evaluation: a warning, once, when the run turns bad."""
        said, self.ruin, self.evaluations = (self.ruin, self.memorising), "", [*self.evaluations[-2:], record]
        worse_than_guessing = math.log(self.settings["vocab_size"]) + 1
        if record["val_loss"] > min(self.progress.best_loss, worse_than_guessing):
            from parts.training import trouble

            self.ruin = trouble.ruin(record["val_loss"], worse_than_guessing, self.progress, self.folder.path)
            self.memorising = self.memorising or trouble.memorising(self.evaluations)
        for before, now in zip(said, (self.ruin, self.memorising), strict=True):
            if now and not before:
                self._say(now)

    def _say(self, *fields: str) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` of a pipe, and the save is still to come
            if self.terminal:
                self.terminal.say(fields)
            elif self.writes:
                print(printable(" | ".join(fields)), flush=True)
