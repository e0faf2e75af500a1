"""A run's folder: its lock, its checkpoints, its config.py, and the mark of a finished run."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import torch

from parts.errors import UserError
from parts.files import CHECKPOINT_NAME, STAGING, Checkpoint, checkpoints_in, link, lock_folder, replacing
from parts.processes import World
from parts.training.progress import UNDER_TORCHRUN
from parts.training.provenance import record_code

_CONFIG_HEADER = b"# This run's settings, resolved. Usable as a config file."
_COPY_LIMIT = 2**28  # bytes. On a CPU a larger save is not worth a second copy in memory, so training waits for it


class RunFolder(AbstractContextManager):
    """`save` and `close` are for every process to call. The other methods are for rank 0."""

    def __init__(self, path: str, world: World) -> None:
        self.path, self.world = Path(path).expanduser(), world
        self.replaces_a_run = False  # which stays until this one has saved
        self.best_is_stale = False  # so the next save sets best.pt aside
        self._lock: ExitStack | None = None
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    @property
    def current(self) -> Path:
        """Where this run's files go for now."""
        return self.path / STAGING if self.replaces_a_run else self.path

    def has_config(self) -> bool:
        config = self.path / "config.py"
        return config.is_file() and config.read_bytes().startswith(_CONFIG_HEADER)

    def holds_a_run(self) -> bool:
        return bool(checkpoints_in(self.path)) or any(self.path.glob(f"{STAGING}*"))

    def take_lock(self) -> None:
        self._lock = ExitStack()
        self._lock.enter_context(lock_folder(self.path))

    def claim(self) -> None:
        """Lock the folder, and make sure that nothing in it which another program wrote would be replaced."""
        if self._lock is None:
            self.take_lock()
            if checkpoints_in(self.path):
                raise UserError(f"another run has just saved to {self.path}. Choose another --out_dir.")
        is_a_run = self.has_config()
        if checkpoints_in(self.path):
            from parts.training.rearranging import clear_the_way

            is_a_run = clear_the_way(self.path, is_a_run)
        ours = {"config.py": self.has_config(), "metrics.jsonl": is_a_run, "finished": is_a_run}
        for path in (self.path / name for name, is_ours in ours.items() if not is_ours):
            if path.exists() and path.stat().st_size:
                raise UserError(f"{path} is not a run's, and a run would replace it. Choose another --out_dir.")

    def begin(self, step: int | None, settings: Mapping[str, object]) -> None:
        """Make the folder ready to go on from `step`, or with None to hold a new run."""
        self.claim()
        self.current.mkdir(exist_ok=True)
        (self.path / "finished").unlink(missing_ok=True)
        for leftover in self.path.glob("*.pt.tmp"):
            if CHECKPOINT_NAME.fullmatch(leftover.stem):
                leftover.unlink()
        if step is None:
            (self.current / "wandb_id").unlink(missing_ok=True)
            self._write_config(settings)
        metrics = self.current / "metrics.jsonl"
        metrics.touch()
        with replacing(metrics) as file, open(metrics, "rb") as lines:  # later steps will be logged again
            for line in lines:
                if (match := re.match(rb'\{"step": (\d+).*\}\r?\n', line)) and int(match[1]) < (step or 0):
                    file.write(line)
        record_code(self.current / "code", step or 0, str(settings["variants"]))
        if UNDER_TORCHRUN:
            from parts.training.launcher import mark_as_begun

            mark_as_begun()

    def save(self, checkpoint: Checkpoint, is_best: bool, is_snapshot: bool, keep_last: int) -> None:
        """Write the checkpoint once, in the background, and give the file each name that is due. latest.pt is last."""
        number = f"{checkpoint['step']:08d}"
        due = {"best.pt": is_best, f"snapshot_{number}.pt": is_snapshot, f"recent_{number}.pt": keep_last > 0}
        names = [name for name, is_due in due.items() if is_due] + ["latest.pt"]
        if self.world.size > 1 and checkpoint["settings"]["fsdp"]:
            from parts.sharding import save_tensors

            checkpoint = save_tensors(checkpoint, self.current, self.world)
        self.world.on_main(lambda: self._begin_saving(checkpoint, names, keep_last))
        self.replaces_a_run = False

    @property
    def save_failed(self) -> bool:
        """The next `save` or `close` raises the reason."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def close(self, finished: bool) -> None:
        def mark() -> None:
            self._wait()
            if finished and not (self.path / "finished").exists():
                (self.path / "finished").touch()

        self.world.on_main(mark)

    def __exit__(self, *error: object) -> None:
        with suppress(UserError, OSError):  # whatever ended the run is the error to report
            self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _begin_saving(self, checkpoint: Checkpoint, names: list[str], keep_last: int) -> None:
        self._wait()
        size = 3 * sum(weight.nbytes for weight in checkpoint["model"].values())
        sharded = "shards" in checkpoint
        in_background = not (self.replaces_a_run or sharded) and (self.world.device.type != "cpu" or size < _COPY_LIMIT)
        # The oldest format whose readers get the model right.
        version = 2 if sharded or checkpoint["settings"]["rope_scaling"] else 1
        on_cpu = {key: _on_cpu(part, in_background, {}) for key, part in checkpoint.items()}
        self._saving = self._writer.submit(self._write, {"format": version} | on_cpu, names, keep_last)
        if not in_background:
            self._wait()

    def _write(self, checkpoint: Checkpoint, names: list[str], keep_last: int) -> None:
        folder = self.current
        if self.best_is_stale and (folder / "best.pt").exists():
            from parts.training.rearranging import set_aside

            set_aside([folder / "best.pt"], "its val_loss no longer compares")
        self.best_is_stale = False
        self._write_config(checkpoint["settings"])
        with replacing(folder / names[0]) as file:
            torch.save(checkpoint, file)
        for name in names[1:]:
            link(folder / names[0], folder / name)
        if keep_last:
            for old in [file for file in checkpoints_in(folder) if file.name.startswith("recent_")][keep_last:]:
                old.unlink()
        if self.replaces_a_run or (self.path / "shards").exists():
            from parts.training.rearranging import complete_replacement, remove_unused_shards

            complete_replacement(self.path)
            remove_unused_shards(self.path)

    def _write_config(self, settings: Mapping[str, object]) -> None:
        lines = [f"{key} = {value!r}\n" for key, value in settings.items()]
        with replacing(self.current / "config.py") as file:
            file.write(_CONFIG_HEADER + b"\n" + "".join(lines).encode())


def _on_cpu(value: object, copy: bool, done: dict[tuple, torch.Tensor]) -> object:
    """So that the file opens on any machine. Tied weights stay one tensor."""
    if isinstance(value, dict):
        return {key: _on_cpu(item, copy, done) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    identity = (value.data_ptr(), value.shape, value.stride())
    if identity not in done:
        done[identity] = value.to("cpu", copy=copy)
    return done[identity]
