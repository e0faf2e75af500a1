"""What the processes of a run do together. For one alone it is trivial; parts/training/distributed.py has several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

Value = TypeVar("Value")


class World:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.advances = 0  # how far this process has got; when all wait, the one that is behind is to blame
        self.select_device()

    def select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def any(self, flag: bool) -> bool:
        return flag

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0 alone, and give every rank its result, which should be small, or its error."""
        return action()

    def keeping_gradients_local(self, net: nn.Module) -> AbstractContextManager[None]:
        return getattr(net, "no_sync", nullcontext)()  # a sharded model has no room for whole gradients

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # gathered, if it is sharded

    def leave(self) -> None:
        """Called by every process as it ends."""
