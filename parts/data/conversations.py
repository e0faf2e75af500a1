"""Conversations as tokens: which of them are scored, and how they fill windows."""

import math
import zlib
from bisect import bisect_left, insort

import numpy as np

from parts.data.shards import PAST_THE_END, Shard, Source, Tokens, unscored
from parts.errors import UserError
from parts.text.documents import Turn
from parts.tokenizers import chat
from parts.tokenizers.base import Tokenizer


def encode_turns(tokenizer: Tokenizer, turns: tuple[Turn, ...]) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """The ids, and for each reply where it starts and ends among them and how many bytes it has."""
    ids, scored = chat.encode_conversation(tokenizer, [chat.Message(role=r, content=said) for r, said in turns])
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2).tolist()
    sizes = [len(said.encode()) for role, said in turns if role == "assistant"]
    if len(sizes) != len(edges):  # the template has run two replies together
        sizes = [sum(len(tokenizer.pieces[index]) for index in ids[start:end]) for start, end in edges]
    return ids, [(start, end, size) for (start, end), size in zip(edges, sizes, strict=True)]


class Conversations(Tokens):
    """A split of conversations. `replies` has a row for each reply, in order: the place at which its conversation
    starts in the shards, the reply's start and end within that conversation, and its bytes."""

    holds_conversations = True

    def __init__(self, shards: list[Shard], tokenizer: Tokenizer, replies: np.ndarray) -> None:
        super().__init__(shards, tokenizer)
        self.reply_starts, self.reply_ends = replies[:, 0] + replies[:, 1], replies[:, 0] + replies[:, 2]
        is_last = np.diff(replies[:, 0], append=-1) != 0
        self.starts, self.ends = replies[is_last, 0], self.reply_ends[is_last]  # of each, up to its last reply
        self.scored, self.bytes = int((self.reply_ends - self.reply_starts).sum()), int(replies[:, 3].sum())
        self._layouts: dict[tuple[int, bool], Windows] = {}

    def reply_at(self, places: np.ndarray | int) -> np.ndarray:
        """The reply that holds each place, or else the next one."""
        return np.searchsorted(self.reply_ends, places, "right").clip(max=len(self.reply_ends) - 1)

    def in_windows(self, length: int, packed: bool) -> "Windows":
        if (length, packed) not in self._layouts:
            self._layouts[length, packed] = Windows(self, length, packed)
        return self._layouts[length, packed]


class Windows(Tokens):
    """Conversations laid out in windows of `length` targets, which read as if they stood end to end.

    A window holds as many conversations as fit if it is `packed`, and otherwise one. A conversation that is too long
    is laid over several, which overlap so that a reply keeps some of its context. Each reply token is scored once.
    """

    holds_conversations = True

    def __init__(self, stored: Conversations, length: int, packed: bool) -> None:
        self.stored, self.length, self.packed = stored, length, packed
        self.bytes, self.scored = stored.bytes, stored.scored
        pieces: list[tuple[int, int, int]] = []  # where each starts in the shards, begins to be scored, and ends
        for start, end in zip(stored.starts.tolist(), stored.ends.tolist(), strict=True):
            pieces += [(start, start, end)] if end - start <= length + 1 else self._cut(start, end)
        self.pieces = np.array(pieces, np.int64).reshape(-1, 3)
        self.sizes = self.pieces[:, 2] - self.pieces[:, 0]
        window_of = _pack(self.sizes, length + 1) if packed else np.arange(len(self.sizes))
        self.members = np.argsort(window_of, kind="stable")  # the pieces, window by window
        self.member_edges = np.cumsum([0, *np.bincount(window_of)])
        self.targets = (len(self.member_edges) - 1) * length

    def _cut(self, start: int, end: int) -> list[tuple[int, int, int]]:
        pieces, done = [], start + 1
        while done < end:
            first = max(done, int(self.stored.reply_starts[self.stored.reply_at(done)]))  # that has yet to be scored
            is_opening = first <= start + self.length
            begin = start if is_opening else min(first - max(1, self.length // 2), end - self.length - 1)
            done = begin + self.length + 1
            pieces.append((begin, first, done))
        return pieces

    def in_windows(self, length: int, packed: bool) -> "Windows":
        return self.stored.in_windows(length, packed)

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids. Unless they are packed, the rows are only as long as the longest needs."""
        windows = [self.members[self.member_edges[n] : self.member_edges[n + 1]] for n in starts // self.length]
        members = np.concatenate(windows)
        begins, firsts, _ = self.pieces[members].T
        longest = int(self.sizes[members].max())
        ids, places = self.stored.read(begins, longest), begins[:, None] + np.arange(longest)
        is_scored = (places >= firsts[:, None]) & (places >= self.stored.reply_starts[self.stored.reply_at(places)])
        marked = dict(zip(members, np.where(is_scored, ids, unscored(ids)), strict=True))
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        for row, window in zip(rows, windows, strict=True):
            filled = np.concatenate([marked[member][: self.sizes[member]] for member in window])
            row[: len(filled)] = filled
        return rows if self.packed else rows[:, :longest]

    def describe(self) -> str:
        stored, count = self.stored, self.targets // self.length
        text = f"{len(stored.starts):,} conversations"
        if self.packed and count:
            padding = 1 - self.sizes.sum() / (count * (self.length + 1))
            text += f" in {count:,} windows ({padding:.1%} padding, {self.scored / self.targets:.0%} scored)"
        if too_long := int((stored.ends - stored.starts > self.length + 1).sum()):
            text += f"; {too_long:,} are longer than block_size={self.length}, and take several windows"
        return text


def _pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """A window for each size. From the longest down, each goes into the fullest window that has room for it."""
    window_of = np.zeros(len(sizes), np.int64)
    rooms: list[int] = []  # the amounts of room that some window has, in order
    windows_with: dict[int, list[int]] = {}  # by the room that they have
    count = 0
    for index in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[index])
        place = bisect_left(rooms, size)
        if place == len(rooms):
            window, room = count, capacity
            count += 1
        else:
            room = rooms[place]
            window = windows_with[room].pop()
            if not windows_with[room]:
                del windows_with[room], rooms[place]
        window_of[index] = window
        if room - size not in windows_with:
            insort(rooms, room - size)
        windows_with.setdefault(room - size, []).append(window)
    return window_of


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
