"""The ranks of a run, whether one or many: their collective operations, and working under torchrun."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parts.errors import UserError

_Value = TypeVar("_Value")
UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ


class World:
    """This rank's view of all ranks. Every rank must call the same methods in the same order."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, is_distributed: bool = False) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.is_distributed = is_distributed  # true under torchrun, even with one rank
        self.select_device()

    def select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def mean(self, numbers: Mapping[str, Tensor | float]) -> dict[str, float]:
        """The mean of each number over the ranks, in one all-reduce."""
        scalars = torch.stack([self._scalar(number) for number in numbers.values()])
        means = self.sum(scalars) / self.size
        return dict(zip(numbers, means.tolist(), strict=True))

    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any rank."""
        if not self.is_distributed:
            return bool(flag)
        return bool(self.sum(self._scalar(bool(flag))))

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.is_distributed:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        if self.is_distributed:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def on_main(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on rank 0 alone, and give every rank its result or its error."""
        outcome: list[_Value | UserError] = [UserError()]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (UserError, OSError) as error:
                outcome = [UserError(str(error))]
        if self.is_distributed:
            dist.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def leave(self) -> None:
        """Wait for all ranks, so that none disconnects while another is still receiving."""
        self.any(False)
        # Destroying a gloo group can deadlock, so that is left to the exit.
        if self.is_distributed and dist.get_backend() == "nccl":
            dist.destroy_process_group()

    def _scalar(self, number: Tensor | float) -> Tensor:
        if isinstance(number, Tensor):
            return unsharded(number).detach().float().reshape(()).to(self.device)
        return torch.full((), float(number), device=self.device)


def unsharded(tensor: Tensor) -> Tensor:
    """The whole tensor, gathered from all ranks if FSDP has sharded it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_part(whole: Tensor, like: Tensor) -> Tensor:
    """What this rank keeps of a tensor: its shard if FSDP has sharded `like`, and otherwise all of it."""
    if not hasattr(like, "device_mesh") or whole.dim() == 0:
        return whole
    from torch.distributed.tensor import distribute_tensor  # It takes seconds to import.

    # Without the clone, the shard could be a view that keeps the whole tensor in memory.
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()  # type: ignore[attr-defined]


def join_ranks(device: torch.device, timeout_minutes: float) -> World:
    """Connect to the other processes that torchrun started, if there are any."""
    is_torchrun_worker = UNDER_TORCHRUN and "RANK" in os.environ
    if os.environ.get("WORLD_SIZE", "1") == "1" and not is_torchrun_worker:
        return World(device)
    world = World(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), is_distributed=True)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    timeout = timedelta(minutes=timeout_minutes)
    dist.init_process_group(backend, None, timeout, world.size, world.rank, _store_of_this_attempt())
    return world


def _store_of_this_attempt() -> dist.Store:
    """torchrun's store outlives a restart, and dead processes' addresses in it would hang the new ones.

    So the ranks agree on a new key prefix. Each asks rank 0 for it under a random name, which no stale answer has.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    if rank == 0:
        # After a timeout, NCCL's process group leaves this key outside any prefix. It would abort the new attempt too.
        store.delete_key("exception_dump")

    # Rank 0's random name is the prefix. Rank 0 keeps answering until every rank has joined.
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
    store.add(f"joined/{name}", 1)
    while rank == 0 and store.add(f"joined/{name}", 0) < size:
        for other in range(1, size):
            asker = store.get(f"asks/{other}").decode()
            store.set(f"answer/{asker}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def launch_time() -> float:
    """When the command was started, by time.monotonic. A restart by torchrun is still the same command."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/attempt_0/RANK/error.json
    if error_file.name != "error.json":
        return time.monotonic()
    # torchrun's folder lasts over its restarts, so the first line of this file is from the first attempt.
    start_times = error_file.parents[2] / "wrenlm_clock"
    with open(start_times, "a") as file:
        file.write(f"{time.monotonic()}\n")
    return float(start_times.read_text().split()[0])


def first_to_fail(explained: bool) -> bool:
    """Whether this rank should print its error. It should not if the error repeats, or follows from, another rank's."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    with suppress(RuntimeError):
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=3))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        # The counter holds the number of explained errors, including this one.
        if store.add(f"wrenlm/errors/{attempt}", int(explained)) > explained:
            time.sleep(1)  # torchrun kills all ranks once one exits, so give the first rank time to print.
            return False
    return True
