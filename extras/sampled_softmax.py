"""--sampled_softmax: in training, compute logits only for the batch's targets and for some random ids.

In a small model, the output head is most of the work. Subtracting from each logit the log of its chance to be a
candidate makes the model learn what the full softmax would teach it (Jean et al., 2014). This file chooses the
candidates, and Transformer.score_tokens uses them. Evaluation always uses the whole head.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import IGNORE, Candidates, Transformer
from parts.batches import Data
from parts.checks import evaluating
from parts.distributed import World
from parts.errors import UserError
from parts.scoring import text_batches

_COUNTED_TOKENS = 2**18  # of each source, to learn how common each id is
_MAX_TARGET_SHARE = 0.875  # of the candidates. The others are drawn at random, so that every id has a chance.


class CandidateSampler:
    """Like dropout's masks, the random candidates follow from the seed, the step and the rank."""

    def __init__(self, data: Data, vocab_size: int, count: int) -> None:
        self.count = count
        self.row_length = data.cfg.block_size
        self.absence = _absence_from_rows(data, vocab_size).to(data.world.device)  # (V,)

    def __call__(self, targets: Tensor) -> Candidates:
        if torch.compiler.is_compiling():  # The number of candidates depends on the data, so it cannot be compiled.
            return torch.compiler.disable(self._sample)(targets)
        return self._sample(targets)

    def _sample(self, targets: Tensor) -> Candidates:  # (B, T)
        vocab_size = len(self.absence)
        is_scored = targets != IGNORE
        is_target = targets[is_scored].bincount(minlength=vocab_size) > 0  # (V,)
        target_count = int(is_target.sum())

        # A batch with many different targets gets more candidates. They come in steps, so that few shapes occur.
        step = max(1, self.count // 4)
        needed = step * math.ceil(target_count / _MAX_TARGET_SHARE / step)
        count = min(vocab_size, max(self.count, needed))
        ids = (2 * is_target + torch.rand(vocab_size, device=targets.device)).topk(count).indices

        # An id is left out only if it is a target in none of the rows, and is then not drawn either.
        chance_if_no_target = (count - target_count) / max(1, vocab_size - target_count)
        chance_of_no_target = self.absence.to(ids.device)[ids] ** (targets.numel() / self.row_length)
        chances = 1 - chance_of_no_target * (1 - chance_if_no_target)

        index_of_id = targets.new_zeros(vocab_size).index_copy_(0, ids, torch.arange(count, device=ids.device))
        labels = index_of_id[targets.clamp(min=0)].where(is_scored, IGNORE)
        return Candidates(ids, chances, labels)


def _absence_from_rows(data: Data, vocab_size: int) -> Tensor:  # (V,)
    """For each id, the share of training rows in which it is no target. Rows count, as rare words come in bursts."""
    length = data.cfg.block_size
    rows = max(64, _COUNTED_TOKENS // length)
    absence = torch.ones(vocab_size)
    for tokens, share in zip(data.train, data.mixture.shares, strict=True):
        for batch in text_batches(tokens, length, length, rows, rows, World(torch.device("cpu"))):
            ids = batch.targets.sort().values
            is_first_in_row = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True) & (ids != IGNORE)
            absence -= share * ids[is_first_in_row].bincount(minlength=vocab_size) / len(ids)
    return absence.clamp(min=0)


def candidate_sampler(model: Transformer, data: Data, count: int) -> CandidateSampler:
    if reason := data.world.on_main(lambda: why_head_cannot_be_sampled(model)):
        raise UserError(f"this model cannot use a sampled softmax: {reason}. Give --sampled_softmax=0.")
    return CandidateSampler(data, model.config.vocab_size, count)


@torch.no_grad()
def why_head_cannot_be_sampled(model: Transformer) -> str:
    """Empty if it can. The model must be on the CPU."""
    head = model.head
    has_hooks = head._forward_hooks or head._forward_pre_hooks or head._backward_hooks
    if type(head) is not nn.Linear or head.bias is not None or has_hooks:
        return "its head is more than one matrix, as with lora"

    # Try the model's own code on half of the ids. Some states are large, so that a cap on the logits shows.
    vocab_size = model.config.vocab_size
    hidden = torch.randn(1, 16, model.config.n_embd, generator=torch.Generator().manual_seed(0))
    hidden *= torch.logspace(0, 2, 16)[:, None]
    ids = torch.arange(vocab_size - 1, -1, -2)
    labels = torch.zeros(1, 16, dtype=torch.long)
    try:
        with evaluating(model):
            if not torch.allclose(model.to_logits(hidden, ids), model.to_logits(hidden)[..., ids], 1e-3, 1e-3):
                return "its to_logits needs the whole vocabulary"
        model.sample_candidates = lambda targets: Candidates(ids, torch.ones(len(ids)), labels)
        terms = model.score_tokens(hidden, ids[labels]).terms
    except (RuntimeError, IndexError, TypeError):
        return "its to_logits or score_tokens fails with only some of the logits"
    finally:
        model.sample_candidates = None
    if terms:
        return f"{' and '.join(terms)} would be computed from only some of the logits"
    return ""
