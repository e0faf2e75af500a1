"""The memory that a run needs, estimated from shapes alone."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from parts.assembly import build_model
from parts.data.batches import Data
from parts.devices import total_memory
from parts.errors import UserError, note

if TYPE_CHECKING:
    from train import Settings

_MOST_LAYERS_BUILT = 100
_FULL_PASS = 2**15  # tokens. A larger pass keeps a GPU no busier


class Sizes(NamedTuple):
    parameters: int
    trained: int
    gathered: int  # parameters that a sharded run holds whole at one time: those outside the blocks, and two blocks


def count_parameters(cfg: "Settings") -> Sizes:
    """Exact, unless there are so many layers that even building them without memory would take long."""
    layers = min(cfg.n_layer, _MOST_LAYERS_BUILT)
    with torch.device("meta"):
        model = build_model(vars(cfg) | {"n_layer": layers})

    def count(module: torch.nn.Module, only_trained: bool = False) -> int:
        return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not only_trained)

    unbuilt = cfg.n_layer / layers - 1
    parameters, trained = (round(count(model, only) + unbuilt * count(model.blocks, only)) for only in (False, True))
    return Sizes(parameters, trained, count(model) - count(model.blocks) + 2 * max(map(count, model.blocks)))


def state_bytes(sizes: Sizes, cfg: "Settings", sharded_over: int) -> float:
    """Weights, gradients and the optimizer's state, in each process."""
    moments = 2 if cfg.optimizer == "adamw" else 1  # the least, for optimizers that keep more for some weights
    means = 1 if cfg.schedule == "averaged" else 0
    whole = 4 * (sizes.parameters + (1 + moments + means) * sizes.trained)
    return whole if sharded_over == 1 else whole / sharded_over + 8 * sizes.gathered


def activation_bytes(cfg: "Settings", rows: int, dtype: torch.dtype) -> float:
    """Of one uncompiled pass of the plain model. The norms' numbers are always float32."""
    width, hidden, size = cfg.n_embd, cfg.mlp_hidden, dtype.itemsize
    block = 4 * 6 * width + size * (7 * width + 4 * hidden)
    layers = cfg.n_layer
    blocks = 4 * width * layers + block if cfg.activation_checkpointing else block * layers
    return rows * cfg.block_size * (blocks + 8 * cfg.vocab_size)


def rows_per_pass(cfg: "Settings", rows: int, dtype: torch.dtype, spare_bytes: float) -> int:
    """The largest divisor of a process's `rows` that fills at most half the spare memory. The update is the same."""
    may_merge = not (cfg.dropout or cfg.variants)  # dropout's masks would change; a variant's memory is not known
    most = max(cfg.batch_size, _FULL_PASS // cfg.block_size if may_merge else 0)
    sizes = [size for size in range(1, min(rows, most) + 1) if rows % size == 0 or size == cfg.batch_size]
    return max((size for size in sizes if activation_bytes(cfg, size, dtype) <= spare_bytes / 2), default=1)


def fit_to_memory(cfg: "Settings", data: Data, dtype: torch.dtype, shows_estimate: bool) -> None:
    """Refuse a model that cannot fit before it is built, and on a GPU choose the size of a pass."""
    world, available = data.world, total_memory(data.world.device)
    roughly = cfg.n_embd * (4 * cfg.n_layer * (cfg.n_embd + cfg.mlp_hidden) + cfg.vocab_size)
    if roughly < 5e7 and world.device.type != "cuda" and not shows_estimate:  # counting would take seconds
        return
    try:
        sizes = count_parameters(cfg)
    except (RuntimeError, NotImplementedError):  # a constructor that needs its tensors' values
        return note("this model cannot be built on the meta device, so its memory is not estimated")
    state = state_bytes(sizes, cfg, (cfg.fsdp_group or world.size) if cfg.fsdp else 1)
    rows = math.ceil(data.rows_per_step / world.size)
    if world.device.type == "cuda" and cfg.merge_passes:
        spare = torch.cuda.mem_get_info(world.device)[0] - state  # other programs may hold part of the card
        data.rows_per_pass = min(world.gather(rows_per_pass(cfg, rows, dtype, spare)))
    if data.rows_per_pass not in (cfg.batch_size, min(rows, cfg.batch_size)):
        note(
            f"passes of {data.rows_per_pass} rows fit, and give the same update; --merge_passes=False keeps batch_size"
        )

    if shows_estimate and world.rank == 0:
        activations = activation_bytes(cfg, min(rows, data.rows_per_pass), dtype)
        print(f"{sizes.parameters:,} parameters")
        print(f"estimated memory a process: {_gb(state + activations)}, of which activations {_gb(activations)}")
        sharded = {count: state_bytes(sizes, cfg, count) + activations for count in (2, 8, 16, 64)}
        print("with --fsdp=True:", ", ".join(f"{_gb(size)} on each of {count}" for count, size in sharded.items()))
    if world.any(state > available):
        raise UserError(
            f"{sizes.parameters:,} parameters need {_gb(state)} in each process before any activations, and a process "
            f"has {_gb(available)}. Make the model smaller, or shard it over more GPUs with --fsdp=True."
        )


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
