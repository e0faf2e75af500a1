"""Training speed alone and beside one busy process, with idle threads that soon sleep, as ours do, or spin."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from statistics import median

from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from parts.errors import run_script

_SPINS = {"wrenlm's": "", "none": "0", "OpenMP's default": "300000"}  # values of GOMP_SPINCOUNT
_MODEL = {"n_layer": 2, "n_head": 3, "n_embd": 96, "batch_size": 24, "optimizer": "muon", "device": "cpu"}


@dataclass
class Settings:
    input: str = ""  # any text
    rounds: Count = 3  # runs of each case, taken in turn


def _speed(dataset: str, spins: str, busy: bool) -> float:
    os.environ.pop("GOMP_SPINCOUNT", None)
    os.environ.update({"GOMP_SPINCOUNT": spins} if spins else {})
    with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as rival:
        try:
            return time_training(_MODEL | {"dataset": dataset, "max_iters": 24 if busy else 40}, untimed_steps=3)[0]
        finally:
            rival.kill()


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    cases = [(name, busy) for busy in (False, True) for name in _SPINS]
    with tempfile.TemporaryDirectory() as dataset:
        run("prepare.py", input=cfg.input, out_dir=dataset)
        rounds = [{case: _speed(dataset, _SPINS[case[0]], case[1]) for case in cases} for _ in range(cfg.rounds)]
    print_row("spinning", "alone", "beside a busy process", header=True)
    for name in _SPINS:
        ratios = (
            median(each[name, busy] / each["OpenMP's default", False] for each in rounds) for busy in (False, True)
        )
        print_row(name, *(f"{ratio:.0%}" for ratio in ratios))


if __name__ == "__main__":
    run_script(main)
