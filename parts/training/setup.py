"""Fitting a plain model to the hardware: joining the processes, placing the model, distributing and compiling it."""

import os
from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.amp import GradScaler

from configurator import Values
from model import Score, Transformer
from parts import devices
from parts.assembly import build_model
from parts.data.batches import Data
from parts.errors import note
from parts.processes import World
from parts.training.evaluation import score_in_chunks
from parts.training.progress import UNDER_TORCHRUN

if TYPE_CHECKING:
    from parts.training.start import Start


def join(device: torch.device, timeout_minutes: float) -> World:
    """All the processes that torchrun started, or just this one."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return World(device)
    from parts.training import distributed

    return distributed.join(device, timeout_minutes)


def first_to_fail(explained: bool) -> bool:
    if not UNDER_TORCHRUN:
        return True
    from parts.training import launcher

    return launcher.first_to_fail(explained)


def place_model(settings: Values, start: "Start | None", data: Data, dtype: torch.dtype, dry_run: bool) -> Transformer:
    """A new model, or one with the weights of `start`, on this process's device: whole, or with fsdp sharded."""
    world, width = data.world, settings["n_embd"]
    roughly = width * (4 * settings["n_layer"] * (width + settings["mlp_hidden"]) + settings["vocab_size"])
    if dry_run or world.device.type == "cuda" or roughly > 5e7:
        from parts.training import memory

        memory.fit(settings, data, dtype, dry_run)  # refuses what cannot fit, and uses the room of a large GPU
    if settings["fsdp"] and world.size > 1:
        from parts.sharding import build_sharded_model

        origin, added = (start.origin, start.added_variants(settings)) if start else (None, [])
        return build_sharded_model(settings, origin, added, world)
    if settings["fsdp"]:
        note("fsdp has no effect on a single process: start several with torchrun")
    model = (start.build_model(settings) if start else build_model(settings)).to(world.device)
    if world.size > 1:
        from parts.training.distributed import copy_from_main

        copy_from_main([*model.parameters(), *model.buffers()])
    return model


def distribute_and_compile(
    model: Transformer, data: Data, dtype: torch.dtype, scaler: GradScaler, compile: bool | Literal["auto"], fsdp: bool
) -> tuple[nn.Module, Score | None]:
    """What to call in place of the model, and the `score` to give it."""
    world, score = data.world, score_in_chunks(model, data.rows_per_pass, scaler)
    net: nn.Module = model
    data.equal_passes = sharded = fsdp and world.size > 1
    if world.size > 1 and not sharded:
        from parts.training import distributed

        net = distributed.replicate(model, data, dtype, score)

    tokens = data.rows_per_step * data.cfg.block_size * data.total_steps / world.size
    worthwhile = devices.worth_compiling(world.device, devices.flops_per_token(model) * tokens)
    wanted = worthwhile if compile == "auto" else compile
    note(f"compile: {'on' if wanted else 'off'}")
    if not wanted:
        return net, score
    from parts.training import compiling

    return compiling.compile_model(net, model, score, data, dtype, sharded, insist=compile is True)
