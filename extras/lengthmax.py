"""A longest-match tokenizer over byte strings that may span words, after Dong and Su (arXiv 2511.20849).

The vocabulary grows in rounds. Each round encodes the sample, adds the runs of two or three tokens with the highest
frequency times length, and drops the entries that no longer save tokens.
"""

import json
import re
from itertools import groupby

import numpy as np

from parts.tokenizer import Tokenizer

# The first ids are the same as in BPE: unknown, boundary, end, and the 256 bytes.
_BASE_PIECES = [b""] * 3 + [bytes([byte]) for byte in range(256)]
_MAX_ENTRY_BYTES = 48
_ROUNDS = 32


def longest_match_pattern(words: list[str]) -> str:
    """Build a regular expression that matches the longest of the sorted `words`. It has the shape of their trie."""
    branches = []
    for letter, group in groupby((word for word in words if word), key=lambda word: word[0]):
        tails = [word[1:] for word in group]
        if tails == [""]:
            branches.append(re.escape(letter))
        else:
            or_stop_here = "|" if tails[0] == "" else ""
            branches.append(f"{re.escape(letter)}(?:{longest_match_pattern(tails)}{or_stop_here})")
    return "|".join(branches)


class LengthMax(Tokenizer):
    """The blob is a JSON list of the learned entries, with their bytes decoded as Latin-1."""

    kind = "lengthmax"
    boundary_id = 1
    special_ids = {"<unk>": 0, "<s>": 1, "</s>": 2}

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        self.pieces = _BASE_PIECES + [entry.encode("latin-1") for entry in json.loads(blob)]
        self._ids = {piece: index for index, piece in enumerate(self.pieces) if piece}
        words = sorted(piece.decode("latin-1") for piece in self._ids)
        self._pattern = re.compile(longest_match_pattern(words).encode("latin-1"))

    @classmethod
    def of(cls, entries: list[bytes]) -> "LengthMax":
        return cls(json.dumps([entry.decode("latin-1") for entry in entries]).encode())

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        return self.encode_bytes(text.encode())

    def encode_bytes(self, data: bytes) -> np.ndarray:
        return np.array([self._ids[piece] for piece in self._pattern.findall(data)], np.uint16)


def train_lengthmax(sample: list[str], vocab_size: int) -> LengthMax:
    data = b"\xff".join(text.encode() for text in sample)  # UTF-8 never uses this byte, so it separates documents.
    max_entries = vocab_size - len(_BASE_PIECES)
    entries: list[bytes] = []
    for round_number in range(_ROUNDS + 1):
        tokenizer = LengthMax.of(entries)
        ids = tokenizer.encode_bytes(data).astype(np.int64)
        # The vocabulary fills up over the first third of the rounds. Each round replaces a smaller share of it.
        size = min(max_entries, max_entries * 3 * (round_number + 1) // _ROUNDS)
        to_replace = size * (_ROUNDS - round_number) // (5 * _ROUNDS)
        kept = _most_useful(tokenizer, ids)[: size - to_replace]
        entries = kept + _best_runs(tokenizer, ids, size - len(kept))
    return LengthMax.of(sorted(entries))


def _most_useful(tokenizer: LengthMax, ids: np.ndarray) -> list[bytes]:
    """Return the entries that occur in `ids`, sorted by how many tokens each one saves."""
    counts = np.bincount(ids, minlength=tokenizer.vocab_size)
    known = set(tokenizer.pieces)
    savings = {}
    for piece, count in zip(tokenizer.pieces[len(_BASE_PIECES) :], counts[len(_BASE_PIECES) :].tolist(), strict=True):
        # Without this entry, its longest known prefix would match, and the rest would take extra tokens.
        prefix_length = next(end for end in range(len(piece) - 1, 0, -1) if piece[:end] in known)
        savings[piece] = count * len(tokenizer.encode_bytes(piece[prefix_length:]))
    used = [piece for piece in savings if savings[piece] > 0]
    return sorted(used, key=lambda piece: -savings[piece])


def _best_runs(tokenizer: LengthMax, ids: np.ndarray, wanted: int) -> list[bytes]:
    """Return the `wanted` runs of two or three tokens that would save the most tokens as new entries."""
    scores: dict[bytes, int] = {}
    keys = ids
    for length in (2, 3):
        # Pack each run into one integer, with 16 bits for each id, so that np.unique can count the runs.
        keys = keys[:-1] << 16 | ids[length - 1 :]
        runs, counts = np.unique(keys, return_counts=True)
        most_common = np.argsort(-counts, kind="stable")[: 2 * wanted + 500]
        for index in most_common:
            run_ids = [(runs[index] >> (16 * i)) & 0xFFFF for i in reversed(range(length))]
            entry = b"".join([tokenizer.pieces[token] for token in run_ids])
            if counts[index] > 1 and len(entry) <= _MAX_ENTRY_BYTES and b"\xff" not in entry:
                scores[entry] = scores.get(entry, 0) + int(counts[index]) * (length - 1)
    return sorted(scores, key=lambda entry: -scores[entry])[:wanted]
