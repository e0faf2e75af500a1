"""Keeping validation text out of training: holding some out, or finding copies of what was given."""

import hashlib
import heapq
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from parts.documents import CHUNK_CHARS, Chunk
from parts.errors import UserError

MAX_DOMAINS = 100
DEFAULT_FRACTION = 0.01
_LEAST_CHARS = 500  # A loss over fewer characters is mostly noise.
_DEFAULT_CHARS = 1500  # By default, a short text gives this many if they are at most a tenth of it.
_PIECE_CHARS = 350  # A piece of a long text is at least this long, so that its copies can be found.
_MOST_PIECES = 16
_RECALL_CHARS = 100_000  # of the training text serve as validation, where nothing is held out
_LISTED = 20_000  # documents; among more, chance alone holds out about the right amount
_PASSAGE = 256  # characters; a shorter match may be a stock phrase
_MOST_PASSAGES = 2**21
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64

Spans = list[tuple[int, int]]  # of a chunk's characters, in order; they may reach beyond it


class Document(NamedTuple):
    """The hashes by which a document is known."""

    identity: int  # of its first chunk, or of a conversation's whole prompt: all before the last reply
    opening: int  # of a conversation's first prompt; of a text, its identity again

    @classmethod
    def of(cls, first: Chunk) -> "Document":
        if not first.turns:
            return cls(*[_hash_of(first.text)] * 2)
        opening = next(said for role, said in first.turns if role == "user")
        return cls(_hash_of("\0".join(said.strip() for _, said in first.turns[:-1])), _hash_of(opening.strip()))


def _hash_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


@dataclass
class HoldOut:
    """Which text is validation. It goes by hashes, so copies of a document always fall on the same side."""

    below: int = 0  # documents whose lot is below this
    also: list[int] = field(default_factory=list)  # and those with these lots
    pieces: dict[str, Spans] = field(default_factory=dict)  # of a long document, only these ranges of characters
    greetings: list[int] = field(default_factory=list)  # openings that too many conversations share
    cuts_between_words: bool = False

    def __post_init__(self) -> None:
        self._also = set(self.also)

    def lot(self, document: Document) -> int:
        """Conversations that branch from one question share their first replies, so they stay together."""
        return document.identity if document.opening in self.greetings else document.opening

    def spans(self, text: str, document: Document, offset: int) -> Spans:
        lot = self.lot(document)
        if str(lot) in self.pieces:
            return [
                (self._cut(text, start - offset), self._cut(text, end - offset)) for start, end in self.pieces[str(lot)]
            ]
        return [(-offset, len(text))] if lot < self.below or lot in self._also else []

    def _cut(self, text: str, position: int) -> int:
        """The position, moved on to the end of its word if that is near."""
        if self.cuts_between_words and position > 0 and (space := re.search(r"\s", text[position : position + 20])):
            return position + space.start()
        return position


class Copies:
    """Finds validation text in other text: whole documents, and passages wherever they begin.

    It keeps the hash of a passage at every `stride` characters, and hashes the other text at every character.
    The stride grows with the validation text, so that memory does not.
    """

    def __init__(self, validation: Iterable[Chunk]) -> None:
        self.stride = 32
        self._powers, self._inverses = (
            np.full(CHUNK_CHARS, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        documents, passages = array("Q"), array("Q")
        for chunk in validation:
            if chunk.first:
                documents.append(Document.of(chunk).identity)
            if not chunk.turns:
                passages.frombytes(self._hashes(chunk.text)[:: self.stride].tobytes())
            if len(passages) > _MOST_PASSAGES:
                passages, self.stride = passages[::2], 2 * self.stride
        self.documents, self.passages = (np.sort(np.frombuffer(each, np.uint64)) for each in (documents, passages))
        self._has_top_bits = np.zeros(2 ** min(24, len(passages).bit_length() + 6), bool)  # spares most searches
        self._shift = np.uint64(65 - len(self._has_top_bits).bit_length())
        self._has_top_bits[self.passages >> self._shift] = True

    def _hashes(self, text: str) -> np.ndarray:
        """Of the passage that starts at each character: a polynomial, which running sums give for all at once."""
        if len(text) < _PASSAGE:
            return np.zeros(0, np.uint64)
        sums = np.zeros(len(text) + 1, np.uint64)
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.uint64)
        np.add.accumulate(codes * self._inverses[: len(text)], out=sums[1:])
        return (sums[_PASSAGE:] - sums[:-_PASSAGE]) * self._powers[_PASSAGE - 1 : len(text)]

    def spans(self, text: str, document: Document, offset: int) -> Spans:
        if offset == 0 and _is_among(np.uint64(document.identity), self.documents):
            return [(0, len(text))]
        if len(text) < _PASSAGE or not len(self.passages):
            return []
        hashes = self._hashes(text[:CHUNK_CHARS])
        starts = self._has_top_bits.take((hashes >> self._shift).view(np.int64)).nonzero()[0]
        spans: Spans = []
        for start in starts[_is_among(hashes[starts], self.passages)].tolist():
            low, high = start - self.stride, start + _PASSAGE + self.stride  # the copy may reach this far unseen
            spans.append((spans.pop()[0] if spans and low <= spans[-1][1] else low, high))
        return spans


def _is_among(values: np.ndarray | np.uint64, ordered: np.ndarray) -> np.ndarray | np.bool_:
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values, "left")


def divide(chunk: Chunk, spans: Spans) -> Iterator[tuple[bool, Chunk]]:
    """The parts of a chunk, each with whether it lies in a span. Text after a cut begins a new document."""
    if not spans:
        yield False, chunk
        return
    cuts = [edge for span in spans for edge in span]
    edges = [0, *(min(max(cut, 0), len(chunk.text)) for cut in cuts), len(chunk.text)]
    for index, (low, high) in enumerate(zip(edges, edges[1:], strict=False)):
        if low < high:
            first = low > 0 or chunk.first or 0 in cuts
            yield index % 2 == 1, chunk._replace(text=chunk.text[low:high], first=first)


@dataclass
class Splitter:
    """Decides what becomes of each part of the input."""

    hold_out: HoldOut = field(default_factory=HoldOut)
    copies: Copies | None = None  # of the validation text, whether that was given or held out
    recall_fraction: float = 0.0  # With --val_fraction=0, this share of the training text is validation too.

    def parts(self, chunk: Chunk, document: Document, offset: int) -> Iterator[tuple[str, Chunk]]:
        """The parts of a chunk that starts at `offset` in its document, each with its use: train, val or copy."""
        for is_held_out, part in divide(chunk, self.hold_out.spans(chunk.text, document, offset)):
            if is_held_out:
                yield "val", part
            else:
                copied = self.copies.spans(part.text, document, offset) if self.copies else []
                for is_copy, piece in divide(part, copied):
                    yield "copy" if is_copy else "train", piece
            offset += len(part.text)

        # A short chunk is sampled whole, by its hash, and a long one gives its middle.
        length = round(self.recall_fraction * len(chunk.text))
        if length >= _PIECE_CHARS and not chunk.turns:
            start = (len(chunk.text) - length) // 2
            yield "val", chunk._replace(text=chunk.text[start : start + length], first=True)
        elif document.identity < self.recall_fraction * 2**64:
            yield "val", chunk._replace(first=True)


def with_documents(chunks: Iterable[Chunk], document: Document, offset: int) -> Iterator[tuple[Chunk, Document, int]]:
    """Each chunk with its document and its offset in that. The arguments are for a first chunk that continues one."""
    for chunk in chunks:
        if chunk.first:
            document, offset = Document.of(chunk), 0
        yield chunk, document, offset
        offset += len(chunk.text)


def held_out_text(chunks: Iterable[Chunk], hold_out: HoldOut, chars: int) -> Iterator[Chunk]:
    """What is held out of the first `chars` characters."""
    for chunk, document, offset in with_documents(chunks, Document(0, 0), 0):
        yield from (part for use, part in Splitter(hold_out).parts(chunk, document, offset) if use == "val")
        chars -= len(chunk.text)
        if chars <= 0:
            return


@dataclass
class _Listed:
    document: Document
    domain: str
    can_be_cut: bool
    chars: int = 0


class Survey:
    """A first pass over the input, for the sizes of its documents and a sample to train the tokenizer on."""

    def __init__(self, chunks: Iterable[Chunk], sample_chars: int, limit: float, sure_to_use: float, alphabet: bool):
        """It reads `limit` characters at most, and lists only documents within the first `sure_to_use`."""
        self.alphabet: set[str] = set()
        self.chars = self.documents = 0
        self.complete = True
        self._domains: Counter[str] = Counter()  # the characters of each that are sure to be used
        self._listed: list[_Listed] = []  # the first documents, and later ones that are long or of a rare domain
        self._sample: list[tuple[int, int, Document, int, str]] = []  # a heap, by a number that the text draws
        sampled = 0
        for chunk in chunks:
            if chunk.first:
                entry, offset = _Listed(Document.of(chunk), chunk.domain, not chunk.turns), 0
                self.documents += 1
            if (usable := int(min(len(chunk.text), sure_to_use - self.chars))) > 0:
                is_rare, is_long = self._domains[chunk.domain] < _LISTED, usable > CHUNK_CHARS / 2 - 1
                if chunk.first and (self.documents <= _LISTED or is_rare or is_long):
                    self._listed.append(entry)
                entry.chars += usable
                self._domains[chunk.domain] += usable
                check_domain_count(len(self._domains))
            self.alphabet.update(chunk.text if alphabet else "")
            draw = (entry.document.identity if chunk.first else _hash_of(chunk.text)) % 2**32
            heapq.heappush(self._sample, (draw, self.chars, entry.document, offset, chunk.text))
            sampled, offset, self.chars = (count + len(chunk.text) for count in (sampled, offset, self.chars))
            while sampled - len(self._sample[0][-1]) > sample_chars:
                sampled -= len(heapq.heappop(self._sample)[-1])
            if self.chars >= limit:
                self.complete = False
                break

    def hold_out(self, fraction: float | None) -> HoldOut:
        """About `fraction` of each domain. Short documents go whole, and those too long for that give a part.

        With a given fraction that part is the end, as in nanoGPT. By default it is several pieces from across the
        document, because the end of a book is often a licence or an index.
        """
        takes_pieces = fraction is None
        if fraction is None:
            fraction = max(DEFAULT_FRACTION, min(0.1, _DEFAULT_CHARS / self.chars))
        openings = Counter(document.opening for document in {entry.document for entry in self._listed})
        greetings = [opening for opening, count in openings.items() if count > max(2, openings.total() / 20)]
        lot_of = HoldOut(greetings=greetings).lot
        is_all_listed = self.complete and sum(entry.chars for entry in self._listed) == self.chars
        also: list[int] = []
        pieces: dict[str, Spans] = {}
        for domain, chars in self._domains.items():
            limit = min(max(2 * fraction * chars, 2 * _LEAST_CHARS), chars / 2)
            long, short = dict[int, int](), Counter[int]()
            for entry in (entry for entry in self._listed if entry.domain == domain):
                if entry.can_be_cut and entry.chars > limit:
                    long[lot_of(entry.document)] = entry.chars
                else:
                    short[lot_of(entry.document)] += entry.chars
            wanted = math.ceil(fraction * sum(long.values()))
            for lot, size in sorted(long.items()):
                part = min(size - 1, max(2, wanted), max(math.ceil(fraction * size), min(_LEAST_CHARS, size // 2)))
                if wanted <= 0:
                    pieces[str(lot)] = []
                elif takes_pieces:
                    pieces[str(lot)] = _spread_pieces(max(part, min(_PIECE_CHARS, size // 10)), size)
                else:
                    pieces[str(lot)] = [(size - part, size)]
                wanted -= part
            taken: list[int] = []
            wanted = math.ceil(fraction * short.total()) if is_all_listed else 0
            for lot, size in sorted(short.items()):
                if size <= 2 * wanted and len(taken) < len(short) - 1:
                    taken.append(lot)
                    wanted -= size
            also += taken or ([min(short)] if len(short) > 1 and not long else [])
        return HoldOut(0 if is_all_listed else int(fraction * 2**64), also, pieces, greetings, takes_pieces)

    def recall_fraction(self) -> float:
        """The share of the training text that serves as validation, where nothing is held out."""
        return min(1.0, _RECALL_CHARS / self.chars)

    def training_sample(self, splitter: Splitter) -> list[str]:
        """The sampled text, without what will not be trained on."""
        return [
            part.text
            for _, _, document, offset, text in sorted(self._sample)
            for use, part in splitter.parts(Chunk(text, True), document, offset)
            if use == "train"
        ]


def _spread_pieces(chars: int, size: int) -> Spans:
    """Ranges of `chars` characters in all, each in the middle of an equal part of a document of `size`."""
    count = max(1, min(_MOST_PIECES, chars // _PIECE_CHARS))
    length = chars // count
    starts = [(2 * index + 1) * size // (2 * count) - length // 2 for index in range(count)]
    return [(start, start + length) for start in starts]


def check_domain_count(count: int) -> None:
    if count > MAX_DOMAINS:
        raise UserError(
            f"--domain_field has over {MAX_DOMAINS} different values. Name a field with a few, such as a topic."
        )
