"""The transformer: a Llama-style decoder that needs nothing but torch.

Shapes: B rows, T positions, C = n_embd, H heads, D = head_dim, V = vocab_size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

AUTO: Any = None  # the default of a setting that follows from others
IGNORE = -100  # a target that counts in no loss, accuracy or token total

# A setting's type may say when it can change. With no mark, changing it in a run takes --resume.
_T = TypeVar("_T")
Shape = Annotated[_T, "shape"]  # never: the stored weights depend on it
Recipe = Annotated[_T, "recipe"]  # with --resume; and unlike the model's other settings, a fine-tune starts without it
Free = Annotated[_T, "free"]  # at any time: the result stays the same
Count = Annotated[int, "0 or more"]
Amount = Annotated[float, "0 or more"]


@dataclass
class ModelConfig:
    # The model
    vocab_size: Shape[Count] = 4096  # always taken from the dataset
    n_source: Shape[Count] = 1  # how many sources the data blends; always taken from the dataset
    block_size: Shape[Count] = 128  # tokens in a training row
    n_layer: Shape[Count] = 4  # transformer blocks
    n_head: Shape[Count] = 4  # query heads
    n_kv_head: Shape[Count] = AUTO  # key and value heads, each shared by a group of query heads; follows n_head
    n_embd: Shape[Count] = 128  # width of the residual stream
    mlp_hidden: Shape[Count] = AUTO  # width of the MLP; follows n_embd (8/3 of it, rounded up to a multiple of 32)
    window: Shape[Count] = 0  # a token attends to this many tokens, itself included; 0 is the whole context
    qk_norm: Shape[bool] = False  # RMSNorm on each head's queries and keys
    tie_embeddings: Shape[bool] = True  # the output head shares the embedding's weights
    rope_theta: Shape[Amount] = 10000.0  # base of the rotary frequencies
    norm_eps: Shape[Amount] = 1e-5  # added to the mean square in every norm
    init_std: Recipe[Amount] = 0.02  # spread of the starting weights
    dropout: Recipe[Amount] = 0.0  # on embeddings, attention weights and each block's two outputs
    z_loss: Recipe[Amount] = 0.0  # weight of logsumexp(logits)^2 in the objective
    logit_penalty: Recipe[Amount] = 0.0  # weight of max(logits)^2 / 2 in the objective (L2Wrap)
    activation_checkpointing: Free[bool] = False  # recompute each block in the backward pass, to save memory
    head_dim: Shape[Count] = AUTO  # width of a head; follows n_embd / n_head
    qkv_bias: Shape[bool] = False  # biases on queries, keys and values, as in Qwen2
    rope_scaling: Shape[list[float]] = field(default_factory=list)  # Llama 3's: factor, low, high, original context
    out_std: Recipe[Amount] = AUTO  # of a block's two output layers; follows init_std as in GPT-2, or is 0 with Muon
    max_context: Shape[Count] = AUTO  # the most tokens that the model takes; follows block_size, or a fine-tune's base

    def __post_init__(self) -> None:
        for name in ("block_size", "n_layer", "n_head", "n_embd"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if not self.head_dim and self.n_embd % (2 * self.n_head):
            raise ValueError(f"n_embd ({self.n_embd}) must be an even multiple of n_head ({self.n_head})")
        self.head_dim = self.head_dim or self.n_embd // self.n_head
        self.max_context = max(self.max_context or 0, self.block_size)
        self.n_kv_head = self.n_kv_head or self.n_head
        self.mlp_hidden = self.mlp_hidden or 32 * math.ceil(self.n_embd / 12)
        self.out_std = self.init_std / math.sqrt(2 * self.n_layer) if self.out_std is AUTO else self.out_std
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.n_kv_head})")
        if self.head_dim % 2 or len(self.rope_scaling) not in (0, 4):
            raise ValueError("head_dim must be even, and rope_scaling empty or four numbers")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")


class Cache:
    """What the layers remember of earlier tokens, in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self.states: dict[nn.Module, object] = {}  # of recurrent layers; parts/recurrence.py keeps them
        # The new tokens' positions, (T,), in place of `length`. No shape then changes from one token to the next.
        self.fixed: Tensor | None = None

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        """Store `new` (..., T, D) after the earlier positions, and return them all; with `fixed`, the later too."""
        if (owner, name) not in self.buffers:
            self.buffers[owner, name] = new.new_zeros(*new.shape[:-2], self.capacity, new.size(-1))
        buffer = self.buffers[owner, name]
        if self.fixed is not None:
            return buffer.index_copy_(-2, self.fixed, new.to(buffer.dtype))
        filled = buffer[..., : self.length + new.size(-2), :]
        filled[..., self.length :, :] = new
        return filled


class Output(NamedTuple):
    objective: Tensor  # what training minimises
    loss: Tensor  # the plain next-token loss, comparable between any two runs on the same data
    accuracy: Tensor
    terms: dict[str, Tensor]  # all else that was reported, unweighted; each is logged, and evaluated as val_NAME


@dataclass
class Context:
    """Travels with the hidden states through one forward pass."""

    tokens: Tensor  # (B, T)
    targets: Tensor | None = None  # (B, T)
    sources: Tensor | None = None  # (B,) which source of the data each row came from
    cache: Cache | None = None
    terms: dict[str, tuple[float, list[Tensor]]] = field(default_factory=dict)

    @property
    def positions(self) -> slice | Tensor:
        """Of the tokens, as an index."""
        if self.cache and self.cache.fixed is not None:
            return self.cache.fixed
        start = self.cache.length if self.cache else 0
        return slice(start, start + self.tokens.size(1))

    def report(self, name: str, value: Tensor, weight: float = 0.0) -> None:
        """Log a scalar, averaged over the layers that report it, and add `weight` times that to the objective."""
        self.terms.setdefault(name, (weight, []))[1].append(value)


def linear(inputs: int, outputs: int, std: float, bias: bool = False) -> nn.Linear:
    """A linear layer with normally distributed weights, and a bias of zero if any."""
    layer = nn.Linear(inputs, outputs, bias)
    _draw(layer, std)
    return layer


def _draw(layer: nn.Module, std: float) -> None:
    vars(layer)["init_std"] = std  # for Transformer.init_weights
    for name, weight in layer.named_parameters():
        if name == "bias":
            nn.init.zeros_(weight)
        else:
            nn.init.normal_(weight, std=std)


class Rotary(nn.Module):
    """Turns channels i and i + D/2 together, by an angle proportional to the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, dim: int, config: ModelConfig) -> None:
        super().__init__()
        self.dim, self.config = dim, config
        self.register_buffer("cos", torch.empty(config.max_context, dim), persistent=False)
        self.register_buffer("sin", torch.empty(config.max_context, dim), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        tokens_per_radian = self.config.rope_theta ** (torch.arange(0, self.dim, 2) / self.dim)
        if self.config.rope_scaling:  # the slow channels become slower still
            factor, low, high, original_context = self.config.rope_scaling
            turns = original_context / (2 * math.pi * tokens_per_radian)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            tokens_per_radian = tokens_per_radian / (kept + (1 - kept) / factor)
        angles = torch.arange(self.config.max_context)[:, None] / tokens_per_radian
        self.cos.copy_(torch.cat([angles.cos(), angles.cos()], dim=1))
        self.sin.copy_(torch.cat([-angles.sin(), angles.sin()], dim=1))

    def forward(self, x: Tensor, positions: slice | Tensor) -> Tensor:  # (B, T, H, D)
        cos, sin = self.cos[positions, None].to(x.dtype), self.sin[positions, None].to(x.dtype)
        return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin)


def attend(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float, at: slice | Tensor | None = None) -> Tensor:
    """Causal attention of q (B, H, T, D) over k and v (B, KV heads, all positions, D).

    The queries are the last T positions, unless a tensor `at` says where they are.
    """
    shape, is_one_token = q.shape[:3], q.size(2) == 1
    groups = q.size(1) // k.size(1)
    if groups > 1 and not is_one_token:
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if q.is_mps:  # torch 2.11 can misread permuted inputs there
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    outputs = []
    for queries, keys, values, mask in _stretches(q, k, v, window, at):
        if is_one_token:  # the heads of a group stand as the queries of one head, so its keys are read only once
            queries = queries.reshape(*k.shape[:2], groups, -1)
        is_causal = mask is None and not is_one_token  # without a mask, one token sees all its keys
        outputs.append(F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal))
    return (torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]).reshape(*shape, -1)


_Stretch = tuple[Tensor, Tensor, Tensor, Tensor | None]


def _stretches(q: Tensor, k: Tensor, v: Tensor, window: int, at: slice | Tensor | None) -> list[_Stretch]:
    """Runs of queries, each with the keys and values within its reach, so that a window's cost is linear in T.

    A run's mask (queries, keys) is true where one may see the other. It is None where torch has faster kernels
    without one: for the plain triangle, and for a single query that sees all its keys.
    """
    length = k.size(2)
    window, past = min(window or length, length), length - q.size(2)

    def mask(queries: Tensor, keys: Tensor) -> Tensor:
        return (keys <= queries[:, None]) & (keys > queries[:, None] - window)

    if isinstance(at, Tensor):
        return [(q, k, v, mask(at, torch.arange(length, device=q.device)))]
    if window == length and (past == 0 or q.size(2) == 1):
        return [(q, k, v, None)]
    if q.size(2) == 1:
        return [(q, k[:, :, -window:], v[:, :, -window:], None)]
    position = torch.arange(length, device=q.device)
    stretches: list[_Stretch] = []
    for queries in q.split(256, dim=2):
        reach = slice(max(0, past - window + 1), past + queries.size(2))
        stretches.append((queries, k[:, :, reach], v[:, :, reach], mask(position[past : reach.stop], position[reach])))
        past = reach.stop
    return stretches


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary | None, bias: bool = False) -> None:
        super().__init__()
        self.config, self.rotary = config, rotary
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        head_dim = config.head_dim
        self.qkv = linear(config.n_embd, sum(self.heads) * head_dim, config.init_std, bias or config.qkv_bias)
        self.out = linear(config.n_head * head_dim, config.n_embd, config.out_std, bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(head_dim, config.norm_eps), nn.RMSNorm(head_dim, config.norm_eps)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:  # each (B, T, heads, D)
        return self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        q, k, v = self.project(x, ctx)
        if self.config.qk_norm:
            q, k = self.q_norm(q.float()).type_as(v), self.k_norm(k.float()).type_as(v)
        if self.rotary:
            q, k = self.rotary(q, ctx.positions), self.rotary(k, ctx.positions)
        v = v.contiguous()  # a view would keep all of qkv's output for the backward pass
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if ctx.cache:
            k, v = ctx.cache.extend(self, "k", k), ctx.cache.extend(self, "v", v)
        y = attend(q, k, v, self.config.window, self.config.dropout if self.training else 0.0, ctx.positions)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, config: ModelConfig, hidden: int) -> None:
        super().__init__()
        self.gate_up = linear(config.n_embd, 2 * hidden, config.init_std)
        self.out = linear(hidden, config.n_embd, config.out_std)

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


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.n_embd)
        _draw(self.embedding, config.init_std)
        self.dropout = nn.Dropout(config.dropout)
        rotary = Rotary(config.head_dim, config)
        self.blocks = nn.ModuleList(Block(config, rotary) for _ in range(config.n_layer))
        self.norm: nn.Module = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.head = linear(config.n_embd, config.vocab_size, config.init_std)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight
        # Empty slots. Their modules are called with (x, ctx), as attention and the MLP are.
        self.before_blocks = nn.ModuleDict()  # each returns a new x
        self.after_blocks = nn.ModuleDict()  # likewise, ahead of the final norm
        self.extra_losses = nn.ModuleDict()  # each sees the final states and calls ctx.report

    def init_weights(self, device: torch.device | str = "cpu") -> None:
        """Give memory and starting values to whatever was built on `meta`. What a constructor has drawn is kept."""
        tied = self.head.weight is self.embedding.weight
        for module in self.modules():
            if any(tensor.is_meta for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]):
                module.to_empty(device=device, recurse=False)
                if "init_std" in vars(module):
                    _draw(module, vars(module)["init_std"])
                else:
                    module.reset_parameters()  # type: ignore[operator]
        if tied:
            self.head.weight = self.embedding.weight

    def hidden_states(self, ctx: Context) -> Tensor:
        x = self.embedding(ctx.tokens)  # (B, T, C)
        for layer in self.before_blocks.values():
            x = layer(x, ctx)
        x = self.dropout(x)
        recompute = self.config.activation_checkpointing and self.training
        for block in self.blocks:
            x = _recomputed(block, x, ctx) if recompute else block(x, ctx)
        for layer in self.after_blocks.values():
            x = layer(x, ctx)
        if ctx.cache and ctx.cache.fixed is None:
            ctx.cache.length += x.size(1)
        return self.norm(x)

    def to_logits(self, hidden: Tensor) -> Tensor:  # (..., C) -> (..., V)
        """The one place where hidden states become logits: for training, evaluation, sampling and export."""
        return self.head(hidden)

    def score_tokens(self, hidden: Tensor, targets: Tensor) -> Output:
        """The main loss, and its companions, for each of `targets` (B, T). They are 0 where a target is IGNORE."""
        logits, counts = self.to_logits(hidden).float(), targets != IGNORE
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        objective, terms = loss, {}
        if self.config.z_loss:
            terms["z_loss"] = counts * logits.logsumexp(-1) ** 2
            objective = objective + self.config.z_loss * terms["z_loss"]
        if self.config.logit_penalty:
            terms["logit_penalty"] = counts * logits.max(-1).values ** 2 / 2
            objective = objective + self.config.logit_penalty * terms["logit_penalty"]
        return Output(objective, loss, (logits.argmax(-1) == targets).float(), terms)

    def score(self, hidden: Tensor, targets: Tensor) -> Output:
        """The same, as means over the targets that count. Training calls it on chunks of tokens, to save memory."""
        objective, loss, hits, terms = self.score_tokens(hidden, targets)
        count = (targets != IGNORE).sum().clamp(min=1)
        means = {name: values.detach().sum() / count for name, values in terms.items()}
        return Output(objective.sum() / count, loss.detach().sum() / count, hits.sum() / count, means)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        sources: Tensor | None = None,
        reduction: Literal["mean", "none"] = "mean",
        cache: Cache | None = None,
    ) -> Output | Tensor:
        """The losses; or without targets, the logits."""
        if targets is None:
            return self.logits(tokens, cache)
        ctx = Context(tokens, targets, sources)
        hidden = self.hidden_states(ctx)
        if reduction == "none":
            return self.score_tokens(hidden, targets)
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
        return self.to_logits(self.hidden_states(Context(tokens, cache=cache)))

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 1.0) -> Tensor:
        """Append `count` tokens the plainest way. sample.py has the cache, the filters and the text."""
        for _ in range(count):
            logits = self.logits(tokens[:, -self.config.max_context :])[:, -1]
            chosen = (logits / temperature).softmax(-1).multinomial(1) if temperature else logits.argmax(-1, True)
            tokens = torch.cat([tokens, chosen], dim=1)
        return tokens

    @torch.no_grad()
    def probe(self, length: int = 0) -> Tensor:
        """Some of the logits for a fixed row of tokens. A checkpoint keeps them, to know the code that made it."""
        config, was_training = self.config, self.training
        tokens = torch.arange(length or min(512, config.block_size), device=self.embedding.weight.device) * 7919 + 1
        with full_float32(tokens.device):
            logits = self.eval()(tokens[None] % config.vocab_size)[0].float()
        self.train(was_training)
        return torch.cat([logits[:, :: 1 + config.vocab_size // 16], logits.amax(1, keepdim=True)], dim=1).cpu()

    def answers_probe(self, stored: Tensor) -> bool:
        """Whether it computes what the model that gave `stored` did. Rounding may send a token to another expert."""
        answer = self.probe(len(stored))
        if answer.shape != stored.shape:
            return False
        agrees = (answer - stored).abs().amax(1) <= 1e-3 * stored.abs().max()
        return bool(agrees.float().mean() >= 0.875)

    @classmethod
    def load(cls, path: str, allow_changed_model: bool = False) -> "Transformer":
        """Open a .pt file with this file alone. parts.checkpoint.load_model opens any checkpoint, or a run's folder."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        known, settings = {entry.name for entry in fields(ModelConfig)}, saved["settings"]
        if "shards" in saved or settings["variants"]:
            kind = "is sharded: its weights are in shards/ beside it" if "shards" in saved else "uses variants"
            raise ValueError(f"{path} {kind}. Open it with parts.checkpoint.load_model.")
        if unknown := set(saved.get("model_settings", ())) - known:
            raise ValueError(f"{path} has settings that this model.py does not know: {', '.join(sorted(unknown))}")
        model = cls(ModelConfig(**{key: value for key, value in settings.items() if key in known}))
        model.load_state_dict(saved["model"])
        if "probe" in saved and not (allow_changed_model or model.answers_probe(saved["probe"])):
            raise ValueError(f"this model.py computes other logits than the code that wrote {path}")
        return model.eval()


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Without autocast or TF32, whatever has been switched on: devices then differ only by rounding."""
    backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def _recomputed(block: nn.Module, x: Tensor, ctx: Context) -> Tensor:
    """block(x, ctx), keeping no activations for the backward pass."""
    if not torch.compiler.is_compiling():
        return checkpoint(block, x, ctx, use_reentrant=False)

    def run(x: Tensor) -> tuple[Tensor, dict[tuple[str, float], list[Tensor]]]:
        own = replace(ctx, terms={})  # the compiler allows no side effects here, so reports leave as results
        return block(x, own), {(name, weight): values for name, (weight, values) in own.terms.items()}

    x, reports = checkpoint(run, x, use_reentrant=False)
    for (name, weight), values in reports.items():
        for value in values:
            ctx.report(name, value, weight)
    return x
