"""--fsdp: weights, gradients and optimizer state sharded by rows over the ranks, and checkpoints to match.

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
from parts.distributed import World, local_copy, unsharded
from parts.errors import DamagedCheckpoint, UserError
from parts.files import Checkpoint

# What the .metadata of a folder of shards is made of. It is a pickle, and anything else in it could run code.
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
    """A sharded model with the weights of rank 0's `whole` one. On the other ranks, `whole` has no memory."""
    from torch.distributed.fsdp import fully_shard

    _refuse_unshardable(settings, world)
    group = settings["fsdp_group"]
    if group in (0, world.size):
        mesh = init_device_mesh(world.device.type, (world.size,))
    else:
        mesh = init_device_mesh(world.device.type, (world.size // group, group), mesh_dim_names=("replicate", "shard"))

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
            tensor.copy_(local_copy(world.on_main(tensors[name].detach), tensor))
    return model


def _pass_on_reports(block: nn.Module) -> None:
    """FSDP's hook would give the block a copy of its Context, and what the block reports would be lost.

    So the block gets a Context of its own, hidden from that hook inside a function, and its reports are repeated
    afterwards. Starting with no reports also lets torch.compile reuse one graph for all blocks.
    """
    contexts: list[Context] = []  # the model's, and the block's

    def hide(_: nn.Module, inputs: tuple[Tensor, Context]) -> tuple[Tensor, Callable[[], Context]]:
        x, ctx = inputs
        contexts[:] = [ctx, replace(ctx, terms={})]
        return x, lambda: contexts[1]

    def reveal(_: nn.Module, inputs: tuple[Tensor, Callable[[], Context]]) -> tuple[Tensor, Context]:
        return inputs[0], inputs[1]()

    def repeat_reports(*_: object) -> None:
        for name, (weight, values) in contexts.pop().terms.items():
            for value in values:
                contexts[0].report(name, value, weight)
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
    """Each rank writes its shards. Returns what is left for the .pt file."""
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:  # torch.save wraps the system's error, which would not reach the other ranks
                raise error.__context__ or error from None

    name = world.on_main(lambda: f"shards/{checkpoint['step']:08d}-{uuid.uuid4().hex[:8]}")
    world.on_main(lambda: (folder / name).mkdir(parents=True))
    if world.any(not (folder / name).is_dir()):
        raise UserError(f"with fsdp every machine writes to {folder}, so it must be on a file system that they share.")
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
            "Free some space or put the permissions right, and run the command again."
        ) from None
    mine = [*(folder / name).glob(f"__{world.rank}_*"), *([folder / name / ".metadata"] if world.rank == 0 else [])]
    parts = world.gather({file.name: checksum(file) for file in mine})
    checksums = {file: value for part in parts for file, value in part.items()}
    without_tensors = {"model": {}, "optimizer": checkpoint["optimizer"] | {"state": {}}}
    # Other state that a fork has added to the checkpoint is stored whole.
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
    """With the weights from the folder of shards, and for each tensor of the optimizer a function that reads it."""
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
    saved["model"] |= {name: saved["model"][twin] for name, twin in saved["tied"].items()}
    return saved


def _tensors_in(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """As torch.distributed.checkpoint stores them: each process's rows of a tensor, somewhere in one of the files."""
    with open(folder / ".metadata", "rb") as file:
        metadata = _MetadataOnly(file).load()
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
            raise UserError(f"a sharded checkpoint asks for {module}.{name}, which is no part of one. It is not read.")
        return super().find_class(module, name)
