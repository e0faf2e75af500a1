"""A run's folder: its lock, its checkpoints, its config.py, and the mark of a finished run."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import torch

from configurator import Values
from parts.errors import UserError
from parts.files import Checkpoint, link, lock_folder, replacing
from parts.processes import World
from parts.training.provenance import record_code

CONFIG_HEADER = b"# This run's settings, resolved. Usable as a config file."
OWN_FILES = ("config.py", "metrics.jsonl", "finished")
_COPY_LIMIT = 2**28  # bytes. On a CPU a larger save is not worth a second copy in memory, so training waits for it


class RunFolder(AbstractContextManager):
    """One that was empty; used_folder.py has the others. `begin` is for rank 0, the rest for every process."""

    def __init__(self, path: str, world: World) -> None:
        self.path, self.world = Path(path).expanduser(), world
        self.current = self.path  # where the run's files go for now
        self._lock = ExitStack()
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def begin(self, step: int, settings: Values) -> None:
        self._claim()
        self._start_records(step, settings)
        record_code(self.current / "code", step, settings["variants"])

    def _claim(self) -> None:
        self._lock.enter_context(lock_folder(self.path))
        if any(self.path.glob("*.pt")) or any((self.path / name).exists() for name in OWN_FILES):
            raise UserError(f"another run has just written to {self.path}. Choose another --out_dir.")

    def _start_records(self, step: int, settings: Values) -> None:
        self._write_config(settings)
        (self.current / "metrics.jsonl").write_bytes(b"")

    def save(self, checkpoint: Checkpoint, is_best: bool, is_snapshot: bool, keep_last: int) -> None:
        """Write the checkpoint once, in the background, and give the file each name that is due. latest.pt is last."""
        number = f"{checkpoint['step']:08d}"
        due = {"best.pt": is_best, f"snapshot_{number}.pt": is_snapshot, f"recent_{number}.pt": keep_last > 0}
        names = [name for name, is_due in due.items() if is_due] + ["latest.pt"]
        self.world.on_main(lambda: self._begin_saving(checkpoint, names, keep_last))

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
        in_background = self._may_save_in_background(checkpoint)
        # The oldest format whose readers get the model right.
        version = 2 if "shards" in checkpoint or checkpoint["settings"]["rope_scaling"] else 1
        on_cpu = {key: _on_cpu(part, in_background, {}) for key, part in checkpoint.items()}
        self._saving = self._writer.submit(self._write, {"format": version} | on_cpu, names, keep_last)
        if not in_background:
            self._wait()

    def _may_save_in_background(self, checkpoint: Checkpoint) -> bool:
        size = 3 * sum(weight.nbytes for weight in checkpoint["model"].values())
        return self.world.device.type != "cpu" or size < _COPY_LIMIT

    def _write(self, checkpoint: Checkpoint, names: list[str], keep_last: int) -> None:
        folder = self.current
        self._write_config(checkpoint["settings"])
        with replacing(folder / names[0]) as file:
            torch.save(checkpoint, file)
        for name in names[1:]:
            link(folder / names[0], folder / name)

    def _write_config(self, settings: Values) -> None:
        lines = [f"{key} = {value!r}\n" for key, value in settings.items()]
        with replacing(self.current / "config.py") as file:
            file.write(CONFIG_HEADER + b"\n" + "".join(lines).encode())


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
