"""A run's folder: its lock, its checkpoints and its config.py."""

import json
import math
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch

from parts.checkpoint_file import Checkpoint, DamagedCheckpoint, read_checkpoint
from parts.errors import UserError, note
from parts.files import lock_folder, replacing

_CONFIG_HEADER = b"# This run's settings, resolved. Usable as a config file."


@dataclass
class Progress:
    """Where a run stands."""

    eval_rows: int  # fixed at the start, so that every evaluation scores the same windows
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    best_loss: float = math.inf
    best_step: int = -1
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    record: dict[str, Any] = field(default_factory=dict)  # this step's line of metrics.jsonl

    def count_step(self, tokens: int, finite: bool, seconds: float) -> None:
        self.step, self.tokens, self.seconds = self.step + 1, self.tokens + tokens, seconds
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def count_evaluation(self, loss: float) -> None:
        self.evaluations_since_best += 1
        if loss < self.best_loss:
            self.best_loss, self.best_step, self.evaluations_since_best = loss, self.step, 0


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.lock: IO[bytes] | None = None

    def _checkpoints(self) -> list[Path]:
        patterns = ("latest.pt", "best.pt", "recent_*.pt", "snapshot_*.pt")
        return [file for pattern in patterns for file in sorted(self.path.glob(pattern), reverse=True)]

    def newest(self, lock: bool, overwrite: bool) -> Checkpoint | None:
        """The furthest intact checkpoint, if the folder holds a run that is to go on."""
        if lock and self._checkpoints():
            self.lock = lock_folder(self.path)
        steps, damage = {}, []
        for file in [] if overwrite else self._checkpoints():
            try:
                steps[file] = read_checkpoint(file, peek=True)["step"]
            except DamagedCheckpoint as error:
                damage.append(str(error))
        for file in sorted(steps, key=lambda file: -steps[file]):
            try:
                saved = read_checkpoint(file)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                continue
            if damage or file.name != "latest.pt":
                note("; ".join([*damage, f"using {file}, from step {saved['step']}, the newest intact checkpoint"]))
            return saved | {"fully_saved": file.name == "latest.pt"}  # a save writes latest.pt last
        if damage:
            raise UserError(f"{damage[0]}, and no other is intact. Restore it, or start again with --overwrite.")
        return None

    def begin(self, step: int | None, settings: dict[str, Any]) -> None:
        """Make the folder ready to go on from `step`, or with None to hold a new run."""
        if self.lock is None:
            self.lock = lock_folder(self.path)
            if self._checkpoints():
                raise UserError(f"another run has just saved to {self.path}. Choose another --out_dir.")
        config, metrics = self.path / "config.py", self.path / "metrics.jsonl"
        if step is None and not (config.is_file() and config.read_bytes().startswith(_CONFIG_HEADER)):
            for path in (config, metrics, self.path / "tensorboard"):
                if path.exists() and path.stat().st_size and (path == config or not self._checkpoints()):
                    raise UserError(f"{path} is not a run's, and a run would replace it. Choose another --out_dir.")
        lines = metrics.read_bytes().splitlines(keepends=True) if step and metrics.is_file() else []
        with replacing(metrics) as file:  # later steps will be logged again
            file.writelines(line for line in lines if _step_of(line) < (step or 0))
        for leftover in self.path.glob("*.pt.tmp"):
            leftover.unlink()
        if step is None:
            for old in reversed(self._checkpoints()):
                old.unlink()
            (self.path / "wandb_id").unlink(missing_ok=True)
            shutil.rmtree(self.path / "tensorboard", ignore_errors=True)
            self._write_config(settings)
            if marker := _launch_marker():
                marker.touch()

    def save(self, checkpoint: Checkpoint, best: bool, snapshot: bool, keep_last: int) -> None:
        number = f"{checkpoint['step']:08d}"
        names = {
            "best.pt": best,
            f"snapshot_{number}.pt": snapshot,
            f"recent_{number}.pt": keep_last,
            "latest.pt": True,
        }
        checkpoint = _on_cpu(checkpoint, {})
        self._write_config(checkpoint["settings"])
        for name in filter(names.get, names):
            with replacing(self.path / name) as file:
                torch.save(checkpoint, file)
        for old in sorted(self.path.glob("recent_*.pt"))[:-keep_last]:
            old.unlink()

    def _write_config(self, settings: dict[str, Any]) -> None:
        lines = [f"{key} = {value!r}\n" for key, value in settings.items()]
        with replacing(self.path / "config.py") as file:
            file.write(_CONFIG_HEADER + b"\n" + "".join(lines).encode())


def _on_cpu(value: Any, copies: dict[Any, torch.Tensor]) -> Any:
    """So that the file opens on any machine. Tied weights stay one tensor."""
    if isinstance(value, dict):
        return {key: _on_cpu(item, copies) for key, item in value.items()}
    if torch.is_tensor(value) and not value.is_cpu:
        return copies.setdefault((value.data_ptr(), value.shape, value.stride()), value.cpu())
    return value


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):  # cut short by a kill
        return math.inf


def _launch_marker() -> Path | None:
    """A file in torchrun's own folder, which lasts over its restarts and no longer."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/attempt_0/RANK/error.json
    return error_file.parents[2] / "wrenlm_began" if error_file.name == "error.json" else None


def is_restart() -> bool:
    """Whether torchrun or SLURM, not a person, started this again. torchrun does not count another node's failure."""
    counted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") not in ("", "0") for name in ("TORCHELASTIC", "SLURM"))
    return counted or ((marker := _launch_marker()) is not None and marker.exists())
