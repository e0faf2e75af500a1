"""Text that is scored without being prepared: tokenizing it, and telling whether a model was trained on it."""

from pathlib import Path

import numpy as np

from parts.conversations import Conversations
from parts.encoding import encode_chunk
from parts.errors import note
from parts.shards import Shard, Tokens, token_type
from parts.text import Reader
from parts.tokenizer import Tokenizer

_PROBES, _PROBE_TOKENS = 16, 48
_STRETCH = 2**20  # tokens
_SEARCHED_TOKENS = 2**25


def tokenize(reader: Reader, tokenizer: Tokenizer, path: Path) -> Tokens:
    """The input as one shard at `path`."""
    reader.options.check_used_by(reader)
    size = count = 0
    replies = []
    with open(path, "wb") as file:
        for chunk in reader.chunks():
            encoded = encode_chunk(tokenizer, chunk, reader.options.special_tokens)
            if encoded.fault:
                reader.reject(chunk.where, encoded.fault)
            file.write(encoded.tokens.data)
            replies += [(count, *reply) for reply in encoded.replies]
            count += len(encoded.tokens)
            size += len(chunk.text.encode())
    for reason, number in (+reader.skipped).items():
        note(f"skipped {reason}: {number:,}")
    shards = [Shard(path, token_type(tokenizer.vocab_size))] if count else []
    if replies:
        return Conversations(shards, tokenizer, np.array(replies))
    return Tokens(shards, tokenizer, size)


def share_found(text: Tokens, trained_on: list[Tokens]) -> float:
    """How many of some short passages of `text` stand in the training tokens. Of both, only the start is looked at."""
    span = min(int(text.edges[-1]) - 1, _STRETCH)
    length = min(_PROBE_TOKENS, span)
    if length < _PROBE_TOKENS // 4:  # too short to tell
        return 0
    starts = np.linspace(0, span - length, _PROBES).astype(np.int64)
    missing = [_searchable(row) for row in text.read(starts, length)]
    for tokens in trained_on:
        for start in range(0, min(int(tokens.edges[-1]), _SEARCHED_TOKENS // len(trained_on)), _STRETCH):
            stretch = _searchable(tokens.read(np.array([start]), _STRETCH + length)[0])
            missing = [probe for probe in missing if probe not in stretch]
    return 1 - len(missing) / _PROBES


def _searchable(ids: np.ndarray) -> bytes:
    return ids[ids >= 0].astype("<u4").tobytes()
