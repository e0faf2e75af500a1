"""The processes of one run: joining them, and the few things they do together."""

import os
import signal
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from parts.errors import UserError

_Result = TypeVar("_Result")
_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


class World:
    """All the processes that torchrun started, or just this one."""

    def __init__(self, device: torch.device, join: bool = True) -> None:
        self.device = device
        self.rank, self.size = (
            (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))) if join else (0, 1)
        )
        self.select_device()
        if self.size > 1:
            backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, store=_store_of_this_attempt(), rank=self.rank, world_size=self.size)

    def select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def read_sums(self, values: dict[str, Any]) -> dict[str, float]:
        """Scalars summed over the processes and brought to the host, with one wait for the device."""
        scalars = [
            v.float() if torch.is_tensor(v) else torch.full((), float(v), device=self.device) for v in values.values()
        ]
        return dict(zip(values, self.sum(torch.stack(scalars)).tolist(), strict=True))

    def any(self, flag: bool) -> bool:
        return self.read_sums({"flag": flag})["flag"] > 0 if self.size > 1 else flag

    def gather(self, value: _Result) -> list[_Result]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` on rank 0 alone, and give every rank its result or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (UserError, OSError) as error:
                outcome = [UserError(str(error))]
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def leave(self) -> None:
        if self.size > 1:
            self.any(False)  # no one hangs up while another still listens
            if dist.get_backend() == "nccl":  # freeing a gloo group can deadlock, so that is left to the exit
                dist.destroy_process_group()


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


def first_to_fail(explained: bool) -> bool:
    """Whether this process should print its error: not if it only repeats, or follows from, another's."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(RuntimeError):
            store = dist.TCPStore(
                os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=3)
            )
            if store.add(f"wrenlm/errors/{_ATTEMPT}", int(explained)) > explained:
                time.sleep(1)  # torchrun kills everyone once one exits, so let the first finish speaking
                return False
    return True


class StopRequest:
    """True once a signal or the clock has asked this process to save and leave. A second Ctrl-C leaves at once."""

    def __init__(self, deadline: float) -> None:
        self.deadline, self.signals = deadline, set[int]()
        self.launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._receive)

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.signals:
            os._exit(130)
        self.signals.add(number)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again leaves at once\n")

    def __bool__(self) -> bool:
        orphaned = self.launcher not in (None, os.getppid())  # a killed torchrun leaves its workers running
        return bool(self.signals) or time.monotonic() >= self.deadline or orphaned
