"""Check wrenlm on this machine's GPU, then measure it there. It ends with a table to paste into a bug report.

python -m bench.gpu_check                 # or: make gpu-check
python -m bench.gpu_check --device=cpu    # the same code at a small size, as CI runs it
"""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import torch

from bench.running import ROOT, command, print_row
from configurator import Amount, Count, configure
from parts import devices
from parts.errors import UserError, import_optional, note, run_script

TESTS = ROOT / "tests" / "on_device.py"
_RUNNING: set[subprocess.Popen] = set()


@dataclass
class Settings:
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"  # CUDA_VISIBLE_DEVICES chooses among GPUs
    only: str = ""  # a regular expression: run just the rows whose names it finds
    workers: Count = 0  # checks that run side by side; 0 is one a core, and at most 8
    timeout_minutes: Amount = 8.0  # for each row


class Row(NamedTuple):
    name: str
    result: str
    failed: bool = False


class Finished(NamedTuple):
    out: str
    err: str
    problem: str  # empty after success


def _run(arguments: list[str], minutes: float, env: dict[str, str]) -> Finished:
    """In a process of its own, so that a crash, a hang or a GPU left in a bad state costs only one row."""
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen(
            arguments, cwd=ROOT, env=os.environ | env, stdout=out, stderr=err, start_new_session=True
        )
        _RUNNING.add(process)
        try:
            problem = f"exit status {process.returncode}" if process.wait(60 * minutes) else ""
        except subprocess.TimeoutExpired:
            problem = f"no end after {minutes:g} minutes"
        finally:
            _stop(process)
        out.seek(0)
        err.seek(0)
        return Finished(out.read(), err.read(), problem)


def _stop(process: subprocess.Popen) -> None:
    """With all that it started. torchrun passes SIGTERM on to its workers, which a SIGKILL would leave behind."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(10)
    _RUNNING.discard(process)


def _checks() -> dict[str, str]:
    """Each class of the tests, by the name of its row."""
    classes = re.findall(r"^class (Test\w+)", TESTS.read_text(), re.MULTILINE)
    return {" ".join(re.findall("[A-Z][a-z0-9]*", name)[1:]).lower(): name for name in classes}


def _check(name: str, test_class: str, kind: str, minutes: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}/tests", f"--junitxml={report}"]
        env = {"WRENLM_DEVICE": kind, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
        done = _run([sys.executable, "-m", "pytest", f"{TESTS}::{test_class}", *options], minutes, env)
        tests = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    faults = [(test, fault) for test in tests for fault in test if fault.tag in ("failure", "error")]
    skips = [skip.get("message", "") for test in tests for skip in test.iter("skipped")]
    if done.problem:
        note(f"--- {name} ---\n{done.out}{done.err}")
    if faults:
        test, fault = faults[0]
        reason = _gist(fault.get("message", ""))
        return Row(name, f"FAILED, {len(faults)} of {len(tests)}. {test.get('name')}: {reason}", failed=True)
    if done.problem:
        begun = re.findall(r"::(test_\S+)", done.out)
        return Row(name, f"FAILED, {done.problem}: {begun[-1] if begun else _gist(done.out + done.err)}", failed=True)
    passed = f"{len(tests) - len(skips)} passed"
    return Row(name, f"{passed}, {len(skips)} skipped: {skips[0]}" if skips else passed)


def _gist(text: str) -> str:
    """One line for a table's cell: the last that names an error, or else the first."""
    lines = text.strip().splitlines() or [""]
    errors = [line for line in lines if re.search(r"(?i)error: ", line)]
    return (errors[-1] if errors else lines[0]).strip().replace("|", "/")[:160]


def _measure(name: str, arguments: list[str], minutes: float) -> Row:
    """Run a benchmark, and condense its table to one cell."""
    done = _run(arguments, minutes, {})
    note(f"--- {name} ---\n{done.out}{done.err}")
    lines = [line.strip("| ").split(" | ") for line in done.out.splitlines() if line.startswith("| ")]
    results: dict[str, str] = {}
    for line in lines[1:]:
        cells = dict(zip(lines[0], line, strict=True))
        contestant = cells.get("trainer") or cells["decoder"]
        figures = [f"{cells['tokens/s']} tokens/s"]
        if any(earlier.startswith("transformers") for earlier in results):
            figures.append(cells["ratio"])
        if cells.get("MFU", "-") != "-":
            figures.append(f"{cells['MFU']} MFU")
        if "peak GB" in cells:
            figures.append(f"{cells['peak GB']} GB")
        if contestant.startswith(("wrenlm", "transformers")):
            results[contestant] = f"{contestant}: {', '.join(figures)}"
    if done.problem or not results:
        return Row(name, f"FAILED, {done.problem}: {_gist(done.err)}", failed=True)
    if "decoding without" in done.err or "without the baseline" in done.err:
        return Row(name, f"{'; '.join(results.values())}. But: {_gist(done.err)}")
    return Row(name, "; ".join(results.values()))


def _benchmarks(kind: str, dtype: str) -> dict[str, list[str]]:
    """Each one's command, by the name of its row."""
    commands = {}
    for model in {"cuda": ["42M", "110M"], "mps": ["42M"], "cpu": ["5M"]}[kind]:
        commands[f"speed of training {model}"] = command("bench.throughput", device=kind, models=model, brief=True)
    size = {"rounds": 3, "tokens": 4 if kind == "cpu" else 250}
    return commands | {"speed of decoding 42M": command("bench.decode", device=kind, dtype=dtype, brief=True, **size)}


def _describe(device: torch.device, dtype: str) -> str:
    facts = [platform.platform(), f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    facts.append(
        f"transformers {version('transformers')}" if find_spec("transformers") else "no transformers to compare with"
    )
    with suppress(OSError, subprocess.CalledProcessError):
        commit = subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, stderr=subprocess.DEVNULL
        )
        facts.insert(0, f"wrenlm {commit.decode().strip()}")
    hardware = device.type
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = (
            f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
        )
    return f"{', '.join(facts)}\n{hardware}; speeds in {dtype}\n"


def main() -> None:
    cfg, began = configure(Settings), time.monotonic()
    import_optional("pytest", "gpu-check")
    device = devices.choose_device(cfg.device)
    if device.type == "cpu" and cfg.device == "auto":
        raise UserError(f"the torch of {sys.executable} sees no GPU. To check the CPU: make gpu-check DEVICE=cpu")
    kind = device.type
    dtype = "float32" if kind == "cpu" else str(devices.choose_dtype("auto", device)).removeprefix("torch.")
    checks = {name: test_class for name, test_class in _checks().items() if re.search(cfg.only, name)}
    benchmarks = {name: benchmark for name, benchmark in _benchmarks(kind, dtype).items() if re.search(cfg.only, name)}
    if not checks and not benchmarks:
        raise UserError(f"--only finds none of: {', '.join([*_checks(), *_benchmarks(kind, dtype)])}")
    heading = _describe(device, dtype)
    note(heading)

    def check(name: str) -> Row:
        row = _check(name, checks[name], kind, cfg.timeout_minutes)
        note(f"[{time.monotonic() - began:.0f} s] {name}: {row.result}")
        return row

    pool = ThreadPoolExecutor(cfg.workers or min(8, os.cpu_count() or 1))
    try:
        rows = list(pool.map(check, checks))
    finally:  # Ctrl-C reaches only this process
        pool.shutdown(wait=False, cancel_futures=True)
        for process in list(_RUNNING):
            _stop(process)
    rows += [_measure(name, benchmark, cfg.timeout_minutes) for name, benchmark in benchmarks.items()]  # one at a time

    print(f"\n{heading}")
    print_row("check", "result", header=True)
    for row in rows:
        print_row(row.name, row.result)
    print(f"\n{time.monotonic() - began:.0f} s in all", flush=True)
    if failed := [row.name for row in rows if row.failed]:
        raise UserError(f"these failed: {', '.join(failed)}. Their full output is above the table.")


if __name__ == "__main__":
    run_script(main)
