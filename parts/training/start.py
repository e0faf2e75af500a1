"""Starting from stored weights: a checkpoint of the run's own, or another model to fine-tune."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from torch.amp import GradScaler
from torch.optim import Optimizer

from configurator import Values
from model import ModelConfig, Transformer
from parts.checkpoint import check_probe
from parts.data.batches import Data
from parts.errors import UserError
from parts.files import Checkpoint
from parts.processes import World
from parts.training import continuing, launcher, restoring
from parts.training.progress import Progress
from parts.training.used_folder import UsedFolder


class Request(Protocol):
    out_dir: str
    init_from: str
    resume: bool
    resume_from: str
    overwrite: bool
    dry_run: bool
    fsdp: bool
    keep_last: int


@dataclass
class Start:
    folder: UsedFolder
    origin: Checkpoint  # whose weights the run begins with. Only rank 0 has its tensors
    is_own: bool  # the run's own checkpoint, and not a model to fine-tune
    goes_back: bool  # to a checkpoint named by --resume_from
    source: dict[str, str | int] | None  # the name and context length of the model that is being fine-tuned
    followed: set[str] = field(default_factory=set)  # settings that followed others, and are still not given

    @property
    def resumed(self) -> Checkpoint | None:
        return self.origin if self.is_own else None

    @property
    def save_is_owed(self) -> bool:
        """A save writes latest.pt last, so a run that goes on from another file has yet to write it."""
        return self.is_own and self.origin["file"].name != "latest.pt" and not self.goes_back

    def inherit(self, schema: type, given: Values) -> Values:
        """`given`, and the stored settings that need not be typed."""
        self.followed = set(self.origin["followed"]) - given.keys() if self.is_own else set()
        return continuing.with_inherited(schema, given, self.origin, self.is_own)

    def has_work_left(self, progress: Progress, cfg: ModelConfig) -> bool:
        is_saved = self.is_own and not (self.save_is_owed or self.goes_back)
        return not (is_saved and restoring.has_nothing_to_do(progress, cast(restoring.Ending, cfg), self.folder))

    def progress(self, fresh: Progress, cfg: ModelConfig, data: Data) -> Progress:
        """Where the run stands. Refuses settings that do not fit its weights."""
        if not self.is_own:
            continuing.check_fine_tuning(self.origin, cfg, data)
            return fresh
        continuing.check_continuation(self.origin, cfg, data)
        mix = data.state(self.origin["step"])["mix"]
        return restoring.stored_progress(self.origin, mix, self.goes_back, self.folder)

    def restore(
        self, model: Transformer, optimizer: Optimizer, scaler: GradScaler, settings: Values, progress: Progress
    ) -> None:
        """Check the stored weights against this code, and give a resumed run its optimizer's state."""
        if not check_probe(model, self.origin):
            restoring.forget_best(progress, self.folder, "the model has changed")
        if self.is_own:
            restoring.restore_optimizer(self.origin, optimizer, scaler, settings, self.folder.world)

    def announce(self, progress: Progress, next_rate: float, warmup_iters: int) -> None:
        if self.is_own:
            restoring.describe_resumption(progress, self.folder, next_rate, progress.step < warmup_iters)


def look_for_weights(asked: Request, world: World) -> tuple[UsedFolder, Start | None]:
    """Only rank 0 reads the folder, so other machines need not share it."""
    folder = UsedFolder(asked.out_dir, world, asked.overwrite, asked.dry_run)
    start: Start | None = None

    def look() -> tuple | None:
        """What the other ranks need of the start: all but its tensors."""
        nonlocal start
        if not (start := _look(asked, folder)):
            return None
        folder.continues = start.is_own
        folder.goes_back_to = start.origin if start.goes_back else None
        without_tensors = {key: part for key, part in start.origin.items() if key not in ("model", "optimizer")}
        return without_tensors, start.is_own, start.goes_back, start.source

    outline = world.on_main(look)
    if outline and world.rank > 0:
        start = Start(folder, *outline)
    return folder, start


def _look(asked: Request, folder: UsedFolder) -> Start | None:
    sharded, back = asked.fsdp and folder.world.size > 1, asked.resume_from
    goes_back = bool(back) and restoring.has_yet_to_go_back(back, folder, launcher.is_restart())
    saved: Checkpoint | None
    if goes_back:
        saved = restoring.read(Path(back).expanduser(), sharded)
    else:
        saved = None if folder.replaces_a_run else restoring.newest(folder, sharded)
    if saved:
        return Start(folder, saved, True, goes_back, saved.get("source"))
    if asked.resume:
        raise UserError(f"{folder.path} has no checkpoint to resume. Check --out_dir, or drop --resume.")
    if asked.init_from == "scratch":
        return None
    origin = restoring.model_to_fine_tune(asked.init_from, folder)
    source = origin.get("source") or {"name": asked.init_from, "block_size": origin["settings"]["block_size"]}
    return Start(folder, origin, False, False, source)
