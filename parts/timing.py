"""What a training step costs, in FLOPs and in seconds, found by running the model before the loop starts."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from model import Output, Transformer
from parts.batches import Batch, Data
from parts.errors import note

Forward = Callable[[nn.Module, Batch], Output]  # train.py's forward_batch, with its settings filled in


class StepCost(NamedTuple):
    seconds: float
    flops: float


def forward_backward(
    net: nn.Module, forward: Forward, batch: Batch, autocast: torch.autocast, sync: bool = True
) -> torch.Tensor:
    """One pass, which returns the objective. Without `sync`, DDP does not all-reduce the gradients."""
    no_sync = getattr(net, "no_sync", nullcontext)
    with nullcontext() if sync else no_sync():
        with autocast:
            objective = forward(net, batch).objective
        objective.backward()
    return objective.detach()


def trigger_compilation(compiled: nn.Module, forward: Forward, data: Data, autocast: torch.autocast) -> None:
    """torch.compile does its work, or fails, at the first call for each shape. Make those calls now."""
    note("compiling the model, which may take a minute or more")
    # By default, torch compiles the backward pass as if it ran under autocast. That would undo a layer's float32.
    import_module("torch._functorch.config").backward_pass_autocast = "off"  # type: ignore[attr-defined]
    world = data.world
    if world.is_distributed:
        # Try the compiler by itself first: a failure in the middle of a pass would leave FSDP's ranks waiting.
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=world.device))
    # The ranks compile each other's sizes too, because with FSDP they must make the same number of passes.
    sizes = set()
    for rows in (data.rows_per_step // world.size, data.rows_per_rank):
        full = min(rows, data.micro_batch_rows)
        last = rows % data.micro_batch_rows
        sizes |= {full, last}
    for size in sorted(sizes - {0}, reverse=True):
        forward_backward(compiled, forward, data.example(size), autocast, sync=False)


def time_steps(
    net: nn.Module, optimizer: Optimizer, forward: Forward, data: Data, autocast: torch.autocast, seconds: float
) -> float:
    """The seconds that a step takes, measured over about `seconds`. This changes the weights."""
    if not seconds:
        return 0.0
    world = data.world

    def now() -> float:
        if world.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.monotonic()

    for group in optimizer.param_groups:
        group["lr"] = 1e-5  # Without a warmup, the real rate could make the weights overflow.
    step_times: list[float] = []
    spent = 0.0
    while len(step_times) < 3 or spent < seconds:
        started = now()
        *earlier, last = data.batches(len(step_times))
        net.zero_grad()
        # Of the micro-batches before the last, only one is run, and it stands for them all.
        left_out = 0.0
        if earlier:
            pass_started = now()
            forward_backward(net, forward, earlier[0], autocast, sync=False)
            left_out = (now() - pass_started) * (len(earlier) - 1)
        forward_backward(net, forward, last, autocast)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        # All ranks use the same figures, so that they leave this loop together.
        means = world.mean({"spent": now() - started, "left_out": left_out})
        step_times.append(means["spent"] + means["left_out"])
        spent += means["spent"]
    return typical_time(step_times)


def typical_time(step_times: Sequence[float]) -> float:
    """The mean, without the first third, in which memory is still being allocated. Outliers are capped."""
    later = list(step_times)[len(step_times) // 3 :]
    cap = 2 * statistics.median(later)
    return max(1e-6, statistics.mean(min(seconds, cap) for seconds in later))


def count_flops(model: Transformer, forward: Forward, data: Data) -> float:
    """The FLOPs per token of a forward and a backward pass, counted from the operations that really run."""
    # On Apple's GPUs, torch runs linear layers through operations that it has no formula for. So count on the CPU.
    device = torch.device("cpu") if data.world.device.type == "mps" else data.world.device
    batch = data.example(1).to(device)
    if device != data.world.device:
        model.to(device)
    # Activation checkpointing is a way to save memory, so what it recomputes does not count.
    is_checkpointing = model.config.activation_checkpointing
    model.config.activation_checkpointing = False
    with _FlopCounter() as counter:
        forward(model, batch).objective.backward()
    model.config.activation_checkpointing = is_checkpointing
    model.zero_grad()
    if device != data.world.device:
        model.to(data.world.device)
    return data.world.on_main(lambda: counter.total / batch.tokens.numel())


class _FlopCounter(TorchDispatchMode):
    """Uses torch's formulas, except for attention, whose many kernels torch counts differently or not at all."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch would import the compiler, which takes seconds.

    def __torch_dispatch__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        operation = function.overloadpacket  # type: ignore[attr-defined]
        if "scaled_dot_product" in str(operation):
            # The forward pass has the matmuls Q K^T and P V. The backward pass has two for each of them.
            is_backward = str(operation).endswith("backward")
            q, k, v = args[1:4] if is_backward else args[:3]
            forward_flops = 2 * q.shape[:-1].numel() * k.size(-2) * (q.size(-1) + v.size(-1))
            self.total += 2 * forward_flops if is_backward else forward_flops
        elif operation in flop_registry:
            self.total += flop_registry[operation](*args, **kwargs, out_val=result)
        return result
