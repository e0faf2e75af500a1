"""Reporting a run: metrics.jsonl, a bar on a terminal or plain lines in a log, and the trackers asked for."""

import json
import math
import sys
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

from model import Transformer
from parts.devices import flops_per_token, peak_flops, peak_memory
from parts.errors import UserError
from parts.training.run import Run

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


class Log:
    """Every rank may call it; only rank 0 writes."""

    def __init__(self, run: Run, model: Transformer, dtype: torch.dtype) -> None:
        self.run, self.model = run, model
        peak = None if run.cfg.variants else peak_flops(run.world.device, dtype)  # a variant's FLOPs are not counted
        self.peak_tokens_per_s = peak and peak * run.world.size / flops_per_token(model, run.cfg)
        self.timed_tokens, self.timed_seconds = 0.0, 0.0
        self.writes = run.world.rank == 0
        no_bar = not (self.writes and sys.stderr.isatty())
        self.bar = None if no_bar else tqdm(total=run.cfg.max_iters, initial=run.progress.step, unit="step")
        self.trackers = None
        if self.writes and (run.cfg.tensorboard_log or run.cfg.wandb_log):
            from parts.training.trackers import Trackers

            self.trackers = Trackers(run.folder.path, run.settings, run.progress.step)

    def step(self, measured: dict[str, float], seconds: float) -> dict[str, Any]:
        """The record of the step just taken. Its speed is the mean since the last line, of training time alone."""
        run, progress = self.run, self.run.progress
        self.timed_tokens, self.timed_seconds = self.timed_tokens + measured["tokens"], self.timed_seconds + seconds
        speed, memory = self.timed_tokens / self.timed_seconds, peak_memory(run.world.device)
        record = {"step": progress.step, **measured, "tokens": progress.tokens, "tokens_per_s": speed}
        record |= {"seconds": progress.seconds, "skipped": progress.skipped}
        record |= {"peak_memory_gb": memory / 1e9} if memory else {}
        record |= {"mfu": speed / self.peak_tokens_per_s} if self.peak_tokens_per_s else {}
        record |= {"stage": run.data.mixture.stage(progress.step - 1)} if run.cfg.curriculum else {}
        if self.bar is not None:
            self.bar.update()
        if progress.skipped_in_a_row:
            self._say(f"step {progress.step} skipped: its loss or gradients are not finite")
        return record

    def write(self, record: dict[str, Any]) -> None:
        self.timed_tokens = self.timed_seconds = 0.0
        if not self.writes:
            return
        record = {"step": self.run.progress.step} | record
        path = self.run.folder.path / "metrics.jsonl"
        try:
            with open(path, "a") as file:  # JSON has no NaN
                file.write(json.dumps({k: v if math.isfinite(v) else None for k, v in record.items()}) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Put that right, then --resume.") from None
        self._show(record)
        if self.run.cfg.sample_tokens and math.isfinite(record.get("val_loss", math.nan)):
            self._sample()
        if self.trackers:
            self.trackers.write(record)

    def _show(self, record: dict[str, Any]) -> None:
        scores = {key: f"{key} {value:.4f}" for key, value in record.items() if key.startswith(("val_", "train_"))}
        figures = {key: form.format(record[key]) for key, form in _STEP_FORMATS.items() if key in record}
        others = [key for key in record if key not in {*scores, *figures, "step", "skipped"} and "/" not in key]
        figures |= {key: f"{key} {record[key]:.4g}" for key in others}
        if self.bar is not None:
            brief = [figures[key] for key in ("loss", "accuracy", "tokens_per_s") if key in figures]
            self.bar.set_postfix_str(", ".join(brief), refresh=False)
        if figures and (self.bar is None or scores):
            self._say(f"step {record['step']}/{self.run.cfg.max_iters} | " + " | ".join(figures.values()))
        if scores:
            self._say(f"step {record['step']} evaluated | " + " | ".join(scores.values()))

    def _sample(self) -> None:
        from parts.generation import Generator

        generator = Generator(self.model.eval(), self.run.data.tokenizer, seed=self.run.progress.step)
        self._say("sample: " + "".join(texts[0] for texts in generator.stream(self.run.cfg.sample_tokens)))
        self.model.train()

    def conclude(self) -> None:
        cfg, progress, finished = self.run.cfg, self.run.progress, self.run.finished and not self.run.evaluation_due
        how = "finished" if progress.step >= cfg.max_iters else "out of patience, so stopped early"
        self._say(f"{how if finished else 'stopped'} at step {progress.step}, saved in {cfg.out_dir}")
        if not finished:
            without = "".join(f", without --{key}" for key in ("overwrite", "stop_after") if getattr(cfg, key))
            self._say(f"to continue, run the same command{without}")
        if progress.skipped:
            self._say(f"{progress.skipped} steps were skipped as not finite")
        if progress.best_step >= 0:
            self._say(f"best val_loss {progress.best_loss:.4f}, at step {progress.best_step}")

    def _say(self, message: str) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` of a pipe, and the save is still to come
            if self.bar is not None:
                self.bar.write(message)
            elif self.writes:
                print(message, flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.trackers:
            self.trackers.close()
