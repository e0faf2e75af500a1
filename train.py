"""Train a language model on prepared text. Running the same command again continues the run.

python train.py --dataset=mine --out_dir=out/mine --budget_minutes=3
python train.py --out_dir=out/mine --budget_minutes=20 --resume
python train.py --init_from=out/mine --dataset=chats --out_dir=out/chat
torchrun --nproc_per_node=8 train.py config/42M.py
"""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from model import AUTO, Amount, Count, Free, ModelConfig, Output, Shape, Transformer
from parts import devices
from parts.data.batches import Batch, Data
from parts.distributed import first_to_fail
from parts.errors import run_script
from parts.training import checks, optimizers
from parts.training.log import Log, describe_run, project_run
from parts.training.pace import Pace
from parts.training.placement import place_model, warm_up
from parts.training.run import Run, stored_settings
from parts.training.scoring import evaluate
from parts.training.settings import Once, settle


@dataclass
class Settings(ModelConfig):  # the model's own settings, and what Shape and Free mean, are at the top of model.py
    # The model
    variants: Shape[list | str] = ""  # ideas from variants/ to switch on, separated by commas
    # Data
    dataset: dict | str = "stdlib"  # a name under data/, a path or hf:OWNER/NAME; or several, mapped to weights
    curriculum: list = field(default_factory=list)  # stages, each (end as a fraction of the run, {source: weight})
    tokenizer: Free[str] = ""  # for streams and others' token files: a .model file, dataset, run or Hugging Face name
    text_field: str = ""  # only for hf: streams: the field that holds the text; found if not given
    stride: Count = 0  # tokens between the starts of training windows; 0 is block_size, less overlaps them
    shift_windows: bool = False  # cut the text into windows at other places in each epoch
    batch_size: Count = 16  # rows in one forward pass
    gradient_accumulation_steps: Count = 1  # forward passes in one update, counted over all processes
    seed: Count = 1337  # of the starting weights, the order of the data and dropout
    # Schedule
    max_iters: Count = 2000  # updates in the run
    epochs: Amount = 0.0  # if above 0, passes over the training data, in place of max_iters
    budget_minutes: Amount = 0.0  # if above 0, choose what is not given, for the best model in this time
    budget_flops: Amount = 0.0  # likewise for this much arithmetic, with the same result on any machine
    learning_rate: Amount = 1e-3  # at its peak
    min_lr: Amount = AUTO  # where the decay ends; follows learning_rate (a tenth of it)
    schedule: Literal["cosine", "wsd", "constant", "averaged"] = "cosine"  # after warmup; wsd holds, then falls
    warmup_iters: Count = AUTO  # updates of linear rise to the peak; follows max_iters (a tenth, and at most 100)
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
    sampled_softmax: Count = 0  # if above 0, training scores only this many ids: the targets, and others at random
    max_skipped: Free[Count] = 10  # give up after this many non-finite steps in a row
    # Evaluation and logging
    eval_interval: Free[Count] = 250  # steps between evaluations, each followed by a save; 0 is at the end only
    eval_iters: Free[Count] = 20  # batches of each split in an evaluation; 0 is the whole validation split
    patience: Free[Count] = 0  # stop after this many evaluations without a new best; 0 never does
    check_causal: Free[bool] = True  # stop if the model sees later tokens, or decodes differently with a cache
    log_interval: Free[Count] = AUTO  # steps between logged lines; by default 10, of which two a minute are printed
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
    allow_changed_model: Once[bool] = False  # take stored weights although this code computes other logits from them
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
    merge_passes: Free[bool] = True  # on a GPU, join or divide the passes to fit its memory; the update is the same
    fsdp: Free[bool] = False  # shard weights, gradients and optimizer state over the processes
    fsdp_group: Free[Count] = 0  # processes that share one copy, such as a machine's 8; 0 is all
    timeout_minutes: Once[Amount] = 30.0  # how long processes wait for one that hangs

    def __post_init__(self) -> None:
        self.followed = [key for key, value in vars(self).items() if value is AUTO]  # a resume works these out again
        if self.out_std is AUTO and self.optimizer.lower() == "muon":
            self.out_std = 0.0  # each block starts as the identity, which suits Muon and slows AdamW
        super().__post_init__()
        self.min_lr = self.learning_rate / 10 if self.min_lr is AUTO else self.min_lr
        self.warmup_iters = min(100, self.max_iters // 10) if self.warmup_iters is AUTO else self.warmup_iters
        self.lr_decay_iters = self.max_iters if self.lr_decay_iters is AUTO else self.lr_decay_iters
        self.muon_lr = self.learning_rate * 10 if self.muon_lr is AUTO else self.muon_lr
        self.log_interval = 10 if self.log_interval is AUTO else self.log_interval
        for name in ("batch_size", "gradient_accumulation_steps", "learning_rate", "max_skipped", "timeout_minutes"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be above 0")
        if max(self.beta1, self.beta2, self.muon_momentum) >= 1 or self.decay_fraction > 1:
            raise ValueError("beta1, beta2 and muon_momentum must be below 1, and decay_fraction at most 1")
        if self.schedule in ("cosine", "wsd") and not self.min_lr and self.lr_decay_iters < self.max_iters:
            raise ValueError("the steps after lr_decay_iters would have a rate of 0. Give --lr_decay_iters=auto")
        if self.sampled_softmax and self.curriculum:
            raise ValueError("sampled_softmax counts on one mix of the data, which a curriculum changes. Leave one out")
        if self.budget_minutes and self.budget_flops:
            raise ValueError("give either budget_minutes or budget_flops")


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
    groups = [  # a group's "lr_scale", if it has one, multiplies the schedule's rate
        {"params": [weight for weight in trained if weight.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in trained if weight.dim() < 2], "weight_decay": 0.0},
    ]
    if cfg.optimizer == "adamw" and not cfg.optimizer_args:
        return torch.optim.AdamW(groups, cfg.learning_rate, (cfg.beta1, cfg.beta2), fused=True)
    return optimizers.build_other_optimizer(model, groups, cfg)


def forward_batch(net: nn.Module, batch: Batch, cfg: Settings) -> Output:
    """Training, evaluation and every check call the model through this: a teacher or noise on the input goes here.

    `net.training` is true only in training. docs/code.md has an example.
    """
    return net(batch.tokens, batch.targets, batch.sources)


def train(cfg: Settings, data: Data, run: Run, pace: Pace) -> None:
    world, progress, forward = run.world, run.progress, partial(forward_batch, cfg=cfg)
    dtype = devices.choose_dtype(cfg.dtype, world.device)
    scaler = GradScaler(world.device.type, enabled=dtype == torch.float16)  # keeps small fp16 gradients from vanishing

    # The model and the optimizer are built in the same way every time, and then given any stored state.
    model, net = place_model(cfg, data, run, dtype, scaler)  # `net` is `model` over the processes, or compiled
    if run.has_nothing_to_do(cfg):
        return
    optimizer = _build_optimizer(model, cfg)
    optimizers.restore(optimizer, scaler, run.stored, cfg, world)
    describe_run(cfg, model, data, dtype)
    checks.check_before_training(model, forward, data, dtype, cfg)
    progress.flops_per_token = progress.flops_per_token or checks.count_flops(model, forward, data)
    net = warm_up(model, net, forward, data, dtype, progress.flops_per_token)

    def evaluate_log_and_save(log: Log) -> None:
        """Each if it is due. Weights that are broken, or that cheat, never replace a checkpoint."""
        if cfg.dry_run:
            return
        scores = {}
        if progress.evaluation_is_due(cfg):
            checks.check_causal(model, forward, data, cfg)
            with devices.autocast(world.device, dtype):
                scores = evaluate(model, forward, data, progress.eval_rows, run.stop)
            progress.record |= scores
        log.write_if_due()
        if progress.skipped_in_a_row >= cfg.max_skipped:
            raise log.divergence()
        if not (scores or run.save_is_due(cfg)):
            return
        if checks.is_healthy(model, forward, data, dtype):
            if scores:  # counted only now, so that the best on disk is the best counted
                progress.count_evaluation(scores["val_loss"])
            checkpoint = {
                "step": progress.step,
                "model": model.state_dict(),
                "settings": stored_settings(cfg),
                "model_settings": list(asdict(model.config)),  # code that lacks one of these refuses the file
                "probe": model.probe(),  # and so does code that computes something else
                "tokenizer": data.tokenizer.state(),
                "source": run.source,
                # The rest is for resuming.
                "optimizer": optimizer.state_dict(),
                "scaler": scaler.state_dict(),
                "progress": asdict(progress),
                "data": data.state(progress.step),
                "followed": cfg.followed,
            }
            run.save(cfg, checkpoint)
        elif run.is_over(cfg):
            raise log.divergence()

    with run.begin(cfg, data.tokenizer.fingerprint), Log(cfg, run, data, model) as log:
        evaluate_log_and_save(log)  # where we start: a fine-tune's base, or a step whose evaluation was cut short
        pace.start(max(world.gather(run.clock())))
        while not run.is_over(cfg) and not (cfg.dry_run and pace.has_timed_enough):
            began, lr = run.clock(), learning_rate_at(progress.step, cfg)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1.0)
            batches = data.batches(progress.step)
            shares, scored_tokens = data.shares(batches)
            devices.seed_dropout(world.device, cfg.seed, progress.step, world.rank)

            # The gradients of the step's mean objective.
            net.zero_grad()
            metrics: dict[str, Tensor | float] = defaultdict(float)  # each is logged as its mean over the processes
            for batch, share in zip(batches, shares, strict=True):
                with world.sharing_gradients(net, batch is batches[-1]):  # once a step, with the last pass
                    with devices.autocast(world.device, dtype):
                        output = forward_batch(net, batch, cfg)
                    scaler.scale(output.objective * share).backward()
                for name, value in {"loss": output.loss, "accuracy": output.accuracy, **output.terms}.items():
                    metrics[name] += value.detach() * share
            scaler.unscale_(optimizer)
            metrics["grad_norm"] = optimizers.clip_gradients(optimizer, cfg.grad_clip)

            # The update, unless something is not finite. All else that the processes must agree on rides along.
            wants_to_stop = run.stop.is_asked or run.save_failed or data.error is not None
            means = world.mean(metrics | {"scored": scored_tokens, "stop": wants_to_stop, "clock": run.clock()})
            means["finite"] = (means["loss"] + means["grad_norm"]).isfinite().float()
            read = devices.read_later(means)
            if optimizers.step_is_safe(optimizer, means["finite"]):
                optimizer.step()
            scaler.update()
            measured = read()  # the step's one wait, while the device is still busy with the optimizer
            if not measured["finite"] and optimizers.only_fp16_overflowed(scaler, measured["loss"]):
                continue  # the same step again, at a lower scale
            progress.count_step(data.tokens_per_step, measured.pop("scored"), measured.pop("finite"))
            if cfg.schedule == "averaged":
                optimizers.average_weights(optimizer, progress.step, cfg.max_iters, cfg.decay_fraction)

            run.stop.is_agreed = measured.pop("stop") > 0
            pace.lap(measured.pop("clock"))
            vars(cfg).update(pace.corrections(cfg, progress.step))  # a budget's length, once, by the speed so far
            log.step(measured | {"lr": lr}, run.clock() - began)
            evaluate_log_and_save(log)
        log.conclude(run.close(cfg))


def main() -> None:
    # One `cfg` from here on. A budget tries its models by calling `train` for silent dry runs.
    cfg, data, run, pace = settle(Settings, train)
    steps_left = cfg.max_iters - run.progress.step
    train(cfg, data, run, pace)
    run.world.leave()
    if error := run.stop.error or data.error:  # which stopped the run, and has waited for its save
        raise error
    if cfg.dry_run and pace.laps:
        project_run(data, steps_left, pace.step_seconds)


if __name__ == "__main__":
    run_script(main, first_to_fail)
