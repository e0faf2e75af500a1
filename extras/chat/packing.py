"""Laying conversations out in rows: several short ones in a row, and a long one over several rows."""

from bisect import bisect_left, insort

import numpy as np

from parts.conversations import Conversations
from parts.shards import PAST_THE_END, Tokens, unscored


class Windows(Tokens):
    """Conversations laid out in windows of `length` targets. Window n is read from position n * length.

    A window holds as many conversations as fit if it is `packed`, and otherwise one. A conversation that is too long
    is cut into pieces, which overlap so that a reply keeps some of its context. Each reply token is scored once.
    """

    holds_conversations = True

    def __init__(self, stored: Conversations, length: int, packed: bool) -> None:
        self.stored = stored
        self.length = length
        self.packed = packed
        self.bytes = stored.bytes
        self.scored = stored.scored

        # A piece is three positions in the shards: its start, the first token that may be scored, and its end.
        pieces: list[tuple[int, int, int]] = []
        for start, end in zip(stored.starts.tolist(), stored.ends.tolist(), strict=True):
            if end - start <= length + 1:
                pieces.append((start, start, end))
            else:
                pieces += self._cut(start, end)
        self.pieces = np.array(pieces, np.int64).reshape(-1, 3)
        self.sizes = self.pieces[:, 2] - self.pieces[:, 0]

        # Assign each piece to a window. Window n holds piece_order[window_edges[n] : window_edges[n + 1]].
        window_of = _pack(self.sizes, length + 1) if packed else np.arange(len(self.sizes))
        self.piece_order = np.argsort(window_of, kind="stable")
        self.window_edges = np.cumsum([0, *np.bincount(window_of)])
        self.targets = (len(self.window_edges) - 1) * length

    def _cut(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Cuts a long conversation into pieces that each fill a window."""
        pieces = []
        covered = start + 1  # The pieces so far reach up to this position.
        while covered < end:
            # Find the first reply token that no piece has scored yet.
            reply_start = int(self.stored.reply_starts[self.stored.reply_at(covered)])
            first_scored = max(covered, reply_start)

            # The piece starts with the conversation if it can. Otherwise it keeps at least half a window of context.
            if first_scored <= start + self.length:
                piece_start = start
            else:
                context = max(1, self.length // 2)
                piece_start = min(first_scored - context, end - self.length - 1)
            covered = piece_start + self.length + 1
            pieces.append((piece_start, first_scored, covered))
        return pieces

    def in_windows(self, length: int, packed: bool) -> Tokens:
        return self.stored.in_windows(length, packed)

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Reads (len(starts), length) ids. Without packing, the rows are trimmed to the longest piece."""
        # Read all pieces of these windows at once.
        windows = [self.piece_order[self.window_edges[n] : self.window_edges[n + 1]] for n in starts // self.length]
        piece_indices = np.concatenate(windows)  # (P,)
        piece_starts, first_scored, _ = self.pieces[piece_indices].T
        longest = int(self.sizes[piece_indices].max())
        ids = self.stored.read(piece_starts, longest)  # (P, longest)

        # A token is scored if it is in a reply, and no earlier piece has scored it.
        positions = piece_starts[:, None] + np.arange(longest)  # (P, longest)
        is_new = positions >= first_scored[:, None]
        is_in_reply = positions >= self.stored.reply_starts[self.stored.reply_at(positions)]
        marked = np.where(is_new & is_in_reply, ids, unscored(ids))
        ids_of_piece = dict(zip(piece_indices, marked, strict=True))

        # Join each window's pieces into a row, and leave the rest of the row as padding.
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        for row, window in zip(rows, windows, strict=True):
            filled = np.concatenate([ids_of_piece[piece][: self.sizes[piece]] for piece in window])
            row[: len(filled)] = filled
        return rows if self.packed else rows[:, :longest]

    def describe(self) -> str:
        stored = self.stored
        count = self.targets // self.length
        text = f"{len(stored.starts):,} conversations"
        if self.packed and count:
            padding = 1 - self.sizes.sum() / (count * (self.length + 1))
            text += f" in {count:,} windows ({padding:.1%} padding, {self.scored / self.targets:.0%} scored)"
        too_long = int((stored.ends - stored.starts > self.length + 1).sum())
        if too_long:
            text += f"; {too_long:,} are longer than block_size={self.length}, and take several windows"
        return text


def _pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each piece's window, by best-fit decreasing: longest first, each into the fullest window that it fits."""
    window_of = np.zeros(len(sizes), np.int64)
    windows_by_room: dict[int, list[int]] = {}  # A window's room is the number of tokens that it can still take.
    rooms: list[int] = []  # These are the keys of windows_by_room, sorted.
    window_count = 0
    for index in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[index])

        # Take the window with the least room that is enough, or else open a new one.
        best_fit = bisect_left(rooms, size)
        if best_fit == len(rooms):
            window = window_count
            room = capacity
            window_count += 1
        else:
            room = rooms[best_fit]
            window = windows_by_room[room].pop()
            if not windows_by_room[room]:
                del windows_by_room[room]
                del rooms[best_fit]
        window_of[index] = window

        # File the window under the room that it has left.
        room_left = room - size
        if room_left not in windows_by_room:
            insort(rooms, room_left)
        windows_by_room.setdefault(room_left, []).append(window)
    return window_of
