"""Support for recurrent layers, which carry a state of constant size from token to token and keep it in the cache."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from model import Context

State = tuple[Tensor, ...]
Scan = Callable[..., tuple[Tensor, State]]  # scan(state, *inputs (B, T, ...)) returns the outputs and the new state.


@dataclass
class _CachedState:
    state: State  # It is updated in place, because a CUDA graph needs fixed addresses.
    length: int = 0  # the number of tokens that the state has seen


def recur(ctx: Context, owner: nn.Module, scan: Scan, empty: State, *inputs: Tensor) -> Tensor:
    """Run scan(state, *inputs), starting from the state that the cache holds for `owner`, or else from `empty`."""
    cache = ctx.cache
    if not cache:
        return scan(empty, *inputs)[0]

    # Find the state to start from.
    if owner not in cache.states:
        cache.states[owner] = _CachedState(tuple(part.clone() for part in empty))
    cached = cast(_CachedState, cache.states[owner])
    state = cached.state
    if cache.fixed is None:  # With fixed shapes, decoding only goes forward and cache.length does not exist.
        if cache.length == 0:
            state = empty
        elif cache.length < cached.length:
            raise ValueError(
                f"cache.length went from {cached.length} to {cache.length}, but a recurrent layer cannot take tokens "
                "back. Set it to 0 and pass the text again."
            )
        cached.length = cache.length + ctx.tokens.size(1)

    # Run the layer, and store its new state.
    outputs, new_state = scan(state, *inputs)
    for stored, part in zip(cached.state, new_state, strict=True):
        stored.copy_(part)
    return outputs


def full_precision(x: Tensor) -> torch.autocast | nullcontext[None]:
    """Return a context that turns autocast off. The meta device has no autocast."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
