"""Where a run stands, how long it has worked, and whether it has been asked to stop."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor

from parts.distributed import UNDER_TORCHRUN, launch_time


@dataclass
class Progress:
    """The counters of a run. Every checkpoint stores them."""

    eval_rows: int | None = None  # rows of each split in an evaluation; 0 is all of validation, None the default sample
    flops_per_token: float = 0
    step: int = 0
    tokens: int = 0  # tokens that the model has been trained on
    scored_tokens: int = 0  # those of them that had a target; in conversations, the replies
    flops: float = 0
    seconds: float = 0.0
    best_loss: float = math.inf
    best_step: int = -1
    evaluations_since_best: int = 0
    skipped: int = 0  # steps whose loss or gradient was not finite
    skipped_in_a_row: int = 0
    record: dict[str, float] = field(default_factory=dict)  # this step's line of metrics.jsonl

    def count_step(self, tokens: int, scored_tokens: Tensor, is_finite: bool) -> None:
        if not self.flops:  # A checkpoint of format 1 or 2 did not count them.
            self.flops = self.tokens * self.flops_per_token
        self.step += 1
        self.tokens += tokens
        self.scored_tokens += int(scored_tokens)
        self.flops += tokens * self.flops_per_token
        if is_finite:
            self.skipped_in_a_row = 0
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1

    def count_evaluation(self, val_loss: float) -> None:
        if val_loss < self.best_loss:
            self.best_loss = val_loss
            self.best_step = self.step
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1

    def every(self, interval: int) -> bool:
        """Whether the step is a multiple of `interval`. An interval of 0 means never."""
        return interval > 0 and self.step > 0 and self.step % interval == 0

    @property
    def is_evaluated(self) -> bool:
        """Whether the weights of this step have been evaluated."""
        return "val_loss" in self.record


class Clock:
    """Seconds since the command began. It adds up the time between readings, except across a pause such as Ctrl-Z."""

    def __init__(self) -> None:
        # The time so far went into importing torch. torchrun has done that once before.
        self._seconds = time.process_time() * (2 if UNDER_TORCHRUN else 1)
        self._last_reading = time.monotonic()
        self._was_paused = False
        if hasattr(signal, "SIGCONT"):  # A paused process gets this signal when it continues.
            signal.signal(signal.SIGCONT, self._note_pause)

    def __call__(self) -> float:
        now = time.monotonic()
        if not self._was_paused:
            self._seconds += now - self._last_reading
        self._last_reading = now
        self._was_paused = False
        return self._seconds

    def _note_pause(self, number: int, frame: FrameType | None) -> None:
        self._was_paused = True


class StopRequest:
    """A signal or --max_minutes asks one rank to stop. The loop tells the others, and then all save and leave."""

    def __init__(self, max_minutes: float) -> None:
        self.is_agreed = False  # whether all ranks know of the request
        self._deadline = launch_time() + 60 * max_minutes if max_minutes else math.inf
        self._torchrun_pid = os.getppid() if UNDER_TORCHRUN else None
        self._signals: set[int] = set()

    @property
    def is_requested(self) -> bool:
        if self._torchrun_pid not in (None, os.getppid()):  # torchrun was killed, and has left its workers running.
            return True
        return bool(self._signals) or time.monotonic() >= self._deadline

    def listen(self) -> None:
        """From now on, these signals request a stop and do not end the process."""
        for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGQUIT", "SIGBREAK"):
            if not hasattr(signal, name):  # No system has all of them.
                continue
            number = getattr(signal, name)
            is_ignored_by_nohup = name in ("SIGHUP", "SIGQUIT") and signal.getsignal(number) == signal.SIG_IGN
            if not is_ignored_by_nohup:
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._signals:
            os._exit(130)
        self._signals.add(number)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again exits at once\n")
