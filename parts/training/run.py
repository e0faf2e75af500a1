"""A run: the checkpoint that it starts from, its saves, and taking the place of what was there.

A run that replaces another, goes back or branches is first written to a folder within. Nothing else is touched until
that holds a whole checkpoint with the new settings. Only rank 0 uses the folder, so other machines need not share it.
"""

import copy
import json
import math
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from configurator import Values, marked
from parts.assembly import variant_names
from parts.checkpoint import FORMAT, DamagedCheckpoint, open_checkpoint, read_checkpoint
from parts.distributed import World, launch_names
from parts.errors import UserError, note
from parts.files import Checkpoint, link, lock_folder, replacing
from parts.training import folder
from parts.training.progress import Clock, Progress, StopRequest
from parts.training.sharding import save_shards

if TYPE_CHECKING:
    from train import Settings

_CONFIG_HEADER = "# This run's settings, resolved. Usable as a config file."
_COPY_LIMIT = 2**28  # bytes. On a CPU a larger save is not worth a second copy in memory, so training waits for it


class Run(AbstractContextManager):
    def __init__(self, cfg: "Settings", world: World) -> None:
        """Looks, and writes nothing new. Of `cfg` it reads only where to start."""
        self.world, self.clock, self.stop = world, Clock(), StopRequest(cfg.max_minutes)
        self.path = Path(cfg.out_dir).expanduser()
        self._lock, self._is_locked = ExitStack(), False
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._best_is_stale = False
        self.is_trial = False  # a budget's, of a model that it might choose
        self.origin: Checkpoint | None = None  # whose weights the run begins with; only rank 0 has its tensors
        outline, self.resumes, self.is_staged = world.on_main(lambda: self._look(cfg))
        self.origin = self.origin or outline
        self.source = self.origin["source"] if self.origin else None  # of a fine-tune: the base's name and checksum
        self.progress = Progress(**self.stored["progress"]) if self.stored else Progress()
        self._saved_step = self.progress.step if self.resumes and not self.is_staged else -1
        if self.goes_back and not world.on_main(self._file_of_best):
            self.forget_best(f"the weights of step {self.progress.best_step} are no longer stored")

    @property
    def stored(self) -> Checkpoint | None:
        """The origin, if it is the run's own checkpoint and not a model to fine-tune."""
        return self.origin if self.resumes else None

    @property
    def goes_back(self) -> bool:
        return self.resumes and self.is_staged

    @property
    def current(self) -> Path:
        """Where the run's files go for now."""
        return self.path / folder.STAGING if self.is_staged else self.path

    def for_trial(self) -> "Run":
        trial = copy.copy(self)
        trial.origin, trial.progress, trial.is_trial = None, Progress(), True
        return trial

    def forget_best(self, reason: str) -> None:
        if self.progress.best_step >= 0:
            note(f"{reason}, so the best val_loss and the patience are counted afresh")
            self.progress.best_loss, self.progress.best_step, self.progress.evaluations_since_best = math.inf, -1, 0
            self._best_is_stale = True

    # Where to start.

    def _look(self, cfg: "Settings") -> tuple[Checkpoint | None, bool, bool]:
        """The origin without its tensors, whether it is the run's own, and whether the run must be staged."""
        if (folder.checkpoints_in(self.path) or any(self.path.glob(f"{folder.STAGING}*"))) and not cfg.dry_run:
            self._claim()
            folder.take_over(self.path)  # if a kill came half way
        is_staged = bool(cfg.resume_from)
        if (cfg.overwrite or cfg.resume_from) and folder.checkpoints_in(self.path):
            is_staged = not self._only_continues(cfg)
        if is_staged:
            self.origin = _read_state(Path(cfg.resume_from).expanduser()) if cfg.resume_from else None
        else:
            self.origin = self._newest()
        resumes = self.origin is not None
        if cfg.resume and not resumes:
            raise UserError(f"{self.path} has no checkpoint to resume. Check --out_dir, or drop --resume.")
        if cfg.init_from != "scratch" and not self.origin:
            self.origin = self._base(cfg.init_from)
        elif cfg.init_from != "scratch" and not cfg.resume:
            self._refuse_changed_base(cfg.init_from)
        outline = self.origin and {key: part for key, part in self.origin.items() if key not in ("model", "optimizer")}
        return outline, resumes, is_staged

    def _only_continues(self, cfg: "Settings") -> bool:
        """Whether this very command began the run in the folder, so --overwrite or --resume_from has had its effect."""
        file, branch = Path(cfg.resume_from).expanduser().absolute(), self.path / folder.BRANCH
        if cfg.resume_from and file.parent.resolve() != self.path.resolve():
            if branch.is_file() and branch.read_text("utf-8") == str(file.resolve()):
                return True
            raise UserError(f"{self.path} holds another run. Branch from {cfg.resume_from} into a new --out_dir.")
        launch = self.path / folder.LAUNCH
        return launch.is_file() and bool(launch_names(earlier=True) & set(launch.read_text().splitlines()))

    def _newest(self) -> Checkpoint | None:
        """The furthest intact checkpoint, if the folder has any."""
        steps = {
            file: saved["step"] if (saved := folder.peek(file)) else math.inf
            for file in folder.checkpoints_in(self.path)
        }
        damage = []
        for file in sorted(steps, key=lambda file: -steps[file]):
            try:
                saved = _read_state(file)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                continue
            if damage or file.name != "latest.pt":
                note("; ".join([*damage, f"using {file}, from step {saved['step']}, the newest intact checkpoint"]))
            return saved
        if damage:
            way_out = (
                "Restore it, or start again with --overwrite" if self._has_config() else "Choose another --out_dir"
            )
            raise UserError(f"{damage[0]}, and no other is intact. {way_out}.")
        return None

    def _base(self, name: str) -> Checkpoint:
        path = Path(name).expanduser().resolve()
        if self.path.resolve() == (path.parent if path.is_file() else path):
            raise UserError(f"fine-tuning into {self.path} would replace {name}. Choose another --out_dir.")
        base = open_checkpoint(name)
        base.pop("optimizer", None)
        first_name = (base.get("source") or {"name": name})["name"]
        return base | {"source": {"name": first_name, "checksum": _checksum(base["model"])}}

    def _refuse_changed_base(self, name: str) -> None:
        began_with = now = (self.origin and self.origin["source"] or {}).get("checksum")
        if began_with and Path(name).expanduser().exists():
            with suppress(UserError):  # the run no longer needs it
                now = _checksum(open_checkpoint(name)["model"])
        if now != began_with:
            raise UserError(
                f"the base, {name}, has changed since the run in {self.path} began from it. To tune the new one, "
                "choose another --out_dir or add --overwrite. --resume goes on with the run as it is."
            )

    def _file_of_best(self) -> Path | None:
        """The checkpoint that was the run's best when the origin was written, if it is still there."""
        assert self.origin
        best = self.progress.best_step, self.progress.best_loss
        if self.progress.best_step == self.progress.step:
            return self.origin["file"]
        others = {file: folder.peek(file) for file in folder.checkpoints_in(self.origin["file"].parent)}
        return next((f for f, s in others.items() if s and (s["step"], s["progress"]["best_loss"]) == best), None)

    # Beginning.

    def is_over(self, cfg: "Settings") -> bool:
        return self.progress.is_finished(cfg) or 0 < cfg.stop_after <= self.progress.step or self.stop.is_agreed

    def has_nothing_to_do(self, cfg: "Settings") -> bool:
        """If so, it says so, and no file changes."""
        is_saved = self.stored and self.stored["file"].name == "latest.pt" and not self.is_staged
        if not is_saved or not self.is_over(cfg) or self.progress.evaluation_is_due(cfg):
            return False
        how = "is finished" if self.progress.is_finished(cfg) else "already stands"
        note(f"the run in {self.path} {how} at step {self.progress.step}")
        self.close(cfg)
        return True

    def begin(self, cfg: "Settings", tokenizer_fingerprint: str) -> "Run":
        """Nothing is written before this, and in a dry run nothing after it either."""
        self._header = f"{_CONFIG_HEADER}\n# tokenizer: {tokenizer_fingerprint}\n"
        if self.resumes:
            action = "without --dry_run, this would continue" if cfg.dry_run else "resuming: continuing"
            note(f"{action} the run in {self.path} from step {self.progress.step}")
        if not cfg.dry_run:
            self.stop.listen()
            launch = set().union(*self.world.gather(launch_names()))  # a restart may make any machine rank 0
            self.world.on_main(lambda: self._begin(cfg, launch))
        return self

    def _begin(self, cfg: "Settings", launch: set[str]) -> None:
        if not self._is_locked:
            self._claim()
            if folder.checkpoints_in(self.path):
                raise UserError(f"another run has just saved to {self.path}. Choose another --out_dir.")
        unreadable = [file for file in folder.checkpoints_in(self.path) if not folder.peek(file)]
        self._refuse_to_replace_strangers(unreadable)
        shutil.rmtree(self.path / folder.STAGING, ignore_errors=True)  # of an attempt that never took over
        self.current.mkdir(exist_ok=True)
        if not self.is_staged:
            (self.path / "finished").unlink(missing_ok=True)
            folder.set_aside(unreadable, "damaged, or not wrenlm's")
        for leftover in self.path.glob("*.pt.tmp"):
            if folder.CHECKPOINT_NAME.fullmatch(leftover.stem):
                leftover.unlink()
        if not self.stored:
            self._write_config(stored_settings(cfg))
            (self.current / "wandb_id").unlink(missing_ok=True)
        elif self.goes_back:
            self._bring_along(self.stored["file"])
        elif self.stored["file"].name != "latest.pt":  # a kill came before the file had all its names
            for name in self._names(cfg):
                link(self.stored["file"], self.path / name)
        if launch:
            with replacing(self.current / folder.LAUNCH) as file:
                file.write("\n".join(launch).encode())
        folder.cut_log(self.current / "metrics.jsonl", self.progress.step)
        folder.record_code(self.current, self.progress.step, variant_names(cfg.variants))

    def _claim(self) -> None:
        self._lock.enter_context(lock_folder(self.path))
        self._is_locked = True

    def _has_config(self) -> bool:
        config = self.path / "config.py"
        return config.is_file() and config.read_bytes().startswith(_CONFIG_HEADER.encode())

    def _refuse_to_replace_strangers(self, unreadable: list[Path]) -> None:
        in_the_way = [self.path / "config.py"]
        if unreadable == folder.checkpoints_in(self.path):  # no run has saved here
            in_the_way += [*unreadable, self.path / "metrics.jsonl", self.path / "finished"]
        for path in [] if self._has_config() else in_the_way:
            if path.exists() and path.stat().st_size:
                raise UserError(f"{path} is not a run's, and a run would replace it. Choose another --out_dir.")

    def _bring_along(self, file: Path) -> None:
        """The history of the checkpoint that the run goes back to, or branches from."""
        folder.copy_records(file.parent, self.current, up_to=self.progress.step)
        if self.progress.best_step not in (-1, self.progress.step) and (best := self._file_of_best()):
            folder.link_shards(best, self.current)
            link(best, self.current / "best.pt")
        if file.parent.resolve() != self.path.resolve():
            (self.current / folder.BRANCH).write_text(str(file.resolve()), "utf-8")
        for kept in (self.path / folder.BRANCH, self.path / "wandb_id"):
            if kept.is_file() and folder.checkpoints_in(self.path):
                shutil.copy(kept, self.current)

    # Saving.

    def save_is_due(self, cfg: "Settings") -> bool:
        """Apart from the save that follows each evaluation."""
        is_time = self.progress.every(cfg.save_interval) or self.progress.every(cfg.snapshot_interval)
        return self.progress.step != self._saved_step and (is_time or self.goes_back or self.is_over(cfg))

    def save(self, cfg: "Settings", checkpoint: Checkpoint) -> None:
        """Write the checkpoint once, in the background, and give the file each name that is due."""
        if cfg.fsdp and self.world.is_group:
            checkpoint = save_shards(checkpoint, self.current, self.world)
        self.world.on_main(lambda: self._start_saving(cfg, {"format": FORMAT} | checkpoint))
        self._saved_step = self.progress.step
        if self.is_staged and (self.progress.step > 0 or self.goes_back or self.is_over(cfg)):  # a base proves nothing
            self.world.on_main(lambda: self._replace_the_old_run(cfg))
            self.is_staged = False

    @property
    def save_failed(self) -> bool:
        """The next `save` or `close` raises the reason."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def close(self, cfg: "Settings") -> bool:
        """Wait for the last save. Returns whether the run is finished, and leaves the mark if so."""
        finished = self.progress.is_finished(cfg) and self.progress.step == self._saved_step
        finished = finished and not self.progress.evaluation_is_due(cfg)
        self.world.on_main(self._wait)
        if finished and self.world.rank == 0 and not cfg.dry_run and not (self.path / "finished").exists():
            (self.path / "finished").touch()
        return finished

    def __exit__(self, *error: object) -> None:
        with suppress(UserError, OSError):  # whatever ended the run is the error to report
            self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _names(self, cfg: "Settings") -> list[str]:
        progress = self.progress
        due = {
            "best.pt": progress.best_step == progress.step,
            f"snapshot_{progress.step:08d}.pt": progress.every(cfg.snapshot_interval),
            f"recent_{progress.step:08d}.pt": cfg.keep_last > 0,
            "latest.pt": True,  # last, so that it vouches for the others
        }
        return [name for name, is_due in due.items() if is_due]

    def _start_saving(self, cfg: "Settings", checkpoint: Checkpoint) -> None:
        self._wait()
        is_small = 3 * sum(weight.nbytes for weight in checkpoint["model"].values()) < _COPY_LIMIT
        in_background = (is_small or self.world.device.type != "cpu") and "shards" not in checkpoint
        storable = {key: _storable(part, in_background, {}) for key, part in checkpoint.items()}
        self._saving = self._writer.submit(self._write, storable, self._names(cfg), cfg.keep_last)
        if not in_background:
            self._wait()

    def _write(self, checkpoint: Checkpoint, names: list[str], keep_last: int) -> None:
        place = self.current
        if self._best_is_stale and (place / "best.pt").exists():
            folder.set_aside([place / "best.pt"], "its val_loss no longer compares")
        self._best_is_stale = False
        self._write_config(checkpoint["settings"])
        with replacing(place / names[0]) as file:
            torch.save(checkpoint, file)
        for name in names[1:]:
            link(place / names[0], place / name)
        if keep_last:
            for old in [file for file in folder.checkpoints_in(place) if file.name.startswith("recent_")][keep_last:]:
                old.unlink()
        folder.remove_unused_shards(place)

    def _write_config(self, settings: Values) -> None:
        with replacing(self.current / "config.py") as file:
            file.write((self._header + "".join(f"{key} = {value!r}\n" for key, value in settings.items())).encode())

    def _replace_the_old_run(self, cfg: "Settings") -> None:
        """Its checkpoints are deleted only for a new run that has shown it learns. Otherwise they are set aside."""
        self._wait()
        has_learnt = self.progress.best_step > 0 and self.progress.best_loss < math.log(cfg.vocab_size)
        may_delete = has_learnt and not self.goes_back
        verdict = {}
        for file in folder.checkpoints_in(self.path):
            saved, is_renewed = folder.peek(file), file.name == "best.pt" or (self.current / file.name).exists()
            if not (self.goes_back and saved and saved["step"] <= self.progress.step and not is_renewed):
                verdict[file.name] = "delete" if saved and may_delete else "set aside"
        with replacing(self.current / folder.VERDICT) as written:
            written.write(json.dumps(verdict).encode())
        folder.take_over(self.path)


def stored_settings(cfg: "Settings") -> Values:
    once = marked(type(cfg), "once")
    return {key: value for key, value in asdict(cfg).items() if key not in once}


def _read_state(file: Path) -> Checkpoint:
    """Its large tensors stay on the disk until they are used."""
    if not file.is_file():
        raise UserError(f"there is no file {file}. Name one of a run's checkpoints, such as out/mine/best.pt.")
    saved = read_checkpoint(file, mapped=True)
    if "progress" not in saved:
        raise UserError(f"{file} holds a model but not the state of a run. Start from it with --init_from.")
    return saved


def _checksum(weights: dict[str, torch.Tensor]) -> int:
    total = 0
    for name in sorted(weights):
        total = zlib.crc32(weights[name].float().contiguous().numpy().data, total)
    return total


def _storable(value: object, copy: bool, done: dict[tuple, torch.Tensor]) -> object:
    """So that the file opens on any machine, without running code. Tied weights stay one tensor."""
    if isinstance(value, dict):
        return {key: _storable(item, copy, done) for key, item in value.items() if not callable(item)}
    if isinstance(value, list | tuple):
        items = [_storable(item, copy, done) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, torch.Tensor):
        return value.item() if hasattr(value, "item") else value  # numpy's numbers
    identity = (value.data_ptr(), value.shape, value.stride())
    if identity not in done:
        done[identity] = value.to("cpu", copy=copy)
    return done[identity]
