"""make's .venv, with the real make, venv and pip, and nothing to download."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.fixture
def checkout(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in ("requirements.txt", "constraints.txt"):
        (tmp_path / name).touch()
    return tmp_path


def make(checkout, python=sys.executable):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("MAKE", "MFLAGS"))}
    command = ["make", ".venv/installed", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=checkout, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def python_that_pretends(folder, code):
    """This Python, with `code` run first."""
    folder.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(f"import platform, sys\n{code}")
    (folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH={folder} exec {sys.executable} "$@"')
    (folder / "python").chmod(0o755)
    return folder / "python"


OLD = "sys.version_info = (3, 9, 18)"
INTEL_MAC = "platform.system, platform.machine = lambda: 'Darwin', lambda: 'x86_64'"


@pytest.mark.parametrize("pretence, words", [(OLD, "Python 3.10 or later"), (INTEL_MAC, "Intel Macs")])
def test_a_machine_that_torch_cannot_run_on_is_told_so_before_anything_is_made(checkout, pretence, words):
    status, printed = make(checkout, python_that_pretends(checkout / "other", pretence))
    assert status != 0 and words in printed and not (checkout / ".venv").exists()


@pytest.mark.slow
def test_a_venv_of_an_old_python_is_set_aside_and_made_again(checkout):
    python_that_pretends(checkout / ".venv" / "bin", OLD)
    (checkout / ".venv" / "installed").touch()
    status, printed = make(checkout)
    assert status == 0 and "GB to download" in printed, printed
    (kept,) = checkout.glob(".venv.*")
    assert (kept / "bin" / "sitecustomize.py").exists() and kept.name in printed
    assert (checkout / ".venv" / "pyvenv.cfg").exists() and "up to date" in make(checkout)[1]


@pytest.mark.slow
def test_a_venv_without_pip_is_given_one_and_keeps_what_it_has(checkout):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    (checkout / ".venv" / "mine").touch()
    status, printed = make(checkout)
    assert status == 0 and (checkout / ".venv" / "mine").exists(), printed
    assert (checkout / ".venv" / "bin" / "pip").exists()  # or the README's `pip install` would reach the system's
