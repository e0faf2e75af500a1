"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning, and training goes on."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from configurator import Values
from parts.errors import import_optional, note
from parts.run import Run, stored_settings


class _TensorBoard:
    def __init__(self, run: Run) -> None:
        library = import_optional("torch.utils.tensorboard", "--tensorboard_log", package="tensorboard")
        # purge_step hides the steps that a resumed run takes again.
        self.writer = library.SummaryWriter(run.path / "tensorboard", purge_step=run.progress.step)

    def write(self, record: dict[str, float]) -> None:
        for key in record.keys() - {"step"}:
            self.writer.add_scalar(key, record[key], record["step"])

    def close(self, failed: bool) -> None:
        self.writer.close()


class _WeightsAndBiases:
    """Sends the metrics and the settings. It sends only the last part of each path, and nothing about the machine."""

    def __init__(self, settings: Values, run: Run) -> None:
        wandb = import_optional("wandb", "--wandb_log")

        # The id is stored in the run's folder, so that a resumed run continues the same W&B run.
        id_file = run.path / "wandb_id"
        if not (id_file.is_file() and id_file.read_text()):
            id_file.write_text(uuid.uuid4().hex[:12])

        private = wandb.Settings(x_disable_meta=True, disable_git=True, disable_code=True, console="off", host="wrenlm")
        self.run = wandb.init(
            project=settings["wandb_project"],
            name=settings["wandb_run_name"] or run.path.resolve().name,
            id=id_file.read_text(),
            resume="allow",
            dir=run.path,
            settings=private,
        )
        self.run.config.update(_without_folders(stored_settings(run.cfg)), allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # A resume may repeat steps, but W&B's counter cannot go back.

    def write(self, record: dict[str, float]) -> None:
        # A key such as val_loss/PATH keeps only the last part of its path.
        self.run.log({re.sub(r"/.*[/\\]", "/", key): value for key, value in record.items()})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _without_folders(value: object) -> object:
    """Cut every path in `value` down to its last part."""
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    if isinstance(value, str):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value


class Trackers:
    def __init__(self, settings: Values, run: Run) -> None:
        self.active: dict[str, _TensorBoard | _WeightsAndBiases] = {}
        if settings["tensorboard_log"]:
            with self._dropped_on_failure("tensorboard"):
                self.active["tensorboard"] = _TensorBoard(run)
        if settings["wandb_log"]:
            with self._dropped_on_failure("wandb"):
                self.active["wandb"] = _WeightsAndBiases(settings, run)

    def write(self, record: dict[str, float]) -> None:
        for name, tracker in list(self.active.items()):
            with self._dropped_on_failure(name):
                tracker.write(record)

    def close(self, failed: bool) -> None:
        for name, tracker in list(self.active.items()):
            with self._dropped_on_failure(name):
                tracker.close(failed)

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            note(f"warning: continuing without {name}: {error}")
            self.active.pop(name, None)
