"""torch.compile for a finished model. It fails at its first call, not when it wraps, so that call is made here."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Context, Score, Transformer
from parts import devices
from parts.compiler import compiler_fallback
from parts.data.batches import Data


class _PaddedLinear(nn.Linear):
    """The same result from a matmul whose width is a multiple of 64, as a GPU's fast kernels need."""

    def forward(self, x: Tensor) -> Tensor:
        extra = -self.out_features % 64
        bias = None if self.bias is None else F.pad(self.bias, (0, extra))
        return F.linear(x, F.pad(self.weight, (0, 0, 0, extra)), bias)[..., : self.out_features]


def pad_vocabulary(model: Transformer) -> None:
    if type(model.head) is nn.Linear and model.head.out_features % 64:  # a head of another class is left alone
        model.head.__class__ = _PaddedLinear


def compile_model(
    net: nn.Module, model: Transformer, score: Score | None, data: Data, dtype: torch.dtype, sharded: bool, insist: bool
) -> tuple[nn.Module, Score | None]:
    """What to call in place of `net`, and the `score` to give it. Unless `insist`, a failure changes neither."""
    with compiler_fallback(insist):
        if not sharded:
            return _compile_whole(net, model, data, dtype), None  # the compiler fuses the loss itself
        _compile_blocks(model, data.world.device)
    return net, score


def _compile_whole(net: nn.Module, model: Transformer, data: Data, dtype: torch.dtype) -> nn.Module:
    world = data.world
    if world.device.type == "cuda":
        pad_vocabulary(model)
    compiled = cast(nn.Module, torch.compile(net, dynamic=False))
    mine = len(range(world.rank, data.rows_per_step, world.size))
    for rows in {min(mine, data.rows_per_pass), mine % data.rows_per_pass} - {0}:  # each size of pass
        with world.keeping_gradients_local(net):
            with devices.autocast(world.device, dtype):
                objective = compiled(*data.example(rows), score=None).objective
            objective.backward()
    return compiled


def _compile_blocks(model: Transformer, device: torch.device) -> None:
    """For a sharded model, whose weights are gathered between one block and the next."""
    torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))  # a pass that failed half way would hang the others
    for block in model.blocks:
        block.forward = _with_its_own_reports(torch.compile(block.forward, dynamic=False))


def _with_its_own_reports(forward: Callable[[Tensor, Context], Tensor]) -> Callable[[Tensor, Context], Tensor]:
    """What earlier blocks reported would make each block look new to the compiler."""

    def run(x: Tensor, ctx: Context) -> Tensor:
        own = replace(ctx, terms={})
        x = forward(x, own)
        for name, (weight, values) in own.terms.items():
            for value in values:
                ctx.report(name, value, weight)
        return x

    return run
