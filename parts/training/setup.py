"""Setting a run up. The plain case is here, and every other is handed to a file of its own."""

import os
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.amp import GradScaler

from configurator import Values
from model import ModelConfig, Score, Transformer
from parts import devices
from parts.data.batches import Data
from parts.data.datasets import find_dataset, open_prepared
from parts.errors import note
from parts.files import Checkpoint
from parts.processes import World
from parts.training.evaluation import score_in_chunks
from parts.training.folder import RunFolder
from parts.training.log import Log
from parts.training.progress import UNDER_TORCHRUN, Progress

if TYPE_CHECKING:
    from parts.protocols import DataSettings
    from parts.training.start import Request, Start

_WORTH_COMPILING = {"cpu": 3e14, "cuda": 5e15}  # FLOPs in a process: enough to earn back the minute that it takes
_MORE_TO_LOG = ("curriculum", "sample_tokens", "tensorboard_log", "wandb_log")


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


def find_start(asked: "Request", world: World) -> tuple[RunFolder, "Start | None"]:
    """The run's folder, and the weights to start from: its own, or a model's to fine-tune. None for a new model."""
    is_plain = asked.init_from == "scratch" and not (asked.resume or asked.overwrite or asked.fsdp or asked.keep_last)
    if is_plain and world.on_main(lambda: not any(Path(asked.out_dir).expanduser().glob("*"))):  # it is empty
        return RunFolder(asked.out_dir, world), None
    from parts.training.start import look_for_weights

    return look_for_weights(asked, world)


def open_data(cfg: "DataSettings", world: World, saved: Checkpoint | None = None) -> Data:
    is_plain = isinstance(cfg.dataset, str) and not (cfg.tokenizer or cfg.text_field)
    if is_plain and (folder := find_dataset(str(cfg.dataset))) and (folder / "meta.json").is_file():
        return Data(*open_prepared(str(cfg.dataset), folder), cfg, world)
    from parts.data.blends import open_blend

    return open_blend(cfg, world, saved)


def place_model(settings: Values, start: "Start | None", data: Data, dtype: torch.dtype, dry_run: bool) -> Transformer:
    """A new model, or one with the weights of `start`, on this process's device: whole, or with fsdp sharded."""
    world, width = data.world, settings["n_embd"]
    roughly = width * (4 * settings["n_layer"] * (width + settings["mlp_hidden"]) + settings["vocab_size"])
    if dry_run or world.device.type == "cuda" or roughly > 5e7:
        from parts.training import memory

        memory.fit(settings, data, dtype, dry_run)  # refuses what cannot fit, and uses the room of a large GPU
    if start or settings["variants"] or settings["fsdp"]:
        from parts.training.building import build_on_device

        return build_on_device(settings, start, world)
    model = Transformer(ModelConfig(**{entry.name: settings[entry.name] for entry in fields(ModelConfig)}))
    model.init_weights()
    return model.to(world.device)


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

    tokens = data.tokens_per_step * data.total_steps / world.size
    worthwhile = devices.flops_per_token(model) * tokens > _WORTH_COMPILING.get(world.device.type, float("inf"))
    wanted = worthwhile if compile == "auto" else compile
    note(f"compile: {'on' if wanted else 'off'}")
    if not wanted:
        return net, score
    from parts.training import compiling

    return compiling.compile_model(net, model, score, data, dtype, sharded, insist=compile is True)


def open_log(settings: Values, folder: RunFolder, progress: Progress, model: Transformer, data: Data) -> Log:
    if data.world.device.type != "cuda" and not any(settings[key] for key in _MORE_TO_LOG):
        return Log(settings, folder, progress, data)
    from parts.training.full_log import FullLog

    return FullLog(settings, folder, progress, data, model)
