"""Text that is scored without being prepared: tokenizing it, and telling whether a model was trained on it."""

from pathlib import Path

import numpy as np

from parts.conversations import Conversations
from parts.encoding import encode_chunk
from parts.errors import note
from parts.shards import Shard, Tokens, token_type
from parts.text import Reader
from parts.tokenizer import Tokenizer

_PROBES = 16  # This many short passages of the text are looked up in the training tokens.
_PROBE_TOKENS = 48
_BLOCK_TOKENS = 2**20  # The training tokens are searched in blocks of this size.
_SEARCHED_TOKENS = 2**25  # This is the limit for all sources together.


def tokenize(reader: Reader, tokenizer: Tokenizer, path: Path) -> Tokens:
    """Tokenizes the input into one shard at `path`, and opens that shard."""
    reader.options.check_used_by(reader)
    token_count = 0
    byte_count = 0
    replies = []
    with open(path, "wb") as file:
        for chunk in reader.chunks():
            encoded = encode_chunk(tokenizer, chunk, reader.options.special_tokens)
            if encoded.fault:
                reader.reject(chunk.where, encoded.fault)
            file.write(encoded.tokens.data)
            replies += [(token_count, *reply) for reply in encoded.replies]
            token_count += len(encoded.tokens)
            byte_count += len(chunk.text.encode())
    for reason, number in reader.skipped.items():
        if number > 0:
            note(f"skipped {reason}: {number:,}")

    shards = [Shard(path, token_type(tokenizer.vocab_size))] if token_count else []
    if replies:
        return Conversations(shards, tokenizer, np.array(replies))
    return Tokens(shards, tokenizer, byte_count)


def share_found(text: Tokens, trained_on: list[Tokens]) -> float:
    """The share of some short passages of `text` that occur in the training tokens. Only the start of each is read."""
    # Take evenly spaced passages from the first block of the text.
    span = min(int(text.edges[-1]) - 1, _BLOCK_TOKENS)
    length = min(_PROBE_TOKENS, span)
    if length < _PROBE_TOKENS // 4:  # So short a passage could match by chance.
        return 0
    starts = np.linspace(0, span - length, _PROBES).astype(np.int64)
    missing = [_as_bytes(row) for row in text.read(starts, length)]

    # Search each source. The blocks overlap, so that a passage is also found where two blocks meet.
    for tokens in trained_on:
        end = min(int(tokens.edges[-1]), _SEARCHED_TOKENS // len(trained_on))
        for start in range(0, end, _BLOCK_TOKENS):
            block = _as_bytes(tokens.read(np.array([start]), _BLOCK_TOKENS + length)[0])
            missing = [probe for probe in missing if probe not in block]
    return 1 - len(missing) / _PROBES


def _as_bytes(ids: np.ndarray) -> bytes:
    """The ids without padding, as bytes, which `in` can search quickly."""
    return ids[ids >= 0].astype("<u4").tobytes()
