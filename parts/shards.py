"""Reading windows of tokens from shards."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError
from parts.tokenizer import Tokenizer

GOLDEN_RATIO = 0.618  # Its multiples, modulo 1, spread evenly.
MEASURES_RECALL = "validation is a sample of the training text, so val_loss measures recall, and not new text"
PAST_THE_END = -100  # This pads a last, short window. It equals unscored(0), so the model sees id 0.


def unscored(ids: np.ndarray) -> np.ndarray:
    """Marks ids that the model sees but is not scored on, by making them negative. A second call undoes the first."""
    return PAST_THE_END - ids


def token_type(vocab_size: int) -> np.dtype:
    """How ids are stored: little-endian, in 16 bits if they fit."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def spread_evenly(count: int, total: int) -> np.ndarray:
    """Picks `count` numbers below `total`, one from each equal part of that range. The choice is always the same."""
    edges = np.arange(count + 1) * total // count
    # The offset within a part varies, so that the choice cannot line up with a period of the text or of its rows.
    offsets = np.arange(count) * GOLDEN_RATIO % 1
    return edges[:-1] + (offsets * np.diff(edges)).astype(np.int64)


class Shard:
    """A file of token ids. It must not change after it has been opened."""

    def __init__(self, path: Path, dtype: np.dtype, header_bytes: int = 0) -> None:
        self.path = path
        self.dtype = dtype
        self.header_bytes = header_bytes
        status = path.stat()
        self.size = status.st_size
        self.modified = status.st_mtime_ns

    def __len__(self) -> int:
        return (self.size - self.header_bytes) // self.dtype.itemsize

    def map(self) -> np.ndarray:
        """Memory-maps the file. Call this for each use, since a map that is kept holds every page read in memory."""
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
    """Shards that are read as one sequence. A boundary token, which is not stored, ends the last document."""

    holds_conversations = False

    def __init__(self, shards: Sequence[Shard | np.ndarray], tokenizer: Tokenizer, size: float = 0) -> None:
        self.bytes = size  # This is the size of the scored text in UTF-8.
        self.shards = list(shards)
        self.vocab_size = tokenizer.vocab_size
        if shards and tokenizer.boundary_id is not None:
            self.shards.append(np.array([tokenizer.boundary_id]))
        self.edges = np.cumsum([0, *map(len, self.shards)])  # Shard i spans edges[i] to edges[i + 1].
        self.targets = max(0, int(self.edges[-1]) - 1)  # Every token but the first is predicted.
        self.scored = self.targets

    def in_windows(self, length: int, packed: bool) -> "Tokens":
        """Text can be cut anywhere, so it stays as it is. Conversations override this to fit windows of `length`."""
        return self

    def describe(self) -> str:
        return f"{self.targets:,} training tokens"

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Reads `length` ids from each position in `starts`, as (len(starts), length)."""
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)

        # Find the shards that the rows lie in. A row may span several, or run past the end of the last.
        first_shards = np.searchsorted(self.edges, starts, "right") - 1  # (len(starts),)
        last_shards = np.searchsorted(self.edges, starts + length - 1, "right") - 1
        needed: set[int] = set()
        for first, last in zip(first_shards, last_shards, strict=True):
            needed.update(range(first, last + 1))
        needed.discard(len(self.shards))

        # Map each shard once, and copy its part of every row that overlaps it.
        for index in sorted(needed):
            shard = self.shards[index]
            ids = shard.map() if isinstance(shard, Shard) else shard
            row_indices = np.flatnonzero((first_shards <= index) & (index <= last_shards))
            starts_in_shard = (starts[row_indices] - self.edges[index]).tolist()
            for row, start in zip(row_indices, starts_in_shard, strict=True):
                part = ids[max(start, 0) : start + length]
                column = max(-start, 0)  # It is above 0 if the row began in an earlier shard.
                rows[row, column : column + len(part)] = part

            # Only ids that come from a file can be damaged.
            if not isinstance(shard, Shard):
                continue
            highest = rows[row_indices].max()
            if highest >= self.vocab_size:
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
    fingerprint: str  # It depends on the content, not on where the files are.
    begins: str | None = None  # The training text begins with this, if prepare.py has decoded it.
    val_is_training_text: bool = False  # It was prepared with --val_fraction=0.

    @property
    def name(self) -> str:
        return f"{self.dataset}:{self.domain}" if self.domain else self.dataset
