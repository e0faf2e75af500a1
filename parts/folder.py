"""The files in a run's folder: its checkpoints and its log."""

import itertools
import math
import re
import shutil
from contextlib import suppress
from pathlib import Path

from parts.checkpoint import read_checkpoint
from parts.code_record import code_records
from parts.errors import DamagedCheckpoint
from parts.files import Checkpoint, link, replacing

CHECKPOINT_NAME = re.compile(r"(latest|best|recent_\d{8,}|snapshot_\d{8,})\.pt")


def checkpoints_in(folder: Path) -> list[Path]:
    """The files with a checkpoint's name: latest.pt first, and numbered ones newest first."""
    files = sorted((file for file in folder.glob("*.pt") if CHECKPOINT_NAME.fullmatch(file.name)), reverse=True)
    return sorted(files, key=lambda file: file.name != "latest.pt")


def peek(file: Path) -> Checkpoint | None:
    """The checkpoint without its large tensors, or None if it is missing or damaged."""
    with suppress(DamagedCheckpoint, FileNotFoundError):
        return read_checkpoint(file, peek=True)
    return None


def step_of(file: Path) -> float:
    """An unreadable checkpoint counts as later than any step."""
    saved = peek(file)
    return saved["step"] if saved else math.inf


def link_checkpoint(file: Path, target: Path) -> None:
    """Give a checkpoint the further name `target`. A sharded one's tensors lie beside it, so they are linked too."""
    saved = peek(file)
    if saved and "shards" in saved and file.parent.resolve() != target.parent.resolve():
        shards = target.parent / saved["shards"]
        shards.mkdir(parents=True, exist_ok=True)
        for shard in (file.parent / saved["shards"]).glob("*"):
            link(shard, shards / shard.name)
    link(file, target)


def copy_aside(files: list[Path]) -> Path:
    """Link checkpoints into a new folder set_aside/N, with the log and the code, which makes it a run of its own."""
    folder = files[0].parent
    numbered = (folder / "set_aside" / str(number) for number in itertools.count(1))
    target = next(path for path in numbered if not path.exists())
    target.mkdir(parents=True)
    copy_history(folder, target)
    for file in files:
        link_checkpoint(file, target / file.name)
    return target


def copy_history(folder: Path, target: Path) -> None:
    """Copy a run's settings, log and code. The copies are writable, even if the run is write-protected."""
    files = [folder / "config.py", folder / "metrics.jsonl"]
    for record in code_records(folder):
        files += record.rglob("*")
    for file in filter(Path.is_file, files):
        copy = target / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def remove_unused_shards(folder: Path) -> None:
    """Delete the shards that no checkpoint in the folder needs, whatever the user has named that checkpoint."""
    ours = [path for path in folder.glob("shards/*") if re.fullmatch(r"\d{8,}-[0-9a-f]{8}", path.name)]
    if not ours:
        return
    needed = {saved.get("shards") for file in folder.glob("*.pt") if (saved := peek(file))}
    for path in ours:
        if f"shards/{path.name}" not in needed:
            shutil.rmtree(path)


def cut_log(path: Path, step: int) -> None:
    """Keep the whole lines before `step`. The run is about to log the others again."""
    path.touch()
    with replacing(path) as file, open(path, "rb") as lines:
        for line in lines:
            match = re.match(rb'\{"step": (\d+).*\}\r?\n', line)
            if match and int(match[1]) < step:
                file.write(line)
