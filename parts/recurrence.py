"""Layers that carry a state of constant size from token to token, and their place in the cache."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from model import Context

State = tuple[Tensor, ...]
Scan = Callable[..., tuple[Tensor, State]]  # from a state and inputs (B, T, ...) to outputs and the state after them


@dataclass
class _Kept:
    state: State  # always at the same address, as a CUDA graph needs
    length: int = 0  # tokens that have gone into it


def recur(ctx: Context, owner: nn.Module, scan: Scan, empty: State, *inputs: Tensor) -> Tensor:
    """scan(state, *inputs), from the `empty` state or from the one that the cache has for `owner`."""
    cache = ctx.cache
    if not cache:
        return scan(empty, *inputs)[0]
    if owner not in cache.states:
        cache.states[owner] = _Kept(tuple(part.clone() for part in empty))
    kept = cast(_Kept, cache.states[owner])
    state = kept.state
    if cache.fixed is None:  # a graph only ever goes forward, and has no `length`
        if cache.length == 0:
            state = empty
        elif cache.length < kept.length:
            raise ValueError(
                f"cache.length went from {kept.length} to {cache.length}, but a recurrent layer cannot take tokens "
                "back. Set it to 0 and pass the text again."
            )
        kept.length = cache.length + ctx.tokens.size(1)
    outputs, after = scan(state, *inputs)
    for stored, part in zip(kept.state, after, strict=True):
        stored.copy_(part)
    return outputs


def full_precision(x: Tensor) -> torch.autocast | nullcontext[None]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
