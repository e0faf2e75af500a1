"""Multi-token prediction (Gloeckle et al., arXiv 2404.19737), with heads chained as in DeepSeek-V3 (arXiv 2412.19437).

    s_0 = the final hidden state at t
    s_k = RMSNorm(s_k-1 + MLP_k([s_k-1, RMSNorm(embedding(token at t+k))]))
    loss = mtp_weight * mean over k = 1..mtp_depth of cross-entropy(head(s_k), token at t+k+1)

The heads never touch the next-token logits, so only training needs them.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Amount, Context, Count, ModelConfig, Recipe, Shape, Transformer, linear

TRAINING_ONLY = True


@dataclass
class Settings(ModelConfig):
    mtp_depth: Shape[Count] = 4  # mtp: tokens predicted beyond the next
    mtp_weight: Recipe[Amount] = 0.3  # mtp: weight of their mean loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.mtp_depth < self.block_size:
            raise ValueError("mtp_depth must be at least 1 and below block_size")


class Head(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.up = linear(2 * config.n_embd, 2 * config.n_embd, config.init_std)
        self.out = linear(2 * config.n_embd, config.n_embd, 0.0)
        self.norm = nn.RMSNorm(config.n_embd, config.norm_eps)

    def forward(self, state: Tensor, embedded: Tensor) -> Tensor:
        both = torch.cat([state, F.rms_norm(embedded, embedded.shape[-1:], eps=self.norm.eps)], dim=-1)
        return self.norm(state + self.out(F.silu(self.up(both))))


class MultiToken(nn.Module):
    def __init__(self, model: Transformer, config: Settings) -> None:
        super().__init__()
        self.owner = (model,)  # in a tuple, or the model would become a submodule of its own part
        self.weight_per_head = config.mtp_weight / config.mtp_depth
        self.heads = nn.ModuleList(Head(config) for _ in range(config.mtp_depth))

    def forward(self, state: Tensor, ctx: Context) -> None:
        (model,) = self.owner
        if not torch.is_grad_enabled() or ctx.targets is None:  # evaluation reports the next token alone
            return
        for k, head in enumerate(self.heads, 1):
            state = head(state[:, :-1], model.embedding(ctx.tokens[:, k:]))
            ctx.report(f"mtp_{k}", model.score(state, ctx.targets[:, k:]).objective, self.weight_per_head)


def apply(model: Transformer, config: Settings) -> None:
    model.extra_losses["mtp"] = MultiToken(model, config)
