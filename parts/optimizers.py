"""What the loop needs around its optimizer: any class of torch.optim, resuming, float16's scale, weight averaging."""

import inspect
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from parts.errors import UserError, suggest

Group = dict[str, Any]  # a parameter group, as torch has them: "params", and options of any type

_UNSUITABLE = {"lbfgs": "it runs the model several times a step", "sparseadam": "it takes only sparse gradients"}


def build_torch_optimizer(
    name: str, groups: list[Group], learning_rate: float, betas: tuple[float, float], arguments: dict
) -> Optimizer:
    """The class of torch.optim with this name, in any letter case."""
    classes: dict[str, type] = {key.lower(): kind for key, kind in vars(torch.optim).items() if inspect.isclass(kind)}
    del classes["optimizer"]
    key = name.lower()
    if key in _UNSUITABLE:
        raise UserError(f"the optimizer {name} does not suit this loop: {_UNSUITABLE[key]}. Choose another.")
    if key not in classes:
        raise UserError(f"there is no optimizer {name}.{suggest(key, classes)} There are: {', '.join(classes)}")
    if arguments.keys() & {"lr", "weight_decay"}:
        raise UserError("optimizer_args cannot hold lr or weight_decay. Use --learning_rate and --weight_decay.")

    defaults = {}
    if "betas" in inspect.signature(classes[key]).parameters:
        defaults["betas"] = betas
    try:
        return classes[key](groups, lr=learning_rate, **defaults | arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} rejects optimizer_args={arguments}: {error}") from None


def record_options(optimizer: Optimizer) -> None:
    """Store in each group the options that it was built with, for `resumed_groups`."""
    for group in optimizer.param_groups:
        group["as_built"] = {key: repr(value) for key, value in group.items() if key != "params"}


def resumed_groups(groups: list[Group], stored_groups: list[Group]) -> list[Group]:
    """The parameter groups for a resumed optimizer.

    Some optimizers keep counters in their groups, and those must be restored. But an option that the user has changed,
    such as beta2, must keep its new value. It is recognised by having been built with another value then than now.
    """
    for group, stored in zip(groups, stored_groups, strict=False):
        for key in stored.keys() - {"params", "as_built"}:
            if stored["as_built"].get(key) == group["as_built"].get(key):
                group[key] = stored[key]
    return groups


def lower_loss_scale(scaler: GradScaler) -> bool:
    """Halve float16's loss scale. If it can go no lower, reset it and return False."""
    scale = scaler.get_scale() / 2
    if scale < 0.5:  # Even unscaled gradients overflow, so the scale was not the cause.
        scaler.update(2.0**16)
        return False
    scaler.update(scale)
    return True


@torch.no_grad()
def average_weights(optimizer: Optimizer, step: int, steps: int, fraction: float) -> None:
    """Keep the mean of the weights over the last `fraction` of the steps. After the last step, it replaces them.

    The mean lives in the optimizer's state, so that it is saved, sharded and resumed with that.
    """
    last_step_without = steps - max(1, round(fraction * steps))
    count = step - last_step_without  # how many steps the mean covers, this one included
    if count < 1:
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state[weight]
            # An optimizer takes an empty state as the sign to initialise it. Only SGD can do without any.
            if not state and not isinstance(optimizer, torch.optim.SGD):
                continue
            if count == 1 or "mean" not in state:
                state["mean"] = weight.clone()
            state["mean"].lerp_(weight, 1 / count)
            if step == steps:
                weight.copy_(state.pop("mean"))
