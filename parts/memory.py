"""The memory that a run needs, estimated from shapes alone, and micro-batches that fit into it."""

import math
from typing import NamedTuple

import torch

from configurator import Values
from parts import devices
from parts.assembly import build_model
from parts.batches import Data
from parts.errors import UserError, note

_MAX_LAYERS_BUILT = 100  # Even on the meta device, building more layers than this would take long.
_MAX_MERGED_TOKENS = 2**15  # A larger micro-batch keeps a GPU no busier.
# Outside CUDA, a float32 batch has at most this many logits. That is nearly as fast, and takes much less memory.
_MAX_TRAINING_LOGITS = 2**24
_MAX_EVALUATION_LOGITS = 2**22


class ParameterCounts(NamedTuple):
    total: int
    trained: int
    gathered: int  # what FSDP holds unsharded at one time: two blocks, and everything outside the blocks


def fit_micro_batches(settings: Values, data: Data) -> None:
    """Choose the rows of a micro-batch, which does not change the step. Refuse a model that cannot fit at all."""
    world = data.world
    on_cuda = world.device.type == "cuda"
    if settings["merge_passes"] and not on_cuda:
        logits_per_token = min(settings["vocab_size"], settings["sampled_softmax"] or math.inf)
        max_logits = _MAX_TRAINING_LOGITS
        # In 16 bits every micro-batch casts the weights, so take larger ones, unless the user wants to save memory.
        is_16_bits = devices.choose_dtype(settings["dtype"], world.device) != torch.float32
        if is_16_bits and not settings["activation_checkpointing"]:
            max_logits *= 2
        max_rows = max_logits // (settings["block_size"] * logits_per_token)
        data.micro_batch_rows = _equal_parts(min(settings["batch_size"], data.rows_per_rank), max_rows)

    # Counting the parameters takes seconds, which a small model on a CPU can do without.
    width = settings["n_embd"]
    roughly = width * (4 * settings["n_layer"] * (width + settings["mlp_hidden"]) + settings["vocab_size"])
    if on_cuda or roughly >= 5e7 or settings["dry_run"]:
        _check_against_device(settings, data)
    data.eval_batch_rows = evaluation_rows(
        data.micro_batch_rows, settings["block_size"], settings["vocab_size"], world.device
    )
    if world.device.type == "cpu":
        # Each step needs again what the last one freed. FSDP frees whole blocks, which should go back to the system.
        devices.keep_freed_memory(not (settings["fsdp"] and world.is_distributed))


def evaluation_rows(batch_size: int, block_size: int, vocab_size: int, device: torch.device) -> int:
    """`batch_size`, or fewer rows where their logits would take much memory."""
    max_logits = 2**30 if device.type == "cuda" else _MAX_EVALUATION_LOGITS
    return _equal_parts(batch_size, max_logits // (block_size * vocab_size))


def _equal_parts(rows: int, max_rows: int) -> int:
    """The size of the fewest nearly equal parts of `rows` that have at most `max_rows` each."""
    parts = math.ceil(rows / max(1, max_rows))
    return math.ceil(rows / parts)


def _check_against_device(settings: Values, data: Data) -> None:
    world = data.world
    try:
        counts = count_parameters(settings)
    except (RuntimeError, NotImplementedError):  # A constructor needs the values of its tensors.
        return note("this model cannot be built on the meta device, so its memory is not estimated")
    shards = (settings["fsdp_group"] or world.size) if settings["fsdp"] else 1
    state = state_bytes(counts, settings, shards)
    dtype = devices.choose_dtype(settings["dtype"], world.device)
    casts = cast_weight_bytes(counts, settings, dtype)

    if world.device.type == "cuda" and settings["merge_passes"]:
        free, _ = torch.cuda.mem_get_info(world.device)  # Other programs may hold a part of the GPU.
        data.micro_batch_rows = min(
            world.gather(rows_that_fit(settings, data.rows_per_rank, dtype, free - state - casts))
        )

    if settings["dry_run"] and world.rank == 0:
        activations = activation_bytes(settings, min(data.rows_per_rank, data.micro_batch_rows), dtype) + casts
        print(f"{counts.total:,} parameters")
        print(f"estimated memory per rank: {_gb(state + activations)}, of which activations {_gb(activations)}")
        sharded = {ranks: state_bytes(counts, settings, ranks) + activations for ranks in (2, 8, 16, 64)}
        print("with --fsdp=True:", ", ".join(f"{_gb(size)} on each of {ranks}" for ranks, size in sharded.items()))

    available = devices.total_memory(world.device)
    if world.any(state > available):
        raise UserError(
            f"{counts.total:,} parameters need {_gb(state)} on each rank before any activations, and a rank "
            f"has {_gb(available)}. Make the model smaller, or shard it over more GPUs with --fsdp=True."
        )


def count_parameters(settings: Values) -> ParameterCounts:
    """Exact for up to 100 layers, and extrapolated beyond."""
    layers = min(settings["n_layer"], _MAX_LAYERS_BUILT)
    with torch.device("meta"):
        model = build_model(settings | {"n_layer": layers})

    def count(module: torch.nn.Module, only_trained: bool = False) -> int:
        return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not only_trained)

    unbuilt = settings["n_layer"] / layers - 1  # the blocks that were not built, as a multiple of those that were
    return ParameterCounts(
        total=round(count(model) + unbuilt * count(model.blocks)),
        trained=round(count(model, only_trained=True) + unbuilt * count(model.blocks, only_trained=True)),
        gathered=count(model) - count(model.blocks) + 2 * max(map(count, model.blocks)),
    )


def state_bytes(counts: ParameterCounts, settings: Values, shards: int) -> float:
    """The memory that each rank needs for weights, gradients and optimizer state, all in float32."""
    copies = 2  # A trained weight has a gradient, and at least one number of optimizer state.
    if settings["optimizer"] == "adamw":
        copies += 1
    if settings["schedule"] == "averaged":
        copies += 1
    unsharded = 4 * (counts.total + copies * counts.trained)
    if shards == 1:
        return unsharded
    return unsharded / shards + 8 * counts.gathered


def cast_weight_bytes(counts: ParameterCounts, settings: Values, dtype: torch.dtype) -> float:
    """Autograd keeps autocast's 16-bit copy of each matrix, unsharded, unless the backward pass recomputes it."""
    if dtype == torch.float32:
        return 0
    return dtype.itemsize * min(counts.total, counts.gathered if settings["activation_checkpointing"] else math.inf)


def activation_bytes(settings: Values, rows: int, dtype: torch.dtype) -> float:
    """The memory of one uncompiled forward and backward pass of the plain model."""
    width = settings["n_embd"]
    # These are bytes per token. The norms work in float32, and the rest in `dtype`.
    one_block = 4 * 6 * width + dtype.itemsize * (7 * width + 4 * settings["mlp_hidden"])
    if settings["activation_checkpointing"]:
        blocks = 4 * width * settings["n_layer"] + one_block
    else:
        blocks = one_block * settings["n_layer"]
    loss = 12 * settings["vocab_size"]  # the log-probabilities, their gradient, and the gradient of the logits
    return rows * settings["block_size"] * (blocks + loss)


def rows_that_fit(settings: Values, rows: int, dtype: torch.dtype, free_bytes: float) -> int:
    """The largest micro-batch that divides a rank's `rows` evenly, and fills at most half the free memory."""
    largest = settings["batch_size"]
    # Merging would change dropout's masks, and the memory of a variant is not known.
    if not settings["dropout"] and not settings["variants"]:
        largest = max(largest, _MAX_MERGED_TOKENS // settings["block_size"])
    for size in range(min(rows, largest), 1, -1):
        is_even = rows % size == 0 or size == settings["batch_size"]
        if is_even and activation_bytes(settings, size, dtype) <= free_bytes / 2:
            return size
    return 1


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
