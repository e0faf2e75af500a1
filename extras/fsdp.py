"""--fsdp shards the weights, gradients and optimizer state by rows over the ranks, and saves sharded checkpoints.

A sharded checkpoint is the usual .pt file without its large tensors. Those are in the folder shards/STEP-ID/ beside it,
and the file has that folder's name and checksums. torch's modules for this take seconds to import, so they are
imported where they are used.
"""

import io
import pickle
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

from configurator import Values
from model import Context, Transformer
from parts.assembly import build_model
from parts.distributed import World, local_part, unsharded
from parts.errors import DamagedCheckpoint, UserError
from parts.files import Checkpoint

# A shard folder's .metadata file is a pickle. Only these classes may be loaded from it, since others could run code.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


def shard_model(whole: Transformer, settings: Values, world: World) -> Transformer:
    """Return a sharded model with the weights of rank 0's `whole` model. On the other ranks, `whole` has no memory."""
    from torch.distributed.fsdp import fully_shard

    _refuse_unshardable(settings, world)

    # Shard over all ranks, or shard within each group of ranks and replicate across the groups.
    group = settings["fsdp_group"]
    if group in (0, world.size):
        mesh = init_device_mesh(world.device.type, (world.size,))
    else:
        mesh = init_device_mesh(world.device.type, (world.size // group, group), mesh_dim_names=("replicate", "shard"))

    # Build the model without memory, shard it, and then allocate only this rank's shards.
    with torch.device("meta"):
        model = build_model(settings)
    model.sample_candidates = whole.sample_candidates
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
        _pass_on_reports(block)
    fully_shard(model, mesh=mesh)  # The rest is one unit, because the head may be tied to the embedding.
    model.to_empty(device=world.device)

    # Send the weights one tensor at a time, so that only rank 0 ever holds them all.
    tensors = dict([*whole.named_parameters(), *whole.named_buffers()])
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.copy_(local_part(world.on_main(tensors[name].detach), tensor))
    return model


def _pass_on_reports(block: nn.Module) -> None:
    """Make a block's calls of ctx.report reach the model. FSDP's hook would copy the Context, and they would be lost.

    The block gets its own Context, which is wrapped in a function while FSDP's hook runs. Afterwards, its reports are
    copied to the model's Context. Starting with no reports also lets torch.compile reuse one graph for all blocks.
    """
    contexts: list[Context] = []  # During a forward pass, this is [the model's Context, the block's Context].

    def hide(_: nn.Module, inputs: tuple[Tensor, Context]) -> tuple[Tensor, Callable[[], Context]]:
        x, ctx = inputs
        contexts[:] = [ctx, replace(ctx, terms={})]
        return x, lambda: contexts[1]

    def reveal(_: nn.Module, inputs: tuple[Tensor, Callable[[], Context]]) -> tuple[Tensor, Context]:
        return inputs[0], inputs[1]()

    def repeat_reports(*_: object) -> None:
        model_ctx, block_ctx = contexts
        for name, (weight, values) in block_ctx.terms.items():
            for value in values:
                model_ctx.report(name, value, weight)
        contexts.clear()

    block.register_forward_pre_hook(torch.compiler.disable(hide), prepend=True)
    block.register_forward_pre_hook(torch.compiler.disable(reveal))
    block.register_forward_hook(torch.compiler.disable(repeat_reports))


def _refuse_unshardable(settings: Values, world: World) -> None:
    if world.size % (settings["fsdp_group"] or world.size):
        raise UserError(f"fsdp_group ({settings['fsdp_group']}) must divide the number of ranks ({world.size}).")
    if settings["optimizer"] not in ("adamw", "muon") or settings["optimizer_args"]:
        raise UserError(f"fsdp needs adamw or muon, without optimizer_args. It cannot use {settings['optimizer']}.")
    if settings["sample_tokens"]:
        raise UserError("fsdp does not work with sample_tokens. Run sample.py on the run's checkpoints instead.")


def save_shards(checkpoint: Checkpoint, folder: Path, world: World) -> Checkpoint:
    """Write each rank's shards, and return the rest of the checkpoint for the .pt file."""
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:  # Unwrap torch.save's OSError, or it would not reach the other ranks.
                raise error.__context__ or error from None

    # Rank 0 creates the folder, and every rank must be able to see it.
    name = world.on_main(lambda: f"shards/{checkpoint['step']:08d}-{uuid.uuid4().hex[:8]}")
    world.on_main(lambda: (folder / name).mkdir(parents=True))
    if world.any(not (folder / name).is_dir()):
        raise UserError(f"with fsdp every machine writes to {folder}, so it must be on a file system that they share.")

    # Write the weights and the optimizer state. A tied head is stored only once, as the embedding.
    is_tied = checkpoint["settings"]["tie_embeddings"] and "head.weight" in checkpoint["model"]
    tied = {"head.weight": "embedding.weight"} if is_tied else {}
    tensors = {f"model/{key}": tensor for key, tensor in checkpoint["model"].items() if key not in tied}
    for index, state in checkpoint["optimizer"]["state"].items():
        tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
    try:
        dcp.save(tensors, storage_writer=Writer(folder / name))
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise UserError(
            f"cannot write {folder / name}: {error}. What was saved before is intact. "
            "Free some space or fix the permissions, and run the command again."
        ) from None

    # Each rank computes the checksums of the files that it wrote.
    own_files = list((folder / name).glob(f"__{world.rank}_*"))
    if world.rank == 0:
        own_files.append(folder / name / ".metadata")
    checksums_by_rank = world.gather({file.name: checksum(file) for file in own_files})
    checksums = {file: value for of_rank in checksums_by_rank for file, value in of_rank.items()}

    # Any other tensors that a fork has added to the checkpoint are stored whole.
    without_tensors = {"model": {}, "optimizer": checkpoint["optimizer"] | {"state": {}}}
    return tree_map_only(Tensor, unsharded, checkpoint | without_tensors) | {
        "shards": name,
        "checksums": checksums,
        "tied": tied,
    }


def checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


def read_shards(saved: Checkpoint) -> Checkpoint:
    """Add the weights from the shard folder to `saved`. Each optimizer tensor is added as a function that reads it."""
    folder = saved["file"].parent / saved["shards"]
    try:
        for name, expected in saved["checksums"].items():
            if checksum(folder / name) != expected:
                raise DamagedCheckpoint(f"{saved['file']} needs {folder / name}, which is damaged")
        for name, read in _tensors_in(folder).items():
            part, _, key = name.partition("/")
            if part == "model":
                saved["model"][key] = read()
            else:
                index, _, key = key.partition("/")
                saved["optimizer"]["state"].setdefault(int(index), {})[key] = read
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{saved['file']} needs {error.filename}, which is missing") from None
    saved["model"] |= {name: saved["model"][original] for name, original in saved["tied"].items()}
    return saved


def _tensors_in(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a function for each stored tensor that reads it whole."""
    with open(folder / ".metadata", "rb") as file:
        metadata = _MetadataOnly(file).load()

    # torch.distributed.checkpoint stores each rank's rows of a tensor at some offset in one of the files.
    places = defaultdict(list)
    for index, place in metadata.storage_data.items():
        places[index.fqn].append((tuple(index.offset), Path(place.relative_path).name, place.offset, place.length))

    def read(name: str) -> Tensor:
        parts = []
        for _, file_name, offset, length in sorted(places[name]):
            with open(folder / file_name, "rb") as file:
                file.seek(offset)
                parts.append(torch.load(io.BytesIO(file.read(length)), map_location="cpu", weights_only=True))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    return {name: partial(read, name) for name in places}


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise UserError(
                f"a sharded checkpoint asks for {module}.{name}, which a real one never needs, so it was not loaded."
            )
        return super().find_class(module, name)
