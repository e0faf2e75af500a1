"""Around the optimizer: building any other than AdamW, skipping a bad step, averaging weights, and stored state."""

import inspect
import math
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from model import Transformer
from parts.devices import choose_dtype
from parts.distributed import World
from parts.errors import UserError, suggest
from parts.files import Checkpoint
from parts.training.muon import Group, Muon
from parts.training.sharding import own_part

if TYPE_CHECKING:
    from train import Settings

_UNSUITABLE = {"lbfgs": "it runs the model several times a step", "sparseadam": "it takes only sparse gradients"}


def build_other_optimizer(model: Transformer, groups: list[Group], cfg: "Settings") -> Optimizer:
    """Muon, or any suitable class of torch.optim."""
    name = cfg.optimizer.lower()
    if name == "muon":
        if cfg.optimizer_args:
            raise UserError("muon takes no optimizer_args. Its settings are --muon_lr and --muon_momentum.")
        return _build_muon(model, groups, cfg)
    classes: dict[str, type] = {key.lower(): kind for key, kind in vars(torch.optim).items() if inspect.isclass(kind)}
    del classes["optimizer"]
    if name in _UNSUITABLE:
        raise UserError(f"the optimizer {cfg.optimizer} does not suit this loop: {_UNSUITABLE[name]}. Choose another.")
    if name not in classes:
        raise UserError(
            f"there is no optimizer {cfg.optimizer}.{suggest(name, classes)} There are: {', '.join(classes)}"
        )
    if cfg.optimizer_args.keys() & {"lr", "weight_decay"}:
        raise UserError("optimizer_args cannot hold lr or weight_decay. Use --learning_rate and --weight_decay.")
    takes_betas = "betas" in inspect.signature(classes[name]).parameters
    arguments = ({"betas": (cfg.beta1, cfg.beta2)} if takes_betas else {}) | cfg.optimizer_args
    try:
        return classes[name](groups, lr=cfg.learning_rate, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{cfg.optimizer} rejects optimizer_args={cfg.optimizer_args}: {error}") from None


def _build_muon(model: Transformer, groups: list[Group], cfg: "Settings") -> Muon:
    """Each group is divided: the hidden matrices, the other weights, and each table that has its own options."""
    layers = set(model.modules()) - set(model.head.modules())
    hidden = {layer.weight for layer in layers if isinstance(layer, nn.Linear)}
    tables = {layer.weight: cast(Group, layer.adam_options) for layer in layers if hasattr(layer, "adam_options")}
    for_muon, for_adamw, for_tables = [], [], []
    for group in groups:
        lr_scale = group.get("lr_scale", 1.0) * cfg.muon_lr / cfg.learning_rate
        matrices = [weight for weight in group["params"] if weight in hidden]
        others = [weight for weight in group["params"] if weight not in hidden]
        for_muon.append(group | {"params": matrices, "muon": True, "split": cfg.muon_split, "lr_scale": lr_scale})
        for_adamw.append(group | {"params": [weight for weight in others if weight not in tables]})
        for_tables += [group | {"params": [weight]} | tables[weight] for weight in others if weight in tables]
    fast_bf16 = cfg.dtype != "float32" and choose_dtype("auto", model.embedding.weight.device) == torch.bfloat16
    groups = [group for group in for_muon + for_adamw + for_tables if group["params"]]
    return Muon(groups, cfg.muon_momentum, (cfg.beta1, cfg.beta2), torch.bfloat16 if fast_bf16 else torch.float32)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def clip_gradients(optimizer: Optimizer, limit: float) -> Tensor:
    """Returns their global norm before clipping."""
    weights = weights_of(optimizer)
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    if limit:
        nn.utils.clip_grads_with_norm_(weights, limit, norm)
    return norm


def step_is_safe(optimizer: Optimizer, is_finite: Tensor) -> bool:
    """AdamW and Muon are told on the device, and skip a bad step by themselves. For the others the host must wait."""
    is_fused = type(optimizer) in (torch.optim.AdamW, Muon) and optimizer.defaults.get("fused")
    if is_fused and not is_finite.is_mps:  # where some versions of torch would take the step
        optimizer.found_inf = 1 - is_finite  # type: ignore[attr-defined]
        return True
    return bool(is_finite)


def only_fp16_overflowed(scaler: GradScaler, loss: float) -> bool:
    """Whether a skipped step is worth trying again at a lower scale. If even 1 fails, the scale was not the cause."""
    if not scaler.is_enabled():
        return False
    scale = scaler.get_scale() / 2  # the scaler does not lower it when only the norm has overflowed
    scaler.update(scale if scale >= 0.5 else 2.0**16)
    return scale >= 0.5 and math.isfinite(loss)


@torch.no_grad()
def average_weights(optimizer: Optimizer, step: int, steps: int, fraction: float) -> None:
    """After each of `steps` updates, counted from 1. The last puts the mean of the last `fraction` in their place.

    The mean is kept in the optimizer's state, so that it is saved, sharded and resumed with that.
    """
    count = step - (steps - max(1, round(fraction * steps)))  # of the weights in the mean, these included
    if count < 1:
        return
    for weight in weights_of(optimizer):
        state = optimizer.state[weight]
        if not state and not isinstance(optimizer, torch.optim.SGD):  # as yet untouched; only SGD may keep nothing
            continue
        if count == 1 or "mean" not in state:
            state["mean"] = weight.clone()
        state["mean"].lerp_(weight, 1 / count)
        if step == steps:
            weight.copy_(state.pop("mean"))


def restore(optimizer: Optimizer, scaler: GradScaler, stored: Checkpoint | None, cfg: "Settings", world: World) -> None:
    """Give a new optimizer all the stored state, but for the options that are now set otherwise."""
    for group in optimizer.param_groups:  # kept, so that a resume can tell a changed setting from a moved counter
        group["as_built"] = {key: repr(value) for key, value in group.items() if key != "params"}
    if not stored:
        return
    saved = stored.pop("optimizer", {})  # only rank 0 has it
    if stored["scaler"]:
        scaler.load_state_dict(stored["scaler"])
    if any(stored["settings"][key] != getattr(cfg, key) for key in ("optimizer", "optimizer_args")):
        return  # another optimizer starts afresh
    groups = optimizer.state_dict()["param_groups"]
    for group, before in zip(groups, world.on_main(lambda: saved["param_groups"]), strict=False):
        is_unchanged = [key for key in before if before["as_built"].get(key) == group["as_built"].get(key)]
        group |= {key: before[key] for key in is_unchanged if key not in ("params", "as_built")}

    def receive(index: int, name: str) -> object:
        """One tensor at a time, so that no process of a sharded run ever holds them all."""
        value = world.on_main(lambda: read() if callable(read := saved["state"][index].pop(name)) else read)
        return own_part(value, weights[index]) if isinstance(value, Tensor) else value

    weights, names = weights_of(optimizer), world.on_main(lambda: {i: list(each) for i, each in saved["state"].items()})
    state = {index: {name: receive(index, name) for name in each} for index, each in names.items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
