"""Tokenizing a stream of chunks on all cores, in order and in constant memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from parts.documents import Chunk
from parts.errors import UserError
from parts.shards import token_type
from parts.tokenizer import Tokenizer, load_tokenizer

_BATCH_CHARS = 2**19
_Label = TypeVar("_Label")
_EncodedBatch = tuple[np.ndarray, list[tuple[int, Sequence[tuple[int, int, int]], str]]]
_worker_tokenizer: Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray  # They have the dtype of a shard.
    replies: Sequence[tuple[int, int, int]] = ()  # A conversation has (start, end, size in bytes) for each reply.
    fault: str = ""  # Why the chat template rejected the conversation, if it did.


def encode_chunk(tokenizer: Tokenizer, chunk: Chunk, special_tokens: bool = False) -> Encoded:
    """Tokenizes a chunk. A document starts with the boundary token, and a conversation follows its chat template."""
    dtype = token_type(tokenizer.vocab_size)
    if chunk.turns:
        from extras.chat.template import encode_turns

        try:
            ids, replies = encode_turns(tokenizer, chunk.turns)
        except UserError as error:
            return Encoded(np.zeros(0, dtype), fault=str(error).rstrip("."))
        if chunk.learnt and len(chunk.learnt) != len(replies):
            return Encoded(np.zeros(0, dtype), fault="the chat template joins a reply to one that is not to be learnt")
        if chunk.learnt:
            replies = list(compress(replies, chunk.learnt))
        return Encoded(ids.astype(dtype), replies)

    ids = tokenizer.encode(chunk.text, chunk.first, special_tokens)
    if not chunk.first or tokenizer.boundary_id is None:
        return Encoded(ids.astype(dtype))
    tokens = np.empty(len(ids) + 1, dtype)
    tokens[0] = tokenizer.boundary_id
    tokens[1:] = ids
    return Encoded(tokens)


def encode_all(
    items: Iterable[tuple[_Label, Chunk]], tokenizer: Tokenizer, special_tokens: bool, workers: int
) -> Iterator[tuple[_Label, Chunk, Encoded]]:
    """Yields each (label, chunk) together with its tokens, in the order of `items`."""
    if workers == 1:
        for label, chunk in items:
            yield label, chunk, encode_chunk(tokenizer, chunk, special_tokens)
        return

    # Batches are collected in the order in which they were sent to the workers.
    pending: deque[tuple[list[tuple[_Label, Chunk]], Future[_EncodedBatch]]] = deque()

    def finish_oldest() -> Iterator[tuple[_Label, Chunk, Encoded]]:
        batch, future = pending.popleft()
        tokens, details = future.result()
        start = 0
        for (label, chunk), (length, replies, fault) in zip(batch, details, strict=True):
            yield label, chunk, Encoded(tokens[start : start + length], replies, fault)
            start += length

    spawn = multiprocessing.get_context("spawn")  # It is the only start method that every system has.
    if sys.platform == "win32":
        workers = min(workers, 61)  # Windows cannot wait for more processes than this.

    # Only about two batches per worker are pending at a time, which bounds the memory.
    try:
        with ProcessPoolExecutor(workers, spawn, _start_worker, (tokenizer.kind, tokenizer.blob)) as pool:
            for batch in _batched(items):
                chunks = [(chunk.text, chunk.first, chunk.turns, chunk.learnt) for _, chunk in batch]
                pending.append((batch, pool.submit(_encode_batch, chunks, special_tokens)))
                if len(pending) > 2 * workers:
                    yield from finish_oldest()
            while pending:
                yield from finish_oldest()
    except BrokenProcessPool:
        raise UserError(
            "a tokenizing worker was killed, perhaps because memory ran out. "
            "The same command continues from the last finished shard; fewer --workers need less memory."
        ) from None


def _batched(items: Iterable[tuple[_Label, Chunk]]) -> Iterator[list[tuple[_Label, Chunk]]]:
    batch = []
    chars = 0
    for label, chunk in items:
        batch.append((label, chunk))
        chars += len(chunk.text) + 50  # Even an empty chunk takes some memory.
        if chars >= _BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _start_worker(kind: str, blob: bytes) -> None:
    global _worker_tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    _worker_tokenizer = load_tokenizer(kind, blob)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _encode_batch(chunks: list[tuple], special_tokens: bool) -> _EncodedBatch:
    """Runs in a worker. It takes plain tuples and returns one array, since many small objects are slow to send."""
    encoded = [
        encode_chunk(_worker_tokenizer, Chunk(text, first, turns=turns, learnt=learnt), special_tokens)
        for text, first, turns, learnt in chunks
    ]
    details = [(len(ids), replies, fault) for ids, replies, fault in encoded]
    return np.concatenate([each.tokens for each in encoded]), details
