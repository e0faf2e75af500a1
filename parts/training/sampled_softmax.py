"""A cheaper loss for training: the softmax runs over the batch's own targets, and other ids drawn at random.

In a small model the output head is most of the work. Subtracting from each logit the log of its chance to be among
the candidates makes the model learn what the whole softmax would teach it (Jean et al., 2014). The head stays an
ordinary one, and evaluation uses all of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import IGNORE, Output, Transformer
from parts.data.batches import Data
from parts.distributed import World
from parts.training.scoring import evaluating, windows_of

_COUNTED_TOKENS = 2**18  # of each source, to learn how common each id is
_MOST_TARGETS = 0.875  # of the candidates. The rest are left to chance, so that every id has one


def _absence(data: Data) -> Tensor:  # (V,)
    """The share of the training rows in which each id is no target. By rows, since a rare word comes in bursts."""
    length, absent = data.cfg.block_size, torch.ones(data.cfg.vocab_size)
    for tokens, share in zip(data.train, data.mixture.shares, strict=True):
        rows = max(64, _COUNTED_TOKENS // length)
        for batch in windows_of(tokens, length, length, rows, rows, World(torch.device("cpu"))):
            ids = batch.targets.sort().values
            is_first = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True) & (ids != IGNORE)
            absent -= share * ids[is_first].bincount(minlength=len(absent)) / len(ids)
    return absent.clamp(min=0)


class SampledSoftmax:
    """Calls the model's own score_tokens, with a head that gives only the candidates' logits.

    Like dropout's masks, the candidates follow from the seed, the step and the pass. Their number never changes.
    """

    def __init__(self, model: Transformer, data: Data) -> None:
        self.model, self.plain, self.width = model, model.score_tokens, data.cfg.sampled_softmax
        self.absence, self.row_length = _absence(data).to(data.world.device), data.cfg.block_size

    def __call__(self, hidden: Tensor, targets: Tensor) -> Output:
        if not self.model.training:
            return self.plain(hidden, targets)
        parts = self._score(hidden.flatten(0, -2), targets.flatten())
        objective, loss, hits = (torch.cat(each, dim=1).view_as(targets) for each in zip(*parts, strict=True))
        return Output(objective, loss, hits, {})

    def _score(self, hidden: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:  # (N, C), (N,)
        """The objective, the loss and the hits, in as many parts as it takes for the targets to fit."""
        counts, vocab_size = targets != IGNORE, len(self.absence)
        is_target = targets[counts].bincount(minlength=vocab_size) > 0
        distinct = int(is_target.sum())
        if distinct > max(1, _MOST_TARGETS * self.width):
            halves = zip(hidden.chunk(2), targets.chunk(2), strict=True)
            return [part for half in halves for part in self._score(*half)]

        ids = (2 * is_target + torch.rand(vocab_size, device=targets.device)).topk(self.width).indices
        places = targets.new_zeros(vocab_size).index_copy_(0, ids, torch.arange(self.width, device=ids.device))
        places = places[targets.clamp(min=0)]
        drawn = (self.width - distinct) / (vocab_size - distinct)  # the chance of an id that is no target
        absent = self.absence[ids] ** (len(targets) / self.row_length)
        chances = 1 - absent * (1 - drawn)
        with _only(self.model, ids, -chances.log()):
            objective, loss, hits, _ = self.plain(hidden[None], places.where(counts, IGNORE)[None])

        # A target is a candidate for certain. Without its own correction, the loss estimates the whole softmax's.
        loss = loss.detach()
        return [(objective, loss + ((1 - 1 / chances[places]) * (-loss).expm1()).log1p(), hits)]


@contextmanager
def _only(model: Transformer, ids: Tensor, corrections: Tensor) -> Iterator[None]:
    """Meanwhile to_logits, however it has been edited, gives the corrected logits of `ids` alone."""
    head, to_logits = model.head, model.to_logits
    vars(head)["forward"] = lambda hidden: F.linear(hidden, F.embedding(ids, head.weight))
    vars(model)["to_logits"] = lambda hidden: to_logits(hidden) + corrections
    try:
        yield
    finally:
        del vars(head)["forward"]
        vars(model)["to_logits"] = to_logits


@torch.no_grad()
def can_be_sampled(model: Transformer) -> bool:
    """The objective must be the plain loss, and each logit must come from its own row of the head. On the CPU."""
    if type(model.head) is not nn.Linear or model.head.bias is not None:
        return False
    config, random = model.config, torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 16, config.n_embd, generator=random) * torch.logspace(0, 2, 16)[:, None]  # some large
    ids = torch.randperm(config.vocab_size, generator=random)[: config.vocab_size // 2]
    with evaluating(model):
        output, wanted = model.score_tokens(hidden, ids[:1].repeat(1, 16)), model.to_logits(hidden)[..., ids]
        try:
            with _only(model, ids, torch.zeros(())):
                is_same = torch.allclose(model.to_logits(hidden), wanted, rtol=1e-3, atol=1e-3)
        except RuntimeError:  # an edit that counts on the logits' number
            return False
    return is_same and torch.equal(output.objective, output.loss) and not output.terms
