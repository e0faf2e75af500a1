"""The optimizers other than train.py's AdamW: Muon, and any suitable class of torch.optim."""

import inspect
from typing import Any

import torch
from torch import nn

from model import Transformer
from parts.devices import choose_dtype
from parts.errors import UserError, suggest
from parts.training.muon import Muon

_UNSUITABLE = {"lbfgs": "it runs the model several times a step", "sparseadam": "it takes only sparse gradients"}


def build_other_optimizer(model: Transformer, groups: list[dict[str, Any]], cfg: Any) -> Any:
    """`groups` are the matrices, with weight decay, and the vectors, without."""
    name = cfg.optimizer.lower()
    if name == "muon":
        if cfg.optimizer_args:
            raise UserError("muon takes no optimizer_args. Its settings are --muon_lr and --muon_momentum.")
        return _build_muon(model, groups, cfg)
    classes: dict[str, Any] = {key.lower(): kind for key, kind in vars(torch.optim).items() if inspect.isclass(kind)}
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


def _build_muon(model: Transformer, groups: list[dict[str, Any]], cfg: Any) -> Muon:
    matrices, vectors = groups
    hidden = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear) and layer is not model.head}
    for_muon = {"params": [p for p in matrices["params"] if p in hidden], "muon": True}
    for_adamw = {"params": [p for p in matrices["params"] if p not in hidden]}
    groups = [matrices | for_muon | {"lr_scale": cfg.muon_lr / cfg.learning_rate}, matrices | for_adamw, vectors]
    device = model.head.weight.device
    fast_bf16 = cfg.dtype != "float32" and choose_dtype("auto", device) == torch.bfloat16
    return Muon(groups, cfg.muon_momentum, (cfg.beta1, cfg.beta2), torch.bfloat16 if fast_bf16 else torch.float32)
