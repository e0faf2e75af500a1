"""The optimizers other than train.py's AdamW: Muon, and any suitable class of torch.optim."""

import inspect
from typing import Protocol, cast

import torch
from torch import nn

from model import Transformer
from parts.devices import choose_dtype
from parts.errors import UserError, suggest
from parts.training.muon import Group, Muon

_UNSUITABLE = {"lbfgs": "it runs the model several times a step", "sparseadam": "it takes only sparse gradients"}


class OptimizerSettings(Protocol):
    optimizer: str
    optimizer_args: dict
    learning_rate: float
    beta1: float
    beta2: float
    muon_lr: float
    muon_momentum: float
    muon_split: bool

    @property
    def dtype(self) -> str: ...


def build_other_optimizer(model: Transformer, groups: list[Group], cfg: OptimizerSettings) -> torch.optim.Optimizer:
    """`groups` are the matrices, with weight decay, and the vectors, without."""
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


def _build_muon(model: Transformer, groups: list[Group], cfg: OptimizerSettings) -> Muon:
    matrices, vectors = groups
    layers = set(model.modules()) - set(model.head.modules())
    hidden = {layer.weight for layer in layers if isinstance(layer, nn.Linear)}
    own_options = {layer.weight: layer.adam_options for layer in layers if hasattr(layer, "adam_options")}
    for_muon = {"params": [p for p in matrices["params"] if p in hidden], "muon": True, "split": cfg.muon_split}
    others = [p for p in matrices["params"] if p not in hidden]
    groups = [
        matrices | for_muon | {"lr_scale": cfg.muon_lr / cfg.learning_rate},
        matrices | {"params": [p for p in others if p not in own_options]},
        vectors,
        *(matrices | {"params": [p]} | cast(Group, own_options[p]) for p in others if p in own_options),
    ]
    device = model.embedding.weight.device
    fast_bf16 = cfg.dtype != "float32" and choose_dtype("auto", device) == torch.bfloat16
    muon = Muon(groups, cfg.muon_momentum, (cfg.beta1, cfg.beta2), torch.bfloat16 if fast_bf16 else torch.float32)
    if (mesh := getattr(model.embedding.weight, "device_mesh", None)) is not None:
        from parts.sharding import in_whole_matrices

        muon.share_work = in_whole_matrices(mesh)
    return muon
