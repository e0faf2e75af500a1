"""Muon (Jordan et al., 2024): momentum, orthogonalised, for the hidden matrices, and AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of (N, rows, columns) close to 1, by a quintic Newton-Schulz iteration."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # so that the Gram matrix is the smaller one
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon:
    """Groups marked "muon" get Muon and the others AdamW, both with decoupled weight decay.

    It is no subclass of torch.optim.Optimizer, because building one of those imports the compiler, which takes
    as long as a good part of a short run.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float, betas: tuple[float, float], dtype: torch.dtype):
        self.param_groups, self.momentum, self.betas, self.dtype = groups, momentum, betas, dtype
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in groups:
            for weight in group["params"]:
                names = ("momentum",) if group.get("muon") else ("exp_avg", "exp_avg_sq")
                self.state[weight] = {name: torch.zeros_like(weight) for name in names} | {"step": weight.new_zeros(())}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon if group.get("muon") else self._adamw)(weights, group["lr"], group["weight_decay"])

    def _muon(self, weights: list[Any], lr: float, decay: float) -> None:
        by_shape: dict[torch.Size, list[Any]] = {}
        for weight in weights:
            by_shape.setdefault(weight.shape, []).append(weight)
        for (rows, columns), alike in by_shape.items():
            nesterov = alike[0].new_empty(len(alike), rows, columns)
            for weight, out in zip(alike, nesterov, strict=True):
                average = self.state[weight]["momentum"].lerp_(weight.grad, 1 - self.momentum)
                torch.lerp(weight.grad, average, self.momentum, out=out)
            for weight, direction in zip(alike, orthogonalise(nesterov, self.dtype), strict=True):
                weight.mul_(1 - lr * decay).add_(direction, alpha=-lr * max(1, rows / columns) ** 0.5)

    def _adamw(self, weights: list[Any], lr: float, decay: float) -> None:
        first, second, steps = ([self.state[w][name] for w in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
        options: dict[str, Any] = {
            "beta1": self.betas[0],
            "beta2": self.betas[1],
            "eps": 1e-8,
            "lr": lr,
            "weight_decay": decay,
        }
        adamw(
            weights,
            [w.grad for w in weights],
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            maximize=False,
            **options,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self.state.values()))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, state in enumerate(self.state.values()):
            for name, tensor in state.items():
                tensor.copy_(saved["state"][index][name])
