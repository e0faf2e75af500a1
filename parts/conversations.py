"""A dataset of conversations as it is stored: the tokens, and where the replies are among them."""

import copy
import math
import zlib

import numpy as np

from parts.errors import UserError
from parts.shards import Shard, Source, Tokens, spread_evenly
from parts.tokenizer import Tokenizer


class Conversations(Tokens):
    """A split of conversations. `replies` has a row for each reply, in order: the place at which its conversation
    starts in the shards, the reply's start and end within that conversation, and its bytes."""

    holds_conversations = True

    def __init__(self, shards: list[Shard], tokenizer: Tokenizer, replies: np.ndarray) -> None:
        super().__init__(shards, tokenizer)
        self._index(replies)

    def _index(self, replies: np.ndarray) -> None:
        self.replies = replies
        self.reply_starts = replies[:, 0] + replies[:, 1]
        self.reply_ends = replies[:, 0] + replies[:, 2]
        # A conversation counts up to the end of its last reply.
        is_last = np.diff(replies[:, 0], append=-1) != 0
        self.starts = replies[is_last, 0]
        self.ends = self.reply_ends[is_last]
        self.scored = int((self.reply_ends - self.reply_starts).sum())
        self.bytes = int(replies[:, 3].sum())
        self._layouts: dict[tuple[int, bool], Tokens] = {}

    def sample(self, tokens: int) -> "Conversations":
        """Whole conversations from across the split, with about this many tokens in all."""
        if self.targets <= tokens:
            return self
        count = math.ceil(len(self.starts) * tokens / self.targets)
        chosen = self.starts[spread_evenly(count, len(self.starts))]
        sample = copy.copy(self)
        sample._index(self.replies[np.isin(self.replies[:, 0], chosen)])
        return sample

    def reply_at(self, places: np.ndarray | int) -> np.ndarray:
        """The reply that holds each place, or else the next one."""
        return np.searchsorted(self.reply_ends, places, "right").clip(max=len(self.reply_ends) - 1)

    def in_windows(self, length: int, packed: bool) -> Tokens:
        from extras.chat.packing import Windows

        if (length, packed) not in self._layouts:
            self._layouts[length, packed] = Windows(self, length, packed)
        return self._layouts[length, packed]


def open_conversations(shards: list[Shard], tokenizer: Tokenizer, checksums: dict[str, int]) -> Conversations:
    """One split of one domain. Its replies are listed beside its first shard."""
    if not shards:
        return Conversations([], tokenizer, np.zeros((0, 4), np.int64))
    path = shards[0].path.with_suffix(".replies")
    if not path.is_file() or zlib.crc32(stored := path.read_bytes()) != checksums[path.name]:
        raise UserError(f"{path} is missing or damaged. Copy it again, or prepare the dataset again with --overwrite.")
    return Conversations(shards, tokenizer, np.frombuffer(stored, "<i8").reshape(-1, 4))


def context_for(sources: list[Source]) -> int:
    """The power of two that holds nine in ten of their conversations whole, up to 2,048; or 0 if there are none."""
    splits = [source.train for source in sources if isinstance(source.train, Conversations)]
    lengths = np.concatenate([split.ends - split.starts for split in splits] or [[]])
    return min(2048, 2 ** math.ceil(math.log2(np.quantile(lengths, 0.9)))) if len(lengths) else 0
