"""make gpu-check's own part: a failure, a crash and a hang each cost one row. CI runs the real rows on the CPU."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

ROWS = """
import os, time, pytest

class TestWrongResult:
    def test_right(self): pass
    def test_wrong(self): raise ValueError("off by 3")

class TestCrash:
    def test_crashing(self): os._exit(9)

class TestHang:
    def test_hanging(self): time.sleep(600)

class TestGood:
    def test_device(self): assert os.environ["WRENLM_DEVICE"] == "cpu"
    def test_skipped(self): pytest.skip("no bf16")
"""


@pytest.mark.slow
def test_it_goes_on_after_failures_and_names_them(tmp_path):
    for folder in ("bench", "parts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "on_device.py").write_text(ROWS)
    options = ["--device=cpu", "--only=^(?!speed)", "--timeout_minutes=0.25"]
    done = subprocess.run(
        [sys.executable, "-m", "bench.gpu_check", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "these failed: wrong result, crash, hang." in done.stderr, done.stderr
    assert [line for line in done.stdout.splitlines() if line.startswith("| ")][1:] == [
        "| wrong result | FAILED, 1 of 2. test_wrong: ValueError: off by 3 |",
        "| crash | FAILED, exit status 9: test_crashing |",
        "| hang | FAILED, no end after 0.25 minutes: test_hanging |",
        "| good | 1 passed, 1 skipped: no bf16 |",
    ]
