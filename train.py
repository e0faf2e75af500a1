"""Train a language model on prepared text. Running the same command again continues the run.

python train.py --dataset=mine --out_dir=out/mine --budget_minutes=3     # a new run
python train.py --out_dir=out/mine --budget_minutes=20 --resume          # change a setting: 20 minutes in all
python train.py --init_from=out/mine --dataset=chats --out_dir=out/chat  # a fine-tune
torchrun --nproc_per_node=8 train.py config/42M.py                       # eight GPUs
"""

import math
import os
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal

# torch's idle CPU threads normally spin for milliseconds, which makes training very slow beside other programs.
# Let them sleep instead. Waking them has a cost too, so on Linux they first spin for some microseconds.
# OpenMP reads these variables when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "800")

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from model import AUTO, Amount, Count, Free, ModelConfig, Output, Shape, Transformer
from parts import checks, devices, memory, optimizers, timing
from parts.batches import Batch, Corpus, Data
from parts.distributed import first_to_fail, join_ranks
from parts.errors import run_script
from parts.files import Checkpoint
from parts.log import Log, LogSettings, describe_run, report_dry_run
from parts.restoring import build_initial_model, distribute_checkpoint
from parts.run import Once, Run, RunSettings, stored_settings
from parts.scoring import Scores, evaluation_batches
from parts.settings import build_config, check_settings, read_command, resolve_settings


# Every field is a flag, such as --batch_size=32, and its comment is its --help. More flags are inherited:
# the model's shape from model.py, out_dir and resuming from parts/run.py, and logging from parts/log.py.
# The top of model.py explains AUTO and the types Shape, Free, Count and Amount.
# A setting of type Once[...] applies to one command, and is not stored in the checkpoint.
# parts/ does not import this file, so many of its functions read the settings from a dict, vars(cfg).
@dataclass
class Settings(RunSettings, LogSettings, ModelConfig):
    # The model
    variants: Shape[list | str] = ""  # files in variants/ that change the model, such as moe,mtp
    head_start: bool = False  # compute better initial weights from the training text; see extras/head_start.py
    # Data
    dataset: dict | str = "stdlib"  # a name under data/, a path or hf:OWNER/NAME; or a mix, as {name: weight}
    curriculum: list = field(default_factory=list)  # mixes in turn, each (end as a fraction of the run, {name: weight})
    tokenizer: Free[str] = ""  # for hf: streams and other programs' tokens: the path of a tokenizer, dataset or run
    text_field: str = ""  # only for hf: streams: the column that holds the text; detected if not given
    stride: Count = 0  # tokens between the starts of training rows; 0 is block_size, and less makes rows overlap
    shift_windows: bool = False  # cut the text into rows at different offsets in each epoch
    batch_size: Count = 16  # a step has batch_size x gradient_accumulation_steps rows of block_size tokens
    gradient_accumulation_steps: Count = 1  # the GPUs divide a step's rows, and run their shares in micro-batches
    seed: Count = 1337  # for the initial weights, the order of the data, and dropout
    # Schedule
    max_iters: Count = 2000  # optimizer steps in the run
    epochs: Amount = 0.0  # if above 0, passes over the training data, in place of max_iters
    budget_minutes: Amount = 0.0  # if above 0, choose the settings that are not given, for the best model in this time
    budget_flops: Amount = 0.0  # the same for this many FLOPs, which gives the same run on any machine
    learning_rate: Amount = 1e-3  # the peak learning rate
    min_lr: Amount = AUTO  # the learning rate at the end of the decay; auto is learning_rate / 10
    schedule: Literal["cosine", "wsd", "constant", "averaged"] = "cosine"  # wsd is warmup-stable-decay
    warmup_iters: Count = AUTO  # steps of linear warmup; auto is max_iters / 10, and at most 100
    lr_decay_iters: Count = AUTO  # the step at which min_lr is reached; auto is max_iters
    decay_fraction: Amount = 0.4  # the last part of the run, where wsd decays, or averaged averages the weights
    # Optimizer
    optimizer: str = "adamw"  # adamw, muon, or the name of a class in torch.optim
    optimizer_args: dict = field(default_factory=dict)  # more arguments for a class in torch.optim
    beta1: Amount = 0.9  # AdamW's decay rate for the mean of the gradient
    beta2: Amount = 0.95  # AdamW's decay rate for the mean of the squared gradient
    weight_decay: Amount = 0.1  # applied to matrices, and not to norms, gates or biases
    muon_lr: Amount = AUTO  # Muon's peak learning rate, for the matrices in the blocks; auto is 10 x learning_rate
    muon_momentum: Amount = 0.95  # Muon's decay rate for the mean of the gradient
    muon_split: bool = False  # Muon treats a tall matrix as several square ones, which learns faster
    grad_clip: Amount = 1.0  # clip the global gradient norm to this; 0 does not clip
    sampled_softmax: Count = 0  # if above 0, train on the logits of about this many ids: the targets and random ones
    max_skipped: Free[Count] = 10  # give up after this many steps in a row whose loss or gradient is not finite
    # Evaluation
    eval_interval: Free[Count] = 250  # steps between evaluations, each followed by a checkpoint; 0 is only at the end
    eval_iters: Free[Count] = AUTO  # batches per evaluation; auto is a fixed 65,536 tokens, and 0 is the whole split
    patience: Free[Count] = 0  # stop early after this many evaluations without a new best val_loss; 0 never does
    check_causal: Free[bool] = True  # stop if the model sees later tokens, or decodes differently with a KV cache
    # Hardware
    device: Free[str] = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Free[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"  # for autocast; weights stay in float32
    compile: Free[bool | Literal["auto"]] = "auto"  # use torch.compile; auto does if the run is long enough to gain
    merge_passes: Free[bool] = True  # size micro-batches to fit the memory; if False, each has up to batch_size rows
    fsdp: Free[bool] = False  # shard the weights, gradients and optimizer state over the ranks
    fsdp_group: Free[Count] = 0  # ranks that share one sharded copy, such as the 8 of a machine; 0 is all
    timeout_minutes: Once[Amount] = 30.0  # how long the ranks wait for one that hangs

    def __post_init__(self) -> None:
        # Fill in the auto settings, except eval_iters. A checkpoint lists them, so that --resume computes them again.
        self.auto_settings = [key for key, value in vars(self).items() if value is AUTO]
        if self.out_std is AUTO and self.optimizer.lower() == "muon":
            self.out_std = 0.0  # Each block then starts as the identity, which helps Muon but slows AdamW.
        super().__post_init__()
        if self.min_lr is AUTO:
            self.min_lr = self.learning_rate / 10
        if self.warmup_iters is AUTO:
            self.warmup_iters = min(100, self.max_iters // 10)
        if self.lr_decay_iters is AUTO:
            self.lr_decay_iters = self.max_iters
        if self.muon_lr is AUTO:
            self.muon_lr = self.learning_rate * 10
        if self.log_interval is AUTO:
            self.log_interval = 10
        check_settings(vars(self))


def learning_rate_at(step: int, cfg: Settings) -> float:
    """The learning rate of a step, counted from 0: a linear warmup, and then the schedule."""
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / cfg.warmup_iters
    if cfg.schedule in ("constant", "averaged"):
        return cfg.learning_rate

    # Cosine decays right after the warmup. wsd holds the peak first, and then decays linearly.
    decay_start: float = cfg.warmup_iters
    if cfg.schedule == "wsd":
        decay_start = max(decay_start, cfg.lr_decay_iters * (1 - cfg.decay_fraction))
    decay_steps = max(1, cfg.lr_decay_iters - decay_start)
    decayed = min(1, max(0, step - decay_start) / decay_steps)  # from 0 to 1
    if cfg.schedule == "wsd":
        factor = 1 - decayed
    else:
        factor = (1 + math.cos(math.pi * decayed)) / 2
    return cfg.min_lr + factor * (cfg.learning_rate - cfg.min_lr)


def build_optimizer(model: Transformer, cfg: Settings) -> Optimizer:
    # Only matrices get weight decay. A group may also have an "lr_scale", which multiplies its learning rate.
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in trained if weight.dim() < 2], "weight_decay": 0.0},
    ]
    betas = (cfg.beta1, cfg.beta2)
    if cfg.optimizer == "adamw" and not cfg.optimizer_args:
        return torch.optim.AdamW(groups, cfg.learning_rate, betas, fused=True)
    if cfg.optimizer.lower() == "muon":
        from extras.muon import build_muon

        return build_muon(model, groups, vars(cfg))
    return optimizers.build_torch_optimizer(cfg.optimizer, groups, cfg.learning_rate, betas, cfg.optimizer_args)


def forward_batch(net: nn.Module, batch: Batch, cfg: Settings) -> Output:
    """Training and evaluation both call the model here, so this is the place to add distillation or input noise."""
    return net(batch.tokens, batch.targets, batch.sources)


def autocast(device: torch.device, cfg: Settings) -> torch.autocast:
    """Mixed precision: inside this context, matmuls run in 16 bits, unless the dtype is float32."""
    dtype = devices.choose_dtype(cfg.dtype, device)
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # The cache would keep a 16-bit copy of every weight, even with FSDP and activation checkpointing.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def set_up_model(
    cfg: Settings, data: Data, base: Checkpoint | None, is_new_run: bool
) -> tuple[Transformer, nn.Module, float]:
    """Return the model, the wrapped `net` that training calls, and the FLOPs per token. `base` is for a fine-tune."""
    world = data.world
    forward = partial(forward_batch, cfg=cfg)
    memory.fit_micro_batches(vars(cfg), data)  # This sets data.micro_batch_rows to what fits in memory.

    # Rank 0 makes the initial weights. Both DDP and FSDP then copy them to the other ranks.
    torch.manual_seed(cfg.seed)
    model = build_initial_model(vars(cfg), base, world)
    if cfg.head_start and is_new_run:
        from extras.head_start import give_head_start

        world.on_main(partial(give_head_start, model, data))
    if 0 < cfg.sampled_softmax < cfg.vocab_size:
        from extras.sampled_softmax import candidate_sampler

        model.sample_candidates = candidate_sampler(model, data, cfg.sampled_softmax)

    net: nn.Module
    if cfg.fsdp and world.is_distributed:
        from extras.fsdp import shard_model

        net = model = shard_model(model, vars(cfg), world)
    elif world.is_distributed:
        net = DistributedDataParallel(model.to(world.device), gradient_as_bucket_view=True)
        net.broadcast_buffers = False  # The loop broadcasts the buffers itself, since FSDP needs that too.
    else:
        net = model.to(world.device)
    if world.is_distributed:
        # DDP rebuilds its gradient buckets after its first pass, which changes the rounding. So make a throwaway
        # pass now, and a resumed run will round exactly as an unbroken one does.
        timing.forward_backward(net, forward, data.example(1), autocast(world.device, cfg))

    # Compiling takes a minute or more, which only a long run earns back. On auto, a failure is not an error.
    flops_per_token = timing.count_flops(model, forward, data)
    flops_per_rank = flops_per_token * data.tokens_per_step * cfg.max_iters / world.size
    if devices.should_compile(cfg.compile, flops_per_rank, world.device):
        with devices.compiler_fallback(insist=cfg.compile is True):
            compiled: nn.Module = torch.compile(net, dynamic=False)  # type: ignore[assignment]
            timing.trigger_compilation(compiled, forward, data, autocast(world.device, cfg))
            net = compiled
    return model, net, flops_per_token


def measure_step(cfg: Settings, corpus: Corpus, seconds: float) -> timing.StepCost:
    """Time a throwaway model for about `seconds`. A budget calls this for each model that it considers."""
    data = Data(corpus, cfg)
    model, net, flops_per_token = set_up_model(cfg, data, base=None, is_new_run=False)
    optimizer = build_optimizer(model, cfg)
    forward = partial(forward_batch, cfg=cfg)
    step_seconds = timing.time_steps(net, optimizer, forward, data, autocast(data.world.device, cfg), seconds)
    return timing.StepCost(step_seconds, flops_per_token * data.tokens_per_step)


@torch.no_grad()
def evaluate(model: Transformer, data: Data, cfg: Settings, run: Run) -> dict[str, float]:
    """val_loss, train_loss and the other metrics, on the same rows every time. Empty if a stop interrupts it."""
    metrics: dict[str, float] = {}
    for split in ("val", "train"):
        scores = Scores(data.world)
        for batch in evaluation_batches(data, split, run.progress.eval_rows):
            # A failed read sets data.error instead of raising it, so that all ranks can stop together and save.
            if data.world.any(run.stop.is_requested or data.error):
                run.stop.is_agreed = True
                return {}
            with checks.evaluating(model), autocast(data.world.device, cfg):
                scores.add(forward_batch(model, batch, cfg), batch)
        metrics |= scores.of_split(split, data, run.progress.eval_rows)
    return metrics


def main() -> None:
    # Settings, ranks and data. A rank is one of the processes that torchrun starts, one for each GPU.
    # Later sources of settings override earlier ones: defaults, the checkpoint, config files, flags.
    # `given` is only what the user set. `launch` has what is needed first, such as the device and out_dir.
    given, launch = read_command(Settings)
    world = join_ranks(devices.choose_device(launch.device), launch.timeout_minutes)
    run = Run(launch, world)  # This looks in out_dir for a checkpoint to continue from.
    # `settings` adds the stored and default values to `given`. `corpus` is the opened datasets.
    settings, corpus = resolve_settings(Settings, given, run)
    budget = None
    if settings["budget_minutes"] or settings["budget_flops"]:
        from extras.budget.planner import Budget

        budget = Budget(Settings, corpus, run, measure_step)
        settings = budget.choose_settings(settings, given)
    cfg = build_config(Settings, settings, corpus)
    data = corpus.data_loader(cfg, run.saved)
    progress = run.progress  # The run's counters, such as the step and the best val_loss. A resume restores them.
    if not run.saved and cfg.eval_iters is not AUTO:  # On auto, eval_rows stays None, which means the default sample.
        # This is stored, so that a resume is evaluated on the same rows, whatever its batch_size and eval_iters.
        progress.eval_rows = cfg.eval_iters * cfg.batch_size

    def is_finished() -> bool:
        is_out_of_patience = 0 < cfg.patience <= progress.evaluations_since_best
        return progress.step >= cfg.max_iters or is_out_of_patience

    def is_stopping() -> bool:
        # Ctrl-C, SIGTERM or --max_minutes sets stop.is_requested on one rank, and the loop makes all ranks agree.
        # --stop_after=N pauses the run at step N.
        return run.stop.is_agreed or 0 < cfg.stop_after <= progress.step

    if run.has_nothing_to_do(cfg, is_finished()):
        return world.leave()

    # The model and the optimizer. The scaler is only for float16, whose small gradients would round to zero.
    model, net, progress.flops_per_token = set_up_model(cfg, data, run.base, is_new_run=not run.saved)
    optimizer = build_optimizer(model, cfg)
    # Record the options, such as beta2. On a resume, distribute_checkpoint then keeps any that you have changed.
    optimizers.record_options(optimizer)
    is_float16 = devices.choose_dtype(cfg.dtype, world.device) == torch.float16
    scaler = torch.amp.GradScaler(world.device.type, enabled=is_float16)
    describe_run(vars(cfg), data, run, model)

    # Catch the usual mistakes of an edited model, such as a layer that sees later tokens.
    forward = partial(forward_batch, cfg=cfg)
    guard = checks.ModelChecks(model, forward, data, autocast(world.device, cfg))
    guard.check_before_training(cfg.check_causal)

    # Resuming. To keep state of your own, such as an EMA of the weights, load it here and add it to checkpoint() below.
    # The data loader has no state, because the rows of a step follow from the seed and the step number.
    if run.saved:
        # Only rank 0 has read the file. This sends each rank the state dicts that it must load.
        saved = distribute_checkpoint(run.saved, model, optimizer, vars(cfg), world)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"]:
            scaler.load_state_dict(saved["scaler"])
        run.check_model_is_unchanged(model)
        del saved  # It holds a second copy of the weights.

    if cfg.dry_run:
        step_seconds = timing.time_steps(net, optimizer, forward, data, autocast(world.device, cfg), seconds=5)
        report_dry_run(data, cfg.max_iters - progress.step, step_seconds)
        return world.leave()

    def checkpoint() -> Checkpoint:
        return {
            "step": progress.step,
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scaler": scaler.state_dict(),
            "progress": asdict(progress),
            "settings": stored_settings(cfg),
            "tokenizer": data.tokenizer.state(),
            "data": data.state(progress.step),  # fingerprints, so that a resume notices different data
            "probe": model.probe(),  # a few logits, so that loading notices an edited model
            "model_settings": list(asdict(model.config)),  # only the names, so that loading notices one that is gone
            "followed": cfg.auto_settings,  # the names of the settings on auto, which follow from other settings
        }

    def evaluate_log_and_save(log: Log) -> None:
        """Do what is due after a step. Every rank calls this, but only rank 0 prints and writes."""
        # A fine-tune also evaluates its base model, at step 0, as the val_loss to beat.
        is_base_model = progress.step == 0 and cfg.init_from != "scratch"
        evaluation_is_due = progress.every(cfg.eval_interval) or is_finished() or is_base_model
        scores = {}
        if evaluation_is_due and not progress.is_evaluated:  # A resumed run may have evaluated this step already.
            if cfg.check_causal:
                guard.check_causal()
            scores = evaluate(model, data, cfg, run)
        # progress.record is this step's line of metrics.jsonl. Once it holds val_loss, progress.is_evaluated is true.
        progress.record |= scores
        log.write_if_due()

        # Weights that are not finite never replace a good checkpoint.
        if progress.skipped_in_a_row >= cfg.max_skipped:
            raise log.divergence_error()
        is_last_step = is_finished() or is_stopping()
        if scores or run.save_is_due(is_last_step):
            if guard.weights_are_finite():
                if scores:
                    progress.count_evaluation(scores["val_loss"])
                run.save(checkpoint())
            elif is_last_step:
                raise log.divergence_error()

    with run.begin(cfg, data, checkpoint), Log(vars(cfg), run, data, model) as log:
        evaluate_log_and_save(log)
        while not is_finished() and not is_stopping():
            started = run.clock()

            # Set the learning rate.
            lr = learning_rate_at(progress.step, cfg)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1.0)

            # Forward and backward over this rank's micro-batches, accumulating the gradients. A micro-batch's
            # weight is its share of all the step's targets, times the number of ranks, which DDP then divides by.
            batches = data.batches(progress.step)
            loss_weights, target_count = data.loss_weights(batches)
            devices.seed_dropout(world.device, cfg.seed, progress.step, world.rank)
            model.zero_grad()
            metrics: dict[str, Tensor | float] = defaultdict(float)  # Whatever you add here is logged.
            for batch, loss_weight in zip(batches, loss_weights, strict=True):
                # DDP all-reduces the gradients in backward(). no_sync() skips that until the last micro-batch.
                skip_sync = hasattr(net, "no_sync") and batch is not batches[-1]
                with net.no_sync() if skip_sync else nullcontext():  # type: ignore[operator]
                    with autocast(world.device, cfg):
                        output = forward_batch(net, batch, cfg)
                    scaler.scale(output.objective * loss_weight).backward()
                for name, value in {"loss": output.loss, "accuracy": output.accuracy, **output.terms}.items():
                    metrics[name] += value.detach() * loss_weight

            # Clip the gradients.
            scaler.unscale_(optimizer)
            metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)

            # One all-reduce averages the metrics and the stop flag, so that all ranks skip or stop together.
            metrics["stop"] = run.stop.is_requested or data.error is not None
            means = world.mean(metrics)
            run.stop.is_agreed = means.pop("stop") > 0

            # Update the weights, unless the loss or a gradient is not finite. This test replaces scaler.step().
            is_finite = math.isfinite(means["loss"]) and math.isfinite(means["grad_norm"])
            if is_finite:
                optimizer.step()
                scaler.update()  # This raises float16's loss scale from time to time.
            elif is_float16:
                # If the loss is finite, only the scaled gradients overflowed. Then repeat the step with a lower scale.
                was_lowered = optimizers.lower_loss_scale(scaler)  # It is False once the scale is at its minimum.
                if was_lowered and math.isfinite(means["loss"]):
                    continue
            world.broadcast(model.buffers())  # If a buffer changes in training, every rank takes rank 0's.

            progress.count_step(data.tokens_per_step, target_count, is_finite)
            if cfg.schedule == "averaged":
                # The optimizer's state holds a mean of the weights, which replaces them after the last step.
                optimizers.average_weights(optimizer, progress.step, cfg.max_iters, cfg.decay_fraction)
            if budget:
                # Once in a run, a budget adjusts max_iters to the measured speed.
                vars(cfg).update(budget.correct_length(vars(cfg)))

            log.record_step(means | {"lr": lr}, seconds=run.clock() - started)  # This starts a new progress.record.
            evaluate_log_and_save(log)

        # If a stop interrupted the last evaluation, the next command repeats it and finishes the run.
        finished = is_finished() and progress.is_evaluated
        if finished:
            run.finish()
        log.conclude(finished)
    world.leave()
    if data.error:  # A read error stopped the loop. It is raised only now that the checkpoint is saved.
        raise data.error


if __name__ == "__main__":
    run_script(main, first_to_fail)  # If several ranks fail alike, only the first prints the error.
