"""Generating text with a cache: ingest some, stream a continuation, and save or restore the whole state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from model import Cache, Context, Transformer
from parts.sampling import Sampler, Sampling
from parts.tokenizers.base import Decoder, Tokenizer


class State(TypedDict):
    tokens: Tensor
    decoders: list[tuple[bool, list[int]]]
    penalties: tuple[Tensor, Tensor]
    random: Tensor
    ends_in_prompt: bool  # absent from the first release's states


class _Draft(NamedTuple):
    token: Tensor  # (rows,)
    hidden: Tensor  # the state and the logits after it
    logits: Tensor


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each length of the keys, and in decoding every token brings a new one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class Generator:
    """`rows` independent continuations of the same text, computed as one batch.

    When the context is full, its older half is dropped. A model that can draft several tokens ahead is used
    speculatively: a draft counts only if sampling picks the same token anyway, so the text is as without it.
    `fixed_shapes` makes each token one CUDA graph, and `compile` one compiled graph; the model must then stay as it is.
    """

    _tokens: Tensor  # (rows, T) the context, on the CPU; the cache holds a prefix of it
    _last_hidden: Tensor | None  # the state from which the last token was drawn
    _drafts: list[_Draft]

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        sampling: Sampling | None = None,
        *,
        rows: int = 1,
        seed: int = 1337,
        speculative: bool = True,
        fixed_shapes: bool = False,
        compile: bool = False,
    ) -> None:
        self.model, self.tokenizer, self.rows = model, tokenizer, rows
        self.end_ids = {tokenizer.boundary_id, *tokenizer.end_ids}
        self.drafted = self.accepted = 0
        self.ended = [False] * rows  # which rows the last stream brought to an end token
        self._sampler = Sampler(sampling or Sampling(), rows, tokenizer.vocab_size, seed)
        drafters = [layer for layer in model.extra_losses.values() if hasattr(layer, "draft")]
        self._drafter = drafters[0] if drafters and speculative else None
        self._fixed_shapes, self._compile = fixed_shapes or compile, compile
        self._fixed_step: Callable[[Tensor], Tensor] | None = None
        self._cache = Cache(0)
        self.reset()

    def reset(self) -> None:
        """Forget all text and begin a new document. The random stream carries on."""
        self.set_prompt([] if self.tokenizer.boundary_id is None else [self.tokenizer.boundary_id])

    def set_prompt(self, ids: list[int], starts_document: bool = True) -> None:
        """Replace all text by these very ids. If they continue what the cache holds, it is kept."""
        cached = self._cache.length
        tokens = torch.tensor(ids[-self.model.config.block_size :], dtype=torch.long).expand(self.rows, -1)
        continues = 0 < cached < tokens.size(1) and torch.equal(tokens[:, :cached], self._tokens[:, :cached])
        self._set_context(tokens, cached if continues else 0)
        self._decoders = [Decoder(self.tokenizer, starts_document) for _ in range(self.rows)]
        self._ends_in_prompt = False
        self._sampler.forget()

    def ingest(self, text: str, special_tokens: bool = False) -> None:
        """Append `text` to every row. With `special_tokens`, a name such as "</s>" in it means that token."""
        tokenizer, block_size = self.tokenizer, self.model.config.block_size
        ids = tokenizer.encode(text, self._decoders[0].starts_document, special_tokens).tolist()
        if not text or not ids:
            return
        if self._tokens[0].tolist() == [tokenizer.boundary_id] and ids[0] in (
            tokenizer.boundary_id,
            tokenizer.start_id,
        ):
            self._set_context(self._tokens[:, :0])  # the text brings its own start
        new = torch.tensor(ids[-block_size:], dtype=torch.long).expand(self.rows, -1)
        tokens = torch.cat([self._tokens, new], dim=1)
        self._set_context(tokens[:, -block_size:], self._cache.length if tokens.size(1) <= block_size else 0)
        self._decoders = [Decoder(tokenizer, ids[-1] == tokenizer.boundary_id) for _ in range(self.rows)]
        self._ends_in_prompt = True

    def stream(self, max_new_tokens: int, stop_at_end: bool = True) -> Iterator[list[str]]:
        """For each new token, the text that it adds to each row. A row ends with its document."""
        boundary = self.tokenizer.boundary_id
        if self._tokens.size(1) == 0:  # no boundary token and no prompt
            first = self.tokenizer.pieces.index(b"\n") if self.knows_newline else 0
            self._set_context(torch.full((self.rows, 1), first))
        self.ended = [False] * self.rows
        for done in range(max_new_tokens):
            typed, allowed = self._heal() if self._ends_in_prompt else (b"", None)
            self._ends_in_prompt = False
            with torch.inference_mode(), _without_cudnn_attention():
                logits = self._next_logits(max_new_tokens - done)
                chosen = self._sampler.draw(logits, allowed)[:, 0].tolist()
            texts = []
            for row, decoder in enumerate(self._decoders):
                if stop_at_end and chosen[row] in self.end_ids:
                    self.ended[row] = True
                if self.ended[row] and boundary is not None:
                    chosen[row] = boundary
                text = decoder.push(chosen[row], skip=len(typed))
                if self.ended[row]:
                    text = ""
                elif chosen[row] == boundary:
                    text += "\n"
                texts.append(text)
            self._tokens = torch.cat([self._tokens, torch.tensor(chosen)[:, None]], dim=1)
            yield texts
            if all(self.ended):
                break
        if any(decoder.pending for decoder in self._decoders):  # stopped within a character
            yield [decoder.flush() for decoder in self._decoders]

    @property
    def knows_newline(self) -> bool:
        return b"\n" in self.tokenizer.pieces

    def state(self) -> State:
        """A snapshot for `restore`, which torch.save can store."""
        sampler = self._sampler
        return {
            "tokens": self._tokens.clone(),
            "decoders": [(decoder.starts_document, list(decoder.pending)) for decoder in self._decoders],
            "penalties": (sampler.presence.to("cpu", copy=True), sampler.frequency.to("cpu", copy=True)),
            "random": sampler.random.get_state(),
            "ends_in_prompt": self._ends_in_prompt,
        }

    def restore(self, state: State) -> None:
        self._set_context(state["tokens"].clone())
        for decoder, (starts_document, pending) in zip(self._decoders, state["decoders"], strict=True):
            decoder.starts_document, decoder.pending = starts_document, bytes(pending)
        presence, frequency = state["penalties"]
        self._sampler.presence, self._sampler.frequency = presence.clone(), frequency.clone()
        self._sampler.random.set_state(state["random"])
        self._ends_in_prompt = state.get("ends_in_prompt", False)

    def _set_context(self, tokens: Tensor, cached: int = 0) -> None:
        self._tokens = tokens
        self._cache.length = cached
        self._last_hidden = None
        self._drafts = []

    def _heal(self) -> tuple[bytes, Tensor | None]:
        """A space belongs to the token of the next word, so a model has hardly seen a prompt's last one stand alone.

        This takes it back. It returns the bytes taken, and the tokens that may come next: those that begin with them.
        """
        pieces = self.tokenizer.pieces
        typed, kept = pieces[int(self._tokens[0, -1])], self._tokens[:, :-1]
        if not typed.endswith(b" ") or kept.size(1) == 0:
            return b"", None
        if len(typed) > 1 and typed.isspace():  # before a word, some tokenizers split the last space off such a run
            run = int(self.tokenizer.encode(typed.decode() + "the", starts_document=False)[0])
            if pieces[run] == typed[:-1]:
                typed, kept = b" ", torch.cat([kept, torch.full((self.rows, 1), run)], dim=1)
        if not any(piece.startswith(typed) and piece != typed for piece in pieces):
            return b"", None
        self._set_context(kept, self._cache.length if self._cache.length < kept.size(1) else 0)
        return typed, torch.tensor([piece.startswith(typed) for piece in pieces])

    def _make_room(self, to_come: int) -> None:
        """A cache for the whole context can take gigabytes, so it starts small. A new one is filled from the text."""
        block_size, length = self.model.config.block_size, self._tokens.size(1)
        if length > block_size:
            self._set_context(self._tokens[:, -max(1, block_size // 2) :])
        elif length > self._cache.capacity:
            wanted = max(64, length + min(to_come - 1, 1023))
            self._cache = Cache(min(block_size, 2 ** (wanted - 1).bit_length()))  # few sizes, as each is compiled anew
            self._fixed_step = None
            if self._fixed_shapes:
                from parts.fixed_shapes import fixed_step

                self._fixed_step = fixed_step(self.model, self._cache, self.rows, self._compile)
                if self._fixed_step is None:
                    self._fixed_shapes = False
                    self._cache = Cache(self._cache.capacity)  # a failed step may have left anything in it
            self._set_context(self._tokens)

    def _next_logits(self, to_come: int) -> Tensor:  # (rows, V)
        if self._drafts and torch.equal(self._drafts[0].token, self._tokens[:, -1]):
            _, self._last_hidden, logits = self._drafts.pop(0)
            self._cache.length += 1
            self.accepted += 1
            return logits
        while self._tokens.size(1) > self._cache.capacity:
            self._make_room(to_come)
        cache = self._cache
        new = self._tokens[:, cache.length :]
        if self._fixed_step and new.size(1) == 1 and cache.length > 0:
            return self._fixed_step(new)
        new = new.to(self.model.embedding.weight.device)
        if self._drafter is not None and self._last_hidden is not None:
            drafts = self._drafter.draft(self._last_hidden, new[:, -1])  # type: ignore[operator]
            return self._logits_with_drafts(new, drafts[:, : cache.capacity - self._tokens.size(1)])
        self._last_hidden = self.model.hidden_states(Context(new, cache=cache))[:, -1]
        return self.model.to_logits(self._last_hidden[:, None])[:, 0]

    def _logits_with_drafts(self, new: Tensor, drafts: Tensor) -> Tensor:
        """One pass gives the logits after the new tokens, and those after each draft in case it is accepted."""
        hidden = self.model.hidden_states(Context(torch.cat([new, drafts], dim=1), cache=self._cache))
        hidden = hidden[:, new.size(1) - 1 :]
        logits = self.model.to_logits(hidden)
        self._cache.length -= drafts.size(1)  # each comes back as it is accepted
        self.drafted += drafts.size(1)
        self._last_hidden = hidden[:, 0]
        self._drafts = [_Draft(token, hidden[:, i], logits[:, i]) for i, token in enumerate(drafts.cpu().T, 1)]
        return logits[:, 0]
