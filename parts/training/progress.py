"""Where a run stands, how long it has worked, and whether it has been asked to stop."""

import math
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

from parts.distributed import UNDER_TORCHRUN, launch_time

if TYPE_CHECKING:
    from train import Settings


@dataclass
class Progress:
    eval_rows: int = 0  # fixed at the start, so that every evaluation scores the same windows
    flops_per_token: float = 0  # counted at the start
    step: int = 0
    tokens: int = 0  # that the model has processed
    scored_tokens: int = 0  # those that had a target; in conversations, the replies
    flops: float = 0
    seconds: float = 0.0
    best_loss: float = math.inf
    best_step: int = -1
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    record: dict[str, float] = field(default_factory=dict)  # this step's line of metrics.jsonl

    def count_step(self, tokens: int, scored_tokens: float, is_finite: float) -> None:
        self.step += 1
        self.flops = (self.flops or self.tokens * self.flops_per_token) + tokens * self.flops_per_token
        self.tokens += tokens
        self.scored_tokens += round(scored_tokens)
        self.skipped += not is_finite
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1

    def count_evaluation(self, val_loss: float) -> None:
        self.evaluations_since_best += 1
        if val_loss < self.best_loss:
            self.best_loss, self.best_step, self.evaluations_since_best = val_loss, self.step, 0

    def every(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0

    def evaluation_is_due(self, cfg: "Settings") -> bool:
        is_base = self.step == 0 and cfg.init_from != "scratch"  # which a fine-tune has to beat
        is_time = is_base or self.every(cfg.eval_interval) or self.step >= cfg.max_iters
        return is_time and "val_loss" not in self.record

    def is_finished(self, cfg: "Settings") -> bool:
        return self.step >= cfg.max_iters or 0 < cfg.patience <= self.evaluations_since_best


class Clock:
    """Seconds since the command began, without the pauses of a closed lid or Ctrl-Z.

    A thread looks at it all the time, so a long gap between two looks means that the process did not run.
    """

    def __init__(self) -> None:
        self._seconds = time.process_time() * (1 + UNDER_TORCHRUN)  # for loading torch, which torchrun did too
        self._last_look, self._lock = time.monotonic(), threading.Lock()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def __call__(self) -> float:
        with self._lock:
            gap = time.monotonic() - self._last_look
            self._last_look += gap
            self._seconds += gap if gap < 3 else 0
            return self._seconds

    def _keep_looking(self) -> None:
        while self():
            time.sleep(0.25)


class StopRequest:
    """A signal, the time or failing data asks one process to save and leave. All do so once they have agreed."""

    def __init__(self, max_minutes: float) -> None:
        self.is_agreed = False
        self.error: Exception | None = None  # to be raised once the run is saved
        self._deadline = launch_time(time.monotonic()) + 60 * max_minutes if max_minutes else math.inf
        self._launcher = os.getppid() if UNDER_TORCHRUN else None
        self._signals: set[int] = set()

    @property
    def is_asked(self) -> bool:
        is_orphaned = self._launcher not in (None, os.getppid())  # a killed torchrun leaves its workers running
        return bool(self._signals or self.error) or time.monotonic() >= self._deadline or is_orphaned

    def listen(self) -> None:
        for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGQUIT", "SIGBREAK"):  # no system has them all
            number = getattr(signal, name, None)
            if number and not (name in ("SIGHUP", "SIGQUIT") and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._signals:
            os._exit(130)
        self._signals.add(number)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again leaves at once\n")
