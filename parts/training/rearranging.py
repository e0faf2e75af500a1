"""Moving a run's files: replacing a run, going back in one, and branching. What is in the way is set aside."""

import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from parts.checkpoint_file import STAGING, Checkpoint, DamagedCheckpoint, checkpoints_in, read_checkpoint
from parts.errors import UserError, note
from parts.files import link

BRANCH_FILE = "branched_from"
_READY = STAGING + ".ready"  # its name once the run that it replaces is gone


def _peek(file: Path) -> Checkpoint | None:
    with suppress(DamagedCheckpoint):
        return read_checkpoint(file, peek=True)
    return None


def _code_records(folder: Path) -> list[Path]:
    return [record for record in (folder / "code").glob("*") if re.fullmatch(r"\d{8,}", record.name)]


def file_of_step(folder: Path, step: int) -> Path | None:
    return next(
        (file for file in sorted(folder.glob("*.pt")) if (saved := _peek(file)) and saved["step"] == step), None
    )


def clear_the_way(folder: Path, has_config: bool) -> bool:
    """Drop a replacement that never saved, and set aside what only has a checkpoint's name. Returns True for a run."""
    unreadable = [file for file in checkpoints_in(folder) if not _peek(file)]
    if not has_config and unreadable == checkpoints_in(folder):
        raise UserError(f"{unreadable[0]} is not wrenlm's, and a run would replace it. Choose another --out_dir.")
    if unreadable:
        set_aside(unreadable, "damaged, or not wrenlm's")
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    return True


def set_aside(files: list[Path], reason: str) -> Path:
    """Move files of a run into a new folder set_aside/N, where nothing picks them up."""
    places = (files[0].parent / "set_aside" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for file in files:
        _link_shards(file, place)
        os.replace(file, place / file.name)
    note(f"moved {', '.join(file.name for file in files)} to {place}: {reason}")
    return place


def _link_shards(file: Path, folder: Path) -> None:
    """A sharded checkpoint keeps its tensors beside it, so they must go where it goes."""
    saved = _peek(file)
    if saved and "shards" in saved and file.parent.resolve() != folder.resolve():
        (folder / saved["shards"]).mkdir(parents=True, exist_ok=True)
        for shard in (file.parent / saved["shards"]).glob("*"):
            link(shard, folder / saved["shards"] / shard.name)


def go_back(saved: Checkpoint, folder: Path) -> None:
    """Make `saved`, from this run's folder or another's, the latest checkpoint in `folder`."""
    file, step = saved["file"], saved["step"]
    best = file_of_step(file.parent, saved["progress"]["best_step"])
    if file.parent.resolve() != folder.resolve():
        (folder / BRANCH_FILE).write_text(str(file.resolve()), "utf-8")
        for record in _code_records(file.parent):
            if int(record.name) <= step:
                shutil.copytree(record, folder / "code" / record.name, dirs_exist_ok=True)
        for name in ("config.py", "metrics.jsonl"):
            if (file.parent / name).is_file():
                shutil.copyfile(file.parent / name, folder / name)
    elif later := [each for each in checkpoints_in(folder) if (other := _peek(each)) and other["step"] > step]:
        place = set_aside(later, f"they are later than step {step}")
        for name in ("config.py", "metrics.jsonl"):
            if (folder / name).is_file():
                shutil.copyfile(folder / name, place / name)
        for record in _code_records(folder):
            shutil.copytree(record, place / "code" / record.name)
            if int(record.name) > step:
                shutil.rmtree(record)
    for source, name in ((best, "best.pt"), (file, "latest.pt")):
        if source:
            _link_shards(source, folder)
            link(source, folder / name)


def complete_replacement(folder: Path) -> None:
    """If a replacement has saved, delete the old run and move it in. After a kill, calling this again finishes it."""
    if (folder / STAGING / "latest.pt").exists():
        for file in filter(_peek, reversed(checkpoints_in(folder))):
            file.unlink()
        for name in ("finished", "wandb_id", BRANCH_FILE):
            (folder / name).unlink(missing_ok=True)
        for record in _code_records(folder):
            shutil.rmtree(record)
        os.replace(folder / STAGING, folder / _READY)
    if (folder / _READY).exists():
        for file in [file for file in (folder / _READY).rglob("*") if file.is_file()]:
            target = folder / file.relative_to(folder / _READY)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, target)
        shutil.rmtree(folder / _READY)


def remove_unused_shards(folder: Path) -> None:
    """Those that no checkpoint in the folder needs, whatever the user has called it."""
    needed = {saved.get("shards") for file in folder.glob("*.pt") if (saved := _peek(file))}
    for shards in (folder / "shards").glob("*"):
        if re.fullmatch(r"\d{8,}-[0-9a-f]{8}", shards.name) and f"shards/{shards.name}" not in needed:
            shutil.rmtree(shards)
