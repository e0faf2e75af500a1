"""A run's model, put to work: with its stored weights, on the device, over the processes, and compiled."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from model import Context, Transformer
from parts import devices
from parts.assembly import build_model, variant_names
from parts.checkpoint import check_probe
from parts.data.batches import Data
from parts.errors import note
from parts.training import sharding
from parts.training.chunked_loss import ScoreInChunks
from parts.training.cpu_kernels import speed_up_attention
from parts.training.memory import fit_to_memory
from parts.training.run import Run
from parts.training.sampled_softmax import SampledSoftmax, can_be_sampled
from parts.training.scoring import Forward

if TYPE_CHECKING:
    from train import Settings

_WORTH_COMPILING = {"cpu": 3e14, "cuda": 5e15}  # FLOPs in a process: enough to earn back the minute that it takes


def place_model(
    cfg: "Settings", data: Data, run: Run, dtype: torch.dtype, scaler: GradScaler
) -> tuple[Transformer, nn.Module]:
    """The model, and what to call in its place in training. Rank 0 builds it, and the others get its weights."""
    world, origin = run.world, run.origin
    fit_to_memory(cfg, data, dtype, shows_estimate=cfg.dry_run and not run.is_trial)
    built: list[Transformer] = []

    def build() -> bool:
        added = set(variant_names(cfg.variants)) - set(variant_names(origin["settings"]["variants"])) if origin else ()
        torch.manual_seed(cfg.seed)
        built.append(build_model(vars(cfg), origin.pop("model") if origin else None, list(added)))
        return not origin or check_probe(built[0], origin, cfg.allow_changed_model)

    if not world.on_main(build):
        run.forget_best("the model has changed")
        run.progress.flops_per_token = 0
    wants_sampling = 0 < cfg.sampled_softmax < cfg.vocab_size
    is_sampled = wants_sampling and world.on_main(lambda: can_be_sampled(built[0]))
    if wants_sampling and not is_sampled:
        note("this model's logits or loss need the whole vocabulary, so its softmax is not sampled")
    net: nn.Module
    if cfg.fsdp and world.is_group:
        net = model = _sharded(built.pop() if built else None, cfg, run)
    else:
        net = model = (built.pop() if built else build_model(vars(cfg))).to(world.device)
        if world.is_group:
            net = DistributedDataParallel(model, gradient_as_bucket_view=True)  # which copies rank 0's weights
            net.broadcast_buffers = False  # they are constants
        if world.device.type == "cpu":
            devices.keep_freed_memory(True)  # from here on, each step needs what the last one freed
    if is_sampled:
        vars(model)["score_tokens"] = SampledSoftmax(model, data)
    vars(model)["score"] = ScoreInChunks(model, scaler, cfg.sampled_softmax if is_sampled else 0)
    speed_up_attention(world.device, dtype)
    return model, net


def _sharded(built: Transformer | None, cfg: "Settings", run: Run) -> Transformer:
    sharding.refuse_unshardable(cfg, run.world)
    with torch.device("meta"):
        model = build_model(vars(cfg))
    sharding.shard(model, cfg.fsdp_group, run.world)
    whole = dict([*built.named_parameters(), *built.named_buffers()]) if built else {}
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.copy_(sharding.own_part(run.world.on_main(lambda: whole[name].detach()), tensor))  # noqa: B023
    return model


def warm_up(
    model: Transformer, net: nn.Module, forward: Forward, data: Data, dtype: torch.dtype, flops_per_token: float
) -> nn.Module:
    """`net`, compiled if that is wanted. The compiler fails only at its first call, so that is made here."""
    cfg, world = data.cfg, data.world

    def one_pass(module: nn.Module, rows: int, share_gradients: bool) -> None:
        with world.sharing_gradients(net, share_gradients):
            with devices.autocast(world.device, dtype):
                objective = forward(module, data.example(rows)).objective
            objective.backward()

    if net is not model:  # DDP regroups gradients after a first pass. With that behind it, a resume rounds alike
        one_pass(net, 1, share_gradients=True)
    flops = flops_per_token * data.tokens_per_step * cfg.max_iters / world.size
    is_wanted = flops > _WORTH_COMPILING.get(world.device.type, math.inf) if cfg.compile == "auto" else cfg.compile
    if not is_wanted:
        return net
    note("compiling the model, which may take a minute or more")
    with devices.compiler_fallback(insist=cfg.compile is True):
        if cfg.fsdp and world.is_group:
            torch.compile(lambda x: x + 1)(torch.zeros(2, device=world.device))  # failing within a pass would hang
            for block in model.blocks:  # one by one, as the weights are gathered between them
                block.forward = _compiled_for_training(block)
            return net
        if isinstance(model.score_tokens, SampledSoftmax):  # which looks at the targets to choose its work
            vars(model)["score"] = torch.compiler.disable(model.score)
        if world.device.type == "cuda":
            pad_vocabulary(model)
        compiled = cast(nn.Module, torch.compile(net, dynamic=False))
        mine = len(range(world.rank, data.rows_per_step, world.size))
        for rows in {min(mine, data.rows_per_pass), mine % data.rows_per_pass} - {0} or {1}:  # each size of pass
            one_pass(compiled, rows, share_gradients=False)
        return compiled
    return net


def _compiled_for_training(block: nn.Module) -> Callable[[Tensor, Context], Tensor]:
    """Evaluation and the checks stay eager. Their many shapes would use up the few compilations that torch allows."""
    plain, compiled = block.forward, torch.compile(block.forward, dynamic=False)

    def forward(x: Tensor, ctx: Context) -> Tensor:
        if not block.training:
            return plain(x, ctx)
        own = replace(ctx, terms={})  # what earlier blocks reported would make each block look new to the compiler
        x = compiled(x, own)
        for name, (weight, values) in own.terms.items():
            for value in values:
                ctx.report(name, value, weight)
        return x

    return forward


def pad_vocabulary(model: Transformer) -> None:
    if type(model.head) is nn.Linear and model.head.out_features % 64:  # a head of another class is left alone
        model.head.__class__ = _PaddedLinear


class _PaddedLinear(nn.Linear):
    """The same result from a matmul whose width is a multiple of 64, as a GPU's fast kernels need."""

    def forward(self, x: Tensor) -> Tensor:
        extra = -self.out_features % 64
        bias = None if self.bias is None else F.pad(self.bias, (0, extra))
        return F.linear(x, F.pad(self.weight, (0, 0, 0, extra)), bias)[..., : self.out_features]
