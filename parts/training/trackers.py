"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning, and training goes on."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from configurator import Values
from parts.errors import import_extra, note
from parts.training.folder import RunFolder


class _TensorBoard:
    def __init__(self, folder: RunFolder, settings: Values, step: int) -> None:
        library = import_extra("torch.utils.tensorboard", "--tensorboard_log", package="tensorboard")
        self.writer = library.SummaryWriter(folder.path / "tensorboard", purge_step=step)  # hides steps that are redone

    def write(self, record: dict[str, float]) -> None:
        for key in record.keys() - {"step"}:
            self.writer.add_scalar(key, record[key], record["step"])

    def close(self, failed: bool) -> None:
        self.writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: RunFolder, settings: Values, step: int) -> None:
        wandb, id_file = import_extra("wandb", "--wandb_log"), folder.current / "wandb_id"
        if not (id_file.is_file() and id_file.read_text()):
            id_file.write_text(uuid.uuid4().hex[:12])
        name = settings["wandb_run_name"] or folder.path.resolve().name
        self.run = wandb.init(
            project=settings["wandb_project"], name=name, id=id_file.read_text(), resume="allow", dir=folder.path
        )
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resume may

    def write(self, record: dict[str, float]) -> None:
        self.run.log(record)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    def __init__(self, folder: RunFolder, settings: Values, step: int) -> None:
        self.active: dict[str, _TensorBoard | _WeightsAndBiases] = {}
        if settings["tensorboard_log"]:
            with self._dropped_on_failure("tensorboard"):
                self.active["tensorboard"] = _TensorBoard(folder, settings, step)
        if settings["wandb_log"]:
            with self._dropped_on_failure("wandb"):
                self.active["wandb"] = _WeightsAndBiases(folder, settings, step)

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
            note(f"warning: going on without {name}: {error}")
            self.active.pop(name, None)
