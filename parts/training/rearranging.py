"""Moving a run's files: replacing a run, going back in one, and branching. What is in the way is set aside."""

import itertools
import math
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from parts.checkpoint import DamagedCheckpoint, read_checkpoint
from parts.errors import UserError, note
from parts.files import Checkpoint, link
from parts.training.run_files import STAGING, checkpoints_in

BRANCH_FILE = "branched_from"
_READY = STAGING + ".ready"  # its name once the run that it replaces is gone


def _peek(file: Path) -> Checkpoint | None:
    with suppress(DamagedCheckpoint):
        return read_checkpoint(file, peek=True)
    return None


def _code_records(folder: Path) -> list[Path]:
    records = [about.parent for about in (folder / "code").glob("*/about.json")]
    return [record for record in records if re.fullmatch(r"\d{8,}", record.name)]


def file_of_best(saved: Checkpoint) -> Path | None:
    """The checkpoint that was the run's best when `saved` was written, if it is still there."""
    best_step, best_loss = saved["progress"]["best_step"], saved["progress"]["best_loss"]
    if best_step == saved["step"]:
        return saved["file"]
    for file in checkpoints_in(saved["file"].parent):
        other = _peek(file) if file.name != "latest.pt" else None
        if other and (other["step"], other["progress"]["best_loss"]) == (best_step, best_loss):
            return file
    return None


def clear_the_way(folder: Path, has_config: bool) -> None:
    """Drop a replacement that never saved, and set aside what only has a checkpoint's name."""
    unreadable = [file for file in checkpoints_in(folder) if not _peek(file)]
    if not has_config and unreadable == checkpoints_in(folder):
        raise UserError(f"{unreadable[0]} is not wrenlm's, and a run would replace it. Choose another --out_dir.")
    if unreadable:
        set_aside(unreadable, "damaged, or not wrenlm's")
    shutil.rmtree(folder / STAGING, ignore_errors=True)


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


def _set_aside_with_records(files: list[Path], reason: str) -> None:
    """With copies of the log, the settings and the code, so that they are a run of their own."""
    folder = files[0].parent
    _copy_records(folder, set_aside(files, reason), up_to=math.inf)


def _copy_records(folder: Path, target: Path, up_to: float) -> None:
    for name in ("config.py", "metrics.jsonl"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)
    for record in _code_records(folder):
        if int(record.name) <= up_to:
            shutil.copytree(record, target / "code" / record.name, dirs_exist_ok=True)


def go_back(saved: Checkpoint, folder: Path) -> None:
    """Make `saved`, from this run's folder or another's, the latest checkpoint in `folder`."""
    file, step = saved["file"], saved["step"]
    sources = {"latest.pt": file, "best.pt": file_of_best(saved)}

    def is_in_the_way(other: Path) -> bool:
        if other.name in sources:
            source = sources[other.name]
            return not (source and other.samefile(source))
        return (_peek(other) or saved)["step"] > step

    if file.parent.resolve() != folder.resolve():
        (folder / BRANCH_FILE).write_text(str(file.resolve()), "utf-8")
        _copy_records(file.parent, folder, up_to=step)
    elif in_the_way := [other for other in checkpoints_in(folder) if is_in_the_way(other)]:
        _set_aside_with_records(in_the_way, f"the run goes back to {file.name}, at step {step}")
        for record in _code_records(folder):
            if int(record.name) > step:
                shutil.rmtree(record)
    for name, source in sources.items():
        if source:
            _link_shards(source, folder)
            link(source, folder / name)


def complete_replacement(folder: Path) -> None:
    """If a replacement has saved, delete the old run and move it in. After a kill, calling this again finishes it."""
    if (folder / STAGING / "latest.pt").exists():
        old = [file for file in checkpoints_in(folder) if _peek(file)]
        if old and not (folder / STAGING / "best.pt").exists():  # as after Ctrl-C, on seeing a mistake
            _set_aside_with_records(old, "the run that replaces them has not been evaluated yet")
        for file in [*old, *(folder / name for name in ("finished", "wandb_id", BRANCH_FILE))]:
            file.unlink(missing_ok=True)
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
