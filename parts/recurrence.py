"""Layers that carry a state of constant size from token to token, and their place in the cache."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from model import Context, Transformer

State = tuple[Tensor, ...]
Scan = Callable[..., tuple[Tensor, State]]  # from a state and inputs (B, T, ...) to outputs and the state after them


@dataclass
class _Kept:
    now: State  # always at the same address, as a CUDA graph needs
    start: int = 0  # the last pass, kept so that part of it can be taken back
    before: State = ()
    inputs: tuple[Tensor, ...] = ()

    def state_at(self, length: int, scan: Scan) -> State:
        if length == self.start:
            return self.before
        if length < self.start + self.inputs[0].size(1):
            return scan(self.before, *(each[:, : length - self.start] for each in self.inputs))[1]
        return tuple(part.clone() for part in self.now)


def recur(ctx: Context, owner: nn.Module, scan: Scan, empty: State, *inputs: Tensor) -> Tensor:
    """scan(state, *inputs), from the `empty` state or from the one that the cache has for `owner`."""
    cache = ctx.cache
    if not cache:
        return scan(empty, *inputs)[0]
    if owner not in cache.states:
        cache.states[owner] = _Kept(tuple(part.clone() for part in empty))
    kept = cast(_Kept, cache.states[owner])
    state = kept.now
    if cache.fixed is None:
        state = kept.state_at(cache.length, scan) if cache.length else empty
        kept.start, kept.before, kept.inputs = cache.length, state, inputs
    outputs, after = scan(state, *inputs)
    for stored, part in zip(kept.now, after, strict=True):
        stored.copy_(part)
    return outputs


class _Rewind(nn.Module):
    """When more than the last pass is taken back, the states are gone. This works them out again from the tokens."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.owner = (model,)  # in a tuple, or the model would become a submodule of its own part

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        if cache := ctx.cache:
            tokens = cache.extend(self, "tokens", ctx.tokens[..., None])[..., 0]
            starts = [cast(_Kept, kept).start for kept in cache.states.values()]
            if cache.fixed is None and 0 < cache.length < max(starts, default=0):
                earlier, cache.length = tokens[:, : cache.length].clone(), 0
                self.owner[0].hidden_states(Context(earlier, cache=cache))
        return x


def allow_rewinding(model: Transformer) -> None:
    """For the `apply` of a variant that calls `recur`."""
    model.before_blocks["rewind"] = _Rewind(model)


def full_precision(x: Tensor) -> torch.autocast | nullcontext[None]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
