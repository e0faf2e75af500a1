"""Generates text, token by token, with a KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypedDict

import torch
from torch import Tensor

from model import Cache, Context, Transformer
from parts.sampling import Sampler, Sampling
from parts.tokenizer import Decoder, Tokenizer

Step = Callable[[Tensor], Tensor]  # One decoding step maps tokens (rows, 1) to logits (rows, V).


class State(TypedDict):
    tokens: Tensor
    decoders: list[tuple[bool, list[int]]]
    penalties: tuple[Tensor, Tensor]
    random: Tensor
    ends_in_prompt: bool


def next_logits(model: Transformer, tokens: Tensor, cache: Cache) -> Tensor:  # (rows, T) -> (rows, V)
    """Run one ordinary decoding step. Only the last position goes through the head."""
    last_hidden = model.hidden_states(Context(tokens, cache=cache))[:, -1:]  # (rows, 1, C)
    return model.to_logits(last_hidden)[:, 0]


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention. It builds a plan for each key length, and in decoding every token changes that."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class Generator:
    """Generates `rows` independent continuations of the same text, as one batch.

    When the context is full, its older half is dropped.
    With `fixed_shapes` each step runs as one CUDA graph, and with `compile` as one compiled graph. The model must not
    be changed after that.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        sampling: Sampling | None = None,
        *,
        rows: int = 1,
        seed: int = 1337,
        fixed_shapes: bool = False,
        compile: bool = False,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.rows = rows
        self.context = model.config.max_context
        self.end_ids = {tokenizer.boundary_id, *tokenizer.end_ids}
        self.ended = [False] * rows  # whether each row reached an end token in the last call of stream()
        self._sampler = Sampler(sampling or Sampling(), rows, tokenizer.vocab_size, seed)
        self._wants_graph = fixed_shapes or compile
        self._compile = compile
        self._graph: Step | None = None
        self._cache = Cache(0)
        self._cached: Tensor | None = None  # the tokens that the cache was filled from
        self.reset()

    def reset(self) -> None:
        """Forget all text and begin a new document. The random number generator is not reset."""
        boundary = self.tokenizer.boundary_id
        if boundary is not None and self.tokenizer.begins_with_boundary:
            self.set_prompt([boundary])
        else:
            self.set_prompt([])

    def set_prompt(self, ids: list[int], starts_document: bool = True) -> None:
        """Replace all text by exactly these ids."""
        self._tokens = self._in_every_row(ids)  # (rows, T), on the CPU
        self._decoders = [Decoder(self.tokenizer, starts_document) for _ in range(self.rows)]
        self._ends_in_prompt = False
        self._sampler.forget()

    def ingest(self, text: str, special_tokens: bool = False) -> None:
        """Append `text` to every row. With `special_tokens`, a name such as "</s>" in it means that token."""
        tokenizer = self.tokenizer
        boundary = tokenizer.boundary_id
        ids = tokenizer.encode(text, self._decoders[0].starts_document, special_tokens).tolist()
        if not text or not ids:
            return
        if self._tokens[0].tolist() == [boundary] and ids[0] in (boundary, tokenizer.start_id):
            self._tokens = self._in_every_row([])  # The text has its own start token.
        self._tokens = torch.cat([self._tokens, self._in_every_row(ids)], dim=1)[:, -self.context :]
        self._decoders = [Decoder(tokenizer, ids[-1] == boundary) for _ in range(self.rows)]
        self._ends_in_prompt = True

    def stream(self, max_new_tokens: int, stop_at_end: bool = True) -> Iterator[list[str]]:
        """Yield, for each step, the text that it adds to each row. A row ends when its document ends."""
        pieces = self.tokenizer.pieces
        boundary = self.tokenizer.boundary_id
        if self._tokens.size(1) == 0:  # There is no prompt, but the model needs a first token.
            newline = pieces.index(b"\n") if b"\n" in pieces else 0
            self._tokens = self._in_every_row([newline if boundary is None else boundary])

        self.ended = [False] * self.rows
        for step in range(max_new_tokens):
            # Draw the next token of each row. Only the first token after a prompt needs token healing.
            removed, allowed = self._heal() if self._ends_in_prompt else (b"", None)
            self._ends_in_prompt = False
            with torch.inference_mode(), _without_cudnn_attention():
                logits = self._next_logits(max_new_tokens - step)
                chosen = self._sampler.draw(logits, allowed)[:, 0].tolist()

            # Turn the tokens into text. A row that has ended adds no more text.
            texts = []
            for row, decoder in enumerate(self._decoders):
                if stop_at_end and chosen[row] in self.end_ids:
                    self.ended[row] = True
                if self.ended[row] and boundary is not None:
                    chosen[row] = boundary
                text = decoder.push(chosen[row], skip=len(removed))
                if self.ended[row]:
                    text = ""
                elif chosen[row] == boundary:
                    text += "\n"
                texts.append(text)

            self._tokens = torch.cat([self._tokens, torch.tensor(chosen)[:, None]], dim=1)
            yield texts
            if all(self.ended):
                break

        if any(decoder.pending for decoder in self._decoders):  # A row stopped in the middle of a UTF-8 character.
            yield [decoder.flush() for decoder in self._decoders]

    def state(self) -> State:
        """Return a snapshot for `restore`. torch.save can store it."""
        return {
            "tokens": self._tokens.clone(),
            "decoders": [(decoder.starts_document, list(decoder.pending)) for decoder in self._decoders],
            "penalties": (self._sampler.presence, self._sampler.frequency),
            "random": self._sampler.random.get_state(),
            "ends_in_prompt": self._ends_in_prompt,
        }

    def restore(self, state: State) -> None:
        self._tokens = state["tokens"].clone()
        for decoder, (starts_document, pending) in zip(self._decoders, state["decoders"], strict=True):
            decoder.starts_document = starts_document
            decoder.pending = bytes(pending)
        self._sampler.presence, self._sampler.frequency = state["penalties"]
        self._sampler.random.set_state(state["random"])
        self._ends_in_prompt = state["ends_in_prompt"]

    def _in_every_row(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids[-self.context :], dtype=torch.long).expand(self.rows, -1)

    def _heal(self) -> tuple[bytes, Tensor | None]:
        """Token healing: remove the prompt's last token if it ends in a space, and let the model choose it again.

        A space usually belongs to the next word's token, so the model has rarely seen one alone. This returns the
        removed bytes, and a mask (V,) of the tokens that begin with them.
        """
        pieces = self.tokenizer.pieces
        removed = pieces[int(self._tokens[0, -1])]
        kept = self._tokens[:, :-1]
        if not removed.endswith(b" ") or kept.size(1) == 0:
            return b"", None

        # Before a word, some tokenizers split the last space off a run of whitespace. Then remove only that space.
        if len(removed) > 1 and removed.isspace():
            first_id = int(self.tokenizer.encode(removed.decode() + "the", starts_document=False)[0])
            if pieces[first_id] == removed[:-1]:
                removed = b" "
                kept = torch.cat([kept, self._in_every_row([first_id])], dim=1)

        # Healing helps only if a longer token begins with the removed bytes.
        if not any(piece.startswith(removed) and piece != removed for piece in pieces):
            return b"", None
        self._tokens = kept
        return removed, torch.tensor([piece.startswith(removed) for piece in pieces])

    def _next_logits(self, tokens_left: int) -> Tensor:  # (rows, V)
        # Drop the older half of a full context, and make room in the KV cache.
        if self._tokens.size(1) > self.context:
            self._tokens = self._tokens[:, -max(1, self.context // 2) :]
        if self._tokens.size(1) > self._cache.capacity:
            self._enlarge_cache(self._tokens.size(1) + min(tokens_left - 1, 1023))

        # Keep the cache if the text continues what it holds. Otherwise, fill it again from the start.
        tokens = self._tokens
        cache = self._cache
        if self._cached is None or not torch.equal(self._cached, tokens[:, :-1][:, : cache.length]):
            cache.length = 0

        # Run the model on the tokens that are not cached yet.
        self._cached = None  # An interrupted forward pass would leave the cache updated for only some layers.
        new = tokens[:, cache.length :]
        if self._graph and new.size(1) == 1 and cache.length > 0:
            logits = self._graph(new)
        else:
            logits = next_logits(self.model, new.to(self.model.embedding.weight.device), cache)
        self._cached = tokens
        return logits

    def _enlarge_cache(self, length: int) -> None:
        """Replace the KV cache by one that holds at least `length` tokens.

        A cache for the whole context can take gigabytes, so it starts small. Each capacity needs its own graph, so
        capacities are powers of two.
        """
        power_of_two = 2 ** (length - 1).bit_length()
        capacity = min(self.context, max(64, power_of_two))
        self._cache = Cache(capacity)
        self._cached = None
        self._graph = None
        if self._wants_graph:
            from extras.fast_decoding import graphed_step

            self._graph = graphed_step(self.model, self._cache, self.rows, self._compile)
            if self._graph is None:
                self._wants_graph = False
                self._cache = Cache(capacity)  # The failed attempt may have corrupted the cache.
