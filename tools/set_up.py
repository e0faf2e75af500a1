"""make's first step: a .venv that belongs to the Python which runs this, and has pip.

Pythons that are too old must be able to run this file as far as its message, so it imports nothing of ours.
"""

import platform
import subprocess
import sys
import time
from pathlib import Path

VENV = Path(".venv")
PYTHON = str(VENV / "bin" / "python")


def succeeds(*command: str) -> bool:
    try:
        return subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode == 0
    except OSError:
        return False


def check_machine() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(
            f"error: wrenlm needs Python 3.10 or later, and {sys.executable} is {platform.python_version()}. "
            "Name a newer one, as in: make PYTHON=python3.12"
        )
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        sys.exit(
            "error: torch has no wheel for Intel Macs after 2.2, and wrenlm needs 2.11. "
            "If this Mac has Apple silicon, this Python is an Intel build: install one for arm64."
        )
    if platform.system() == "Darwin" and int(platform.mac_ver()[0].split(".")[0]) < 14:
        print("torch has no wheel for macOS 13 or earlier after 2.11. To install that one, run: make PINS=")
        print("wrenlm will then use the CPU, because that torch can miscalculate on Apple's GPUs.")


def mend_venv() -> None:
    is_this_version = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    if not succeeds(PYTHON, "-c", is_this_version):
        if VENV.exists() or VENV.is_symlink():  # it may hold the user's own packages, so it is kept
            aside = VENV.rename(time.strftime(".venv.old-%Y%m%d-%H%M%S"))
            print(f".venv is broken or has another version of Python. It is now {aside}, which you can delete.")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(VENV)], check=True)
    has_pip = succeeds(PYTHON, "-m", "pip", "--version")  # uv venv leaves it out
    if not has_pip and not succeeds(PYTHON, "-m", "ensurepip", "--default-pip"):  # or `pip` would be the system's
        sys.exit("error: this Python cannot put pip into .venv. On Debian and Ubuntu: sudo apt install python3-venv")


if __name__ == "__main__":
    check_machine()
    mend_venv()
    print("Installing into .venv. On Linux, torch and its CUDA libraries are about 3 GB to download, and 6 GB on disk.")
