"""Where a run stands, and whether it has been asked to stop."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parts.protocols import Schedule

STARTED, SECONDS_BEFORE = time.monotonic(), time.process_time()  # Python and torch load before our clock begins
UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ


@dataclass
class Progress:
    eval_rows: int  # fixed at the start, so that every evaluation scores the same windows
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    best_loss: float = math.inf
    best_step: int = -1
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    record: dict[str, float] = field(default_factory=dict)  # this step's line of metrics.jsonl

    def count_step(self, tokens: int, finite: bool) -> None:
        self.step, self.tokens = self.step + 1, self.tokens + tokens
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def count_save(self, val_loss: float | None, seconds: float) -> None:
        """An evaluation counts only once its weights are saved: the best on disk is then the best counted."""
        self.seconds = seconds
        if val_loss is not None:
            self.evaluations_since_best += 1
            if val_loss < self.best_loss:
                self.best_loss, self.best_step, self.evaluations_since_best = val_loss, self.step, 0

    def every(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0

    def evaluation_is_due(self, schedule: "Schedule") -> bool:
        return (self.every(schedule.eval_interval) or self.step >= schedule.max_iters) and "val_loss" not in self.record

    def is_finished(self, schedule: "Schedule") -> bool:
        return self.step >= schedule.max_iters or 0 < schedule.patience <= self.evaluations_since_best


class StopRequest:
    """True once a signal, the clock or failing data asks this process to save and leave."""

    def __init__(self, max_minutes: float) -> None:
        began, self.launcher = STARTED, None
        if UNDER_TORCHRUN:
            from parts.training import launcher

            began, self.launcher = launcher.launch_time(STARTED), os.getppid()
        self.deadline = began + 60 * max_minutes if max_minutes else math.inf
        self.signals: set[int] = set()
        self.error: Exception | None = None
        for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGQUIT"):
            number = getattr(signal, name, None)
            if number and not (name in ("SIGHUP", "SIGQUIT") and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.signals:
            os._exit(130)
        self.signals.add(number)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again leaves at once\n")

    def fail(self, error: Exception) -> None:
        """Stop, and raise `error` once the run is saved."""
        self.error = self.error or error

    def __bool__(self) -> bool:
        orphaned = self.launcher not in (None, os.getppid())  # a killed torchrun leaves its workers running
        return bool(self.signals or self.error) or time.monotonic() >= self.deadline or orphaned
