"""Predicting a later hidden state, after the joint-embedding predictive architecture (LeCun, 2022).

    loss = jepa_weight * mean over t of 1 - cosine(predictor(h_t), detach(h_t+k))

The loss would also fall if all states became alike. `jepa_variance` shows that: it is the variance of the
unit-length states along a row, 1 when they point every way and 0 when they have collapsed.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from model import IGNORE, Amount, Context, Count, ModelConfig, Recipe, Shape, Transformer, linear

TRAINING_ONLY = True


@dataclass
class Settings(ModelConfig):
    jepa_offset: Shape[Count] = 4  # jepa: how many tokens ahead the predicted state is
    jepa_weight: Recipe[Amount] = 0.1  # jepa: weight of its loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.jepa_offset < self.block_size:
            raise ValueError("jepa_offset must be at least 1 and below block_size")


class Predictor(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config, width, std = config, config.n_embd, config.init_std
        self.net = nn.Sequential(linear(width, width, std), nn.GELU(), linear(width, width, std))

    def forward(self, hidden: Tensor, ctx: Context) -> None:
        assert ctx.targets is not None
        offset, states = self.config.jepa_offset, F.normalize(hidden.detach().float(), dim=-1)
        cosine = (F.normalize(self.net(hidden[:, :-offset]).float(), dim=-1) * states[:, offset:]).sum(-1)
        counts = ctx.targets[:, offset:] != IGNORE
        ctx.report("jepa", ((1 - cosine) * counts).sum() / counts.sum().clamp(min=1), self.config.jepa_weight)
        ctx.report("jepa_variance", states.var(1, correction=0).sum(-1).mean())


def apply(model: Transformer, config: Settings) -> None:
    model.extra_losses["jepa"] = Predictor(config)
