"""--schedule=averaged: the rate never falls, and the run ends with the mean of its last steps' weights.

The mean is kept in the optimizer's state, so that it is saved, sharded and resumed with that.
"""

import torch
from torch.optim import Optimizer


@torch.no_grad()
def average_weights(optimizer: Optimizer, step: int, steps: int, fraction: float) -> None:
    """Call it after each of `steps` updates, counted from 1. The last `fraction` of them are averaged."""
    count = step - (steps - max(1, round(fraction * steps)))  # of the weights in the mean, these included
    if count < 1:
        return
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        state = optimizer.state[weight]
        if not state and not isinstance(optimizer, torch.optim.SGD):  # as yet untouched; only SGD may keep nothing
            continue
        if count == 1 or "mean" not in state:
            state["mean"] = weight.clone()
        state["mean"].lerp_(weight, 1 / count)
        if step == steps:
            weight.copy_(state.pop("mean"))
