"""Train a language model on prepared text. Running the same command again continues the run.

python train.py --dataset=mine --out_dir=out/mine
torchrun --nproc_per_node=8 train.py config/42M.py
"""

import math
import time
from collections import defaultdict
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from model import AUTO, IGNORE, Amount, Count, ModelConfig, Transformer
from parts import devices
from parts.assembly import build_model
from parts.data.batches import Batch
from parts.errors import UserError, note, run_script
from parts.processes import World, first_to_fail
from parts.training.evaluation import evaluate, is_healthy
from parts.training.log import Log
from parts.training.recompute import recompute_cheap_activations
from parts.training.run import Run


@dataclass
class Settings(ModelConfig):  # the model's own settings are at the top of model.py
    variants: list | str = ""  # ideas from variants/ to switch on, separated by commas
    # Data
    dataset: dict | str = "stdlib"  # a name under data/, a path or hf:OWNER/NAME; or several, mapped to weights
    curriculum: list = field(default_factory=list)  # stages, each (end as a fraction of the run, {source: weight})
    tokenizer: str = ""  # only for hf: streams: a .model file, a dataset, a run or a Hugging Face name
    text_field: str = ""  # only for hf: streams: the field that holds the text; found if not given
    stride: Count = 0  # tokens between the starts of training windows; 0 is block_size, less overlaps them
    batch_size: Count = 16  # rows in one forward pass
    gradient_accumulation_steps: Count = 1  # forward passes in one update, counted over all processes
    seed: Count = 1337  # of the starting weights, the order of the data and dropout
    # Schedule
    max_iters: Count = 2000  # updates in the run
    epochs: Amount = 0.0  # if above 0, passes over the training data, in place of max_iters
    learning_rate: Amount = 1e-3  # at its peak
    min_lr: Amount = AUTO  # where the decay ends; follows learning_rate (a tenth of it)
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"  # after warmup; wsd holds the peak, then falls linearly
    warmup_iters: Count = 100  # updates of linear rise to the peak
    lr_decay_iters: Count = AUTO  # the update at which min_lr is reached; follows max_iters
    decay_fraction: Amount = 0.4  # the share of lr_decay_iters that wsd spends falling
    # Optimizer
    optimizer: str = "adamw"  # adamw, muon, or the name of a class in torch.optim
    optimizer_args: dict = field(default_factory=dict)  # further arguments for a torch.optim class
    beta1: Amount = 0.9  # AdamW's memory of the gradient
    beta2: Amount = 0.95  # AdamW's memory of its square
    weight_decay: Amount = 0.1  # on matrices; never on norms, gates or biases
    muon_lr: Amount = AUTO  # Muon's peak rate for the hidden matrices; follows learning_rate (ten times it)
    muon_momentum: Amount = 0.95  # Muon's memory of the gradient
    grad_clip: Amount = 1.0  # the largest global gradient norm; 0 does not clip
    max_skipped: Count = 10  # give up after this many non-finite steps in a row
    # Evaluation and logging
    eval_interval: Count = 250  # steps between evaluations, each followed by a save; 0 is at the end only
    eval_iters: Count = 20  # batches of each split in an evaluation; 0 is the whole validation split
    patience: Count = 0  # stop after this many evaluations without a new best; 0 never does
    log_interval: Count = 10  # steps between lines of the log
    sample_tokens: Count = 0  # print a sample of this length at each evaluation
    tensorboard_log: bool = False  # also log to out_dir/tensorboard
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "wrenlm"  # its project
    wandb_run_name: str = ""  # its name for the run; out_dir's by default
    # Starting, saving and stopping
    out_dir: str = "out/stdlib"  # where checkpoints and metrics go
    init_from: str = "scratch"  # or a model to fine-tune: a run, a .pt file, or a Hugging Face name or folder
    resume: bool = False  # continue although settings changed; those not given come from the checkpoint
    overwrite: bool = False  # discard the run in out_dir
    save_interval: Count = 0  # steps between further saves of latest.pt
    keep_last: Count = 0  # also keep this many of the latest saves, as recent_STEP.pt
    snapshot_interval: Count = 0  # steps between saves that are kept for good, as snapshot_STEP.pt
    stop_after: Count = 0  # save and leave at this step, with the schedule unchanged
    max_minutes: Amount = 0.0  # save and leave after this long
    dry_run: bool = False  # time a few steps, project the run's duration, and write nothing
    # Hardware
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the matmuls; weights stay float32
    compile: bool | Literal["auto"] = "auto"  # torch.compile; auto if the run is long enough to repay it

    def __post_init__(self) -> None:
        super().__post_init__()
        self.min_lr = self.learning_rate / 10 if self.min_lr is AUTO else self.min_lr
        self.lr_decay_iters = self.max_iters if self.lr_decay_iters is AUTO else self.lr_decay_iters
        self.muon_lr = self.learning_rate * 10 if self.muon_lr is AUTO else self.muon_lr
        for name in ("batch_size", "gradient_accumulation_steps", "learning_rate", "max_skipped"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be above 0")
        if max(self.beta1, self.beta2, self.muon_momentum) >= 1 or self.decay_fraction > 1:
            raise ValueError("beta1, beta2 and muon_momentum must be below 1, and decay_fraction at most 1")


def learning_rate_at(step: int, cfg: Settings) -> float:
    """The rate of the update that follows `step` earlier ones."""
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / cfg.warmup_iters
    if cfg.schedule == "constant":
        return cfg.learning_rate
    start = max(cfg.warmup_iters, cfg.lr_decay_iters * (1 - cfg.decay_fraction) if cfg.schedule == "wsd" else 0)
    done = min(1, max(0, step - start) / max(1, cfg.lr_decay_iters - start))
    height = 1 - done if cfg.schedule == "wsd" else (1 + math.cos(math.pi * done)) / 2
    return cfg.min_lr + height * (cfg.learning_rate - cfg.min_lr)


def _build_optimizer(model: Transformer, cfg: Settings) -> Any:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    if cfg.optimizer == "adamw" and not cfg.optimizer_args:
        return torch.optim.AdamW(groups, cfg.learning_rate, (cfg.beta1, cfg.beta2), fused=True)
    from parts.training.optimizers import build_other_optimizer

    return build_other_optimizer(model, groups, cfg)


def _accumulate(net: Any, batches: list[Batch], autocast: Any, scaler: GradScaler, world: World) -> dict[str, Any]:
    """Gradients of the step's mean objective. Returns this process's part of each metric, still on the device."""
    counts = torch.stack([(batch.targets != IGNORE).sum() for batch in batches])
    shares = counts / world.sum(counts.sum()).clamp(min=1)  # of the step's tokens, over all processes
    parts: dict[str, Any] = defaultdict(float)
    for batch, share in zip(batches, shares, strict=True):
        # Gradients cross between processes once a step, with the last micro-batch.
        with net.no_sync() if world.size > 1 and batch is not batches[-1] else nullcontext():
            with autocast:
                output = net(*batch)
            scaler.scale(output.objective * share * world.size).backward()  # DDP divides by world.size
        for name, value in {"loss": output.loss, "accuracy": output.accuracy, **output.terms}.items():
            parts[name] += value.detach() * share
    return parts | {"tokens": counts.sum()}


def _update(net: Any, batches: list[Batch], optimizer: Any, autocast: Any, scaler: GradScaler, run: Run) -> dict:
    """One step of training, and its metrics."""
    cfg, world, step = run.cfg, run.world, run.progress.step
    lr = learning_rate_at(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)
    while True:
        devices.seed_dropout(world.device, cfg.seed, step, world.rank)
        net.zero_grad()
        parts = _accumulate(net, batches, autocast, scaler, world)
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(net.parameters(), cfg.grad_clip or math.inf)
        # The step's one wait for the device. Every rank reads the same sums, so all skip, and all stop, together.
        sums = world.read_sums(parts | {"grad_norm": norm / world.size, "stop": bool(run.stop_request)})
        finite = math.isfinite(sums["loss"] + sums["grad_norm"])
        if finite:
            optimizer.step()
        scaler.update()
        # If only fp16's gradients overflowed, the scaler has just lowered its scale: try the same batches again.
        if finite or not math.isfinite(sums["loss"]) or scaler.get_scale() <= 1:
            return sums | {"lr": lr, "finite": finite}


def _distribute_and_compile(model: Transformer, autocast: Any, run: Run) -> nn.Module:
    cfg, world, data = run.cfg, run.world, run.data
    net: Any = model
    if world.size > 1:
        net = DistributedDataParallel(model, gradient_as_bucket_view=True)
        net.broadcast_buffers = False  # they are constants
        # DDP regroups gradients after its first pass. With that pass behind it, a resumed run rounds as any other.
        _accumulate(net, [data.example(1)], autocast, GradScaler(enabled=False), world)
    flops = devices.flops_per_token(model, cfg) * data.rows_per_step * cfg.block_size * cfg.max_iters / world.size
    wanted = devices.worth_compiling(world.device, flops) if cfg.compile == "auto" else cfg.compile
    note(f"compile: {'on' if wanted else 'off'}")
    if wanted:
        # torch.compile fails at its first call, not when it wraps, so make that call now, with each shape of batch.
        with devices.compiler_fallback(insist=cfg.compile is True), net.no_sync() if world.size > 1 else nullcontext():
            compiled: Any = torch.compile(net, dynamic=False)
            for rows in data.micro_batch_sizes():
                with autocast:
                    output = compiled(*data.example(rows))
                output.objective.backward()
            return compiled
    if world.device.type == "cpu" and cfg.n_embd >= 256 and not cfg.activation_checkpointing:
        recompute_cheap_activations(model.blocks)  # as the compiler would; in a narrow model it is not worth the time
    return net


def main() -> None:
    run = Run(Settings)  # the command line, resolved against whatever out_dir already holds
    cfg: Settings = run.cfg
    world, data, progress = run.world, run.data, run.progress
    if run.has_nothing_to_do():
        return world.leave()

    torch.manual_seed(cfg.seed)
    model = build_model(run.settings, run.starting_weights).to(world.device)
    optimizer = _build_optimizer(model, cfg)
    dtype = devices.choose_dtype(cfg.dtype, world.device)
    autocast = devices.autocast(world.device, dtype)
    scaler = GradScaler(world.device.type, enabled=dtype == torch.float16)  # keeps small fp16 gradients from vanishing
    run.describe(model, dtype)
    if not is_healthy(model, data, autocast):
        raise UserError("the model's loss or gradients are not finite before any training. Try --dtype=float32.")
    net = _distribute_and_compile(model, autocast, run)
    run.begin(optimizer, scaler)
    steps = data.steps(progress.step)
    if cfg.dry_run:
        from parts.training.dry_run import project_run

        return project_run(run, lambda: _update(net, next(steps), optimizer, autocast, scaler, run))

    stopping = False
    with closing(Log(run, model, dtype)) as log:
        while True:
            # First what is due at this step. Coming first, it also redoes an evaluation that a signal cut short.
            scores = {}
            if run.evaluation_due:
                with autocast:
                    scores = evaluate(model, data, progress.eval_rows, run.stop_request)
                progress.record |= scores
                stopping |= not scores
            if run.every(cfg.log_interval) or "val_loss" in progress.record or progress.skipped_in_a_row:
                log.write(progress.record)
            if progress.skipped_in_a_row >= cfg.max_skipped:
                raise run.divergence()
            stopping |= run.finished or 0 < cfg.stop_after <= progress.step
            if scores or stopping or run.save_due:
                if is_healthy(model, data, autocast):  # broken weights never replace a checkpoint
                    run.save(model, optimizer, scaler, scores.get("val_loss"))
                elif stopping:
                    raise run.divergence()
            if stopping or run.finished:
                break

            began = time.perf_counter()
            metrics = _update(net, next(steps), optimizer, autocast, scaler, run)
            stopping = metrics.pop("stop") > 0
            progress.count_step(int(metrics["tokens"]), metrics.pop("finite"), run.seconds)
            progress.record = log.step(metrics, time.perf_counter() - began)
        log.conclude()
    world.leave()


if __name__ == "__main__":
    run_script(main, first_to_fail)
