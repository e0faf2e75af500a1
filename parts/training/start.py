"""Where a run starts from: nothing, a checkpoint of its own, or another model to fine-tune."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from torch.amp import GradScaler
from torch.optim import Optimizer

from configurator import Values
from model import ModelConfig, Transformer
from parts.checkpoint_file import Checkpoint
from parts.data.batches import Data
from parts.errors import UserError
from parts.training.folder import RunFolder
from parts.training.progress import Progress, launch_file


class Request(Protocol):
    init_from: str
    resume: bool
    resume_from: str
    overwrite: bool
    dry_run: bool
    fsdp: bool


@dataclass
class Start:
    origin: Checkpoint | None = None  # whose weights the run begins with. Only rank 0 has its tensors
    resumed: Checkpoint | None = None  # the same, if it is the run's own
    goes_back: bool = False  # to a checkpoint named by --resume_from
    source: dict[str, str | int] | None = None  # the name and context length of the model that is being fine-tuned

    @property
    def save_is_owed(self) -> bool:
        """A save writes latest.pt last, so a run that goes on from another file has yet to write it."""
        return self.resumed is not None and self.resumed["file"].name != "latest.pt" and not self.goes_back


def find_start(asked: Request, folder: RunFolder) -> Start:
    """Only rank 0 reads the folder, so other machines need not share it."""
    found: list[Start] = []

    def look() -> Start:
        found.append(_look(asked, folder))
        start = found[0]
        outline = start.origin and {
            key: part for key, part in start.origin.items() if key not in ("model", "optimizer")
        }
        return Start(outline, start.resumed and outline, start.goes_back, start.source)

    folder.replaces_a_run = folder.world.on_main(lambda: folder.open(asked.overwrite, _is_restart(), asked.dry_run))
    outline = folder.world.on_main(look)
    return found[0] if found else outline


def _look(asked: Request, folder: RunFolder) -> Start:
    if not (asked.resume or asked.init_from != "scratch" or (folder.checkpoints() and not folder.replaces_a_run)):
        return Start()
    from parts.training import restoring

    sharded = asked.fsdp and folder.world.size > 1
    goes_back = bool(asked.resume_from) and restoring.has_yet_to_go_back(asked.resume_from, folder, _is_restart())
    saved: Checkpoint | None
    if goes_back:
        saved = restoring.read(Path(asked.resume_from).expanduser(), sharded)
    else:
        saved = None if folder.replaces_a_run else restoring.newest(folder, sharded)
    if saved:
        return Start(saved, saved, goes_back, saved.get("source"))
    if asked.resume:
        raise UserError(f"{folder.path} has no checkpoint to resume. Check --out_dir, or drop --resume.")
    origin = restoring.model_to_fine_tune(asked.init_from, folder)
    source = origin.get("source") or {"name": asked.init_from, "block_size": origin["settings"]["block_size"]}
    return Start(origin, source=source)


def starting_progress(start: Start, cfg: ModelConfig, data: Data, folder: RunFolder) -> Progress | None:
    """Where the run stands, or None if it has nothing left to do. Refuses settings that do not fit its weights."""
    if start.origin:
        from parts.training import continuing, restoring

        if saved := start.resumed:
            continuing.check_continuation(saved, cfg, data)
            progress = restoring.stored_progress(saved, data.state(saved["step"])["mix"], start.goes_back, folder)
            is_saved = not (start.save_is_owed or start.goes_back)
            return (
                None
                if is_saved and restoring.has_nothing_to_do(progress, cast(restoring.Ending, cfg), folder)
                else progress
            )
        continuing.check_fine_tuning(start.origin, cfg, data)
    return Progress(eval_rows=data.cfg.eval_iters * data.cfg.batch_size)


def restore(
    start: Start,
    model: Transformer,
    optimizer: Optimizer,
    scaler: GradScaler,
    settings: Values,
    progress: Progress,
    folder: RunFolder,
    next_rate: float,
) -> None:
    """Check stored weights against this code, and give a resumed run its optimizer's state."""
    if start.origin:
        from parts.checkpoint import check_probe
        from parts.training import restoring

        if not check_probe(model, start.origin):
            restoring.forget_best(progress, folder, "the model has changed")
        if start.resumed:
            restoring.describe_resumption(progress, folder, next_rate, progress.step < settings["warmup_iters"])
            restoring.restore_optimizer(start.resumed, optimizer, scaler, settings, folder.world)


def take_folder(start: Start, folder: RunFolder, settings: Values) -> None:
    """Make the folder ready for the run. Nothing is written before this."""

    def take() -> None:
        folder.claim()
        if start.resumed and start.goes_back:
            from parts.training.rearranging import go_back

            go_back(start.resumed, folder.path)
        folder.begin(start.resumed["step"] if start.resumed else None, settings)
        if marker := launch_file("began"):
            marker.touch()

    folder.world.on_main(take)


def _is_restart() -> bool:
    """Whether torchrun or SLURM, not a person, started this again. torchrun does not count another node's failure."""
    counted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") not in ("", "0") for name in ("TORCHELASTIC", "SLURM"))
    return counted or ((marker := launch_file("began")) is not None and marker.exists())
