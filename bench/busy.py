"""Training speed alone and beside one busy process, with idle threads that spin, as by default, or sleep."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from statistics import median

from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from parts.errors import run_script

_ENVIRONMENTS = {"spin": {}, "sleep": {"OMP_WAIT_POLICY": "PASSIVE"}}
_MODEL = {"n_layer": 2, "n_head": 3, "n_embd": 96, "sampled_softmax": 1024, "optimizer": "muon", "device": "cpu"}


@dataclass
class Settings:
    input: str = ""  # any text
    rounds: Count = 3  # runs of each case, taken in turn


def _speed(dataset: str, idle_threads: str, busy: bool) -> float:
    os.environ.pop("OMP_WAIT_POLICY", None)
    os.environ.update(_ENVIRONMENTS[idle_threads])
    with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as rival:
        try:
            return time_training(_MODEL | {"dataset": dataset, "max_iters": 30 if busy else 150}, untimed_steps=3)[0]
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
