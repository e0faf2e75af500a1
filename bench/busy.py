"""Training speed alone and beside one busy process, for three ways in which idle CPU threads can wait."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from statistics import median

from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from parts.errors import run_script

# GOMP_SPINCOUNT is how many times an idle thread spins before it sleeps. OpenMP's default is 300,000.
# If it is not set, train.py sets it.
_ENVIRONMENTS = {"spin": {"GOMP_SPINCOUNT": "300000"}, "wrenlm": {}, "sleep": {"GOMP_SPINCOUNT": "0"}}
_MODEL = {"n_layer": 2, "n_head": 3, "n_embd": 96, "sampled_softmax": 1024, "optimizer": "muon", "device": "cpu"}


@dataclass
class Settings:
    input: str = ""  # any text
    rounds: Count = 3  # runs of each case, taken in turn


def _speed(dataset: str, idle_threads: str, busy: bool) -> float:
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        os.environ.pop(name, None)
    os.environ.update(_ENVIRONMENTS[idle_threads])
    settings = _MODEL | {"dataset": dataset, "max_iters": 40 if busy else 120, "log_interval": 10}
    with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as rival:
        try:
            return time_training(settings, untimed_steps=10)[0]
        finally:
            rival.kill()


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    cases = [(name, busy) for busy in (False, True) for name in _ENVIRONMENTS]
    with tempfile.TemporaryDirectory() as dataset:
        run("prepare.py", input=cfg.input, out_dir=dataset)
        rounds = [{case: _speed(dataset, *case) for case in cases} for _ in range(cfg.rounds)]
    print_row("idle threads", "alone", "beside a busy process", header=True)
    for name in _ENVIRONMENTS:
        ratios = (median(each[name, busy] / each["spin", False] for each in rounds) for busy in (False, True))
        print_row(name, *(f"{ratio:.0%}" for ratio in ratios))


if __name__ == "__main__":
    run_script(main)
