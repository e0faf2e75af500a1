"""The code that trained a run: every file of the project that it imported, whether git tracks that file or not."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from parts.errors import note

PROJECT = Path(__file__).resolve().parents[1]
_seen: set[str | None] = set()  # the files of all modules so far
_sources: dict[str, bytes] = {}


def imported_sources() -> dict[str, bytes]:
    """The project's files that this process has imported, by their paths within the project.

    Each is read when it is first seen here, so an edit during the run is not mistaken for the code that runs.
    """
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    for file in files - _seen:
        path = Path(os.path.realpath(file or ""))
        if path.suffix == ".py" and path.is_relative_to(PROJECT) and path.is_file():
            name = path.relative_to(PROJECT).as_posix()
            if "-packages/" not in name:  # A virtual environment may lie within the project's folder.
                _sources.setdefault(name, path.read_bytes())
    _seen.update(files)
    return dict(_sources)


def code_records(folder: Path) -> list[Path]:
    """A run's folders code/STEP, oldest first. Each holds the code that trained the run from that step on."""
    records = [about.parent for about in folder.glob("code/*/about.json")]
    return sorted(record for record in records if re.fullmatch(r"\d{8,}", record.name))


def edited_files(record: Path) -> list[str]:
    """The source files of a record that the project no longer has in that form."""
    edited = []
    for copy in sorted(record.rglob("*.py")):
        name = copy.relative_to(record).as_posix()
        if not (PROJECT / name).is_file() or (PROJECT / name).read_bytes() != copy.read_bytes():
            edited.append(name)
    return edited


def record_code(folder: Path, step: int) -> None:
    """Write the source, its commit and the packages' versions to code/STEP, unless the last record says the same."""
    about = {"commit": _git("rev-parse", "HEAD").decode().strip() or None, "python": platform.python_version()}
    about |= {"torch": str(sys.modules["torch"].__version__)}
    about |= {package: version(package) for package in ("numpy", "sentencepiece")}
    files = imported_sources()
    files["changes.diff"] = _git("diff", "HEAD")
    files["about.json"] = json.dumps(about, indent=1).encode()  # It is written last, and marks the record as complete.

    # A record of a later step, or of an earlier attempt to start, did not train these weights.
    for record in code_records(folder):
        if int(record.name) > step or step == 0:
            shutil.rmtree(record)
    for last in code_records(folder)[-1:]:
        if edited := edited_files(last):
            note(f"edited since step {int(last.name):,}: {', '.join(edited)}")
        elif all((last / name).read_bytes() == data for name, data in files.items() if (last / name).is_file()):
            return record_late_imports(folder)
    shutil.rmtree(folder / "code" / f"{step:08d}", ignore_errors=True)
    _write_missing(folder / "code" / f"{step:08d}", files)


def record_late_imports(folder: Path) -> None:
    """Add to the last record the files that were imported after it was written."""
    for last in code_records(folder)[-1:]:
        _write_missing(last, imported_sources())


def _write_missing(record: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        if not (record / name).exists():
            (record / name).parent.mkdir(parents=True, exist_ok=True)
            (record / name).write_bytes(data)


def _git(*arguments: str) -> bytes:
    if (PROJECT / ".git").exists():
        with suppress(OSError):
            return subprocess.run(["git", "-C", PROJECT, *arguments], capture_output=True).stdout
    return b""
