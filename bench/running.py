"""Running a contestant as a process of its own, so that its time and memory are its alone."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from parts.errors import UserError

ROOT = Path(__file__).parents[1]


def command(script: str, *configs: str, **settings: object) -> list[str]:
    program = [str(ROOT / script)] if script.endswith(".py") else ["-m", script]
    return [sys.executable, *program, *configs, *(f"--{key}={value}" for key, value in settings.items())]


def run(script: str, *configs: str, **settings: object) -> tuple[str, float]:
    """The standard output of a script or module, and the seconds from its start to its exit."""
    began = time.perf_counter()
    done = subprocess.run(command(script, *configs, **settings), capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{script} failed: {done.stderr[-2000:].strip()}")
    return done.stdout, time.perf_counter() - began


def metrics(out_dir: Path | str) -> list[dict[str, float]]:
    return [json.loads(line) for line in Path(out_dir, "metrics.jsonl").read_text().splitlines()]


def bits_per_byte(out_dir: str, text: str) -> float:
    return json.loads(run("evaluate.py", ckpt=out_dir, input=text, json=True)[0])["bits_per_byte"]


def time_training(settings: Mapping[str, object], untimed_steps: int = 0) -> tuple[float, float, float]:
    """The median tokens/s, the peak GB and the FLOPs a token of a short run of train.py."""
    with tempfile.TemporaryDirectory() as out_dir:
        run("train.py", **{"log_interval": 1, **settings}, out_dir=out_dir, eval_iters=1)
        lines = [line for line in metrics(out_dir) if line["step"] > untimed_steps]
    speed, last = statistics.median(line["tokens_per_s"] for line in lines), lines[-1]
    return speed, last["peak_memory_gb"], last["flops"] / last["tokens"]


def require_text(*paths: str) -> None:
    if not all(paths):
        raise UserError("name the text to run on; --help lists the settings.")


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
