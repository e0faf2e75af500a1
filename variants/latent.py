"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434).

    c = RMSNorm(W_down x)             d_latent numbers a token
    k_h = [W_k,h c, RoPE(W_r x)]      the second part, d_rope wide, is shared by all heads
    v_h = W_v,h c
    q_h = W_q,h x, its last d_rope channels under RoPE; or of low rank, W_q,h RMSNorm(W_qdown x)

The cache holds c and W_r x alone, and keys and values are rebuilt from it at each step.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model import AUTO, Context, Count, ModelConfig, Rotary, Shape, Transformer, attend, linear


@dataclass
class Settings(ModelConfig):
    d_latent: Shape[Count] = AUTO  # latent: width of the latent behind keys and values; follows n_embd (a quarter)
    d_rope: Shape[Count] = AUTO  # latent: the channels of a head that carry position; follows head_dim (half)
    d_query_latent: Shape[Count] = 0  # latent: rank of the queries; 0 is full

    def __post_init__(self) -> None:
        super().__post_init__()
        self.d_latent = self.d_latent or max(2, self.n_embd // 4)
        self.d_rope = self.d_rope or max(2, self.head_dim // 4 * 2)
        if self.d_rope % 2 or self.d_rope >= self.head_dim:
            raise ValueError(f"d_rope must be even and below the width of a head ({self.head_dim})")


class LatentAttention(nn.Module):
    def __init__(self, config: Settings, rotary: Rotary) -> None:
        super().__init__()
        self.config, self.rotary = config, rotary
        width, rank, std, eps = config.n_embd, config.d_query_latent, config.init_std, config.norm_eps
        self.head_dim = config.head_dim
        self.down = linear(width, config.d_latent + config.d_rope, std)
        self.latent_norm = nn.RMSNorm(config.d_latent, eps)
        self.up = linear(config.d_latent, config.n_kv_head * (2 * self.head_dim - config.d_rope), std)
        if rank:
            self.query_down, self.query_norm = linear(width, rank, std), nn.RMSNorm(rank, eps)
        self.query = linear(rank or width, config.n_head * self.head_dim, std)
        self.out = linear(config.n_head * self.head_dim, width, config.out_std)
        if config.qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(self.head_dim, eps), nn.RMSNorm(self.head_dim, eps)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        config, now = self.config, ctx.positions
        latent, shared_key = self.down(x).float().split([config.d_latent, config.d_rope], dim=-1)
        latent = self.latent_norm(latent)
        if isinstance(now, slice):
            seen = slice(max(0, now.start - config.window + 1) if config.window else 0, now.stop)
        else:  # a cache of fixed shape
            seen = slice(0, ctx.cache.capacity if ctx.cache else None)
        if ctx.cache:
            latent = ctx.cache.extend(self, "latent", latent)[:, seen]
            shared_key = ctx.cache.extend(self, "key", shared_key)[:, seen]
        k, v = self.up(latent).unflatten(-1, (config.n_kv_head, -1)).tensor_split([self.head_dim - config.d_rope], -1)
        k = torch.cat([k, shared_key[:, :, None].expand(-1, -1, config.n_kv_head, -1).type_as(k)], dim=-1)
        q = self.query(self.query_norm(self.query_down(x).float()) if config.d_query_latent else x)
        q = q.unflatten(-1, (config.n_head, -1))  # (B, T, H, D)
        if config.qk_norm:
            q, k = self.q_norm(q.float()).type_as(v), self.k_norm(k.float()).type_as(v)
        q, k, v = (each.transpose(1, 2) for each in (self._rotate(q, now), self._rotate(k, seen), v))
        y = attend(q, k, v, config.window, config.dropout if self.training else 0.0, now)
        return self.out(y.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor, positions: slice | Tensor) -> Tensor:
        content, position = x.tensor_split([self.head_dim - self.config.d_rope], -1)
        return torch.cat([content, self.rotary(position, positions)], dim=-1)


def apply(model: Transformer, config: Settings) -> None:
    rotary = Rotary(config.d_rope, config)
    for block in model.blocks:
        block.attention = LatentAttention(config, rotary)
