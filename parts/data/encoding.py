"""Tokenizing a stream of chunks on all cores, in order and in flat memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import numpy as np

from parts.data.shards import token_type
from parts.errors import UserError
from parts.text.documents import Chunk
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer

_BATCH_CHARS = 2**19
_Label = TypeVar("_Label")
_worker_tokenizer: Tokenizer


def encode_chunk(tokenizer: Tokenizer, text: str, first: bool) -> np.ndarray:
    """The ids as a shard stores them, with the boundary before a document."""
    ids = tokenizer.encode(text, first)
    if not first or tokenizer.boundary_id is None:
        return ids.astype(token_type(tokenizer.vocab_size))
    stored = np.empty(len(ids) + 1, token_type(tokenizer.vocab_size))
    stored[0], stored[1:] = tokenizer.boundary_id, ids
    return stored


def encode_all(
    items: Iterable[tuple[_Label, Chunk]], tokenizer: Tokenizer, workers: int
) -> Iterator[tuple[_Label, Chunk, np.ndarray]]:
    """Each (label, chunk), with its tokens."""
    if workers == 1:
        for label, chunk in items:
            yield label, chunk, encode_chunk(tokenizer, chunk.text, chunk.first)
        return
    pending: deque[tuple[list[tuple[_Label, Chunk]], Future[tuple[np.ndarray, list[int]]]]] = deque()

    def finish_oldest() -> Iterator[tuple[_Label, Chunk, np.ndarray]]:
        batch, future = pending.popleft()
        tokens, lengths = future.result()
        start = 0
        for (label, chunk), length in zip(batch, lengths, strict=True):
            yield label, chunk, tokens[start : start + length]
            start += length

    spawn = multiprocessing.get_context("spawn")  # the one start method that every system has
    workers = min(workers, 61) if sys.platform == "win32" else workers  # the most that Windows can wait for
    try:
        with ProcessPoolExecutor(workers, spawn, _start_worker, (tokenizer.kind, tokenizer.blob)) as pool:
            for batch in _batched(items):
                pending.append((batch, pool.submit(_encode_batch, [(chunk.text, chunk.first) for _, chunk in batch])))
                if len(pending) > 2 * workers:
                    yield from finish_oldest()
            while pending:
                yield from finish_oldest()
    except BrokenProcessPool:
        raise UserError(
            "a tokenizing worker was killed, perhaps for want of memory. "
            "The same command goes on from the last finished shard; fewer --workers need less memory."
        ) from None


def _batched(items: Iterable[tuple[_Label, Chunk]]) -> Iterator[list[tuple[_Label, Chunk]]]:
    batch, chars = [], 0
    for label, chunk in items:
        batch.append((label, chunk))
        chars += len(chunk.text) + 50  # a chunk costs memory however short it is
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _start_worker(kind: str, blob: bytes) -> None:
    global _worker_tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _worker_tokenizer = load_tokenizer(kind, blob)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_batch(texts: list[tuple[str, bool]]) -> tuple[np.ndarray, list[int]]:
    """One array and the chunks' lengths, since many small arrays are slow to send."""
    encoded = [encode_chunk(_worker_tokenizer, text, first) for text, first in texts]
    return np.concatenate(encoded), [len(ids) for ids in encoded]
