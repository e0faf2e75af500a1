"""Opening a prepared dataset, and reading windows of tokens from its shards."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer

FORMAT = 1
PAST_THE_END = -100  # fills a last, short window; the model ignores it as a target


class Tokens:
    """Shards laid end to end. The boundary that would end the last document is read as if it were stored."""

    def __init__(self, shards: list[Path] | list[np.ndarray], tokenizer: Tokenizer) -> None:
        self.shards: list[Path | np.ndarray] = list(shards)
        self.vocab_size = tokenizer.vocab_size
        if shards and tokenizer.boundary_id is not None:
            self.shards.append(np.array([tokenizer.boundary_id], np.uint16))
        self.edges = np.cumsum([0, *(s.stat().st_size // 2 if isinstance(s, Path) else len(s) for s in self.shards)])
        self.targets = max(0, int(self.edges[-1]) - 1)  # every token but the first is predicted

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids."""
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        first, last = (np.searchsorted(self.edges, at, "right") - 1 for at in (starts, starts + length - 1))
        touching: dict[int, list[int]] = {}
        for row, (low, high) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            for index in range(low, min(high + 1, len(self.shards))):
                touching.setdefault(index, []).append(row)
        for index, members in touching.items():
            shard = self._map(index)
            for row, start in zip(members, (starts[members] - self.edges[index]).tolist(), strict=True):
                part, at = shard[max(start, 0) : start + length], max(-start, 0)
                rows[row, at : at + len(part)] = part
        if rows.max(initial=0) >= self.vocab_size:
            row, column = np.argwhere(rows >= self.vocab_size)[0]
            shard_path = self.shards[np.searchsorted(self.edges, starts[row] + column, "right") - 1]
            raise UserError(
                f"{shard_path} holds id {rows[row, column]}, outside the vocabulary of {self.vocab_size}. "
                "The shard is damaged or from another tokenizer: prepare the dataset again with --overwrite."
            )
        return rows

    def _map(self, index: int) -> np.ndarray:
        shard = self.shards[index]
        if isinstance(shard, np.ndarray):
            return shard
        with open(shard, "rb", buffering=0) as file:  # mapped anew each time, or every page read would stay resident
            if file.seek(0, 2) != 2 * (self.edges[index + 1] - self.edges[index]):
                raise UserError(f"{shard} changed while in use. Restore it, then run the same command again.")
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "<u2")


@dataclass
class Source:
    """What a blend draws from: a dataset, or one domain of it."""

    dataset: str
    domain: str
    train: Tokens
    val: Tokens
    bytes: dict[str, float]  # of each split's documents, in UTF-8
    fingerprint: str  # of the content, wherever it is kept

    @property
    def name(self) -> str:
        return f"{self.dataset}:{self.domain}" if self.domain else self.dataset
