"""The model: a Llama-style transformer and its loss. This file needs nothing but torch.

Start at `Transformer.forward`. It embeds the tokens, runs the blocks, and scores the next-token predictions.
The letters in shapes: B rows, T positions, C = n_embd, H heads, D = head_dim, V = vocab_size.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

AUTO: Any = None  # the default of a setting that is computed from other settings, in __post_init__
IGNORE = -100  # a target that is left out of the loss, such as padding or the prompt of a conversation

# Shape[int] is just an int, with a label that says whether the setting may change when a run is continued.
# A setting without a label may change, but only if the command says --resume.
_T = TypeVar("_T")
Shape = Annotated[_T, "shape"]  # It cannot change within a run, because it defines what the model computes.
Recipe = Annotated[_T, "recipe"]  # It may change with --resume, and a fine-tune does not inherit it from its base.
Free = Annotated[_T, "free"]  # It may change even without --resume, because it does not affect what is learnt.
Count = Annotated[int, "0 or more"]
Amount = Annotated[float, "0 or more"]


@dataclass
class ModelConfig:
    # The model
    vocab_size: Shape[Count] = 4096  # number of token ids; train.py takes it from the dataset
    n_source: Shape[Count] = 1  # number of datasets or domains in the training mix; train.py counts them
    block_size: Shape[Count] = 128  # context length in training: tokens in a row of a batch
    n_layer: Shape[Count] = 4  # transformer blocks
    n_head: Shape[Count] = 4  # query heads
    n_kv_head: Shape[Count] = AUTO  # key and value heads, fewer for grouped-query attention; auto is n_head
    n_embd: Shape[Count] = 128  # width of the residual stream
    mlp_hidden: Shape[Count] = AUTO  # width of the MLP; auto is 8/3 of n_embd, rounded up to a multiple of 32
    window: Shape[Count] = 0  # sliding window: a token attends to this many tokens, itself included; 0 is all
    qk_norm: Shape[bool] = False  # RMSNorm on each head's queries and keys
    tie_embeddings: Shape[bool] = True  # the output head shares the embedding's weights
    rope_theta: Shape[Amount] = 10000.0  # base of the rotary frequencies
    norm_eps: Shape[Amount] = 1e-5  # added to the mean square in every norm
    init_std: Recipe[Amount] = 0.02  # standard deviation of the initial weights
    dropout: Recipe[Amount] = 0.0  # on embeddings, attention weights, and the outputs of attention and the MLP
    z_loss: Recipe[Amount] = 0.0  # weight of logsumexp(logits)^2 in the objective
    logit_penalty: Recipe[Amount] = 0.0  # weight of max(logits)^2 / 2 in the objective
    activation_checkpointing: Free[bool] = False  # recompute each block in the backward pass, to save memory
    head_dim: Shape[Count] = AUTO  # width of an attention head; auto is n_embd / n_head
    qkv_bias: Shape[bool] = False  # biases on queries, keys and values, as in Qwen2
    rope_scaling: Shape[list[float]] = field(default_factory=list)  # Llama 3's four numbers; see class Rotary
    out_std: Recipe[Amount] = AUTO  # init_std for the layers that write to the residual stream; auto is GPT-2's rule
    max_context: Shape[Count] = AUTO  # longest input; auto is block_size, or in a fine-tune the base model's context

    def __post_init__(self) -> None:
        for name in ("block_size", "n_layer", "n_head", "n_embd"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")

        # Fill in the settings that were left on auto.
        if not self.head_dim:
            if self.n_embd % (2 * self.n_head):
                raise ValueError(f"n_embd ({self.n_embd}) must be an even multiple of n_head ({self.n_head})")
            self.head_dim = self.n_embd // self.n_head
        if not self.n_kv_head:
            self.n_kv_head = self.n_head
        if not self.mlp_hidden:
            self.mlp_hidden = 32 * math.ceil(8 * self.n_embd / (3 * 32))
        if self.out_std is AUTO:
            self.out_std = self.init_std / math.sqrt(2 * self.n_layer)
        self.max_context = max(self.max_context or 0, self.block_size)

        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.n_kv_head})")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        if len(self.rope_scaling) not in (0, 4):
            raise ValueError("rope_scaling must be empty or four numbers")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")


class Cache:
    """The KV cache for decoding: what each layer has computed for the earlier tokens. Training does not use it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # the most tokens that it can hold
        self.length = 0  # the tokens that it holds now
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self.states: dict[nn.Module, object] = {}  # Recurrent variants keep their state here: see parts/recurrence.py.
        # For CUDA graphs and torch.compile: the new tokens' positions as a tensor (T,), so that shapes stay constant.
        self.fixed: Tensor | None = None

    def extend(self, owner: nn.Module, name: str, new: Tensor) -> Tensor:
        """Append `new` (..., T, D) to the layer's buffer of that name, and return all positions so far."""
        if (owner, name) not in self.buffers:
            self.buffers[owner, name] = new.new_zeros(*new.shape[:-2], self.capacity, new.size(-1))
        buffer = self.buffers[owner, name]
        if self.fixed is not None:
            # The whole buffer is returned, and attention masks the positions that are not filled yet.
            return buffer.index_copy_(-2, self.fixed, new.to(buffer.dtype))
        filled = buffer[..., : self.length + new.size(-2), :]
        filled[..., self.length :, :] = new
        return filled


class Output(NamedTuple):
    objective: Tensor  # what training minimises: the loss, plus any extra terms
    loss: Tensor  # the plain next-token cross-entropy, which can be compared between runs
    accuracy: Tensor  # how often the likeliest token is the target
    terms: dict[str, Tensor]  # other values to log by name, such as z_loss before its weight is applied


@dataclass
class Context:
    """The inputs of one forward pass, which every layer receives beside its hidden states."""

    tokens: Tensor  # (B, T)
    targets: Tensor | None = None  # (B, T)
    sources: Tensor | None = None  # (B,) which dataset or domain each row came from
    cache: Cache | None = None
    terms: dict[str, tuple[float, list[Tensor]]] = field(default_factory=dict)  # name -> (weight, reported values)

    @property
    def positions(self) -> slice | Tensor:
        """Where the tokens stand in their sequence. With a KV cache, they follow the cached tokens."""
        if self.cache is None:
            return slice(0, self.tokens.size(1))
        if self.cache.fixed is not None:
            return self.cache.fixed
        return slice(self.cache.length, self.cache.length + self.tokens.size(1))

    def report(self, name: str, value: Tensor, weight: float = 0.0) -> None:
        """Let a layer log a scalar. Its mean over the layers, times `weight`, is added to the objective."""
        _, values = self.terms.setdefault(name, (weight, []))
        values.append(value)


def linear(inputs: int, outputs: int, std: float, bias: bool = False) -> nn.Linear:
    """A linear layer whose weights start from a normal distribution, and whose bias starts at zero."""
    layer = nn.Linear(inputs, outputs, bias)
    _init_normal(layer, std)
    return layer


def _init_normal(layer: nn.Module, std: float) -> None:
    # Transformer.init_weights needs the std again for a layer that was built on the meta device.
    layer.init_std = std  # type: ignore[assignment]
    for name, weight in layer.named_parameters():
        if name == "bias":
            nn.init.zeros_(weight)
        else:
            nn.init.normal_(weight, std=std)


class Rotary(nn.Module):
    """Rotary position embedding (RoPE): channels i and i + D/2 rotate as a pair, further at each position."""

    cos: Tensor  # (max_context, D)
    sin: Tensor  # (max_context, D)

    def __init__(self, dim: int, config: ModelConfig) -> None:
        super().__init__()
        self.dim = dim
        self.config = config
        self.register_buffer("cos", torch.empty(config.max_context, dim), persistent=False)
        self.register_buffer("sin", torch.empty(config.max_context, dim), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        tokens_per_radian = self.config.rope_theta ** (torch.arange(0, self.dim, 2) / self.dim)  # (D/2,)
        if self.config.rope_scaling:
            # Llama 3 reaches a longer context by slowing down the pairs that make few full turns in its original one.
            # A pair with fewer than `low` turns is slowed by `factor`, and one with more than `high` is left as it is.
            factor, low, high, original_context = self.config.rope_scaling
            turns = original_context / (2 * math.pi * tokens_per_radian)
            unscaled = ((turns - low) / (high - low)).clamp(0, 1)  # 1 keeps a pair's speed, 0 divides it by `factor`
            tokens_per_radian = tokens_per_radian / (unscaled + (1 - unscaled) / factor)
        angles = torch.arange(self.config.max_context)[:, None] / tokens_per_radian  # (max_context, D/2)
        self.cos.copy_(torch.cat([angles.cos(), angles.cos()], dim=1))
        self.sin.copy_(torch.cat([-angles.sin(), angles.sin()], dim=1))

    def forward(self, x: Tensor, positions: slice | Tensor) -> Tensor:  # (B, T, H, D) -> (B, T, H, D)
        # Each pair (a, b) becomes (a cos - b sin, b cos + a sin). The minus sign is stored in self.sin.
        cos = self.cos[positions, None].to(x.dtype)  # (T, 1, D)
        sin = self.sin[positions, None].to(x.dtype)
        partners = x.roll(x.size(-1) // 2, -1)
        return torch.addcmul(x * cos, partners, sin)  # x * cos + partners * sin


def attend(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float, at: slice | Tensor | None = None) -> Tensor:
    """Causal attention of q (B, H, T, D) over k and v (B, KV heads, S, D). Returns (B, H, T, D).

    S is T in training, and with a KV cache it includes the cached positions. The queries are the last T of the S
    positions, unless `at` is a tensor (Cache.fixed), which then gives their positions.
    """
    if q.is_mps:  # On Apple's GPUs, torch 2.11 can misread inputs that are not contiguous.
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    outputs = []
    for queries, keys, values, mask in _attention_chunks(q, k, v, window, at):  # In plain training there is one chunk.
        is_causal = mask is None and queries.size(2) > 1  # A single new token may see all the keys.
        # softmax(Q K^T / sqrt(D)) V, with the scores of masked positions set to -inf
        with _fastest_kernel(keys):
            y = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal, enable_gqa=True)
        outputs.append(y)
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat(outputs, dim=2)


def _attention_chunks(
    q: Tensor, k: Tensor, v: Tensor, window: int, at: slice | Tensor | None
) -> list[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Split attention into (queries, keys, values, mask), where a mask is true for the keys that a query may see."""
    n_queries = q.size(2)
    n_keys = k.size(2)
    window = min(window or n_keys, n_keys)

    def causal_mask(query_positions: Tensor, key_positions: Tensor) -> Tensor:  # (queries, keys)
        distance = query_positions[:, None] - key_positions
        return (distance >= 0) & (distance < window)

    # Decoding with constant shapes: the keys are the whole cache, so its unfilled part must be masked.
    if isinstance(at, Tensor):
        return [(q, k, v, causal_mask(at, torch.arange(n_keys, device=q.device)))]
    # Plain training, or a prompt. torch's kernels are faster without a mask.
    if n_queries == n_keys == window:
        return [(q, k, v, None)]
    # Decoding one token.
    if n_queries == 1:
        return [(q, k[:, :, -window:], v[:, :, -window:], None)]
    # A sliding window, or several tokens after a cache. Each chunk of queries gets only the keys that it can reach,
    # so that a window's cost grows linearly with T.
    positions = torch.arange(n_keys, device=q.device)
    chunks: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []
    start = n_keys - n_queries
    for queries in q.split(256, dim=2):
        end = start + queries.size(2)
        reach = slice(max(0, start - window + 1), end)
        chunks.append((queries, k[:, :, reach], v[:, :, reach], causal_mask(positions[start:end], positions[reach])))
        start = end
    return chunks


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary | None, bias: bool = False) -> None:
        super().__init__()
        self.config = config
        self.rotary = rotary
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]  # how many for q, k and v
        head_dim = config.head_dim
        self.qkv = linear(config.n_embd, sum(self.heads) * head_dim, config.init_std, bias or config.qkv_bias)
        self.out = linear(config.n_head * head_dim, config.n_embd, config.out_std, bias)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(head_dim, config.norm_eps)
            self.k_norm = nn.RMSNorm(head_dim, config.norm_eps)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values from one matmul, each (B, T, its heads, D). Variants override this, and use ctx."""
        return self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:  # (B, T, C) -> (B, T, C)
        q, k, v = self.project(x, ctx)
        if self.config.qk_norm:
            q = self.q_norm(q.float()).type_as(v)
            k = self.k_norm(k.float()).type_as(v)
        if self.rotary:
            q = self.rotary(q, ctx.positions)
            k = self.rotary(k, ctx.positions)
        v = v.contiguous()  # As a view, v would keep all of qkv's output in memory until the backward pass.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, heads, T, D)
        if ctx.cache:
            k = ctx.cache.extend(self, "k", k)
            v = ctx.cache.extend(self, "v", v)
        dropout = self.config.dropout if self.training else 0.0
        y = attend(q, k, v, self.config.window, dropout, ctx.positions)  # (B, H, T, D)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU: out(silu(gate(x)) * up(x)), with gate and up in one matmul."""

    def __init__(self, config: ModelConfig, hidden: int) -> None:
        super().__init__()
        self.gate_up = linear(config.n_embd, 2 * hidden, config.init_std)
        self.out = linear(hidden, config.n_embd, config.out_std)

    def units(self, x: Tensor, ctx: Context) -> Tensor:  # (B, T, C) -> (B, T, hidden)
        """The hidden activations. Variants override this, and use ctx."""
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

    def forward(self, x: Tensor, ctx: Context) -> Tensor:  # (B, T, C) -> (B, T, C)
        x = x + self.dropout(self.attention(self.attention_norm(x), ctx))
        return x + self.dropout(self.mlp(self.mlp_norm(x), ctx))


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.n_embd)
        _init_normal(self.embedding, config.init_std)
        self.dropout = nn.Dropout(config.dropout)
        rotary = Rotary(config.head_dim, config)
        self.blocks = nn.ModuleList(Block(config, rotary) for _ in range(config.n_layer))
        self.norm: nn.Module = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.head = linear(config.n_embd, config.vocab_size, config.init_std)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight

        # These are empty in the plain model. A file in variants/ may add modules, which are called with (x, ctx).
        self.before_blocks = nn.ModuleDict()  # Each returns a new x.
        self.after_blocks = nn.ModuleDict()  # Each returns a new x, before the final norm.
        self.extra_losses = nn.ModuleDict()  # Each gets the final hidden states, and calls ctx.report.
        # With --sampled_softmax, train.py sets this to a function from the targets to their Candidates (see below).
        self.sample_candidates: Callable[[Tensor], Candidates] | None = None

    def forward(
        self,
        tokens: Tensor,  # (B, T)
        targets: Tensor | None = None,  # (B, T) the token that follows each of `tokens`
        sources: Tensor | None = None,  # (B,)
        reduction: Literal["mean", "none"] = "mean",
        cache: Cache | None = None,
    ) -> Output | Tensor:
        """With targets, return the losses: their means, or with reduction="none" each token's. Without, the logits."""
        if targets is None:
            return self.logits(tokens, cache)
        ctx = Context(tokens, targets, sources)
        hidden = self.hidden_states(ctx)
        if reduction == "none":
            return self.score_tokens(hidden, targets)
        objective, loss, accuracy, terms = self.score(hidden, targets)

        # Add what the layers have reported, such as the balancing loss of a mixture of experts.
        for layer in self.extra_losses.values():
            layer(hidden, ctx)
        for name, (weight, values) in ctx.terms.items():
            mean = torch.stack(values).float().mean()
            # A term of weight 0 is added too if it has parameters, because DDP waits for a gradient for each of them.
            if weight or mean.requires_grad:
                objective = objective + weight * mean
            terms[name] = mean.detach()
        return Output(objective, loss, accuracy, terms)

    def hidden_states(self, ctx: Context) -> Tensor:  # -> (B, T, C)
        x = self.embedding(ctx.tokens)
        for layer in self.before_blocks.values():
            x = layer(x, ctx)
        x = self.dropout(x)
        for block in self.blocks:
            if self.config.activation_checkpointing and self.training:
                x = _call_with_checkpointing(block, x, ctx)
            else:
                x = block(x, ctx)
        for layer in self.after_blocks.values():
            x = layer(x, ctx)
        # Every layer has now cached these tokens. With Cache.fixed, the caller keeps count instead.
        if ctx.cache and ctx.cache.fixed is None:
            ctx.cache.length += x.size(1)
        return self.norm(x)

    def to_logits(self, hidden: Tensor, ids: Tensor | None = None) -> Tensor:  # (..., C) -> (..., V) or (..., N)
        """Training, evaluation and sampling all get their logits here. A sampled softmax asks only for N `ids`."""
        if ids is None:
            logits = self.head(hidden)
        else:
            logits = F.linear(hidden, F.embedding(ids, self.head.weight))
        return logits

    def logits(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:  # (B, T) -> (B, T, V)
        return self.to_logits(self.hidden_states(Context(tokens, cache=cache)))

    def score_tokens(self, hidden: Tensor, targets: Tensor) -> Output:
        """The losses of each token. Every result is (B, T), like `targets`, and is 0 where the target is IGNORE."""
        # `labels` says which of its logits is the right one for each token.
        if self.training and self.sample_candidates:
            candidates = self.sample_candidates(targets)
            logits = self.to_logits(hidden, candidates.ids).float()  # (B, T, N)
            logits = logits - candidates.chances.log()  # This corrects for how often each id is a candidate.
            labels = candidates.labels
        else:
            candidates = None
            logits = self.to_logits(hidden).float()  # (B, T, V)
            labels = targets
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(targets)
        correct = (_argmax(logits) == labels).float()

        # To train on another loss, change the objective. Leave `loss` as it is, so that runs can still be compared.
        objective = loss
        terms = {}
        is_scored = targets != IGNORE
        if self.config.z_loss:
            terms["z_loss"] = is_scored * logits.logsumexp(-1) ** 2
            objective = objective + self.config.z_loss * terms["z_loss"]
        if self.config.logit_penalty:
            terms["logit_penalty"] = is_scored * logits.max(-1).values ** 2 / 2
            objective = objective + self.config.logit_penalty * terms["logit_penalty"]

        if candidates is not None:
            loss = candidates.estimate_full_loss(loss.detach())
        return Output(objective, loss, correct, terms)

    def score(self, hidden: Tensor, targets: Tensor) -> Output:
        """The means of score_tokens over the targets that are not IGNORE."""
        objective, loss, correct, terms = self.score_tokens(hidden, targets)
        count = (targets != IGNORE).sum().clamp(min=1)
        means = {name: values.detach().sum() / count for name, values in terms.items()}
        return Output(objective.sum() / count, loss.detach().sum() / count, correct.sum() / count, means)

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 1.0) -> Tensor:  # (B, T) -> (B, T + count)
        """Append `count` tokens in the simplest way. sample.py adds a KV cache, top-k and top-p."""
        for _ in range(count):
            logits = self.logits(tokens[:, -self.config.max_context :])[:, -1]  # (B, V)
            if temperature == 0:
                next_tokens = logits.argmax(-1, keepdim=True)
            else:
                next_tokens = (logits / temperature).softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, next_tokens], dim=1)
        return tokens

    # The methods below are for building and loading a model. A training step does not call them.

    def init_weights(self, device: torch.device | str = "cpu") -> None:
        """Allocate and initialise the layers that were built on the meta device. The others keep their weights."""
        is_tied = self.head.weight is self.embedding.weight
        for module in self.modules():
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if not any(tensor.is_meta for tensor in tensors):
                continue
            module.to_empty(device=device, recurse=False)
            if hasattr(module, "init_std"):
                _init_normal(module, module.init_std)  # type: ignore[arg-type]
            else:
                module.reset_parameters()  # type: ignore[operator]
        if is_tied:
            self.head.weight = self.embedding.weight

    @torch.no_grad()
    def probe(self, length: int = 0) -> Tensor:
        """A few logits for a fixed input. A checkpoint stores them, so that a later edit to this file is noticed."""
        vocab_size = self.config.vocab_size
        length = length or min(512, self.config.block_size)
        positions = torch.arange(length, device=self.embedding.weight.device)
        tokens = (positions * 7919 + 1) % vocab_size  # The prime scatters the ids over the vocabulary.
        was_training = self.training
        self.eval()
        with full_float32(tokens.device):
            logits = self(tokens[None])[0].float()  # (T, V)
        self.train(was_training)
        # Keep about 16 logits at each position, and the largest.
        some = logits[:, :: 1 + vocab_size // 16]
        return torch.cat([some, logits.amax(1, keepdim=True)], dim=1).cpu()

    def answers_probe(self, stored: Tensor) -> bool:
        """Whether this model's probe matches the one that a checkpoint stored."""
        answer = self.probe(len(stored))
        if answer.shape != stored.shape:
            return False
        matches = (answer - stored).abs().amax(1) <= 1e-3 * stored.abs().max()  # (T,)
        # A few positions may differ, because rounding can route a token differently in a mixture of experts.
        return bool(matches.float().mean() >= 7 / 8)

    @classmethod
    def load(cls, path: str, allow_changed_model: bool = False) -> "Transformer":
        """Open a .pt file without the rest of the repo. parts.checkpoint.load_model opens every kind of checkpoint."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        settings = saved["settings"]
        if "shards" in saved:
            raise ValueError(f"{path} is sharded. Open it with parts.checkpoint.load_model.")
        if settings["variants"]:
            raise ValueError(f"{path} uses variants. Open it with parts.checkpoint.load_model.")
        known = {entry.name for entry in fields(ModelConfig)}
        if unknown := set(saved.get("model_settings", ())) - known:
            raise ValueError(f"{path} has settings that this model.py does not know: {', '.join(sorted(unknown))}")
        model = cls(ModelConfig(**{key: value for key, value in settings.items() if key in known}))
        model.load_state_dict(saved["model"])
        if "probe" in saved and not allow_changed_model and not model.answers_probe(saved["probe"]):
            raise ValueError(f"this model.py computes different logits from the code that wrote {path}")
        return model.eval()


class Candidates(NamedTuple):
    """For a sampled softmax: the N token ids whose logits are computed, in place of all V. Plain training has none."""

    ids: Tensor  # (N,) every target of the batch, and other ids drawn at random
    chances: Tensor  # (N,) how likely each of those ids is to be a candidate in an arbitrary batch, not in this one
    labels: Tensor  # (B, T) where each target stands in `ids`

    def estimate_full_loss(self, loss: Tensor) -> Tensor:  # (B, T) -> (B, T)
        """Turn the cross-entropy over the candidates into an estimate of that over the whole vocabulary."""
        # score_tokens weights each exp(logit) by 1 / chance, so that a candidate stands in for ids that were left out.
        # The target was included on purpose and stands only for itself. So undo its weight, and normalise anew.
        p = (-loss).exp()  # the target's probability among the weighted candidates
        chance = self.chances[self.labels.clamp(min=0)]
        total = p * chance + (1 - p)
        return loss - chance.log() + total.log()  # -log(p * chance / total)


def _argmax(logits: Tensor) -> Tensor:  # (B, T, V) -> (B, T)
    """logits.argmax(-1). On a CPU, numpy's is much faster than torch's, which would take a quarter of an evaluation."""
    if logits.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


@contextmanager
def _fastest_kernel(keys: Tensor) -> Iterator[None]:
    """Let torch choose its attention kernel, except in the one case where it chooses a slow one."""
    # To train on short rows in bfloat16 on a CPU, torch's plain matmuls are about twice as fast as its fused kernel.
    is_cpu_training = keys.is_cpu and keys.requires_grad and not torch.compiler.is_compiling()
    if not (is_cpu_training and keys.dtype == torch.bfloat16 and keys.size(2) <= 512):
        yield
        return
    # Despite its name, this switch also applies to a CPU. Without it, the matmuls would run in float32.
    was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(was_allowed)


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, so that different devices give the same result up to rounding."""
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


def _call_with_checkpointing(block: nn.Module, x: Tensor, ctx: Context) -> Tensor:
    """block(x, ctx) with activation checkpointing: the backward pass runs the block again, to save memory."""
    if not torch.compiler.is_compiling():
        return checkpoint(block, x, ctx, use_reentrant=False)

    # torch.compile forbids a checkpointed function to change its arguments, as ctx.report would.
    # So the block reports to a copy of ctx, and its reports are returned and repeated outside.
    def call_block(x: Tensor) -> tuple[Tensor, dict[tuple[str, float], list[Tensor]]]:
        block_ctx = replace(ctx, terms={})
        y = block(x, block_ctx)
        return y, {(name, weight): values for name, (weight, values) in block_ctx.terms.items()}

    x, reports = checkpoint(call_block, x, use_reentrant=False)
    for (name, weight), values in reports.items():
        for value in values:
            ctx.report(name, value, weight)
    return x
