"""The files in a run's folder, and moving them so that a kill at any moment loses none."""

import itertools
import json
import math
import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from parts.checkpoint import DamagedCheckpoint, read_checkpoint
from parts.errors import note
from parts.files import Checkpoint, link, replacing

CHECKPOINT_NAME = re.compile(r"(latest|best|recent_\d{8,}|snapshot_\d{8,})\.pt")
STAGING = ".replacement"  # the folder within a run where its replacement grows
VERDICT = "verdict.json"  # in that folder, once it is to take over: what becomes of each old checkpoint
BRANCH = "branched_from"
LAUNCH = ".launch"  # names the torchrun or the SLURM job that last wrote here
_READY = STAGING + ".ready"  # its name once the way is clear
_ROOT = Path(__file__).parents[2]


def checkpoints_in(folder: Path) -> list[Path]:
    """The files with a checkpoint's name: latest.pt first, and numbered ones newest first."""
    files = sorted((file for file in folder.glob("*.pt") if CHECKPOINT_NAME.fullmatch(file.name)), reverse=True)
    return sorted(files, key=lambda file: file.name != "latest.pt")


def peek(file: Path) -> Checkpoint | None:
    with suppress(DamagedCheckpoint):
        return read_checkpoint(file, peek=True)
    return None


def take_over(folder: Path) -> None:
    """Carry out a replacement's verdict, and move it in. After a kill, calling this again finishes the work."""
    if (folder / STAGING / VERDICT).exists():
        verdict = json.loads((folder / STAGING / VERDICT).read_bytes())
        old = [file for file in checkpoints_in(folder) if file.name in verdict]
        set_aside([file for file in old if verdict[file.name] != "delete"], "another run takes their place")
        for file in [*old, *(folder / name for name in ("finished", "wandb_id", BRANCH))]:
            file.unlink(missing_ok=True)
        for record in _code_records(folder):
            shutil.rmtree(record)
        os.replace(folder / STAGING, folder / _READY)
    if (folder / _READY).exists():
        for file in [file for file in (folder / _READY).rglob("*") if file.is_file() and file.name != VERDICT]:
            target = folder / file.relative_to(folder / _READY)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, target)
        shutil.rmtree(folder / _READY)
        remove_unused_shards(folder)


def set_aside(files: list[Path], reason: str) -> None:
    """Move checkpoints to a new folder set_aside/N, with copies of the log and the code: a run of their own."""
    if not files:
        return
    folder = files[0].parent
    place = next(place for n in itertools.count(1) if not (place := folder / "set_aside" / str(n)).exists())
    place.mkdir(parents=True)
    copy_records(folder, place, up_to=math.inf)
    for file in files:
        link_shards(file, place)
        os.replace(file, place / file.name)
    note(f"moved {', '.join(file.name for file in files)} to {place}: {reason}")


def copy_records(folder: Path, target: Path, up_to: float) -> None:
    for name in ("config.py", "metrics.jsonl"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)
    for record in _code_records(folder):
        if int(record.name) <= up_to:
            shutil.copytree(record, target / "code" / record.name)


def link_shards(file: Path, folder: Path) -> None:
    """A sharded checkpoint keeps its tensors beside it, so they must go where it goes."""
    saved = peek(file)
    if saved and "shards" in saved:
        (folder / saved["shards"]).mkdir(parents=True, exist_ok=True)
        for shard in (file.parent / saved["shards"]).glob("*"):
            link(shard, folder / saved["shards"] / shard.name)


def remove_unused_shards(folder: Path) -> None:
    """Those that no checkpoint in the folder needs, whatever the user has called it."""
    if ours := [path for path in folder.glob("shards/*") if re.fullmatch(r"\d{8,}-[0-9a-f]{8}", path.name)]:
        needed = {saved.get("shards") for file in folder.glob("*.pt") if (saved := peek(file))}
        for path in ours:
            if f"shards/{path.name}" not in needed:
                shutil.rmtree(path)


def cut_log(path: Path, step: int) -> None:
    """From `step` on, the lines will be logged again."""
    path.touch()
    with replacing(path) as file, open(path, "rb") as lines:
        for line in lines:
            if (match := re.match(rb'\{"step": (\d+).*\}\r?\n', line)) and int(match[1]) < step:
                file.write(line)


def record_code(folder: Path, step: int, variants: list[str]) -> None:
    """The source, its commit and changes, and the packages: into code/STEP, unless the latest record says the same."""
    sources = ["model.py", "train.py", *(f"variants/{name}.py" for name in variants)]
    about = {"commit": _git("rev-parse", "HEAD").decode().strip() or None, "python": platform.python_version()}
    about |= {"torch": torch.__version__, "numpy": version("numpy"), "sentencepiece": version("sentencepiece")}
    files = {name: (_ROOT / name).read_bytes() for name in sources}
    files |= {"changes.diff": _git("diff", "HEAD"), "about.json": json.dumps(about, indent=1).encode()}
    latest = max(_code_records(folder), default=folder / "code")
    kept = {name: (latest / name).read_bytes() for name in files if (latest / name).is_file()}
    if edited := [name for name in sources if kept.get(name, files[name]) != files[name]]:
        note(f"edited since step {int(latest.name):,}: {', '.join(edited)}")
    if kept != files:
        for name, data in files.items():
            path = folder / "code" / f"{step:08d}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _code_records(folder: Path) -> list[Path]:
    records = [about.parent for about in folder.glob("code/*/about.json")]
    return [record for record in records if re.fullmatch(r"\d{8,}", record.name)]


def _git(*arguments: str) -> bytes:
    if (_ROOT / ".git").exists():
        with suppress(OSError):
            return subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True).stdout
    return b""
