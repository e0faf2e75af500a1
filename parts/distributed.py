"""The processes of a run, one or many: what they do together, and living under torchrun or SLURM."""

import json
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parts.errors import UserError

_Value = TypeVar("_Value")
_ROOT = Path(__file__).parents[1]
UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ


class World:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, is_group: bool = False) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.is_group = is_group  # started by torchrun, even if alone
        self.advances = 0  # how far this process has got; when all wait, the one that is behind is to blame
        self.select_device()

    def select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.is_group:
            self.advances += 1
            dist.all_reduce(tensor)
        return tensor

    def mean(self, numbers: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
        """Of each over the processes, in one exchange. They stay on the device."""
        scalars = torch.stack([self._scalar(number) for number in numbers.values()])
        return dict(zip(numbers, self.sum(scalars) / self.size, strict=True))

    def any(self, flag: object) -> bool:
        return bool(self.sum(self._scalar(bool(flag)))) if self.is_group else bool(flag)

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.is_group:
            self.advances += 1
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on rank 0 alone, and give every rank its result or its error."""
        outcome: list[_Value | UserError] = [UserError()]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (UserError, OSError) as error:
                outcome = [UserError(str(error))]
        if self.is_group:
            self.advances += 1
            dist.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def sharing_gradients(self, net: nn.Module, share: bool) -> AbstractContextManager[None]:
        """Around a pass. A sharded model shares them after each, as it has no room for whole gradients."""
        return nullcontext() if share else getattr(net, "no_sync", nullcontext)()

    def leave(self) -> None:
        """Called by every process as it ends."""
        self.any(False)  # no one hangs up while another still listens
        if self.is_group and dist.get_backend() == "nccl":  # freeing a gloo group can deadlock: the exit does that
            dist.destroy_process_group()

    def _scalar(self, number: Tensor | float) -> Tensor:
        if isinstance(number, Tensor):
            return whole(number).detach().float().reshape(()).to(self.device)
        return torch.full((), float(number), device=self.device)


def whole(tensor: Tensor) -> Tensor:
    """Gathered, if it is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def join(device: torch.device, timeout_minutes: float) -> World:
    """All the processes that torchrun started, or just this one."""
    if os.environ.get("WORLD_SIZE", "1") == "1" and not (UNDER_TORCHRUN and "RANK" in os.environ):
        return World(device)
    world, timeout = World(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), True), timeout_minutes * 60
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    store = _store_of_this_attempt()
    dist.init_process_group(backend, None, timedelta(seconds=timeout), world.size, world.rank, store)
    threading.Thread(target=_watch, args=(world, store, min(60, timeout / 3)), daemon=True).start()
    return world


def _store_of_this_attempt() -> dist.Store:
    """torchrun's store outlives a restart, and dead processes' addresses in it would hang the new ones.

    So all agree on a fresh prefix: each asks under a random name, which no stale answer can have.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
    store.add(f"joined/{name}", 1)
    while rank == 0 and store.add(f"joined/{name}", 0) < size:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def _watch(world: World, store: dist.Store, patience: float) -> None:
    """Keep posting where this process stands. When it has waited too long, name those that it waits for."""
    store = store.clone()  # type: ignore[attr-defined]  # a connection of this thread's own
    advances, since, beat = -1, 0.0, 0
    earlier: list[dict] = []
    with suppress(RuntimeError):  # the store goes when the run ends
        while True:
            beat += 1
            store.set(f"place/{world.rank}", json.dumps({"beat": beat, **_place(world)}))
            if world.advances != advances:
                advances, since, earlier = world.advances, time.monotonic(), []
            elif time.monotonic() - since > patience / 2 and not earlier:
                earlier = _places(store, world.size)
            elif time.monotonic() - since > patience:
                _name_the_late(world, store, earlier, time.monotonic() - since)
                since, earlier = time.monotonic(), []
            time.sleep(patience / 10)


def _place(world: World) -> dict[str, object]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False) if frame else []
    ours = [entry for entry in stack if entry.filename.startswith(str(_ROOT)) and "-packages" not in entry.filename]
    line = next((f"{Path(entry.filename).name}, line {entry.lineno}" for entry in [*ours, *stack]), "its exit")
    in_backward = any(entry.name == "backward" for entry in stack)  # where the processes meet too
    return {"advances": world.advances + in_backward / 2, "host": socket.gethostname(), "line": line}


def _places(store: dist.Store, size: int) -> list[dict]:
    return [json.loads(store.get(f"place/{rank}")) for rank in range(size)]


def _name_the_late(world: World, store: dist.Store, earlier: list[dict], seconds: float) -> None:
    places = _places(store, world.size)
    silent = [rank for rank, place in enumerate(places) if place["beat"] == earlier[rank]["beat"]]
    furthest = max(place["advances"] for place in places)
    late = silent or [rank for rank, place in enumerate(places) if place["advances"] < furthest]
    speaker = min(set(range(world.size)) - set(late), default=0)
    where = "; ".join(f"rank {rank} on {places[rank]['host']} is at {places[rank]['line']}" for rank in late)
    if not late:  # compiling, perhaps, or in a very long step
        where = f"no process is behind the others; they are at {'; '.join(sorted({p['line'] for p in places}))}"
    if world.rank == speaker:
        with suppress(OSError):
            print(f"waiting for {seconds:.0f} s: {where}", file=sys.__stderr__, flush=True)  # even in a budget's trials


def _torchruns_folder() -> Path | None:
    """It lasts over torchrun's restarts, and no longer."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/attempt_0/RANK/error.json
    return error_file.parents[2] if error_file.name == "error.json" else None


def launch_time(this_start: float) -> float:
    """When the command first began, on the monotonic clock. A restart by torchrun is still the same command."""
    if not (folder := _torchruns_folder()):
        return this_start
    with open(folder / "wrenlm_clock", "a") as times:
        times.write(f"{this_start}\n")
    return float((folder / "wrenlm_clock").read_text().split()[0])


def launch_names(earlier: bool = False) -> set[str]:
    """What this command shares with its restarts by torchrun or SLURM; or with any `earlier` attempts."""
    names = {f"torchrun {folder.name}"} if (folder := _torchruns_folder()) else set()
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")  # one job may hold several commands
    if "SLURM_JOB_ID" in os.environ and (is_requeued or not earlier):
        names.add(f"slurm {os.environ['SLURM_JOB_ID']}")
    return names


def first_to_fail(explained: bool) -> bool:
    """Whether this process should print its error: not if it only repeats, or follows from, another's."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with suppress(RuntimeError):
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=3))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        if store.add(f"wrenlm/errors/{attempt}", int(explained)) > explained:
            time.sleep(1)  # torchrun kills everyone once one exits, so let the first finish speaking
            return False
    return True
