"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning, and training goes on."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parts.errors import import_extra, note


class _TensorBoard:
    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        library = import_extra("torch.utils.tensorboard", "--tensorboard_log", package="tensorboard")
        self.writer = library.SummaryWriter(folder / "tensorboard", purge_step=step)  # hides steps that are redone

    def write(self, record: dict[str, Any]) -> None:
        for key in record.keys() - {"step"}:
            self.writer.add_scalar(key, record[key], record["step"])

    def close(self) -> None:
        self.writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        wandb, id_file = import_extra("wandb", "--wandb_log"), folder / "wandb_id"
        if not (id_file.is_file() and id_file.read_text()):
            id_file.write_text(uuid.uuid4().hex[:12])
        name = settings["wandb_run_name"] or folder.resolve().name
        self.run = wandb.init(
            project=settings["wandb_project"], name=name, id=id_file.read_text(), resume="allow", dir=folder
        )
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resume may

    def write(self, record: dict[str, Any]) -> None:
        self.run.log(record)

    def close(self) -> None:
        self.run.finish()


class Trackers:
    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        kinds = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}
        self.active: dict[str, Any] = {name: kind for name, kind in kinds.items() if settings[f"{name}_log"]}
        self._each(lambda name: self.active.update({name: kinds[name](folder, settings, step)}))

    def write(self, record: dict[str, Any]) -> None:
        self._each(lambda name: self.active[name].write(record))

    def close(self) -> None:
        self._each(lambda name: self.active[name].close())

    def _each(self, action: Callable[[str], None]) -> None:
        for name in list(self.active):
            try:
                action(name)
            except Exception as error:
                note(f"warning: going on without {name}: {error}")
                del self.active[name]
