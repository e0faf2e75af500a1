"""Reading the checkpoint that a run starts from, and putting its state back."""

import math
from pathlib import Path
from typing import Protocol

from torch.amp import GradScaler
from torch.optim import Optimizer

from configurator import Values
from parts.checkpoint import DamagedCheckpoint, open_checkpoint, read_checkpoint
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.processes import World
from parts.protocols import Schedule
from parts.training.progress import Progress
from parts.training.rearranging import BRANCH_FILE, file_of_best
from parts.training.run_files import checkpoints_in
from parts.training.used_folder import UsedFolder


class Ending(Schedule, Protocol):
    stop_after: int
    dry_run: bool


def read(file: Path, sharded: bool) -> Checkpoint:
    """For a `sharded` run the tensors stay on the disk, and each process later takes its own part."""
    if not file.is_file():
        raise UserError(f"there is no file {file}. Name one of a run's checkpoints, such as out/mine/best.pt.")
    saved = read_checkpoint(file, mapped=sharded)
    if "progress" not in saved:
        raise UserError(f"{file} holds a model but not the state of a run. Start from it with --init_from.")
    if sharded:
        del saved["optimizer"]
    return saved


def newest(folder: UsedFolder, sharded: bool) -> Checkpoint | None:
    """The furthest intact checkpoint, if the folder has any."""
    steps, damage = {}, []
    for file in checkpoints_in(folder.path):
        try:
            steps[file] = read_checkpoint(file, peek=True)["step"]
        except DamagedCheckpoint as error:
            damage.append(str(error))
    for file in sorted(steps, key=lambda file: -steps[file]):
        try:
            saved = read(file, sharded)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        if damage or file.name != "latest.pt":
            note("; ".join([*damage, f"using {file}, from step {saved['step']}, the newest intact checkpoint"]))
        return saved
    if damage:
        way_out = "Restore it, or start again with --overwrite" if folder.has_config() else "Choose another --out_dir"
        raise UserError(f"{damage[0]}, and no other is intact. {way_out}.")
    return None


def has_yet_to_go_back(name: str, folder: UsedFolder, is_restart: bool) -> bool:
    """False if --resume_from has had its effect, and the command only continues what it began."""
    file, branch = Path(name).expanduser().absolute(), folder.path / BRANCH_FILE
    if file.parent.resolve() == folder.path.resolve():
        if is_restart:
            note("warning: this is a restart, so --resume_from is taken as done, and the run goes on from its latest")
        return not is_restart
    if not checkpoints_in(folder.path):
        return True
    if not (branch.is_file() and branch.read_text("utf-8") == str(file.resolve())):
        raise UserError(f"{folder.path} holds another run. Branch from {name} into a new --out_dir.")
    return False


def model_to_fine_tune(name: str, folder: UsedFolder) -> Checkpoint:
    path = Path(name).expanduser().resolve()
    if folder.path.resolve() == (path.parent if path.is_file() else path):
        raise UserError(f"fine-tuning into {folder.path} would replace {name}. Choose another --out_dir.")
    return {key: part for key, part in open_checkpoint(name).items() if key not in ("optimizer", "shards")}


def stored_progress(saved: Checkpoint, mix: object, goes_back: bool, folder: UsedFolder) -> Progress:
    progress = Progress(**saved["progress"])
    if saved["data"]["mix"] != mix:
        forget_best(progress, folder, "val_loss now weighs the sources differently")
    elif goes_back and not folder.world.on_main(lambda: file_of_best(saved)):
        forget_best(progress, folder, f"the weights of step {progress.best_step} are no longer stored")
    return progress


def forget_best(progress: Progress, folder: UsedFolder, reason: str) -> None:
    if progress.best_step >= 0:
        note(f"{reason}, so the best val_loss and the patience are counted afresh")
        progress.best_loss, progress.best_step, progress.evaluations_since_best = math.inf, -1, 0
        folder.best_is_stale = True


def has_nothing_to_do(progress: Progress, cfg: Ending, folder: UsedFolder) -> bool:
    finished = progress.is_finished(cfg)
    if cfg.dry_run or progress.evaluation_is_due(cfg) or not (finished or 0 < cfg.stop_after <= progress.step):
        return False
    note(f"the run in {folder.path} {'is finished' if finished else 'already stands'} at step {progress.step}")
    folder.close(finished)
    return True


def describe_resumption(progress: Progress, folder: UsedFolder, rate: float, warming_up: bool) -> None:
    action = "without --dry_run, this would continue" if folder.is_dry_run else "resuming: continuing"
    note(f"{action} the run in {folder.path} from step {progress.step}")
    before = progress.record.get("lr", 0)
    if rate > 2 * before > 0 and not warming_up:
        note(
            f"warning: the learning rate jumps from {before:.2g} to {rate:.2g}, so the loss will rise at first. "
            f"To extend a run at its last rate, add --lr_decay_iters={progress.step}."
        )


def restore_optimizer(
    saved: Checkpoint, optimizer: Optimizer, scaler: GradScaler, settings: Values, world: World
) -> None:
    """Only the moments: rates, betas and decay are the present settings'. Another optimizer starts afresh."""
    state = saved.pop("optimizer", {})
    if saved["scaler"]:
        scaler.load_state_dict(saved["scaler"])
    if any(saved["settings"][key] != settings[key] for key in ("optimizer", "optimizer_args")):
        return
    if world.size > 1 and settings["fsdp"]:
        from parts.sharding import read_optimizer_state

        state = read_optimizer_state(saved, optimizer)
    elif world.size > 1:
        from parts.training.distributed import share_optimizer_state

        state = share_optimizer_state(state, world)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
