"""--fsdp: weights, gradients and optimizer state sharded by rows over the processes, and checkpoints to match.

A sharded checkpoint is the usual .pt file without its large tensors. Those are in shards/STEP-ID/ beside it, written
by torch.distributed.checkpoint, and the file names that folder and holds its checksums.
"""

import math
import pickle
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from configurator import Values
from model import Transformer
from parts.assembly import build_model
from parts.checkpoint import checksum, read_checkpoint
from parts.devices import keep_freed_memory
from parts.errors import UserError
from parts.files import Checkpoint
from parts.processes import World

# What a .metadata file is made of. It is a pickle, and anything else in it could run code.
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


def build_sharded_model(settings: Values, origin: Checkpoint | None, added: list[str], world: World) -> Transformer:
    """Rank 0 builds the whole model on the CPU, just as a plain run would, and deals out its weights."""
    mesh = _mesh(settings, world)
    keep_freed_memory(False)  # on a CPU, gathering and freeing each block in turn would riddle the heap with holes
    with torch.device("meta"):
        model = build_model(settings)
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
        # FSDP's hook would pass on a copy of the Context, and what the block reports would be lost. Hide it from that.
        block.register_forward_pre_hook(lambda _, inputs: (inputs[0], lambda: inputs[1]), prepend=True)
        block.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1]()))
    fully_shard(model, mesh=mesh)  # the rest together, since the head may be the embedding
    model.to_empty(device=world.device)

    stored = origin.pop("model", None) if origin else None
    whole: dict[str, Tensor] = {}

    def build_whole() -> None:
        torch.manual_seed(settings["seed"])
        plain = build_model(settings, stored or None, added)
        whole.update([*plain.named_parameters(), *plain.named_buffers()])

    world.on_main(build_whole)
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            full = (
                whole.pop(name).to(world.device)
                if whole
                else torch.empty(tensor.shape, dtype=tensor.dtype, device=world.device)
            )
            dist.broadcast(full.detach(), 0)
            tensor.copy_(_own_part(full.detach(), tensor))
    if origin and "shards" in origin:
        _load(
            {f"model/{name}": tensor for name, tensor in model.state_dict().items() if name not in origin["tied"]},
            origin,
        )
    return model


def _mesh(settings: Values, world: World) -> DeviceMesh:
    group = settings["fsdp_group"] or world.size
    if world.size % group:
        raise UserError(f"fsdp_group ({group}) must divide the number of processes ({world.size}).")
    if settings["optimizer"] not in ("adamw", "muon") or settings["optimizer_args"]:
        raise UserError(
            f"fsdp works with adamw and muon, without optimizer_args, and not with {settings['optimizer']}."
        )
    if settings["sample_tokens"]:
        raise UserError("fsdp does not work with sample_tokens. Run sample.py on the run's checkpoints instead.")
    if group == world.size:
        return init_device_mesh(world.device.type, (group,))
    return init_device_mesh(world.device.type, (world.size // group, group), mesh_dim_names=("replicate", "shard"))


def _own_part(full: Tensor, like: Tensor) -> Tensor:
    """Without communication. Of a `full` that is mapped from a file, only this part is read."""
    if not isinstance(like, DTensor):
        return full
    mesh = like.device_mesh
    rows = math.ceil(len(full) / mesh.size(-1))
    mine = full[rows * mesh.get_local_rank(mesh.ndim - 1) :][:rows].to(like.device, copy=True)
    return DTensor.from_local(mine, mesh, like.placements, shape=like.shape, stride=like.stride())


def in_whole_matrices(mesh: DeviceMesh) -> Callable[[Callable[[Tensor], Tensor], Tensor, int], Tensor]:
    """For Muon, which needs whole matrices: processes trade some rows of all matrices for all rows of some."""
    group, size = mesh.get_group(mesh.ndim - 1), mesh.size(-1)

    def trade(parts: Tensor) -> Tensor:  # (processes, ...)
        received = torch.empty_like(parts := parts.contiguous())
        dist.all_to_all_single(received, parts, group=group)
        return received

    def share_work(work: Callable[[Tensor], Tensor], shards: Tensor, rows: int) -> Tensor:
        count, own_rows, rows_each = len(shards), shards.size(1), math.ceil(rows / size)
        padded = F.pad(shards, (0, 0, 0, rows_each - own_rows, 0, -count % size))
        matrices = trade(padded.unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)  # (count / size, rows, columns)
        results = F.pad(work(matrices[:, :rows]), (0, 0, 0, size * rows_each - rows))
        return trade(results.unflatten(1, (size, -1)).transpose(0, 1)).flatten(0, 1)[:count, :own_rows]

    return share_work


def save_tensors(checkpoint: Checkpoint, folder: Path, world: World) -> Checkpoint:
    """Each process writes its part. Returns what is left for the .pt file."""
    name = world.on_main(lambda: _new_folder(folder, checkpoint["step"]))
    if world.any(not (folder / name).is_dir()):
        raise UserError(f"with fsdp every machine writes to {folder}, so it must be on a file system that they share.")
    is_tied = checkpoint["settings"]["tie_embeddings"]
    tied = {"head.weight": "embedding.weight"} if is_tied and "head.weight" in checkpoint["model"] else {}
    tensors = {f"model/{key}": tensor for key, tensor in checkpoint["model"].items() if key not in tied}
    for index, state in checkpoint["optimizer"].items():
        tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
    try:
        dcp.save(tensors, storage_writer=_Writer(folder / name))
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise UserError(
            f"cannot write {folder / name}: {error}. What was saved before is intact. "
            "Free some space or put the permissions right, then run it again, without --overwrite."
        ) from None
    mine = [*(folder / name).glob(f"__{world.rank}_*"), *([folder / name / ".metadata"] if world.rank == 0 else [])]
    checksums = {
        key: value for part in world.gather({f.name: checksum(f) for f in mine}) for key, value in part.items()
    }
    return checkpoint | {"model": {}, "optimizer": {}, "shards": name, "checksums": checksums, "tied": tied}


def _new_folder(folder: Path, step: int) -> str:
    name = f"shards/{step:08d}-{uuid.uuid4().hex[:8]}"
    (folder / name).mkdir(parents=True)
    return name


def read_optimizer_state(saved: Checkpoint, optimizer: Optimizer) -> dict[int, dict[str, Tensor]]:
    """This process's part of it, from a checkpoint of either kind."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if "shards" not in saved:
        stored = read_checkpoint(saved["file"], peek=True)["optimizer"]
        return {
            index: {key: _own_part(full, weights[index]) if full.dim() else full.clone() for key, full in state.items()}
            for index, state in stored.items()
        }
    tensors = {}
    for key, like in _stored_tensors(saved, "optimizer").items():
        tensors[key] = torch.empty_like(weights[int(key.split("/")[1])]) if like.dim() else torch.empty(())
    return _by_index(_load(tensors, saved))


def gather_tensors(saved: Checkpoint, parts: tuple[str, ...]) -> None:
    """Read the "model", and perhaps the "optimizer", of a sharded checkpoint into it, whole and in one process."""
    for part in parts:
        tensors = {key: torch.empty_like(like, device="cpu") for key, like in _stored_tensors(saved, part).items()}
        _load(tensors, saved)
        if part == "optimizer":
            saved[part] = _by_index(tensors)
        else:
            saved[part] = {key.removeprefix("model/"): tensor for key, tensor in tensors.items()}
            saved[part] |= {name: saved[part][twin] for name, twin in saved["tied"].items()}


def _by_index(tensors: dict[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    state: dict[int, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        _, index, key = name.split("/")
        state.setdefault(int(index), {})[key] = tensor
    return state


def _stored_tensors(saved: Checkpoint, part: str) -> dict[str, Tensor]:
    """Their shapes and types."""
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for key, entry in _Reader(saved["file"].parent / saved["shards"]).read_metadata().state_dict_metadata.items()
        if key.startswith(f"{part}/") and isinstance(entry, TensorStorageMetadata)
    }


def _load(tensors: dict[str, Tensor], saved: Checkpoint) -> dict[str, Tensor]:
    """Fill `tensors`. Each process reads for itself."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(tensors, storage_reader=_Reader(saved["file"].parent / saved["shards"]), no_dist=True)
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise UserError(f"cannot read the shards of {saved['file']} (was the model edited since?): {error}") from None
    return tensors


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise UserError(f"a sharded checkpoint asks for {module}.{name}, which is no part of one. It is not read.")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *arguments: object, **options: object) -> Metadata:
        with open(Path(self.path, ".metadata"), "rb") as file:
            return _MetadataOnly(file).load()


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save wraps the system's error, which would not reach the other ranks
            raise error.__context__ or error from None
