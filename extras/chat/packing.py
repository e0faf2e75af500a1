"""Laying conversations out in rows: several short ones in a row, and a long one over several rows."""

from bisect import bisect_left, insort

import numpy as np

from parts.conversations import Conversations
from parts.shards import PAST_THE_END, Tokens, unscored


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

    def in_windows(self, length: int, packed: bool) -> Tokens:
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
