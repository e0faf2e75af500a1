"""Train a language model on prepared text. Running the same command again continues the run.

python train.py --dataset=mine --out_dir=out/mine
torchrun --nproc_per_node=8 train.py config/42M.py
"""

import itertools
import math
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from model import AUTO, IGNORE, Amount, Count, Free, ModelConfig, Score, Shape, Transformer
from parts import devices
from parts.data.batches import Batch
from parts.errors import run_script
from parts.files import Checkpoint
from parts.processes import World
from parts.training import checks, command, setup
from parts.training.command import Once
from parts.training.evaluation import evaluate
from parts.training.log import describe_run
from parts.training.progress import Progress, StopRequest


@dataclass
class Settings(ModelConfig):  # the model's own settings, and what Shape and Free mean, are at the top of model.py
    variants: Shape[list | str] = ""  # ideas from variants/ to switch on, separated by commas
    # Data
    dataset: dict | str = "stdlib"  # a name under data/, a path or hf:OWNER/NAME; or several, mapped to weights
    curriculum: list = field(default_factory=list)  # stages, each (end as a fraction of the run, {source: weight})
    tokenizer: Free[str] = ""  # for streams and others' token files: a .model file, dataset, run or Hugging Face name
    text_field: str = ""  # only for hf: streams: the field that holds the text; found if not given
    stride: Count = 0  # tokens between the starts of training windows; 0 is block_size, less overlaps them
    batch_size: Count = 16  # rows in one forward pass
    gradient_accumulation_steps: Count = 1  # forward passes in one update, counted over all processes
    seed: Count = 1337  # of the starting weights, the order of the data and dropout
    # Schedule
    max_iters: Count = 2000  # updates in the run
    epochs: Amount = 0.0  # if above 0, passes over the training data, in place of max_iters
    budget_minutes: Amount = 0.0  # if above 0, choose what is not given, for the best model in this time
    learning_rate: Amount = 1e-3  # at its peak
    min_lr: Amount = AUTO  # where the decay ends; follows learning_rate (a tenth of it)
    schedule: Literal["cosine", "wsd", "constant", "averaged"] = "cosine"  # after warmup; wsd holds, then falls
    warmup_iters: Count = 100  # updates of linear rise to the peak
    lr_decay_iters: Count = AUTO  # the update at which min_lr is reached; follows max_iters
    decay_fraction: Amount = 0.4  # the last part of the run, in which wsd falls and averaged averages the weights
    # Optimizer
    optimizer: str = "adamw"  # adamw, muon, or the name of a class in torch.optim
    optimizer_args: dict = field(default_factory=dict)  # further arguments for a torch.optim class
    beta1: Amount = 0.9  # AdamW's memory of the gradient
    beta2: Amount = 0.95  # AdamW's memory of its square
    weight_decay: Amount = 0.1  # on matrices; never on norms, gates or biases
    muon_lr: Amount = AUTO  # Muon's peak rate for the hidden matrices; follows learning_rate (ten times it)
    muon_momentum: Amount = 0.95  # Muon's memory of the gradient
    muon_split: bool = False  # Muon treats a tall matrix as several square ones, which learns faster
    grad_clip: Amount = 1.0  # the largest global gradient norm; 0 does not clip
    max_skipped: Free[Count] = 10  # give up after this many non-finite steps in a row
    # Evaluation and logging
    eval_interval: Free[Count] = 250  # steps between evaluations, each followed by a save; 0 is at the end only
    eval_iters: Free[Count] = 20  # batches of each split in an evaluation; 0 is the whole validation split
    patience: Free[Count] = 0  # stop after this many evaluations without a new best; 0 never does
    log_interval: Free[Count] = 10  # steps between lines of the log
    sample_tokens: Free[Count] = 0  # print a sample of this length at each evaluation
    tensorboard_log: Free[bool] = False  # also log to out_dir/tensorboard
    wandb_log: Free[bool] = False  # also log to Weights & Biases
    wandb_project: Free[str] = "wrenlm"  # its project
    wandb_run_name: Free[str] = ""  # its name for the run; out_dir's by default
    # Starting, saving and stopping. A setting marked Once belongs to one command, and is never stored.
    out_dir: Free[str] = "out/stdlib"  # where checkpoints and metrics go
    init_from: Shape[str] = "scratch"  # or a model to fine-tune: a run, a .pt file, or a Hugging Face name or folder
    resume: Once[bool] = False  # continue although settings changed; those not given come from the checkpoint
    resume_from: Once[str] = ""  # go back to this checkpoint of a run; with another out_dir, branch from it
    overwrite: Once[bool] = False  # replace the run in out_dir, once the new one has saved
    save_interval: Free[Count] = 0  # steps between further saves of latest.pt
    keep_last: Free[Count] = 0  # also keep this many of the latest saves, as recent_STEP.pt
    snapshot_interval: Free[Count] = 0  # steps between saves that are kept for good, as snapshot_STEP.pt
    stop_after: Once[Count] = 0  # save and leave at this step, with the schedule unchanged
    max_minutes: Once[Amount] = 0.0  # save and leave after this long
    dry_run: Once[bool] = False  # give the memory needed, time a few steps, and write nothing
    # Hardware
    device: Free[str] = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Free[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"  # of the matmuls; weights stay float32
    compile: Free[bool | Literal["auto"]] = "auto"  # torch.compile; auto if the run is long enough to repay it
    merge_passes: Free[bool] = True  # on a GPU, make one pass of several where they fit and the update is the same
    fsdp: Free[bool] = False  # shard weights, gradients and optimizer state over the processes
    fsdp_group: Free[Count] = 0  # processes that share one copy, such as a machine's 8; 0 is all
    timeout_minutes: Once[Amount] = 30.0  # how long processes wait for one that hangs

    def __post_init__(self) -> None:
        if self.out_std is AUTO and self.optimizer.lower() == "muon":
            self.out_std = 0.0  # each block starts as the identity, which suits Muon and slows AdamW
        super().__post_init__()
        self.min_lr = self.learning_rate / 10 if self.min_lr is AUTO else self.min_lr
        self.lr_decay_iters = self.max_iters if self.lr_decay_iters is AUTO else self.lr_decay_iters
        self.muon_lr = self.learning_rate * 10 if self.muon_lr is AUTO else self.muon_lr
        for name in ("batch_size", "gradient_accumulation_steps", "learning_rate", "max_skipped", "timeout_minutes"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be above 0")
        if max(self.beta1, self.beta2, self.muon_momentum) >= 1 or self.decay_fraction > 1:
            raise ValueError("beta1, beta2 and muon_momentum must be below 1, and decay_fraction at most 1")


def learning_rate_at(step: int, cfg: Settings) -> float:
    """The rate of the update that follows `step` earlier ones."""
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / cfg.warmup_iters
    if cfg.schedule in ("constant", "averaged"):
        return cfg.learning_rate
    start = max(cfg.warmup_iters, cfg.lr_decay_iters * (1 - cfg.decay_fraction) if cfg.schedule == "wsd" else 0)
    done = min(1, max(0, step - start) / max(1, cfg.lr_decay_iters - start))
    height = 1 - done if cfg.schedule == "wsd" else (1 + math.cos(math.pi * done)) / 2
    return cfg.min_lr + height * (cfg.learning_rate - cfg.min_lr)


def _build_optimizer(model: Transformer, cfg: Settings) -> Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in trained if weight.dim() < 2], "weight_decay": 0.0},
    ]
    if cfg.optimizer == "adamw" and not cfg.optimizer_args:
        return torch.optim.AdamW(groups, cfg.learning_rate, (cfg.beta1, cfg.beta2), fused=True)
    from parts.training.optimizers import build_other_optimizer

    return build_other_optimizer(model, groups, cfg)


def _accumulate(
    net: nn.Module, batches: list[Batch], score: Score | None, dtype: torch.dtype, scaler: GradScaler, world: World
) -> dict[str, Tensor]:
    """The gradients of the step's mean objective. Returns this process's part of each metric, still on the device."""
    counts = torch.stack([(batch.targets != IGNORE).sum() for batch in batches])
    shares = counts / world.sum(counts.sum()).clamp(min=1)  # of the step's tokens, over all processes
    parts: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=world.device))
    for batch, share in zip(batches, shares, strict=True):
        is_last = batch is batches[-1]  # gradients cross between processes once a step, with the last pass
        with nullcontext() if is_last else world.keeping_gradients_local(net):
            with devices.autocast(world.device, dtype):
                output = net(*batch, score=score)
            if is_last:
                world.advances += 1
            scaler.scale(output.objective * share * world.size).backward()  # processes average their gradients
        for name, value in {"loss": output.loss, "accuracy": output.accuracy, **output.terms}.items():
            parts[name] += value.detach() * share
    return parts | {"tokens": counts.sum()}


def _update(
    parts: dict[str, Tensor], optimizer: Optimizer, scaler: GradScaler, cfg: Settings, world: World
) -> dict[str, float]:
    """Clip the gradients and step, unless they or the loss are not finite. Returns `parts`, summed over processes."""
    scaler.unscale_(optimizer)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    if cfg.grad_clip:
        nn.utils.clip_grads_with_norm_(weights, cfg.grad_clip, norm)
    parts = parts | {"grad_norm": world.whole(norm) / world.size}
    sums = dict(zip(parts, world.sum(torch.stack([value.float() for value in parts.values()])), strict=True))
    sums["finite"] = (sums["loss"] + sums["grad_norm"]).isfinite().float()  # the same in every process
    read = devices.read_later(sums)
    # These can skip a step without asking the host; but not on MPS, where some versions of torch would take it.
    if type(optimizer).__name__ in ("AdamW", "Muon") and optimizer.defaults.get("fused") and world.device.type != "mps":
        optimizer.found_inf = 1 - sums["finite"]  # type: ignore[attr-defined]
        optimizer.step()
    elif read()["finite"]:
        optimizer.step()
    scaler.update()
    return read()  # the step's one wait, while the device is still busy with the optimizer


def main() -> None:
    # Settings, processes, and where we start from: nothing, the run in out_dir, or a model to fine-tune.
    given, asked = command.read_command(Settings)
    world = setup.join(devices.choose_device(asked.device), asked.timeout_minutes)
    folder, start = setup.find_start(asked, world)
    pace = None
    if given.get("budget_minutes"):
        from parts.training.budget import Step, fit_to_budget

        given, pace = fit_to_budget(Settings, given, start, world, Step(_build_optimizer, _accumulate, _update))
    values = start.inherit(Settings, given) if start else given

    # Data. The vocabulary's size, and perhaps the number of steps, follow from it.
    data = setup.open_data(command.resolve(Settings, values), world, start.resumed if start else None)
    cfg = command.settle(Settings, values, data, start)
    settings, progress = command.stored_settings(cfg), Progress(eval_rows=cfg.eval_iters * cfg.batch_size)
    if start:
        progress = start.progress(progress, cfg, data)
        if not start.has_work_left(progress, cfg):
            return world.leave()

    # Model and optimizer.
    torch.manual_seed(cfg.seed)
    dtype = devices.choose_dtype(cfg.dtype, world.device)
    model = setup.place_model(settings, start, data, dtype, cfg.dry_run)
    optimizer = _build_optimizer(model, cfg)
    scaler = GradScaler(world.device.type, enabled=dtype == torch.float16)  # keeps small fp16 gradients from vanishing
    describe_run(model, data, dtype, settings)
    checks.check_before_training(model, data, dtype)

    # Distribute and compile, and then put back what a resumed run had.
    net, score = setup.distribute_and_compile(model, data, dtype, scaler, cfg.compile, cfg.fsdp)
    if start:
        start.restore(model, optimizer, scaler, settings, progress)
        start.announce(progress, learning_rate_at(progress.step, cfg), cfg.warmup_iters)
    first, stop = progress.step, StopRequest(cfg.max_minutes)
    batches_by_step = data.steps(first, math.inf if cfg.dry_run or pace else cfg.max_iters, stop.fail)

    def train_step(step: int) -> dict[str, float]:
        lr, batches = learning_rate_at(step, cfg), next(batches_by_step)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        while True:
            devices.seed_dropout(world.device, cfg.seed, step, world.rank)
            net.zero_grad()
            parts = _accumulate(net, batches, score, dtype, scaler, world)
            parts["stop"] = torch.full((), float(bool(stop) or folder.save_failed), device=world.device)
            metrics = _update(parts, optimizer, scaler, cfg, world)
            if metrics["finite"] or not devices.can_retry_at_lower_scale(scaler, metrics["loss"]):
                return metrics | {"lr": lr}

    def checkpoint() -> Checkpoint:
        return {
            "step": progress.step,
            "model": model.state_dict(),
            "settings": settings,
            "model_settings": list(asdict(model.config)),  # code that lacks one of these refuses the file
            "probe": model.probe(),  # and code that computes something else says so
            "tokenizer": data.tokenizer.state(),
            "source": start.source if start else None,
            # The rest is for resuming.
            "optimizer": optimizer.state_dict()["state"],
            "scaler": scaler.state_dict(),
            "progress": asdict(progress),
            "data": data.state(progress.step),
            "followed": command.followed(cfg, values, start),
        }

    if cfg.dry_run:
        from parts.training.dry_run import project_run

        return project_run(lambda: train_step(first), cfg.max_iters - first, data)

    # Nothing is written before this.
    world.on_main(lambda: folder.begin(first, settings))
    with folder, setup.open_log(settings, folder, progress, model, data) as log:
        for step in itertools.count(first):
            # Train. The step that we start from is done, though a signal may have cut its evaluation short.
            stopping = False
            if step > first:
                began = time.perf_counter()
                metrics = train_step(step - 1)
                if cfg.schedule == "averaged":
                    from parts.training.averaging import average_weights

                    average_weights(optimizer, step, cfg.max_iters, cfg.decay_fraction)
                stopping = metrics.pop("stop") > 0
                progress.count_step(int(metrics["tokens"]), bool(metrics.pop("finite")))
                progress.record = log.step(metrics, time.perf_counter() - began)
            if step == first + 1:
                checks.warn_of_untrained_weights(model)
            if pace:
                pace.correct(step, cfg, settings)

            # Evaluate.
            scores = {}
            if progress.evaluation_is_due(cfg):
                with devices.autocast(world.device, dtype):
                    scores = evaluate(model, data, progress.eval_rows, stop)
                progress.record |= scores
                stopping |= not scores

            # Log.
            if progress.every(cfg.log_interval) or "val_loss" in progress.record or progress.skipped_in_a_row:
                log.write(progress.record)
            if progress.skipped_in_a_row >= cfg.max_skipped:
                raise log.divergence()

            # Save. Broken weights never replace a checkpoint.
            stopping |= progress.is_finished(cfg) or 0 < cfg.stop_after <= step
            is_snapshot = progress.every(cfg.snapshot_interval)
            is_owed = start is not None and start.save_is_owed
            scheduled = (is_snapshot or progress.every(cfg.save_interval)) if step > first else is_owed
            if scores or stopping or scheduled:
                if checks.is_healthy(model, data, dtype):
                    progress.count_save(scores.get("val_loss"), log.seconds)
                    folder.save(checkpoint(), progress.best_step == step, is_snapshot, cfg.keep_last)
                elif stopping:
                    raise log.divergence()

            # Stop.
            if stopping or progress.is_finished(cfg):
                break
        finished = progress.is_finished(cfg) and not progress.evaluation_is_due(cfg)
        folder.close(finished)
        log.conclude(finished, [key for key in ("overwrite", "resume_from", "stop_after") if getattr(cfg, key)])
        world.leave()
        if stop.error:
            raise stop.error


if __name__ == "__main__":
    run_script(main, setup.first_to_fail)
