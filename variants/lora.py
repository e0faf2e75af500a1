"""LoRA (Hu et al., arXiv 2106.09685): fine-tune by adding a thin product to each matrix of the blocks.

    y = W x + lora_alpha / lora_rank * B A x

Only A and B are trained, and B starts at zero. All else is frozen, and holds no gradient or optimizer state.
Switch it on with --init_from. export.py adds B A to W, so an export is an ordinary model.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import MLP, Amount, Attention, Count, Free, ModelConfig, Shape, Transformer

ORDER = 100  # last, so that it finds the other variants' matrices
ADDED_TO_TRAINED_MODEL = True


@dataclass
class Settings(ModelConfig):
    lora_rank: Shape[Count] = 8  # lora: the inner width of B A
    lora_alpha: Shape[Amount] = 16.0  # lora: B A is scaled by this over lora_rank
    # Without an optimizer's state, activations are most of the memory.
    activation_checkpointing: Free[bool] = True  # recompute each block in the backward pass; with lora, the default

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 1 or self.lora_alpha <= 0:
            raise ValueError("lora_rank and lora_alpha must be above 0")
        if getattr(self, "init_from", None) == "scratch":
            raise ValueError("lora freezes the model's weights, so it needs a trained model: give --init_from=MODEL")


class LoRA(nn.Module):
    """Where `base` is several matrices stacked, as queries, keys and values are, each has an A of its own."""

    def __init__(self, base: nn.Linear, rows: list[int], config: Settings) -> None:
        super().__init__()
        self.base, self.rows = base, rows
        self.scale = config.lora_alpha / config.lora_rank
        self.a = nn.Parameter(base.weight.new_empty(len(rows) * config.lora_rank, base.in_features))
        self.b = nn.Parameter(base.weight.new_empty(base.out_features, config.lora_rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.a.size(1) ** -0.5
        nn.init.uniform_(self.a, -bound, bound)
        nn.init.zeros_(self.b)

    def _b_for_all(self) -> Tensor:  # (outputs, len(rows) * rank), so that one matmul serves all the matrices
        return self.scale * torch.block_diag(*self.b.split(self.rows))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + F.linear(F.linear(x, self.a), self._b_for_all())

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        self.base.weight += self._b_for_all() @ self.a
        return self.base


def apply(model: Transformer, config: Settings) -> None:
    model.requires_grad_(False)
    for owner in list(model.blocks.modules()):
        for name, layer in list(owner.named_children()):
            if not isinstance(layer, nn.Linear):
                continue
            rows = [layer.out_features]
            if isinstance(owner, Attention) and name == "qkv":
                rows = [heads * config.head_dim for heads in owner.heads]
            if isinstance(owner, MLP) and name == "gate_up":
                rows = [layer.out_features // 2] * 2
            setattr(owner, name, LoRA(layer, rows, config))


def merge(model: Transformer) -> None:
    """Undo `apply`, and keep what was learnt."""
    for owner in list(model.modules()):
        for name, layer in list(owner.named_children()):
            if isinstance(layer, LoRA):
                setattr(owner, name, layer.merged())
