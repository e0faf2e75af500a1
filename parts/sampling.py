"""Chooses the next token from the logits, with penalties, temperature and filters."""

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
    tail_free: Amount = 1.0  # tail-free sampling: keep this share of the sorted probabilities' curvature
    presence_penalty: Amount = 0.0  # subtracted from the logit of every token that was already generated
    frequency_penalty: Amount = 0.0  # subtracted from a token's logit once for each time that it was generated
    penalty_decay: Amount = 1.0  # both penalties shrink by this factor with each token

    def __post_init__(self) -> None:
        for name in ("top_p", "min_p", "tail_free", "penalty_decay"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1")


def candidates(logits: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """From logits (rows, V), return the top ids and their probabilities, both (rows, K). A filtered id gets 0."""
    if settings.temperature == 0:
        top_logits, ids = logits.max(-1, keepdim=True)
    else:
        vocab_size = logits.size(1)
        top_k = settings.top_k or vocab_size
        top_logits, ids = logits.topk(min(top_k, vocab_size))

    # The rest is little work, and doing it on the CPU makes it the same for every device.
    top_logits, ids = top_logits.cpu(), ids.cpu()
    if not top_logits[:, 0].isfinite().all():
        raise UserError("the model's logits are not finite. Its training diverged, or it needs --dtype=float32.")
    probs = ((top_logits - top_logits[:, :1]) / max(settings.temperature, 1e-30)).softmax(-1)

    def without(dropped: Tensor) -> Tensor:  # (rows, K)
        dropped[:, 0] = False  # The likeliest token always stays.
        return F.normalize(probs.masked_fill(dropped, 0), p=1)

    # Each filter drops some tokens and renormalizes the rest.
    if settings.tail_free < 1 and probs.size(1) > 2:
        curvature = F.normalize(probs.diff(n=2).abs(), p=1)  # (rows, K - 2): the first and last tokens have none.
        in_tail = curvature.cumsum(-1) > settings.tail_free
        probs = without(F.pad(in_tail, (1, 1), value=True))
    if settings.top_p < 1:
        mass_before = probs.cumsum(-1) - probs
        probs = without(mass_before >= settings.top_p)
    if settings.min_p > 0:
        probs = without(probs < settings.min_p * probs[:, :1])
    return ids, probs


class Sampler:
    """Draws a token for each row, on the CPU, and remembers what it drew for the penalties."""

    def __init__(self, settings: Sampling, rows: int, vocab_size: int, seed: int) -> None:
        self.settings = settings
        self.rows = rows
        self.vocab_size = vocab_size
        self.random = torch.Generator().manual_seed(seed % 2**63)
        self.forget()

    def forget(self) -> None:
        # The two can share a tensor, because they are replaced and never changed in place.
        self.presence = self.frequency = torch.zeros(self.rows, self.vocab_size)

    def draw(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:  # (rows, V) -> (rows, 1)
        """Draw one token for each row. The mask `allowed` (V,), if given, says which tokens may be drawn."""
        settings = self.settings
        logits = logits[:, : self.vocab_size].float()  # Ids beyond the tokenizer's vocabulary are only padding.
        if allowed is not None:
            logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
        penalised = settings.presence_penalty or settings.frequency_penalty
        if penalised:
            penalty = settings.presence_penalty * self.presence + settings.frequency_penalty * self.frequency
            logits = logits - penalty.to(logits.device)

        ids, probs = candidates(logits, settings)
        chosen = ids.gather(1, probs.multinomial(1, generator=self.random))

        # Decay the penalties, and add the tokens that were just drawn.
        if penalised:
            self.presence = (self.presence * settings.penalty_decay).scatter(1, chosen, 1.0)
            self.frequency = (self.frequency * settings.penalty_decay).scatter_add(1, chosen, torch.ones(chosen.shape))
        return chosen
