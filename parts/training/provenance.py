"""Recording the code that trains a run: its source, its commit and uncommitted changes, and the packages' versions."""

import json
import platform
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy
import sentencepiece
import torch

_ROOT = Path(__file__).parents[2]


def record_code(folder: Path, step: int, variants: str) -> None:
    """Into folder/STEP, unless the latest record says the same."""
    sources = ["model.py", "train.py", *(f"variants/{name}.py" for name in variants.split(",") if name)]
    versions = {package.__name__: package.__version__ for package in (torch, numpy, sentencepiece)}
    about = {"commit": _git("rev-parse", "HEAD").decode().strip() or None, "python": platform.python_version()}
    files = {name: (_ROOT / name).read_bytes() for name in sources}
    files |= {"changes.diff": _git("diff", "HEAD"), "about.json": json.dumps(about | versions, indent=1).encode()}
    latest = max((about.parent for about in folder.glob("*/about.json")), default=folder)
    if not all((latest / name).is_file() and (latest / name).read_bytes() == data for name, data in files.items()):
        for name, data in files.items():
            path = folder / f"{step:08d}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _git(*arguments: str) -> bytes:
    if (_ROOT / ".git").exists():
        with suppress(OSError):
            return subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True).stdout
    return b""
