"""Iterative refinement of the last hidden state, loosely after the Hierarchical Reasoning Model (arXiv 2506.21734).

    h = h0, then hrm_steps times: h += tanh(g) * up(SiLU(down([RMSNorm(h), h0])))

g starts at 0, so the model starts as the plain one. `up` does not, or neither would ever get a gradient.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import AUTO, Context, Count, ModelConfig, Shape, Transformer, linear


@dataclass
class Settings(ModelConfig):
    hrm_steps: Shape[Count] = 3  # hrm: rounds of refinement
    hrm_hidden: Shape[Count] = AUTO  # hrm: width between down and up; follows n_embd

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hrm_hidden = self.hrm_hidden or self.n_embd
        if self.hrm_steps < 1:
            raise ValueError("hrm_steps must be at least 1")


class Refinement(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.steps = config.hrm_steps
        self.norm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.down = linear(2 * config.n_embd, config.hrm_hidden, config.init_std)
        self.up = linear(config.hrm_hidden, config.n_embd, config.init_std)
        self.gate = nn.Parameter(torch.zeros(config.n_embd))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gate)

    def forward(self, start: Tensor, ctx: Context) -> Tensor:
        h = start
        for _ in range(self.steps):
            h = h + self.gate.tanh() * self.up(F.silu(self.down(torch.cat([self.norm(h), start], dim=-1))))
        return h


def apply(model: Transformer, config: Settings) -> None:
    model.after_blocks["hrm"] = Refinement(config)
