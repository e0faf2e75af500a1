"""The memory that a run needs, estimated from shapes alone."""

import math
import os
from typing import NamedTuple

import torch

from configurator import Values
from parts.assembly import build_model
from parts.data.batches import Data
from parts.errors import UserError, note

_MOST_LAYERS_BUILT = 100
_FULL_PASS = 2**15  # tokens. A larger pass keeps a GPU no busier


class Sizes(NamedTuple):
    parameters: int
    trained: int
    gathered: int  # parameters that a sharded run holds whole at one time: those outside the blocks, and two blocks


def count_parameters(settings: Values) -> Sizes:
    """Exact, unless there are so many layers that even building them without memory would take long."""
    layers = min(settings["n_layer"], _MOST_LAYERS_BUILT)
    with torch.device("meta"):
        model = build_model(settings | {"n_layer": layers})

    def count(module: torch.nn.Module, only_trained: bool = False) -> int:
        return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not only_trained)

    unbuilt = settings["n_layer"] / layers - 1
    parameters, trained = (round(count(model, only) + unbuilt * count(model.blocks, only)) for only in (False, True))
    return Sizes(parameters, trained, count(model) - count(model.blocks) + 2 * max(map(count, model.blocks)))


def state_bytes(sizes: Sizes, settings: Values, sharded_over: int) -> float:
    """Weights, gradients and the optimizer's state, in each process."""
    moments = 2 if settings["optimizer"] == "adamw" else 1  # the least, for optimizers that keep more for some weights
    means = 1 if settings["schedule"] == "averaged" else 0
    whole = 4 * (sizes.parameters + (1 + moments + means) * sizes.trained)
    return whole if sharded_over == 1 else whole / sharded_over + 8 * sizes.gathered


def activation_bytes(settings: Values, rows: int, dtype: torch.dtype) -> float:
    """Of one uncompiled pass of the plain model. The norms' numbers are always float32."""
    width, hidden, size = settings["n_embd"], settings["mlp_hidden"], dtype.itemsize
    block = 4 * 6 * width + size * (7 * width + 4 * hidden)
    layers = settings["n_layer"]
    blocks = 4 * width * layers + block if settings["activation_checkpointing"] else block * layers
    return rows * settings["block_size"] * (blocks + 8 * settings["vocab_size"])


def device_bytes(device: torch.device) -> float:
    """What one process can have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def rows_per_pass(settings: Values, rows: int, dtype: torch.dtype, spare_bytes: float) -> int:
    """The largest whole number of batches that divides a process's `rows` and fills at most half the spare memory."""
    chosen = size = settings["batch_size"]
    if settings["dropout"] or settings["variants"]:  # dropout's masks would change; a variant's memory is not known
        return chosen
    for merged in range(2 * size, min(rows, _FULL_PASS // settings["block_size"]) + 1, size):
        if rows % merged == 0 and activation_bytes(settings, merged, dtype) <= spare_bytes / 2:
            chosen = merged
    return chosen


def fit(settings: Values, data: Data, dtype: torch.dtype, dry_run: bool) -> None:
    world, available = data.world, device_bytes(data.world.device)
    try:
        sizes = count_parameters(settings)
    except (RuntimeError, NotImplementedError):  # a constructor that needs its tensors' values
        return note("this model cannot be built on the meta device, so its memory is not estimated")
    state = state_bytes(sizes, settings, (settings["fsdp_group"] or world.size) if settings["fsdp"] else 1)
    rows = math.ceil(data.rows_per_step / world.size)
    if world.device.type == "cuda" and settings["merge_passes"]:
        spare = torch.cuda.mem_get_info(world.device)[0] - state  # other programs may hold part of the card
        data.rows_per_pass = min(world.gather(rows_per_pass(settings, rows, dtype, spare)))
    if data.rows_per_pass != settings["batch_size"]:
        note(
            f"passes of {data.rows_per_pass} rows fit, and give the same update; --merge_passes=False keeps batch_size"
        )

    if dry_run and world.rank == 0:
        activations = activation_bytes(settings, min(rows, data.rows_per_pass), dtype)
        print(f"{sizes.parameters:,} parameters")
        print(f"estimated memory a process: {_gb(state + activations)}, of which activations {_gb(activations)}")
        sharded = {count: state_bytes(sizes, settings, count) + activations for count in (2, 8, 16, 64)}
        print("with --fsdp=True:", ", ".join(f"{_gb(size)} on each of {count}" for count, size in sharded.items()))
    if world.any(state > available):
        raise UserError(
            f"{sizes.parameters:,} parameters need {_gb(state)} in each process before any activations, and a process "
            f"has {_gb(available)}. Make the model smaller, or shard it over more GPUs with --fsdp=True."
        )


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
