"""Generating text with a cache: ingest some, stream a continuation, and save or restore the whole state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from model import Cache, Context, Transformer
from parts.sampling import Sampler, Sampling
from parts.tokenizers.base import Decoder, Tokenizer


class Generator:
    """`rows` independent continuations of the same text, computed as one batch.

    When the context is full, its older half is dropped. A model that can draft several tokens ahead is used
    speculatively: a draft counts only if sampling picks the same token anyway, so the text is as without it.
    """

    _tokens: Tensor  # (rows, T) the context; the cache holds a prefix of it
    _last_hidden: Tensor | None  # the state from which the last token was drawn
    _ahead: list[tuple[Tensor, Tensor, Tensor]]  # each drafted token, with the state and the logits after it

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        sampling: Sampling | None = None,
        *,
        rows: int = 1,
        seed: int = 1337,
        speculative: bool = True,
    ) -> None:
        self.model, self.tokenizer, self.rows = model, tokenizer, rows
        self._sampler = Sampler(sampling or Sampling(), rows, tokenizer.vocab_size, seed)
        drafters = [layer.draft for layer in model.extra_losses.values() if hasattr(layer, "draft")]
        self._draft: Any = drafters[0] if drafters and speculative else None
        self.drafted = self.accepted = 0
        self._cache = Cache(model.config.block_size)
        self.reset()

    def reset(self) -> None:
        """Forget all text and begin a new document. The random stream carries on."""
        start = [] if self.tokenizer.boundary_id is None else [self.tokenizer.boundary_id]
        self._set_context(torch.tensor([start] * self.rows, dtype=torch.long))
        self._decoders = [Decoder(self.tokenizer) for _ in range(self.rows)]
        self._sampler.presence.zero_()
        self._sampler.frequency.zero_()

    def ingest(self, text: str) -> None:
        """Append `text` to every row."""
        if text:
            ids = torch.tensor(
                self.tokenizer.encode(text, self._decoders[0].starts_document).tolist(), dtype=torch.long
            )
            self._ahead.clear()
            self._tokens, self._last_hidden = torch.cat([self._tokens, ids.expand(self.rows, -1)], dim=1), None
            if self._tokens.size(1) > self._cache.capacity:
                self._set_context(self._tokens[:, -self._cache.capacity :])
            self._decoders = [Decoder(self.tokenizer, starts_document=False) for _ in range(self.rows)]

    def stream(self, max_new_tokens: int, stop_at_end: bool = True) -> Iterator[list[str]]:
        """For each new token, the text that it adds to each row. A row ends with its document."""
        if self._tokens.size(1) == 0:  # no boundary token and no prompt
            self._set_context(
                torch.full((self.rows, 1), self.tokenizer.pieces.index(b"\n") if self.knows_newline else 0)
            )
        ends = {self.tokenizer.boundary_id, self.tokenizer.end_id}
        ended = [False] * self.rows
        for _ in range(max_new_tokens):
            chosen, texts = self._sampler.draw(self._next_logits()), []
            for row, (token, decoder) in enumerate(zip(chosen[:, 0].tolist(), self._decoders, strict=True)):
                ended[row] |= stop_at_end and token in ends
                if ended[row]:
                    chosen[row] = token = self.tokenizer.boundary_id or 0
                texts.append(
                    decoder.push(token) + ("\n" if token == self.tokenizer.boundary_id and not ended[row] else "")
                )
            self._tokens = torch.cat([self._tokens, chosen], dim=1)
            yield texts
            if all(ended):
                break
        if any(decoder.pending for decoder in self._decoders):  # stopped within a character
            yield [decoder.flush() for decoder in self._decoders]

    @property
    def knows_newline(self) -> bool:
        return b"\n" in self.tokenizer.pieces

    def state(self) -> dict[str, Any]:
        """A snapshot for `restore`, which torch.save can store."""
        return {
            "tokens": self._tokens.clone(),
            "decoders": [(decoder.starts_document, list(decoder.pending)) for decoder in self._decoders],
            "penalties": (self._sampler.presence.clone(), self._sampler.frequency.clone()),
            "random": self._sampler.random.get_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._set_context(state["tokens"].clone())
        for decoder, (starts_document, pending) in zip(self._decoders, state["decoders"], strict=True):
            decoder.starts_document, decoder.pending = starts_document, bytes(pending)
        self._sampler.presence, self._sampler.frequency = (tensor.clone() for tensor in state["penalties"])
        self._sampler.random.set_state(state["random"])

    def _set_context(self, tokens: Tensor) -> None:
        self._tokens, self._cache.length, self._last_hidden, self._ahead = tokens, 0, None, []

    @torch.inference_mode()
    def _next_logits(self) -> Tensor:  # (rows, V)
        cache = self._cache
        if self._ahead and torch.equal(self._ahead[0][0], self._tokens[:, -1]):
            _, self._last_hidden, logits = self._ahead.pop(0)
            cache.length, self.accepted = cache.length + 1, self.accepted + 1
            return logits
        if self._tokens.size(1) > cache.capacity:
            self._set_context(self._tokens[:, -max(1, cache.capacity // 2) :])
        new = self._tokens[:, cache.length :].to(self.model.embedding.weight.device)
        drafts = new[:, :0]
        if self._draft and self._last_hidden is not None:
            drafts = self._draft(self._last_hidden, new[:, -1])[:, : cache.capacity - self._tokens.size(1)]
        hidden = self.model.hidden_states(Context(torch.cat([new, drafts], dim=1), cache=cache))[:, new.size(1) - 1 :]
        logits = self.model.head(hidden)
        cache.length -= drafts.size(1)  # each comes back as it is accepted
        self._last_hidden, self.drafted = hidden[:, 0], self.drafted + drafts.size(1)
        self._ahead = [(token, hidden[:, i], logits[:, i]) for i, token in enumerate(drafts.cpu().T, 1)]
        return logits[:, 0]
