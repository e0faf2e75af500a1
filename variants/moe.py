"""A mixture of experts, routed and shared (DeepSeekMoE, arXiv 2401.06066), in place of the MLP.

    p = softmax(W x), and S = the top k experts by p
    y = shared(x) + sum over i in S of k p_i / sum(p_S) * expert_i(x)         (for k = 1, p_i alone)
    balance = E * sum_i load_i * mean(p_i), which is 1 when the load is even  (Switch, arXiv 2101.03961)

An expert runs on its own tokens only, and no token is dropped. Load and mean are taken within each row, so the
objective does not depend on how rows are grouped into micro-batches or processes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model import AUTO, MLP, Context, ModelConfig, Transformer, linear

CONFLICTS = {"oscillators": "both replace the MLP", "domain": "it gates one MLP's units, and routed experts are many"}


@dataclass
class Settings(ModelConfig):
    moe_experts: int = 6  # moe: routed experts
    moe_shared: int = 1  # moe: experts that see every token
    moe_top_k: int = 2  # moe: routed experts a token
    moe_hidden: int = AUTO  # moe: width of an expert; follows mlp_hidden, so that a token costs about the same
    moe_balance_weight: float = 0.01  # moe: weight of the balancing loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.moe_top_k <= self.moe_experts:
            raise ValueError(f"moe_top_k must be from 1 to moe_experts ({self.moe_experts})")
        self.moe_hidden = self.moe_hidden or 16 * max(
            1, round(self.mlp_hidden / (self.moe_top_k + self.moe_shared) / 16)
        )


class Experts(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config = config
        self.router = linear(config.n_embd, config.moe_experts, config.init_std)
        self.experts = nn.ModuleList(MLP(config, config.moe_hidden) for _ in range(config.moe_experts))
        self.shared = MLP(config, config.moe_shared * config.moe_hidden) if config.moe_shared else None

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        top_k = self.config.moe_top_k
        probs = self.router(x).float().softmax(-1)  # (B, T, E)
        weights, chosen = probs.topk(top_k)
        if top_k > 1:  # a single weight, normalised, would be a constant and leave the router no gradient
            weights = top_k * weights / weights.sum(-1, keepdim=True)
        if ctx.targets is not None:
            load = torch.zeros_like(probs).scatter(-1, chosen, 1 / top_k).mean(1)  # (B, E)
            ctx.report(
                "moe_balance", len(self.experts) * (load * probs.mean(1)).sum(1).mean(), self.config.moe_balance_weight
            )
            for index, share in enumerate(load.mean(0)):
                ctx.report(f"moe_load/{index}", share)
        y = (self._run_chosen(x, chosen, ctx) * weights[..., None]).sum(2)
        return y + self.shared(x, ctx) if self.shared else y

    @torch.compiler.disable  # the sizes depend on the data
    def _run_chosen(self, x: Tensor, chosen: Tensor, ctx: Context) -> Tensor:  # (B, T, k, C)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        copies = x[:, :, None].expand(*chosen.shape, -1).flatten(0, 2)
        batches = copies.index_select(0, order).split(counts)
        # In training an idle expert runs on no rows, which gives it the gradient of zero that DDP waits for.
        outputs = [
            expert(rows, ctx) for expert, rows in zip(self.experts, batches, strict=True) if len(rows) or self.training
        ]
        return torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)


def apply(model: Transformer, config: Settings) -> None:
    for block in model.blocks:
        block.mlp = Experts(config)
