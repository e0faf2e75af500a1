"""The GPT-2 block (Radford et al., 2019): LayerNorm, biases, a GELU MLP and absolute positions in place of RoPE.

    x_t = embedding(token_t) + P_t
    MLP(x) = out(GELU(up(x)))

P is learned, or the sinusoids of Vaswani et al. (2017) over sqrt(n_embd). That paper scales the embeddings up
instead; the ratio between the two is the same.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Attention, Context, ModelConfig, Shape, Transformer, linear

ORDER = -1  # first, so that other variants replace its parts and not the reverse


@dataclass
class Settings(ModelConfig):
    positions: Shape[Literal["learned", "sinusoidal"]] = "learned"  # classic: how absolute positions are encoded
    exact_gelu: Shape[bool] = False  # classic: GELU itself, as in nanoGPT, in place of GPT-2's approximation

    def __post_init__(self) -> None:
        self.mlp_hidden = self.mlp_hidden or 4 * self.n_embd
        super().__post_init__()


class Positions(nn.Module):
    table: Tensor

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config, table = config, torch.empty(config.max_context, config.n_embd)
        if config.positions == "learned":
            self.table = nn.Parameter(table)
        else:
            self.register_buffer("table", table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        length, width = self.table.shape
        if self.config.positions == "learned":
            nn.init.normal_(self.table, std=self.config.init_std)
        else:
            angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
            self.table.copy_(torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1) / width**0.5)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return x + self.table[ctx.positions]


class GeluMLP(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.approximate = "none" if config.exact_gelu else "tanh"
        self.up = linear(config.n_embd, config.mlp_hidden, config.init_std, bias=True)
        self.out = linear(config.mlp_hidden, config.n_embd, config.out_std, bias=True)

    def units(self, x: Tensor, ctx: Context) -> Tensor:
        return F.gelu(self.up(x), approximate=self.approximate)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return self.out(self.units(x, ctx))


def apply(model: Transformer, config: Settings) -> None:
    model.before_blocks["positions"] = Positions(config)
    model.norm = nn.LayerNorm(config.n_embd, config.norm_eps)
    for block in model.blocks:
        block.attention_norm = nn.LayerNorm(config.n_embd, config.norm_eps)
        block.attention = Attention(config, rotary=None, bias=True)
        block.mlp_norm = nn.LayerNorm(config.n_embd, config.norm_eps)
        block.mlp = GeluMLP(config)
