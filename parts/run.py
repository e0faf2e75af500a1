"""A run and its folder: which checkpoint it starts from, and saving so that a kill at any moment loses nothing.

latest.pt says where a run stands, and it is always replaced in one step. To overwrite a run or go back in it, the old
checkpoints are first linked into set_aside/N, then the new latest.pt is saved, and only then are the old names removed.
Only rank 0 touches the folder, so other machines need not share it.
"""

import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import torch

from configurator import Values, marked
from model import Amount, Count, Free, Shape, Transformer
from parts import code_record, folder
from parts.batches import Data
from parts.checkpoint import FORMAT, check_probe, model_of, open_checkpoint, read_checkpoint, training_data_of
from parts.distributed import World
from parts.errors import DamagedCheckpoint, UserError, note
from parts.files import Checkpoint, lock_folder, replacing
from parts.progress import Clock, Progress, StopRequest
from parts.scoring import validation_fingerprint

_T = TypeVar("_T")
Once = Annotated[_T, "once"]  # This kind of setting belongs to one command, so checkpoints do not store it.
_CONFIG_HEADER = "# This run's settings, resolved. Usable as a config file."


@dataclass
class RunSettings:
    # Starting, saving and stopping
    out_dir: Free[str] = "out/stdlib"  # the folder for checkpoints and metrics
    init_from: Shape[str] = "scratch"  # or a model to fine-tune: a run, a .pt file, or a Hugging Face name or folder
    resume: Once[bool] = False  # continue with changed settings; those that are not given come from the checkpoint
    resume_from: Once[str] = ""  # go back to this checkpoint of a run; with another out_dir, branch from it
    overwrite: Once[bool] = False  # replace the run in out_dir; it stays in set_aside/ until the new one has finished
    allow_changed_model: Once[bool] = False  # load weights even though this code computes different logits from them
    save_interval: Free[Count] = 0  # steps between extra saves of latest.pt; every evaluation saves it too
    keep_last: Free[Count] = 0  # also keep this many of the latest checkpoints, as recent_STEP.pt
    snapshot_interval: Free[Count] = 0  # steps between checkpoints that are never deleted, as snapshot_STEP.pt
    stop_after: Once[Count] = 0  # save and exit at this step, without changing the schedule
    max_minutes: Once[Amount] = 0.0  # save and exit after this long
    dry_run: Once[bool] = False  # print the memory and the time that the run needs, and write nothing


class Run:
    def __init__(self, cfg: RunSettings, world: World) -> None:
        """Find the checkpoint to start from. Nothing in the folder changes before `begin`."""
        self.cfg = cfg
        self.world = world
        self.path = Path(cfg.out_dir).expanduser()
        self.clock = Clock()
        self.stop = StopRequest(cfg.max_minutes)
        self._lock: ExitStack | None = None
        code_record.imported_sources()  # Read them now, before anyone edits them for the next experiment.

        # Only rank 0 has the weights and the optimizer state of these.
        self.saved: Checkpoint | None = None  # the checkpoint that is resumed
        self.base: Checkpoint | None = None  # or the model that a new fine-tune starts from
        self.interrupted: Checkpoint | None = None  # an unfinished run that this very command may have started

        # Whether the command replaces the folder's history, as --overwrite and --resume_from do.
        self._starts_over = world.on_main(self._look_at_folder)
        if self._starts_over:
            self.interrupted = self._share(self._find_interrupted)
        self._open()

    # Choosing where to start.

    def continue_interrupted(self) -> None:
        """The command is the one that started the unfinished run, so it continues that run."""
        self._starts_over = False
        self.interrupted = None
        self._open()

    def forget_best(self, reason: str) -> None:
        """The best val_loss so far can no longer be compared with new ones, so `begin` sets best.pt aside."""
        if self.progress.best_step < 0:
            return
        note(f"{reason}, so the best val_loss and the patience are reset")
        self.progress.best_loss = math.inf
        self.progress.best_step = -1
        self.progress.evaluations_since_best = 0
        self._starts_over = True

    def _look_at_folder(self) -> bool:
        """Lock a folder that holds a run, and return whether the command starts over."""
        is_used = bool(folder.checkpoints_in(self.path))
        if is_used and not self.cfg.dry_run:
            self._take_lock()
        if not is_used or not self.cfg.resume_from:
            return bool(self.cfg.resume_from) or (is_used and self.cfg.overwrite)

        file = Path(self.cfg.resume_from).expanduser()
        goes_back = file.parent.resolve() == self.path.resolve()
        if self._began_from(file) and not (goes_back and file.is_file()):
            return False  # The same command made this branch, or went back to a file that --keep_last has deleted.
        if not goes_back:
            raise UserError(f"{self.path} holds another run. Branch from {file} into a new --out_dir.")
        return True

    def _began_from(self, file: Path) -> bool:
        marker = self.path / "branched_from"
        return marker.is_file() and marker.read_text("utf-8") == str(file.resolve())

    def _find_interrupted(self) -> Checkpoint | None:
        """The folder's run, if it is unfinished and has today's code. parts/settings.py compares all the rest."""
        records = code_record.code_records(self.path)
        if (self.path / "finished").exists() or not records or code_record.edited_files(records[-1]):
            return None
        if self.cfg.resume_from and not self._began_from(Path(self.cfg.resume_from).expanduser()):
            return None
        try:
            saved = self._find_latest()
        except UserError:  # A run without an intact checkpoint cannot be continued.
            return None
        return saved and {key: part for key, part in saved.items() if key not in ("model", "optimizer")}

    def _open(self) -> None:
        if not self._starts_over:
            self.saved = self._share(self._find_latest)
        elif self.cfg.resume_from:
            self.saved = self._share(lambda: _read_state(Path(self.cfg.resume_from).expanduser()))
        if self.cfg.resume and not self.saved:
            raise UserError(f"{self.path} has no checkpoint to resume. Check --out_dir, or drop --resume.")

        self.base = None
        if self.cfg.init_from != "scratch" and not self.saved:
            self.base = self._share(self._read_base)
        elif self.cfg.init_from != "scratch" and not self.cfg.resume:
            self.world.on_main(self._refuse_changed_base)

        saved = self.saved or {}
        self.progress = Progress(**saved.get("progress", {}))
        self.chosen: set[str] = set(saved.get("chosen", ()))  # settings that a budget or parts/recipe.py chose
        self.source = (self.base or saved).get("source")  # the name and the checksum of a fine-tune's base model
        self._replaces = saved.get("replaces")  # the number of the set_aside folder to delete, and its mtime
        self._saved_step = saved.get("step", -1)
        if self.saved and self._starts_over and not self.world.on_main(self._find_best):
            self.forget_best(f"the weights of step {self.progress.best_step} are no longer stored")

    def _share(self, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """Read a checkpoint on rank 0, and give the other ranks everything but the weights and the optimizer state."""
        large: Checkpoint = {}

        def read_small_parts() -> Checkpoint | None:
            saved = read()
            if saved is None:
                return None
            large.update({key: saved.pop(key) for key in ("model", "optimizer") if key in saved})
            return saved

        small = self.world.on_main(read_small_parts)
        return None if small is None else small | large

    def _find_latest(self) -> Checkpoint | None:
        """latest.pt, or if that is damaged or missing, the intact checkpoint with the highest step."""
        files = folder.checkpoints_in(self.path)
        files.sort(key=lambda file: (file.name != "latest.pt", -folder.step_of(file)))
        problems = []
        for file in files:
            try:
                saved = _read_state(file)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            if file.name != "latest.pt":
                note("; ".join([*problems, f"using {file}, from step {saved['step']}, the newest intact checkpoint"]))
            return saved
        if problems and self._has_our_config():
            raise UserError(f"{problems[0]}, and no other is intact. Restore it, or start again with --overwrite.")
        if problems:
            raise UserError(f"{problems[0]}, and no other is intact. Choose another --out_dir.")
        return None

    def _find_best(self) -> Path | None:
        """The file that held the best weights when the resumed checkpoint was written, if it still exists."""
        assert self.saved
        if self.progress.best_step == self.progress.step:
            return self.saved["file"]
        best = (self.progress.best_step, self.progress.best_loss)
        for file in folder.checkpoints_in(self.saved["file"].parent):
            other = folder.peek(file)
            if other and (other["step"], other["progress"]["best_loss"]) == best:
                return file
        return None

    def _read_base(self) -> Checkpoint:
        name = self.cfg.init_from
        path = Path(name).expanduser().resolve()
        if self.path.resolve() == (path.parent if path.is_file() else path):
            raise UserError(f"fine-tuning into {self.path} would replace {name}. Choose another --out_dir.")
        base = open_checkpoint(name)
        base.pop("optimizer", None)
        # The base may be a fine-tune itself. Its datasets are kept, so that evaluate.py can recognise their text.
        earlier = base.get("source") or {}
        source = {"name": earlier.get("name", name), "checksum": _checksum(base["model"])}
        return base | {"source": source | {"trained_on": training_data_of(base)}}

    def _refuse_changed_base(self) -> None:
        assert self.saved
        name = self.cfg.init_from
        stored_checksum = (self.saved["source"] or {}).get("checksum")
        if not stored_checksum or not Path(name).expanduser().exists():
            return
        try:
            weights = open_checkpoint(name)["model"]
        except UserError:  # The run does not need its base any more.
            return
        if _checksum(weights) != stored_checksum:
            raise UserError(
                f"the base model, {name}, has changed since the run in {self.path} began from it. To tune the new "
                "one, choose another --out_dir or add --overwrite. To continue the run as it is, add --resume."
            )

    def check_model_is_unchanged(self, model: Transformer) -> None:
        """With the resumed weights, the model must compute what it computed when they were saved."""
        assert self.saved
        if not check_probe(model, self.saved, self.cfg.allow_changed_model):
            self.forget_best("the model has changed")

    def has_nothing_to_do(self, cfg: RunSettings, is_finished: bool) -> bool:
        """Whether the run is already where the command wants it. If so, this says so, and no file changes."""
        if not self.saved or self._starts_over:
            return False
        step = self.progress.step
        if is_finished and self.world.on_main((self.path / "finished").exists):
            message = f"the run in {self.path} is finished at step {step}"
        elif not is_finished and 0 < cfg.stop_after <= step:
            message = f"the run in {self.path} is already at step {step}"
        else:
            return False
        if edited := self.world.on_main(self._check_edited_code):
            message += (
                f". Its result is the old code's, because these files have been edited since: {', '.join(edited)}. "
                "To train with the new code, choose another --out_dir or add --overwrite"
            )
        note(message)
        return True

    def _check_edited_code(self) -> list[str]:
        """The files that have been edited since the run last trained. An edit that changes the model is refused."""
        assert self.saved
        records = code_record.code_records(self.path)
        edited = code_record.edited_files(records[-1]) if records else []
        if edited:
            model_of(self.saved, self.cfg.allow_changed_model)
        return edited

    # Preparing the folder.

    @contextmanager
    def begin(self, cfg: RunSettings, data: Data, checkpoint: Callable[[], Checkpoint]) -> Iterator[None]:
        """Make the folder ready for the next step. The command has passed all its checks by now."""
        self.cfg = cfg
        self._fingerprints = {
            "tokenizer": data.tokenizer.fingerprint,
            "validation": validation_fingerprint(data, self.progress.eval_rows),
        }
        self.stop.listen()
        self.world.on_main(self._claim_folder)
        try:
            if self._starts_over:
                self.world.on_main(self._keep_old_history)
                self.save(checkpoint())
            self.world.on_main(self._tidy_folder)
            yield
        finally:
            if self.world.rank == 0 and self._replaced_folder():
                note(f"the run that this one replaces is kept in {self._replaced_folder()}")

    def _take_lock(self) -> None:
        self._lock = ExitStack()
        self._lock.enter_context(lock_folder(self.path))

    def _has_our_config(self) -> bool:
        config = self.path / "config.py"
        return config.is_file() and config.read_bytes().startswith(_CONFIG_HEADER.encode())

    def _claim_folder(self) -> None:
        if not self._lock:
            self._take_lock()
            if folder.checkpoints_in(self.path):
                raise UserError(f"another run has just saved to {self.path}. Choose another --out_dir.")

        # Never replace the files of another program.
        checkpoints = folder.checkpoints_in(self.path)
        unreadable = [file for file in checkpoints if not folder.peek(file)]
        if not self._has_our_config():
            in_the_way = [self.path / "config.py"]
            if unreadable == checkpoints:  # No run of ours has saved here.
                in_the_way += [*unreadable, self.path / "metrics.jsonl", self.path / "finished"]
            for path in in_the_way:
                if path.exists() and path.stat().st_size:
                    raise UserError(
                        f"{path} was not written by train.py, which would replace it. Choose another --out_dir."
                    )

        self._move_aside(unreadable, "damaged, or not wrenlm's")
        (self.path / "finished").unlink(missing_ok=True)
        for partial_file in self.path.glob("*.pt.tmp"):
            if folder.CHECKPOINT_NAME.fullmatch(partial_file.stem):
                partial_file.unlink()
        if not self.saved and not self._starts_over:
            self._write_config(stored_settings(self.cfg))

    def _keep_old_history(self) -> None:
        """Before the new latest.pt is saved: link what it displaces into set_aside/N, and bring in what it needs."""
        old = folder.checkpoints_in(self.path)
        displaced = [file for file in old if file.name in ("latest.pt", "best.pt") or self._is_not_earlier(file)]
        if displaced:
            aside = folder.copy_aside(displaced)
            note(f"moved {', '.join(file.name for file in displaced)} to {aside}")
            if not self.saved:  # --overwrite
                for name in ("tensorboard", "wandb_id", "branched_from"):
                    if (self.path / name).exists():
                        os.replace(self.path / name, aside / name)
                self._replaces = [int(aside.name), aside.stat().st_mtime_ns]

        if self.saved and self.cfg.resume_from:
            file = self.saved["file"]
            if not old:  # A branch gets the log and the code of its trunk.
                folder.copy_history(file.parent, self.path)
            if 0 <= self.progress.best_step < self.progress.step and (best := self._find_best()):
                folder.link_checkpoint(best, self.path / "best.pt")
            with replacing(self.path / "branched_from") as marker:
                marker.write(str(Path(self.cfg.resume_from).expanduser().resolve()).encode())

    def _is_not_earlier(self, file: Path) -> bool:
        return folder.step_of(file) >= self.progress.step

    def _tidy_folder(self) -> None:
        """Make the folder agree with the step that the run starts from, whatever a kill has left half done."""
        step = self.progress.step
        later = [file for file in folder.checkpoints_in(self.path) if folder.step_of(file) > step]
        self._retire(later, f"the run continues from step {step}")
        if self.saved and not self._starts_over:
            for name in self._names_due():
                if folder.step_of(self.path / name) != step:
                    folder.link_checkpoint(self.saved["file"], self.path / name)
        best = self.path / "best.pt"
        if best.exists() and folder.step_of(best) != self.progress.best_step:
            self._retire([best], "it is not this run's best")
        folder.remove_unused_shards(self.path)

        if not self.saved:
            (self.path / "wandb_id").unlink(missing_ok=True)
        folder.cut_log(self.path / "metrics.jsonl", step)
        code_record.record_code(self.path, step)

    def _retire(self, files: list[Path], reason: str) -> None:
        if not self._starts_over:
            return self._move_aside(files, reason)
        for file in files:  # _keep_old_history has linked them into set_aside already.
            file.unlink()

    def _move_aside(self, files: list[Path], reason: str) -> None:
        if files:
            aside = folder.copy_aside(files)
            for file in files:
                file.unlink()
            note(f"moved {', '.join(file.name for file in files)} to {aside}: {reason}")

    # Saving.

    def save_is_due(self, is_last_step: bool) -> bool:
        """Whether to save at this step, even without an evaluation."""
        if self.progress.step == self._saved_step:
            return False
        intervals = (self.cfg.save_interval, self.cfg.snapshot_interval)
        return is_last_step or any(self.progress.every(interval) for interval in intervals)

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint once, as latest.pt, and link it to the other names that are due."""
        checkpoint["format"] = FORMAT
        checkpoint["source"] = self.source
        checkpoint["chosen"] = sorted(self.chosen)
        checkpoint["replaces"] = self._replaces
        if checkpoint["settings"]["fsdp"] and self.world.is_distributed:
            from extras.fsdp import save_shards

            checkpoint = save_shards(checkpoint, self.path, self.world)
        self.world.on_main(lambda: self._write(checkpoint))
        self._saved_step = self.progress.step

    def finish(self) -> None:
        """Mark the run as finished. If it has learnt something, delete the run that --overwrite set aside."""
        if self.world.rank > 0:
            return
        guessing_loss = math.log(vars(self.cfg)["vocab_size"])
        has_learnt = self.progress.best_step > 0 and self.progress.best_loss < guessing_loss
        replaced = self._replaced_folder()
        if replaced and has_learnt:
            shutil.rmtree(replaced)
            with suppress(OSError):  # It may hold other runs.
                replaced.parent.rmdir()
        (self.path / "finished").touch()

    def _replaced_folder(self) -> Path | None:
        """Where --overwrite put the old run. If someone has written to that folder since, it is theirs."""
        if not self._replaces:
            return None
        number, modified = self._replaces
        path = self.path / "set_aside" / str(int(number))
        return path if path.is_dir() and path.stat().st_mtime_ns == modified else None

    def _names_due(self) -> list[str]:
        progress = self.progress
        names = ["latest.pt"]
        if progress.best_step == progress.step:
            names.append("best.pt")
        if progress.every(self.cfg.snapshot_interval):
            names.append(f"snapshot_{progress.step:08d}.pt")
        if self.cfg.keep_last:
            names.append(f"recent_{progress.step:08d}.pt")
        return names

    def _write(self, checkpoint: Checkpoint) -> None:
        latest = self.path / "latest.pt"
        with replacing(latest) as file:
            torch.save(_storable(checkpoint, {}), file)
        for name in self._names_due()[1:]:
            folder.link_checkpoint(latest, self.path / name)
        self._write_config(checkpoint["settings"])

        if self.cfg.keep_last:
            newest = f"recent_{self.progress.step:08d}.pt"
            recent = [file for file in folder.checkpoints_in(self.path) if "recent_" < file.name <= newest]
            for old in recent[self.cfg.keep_last :]:
                old.unlink()
        code_record.record_late_imports(self.path)
        folder.remove_unused_shards(self.path)

    def _write_config(self, settings: Values) -> None:
        # plot.py reads the comments, to tell which runs can be compared.
        not_given = sorted({*self.chosen, *vars(self.cfg)["auto_settings"]})
        lines = [_CONFIG_HEADER, *(f"# {name}: {value}" for name, value in self._fingerprints.items())]
        lines.append(f"# not given: {' '.join(not_given)}")
        lines += [f"{key} = {value!r}" for key, value in settings.items()]
        with replacing(self.path / "config.py") as file:
            file.write("".join(f"{line}\n" for line in lines).encode())


def stored_settings(cfg: RunSettings) -> Values:
    """All settings but those marked Once."""
    once = marked(type(cfg), "once")
    return {key: value for key, value in asdict(cfg).items() if key not in once}


def _read_state(file: Path) -> Checkpoint:
    """Read a checkpoint that a run can resume from."""
    if not file.is_file():
        raise UserError(f"there is no file {file}. Name one of a run's checkpoints, such as out/mine/best.pt.")
    saved = read_checkpoint(file)
    if "progress" not in saved:
        raise UserError(f"{file} holds a model but not the state of a run. Start from it with --init_from.")
    return saved


def _checksum(weights: dict[str, torch.Tensor]) -> int:
    total = 0
    for name in sorted(weights):
        total = zlib.crc32(weights[name].float().contiguous().numpy().data, total)
    return total


def _storable(value: object, on_cpu: dict[tuple, torch.Tensor]) -> object:
    """`value` as plain containers, numbers and CPU tensors, which torch.load can open without running code."""
    if isinstance(value, dict):
        return {key: _storable(item, on_cpu) for key, item in value.items() if not callable(item)}
    if isinstance(value, list):
        return [_storable(item, on_cpu) for item in value]
    if isinstance(value, tuple):
        return tuple(_storable(item, on_cpu) for item in value)
    if isinstance(value, torch.Tensor):
        # Tied weights are one tensor under two names, and must stay one on the CPU.
        identity = (value.data_ptr(), value.shape, value.stride())
        if identity not in on_cpu:
            on_cpu[identity] = value.cpu()
        return on_cpu[identity]
    if hasattr(value, "tolist"):  # one of numpy's numbers or arrays
        return value.tolist()
    return value
