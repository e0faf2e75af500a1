"""The folder of a run that goes on, goes back, replaces another, is sharded or keeps its recent saves.

rearranging.py moves the files.
"""

import re
from collections.abc import Iterable

from configurator import Values
from parts.errors import UserError, note
from parts.files import Checkpoint, lock_folder, replacing
from parts.processes import World
from parts.training import launcher, rearranging
from parts.training.folder import CONFIG_HEADER, OWN_FILES, RunFolder
from parts.training.run_files import CHECKPOINT_NAME, STAGING, checkpoints_in


class UsedFolder(RunFolder):
    def __init__(self, path: str, world: World, overwrite: bool, dry_run: bool) -> None:
        super().__init__(path, world)
        self.is_dry_run = dry_run
        self.continues = False  # the log so far is this run's
        self.goes_back_to: Checkpoint | None = None
        self.best_is_stale = False  # so the next save sets best.pt aside
        self._is_locked = False
        if world.on_main(lambda: self._open(overwrite, dry_run)):
            self.current = self.path / STAGING

    @property
    def replaces_a_run(self) -> bool:
        """That run stays until this one has saved."""
        return self.current != self.path

    def has_config(self) -> bool:
        config = self.path / "config.py"
        return config.is_file() and config.read_bytes().startswith(CONFIG_HEADER)

    def _open(self, overwrite: bool, dry_run: bool) -> bool:
        """Lock a folder that holds a run. Returns whether that run is to be replaced."""
        if (checkpoints_in(self.path) or any(self.path.glob(f"{STAGING}*"))) and not dry_run:
            self._lock.enter_context(lock_folder(self.path))
            self._is_locked = True
            rearranging.complete_replacement(self.path)  # if a kill came half way
        replaces = overwrite and bool(checkpoints_in(self.path))
        if replaces and launcher.is_restart() and not (self.path / STAGING).exists():
            note(f"warning: this is a restart, so --overwrite is taken as done, and the run in {self.path} goes on")
            return False
        return replaces

    def begin(self, step: int, settings: Values) -> None:
        super().begin(step, settings)
        launcher.mark_as_begun()

    def _claim(self) -> None:
        if not self._is_locked:
            self._lock.enter_context(lock_folder(self.path))
            if checkpoints_in(self.path):
                raise UserError(f"another run has just saved to {self.path}. Choose another --out_dir.")
        if holds_a_run := bool(checkpoints_in(self.path)):
            rearranging.clear_the_way(self.path, self.has_config())
        if not self.has_config():
            self._refuse_to_replace(["config.py"] if holds_a_run else OWN_FILES)
        if self.goes_back_to:
            rearranging.go_back(self.goes_back_to, self.path)
        self.current.mkdir(exist_ok=True)
        (self.path / "finished").unlink(missing_ok=True)
        for leftover in self.path.glob("*.pt.tmp"):
            if CHECKPOINT_NAME.fullmatch(leftover.stem):
                leftover.unlink()

    def _refuse_to_replace(self, names: Iterable[str]) -> None:
        for path in (self.path / name for name in names):
            if path.exists() and path.stat().st_size:
                raise UserError(f"{path} is not a run's, and a run would replace it. Choose another --out_dir.")

    def _start_records(self, step: int, settings: Values) -> None:
        if not self.continues:
            (self.current / "wandb_id").unlink(missing_ok=True)
            return super()._start_records(step, settings)
        metrics = self.path / "metrics.jsonl"
        metrics.touch()
        with replacing(metrics) as file, open(metrics, "rb") as lines:  # later steps will be logged again
            for line in lines:
                if (match := re.match(rb'\{"step": (\d+).*\}\r?\n', line)) and int(match[1]) < step:
                    file.write(line)

    def save(self, checkpoint: Checkpoint, is_best: bool, is_snapshot: bool, keep_last: int) -> None:
        if self.world.size > 1 and checkpoint["settings"]["fsdp"]:
            from parts.sharding import save_tensors

            checkpoint = save_tensors(checkpoint, self.current, self.world)
        super().save(checkpoint, is_best, is_snapshot, keep_last)
        self.current = self.path

    def _may_save_in_background(self, checkpoint: Checkpoint) -> bool:
        return not (self.replaces_a_run or "shards" in checkpoint) and super()._may_save_in_background(checkpoint)

    def _write(self, checkpoint: Checkpoint, names: list[str], keep_last: int) -> None:
        if self.best_is_stale and (self.current / "best.pt").exists():
            rearranging.set_aside([self.current / "best.pt"], "its val_loss no longer compares")
        self.best_is_stale = False
        super()._write(checkpoint, names, keep_last)
        if keep_last:
            recent = [file for file in checkpoints_in(self.current) if file.name.startswith("recent_")]
            for old in recent[keep_last:]:
                old.unlink()
        if self.replaces_a_run or (self.path / "shards").exists():
            rearranging.complete_replacement(self.path)
            rearranging.remove_unused_shards(self.path)
