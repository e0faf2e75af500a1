"""Sharing the CPU with other programs. torch's waiting threads spin, which is fastest alone and ruinous in company.

GNU's OpenMP all but stops spinning while it has more threads than there are CPUs. So when this process has to queue
for a CPU, it starts some idle OpenMP threads for a while. No result changes.
"""

import math
import os
from pathlib import Path
from threading import Thread, main_thread

import torch

_SCHEDULER = Path("/proc/self/schedstat")  # Linux's; the second number is nanoseconds spent queueing


def give_way_when_busy() -> None:
    is_decided = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if _SCHEDULER.exists() and torch.get_num_threads() > 1 and not is_decided:
        Thread(target=_watch).start()


def _queued_seconds() -> float:
    try:
        return sum(int(file.read_text().split()[1]) for file in _SCHEDULER.parent.glob("task/*/schedstat")) / 1e9
    except OSError:  # a thread has just ended
        return math.nan


def _watch() -> None:
    while main_thread().is_alive():  # not a daemon, since one that is inside torch at the exit aborts the process
        before = _queued_seconds()
        main_thread().join(0.25)
        if _queued_seconds() - before > 0.1 and main_thread().is_alive():
            for _ in range(len(os.sched_getaffinity(0)) // torch.get_num_threads()):
                Thread(target=_hold_idle_threads).start()
            main_thread().join(10)


def _hold_idle_threads() -> None:
    torch.ones(2**20)  # large enough to start a team of threads, which lasts as long as this one
    main_thread().join(10)
