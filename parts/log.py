"""What a run reports: metrics.jsonl, a progress bar or plain lines, and advice when training goes wrong."""

import json
import math
import os
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta

from tqdm import tqdm

from configurator import Values
from model import AUTO, Count, Free, Transformer
from parts import devices
from parts.batches import Data
from parts.checks import evaluating
from parts.errors import UserError, command, note, printable, quoted
from parts.generation import Generator
from parts.run import Run
from parts.shards import MEASURES_RECALL

_BAR_FORMAT = "{bar} {n}/{total} {elapsed}<{remaining}{postfix}"
_STEP_FORMATS = {
    "loss": "loss {:.4f}",
    "accuracy": "acc {:.3f}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.2f}",
    "tokens": "{:,} tokens",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "seconds": "{:.0f} s",
    "peak_memory_gb": "{:.2f} GB",
}
_ONLY_IN_THE_FILE = ("step", "skipped", "scored_tokens", "flops", "parameters")
_EVALUATED = [f"{split}_{name}" for split in ("val", "train") for name in ("loss", "accuracy", "bits_per_byte")]
_BUILT_IN_METRICS = {*_STEP_FORMATS, *_ONLY_IN_THE_FILE, *_EVALUATED}
_SECONDS_BETWEEN_LINES = 30  # without a terminal, unless log_interval is given
_TOLERATED_WAIT = 10  # Waiting for data is not mentioned until it has cost this many seconds.


@dataclass
class LogSettings:
    # Logging
    log_interval: Free[Count] = AUTO  # steps between lines of metrics.jsonl; auto is 10, and prints two a minute
    sample_tokens: Free[Count] = 0  # print a sample of this many tokens at each evaluation
    tensorboard_log: Free[bool] = False  # also log to out_dir/tensorboard
    wandb_log: Free[bool] = False  # also log to Weights & Biases
    wandb_project: Free[str] = "wrenlm"  # the project there
    wandb_run_name: Free[str] = ""  # the run's name there; by default, the name of out_dir


def describe_run(settings: Values, data: Data, run: Run, model: Transformer) -> None:
    """Print what is about to be trained, on what, and where."""
    world = data.world
    parameters = sum(weight.numel() for weight in model.parameters())
    length = f"{settings['max_iters']:,} steps of {data.tokens_per_step:,} tokens"
    place = f"{world.size} x {world.device.type}" if world.is_distributed else world.device
    dtype = str(devices.choose_dtype(settings["dtype"], world.device)).removeprefix("torch.")
    note(f"{parameters:,} parameters, {length}, on {place} in {dtype}")
    note("\n".join(data.describe()))
    largest = data.sources[data.windows.index(max(data.windows))]
    first_text = largest.begins or data.tokenizer.decode(data.example(1).tokens[0, :60].tolist())
    note(f"the data begins: {first_text[:55]!r}")

    if min(data.micro_batch_rows, data.rows_per_rank) != min(settings["batch_size"], data.rows_per_rank):
        note(f"micro-batches have {data.micro_batch_rows} rows, to suit the memory; a step's rows stay the same")
    if settings["warmup_iters"] > settings["max_iters"]:
        note(f"warmup_iters ({settings['warmup_iters']}) is above max_iters, so the rate never reaches its peak")
    if data.rows_per_step < world.size:
        note(f"a step has only {data.rows_per_step} rows, so some of the {world.size} ranks are idle")
    if settings["fsdp"] and not world.is_distributed:
        note("fsdp has no effect with one process. Start several with torchrun")
    if any(source.val_is_training_text for source in data.sources):
        note(MEASURES_RECALL)
    else:
        _mention_noisy_validation(data, run.progress.eval_rows)

    if run.saved:
        action = "without --dry_run, this would continue" if settings["dry_run"] else "resuming: continuing"
        note(f"{action} the run in {run.path} from step {run.progress.step}")


def _mention_noisy_validation(data: Data, eval_rows: int | None) -> None:
    held_out = sum(tokens.scored for tokens in data.val)
    all_rows = sum(tokens.targets for tokens in data.val) / data.cfg.block_size
    scored = round(held_out * min(1, (eval_rows or all_rows) / all_rows))
    if scored < 2000:
        remedy = "raise --eval_iters" if scored < held_out else "prepare with a larger --val_fraction"
        note(f"val_loss is measured on only about {scored:,} tokens and is noisy: {remedy}")


def report_dry_run(data: Data, steps_left: int, step_seconds: float) -> None:
    if data.world.rank > 0:
        return
    print(f"{data.cfg.max_iters:,} steps of {data.tokens_per_step:,} tokens", *data.describe(), sep="\n")
    print(f"step time: {step_seconds:.3f} s, or {data.tokens_per_step / step_seconds:,.0f} tokens/s")
    memory = devices.peak_memory(data.world.device)
    print(f"peak memory: {memory / 1e9:.2f} GB per rank" if memory else "peak memory: not known on this system")
    duration = timedelta(seconds=round(steps_left * step_seconds))
    print(f"projected duration: {duration} for {steps_left:,} steps, without evaluation")


class Log(AbstractContextManager):
    """Every rank calls it, and only rank 0 writes."""

    def __init__(self, settings: Values, run: Run, data: Data, model: Transformer) -> None:
        self.settings = settings
        self.run = run
        self.progress = run.progress
        self.data = data
        self.model = model
        self.is_main = run.world.rank == 0
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.peak_flops = 0.0
        if settings["dtype"] != "float32":
            self.peak_flops = devices.peak_flops(run.world.device) * run.world.size

        self.trackers = None
        if self.is_main and (settings["tensorboard_log"] or settings["wandb_log"]):
            from extras.trackers import Trackers

            self.trackers = Trackers(settings, run)
        self.bar = None
        if self.is_main and sys.stderr.isatty():
            steps = settings["max_iters"]
            self.bar = tqdm(total=steps, initial=self.progress.step, bar_format=_BAR_FORMAT, dynamic_ncols=True)

        self.start_time = run.clock() - self.progress.seconds  # A resumed run keeps counting its seconds.
        self.last_print_time = run.clock()
        self.step_times: list[float] = []  # since the last line of metrics.jsonl
        self.training_seconds = 0.0  # in this command
        self.tokens_per_s = 0.0
        self.evaluations: list[dict[str, float]] = []  # the last three
        self.failure_warning = ""  # set while the last val_loss shows that training has failed
        self.mentioned: set[str] = set()
        if not self.progress.record:
            self.progress.record = self._totals()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._close_bar()
        if self.trackers:
            self.trackers.close(failed=bool(error or self.failure_warning))

    def record_step(self, metrics: dict[str, float], seconds: float) -> None:
        """Start the line of metrics.jsonl for the step that was just taken."""
        progress = self.progress
        progress.seconds = self.run.clock() - self.start_time
        self.training_seconds += seconds
        if seconds > 0:  # The clock does not count a step during which the process was paused.
            self.step_times.append(seconds)
            self.tokens_per_s = len(self.step_times) * self.data.tokens_per_step / sum(self.step_times)
        del self.step_times[:-1000]

        record = self._totals() | metrics | {"tokens_per_s": self.tokens_per_s}
        if memory := devices.peak_memory(self.run.world.device):
            record["peak_memory_gb"] = memory / 1e9
        if self.peak_flops:
            record["mfu"] = self.tokens_per_s * progress.flops_per_token / self.peak_flops
        if self.settings["curriculum"]:
            record["stage"] = self.data.mixture.stage(progress.step - 1, self.settings["max_iters"])
        progress.record = record

        if self.bar is not None:
            self.bar.total = self.settings["max_iters"]  # A budget may have changed it.
            self.bar.set_postfix_str(f"loss {record['loss']:.4f}, {self.tokens_per_s:,.0f} tokens/s", refresh=False)
            self.bar.update()
        if progress.skipped_in_a_row:
            self._print(f"step {progress.step} skipped: its loss or gradients are not finite")
        if self.data.seconds_waited > max(_TOLERATED_WAIT, self.training_seconds / 5):
            remedy = "Tokenize it beforehand, with prepare.py --input=hf:OWNER/NAME, and keep it on a local disk."
            self._print_once("waiting", f"training spends over a fifth of its time waiting for data. {remedy}")

    def write_if_due(self) -> None:
        """Write this step's line at every log_interval, and after an evaluation or a skipped step."""
        progress = self.progress
        record = progress.record
        if not (progress.every(self.settings["log_interval"]) or progress.is_evaluated or progress.skipped_in_a_row):
            return
        self.step_times.clear()
        if not self.is_main:
            return

        path = self.run.path / "metrics.jsonl"
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in record.items()})
        try:
            with open(path, "a") as file:
                file.write(line + "\n")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Fix that, and run the command again.") from None
        self._print_record(record)
        if self.trackers:
            self.trackers.write(record)
        if math.isfinite(record.get("val_loss", math.nan)):
            self._print_sample()
            self._warn_of_bad_training(record)

    def divergence_error(self) -> UserError:
        can_resume = (self.run.path / "latest.pt").exists()
        return UserError(
            f"training diverged: at step {self.progress.step} the loss or gradients are not finite, so those weights "
            f"were not saved. Run again with {'--resume and ' if can_resume else ''}{self._lower_rate()}. "
            "--z_loss or --dtype=float32 may help too."
        )

    def conclude(self, finished: bool) -> None:
        """Say how the run ended, and what to run next."""
        progress = self.progress
        self._close_bar()
        if not finished:
            ending = "stopped"
        elif progress.step < self.settings["max_iters"]:
            ending = "out of patience, so stopped early"
        else:
            ending = "finished"
        self._print(f"{ending} at step {progress.step}, saved in {self.run.path}")
        if progress.skipped:
            self._print(f"{progress.skipped} steps were skipped as not finite")
        if progress.best_step >= 0:
            self._print(f"best val_loss {progress.best_loss:.4f}, at step {progress.best_step}")

        if not finished:
            without = ", without --stop_after" if self.settings["stop_after"] else ""
            self._print(f"to continue, run the same command{without}")
        if finished and progress.best_step == 0 < progress.step:
            remedy = f"Try more text, or --overwrite with {self._lower_rate()}."
            self._print(f"nothing beat the base model, so best.pt is the base model. {remedy}")
        elif self.failure_warning:
            self._print(self.failure_warning)
        elif finished:
            chat = ["--chat"] if self.data.holds_conversations else []
            self._print(f"to try it: {command('sample', f'--ckpt={self.run.path}', *chat)}")

    def _totals(self) -> dict[str, float]:
        names = ("step", "tokens", "scored_tokens", "flops", "seconds", "skipped")
        return {name: getattr(self.progress, name) for name in names} | {"parameters": self.parameters}

    def _close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _print_record(self, record: dict[str, float]) -> None:
        """Print every evaluation, and training steps where there is no progress bar."""
        # These are the metrics that a variant or an edit has added. One with a slash in its name is not printed.
        added = [key for key in record if key not in _BUILT_IN_METRICS and "/" not in key]
        added_to_step = [key for key in added if not key.startswith(("val_", "train_"))]

        gap = _SECONDS_BETWEEN_LINES if "log_interval" in self.settings["auto_settings"] else 0
        if "loss" in record and self.bar is None and self.run.clock() >= self.last_print_time + gap:
            figures = [form.format(record[key]) for key, form in _STEP_FORMATS.items() if key in record]
            figures += [f"{key} {record[key]:.4g}" for key in added_to_step]
            self._print(f"step {record['step']}/{self.settings['max_iters']}", *figures)
            self.last_print_time = self.run.clock()

        if "val_loss" in record:
            figures = [f"val_loss {record['val_loss']:.4f} ({record['val_bits_per_byte']:.3f} bits a byte)"]
            figures += [f"{key} {record[key]:.4f}" for key in record if key.startswith(("train_loss", "val_loss/"))]
            shown = [key for key in added if key.startswith("val_")]
            shown += [key for key in added_to_step if f"val_{key}" not in added]
            figures += [f"{key} {record[key]:.4g}" for key in shown]
            self._print(f"step {record['step']} evaluated", *figures)
            self.last_print_time = self.run.clock()

    def _print_sample(self) -> None:
        if length := self.settings["sample_tokens"]:
            generator = Generator(self.model, self.data.tokenizer, seed=self.progress.step)
            with evaluating(self.model), suppress(UserError):  # The loop reports weights that are not finite.
                self._print("sample: " + "".join(texts[0] for texts in generator.stream(length)))

    def _warn_of_bad_training(self, record: dict[str, float]) -> None:
        loss = record["val_loss"]
        progress = self.progress
        self.failure_warning = ""
        if loss > 1.25 * progress.best_loss + 0.1:
            flag = quoted(f"--resume_from={self.run.path / 'best.pt'}")
            self.failure_warning = (
                f"warning: val_loss {loss:.4f} is far worse than the best, {progress.best_loss:.4f} at step "
                f"{progress.best_step}. To go back, run with {flag} and {self._lower_rate()}."
            )
        elif loss > math.log(self.settings["vocab_size"]) + 1:
            remedy = f"Start again, with --overwrite and {self._lower_rate()}."
            self.failure_warning = f"warning: val_loss {loss:.4f} is worse than guessing. {remedy}"
        if self.failure_warning:
            self._print_once("failure", self.failure_warning)

        self.evaluations = [*self.evaluations[-2:], record]
        val = [each["val_loss"] for each in self.evaluations]
        train = [each["train_loss"] for each in self.evaluations]
        if len(val) == 3 and val[0] < val[1] < val[2] and train[0] > train[1] > train[2]:
            advice = "val_loss rises while train_loss falls: the model is memorising. Add text or --dropout."
            self._print_once("memorising", advice)

    def _lower_rate(self) -> str:
        keys = ["learning_rate"]
        if self.settings["optimizer"].lower() == "muon":
            keys.append("muon_lr")
        return "a lower rate, such as " + " ".join(f"--{key}={self.settings[key] / 3:.2g}" for key in keys)

    def _print_once(self, subject: str, text: str) -> None:
        if subject not in self.mentioned:
            self.mentioned.add(subject)
            self._print(text)

    def _print(self, *fields: str) -> None:
        # Ctrl-C also ends a `tee` that reads our output. That must not prevent the save.
        with suppress(OSError):
            if self.bar is not None:
                self.bar.write(printable(_wrap_fields(fields)))
            elif self.is_main:
                print(printable(" | ".join(fields)), flush=True)


def _wrap_fields(fields: tuple[str, ...]) -> str:
    """Join the fields into lines that fit the terminal."""
    width = os.get_terminal_size(1 if sys.stdout.isatty() else 2).columns or math.inf
    lines = [fields[0]]
    for field in fields[1:]:
        if len(lines[-1]) + len(field) + 3 < width:
            lines[-1] += f" | {field}"
        else:
            lines.append(f"    {field}")
    return "\n".join(lines)
