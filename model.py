"""The transformer: a Llama-style decoder that needs nothing but torch.

Shapes: B rows, T positions, C = n_embd, H heads, D = C / H, V = vocab_size.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

AUTO: Any = None  # the default of a setting that follows from others
IGNORE = -100  # a target that counts in no loss, accuracy or token total


@dataclass
class ModelConfig:
    vocab_size: int = 4096  # always taken from the dataset
    n_source: int = 1  # how many sources the data blends; always taken from the dataset
    block_size: int = 128  # context length in tokens
    n_layer: int = 4  # transformer blocks
    n_head: int = 4  # query heads
    n_kv_head: int = AUTO  # key and value heads, each shared by a group of query heads; follows n_head
    n_embd: int = 128  # width of the residual stream
    mlp_hidden: int = AUTO  # width of the MLP; follows n_embd (8/3 of it, rounded up to a multiple of 32)
    window: int = 0  # a token attends to this many tokens, itself included; 0 is the whole context
    qk_norm: bool = False  # RMSNorm on each head's queries and keys
    tie_embeddings: bool = True  # the output head shares the embedding's weights
    rope_theta: float = 10000.0  # base of the rotary frequencies
    norm_eps: float = 1e-5  # added to the mean square in every norm
    init_std: float = 0.02  # spread of the starting weights
    dropout: float = 0.0  # on embeddings, attention weights and each block's two outputs
    z_loss: float = 0.0  # weight of logsumexp(logits)^2 in the objective
    logit_penalty: float = 0.0  # weight of max(logits)^2 / 2 in the objective (L2Wrap)
    activation_checkpointing: bool = False  # recompute each block in the backward pass, to save memory

    def __post_init__(self) -> None:
        self.n_kv_head = self.n_kv_head or self.n_head
        self.mlp_hidden = self.mlp_hidden or 32 * math.ceil(self.n_embd / 12)
        for name in ("block_size", "n_layer", "n_head", "n_embd"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.n_embd % (2 * self.n_head):
            raise ValueError(f"n_embd ({self.n_embd}) must be an even multiple of n_head ({self.n_head})")
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.n_kv_head})")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")


class Cache:
    """What the layers remember of earlier tokens, in buffers allocated once. Lower `length` to take tokens back."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        """Store `new` (..., T, D) after the earlier positions, and return them all."""
        if (owner, name) not in self.buffers:
            self.buffers[owner, name] = new.new_empty(*new.shape[:-2], self.capacity, new.size(-1))
        filled = self.buffers[owner, name][..., : self.length + new.size(-2), :]
        filled[..., self.length :, :] = new
        return filled


@dataclass
class Context:
    """Travels with the hidden states through one forward pass."""

    tokens: Tensor  # (B, T)
    targets: Tensor | None = None  # (B, T)
    sources: Tensor | None = None  # (B,) which source of the data each row came from
    cache: Cache | None = None
    terms: dict[str, tuple[float, list[Tensor]]] = field(default_factory=dict)

    @property
    def positions(self) -> slice:
        start = self.cache.length if self.cache else 0
        return slice(start, start + self.tokens.size(1))

    def report(self, name: str, value: Tensor, weight: float = 0.0) -> None:
        """Log a scalar, averaged over the layers that report it, and add `weight` times that to the objective."""
        self.terms.setdefault(name, (weight, []))[1].append(value)


class Output(NamedTuple):
    objective: Tensor  # what training minimises
    loss: Tensor  # the plain next-token loss, comparable between any two runs on the same data
    accuracy: Tensor
    terms: dict[str, Tensor]  # everything else that was reported, unweighted


class Rotary(nn.Module):
    """Turns channels i and i + D/2 together, by an angle proportional to the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, dim: int, config: ModelConfig) -> None:
        super().__init__()
        angles = torch.arange(config.block_size)[:, None] / config.rope_theta ** (torch.arange(0, dim, 2) / dim)
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, positions: slice) -> Tensor:  # (B, T, H, D)
        cos, sin = self.cos[positions, None].to(x.dtype), self.sin[positions, None].to(x.dtype)
        return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin)


def attend(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float) -> Tensor:
    """Causal attention of q (B, H, T, D), the last T positions, over k and v (B, KV heads, all positions, D)."""
    past, window = k.size(2) - q.size(2), min(window or k.size(2), k.size(2))
    if q.size(2) == 1:
        return F.scaled_dot_product_attention(q, k[:, :, -window:], v[:, :, -window:], None, dropout, enable_gqa=True)
    by_hand = q.is_cpu and q.dtype == torch.bfloat16 and window <= 1024  # there, 3 to 6 times faster than SDPA
    if past == 0 and window == k.size(2) and not by_hand:
        return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, enable_gqa=True)

    # is_causal knows neither a cache nor a window, so these need a mask, and masked GPU kernels need equal heads.
    # Each run of queries is given only the keys it can reach, which makes a window's cost linear in T.
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) if x.size(1) < q.size(1) else x for x in (k, v))
    position = torch.arange(k.size(2), device=q.device)
    outputs = []
    for queries in q.split(256, dim=2):
        keys = slice(max(0, past - window + 1), past + queries.size(2))
        distance = position[past : keys.stop, None] - position[keys]
        mask = torch.where((distance >= 0) & (distance < window), 0.0, -math.inf).to(q.dtype)
        if by_hand:
            weights = (queries * q.size(3) ** -0.5 @ k[:, :, keys].mT).add_(mask).softmax(-1)
            outputs.append(F.dropout(weights, dropout) @ v[:, :, keys])
        else:
            outputs.append(F.scaled_dot_product_attention(queries, k[:, :, keys], v[:, :, keys], mask, dropout))
        past = keys.stop
    return torch.cat(outputs, dim=2)


def linear(inputs: int, outputs: int, std: float, bias: bool = False) -> nn.Linear:
    """A linear layer with normally distributed weights, and a bias of zero if any."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary | None, bias: bool = False) -> None:
        super().__init__()
        self.config, self.rotary = config, rotary
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        head_dim = config.n_embd // config.n_head
        self.qkv = linear(config.n_embd, sum(self.heads) * head_dim, config.init_std, bias)
        self.out = linear(config.n_embd, config.n_embd, 0.0, bias)  # zero, so that a block starts as the identity
        if config.qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(head_dim, config.norm_eps), nn.RMSNorm(head_dim, config.norm_eps)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)  # (B, T, heads, D)
        if self.config.qk_norm:
            q, k = self.q_norm(q.float()).type_as(v), self.k_norm(k.float()).type_as(v)
        if self.rotary:
            q, k = self.rotary(q, ctx.positions), self.rotary(k, ctx.positions)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if ctx.cache:
            k, v = ctx.cache.extend(self, "k", k), ctx.cache.extend(self, "v", v)
        y = attend(q, k, v, self.config.window, self.config.dropout if self.training else 0.0)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, config: ModelConfig, hidden: int) -> None:
        super().__init__()
        self.gate_up = linear(config.n_embd, 2 * hidden, config.init_std)
        self.out = linear(hidden, config.n_embd, 0.0)

    def units(self, x: Tensor, ctx: Context) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return F.silu(gate) * up

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return self.out(self.units(x, ctx))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        self.attention_norm: nn.Module = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.attention: nn.Module = Attention(config, rotary)
        self.mlp_norm: nn.Module = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.mlp: nn.Module = MLP(config, config.mlp_hidden)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), ctx))
        return x + self.dropout(self.mlp(self.mlp_norm(x), ctx))


def _argmax(logits: Tensor) -> Tensor:  # (N, V) -> (N, 1)
    """A CPU finds a maximum ten times faster than its place, so first find the group of ids that holds it."""
    groups = logits.unflatten(1, (-1, math.gcd(logits.size(1), 64)))
    best = groups.amax(2).argmax(1)
    return (best * groups.size(2) + groups[torch.arange(len(best), device=best.device), best].argmax(1))[:, None]


def _score_rows(logits: Tensor, targets: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Each row's loss, hit, z-loss and logit penalty, (N, 4); and its objective's gradient by its logits, (N, V)."""
    guess, grad = _argmax(logits), logits.softmax(-1)
    top = logits.gather(1, guess)
    log_z = top - grad.gather(1, guess).log()
    scores = torch.cat([log_z - logits.gather(1, targets), guess == targets, log_z**2, top**2 / 2], dim=1)
    if config.z_loss:
        grad *= 1 + 2 * config.z_loss * log_z
    if config.logit_penalty:
        grad.scatter_add_(1, guess, config.logit_penalty * top)
    return scores, grad.scatter_add_(1, targets, torch.full_like(top, -1))


class _ChunkedHead(torch.autograd.Function):
    """The output layer and its loss, a chunk of rows at a time, so that the full (B * T, V) logits never exist.

    Each chunk's gradient is taken while its logits are at hand, which leaves backward only a scaling to do.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, config: ModelConfig, train: bool) -> Any:
        device = hidden.device.type
        mixed = device != "meta" and torch.is_autocast_enabled(device)
        w = weight.to(torch.get_autocast_dtype(device)) if mixed else weight
        rows = max(256, 2**22 // len(w)) if device == "cpu" else 4096
        totals, hidden_grads, weight_grad = hidden.new_zeros(4), [], torch.zeros_like(weight) if train else weight
        for h, target in zip(hidden.to(w.dtype).split(rows), targets[:, None].split(rows), strict=True):
            counts = target != IGNORE
            scores, grad = _score_rows((h @ w.T).to(hidden.dtype), target.clamp(min=0), config)
            totals += (scores * counts).sum(0)
            if train:
                grad = grad.to(w.dtype)
                hidden_grads.append((grad @ w) * counts)
                if mixed:  # the sum over chunks stays in full precision
                    weight_grad += grad.T @ (h * counts)
                else:
                    weight_grad.addmm_(grad.T, h * counts)
            del grad
        count = (targets != IGNORE).sum().clamp(min=1)
        if train:
            ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad, count)
        means = totals / count
        ctx.mark_non_differentiable(means)
        return means[0] + config.z_loss * means[2] + config.logit_penalty * means[3], means

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> Any:
        hidden_grad, weight_grad, count = ctx.saved_tensors
        return hidden_grad * (upstream / count), weight_grad * (upstream / count), None, None, None


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.n_embd)
        nn.init.normal_(self.embedding.weight, std=config.init_std)
        self.dropout = nn.Dropout(config.dropout)
        rotary = Rotary(config.n_embd // config.n_head, config)
        self.blocks = nn.ModuleList(Block(config, rotary) for _ in range(config.n_layer))
        self.norm: nn.Module = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.head = linear(config.n_embd, config.vocab_size, config.init_std)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight
        # Empty slots. Their modules are called with (x, ctx), as attention and the MLP are.
        self.before_blocks = nn.ModuleDict()  # each returns a new x
        self.after_blocks = nn.ModuleDict()  # likewise, ahead of the final norm
        self.extra_losses = nn.ModuleDict()  # each sees the final states and calls ctx.report

    def hidden_states(self, ctx: Context) -> Tensor:
        x = self.embedding(ctx.tokens)  # (B, T, C)
        for layer in self.before_blocks.values():
            x = layer(x, ctx)
        x = self.dropout(x)
        recompute = self.config.activation_checkpointing and self.training
        for block in self.blocks:
            x = checkpoint(block, x, ctx, use_reentrant=False) if recompute else block(x, ctx)
        for layer in self.after_blocks.values():
            x = layer(x, ctx)
        if ctx.cache:
            ctx.cache.length += x.size(1)
        return self.norm(x)

    def score(self, hidden: Tensor, targets: Tensor) -> Output:
        """The main loss: how well the output head predicts `targets` (B, T) from `hidden` (B, T, C)."""
        weight, config = self.head.weight, self.config
        rows = hidden.flatten(0, 1).to(weight.dtype)
        objective, means = _ChunkedHead.apply(rows, weight, targets.flatten(), config, torch.is_grad_enabled())
        terms = {name: means[i] for i, name in ((2, "z_loss"), (3, "logit_penalty")) if getattr(config, name)}
        return Output(objective, means[0], means[1], terms)

    def forward(self, tokens: Tensor, targets: Tensor, sources: Tensor | None = None) -> Output:
        ctx = Context(tokens, targets, sources)
        hidden = self.hidden_states(ctx)
        objective, loss, accuracy, terms = self.score(hidden, targets)
        for layer in self.extra_losses.values():
            layer(hidden, ctx)
        for name, (weight, values) in ctx.terms.items():
            mean = torch.stack(values).float().mean()
            if weight or mean.requires_grad:  # even at a weight of 0, DDP waits for every parameter's gradient
                objective = objective + weight * mean
            terms[name] = mean.detach()
        return Output(objective, loss, accuracy, terms)

    def logits(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:  # (B, T, V)
        return self.head(self.hidden_states(Context(tokens, cache=cache)))

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 1.0) -> Tensor:
        """Append `count` tokens the plainest way. sample.py has the cache, the filters and the text."""
        for _ in range(count):
            logits = self.logits(tokens[:, -self.config.block_size :])[:, -1]
            chosen = (logits / temperature).softmax(-1).multinomial(1) if temperature else logits.argmax(-1, True)
            tokens = torch.cat([tokens, chosen], dim=1)
        return tokens

    @classmethod
    def load(cls, path: str) -> "Transformer":
        """Open a checkpoint that uses no variants, with this file alone."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        known = {entry.name for entry in fields(ModelConfig)}
        model = cls(ModelConfig(**{key: value for key, value in saved["settings"].items() if key in known}))
        model.load_state_dict(saved["model"])
        return model.eval()
