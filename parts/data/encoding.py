"""Tokenizing a stream of chunks on all cores, in order and in flat memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np

from parts.text.documents import Chunk
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer

_BATCH_CHARS = 2**19
_worker_tokenizer: Tokenizer


def encode_chunk(tokenizer: Tokenizer, text: str, first: bool) -> bytes:
    """As stored in a shard: little-endian uint16, with the boundary before a document."""
    boundary = [tokenizer.boundary_id] if first and tokenizer.boundary_id is not None else []
    return np.array(boundary, "<u2").tobytes() + tokenizer.encode(text, first).astype("<u2").tobytes()


def encode_all(
    items: Iterable[tuple[Any, Chunk]], tokenizer: Tokenizer, workers: int
) -> Iterator[tuple[Any, Chunk, bytes]]:
    """Each (label, chunk), with its tokens."""
    if workers == 1:
        yield from ((label, chunk, encode_chunk(tokenizer, chunk.text, chunk.first)) for label, chunk in items)
        return
    pending: deque[tuple[list[tuple[Any, Chunk]], Future[list[bytes]]]] = deque()

    def finish_oldest() -> Iterator[tuple[Any, Chunk, bytes]]:
        batch, future = pending.popleft()
        return ((*item, tokens) for item, tokens in zip(batch, future.result(), strict=True))

    spawn = multiprocessing.get_context("spawn")  # the one start method that every system has
    workers = min(workers, 61) if sys.platform == "win32" else workers  # the most that Windows can wait for
    with ProcessPoolExecutor(workers, spawn, _start_worker, (tokenizer.kind, tokenizer.blob)) as pool:
        for batch in _batched(items):
            pending.append((batch, pool.submit(_encode_batch, [(chunk.text, chunk.first) for _, chunk in batch])))
            if len(pending) > 2 * workers:
                yield from finish_oldest()
        while pending:
            yield from finish_oldest()


def _batched(items: Iterable[tuple[Any, Chunk]]) -> Iterator[list[tuple[Any, Chunk]]]:
    batch, chars = [], 0
    for item in items:
        batch.append(item)
        chars += len(item[1].text) + 50  # a chunk costs memory however short it is
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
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


def _encode_batch(texts: list[tuple[str, bool]]) -> list[bytes]:
    return [encode_chunk(_worker_tokenizer, text, first) for text, first in texts]
