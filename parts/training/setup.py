"""Fitting a plain model to the hardware: joining the processes, placing the model, distributing and compiling it."""

import os
from typing import Literal

import torch
from torch import nn
from torch.amp import GradScaler

from configurator import Values
from model import Score, Transformer
from parts import devices
from parts.assembly import build_model
from parts.checkpoint_file import Checkpoint
from parts.data.batches import Data
from parts.errors import note
from parts.processes import World
from parts.training.evaluation import score_in_chunks


def join(device: torch.device, timeout_minutes: float) -> World:
    """All the processes that torchrun started, or just this one."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return World(device)
    from parts.training import distributed

    return distributed.join(device, timeout_minutes)


def first_to_fail(explained: bool) -> bool:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    from parts.training import distributed

    return distributed.first_to_fail(explained)


def fit_memory(settings: Values, data: Data, dtype: torch.dtype, dry_run: bool) -> None:
    """Refuse a model that cannot fit before building it, and use the room of a GPU that has plenty."""
    roughly = settings["n_embd"] * (settings["n_layer"] * (settings["n_embd"] + settings["mlp_hidden"]) * 4)
    if dry_run or data.world.device.type == "cuda" or roughly + settings["n_embd"] * settings["vocab_size"] > 5e7:
        from parts.training import memory

        memory.fit(settings, data, dtype, dry_run)


def place_model(settings: Values, origin: Checkpoint | None, world: World) -> Transformer:
    """A new model, or one with the weights of `origin`, on this process's device: whole, or with fsdp sharded."""
    added = []
    if origin:
        from parts.training.continuing import added_variants

        added = added_variants(origin, settings["variants"])
    if settings["fsdp"] and world.size > 1:
        from parts.sharding import build_sharded_model

        return build_sharded_model(settings, origin, added, world)
    if settings["fsdp"]:
        note("fsdp has no effect on a single process: start several with torchrun")
    if origin and "shards" in origin:
        from parts.sharding import gather_tensors

        world.on_main(lambda: gather_tensors(origin, ("model", "optimizer")))
    model = build_model(settings, origin.pop("model", None) if origin else None, added).to(world.device)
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
        from parts.training.distributed import replicate

        net = replicate(model)
        # DDP regroups gradients after its first pass. With that pass behind it, a resumed run rounds as any other.
        with devices.autocast(world.device, dtype):
            objective = net(*data.example(1), score=score).objective
        objective.backward()

    tokens = data.rows_per_step * data.cfg.block_size * data.total_steps / world.size
    worthwhile = devices.worth_compiling(world.device, devices.flops_per_token(model) * tokens)
    wanted = worthwhile if compile == "auto" else compile
    note(f"compile: {'on' if wanted else 'off'}")
    if wanted:
        from parts.training import compiling

        with devices.compiler_fallback(insist=compile is True):
            if not sharded:
                return compiling.compile_whole(net, model, data, dtype), None  # the compiler fuses the loss itself
            compiling.compile_blocks(model, world.device)
    return net, score
