"""A stored dataset of conversations: the tokens, and the positions of the replies among them."""

import copy
import math
import zlib

import numpy as np

from parts.errors import UserError
from parts.shards import Shard, Source, Tokens, spread_evenly
from parts.tokenizer import Tokenizer


class Conversations(Tokens):
    """One split of a dataset of conversations.

    `replies` is (N, 4), with a row for each reply, in order. The columns are the position in the shards at which the
    reply's conversation starts, the reply's start and end within that conversation, and its size in bytes.
    """

    holds_conversations = True

    def __init__(self, shards: list[Shard], tokenizer: Tokenizer, replies: np.ndarray) -> None:
        super().__init__(shards, tokenizer)
        self._set_replies(replies)

    def _set_replies(self, replies: np.ndarray) -> None:
        self.replies = replies
        self.reply_starts = replies[:, 0] + replies[:, 1]  # (N,) positions in the shards
        self.reply_ends = replies[:, 0] + replies[:, 2]  # (N,)

        # A conversation ends where its last reply ends.
        is_last_reply = np.diff(replies[:, 0], append=-1) != 0
        self.starts = replies[is_last_reply, 0]  # (conversations,)
        self.ends = self.reply_ends[is_last_reply]  # (conversations,)

        self.scored = int((self.reply_ends - self.reply_starts).sum())
        self.bytes = int(replies[:, 3].sum())
        self._layouts: dict[tuple[int, bool], Tokens] = {}  # This caches the results of in_windows.

    def sample(self, tokens: int) -> "Conversations":
        """Whole conversations from across the split, with about this many tokens in all."""
        if self.targets <= tokens:
            return self
        count = math.ceil(len(self.starts) * tokens / self.targets)
        chosen = self.starts[spread_evenly(count, len(self.starts))]
        sample = copy.copy(self)
        sample._set_replies(self.replies[np.isin(self.replies[:, 0], chosen)])
        return sample

    def reply_at(self, places: np.ndarray | int) -> np.ndarray:
        """For each position, the index of the reply that contains it, or else of the next reply."""
        return np.searchsorted(self.reply_ends, places, "right").clip(max=len(self.reply_ends) - 1)

    def in_windows(self, length: int, packed: bool) -> Tokens:
        from extras.chat.packing import Windows

        if (length, packed) not in self._layouts:
            self._layouts[length, packed] = Windows(self, length, packed)
        return self._layouts[length, packed]


def open_conversations(shards: list[Shard], tokenizer: Tokenizer, checksums: dict[str, int]) -> Conversations:
    """Opens one split of one domain. A .replies file beside its first shard lists its replies."""
    if not shards:
        return Conversations([], tokenizer, np.zeros((0, 4), np.int64))
    path = shards[0].path.with_suffix(".replies")
    stored = path.read_bytes() if path.is_file() else None
    if stored is None or zlib.crc32(stored) != checksums[path.name]:
        raise UserError(f"{path} is missing or damaged. Copy it again, or prepare the dataset again with --overwrite.")
    return Conversations(shards, tokenizer, np.frombuffer(stored, "<i8").reshape(-1, 4))


def context_for(sources: list[Source]) -> int:
    """The smallest power of two, up to 2,048, that fits 90% of the conversations. It is 0 if there are none."""
    splits = [source.train for source in sources if isinstance(source.train, Conversations)]
    if not splits:
        return 0
    lengths = np.concatenate([split.ends - split.starts for split in splits])
    if len(lengths) == 0:
        return 0
    exponent = math.ceil(math.log2(np.quantile(lengths, 0.9)))
    return min(2048, 2**exponent)
