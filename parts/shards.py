"""Reading windows of tokens from shards."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError
from parts.tokenizer import Tokenizer

MEASURES_RECALL = "validation is a sample of the training text, so val_loss measures recall, and not new text"
PAST_THE_END = -100  # fills a last, short window; it is id 0, unscored


def unscored(ids: np.ndarray) -> np.ndarray:
    """Marks ids that the model sees but is not scored on, by making them negative. Done twice, it gives them back."""
    return PAST_THE_END - ids


def token_type(vocab_size: int) -> np.dtype:
    """How ids are stored: little-endian, in 16 bits if they fit."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def spread_evenly(count: int, total: int) -> np.ndarray:
    """`count` of the numbers below `total`, one from each equal part of that range, and always the same ones."""
    edges = np.arange(count + 1) * total // count
    # The place within a part varies, so that the choice cannot fall in step with a period of the text or of its rows.
    places = np.arange(count) * 0.618 % 1
    return edges[:-1] + (places * np.diff(edges)).astype(np.int64)


class Shard:
    """A file of ids, which must stay as it was when it was opened."""

    def __init__(self, path: Path, dtype: np.dtype, header_bytes: int = 0) -> None:
        self.path, self.dtype, self.header_bytes = path, dtype, header_bytes
        status = path.stat()
        self.size, self.modified = status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return (self.size - self.header_bytes) // self.dtype.itemsize

    def map(self) -> np.ndarray:
        """Map it anew for each use, or every page that was ever read stays resident."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) == (self.size, self.modified):
                    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    return np.frombuffer(memory, self.dtype, offset=self.header_bytes)
            fault = "changed while in use, as by prepare.py --overwrite"
        except OSError as error:
            fault = f"can no longer be read ({error.strerror})"
        raise UserError(f"{self.path} {fault}. Restore the dataset, then run the same command again.")


class Tokens:
    """Shards laid end to end. The boundary that would end the last document is read as if it were stored."""

    holds_conversations = False

    def __init__(self, shards: Sequence[Shard | np.ndarray], tokenizer: Tokenizer, size: float = 0) -> None:
        self.bytes = size  # of the scored text, in UTF-8
        self.shards = list(shards)
        self.vocab_size = tokenizer.vocab_size
        if shards and tokenizer.boundary_id is not None:
            self.shards.append(np.array([tokenizer.boundary_id]))
        self.edges = np.cumsum([0, *map(len, self.shards)])
        self.targets = max(0, int(self.edges[-1]) - 1)  # every token but the first is predicted
        self.scored = self.targets

    def in_windows(self, length: int, packed: bool) -> "Tokens":
        """Text can be cut anywhere, so it stays as it is. Conversations are laid out for each `length`."""
        return self

    def describe(self) -> str:
        return f"{self.targets:,} training tokens"

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids."""
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        firsts, lasts = (np.searchsorted(self.edges, at, "right") - 1 for at in (starts, starts + length - 1))
        touched = {index for first, last in zip(firsts, lasts, strict=True) for index in range(first, last + 1)}
        for index in sorted(touched - {len(self.shards)}):
            shard, members = self.shards[index], np.flatnonzero((firsts <= index) & (index <= lasts))
            ids = shard.map() if isinstance(shard, Shard) else shard
            for row, start in zip(members, (starts[members] - self.edges[index]).tolist(), strict=True):
                part = ids[max(start, 0) : start + length]
                column = max(-start, 0)  # above 0 if the row began in an earlier shard
                rows[row, column : column + len(part)] = part
            if isinstance(shard, Shard) and (highest := rows[members].max()) >= self.vocab_size:
                raise UserError(
                    f"{shard.path} holds id {highest}, outside the vocabulary of {self.vocab_size}. "
                    "The shard is damaged or from another tokenizer: prepare the dataset again with --overwrite."
                )
        return rows


@dataclass
class Source:
    """What a blend draws from: a dataset, or one domain of it."""

    dataset: str
    domain: str
    train: Tokens
    val: Tokens
    fingerprint: str  # of the content, wherever it is kept
    begins: str | None = None  # its first training text, if prepare.py has decoded that
    val_is_training_text: bool = False  # It was prepared with --val_fraction=0.

    @property
    def name(self) -> str:
        return f"{self.dataset}:{self.domain}" if self.domain else self.dataset
