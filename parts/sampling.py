"""Choosing the next token from logits: penalties, temperature and filters."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from configurator import Amount, Count
from parts.errors import UserError


@dataclass
class Sampling:
    # Choosing each token
    temperature: Amount = 0.8  # below 1 sharpens, above 1 flattens; 0 always takes the likeliest token
    top_k: Count = 200  # keep this many of the likeliest tokens; 0 keeps all
    top_p: Amount = 1.0  # keep the fewest likeliest tokens that hold this much probability
    min_p: Amount = 0.0  # keep tokens at least this fraction as likely as the likeliest
    tail_free: Amount = 1.0  # cut the tail where this much of the sorted probabilities' curvature is spent
    presence_penalty: Amount = 0.0  # taken from the logit of every token generated so far
    frequency_penalty: Amount = 0.0  # taken from it once for each time it was generated
    penalty_decay: Amount = 1.0  # both penalties shrink by this factor with each token

    def __post_init__(self) -> None:
        for name in ("top_p", "min_p", "tail_free", "penalty_decay"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1")


def candidates(logits: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """The likeliest ids of each row and their probabilities, 0 where filtered out. The likeliest always stays."""
    if settings.temperature == 0:
        top, ids = logits.max(-1, keepdim=True)
    else:
        top, ids = logits.topk(min(settings.top_k or logits.size(1), logits.size(1)))
    top, ids = top.cpu(), ids.cpu()  # from here on the work is small, and the same whatever the device
    if not top[:, 0].isfinite().all():
        raise UserError("the model's logits are not finite. Its training diverged, or it needs --dtype=float32.")
    probs = ((top - top[:, :1]) / max(settings.temperature, 1e-30)).softmax(-1)

    def without(dropped: Tensor) -> Tensor:
        dropped[:, 0] = False
        return F.normalize(probs.masked_fill(dropped, 0), p=1)

    if settings.tail_free < 1 and probs.size(1) > 2:
        spent = F.normalize(probs.diff(n=2).abs(), p=1).cumsum(-1)  # the curvature at each token but the outer two
        probs = without(F.pad(spent > settings.tail_free, (1, 1), value=True))
    if settings.top_p < 1:
        probs = without(probs.cumsum(-1) - probs >= settings.top_p)
    if settings.min_p > 0:
        probs = without(probs < settings.min_p * probs[:, :1])
    return ids, probs


class Sampler:
    """Draws a token for each row, on the CPU, and remembers what it drew for the penalties."""

    def __init__(self, settings: Sampling, rows: int, vocab_size: int, seed: int) -> None:
        self.settings, self.rows, self.vocab_size = settings, rows, vocab_size
        self.random = torch.Generator().manual_seed(seed % 2**63)
        self.forget()

    def forget(self) -> None:
        self.presence = self.frequency = torch.zeros(self.rows, self.vocab_size)  # replaced, never changed in place

    def draw(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:  # (rows, V) -> (rows, 1)
        """`allowed` (vocab_size,) may narrow the choice."""
        settings = self.settings
        logits = logits[:, : self.vocab_size].float()  # ids beyond the tokenizer's are only padding
        if allowed is not None:
            logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
        penalised = settings.presence_penalty or settings.frequency_penalty
        if penalised:
            penalty = settings.presence_penalty * self.presence + settings.frequency_penalty * self.frequency
            logits = logits - penalty.to(logits.device)
        ids, probs = candidates(logits, settings)
        chosen = ids.gather(1, probs.multinomial(1, generator=self.random))
        if penalised:
            self.presence = (self.presence * settings.penalty_decay).scatter(1, chosen, 1.0)
            self.frequency = (self.frequency * settings.penalty_decay).scatter_add(1, chosen, torch.ones(chosen.shape))
        return chosen
