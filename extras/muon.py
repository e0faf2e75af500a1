"""Muon (Jordan et al., 2024) updates the hidden matrices with orthogonalised momentum. AdamW updates the rest."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.adamw import adamw

from configurator import Values
from model import Transformer
from parts.devices import choose_dtype
from parts.errors import UserError
from parts.optimizers import Group


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of (N, rows, columns) close to 1, by a quintic Newton-Schulz iteration."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # Transposing a tall matrix makes its Gram matrix smaller.
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def orthogonalise_squares(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Cut tall matrices into squares and orthogonalise each, so that queries, keys and values learn equally fast.

    The result is scaled to the size of `orthogonalise`'s.
    """
    count, rows, columns = matrices.shape
    if rows <= columns:
        return orthogonalise(matrices, dtype)
    squares = F.pad(matrices, (0, 0, 0, -rows % columns)).reshape(-1, columns, columns)
    return orthogonalise(squares, dtype).reshape(count, -1, columns)[:, :rows] * (columns / rows) ** 0.5


def _divide_between_ranks(work: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Compute work(matrices) under DDP. Every rank has all matrices, so each does a share and all-gathers the rest."""
    if not dist.is_initialized():
        return work(matrices)
    count = len(matrices)
    world_size = dist.get_world_size()
    shares = F.pad(matrices, (0, 0, 0, 0, 0, -count % world_size)).chunk(world_size)
    own_result = work(shares[dist.get_rank()]).contiguous()
    results = [torch.empty_like(own_result) for _ in range(world_size)]
    dist.all_gather(results, own_result)
    return torch.cat(results)[:count]


def _on_shards(work: Callable[[Tensor], Tensor], shards: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    """Compute `work` under FSDP, where each rank has only some rows of every matrix: (count, own_rows, columns)."""
    group = mesh.get_group(mesh.ndim - 1)
    ranks = mesh.size(-1)

    def all_to_all(parts: Tensor) -> Tensor:  # (ranks, ...)
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    # Pad the shards, so that both the rows and the matrices divide evenly between the ranks.
    count, own_rows = shards.shape[:2]
    rows_per_rank = math.ceil(rows / ranks)
    padded = F.pad(shards, (0, 0, 0, rows_per_rank - own_rows, 0, -count % ranks))

    # The first all-to-all gives each rank all rows of some matrices.
    matrices = all_to_all(padded.unflatten(0, (ranks, -1)))  # (ranks, count / ranks, rows_per_rank, columns)
    matrices = matrices.transpose(0, 1).flatten(1, 2)  # (count / ranks, ranks * rows_per_rank, columns)
    results = F.pad(work(matrices[:, :rows]), (0, 0, 0, ranks * rows_per_rank - rows))

    # The second all-to-all returns the rows to the ranks that own them.
    results = results.unflatten(1, (ranks, -1)).transpose(0, 1)  # (ranks, count / ranks, rows_per_rank, columns)
    return all_to_all(results).flatten(0, 1)[:count, :own_rows]


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded tensor, or all of any other tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def build_muon(model: Transformer, groups: list[Group], settings: Values) -> "Muon":
    """Split each of train.py's groups: Muon gets the linear layers except the head, and AdamW gets the rest."""
    if settings["optimizer_args"]:
        raise UserError("muon takes no optimizer_args. Its settings are --muon_lr and --muon_momentum.")
    layers = set(model.modules()) - set(model.head.modules())
    matrices = {layer.weight for layer in layers if isinstance(layer, nn.Linear)}
    # A variant may give an embedding table options of its own, which makes it a group by itself.
    tables = {layer.weight: cast(Group, layer.adam_options) for layer in layers if hasattr(layer, "adam_options")}

    for_muon, for_adamw, for_tables = [], [], []
    for group in groups:
        lr_scale = group.get("lr_scale", 1.0) * settings["muon_lr"] / settings["learning_rate"]
        options = {"muon": True, "split": settings["muon_split"], "lr_scale": lr_scale}
        muon_weights = [weight for weight in group["params"] if weight in matrices]
        others = [weight for weight in group["params"] if weight not in matrices]
        for_muon.append(group | {"params": muon_weights} | options)
        for_adamw.append(group | {"params": [weight for weight in others if weight not in tables]})
        for_tables += [group | {"params": [weight]} | tables[weight] for weight in others if weight in tables]
    groups = [group for group in for_muon + for_adamw + for_tables if group["params"]]

    # The orthogonalisation runs in bfloat16 where the device is fast at that.
    dtype = torch.float32
    if settings["dtype"] != "float32" and choose_dtype("auto", model.embedding.weight.device) == torch.bfloat16:
        dtype = torch.bfloat16
    return Muon(groups, settings["muon_momentum"], (settings["beta1"], settings["beta2"]), dtype)


class Muon(torch.optim.Optimizer):
    """Groups marked "muon" get Muon and the others AdamW, both with decoupled weight decay."""

    def __init__(self, groups: list[Group], momentum: float, betas: tuple[float, float], dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": momentum, "betas": betas, "eps": 1e-8, "muon": False, "fused": True})
        self.dtype = dtype

    # torch's own versions of the next two methods import the compiler, which takes a fifth of a short run's time.
    def add_param_group(self, param_group: Group) -> None:
        self.param_groups.append(self.defaults | param_group)

    def state_dict(self) -> dict[str, Any]:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        index = {weight: i for i, weight in enumerate(weights)}
        groups = [group | {"params": [index[weight] for weight in group["params"]]} for group in self.param_groups]
        return {"state": {index[weight]: state for weight, state in self.state.items()}, "param_groups": groups}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Muon updates all matrices of one shape as a batch. AdamW updates the whole group at once.
            update = self._muon if group["muon"] else self._adamw
            batches = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    key = weight.shape if group["muon"] else None
                    batches[key].append(weight)
            for weights in batches.values():
                update(weights, group)

    def _states(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """Return the state tensor called `name` for each weight. It starts as zeros."""
        for weight in weights:
            if name not in self.state[weight]:
                if name == "step":
                    self.state[weight][name] = _local(weight).new_zeros(())
                else:
                    self.state[weight][name] = torch.zeros_like(weight)
        return [_local(self.state[weight][name]) for weight in weights]

    def _muon(self, weights: list[Tensor], group: Group) -> None:
        """Update matrices of one shape together, as one batch."""
        rows, columns = weights[0].shape
        gradients = torch.stack([_local(weight.grad) for weight in weights if weight.grad is not None])

        # Apply Nesterov momentum. The stacked tensors are (count, rows, columns).
        stored = self._states(weights, "momentum")
        averages = torch.stack(stored).lerp_(gradients, 1 - group["momentum"])
        torch._foreach_copy_(stored, averages.unbind())
        updates = gradients.lerp_(averages, group["momentum"])

        # Orthogonalise, with the matrices divided between the ranks.
        work = partial(orthogonalise_squares if group.get("split") else orthogonalise, dtype=self.dtype)
        if hasattr(weights[0], "device_mesh"):
            updates.copy_(_on_shards(work, updates, rows, weights[0].device_mesh))
        else:
            updates.copy_(_divide_between_ranks(work, updates))

        # Apply the weight decay and the update. A tall matrix takes a larger step.
        local_weights = [_local(weight) for weight in weights]
        if group["weight_decay"]:
            torch._foreach_mul_(local_weights, 1 - group["lr"] * group["weight_decay"])
        updates *= -group["lr"] * max(1, rows / columns) ** 0.5
        torch._foreach_add_(local_weights, updates.unbind())

    def _adamw(self, weights: list[Tensor], group: Group) -> None:
        adamw(
            [_local(weight) for weight in weights],
            [_local(weight.grad) for weight in weights if weight.grad is not None],
            self._states(weights, "exp_avg"),
            self._states(weights, "exp_avg_sq"),
            [],
            self._states(weights, "step"),
            fused=True,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
