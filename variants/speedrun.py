"""The changes to the architecture that win on the clock for a small model. docs/benchmarks.md has what each gains.

    n-grams           x_t += [A[hash(tokens t-1, t)], B[hash(tokens t-2, t-1, t)]]
    value embeddings  v_t += E[token t], with a table for each layer
    recall            x_t += w[n] * R[the token that came next when the last n tokens were last seen], n up to 3
    copying           after the blocks, x_t += gate(x_t, n) * (the head's row for that token)
    look-back         attention and the MLP are given x_t + w * x_t-1

Tables cost almost no FLOPs. The first two follow modded-nanogpt. Recall and copying give the model from its first
step a way to repeat the context, which attention is slow to learn. The tables start at zero, and their own rates take
effect with --optimizer=muon.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Attention, Block, Context, Count, ModelConfig, Shape, Transformer

ORDER = 2  # after those that replace attention or the MLP, since it wraps them

_SINGLE_CHARACTERS = 128  # BPE numbers its pieces from common to rare, but sentencepiece puts about this many last
_MOST_CLUSTERS = 6
_LONGEST_RECALL = 3  # tokens


@dataclass
class Settings(ModelConfig):
    ngram_rows: Shape[Count] = 32768  # speedrun: rows of the bigram and the trigram table; 0 leaves them out
    value_embeddings: Shape[bool] = True  # speedrun: each attention layer adds an embedding of the token to its values
    look_back: Shape[bool] = True  # speedrun: attention and the MLP also see the position before
    recall: Shape[bool] = True  # speedrun: embed the token that followed the present ones earlier in the context
    copying: Shape[bool] = True  # speedrun: raise that token's logit
    shortlist: Shape[Count] = 0  # speedrun: above 0, the clustered head that runs stored by version 0.2 have


class Table(nn.Embedding):
    adam_options = {"lr_scale": 3.0}

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class HashedTable(Table):
    # Most rows are seldom used. With the usual eps, Adam would move a row as far for one token as for a hundred.
    adam_options = Table.adam_options | {"eps": 1e-4}


def _tokens_so_far(layer: nn.Module, ctx: Context) -> Tensor:
    return ctx.cache.extend(layer, "tokens", ctx.tokens[..., None])[..., 0] if ctx.cache else ctx.tokens


class NGrams(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.bigrams = HashedTable(config.ngram_rows, config.n_embd // 2)
        self.trigrams = HashedTable(config.ngram_rows, config.n_embd - config.n_embd // 2)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        seen = _tokens_so_far(self, ctx)
        previous, before_that = (F.pad(seen, (back, 0))[:, ctx.positions] for back in (1, 2))
        pair = (ctx.tokens * 40_503 + previous * 1_000_003) % 2_147_483_647
        triple = (pair * 48_271 + before_that * 7_368_787) % 2_147_483_647
        rows = self.bigrams.num_embeddings
        return x + torch.cat([self.bigrams(pair % rows), self.trigrams(triple % rows)], dim=-1)


def _position_after_last_equal(keys: Tensor) -> Tensor:  # (B, T) -> (B, T)
    """For each key, the position that follows the nearest equal key before it; 0 if there is none."""
    keys, positions = keys.sort(stable=True)  # Equal keys are now neighbours, and the earlier comes first.
    found = torch.where(keys[:, 1:] == keys[:, :-1], positions[:, :-1] + 1, 0)
    return torch.zeros_like(positions).scatter(1, positions[:, 1:], found)


def _recalled(layer: nn.Module, ctx: Context, vocab_size: int) -> tuple[Tensor, Tensor]:  # each (B, T)
    """The token that followed the longest and latest match of the last tokens, and the match's length; 0 is none."""
    seen = _tokens_so_far(layer, ctx)
    keys = position = length = torch.zeros_like(seen)
    for back in range(_LONGEST_RECALL):
        # A key is one number that stands for the last `back + 1` tokens. A longer match overrides a shorter one.
        keys = keys * (vocab_size + 1) + F.pad(seen + 1, (back, 0))[:, : seen.size(1)]
        found = _position_after_last_equal(keys)
        position = torch.where(found > 0, found, position)
        length = length + (found > 0)
    return seen.gather(1, position[:, ctx.positions]), length[:, ctx.positions]


class Recall(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.followers = Table(config.vocab_size, config.n_embd)
        self.gains = nn.Parameter(torch.ones(_LONGEST_RECALL * config.n_embd))  # a vector, so as not to decay

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gains)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        followers, length = _recalled(self, ctx, self.followers.num_embeddings)
        gains = F.pad(self.gains.view(_LONGEST_RECALL, -1), (0, 0, 1, 0))  # by length; no match adds nothing
        return x + F.embedding(length, gains) * self.followers(followers)


class Copying(nn.Module):
    """Raises the recalled token's logit. Unlike recall's table, that works for a token that was never seen before."""

    def __init__(self, head: nn.Module, width: int) -> None:
        super().__init__()
        self.head = (head,)  # in a tuple, or its weights would be stored twice
        self.gates = nn.Parameter(torch.zeros(_LONGEST_RECALL * (width + 1)))  # for each length, weights and a bias

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gates)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        rows = cast(Tensor, self.head[0].weight)
        followers, length = _recalled(self, ctx, len(rows))
        gates = self.gates.view(_LONGEST_RECALL, -1)
        size = x.norm(dim=-1, keepdim=True) / x.size(-1) ** 0.5
        amounts = F.linear(x, 0.1 * gates[:, 1:]) + size * gates[:, 0]  # (B, T, lengths); slow weights suit Adam
        return x + F.pad(amounts, (1, 0)).gather(2, length[..., None]) * F.embedding(followers, rows)


class AttentionWithValueTable(Attention):
    def __init__(self, plain: Attention) -> None:
        super().__init__(plain.config, plain.rotary, bias=plain.out.bias is not None)
        self.values = Table(plain.config.vocab_size, plain.config.n_kv_head * plain.config.head_dim)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project(x, ctx)
        return q, k, v + self.values(ctx.tokens).view_as(v).type_as(v)


class LookBack(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.layer, self.gate = layer, nn.Parameter(torch.zeros(width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gate)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        seen = ctx.cache.extend(self, "x", x) if ctx.cache else x
        return self.layer(torch.addcmul(x, self.gate, F.pad(seen, (0, 0, 1, 0))[:, ctx.positions]), ctx)


class ClusteredHead(nn.Module):
    """p(token) = p(its cluster) * p(token | its cluster), unless it is on a shortlist of common tokens.

    No plain head gives the same logits, so the checkpoints that have this one need it. --sampled_softmax is faster.
    """

    def __init__(self, plain: nn.Linear, config: Settings) -> None:
        super().__init__()
        self.weight, self.init_std = plain.weight, config.init_std  # init_weights draws with it
        self.shortlist, self.turn = config.shortlist, min(_SINGLE_CHARACTERS, config.shortlist // 8)
        count = min(_MOST_CLUSTERS, max(1, config.vocab_size // config.shortlist - 1))  # each as large as the shortlist
        size = math.ceil((config.vocab_size - config.shortlist) / count)
        firsts = range(self.shortlist, config.vocab_size, size)
        self.sizes = [self.shortlist, *(min(size, config.vocab_size - first) for first in firsts)]
        self.clusters = nn.Parameter(torch.randn(len(firsts), config.n_embd) * config.init_std)

    def forward(self, hidden: Tensor) -> Tensor:  # (..., C) -> (..., V)
        common, *members = F.linear(hidden, self.weight).float().roll(self.turn, -1).split(self.sizes, -1)
        first = torch.cat([common, F.linear(hidden, self.clusters).float()], -1).log_softmax(-1)
        rare = [first[..., self.shortlist + i, None] + logits.log_softmax(-1) for i, logits in enumerate(members)]
        return torch.cat([first[..., : self.shortlist], *rare], -1).roll(-self.turn, -1)


def apply(model: Transformer, config: Settings) -> None:
    if not config.tie_embeddings:
        vars(model.embedding)["adam_options"] = Table.adam_options
    if config.ngram_rows:
        model.before_blocks["ngrams"] = NGrams(config)
    if config.recall:
        model.before_blocks["recall"] = Recall(config)
    for block in model.blocks:
        if not isinstance(block, Block):  # another variant's
            continue
        if config.value_embeddings and type(block.attention) is Attention:
            block.attention = AttentionWithValueTable(block.attention)
        if config.look_back:
            block.attention, block.mlp = LookBack(block.attention, config.n_embd), LookBack(block.mlp, config.n_embd)
    if 0 < config.shortlist < config.vocab_size:
        if config.z_loss or config.logit_penalty:
            raise ValueError(
                "z_loss and logit_penalty need raw logits, which a clustered head lacks. Add --shortlist=0"
            )
        model.set_submodule("head", ClusteredHead(model.head, config))
    if config.copying:
        model.after_blocks["copying"] = Copying(model.head, config.n_embd)
