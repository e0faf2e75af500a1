"""What a train.py command means: a new run, the one in out_dir continued, or another model fine-tuned."""

import sys
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import nn

from configurator import build, check, read_arguments
from parts.assembly import all_variants, shape_keys, variant_names, with_variant_settings
from parts.batches import open_data
from parts.checkpoint import FORMAT, Checkpoint, open_checkpoint
from parts.devices import choose_device
from parts.errors import UserError, note
from parts.processes import World
from parts.run_folder import Progress, RunFolder, is_restart
from parts.tokenizer import load_tokenizer

# These belong to one invocation, and are never stored.
_ONE_OFF = {"resume", "overwrite", "stop_after", "max_minutes", "dry_run"}
# These leave the result alone, so a run continues without --resume when they change.
_HARMLESS = {
    *("out_dir", "device", "dtype", "compile", "activation_checkpointing", "patience", "max_skipped"),
    *("log_interval", "eval_interval", "eval_iters", "save_interval", "snapshot_interval", "keep_last"),
    *("sample_tokens", "tensorboard_log", "wandb_log", "wandb_project", "wandb_run_name"),
}


class Run:
    """The command line resolved against out_dir: settings, processes, data, and what to start from."""

    def __init__(self, schema: type) -> None:
        self.started = time.monotonic()
        wants_help = {"--help", "-h"} & set(sys.argv)
        given = read_arguments(schema, *(with_variant_settings(schema, name) for name in all_variants() if wants_help))
        defaults = asdict(schema())
        given |= check(schema, {key: value for key, value in given.items() if key in defaults})
        if given.get("init_from") == "resume":
            given = {key: value for key, value in given.items() if key != "init_from"} | {"resume": True}
        if "variants" in given:
            given["variants"] = ",".join(variant_names(given["variants"]))
        if [key for key in given if key in ("epochs", "max_iters")][-1:] == ["max_iters"]:
            given["epochs"] = 0.0  # of the two ways to give the length, the later counts
        asked = defaults | given
        overwrite = asked["overwrite"] and not is_restart()
        if asked["resume"] and asked["overwrite"]:
            raise UserError("--resume continues a run and --overwrite discards it. Give only one.")

        self.world = World(choose_device(asked["device"]))
        self.folder = RunFolder(asked["out_dir"])
        # Only rank 0 touches the folder, so other machines need not share it.
        self.saved = self.world.on_main(lambda: self.folder.newest(not asked["dry_run"], overwrite))
        if asked["resume"] and not self.saved:
            raise UserError(
                f"there is no checkpoint to resume in {self.folder.path}. Check --out_dir, or drop --resume."
            )
        self.origin = self.saved or self.world.on_main(lambda: self._open_origin(asked["init_from"]))
        self._resolve(schema, self._inherited(given, asked) | given, given)
        self.progress = (
            Progress(**self.saved["progress"]) if self.saved else Progress(self.cfg.eval_iters * self.cfg.batch_size)
        )
        if self.saved:
            self._check_continuation(self.saved)
        elif self.origin:
            self._check_fine_tuning(self.origin)

    def _open_origin(self, name: str) -> Checkpoint | None:
        if name == "scratch":
            return None
        if self.folder.path.resolve() in (Path(name).resolve(), Path(name).resolve().parent):
            raise UserError(f"fine-tuning into {self.folder.path} would replace {name}. Choose another --out_dir.")
        return {key: value for key, value in open_checkpoint(name).items() if key in ("model", "settings", "tokenizer")}

    def _inherited(self, given: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
        """The settings that need not be typed: all on --resume, and the shape of a model that is fine-tuned."""
        stored = self.origin["settings"] if self.origin else {}
        shape = shape_keys(stored.get("variants", ""))
        if given.get("variants", stored.get("variants")) != stored.get("variants") and self.origin:
            raise UserError(
                f"variants cannot change under stored weights ({stored['variants']!r} -> {given['variants']!r})."
            )
        if self.saved and asked["resume"]:  # a setting that followed another follows it still
            changing = any(stored.get(key) != value for key, value in given.items() if key not in _ONE_OFF | _HARMLESS)
            afresh = {"device", *(set(self.saved["followed"]) - shape if changing else ())}
            return {key: value for key, value in stored.items() if key not in afresh}
        return {key: value for key, value in stored.items() if key in shape and asked["init_from"] != "scratch"}

    def _resolve(self, schema: type, values: dict[str, Any], given: dict[str, Any]) -> None:
        schema = with_variant_settings(schema, values.get("variants", ""), given)
        values = check(schema, {k: v for k, v in values.items() if k in given or k in schema.__dataclass_fields__})  # type: ignore[attr-defined]
        self.data = open_data(build(schema, values), self.world, self.saved)
        # An imported model may have more rows than its tokenizer has ids.
        vocab_size = self.origin["settings"]["vocab_size"] if self.origin else self.data.tokenizer.vocab_size
        if given.get("vocab_size", vocab_size) != vocab_size:
            note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
        values |= {"vocab_size": vocab_size, "n_source": len(self.data.sources), "max_iters": self.data.total_steps}
        self.cfg: Any = build(schema, values)
        self.settings = {key: value for key, value in asdict(self.cfg).items() if key not in _ONE_OFF}
        self.followed = [e.name for e in fields(schema) if e.default is None and values.get(e.name) is None]
        if self.saved and self.cfg.resume:
            self.followed = sorted({*self.followed, *(key for key in self.saved["followed"] if key not in given)})
        if self.data.rows_per_step < self.world.size:
            raise UserError(
                f"{self.world.size} processes cannot share the {self.data.rows_per_step} rows of a step. "
                "Raise --batch_size or --gradient_accumulation_steps, or use fewer processes."
            )

    def _differences(self, stored: dict[str, Any]) -> dict[str, str]:
        return {k: f"{k} ({stored[k]!r} -> {v!r})" for k, v in self.settings.items() if stored.get(k, v) != v}

    def _check_continuation(self, saved: Checkpoint) -> None:
        stored, data = saved["settings"], self.data.state(saved["step"])
        changed = self._differences(stored)
        fixed = [text for key, text in changed.items() if key in shape_keys(stored["variants"]) | {"init_from"}]
        if load_tokenizer(**saved["tokenizer"]).fingerprint != self.data.tokenizer.fingerprint:
            fixed.append("the tokenizer")
        if saved["data"]["sources"] != data["sources"]:
            fixed.append(f"the data (dataset {self.cfg.dataset} does not hold what the run began with)")
        harmless = _HARMLESS | {"tokenizer"}
        if saved["data"]["mix"] == data["mix"]:
            harmless |= {"dataset", "curriculum"}
        if stored["batch_size"] * stored["gradient_accumulation_steps"] == self.data.rows_per_step:
            harmless |= {"batch_size", "gradient_accumulation_steps"}
        if "lr_decay_iters" not in changed and not self.cfg.curriculum:
            harmless |= {"max_iters", "epochs"}  # with the schedule as it was, they only say when to stop
        weighty = [text for key, text in changed.items() if key not in harmless]
        if fixed or (weighty and not self.cfg.resume):
            way_on = (
                "Those cannot change within a run"
                if self.cfg.resume
                else "--resume continues it, with the stored settings for any you leave out"
            )
            raise UserError(
                f"{self.folder.path} holds a run that differs in: {', '.join(dict.fromkeys(fixed + weighty * (not self.cfg.resume)))}. "
                f"{way_on}. For a new run choose another --out_dir, or discard this one with --overwrite."
            )
        if changed:
            note(f"changed from the stored settings: {', '.join(changed.values())}")
        if "eval_iters" in changed:
            note(f"evaluation keeps the {self.progress.eval_rows} windows that the run began with")

    def _check_fine_tuning(self, origin: Checkpoint) -> None:
        stored = origin["settings"]
        if load_tokenizer(**origin["tokenizer"]).fingerprint != self.data.tokenizer.fingerprint:
            raise UserError(
                f"{self.cfg.dataset} has another tokenizer than {self.cfg.init_from}. Prepare the text with the model's: "
                f"python prepare.py --input=YOUR_TEXT --tokenizer={self.cfg.init_from} --out_dir=data/NAME"
            )
        free = {"n_source", "block_size"} if self.cfg.block_size <= stored["block_size"] else {"n_source"}
        if fixed := [
            text for k, text in self._differences(stored).items() if k in shape_keys(stored["variants"]) - free
        ]:
            raise UserError(
                f"the shape comes from {self.cfg.init_from} and cannot change. Leave out: {', '.join(fixed)}"
            )
        note(f"fine-tuning {self.cfg.init_from} from step 0")

    def describe(self, model: nn.Module, dtype: Any) -> None:
        cfg, parameters = self.cfg, sum(weight.numel() for weight in model.parameters())
        note(f"device: {self.world.device}, dtype: {str(dtype).removeprefix('torch.')}, processes: {self.world.size}")
        tokens = self.data.rows_per_step * cfg.block_size
        self.summary = [
            f"{parameters:,} parameters, {cfg.max_iters:,} steps of {tokens:,} tokens",
            *self.data.describe(),
        ]
        if not cfg.dry_run:  # where it is the result, and goes to standard output
            note("\n".join(self.summary))
        if cfg.warmup_iters > cfg.max_iters:
            note(f"warmup_iters ({cfg.warmup_iters}) is above max_iters, so the rate never reaches its peak")
        if self.saved:
            note(f"resuming: continuing the run in {cfg.out_dir} from step {self.progress.step}")

    def divergence(self) -> UserError:
        way_on = "--resume and " if (self.folder.path / "latest.pt").exists() else ""
        return UserError(
            f"training diverged: by step {self.progress.step} the loss or gradients are no longer finite. No checkpoint "
            f"was touched. Run again with {way_on}a lower --learning_rate; more warmup, --z_loss or float32 may also help."
        )

    def begin(self, optimizer: Any, scaler: Any) -> None:
        """Restore the optimizer of a continued run and take the folder. Nothing is written before this."""
        if self.saved and self.saved["settings"]["optimizer"] == self.cfg.optimizer:
            # Only the moments: rates, betas and decay are the present settings'.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.saved["optimizer"]})
        if self.saved and self.saved["scaler"]:
            scaler.load_state_dict(self.saved["scaler"])
        step = self.progress.step if self.saved else None
        if not self.cfg.dry_run:
            self.world.on_main(lambda: self.folder.begin(step, self.settings))
        self.saved = self.origin = None  # frees their tensors

    def save(self, model: nn.Module, optimizer: Any, scaler: Any) -> None:
        cfg, step = self.cfg, self.progress.step
        checkpoint = {
            "format": FORMAT,
            "step": step,
            "model": model.state_dict(),
            "settings": self.settings,
            "followed": self.followed,
            "tokenizer": self.data.tokenizer.state(),
            "optimizer": optimizer.state_dict()["state"],
            "scaler": scaler.state_dict(),
            "progress": asdict(self.progress),
            "data": self.data.state(step),
        }
        snapshot = cfg.snapshot_interval and step % cfg.snapshot_interval == 0
        self.world.on_main(
            lambda: self.folder.save(checkpoint, self.progress.best_step == step, snapshot, cfg.keep_last)
        )
