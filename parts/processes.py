"""The processes of one run, and the few things that they do together. For a single process each is trivial."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parts.errors import UserError

_Value = TypeVar("_Value")


class World:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.advances = 0  # how far this process has got; when all wait, the one that is behind is to blame
        self.select_device()

    def select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def advance(self) -> None:
        self.advances += 1

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.advance()
            dist.all_reduce(tensor)
        return tensor

    def sum_each(self, scalars: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(scalars, self.sum(torch.stack([value.float() for value in scalars.values()])), strict=True))

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.full((), float(flag), device=self.device))) if self.size > 1 else flag

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            self.advance()
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on rank 0 alone, and give every rank its result, which should be small, or its error."""
        outcome: _Value | UserError = UserError()
        if self.rank == 0:
            try:
                outcome = action()
            except (UserError, OSError) as error:
                outcome = UserError(str(error))
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def keeping_gradients_local(self, net: nn.Module) -> AbstractContextManager[None]:
        return getattr(net, "no_sync", nullcontext)()  # a sharded model has no room for whole gradients

    def whole(self, tensor: Tensor) -> Tensor:
        """`tensor`, gathered if it is sharded."""
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    def leave(self) -> None:
        if self.size > 1:
            self.any(False)  # no one hangs up while another still listens
            if dist.get_backend() == "nccl":  # freeing a gloo group can deadlock, so that is left to the exit
                dist.destroy_process_group()
