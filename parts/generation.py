"""Generating text, token by token, with a KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypedDict

import torch
from torch import Tensor

from model import Cache, Context, Transformer
from parts.sampling import Sampler, Sampling
from parts.tokenizer import Decoder, Tokenizer

Step = Callable[[Tensor], Tensor]  # from the next token of each row, (rows, 1), to the logits after it, (rows, V)


class State(TypedDict):
    tokens: Tensor
    decoders: list[tuple[bool, list[int]]]
    penalties: tuple[Tensor, Tensor]
    random: Tensor
    ends_in_prompt: bool


def next_logits(model: Transformer, tokens: Tensor, cache: Cache) -> Tensor:  # (rows, T) -> (rows, V)
    """The plain step. A long prompt's other positions never reach the head."""
    return model.to_logits(model.hidden_states(Context(tokens, cache=cache))[:, -1:])[:, 0]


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

    When the context is full, its older half is dropped.
    `fixed_shapes` makes each token one CUDA graph, and `compile` one compiled graph; the model must then stay as it is.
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
        self.model, self.tokenizer, self.rows = model, tokenizer, rows
        self.context = model.config.max_context
        self.end_ids = {tokenizer.boundary_id, *tokenizer.end_ids}
        self.ended = [False] * rows  # which rows the last stream brought to an end token
        self._sampler = Sampler(sampling or Sampling(), rows, tokenizer.vocab_size, seed)
        self._wants_graph, self._compile = fixed_shapes or compile, compile
        self._graph: Step | None = None
        self._cache = Cache(0)
        self._cached: Tensor | None = None  # the tokens that the cache was filled from
        self.reset()

    def reset(self) -> None:
        """Forget all text and begin a new document. The random stream carries on."""
        boundary = self.tokenizer.boundary_id
        self.set_prompt([boundary] if boundary is not None and self.tokenizer.begins_with_boundary else [])

    def set_prompt(self, ids: list[int], starts_document: bool = True) -> None:
        """Replace all text by these very ids."""
        self._tokens = self._in_every_row(ids)  # (rows, T), on the CPU
        self._decoders = [Decoder(self.tokenizer, starts_document) for _ in range(self.rows)]
        self._ends_in_prompt = False
        self._sampler.forget()

    def ingest(self, text: str, special_tokens: bool = False) -> None:
        """Append `text` to every row. With `special_tokens`, a name such as "</s>" in it means that token."""
        tokenizer, boundary = self.tokenizer, self.tokenizer.boundary_id
        ids = tokenizer.encode(text, self._decoders[0].starts_document, special_tokens).tolist()
        if not text or not ids:
            return
        if self._tokens[0].tolist() == [boundary] and ids[0] in (boundary, tokenizer.start_id):
            self._tokens = self._in_every_row([])  # the text brings its own start
        self._tokens = torch.cat([self._tokens, self._in_every_row(ids)], dim=1)[:, -self.context :]
        self._decoders = [Decoder(tokenizer, ids[-1] == boundary) for _ in range(self.rows)]
        self._ends_in_prompt = True

    def stream(self, max_new_tokens: int, stop_at_end: bool = True) -> Iterator[list[str]]:
        """For each new token, the text that it adds to each row. A row ends with its document."""
        pieces, boundary = self.tokenizer.pieces, self.tokenizer.boundary_id
        if self._tokens.size(1) == 0:  # no prompt, and a model needs one token to go on from
            newline = pieces.index(b"\n") if b"\n" in pieces else 0
            self._tokens = self._in_every_row([newline if boundary is None else boundary])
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

    def state(self) -> State:
        """A snapshot for `restore`, which torch.save can store."""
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
            decoder.starts_document, decoder.pending = starts_document, bytes(pending)
        self._sampler.presence, self._sampler.frequency = state["penalties"]
        self._sampler.random.set_state(state["random"])
        self._ends_in_prompt = state["ends_in_prompt"]

    def _in_every_row(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids[-self.context :], dtype=torch.long).expand(self.rows, -1)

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
                typed, kept = b" ", torch.cat([kept, self._in_every_row([run])], dim=1)
        if not any(piece.startswith(typed) and piece != typed for piece in pieces):
            return b"", None
        self._tokens = kept
        return typed, torch.tensor([piece.startswith(typed) for piece in pieces])

    def _next_logits(self, to_come: int) -> Tensor:  # (rows, V)
        """The cache is kept if the text goes on from what it holds. Otherwise it is filled again from the start."""
        if self._tokens.size(1) > self.context:
            self._tokens = self._tokens[:, -max(1, self.context // 2) :]
        if self._tokens.size(1) > self._cache.capacity:
            self._enlarge_cache(self._tokens.size(1) + min(to_come - 1, 1023))
        tokens, cache = self._tokens, self._cache
        if self._cached is None or not torch.equal(self._cached, tokens[:, :-1][:, : cache.length]):
            cache.length = 0
        self._cached = None  # a pass that is interrupted leaves some layers ahead of others
        new = tokens[:, cache.length :]
        if self._graph and new.size(1) == 1 and cache.length > 0:
            logits = self._graph(new)
        else:
            logits = next_logits(self.model, new.to(self.model.embedding.weight.device), cache)
        self._cached = tokens
        return logits

    def _enlarge_cache(self, length: int) -> None:
        """One for the whole context can take gigabytes, so it starts small. Each size needs a graph, so few occur."""
        capacity = min(self.context, max(64, 2 ** (length - 1).bit_length()))
        self._cache, self._cached, self._graph = Cache(capacity), None, None
        if self._wants_graph:
            from extras.fast_decoding import graphed_step

            self._graph = graphed_step(self.model, self._cache, self.rows, self._compile)
            if self._graph is None:
                self._wants_graph = False
                self._cache = Cache(capacity)  # a failed step may have left anything in it
