"""The changes to the architecture that win on the clock for a small model. docs/benchmarks.md has what each gains.

    n-grams           x_t += [A[hash(tokens t-1, t)], B[hash(tokens t-2, t-1, t)]]
    value embeddings  v_t += E[token t], with a table for each layer
    recall            x_t += w[n] * R[the token that came next when the last n tokens were last seen], n up to 3
    look-back         attention and the MLP are given x_t + w * x_t-1
    clustered head    p(token) = p(its cluster) * p(token | its cluster), unless it is on a shortlist of common tokens

Tables cost almost no FLOPs. The first two follow modded-nanogpt, and the head is a plain form of the adaptive softmax
(Grave et al., 2017). Recall gives the model from its first step a way to copy from the context, which attention is slow
to learn. The tables start at zero, and their own rates take effect with --optimizer=muon.
"""

import math
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import IGNORE, Attention, Block, Context, Count, ModelConfig, Output, Shape, Transformer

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
    shortlist: Shape[Count] = 1024  # speedrun: tokens outside the head's clusters; 0 is the plain head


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


def _place_after_last_equal(keys: Tensor) -> Tensor:  # (B, T)
    """For each key, one more than the place of the nearest equal key before it; 0 if there is none."""
    keys, places = keys.sort(stable=True)  # equal keys are now neighbours, the earlier first
    found = torch.where(keys[:, 1:] == keys[:, :-1], places[:, :-1] + 1, 0)
    return torch.zeros_like(places).scatter(1, places[:, 1:], found)


class Recall(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.followers = Table(config.vocab_size, config.n_embd)
        self.gains = nn.Parameter(torch.ones(_LONGEST_RECALL * config.n_embd))  # a vector, so as not to decay

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gains)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        seen = _tokens_so_far(self, ctx)
        keys = place = length = torch.zeros_like(seen)
        for back in range(_LONGEST_RECALL):  # a longer match overrides a shorter one
            keys = keys * (self.followers.num_embeddings + 1) + F.pad(seen + 1, (back, 0))[:, : seen.size(1)]
            found = _place_after_last_equal(keys)
            place, length = torch.where(found > 0, found, place), length + (found > 0)
        gains = F.pad(self.gains.view(_LONGEST_RECALL, -1), (0, 0, 1, 0))  # by length; no match adds nothing
        followers = self.followers(seen.gather(1, place[:, ctx.positions]))
        return x + F.embedding(length[:, ctx.positions], gains) * followers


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
    """Its logits are log-probabilities. A token's *place* is its id turned so that the common tokens come first."""

    def __init__(self, plain: nn.Linear, config: Settings) -> None:
        super().__init__()
        self.weight, self.init_std = plain.weight, config.init_std  # init_weights draws with it
        self.shortlist, self.turn = config.shortlist, min(_SINGLE_CHARACTERS, config.shortlist // 8)
        count = min(_MOST_CLUSTERS, max(1, config.vocab_size // config.shortlist - 1))  # each as large as the shortlist
        self.cluster_size = math.ceil((config.vocab_size - config.shortlist) / count)
        firsts = range(self.shortlist, config.vocab_size, self.cluster_size)
        self.sizes = [self.shortlist, *(min(self.cluster_size, config.vocab_size - first) for first in firsts)]
        self.scored_width = self.shortlist + self.cluster_size  # logits a token, by which the loop sizes its chunks
        self.clusters = nn.Parameter(torch.randn(len(firsts), config.n_embd) * config.init_std)

    def forward(self, hidden: Tensor) -> Tensor:  # (..., C) -> (..., V)
        common, *members = F.linear(hidden, self.weight).float().roll(self.turn, -1).split(self.sizes, -1)
        first = torch.cat([common, F.linear(hidden, self.clusters).float()], -1).log_softmax(-1)
        rare = [first[..., self.shortlist + i, None] + logits.log_softmax(-1) for i, logits in enumerate(members)]
        return torch.cat([first[..., : self.shortlist], *rare], -1).roll(-self.turn, -1)

    def score_targets(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:  # (N, C), (N,)
        """Each target's loss, from the logits of its own cluster alone, and whether it is the likeliest token."""
        common, *members = self.weight.roll(self.turn, 0).split(self.sizes)
        places = (targets + self.turn) % len(self.weight)
        clusters = (places - self.shortlist) // self.cluster_size  # below 0 on the shortlist
        entries = torch.where(clusters < 0, places, self.shortlist + clusters)
        first = F.linear(hidden, torch.cat([common, self.clusters])).float()
        loss = first_loss = F.cross_entropy(first, entries, reduction="none")
        for i, weight in enumerate(members):
            rows = (clusters == i).nonzero()[:, 0]
            within = places[rows] - self.shortlist - i * self.cluster_size
            second = F.linear(hidden[rows], weight).float()
            loss = loss.index_add(0, rows, F.cross_entropy(second, within, reduction="none"))

        with torch.no_grad():  # most targets plainly win or lose, and only the rest need all their logits
            target_logit = first.gather(1, entries[:, None])[:, 0] - (loss - first_loss)
            hits = (first.argmax(-1) == places) & (clusters < 0) | (loss < math.log(2))
            unsure = (~hits & (target_logit >= first[:, : self.shortlist].amax(-1))).nonzero()[:, 0]
            hits[unsure] = self(hidden[unsure]).argmax(-1) == targets[unsure]
        return loss, hits


class ScoreOwnCluster:
    """Stands in for model.score on a CPU. Its shapes depend on the data, which would stall a GPU or the compiler.

    The first call checks it against the plain score, so it steps aside if the logits or the loss have been edited.
    """

    def __init__(self, model: Transformer, head: ClusteredHead) -> None:
        self.plain, self.head = model.score, head
        self.agrees: bool | None = None

    def __call__(self, hidden: Tensor, targets: Tensor) -> Output:
        if not hidden.is_cpu or torch.compiler.is_compiling():
            return self.plain(hidden, targets)
        if self.agrees is None:
            self.agrees = self._agrees_with_plain(hidden.size(-1))
            if not self.agrees:
                warnings.warn("the objective was edited, so speedrun works out all the logits", stacklevel=1)
        return self._score(hidden, targets) if self.agrees else self.plain(hidden, targets)

    def _score(self, hidden: Tensor, targets: Tensor) -> Output:
        counts = targets != IGNORE
        losses, hits = self.head.score_targets(hidden[counts], targets[counts])
        loss = losses.sum() / max(1, len(losses))
        return Output(loss, loss.detach(), hits.sum() / max(1, len(losses)), {})

    @torch.no_grad()
    def _agrees_with_plain(self, width: int) -> bool:
        random = torch.Generator().manual_seed(0)
        hidden = torch.randn(1, 16, width, generator=random) * torch.logspace(0, 2, 16)[:, None]  # a cap shows if large
        targets = torch.randint(len(self.head.weight), (1, 16), generator=random)
        with torch.autocast("cpu", enabled=False):
            plain, fast = self.plain(hidden, targets), self._score(hidden, targets)
        return not plain.terms and bool(torch.isclose(plain.objective, fast.objective, rtol=1e-5, equal_nan=True))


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
            raise ValueError("z_loss and logit_penalty need raw logits, which speedrun's head lacks. Add --shortlist=0")
        head = ClusteredHead(model.head, config)
        model.set_submodule("head", head)
        vars(model)["score"] = ScoreOwnCluster(model, head)
