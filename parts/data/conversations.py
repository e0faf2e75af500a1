"""Conversations as tokens: which of them are scored, and how they fill windows."""

import zlib
from bisect import bisect_left, insort

import numpy as np

from parts.data.shards import PAST_THE_END, Shard, Tokens, unscored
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
        self.replies = replies
        self._layouts: dict[tuple[int, bool], Windows] = {}

    def in_windows(self, length: int, packed: bool) -> "Windows":
        if (length, packed) not in self._layouts:
            self._layouts[length, packed] = Windows(self, length, packed)
        return self._layouts[length, packed]


class Windows(Tokens):
    """Conversations laid out in windows of `length` targets, which read as if they stood end to end.

    Each window starts where a conversation starts. If `packed` it holds as many as fit, and otherwise just one.
    A conversation that is too long ends after its last reply that fits, and is left out if none does.
    """

    holds_conversations = True

    def __init__(self, stored: Conversations, length: int, packed: bool) -> None:
        self.stored, self.length, self.packed = stored, length, packed
        fits = stored.replies[:, 2] <= length + 1
        self.replies = stored.replies[fits]
        self.starts, first_replies = np.unique(self.replies[:, 0], return_index=True)  # of each conversation
        self.reply_edges = np.append(first_replies, len(self.replies))
        self.sizes = self.replies[self.reply_edges[1:] - 1, 2]
        too_long = np.unique(stored.replies[~fits, 0])
        self.cut = int(np.isin(too_long, self.starts).sum())
        self.skipped = len(too_long) - self.cut
        self.scored = int((self.replies[:, 2] - self.replies[:, 1]).sum())
        self.bytes = int(self.replies[:, 3].sum())

        window_of = _pack(self.sizes, length + 1) if packed else np.arange(len(self.sizes))
        self.members = np.argsort(window_of, kind="stable")  # the conversations, window by window
        self.member_edges = np.cumsum([0, *np.bincount(window_of)])
        self.targets = (len(self.member_edges) - 1) * length

    def in_windows(self, length: int, packed: bool) -> "Windows":
        return self.stored.in_windows(length, packed)

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids. Unless they are packed, the rows are only as long as the longest needs."""
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        windows = [self.members[self.member_edges[n] : self.member_edges[n + 1]] for n in starts // self.length]
        members = np.concatenate(windows)
        longest = int(self.sizes[members].max())
        stored_ids = dict(zip(members, self.stored.read(self.starts[members], longest), strict=True))
        for row, window in zip(rows, windows, strict=True):
            at = 0
            for member in window:
                ids, size = stored_ids[member], self.sizes[member]
                row[at : at + size] = unscored(ids[:size])
                for _, start, end, _ in self.replies[self.reply_edges[member] : self.reply_edges[member + 1]]:
                    row[at + start : at + end] = ids[start:end]
                at += size
        return rows if self.packed else rows[:, :longest]

    def describe(self) -> str:
        text = f"{len(self.sizes):,} conversations"
        if self.packed and self.targets:
            count = self.targets // self.length
            padding = 1 - self.sizes.sum() / (count * (self.length + 1))
            text += f" in {count:,} windows ({padding:.1%} padding, {self.scored / self.targets:.0%} scored)"
        if self.cut or self.skipped:
            text += f"; too long for block_size={self.length}: {self.cut:,} cut at a turn, {self.skipped:,} skipped"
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
