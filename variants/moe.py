"""A mixture of experts, routed and shared (DeepSeekMoE, arXiv 2401.06066), in place of the MLP.

    p = softmax(W x), and S = the top k experts by p
    y = shared(x) + sum over i in S of k p_i / sum(p_S) * expert_i(x)         (for k = 1, p_i alone)
    balance = E * sum_i load_i * mean(p_i), which is 1 when the load is even  (Switch, arXiv 2101.03961)

An expert runs on its own tokens only, and no token is dropped. Load and mean are taken within each row, so the
objective does not depend on how rows are grouped into micro-batches or processes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import AUTO, MLP, Amount, Context, Count, ModelConfig, Recipe, Shape, Transformer, linear

CONFLICTS = {"oscillators": "both replace the MLP", "domain": "it gates one MLP's units, and routed experts are many"}


@dataclass
class Settings(ModelConfig):
    moe_experts: Shape[Count] = 6  # moe: routed experts
    moe_shared: Shape[Count] = 1  # moe: experts that see every token
    moe_top_k: Shape[Count] = 2  # moe: routed experts a token
    moe_hidden: Shape[Count] = AUTO  # moe: width of an expert; follows mlp_hidden, so that a token costs about the same
    moe_balance_weight: Recipe[Amount] = 0.01  # moe: weight of the balancing loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.moe_top_k <= self.moe_experts:
            raise ValueError(f"moe_top_k must be from 1 to moe_experts ({self.moe_experts})")
        experts_a_token = self.moe_top_k + self.moe_shared
        self.moe_hidden = self.moe_hidden or 16 * max(1, round(self.mlp_hidden / experts_a_token / 16))


class _AllExperts:
    """Runs MLP's own methods on rows that are sorted by expert, with each linear layer as one grouped matmul."""

    def __init__(self, experts: nn.ModuleList, counts: Tensor) -> None:
        self.experts, self.counts = experts, counts  # of each expert's rows

    def _multiply(self, name: str, x: Tensor) -> Tensor:
        weights = torch.stack([getattr(expert, name).weight for expert in self.experts]).bfloat16()
        # On some cards the kernel leaves the gradient of an expert without rows unwritten.
        weights = torch.where(self.counts[:, None, None] > 0, weights, weights.detach())
        return F.grouped_mm(x.bfloat16().contiguous(), weights.mT, offs=self.counts.cumsum(0).int())

    def gate_up(self, x: Tensor) -> Tensor:
        return self._multiply("gate_up", x)

    def out(self, x: Tensor) -> Tensor:
        return self._multiply("out", x)

    def __getattr__(self, name: str) -> object:
        return getattr(self.experts[0], name)

    units, forward = MLP.units, MLP.forward


def _can_group(experts: nn.ModuleList, x: Tensor) -> bool:
    """The kernel takes bf16 rows of whole 16 bytes, and stands only for an MLP that is two plain linear layers."""
    device = x.device.type
    in_bf16 = not x.is_meta and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    return in_bf16 and device != "mps" and all(_is_plain(expert) for expert in experts)


def _is_plain(expert: nn.Module) -> bool:
    layers = dict(expert.named_children())
    if type(expert) is not MLP or list(layers) != ["gate_up", "out"] or len(list(expert.parameters())) != 2:
        return False
    for module in (expert, *layers.values()):  # torch has no public way to ask for hooks
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or "forward" in module.__dict__
            or "units" in module.__dict__
        ):
            return False
    return all(type(layer) is nn.Linear and layer.in_features % 8 == 0 for layer in layers.values())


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
            balance = len(self.experts) * (load * probs.mean(1)).sum(1).mean()
            ctx.report("moe_balance", balance, self.config.moe_balance_weight)
            for index, share in enumerate(load.mean(0)):
                ctx.report(f"moe_load/{index}", share)
        y = (self._run_chosen(x, chosen, ctx) * weights[..., None]).sum(2)
        return y + self.shared(x, ctx) if self.shared else y

    def _run_chosen(self, x: Tensor, chosen: Tensor, ctx: Context) -> Tensor:  # (B, T, k, C)
        order = chosen.flatten().argsort(stable=True)
        counts = (chosen.flatten()[:, None] == torch.arange(len(self.experts), device=x.device)).sum(0)
        rows = x[:, :, None].expand(*chosen.shape, -1).flatten(0, 2).index_select(0, order)
        if _can_group(self.experts, x):
            outputs = _AllExperts(self.experts, counts).forward(rows, ctx)  # type: ignore[misc]
        else:
            outputs = self._run_in_turn(rows, counts, ctx)
        return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)

    @torch.compiler.disable  # the sizes depend on the data
    def _run_in_turn(self, rows: Tensor, counts: Tensor, ctx: Context) -> Tensor:
        shares = zip(self.experts, rows.split(counts.tolist()), strict=True)
        # In training an idle expert runs on no rows, which gives it the gradient of zero that DDP waits for.
        return torch.cat([expert(share, ctx) for expert, share in shares if len(share) or self.training])


def apply(model: Transformer, config: Settings) -> None:
    for block in model.blocks:
        block.mlp = Experts(config)
