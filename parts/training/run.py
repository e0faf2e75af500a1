"""A run: what it starts from, where it stands, and saving it."""

import math
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import nn

from configurator import build, check
from parts.assembly import with_variant_settings
from parts.checkpoint import open_checkpoint
from parts.checkpoint_file import FORMAT, Checkpoint
from parts.data.opening import open_data
from parts.devices import choose_device
from parts.errors import UserError, note
from parts.processes import StopRequest, World
from parts.training.folder import Progress, RunFolder, is_restart
from parts.training.resolving import ONE_OFF, check_continuation, check_fine_tuning, inherited, read_command


class Run:
    """What a train.py command means: a new run, the one in out_dir continued, or another model fine-tuned."""

    def __init__(self, schema: type) -> None:
        self._launched, given = time.monotonic(), read_command(schema)
        asked = asdict(schema()) | given
        self.world, self.folder = World(choose_device(asked["device"])), RunFolder(asked["out_dir"])
        # Only rank 0 touches the folder, so other machines need not share it.
        overwrite = asked["overwrite"] and not is_restart()
        self._saved = saved = self.world.on_main(lambda: self.folder.newest(not asked["dry_run"], overwrite))
        if asked["resume"] and not saved:
            raise UserError(f"{self.folder.path} has no checkpoint to resume. Check --out_dir, or drop --resume.")
        origin = saved or self.world.on_main(lambda: self._model_to_fine_tune(asked["init_from"]))
        self._resolve(schema, given, origin)
        if saved:
            check_continuation(saved, self.settings, self.data, self.cfg.resume)
        elif origin:
            check_fine_tuning(origin, self.settings, self.data)
        self.progress = Progress(**saved["progress"]) if saved else Progress(self.cfg.eval_iters * self.cfg.batch_size)
        self.starting_weights = origin["model"] if origin else None
        self._step_on_disk = saved["step"] if saved and saved["fully_saved"] else None
        self._save_was_cut_short = bool(saved) and self._step_on_disk is None

    def _model_to_fine_tune(self, name: str) -> Checkpoint | None:
        if name == "scratch":
            return None
        path = Path(name).expanduser().resolve()
        if self.folder.path.resolve() == (path.parent if path.is_file() else path):
            raise UserError(f"fine-tuning into {self.folder.path} would replace {name}. Choose another --out_dir.")
        return {key: part for key, part in open_checkpoint(name).items() if key in ("model", "settings", "tokenizer")}

    def _resolve(self, schema: type, given: dict[str, Any], origin: Checkpoint | None) -> None:
        values = (inherited(origin, given) if origin else {}) | given
        schema = with_variant_settings(schema, values.get("variants", ""), given)
        defaults = {entry.name: entry.default for entry in fields(schema)}
        values = check(schema, {key: value for key, value in values.items() if key in given or key in defaults})
        self.data = open_data(build(schema, values), self.world, self._saved)
        # An imported model may have more rows than its tokenizer has ids.
        vocab_size = origin["settings"]["vocab_size"] if origin else self.data.tokenizer.vocab_size
        if values.get("vocab_size", vocab_size) != vocab_size:
            note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
        values |= {"vocab_size": vocab_size, "n_source": len(self.data.sources), "max_iters": self.data.total_steps}
        self.cfg: Any = build(schema, values)
        self.settings = {key: value for key, value in asdict(self.cfg).items() if key not in ONE_OFF}
        followed_before = set(self._saved["followed"]) - given.keys() if self._saved else set()
        self._followed = [key for key in defaults if values.get(key, defaults[key]) is None or key in followed_before]

    def describe(self, model: nn.Module, dtype: Any) -> None:
        cfg, parameters = self.cfg, sum(weight.numel() for weight in model.parameters())
        note(f"device: {self.world.device}, dtype: {str(dtype).removeprefix('torch.')}, processes: {self.world.size}")
        steps = f"{cfg.max_iters:,} steps of {self.data.rows_per_step * cfg.block_size:,} tokens"
        self.summary = "\n".join([f"{parameters:,} parameters, {steps}", *self.data.describe()])
        if not cfg.dry_run:  # where it is the result, and goes to standard output
            note(self.summary)
        if cfg.warmup_iters > cfg.max_iters:
            note(f"warmup_iters ({cfg.warmup_iters}) is above max_iters, so the rate never reaches its peak")
        if self._saved:
            note(f"resuming: continuing the run in {cfg.out_dir} from step {self.progress.step}")

    def begin(self, optimizer: Any, scaler: Any) -> None:
        """Restore a continued run's optimizer, take the folder and start the clock. Nothing is written before this."""
        if self._saved and all(self._saved["settings"][k] == self.settings[k] for k in ("optimizer", "optimizer_args")):
            # Only the moments: rates, betas and decay are the present settings'.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._saved["optimizer"]})
        if self._saved and self._saved["scaler"]:
            scaler.load_state_dict(self._saved["scaler"])
        self.stop_request = StopRequest(self._launched + 60 * (self.cfg.max_minutes or math.inf))
        if not self.cfg.dry_run:
            self.world.on_main(lambda: self.folder.begin(self.progress.step if self._saved else None, self.settings))
        self._saved = self.starting_weights = None  # frees their tensors
        self._clock = time.monotonic() - self.progress.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._clock

    def every(self, interval: int) -> bool:
        return interval > 0 and self.progress.step > 0 and self.progress.step % interval == 0

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.cfg.max_iters or 0 < self.cfg.patience <= self.progress.evaluations_since_best

    @property
    def evaluation_due(self) -> bool:
        scheduled = self.every(self.cfg.eval_interval) or self.progress.step >= self.cfg.max_iters
        return scheduled and "val_loss" not in self.progress.record

    @property
    def save_due(self) -> bool:
        scheduled = self.every(self.cfg.save_interval) or self.every(self.cfg.snapshot_interval)
        return self._save_was_cut_short or (scheduled and self.progress.step != self._step_on_disk)

    def has_nothing_to_do(self) -> bool:
        step, at_the_end = self.progress.step, self.finished or 0 < self.cfg.stop_after <= self.progress.step
        if idle := at_the_end and step == self._step_on_disk and not (self.evaluation_due or self.cfg.dry_run):
            note(f"the run in {self.cfg.out_dir} {'is finished' if self.finished else 'already stands'} at step {step}")
        return idle

    def save(self, model: nn.Module, optimizer: Any, scaler: Any, val_loss: float | None) -> None:
        cfg, progress = self.cfg, self.progress
        if val_loss is not None:
            progress.count_evaluation(val_loss)
        progress.seconds = self.seconds
        checkpoint = {
            "format": FORMAT,
            "step": progress.step,
            "model": model.state_dict(),
            "settings": self.settings,
            "followed": self._followed,
            "tokenizer": self.data.tokenizer.state(),
            "optimizer": optimizer.state_dict()["state"],
            "scaler": scaler.state_dict(),
            "progress": asdict(progress),
            "data": self.data.state(progress.step),
        }
        is_best, is_snapshot = progress.best_step == progress.step, self.every(cfg.snapshot_interval)
        self.world.on_main(lambda: self.folder.save(checkpoint, is_best, is_snapshot, cfg.keep_last))
        self._step_on_disk, self._save_was_cut_short = progress.step, False

    def divergence(self) -> UserError:
        way_on = "--resume and " if (self.folder.path / "latest.pt").exists() else ""
        return UserError(
            f"training diverged: at step {self.progress.step} the loss or gradients are not finite, so those weights "
            f"were not saved. Run again with {way_on}a lower --learning_rate; --z_loss or --dtype=float32 may help too."
        )
