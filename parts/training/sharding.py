"""--fsdp: weights, gradients and optimizer state sharded by rows over the processes, and checkpoints to match.

A sharded checkpoint is the usual .pt file without its large tensors. Those are in shards/STEP-ID/ beside it, and the
file names that folder and holds its checksums. torch's modules for all this take seconds to import, so they wait.
"""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from model import Transformer
from parts.checkpoint import checksum
from parts.distributed import World
from parts.errors import UserError
from parts.files import Checkpoint

if TYPE_CHECKING:
    from train import Settings


def refuse_unshardable(cfg: "Settings", world: World) -> None:
    if world.size % (cfg.fsdp_group or world.size):
        raise UserError(f"fsdp_group ({cfg.fsdp_group}) must divide the number of processes ({world.size}).")
    if cfg.optimizer not in ("adamw", "muon") or cfg.optimizer_args:
        raise UserError(f"fsdp works with adamw and muon, without optimizer_args, and not with {cfg.optimizer}.")
    if cfg.sample_tokens:
        raise UserError("fsdp does not work with sample_tokens. Run sample.py on the run's checkpoints instead.")


def shard(model: Transformer, group: int, world: World) -> None:
    """Give a model that was built on `meta` this process's share of the memory, as yet unfilled."""
    from torch.distributed.fsdp import fully_shard

    if group in (0, world.size):
        mesh = init_device_mesh(world.device.type, (world.size,))
    else:
        mesh = init_device_mesh(world.device.type, (world.size // group, group), mesh_dim_names=("replicate", "shard"))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
        # FSDP's hook would pass on a copy of the Context, and what the block reports would be lost. Hide it from that.
        block.register_forward_pre_hook(lambda _, inputs: (inputs[0], lambda: inputs[1]), prepend=True)
        block.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1]()))
    fully_shard(model, mesh=mesh)  # the rest together, since the head may be the embedding
    model.to_empty(device=world.device)


def own_part(full: Tensor, like: Tensor) -> Tensor:
    """A copy of what this process keeps of `full`: its rows if `like` is sharded, and otherwise all."""
    if not (hasattr(like, "device_mesh") and full.dim()):
        return full.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None).clone()  # type: ignore[attr-defined]


def save_shards(checkpoint: Checkpoint, folder: Path, world: World) -> Checkpoint:
    """Each process writes its part. Returns what is left for the .pt file."""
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
            "Free some space or put the permissions right, then run it again, without --overwrite."
        ) from None
    mine = [*(folder / name).glob(f"__{world.rank}_*"), *([folder / name / ".metadata"] if world.rank == 0 else [])]
    parts = world.gather({file.name: checksum(file) for file in mine})
    checksums = {file: value for part in parts for file, value in part.items()}
    without_tensors = {"model": {}, "optimizer": checkpoint["optimizer"] | {"state": {}}}
    return checkpoint | without_tensors | {"shards": name, "checksums": checksums, "tied": tied}
