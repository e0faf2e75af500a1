"""Keeps validation text out of training: it chooses the text to hold out, and finds copies of validation text."""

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
_MIN_VAL_CHARS = 500  # A loss over fewer characters is mostly noise.
_DEFAULT_VAL_CHARS = 1500  # By default, a short text holds out this many characters, up to a tenth of it.
_MIN_PIECE_CHARS = 350  # A piece of a long text is at least this long, so that its copies can be found.
_MAX_PIECES = 16
_RECALL_CHARS = 100_000  # If nothing is held out, this many characters of the training text serve as validation.
_RARE_DOMAIN_CHARS = 20_000  # A domain's documents are listed, however late they come, until it has this much text.
_LISTED = 20_000  # The survey lists this many documents. With more, chance alone holds out about the right amount.
_PASSAGE_CHARS = 256  # Copies are found by passages of this length. A shorter match may be a stock phrase.
_MOST_PASSAGES = 2**21
_HASH_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2**64.

Spans = list[tuple[int, int]]  # Sorted (start, end) ranges of a chunk's characters. They may reach beyond the chunk.


class Document(NamedTuple):
    """The two hashes that identify a document."""

    identity: int  # The hash of a text's first chunk, or of all of a conversation's turns before the last reply.
    opening: int  # The hash of a conversation's first user message. For a text, it equals `identity`.

    @classmethod
    def of(cls, first: Chunk) -> "Document":
        if not first.turns:
            identity = _hash_of(first.text)
            return cls(identity, identity)
        opening = next(message for role, message in first.turns if role == "user")
        prompt = "\0".join(message.strip() for _, message in first.turns[:-1])
        return cls(_hash_of(prompt), _hash_of(opening.strip()))


def _hash_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


@dataclass
class HoldOut:
    """Says which text is validation. It decides by hashes, so copies of a document always land in the same split."""

    below: int = 0  # A document is held out if its group hash is below this.
    also: list[int] = field(default_factory=list)  # The documents with these group hashes are held out too.
    pieces: dict[str, Spans] = field(default_factory=dict)  # A long document holds out only these ranges, by its hash.
    greetings: list[int] = field(default_factory=list)  # These openings are too common to group conversations by.
    cuts_between_words: bool = False

    def __post_init__(self) -> None:
        self._also = set(self.also)

    def group_hash(self, document: Document) -> int:
        """Documents with the same group hash land in the same split.

        Conversations that branch from one question share their first replies, so their opening groups them.
        """
        return document.identity if document.opening in self.greetings else document.opening

    def spans(self, text: str, document: Document, offset: int) -> Spans:
        """The held-out ranges of `text`, which starts at `offset` in its document."""
        group = self.group_hash(document)
        if str(group) in self.pieces:
            pieces = self.pieces[str(group)]
            return [(self._cut_at(text, start - offset), self._cut_at(text, end - offset)) for start, end in pieces]
        if group < self.below or group in self._also:
            return [(-offset, len(text))]
        return []

    def _cut_at(self, text: str, position: int) -> int:
        """With `cuts_between_words`, a cut moves forward to the end of its word, if that is near."""
        if self.cuts_between_words and position > 0:
            space = re.search(r"\s", text[position : position + 20])
            if space:
                return position + space.start()
        return position


class Copies:
    """Finds validation text in other text: whole documents, and passages wherever they begin.

    It stores a rolling hash of the validation text at every `stride` characters, and hashes the other text at every
    character. The stride grows with the validation text, so that the memory stays bounded.
    """

    def __init__(self, validation: Iterable[Chunk]) -> None:
        self.stride = 32
        self._powers = _powers_of(_HASH_BASE)
        self._inverse_powers = _powers_of(pow(_HASH_BASE, -1, 2**64))
        self._hash_validation(validation)
        self._build_prefilter()

    def _hash_validation(self, validation: Iterable[Chunk]) -> None:
        """Store the hashes of the validation documents and of their passages, sorted for binary search."""
        documents = array("Q")
        passages = array("Q")
        for chunk in validation:
            if chunk.first:
                documents.append(Document.of(chunk).identity)
            if not chunk.turns:
                passages.frombytes(self._rolling_hashes(chunk.text)[:: self.stride].tobytes())
            if len(passages) > _MOST_PASSAGES:
                passages = passages[::2]
                self.stride *= 2
        self.documents = np.sort(np.frombuffer(documents, np.uint64))
        self.passages = np.sort(np.frombuffer(passages, np.uint64))

    def _build_prefilter(self) -> None:
        """A table says which top bits the stored hashes have. Like a Bloom filter, it saves most binary searches."""
        bits = min(24, len(self.passages).bit_length() + 6)
        self._shift = np.uint64(64 - bits)
        self._has_top_bits = np.zeros(2**bits, bool)
        self._has_top_bits[self.passages >> self._shift] = True

    def _rolling_hashes(self, text: str) -> np.ndarray:
        """The polynomial hash of the passage that starts at each character. Prefix sums give them all at once."""
        if len(text) < _PASSAGE_CHARS:
            return np.zeros(0, np.uint64)
        sums = np.zeros(len(text) + 1, np.uint64)
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.uint64)  # (len(text),)
        np.add.accumulate(code_points * self._inverse_powers[: len(text)], out=sums[1:])
        # Multiplying by a power of the base makes a passage's hash independent of its position.
        return (sums[_PASSAGE_CHARS:] - sums[:-_PASSAGE_CHARS]) * self._powers[_PASSAGE_CHARS - 1 : len(text)]

    def spans(self, text: str, document: Document, offset: int) -> Spans:
        """The ranges of `text` that are copies of validation text."""
        if offset == 0 and _is_among(np.uint64(document.identity), self.documents):
            return [(0, len(text))]
        if len(text) < _PASSAGE_CHARS or not len(self.passages):
            return []

        # Only the positions that pass the prefilter are looked up among the stored hashes.
        hashes = self._rolling_hashes(text[:CHUNK_CHARS])
        candidates = self._has_top_bits.take((hashes >> self._shift).view(np.int64)).nonzero()[0]
        matches = candidates[_is_among(hashes[candidates], self.passages)]

        # A copy may reach one stride beyond a match on either side. Ranges that overlap are merged.
        spans: Spans = []
        for position in matches.tolist():
            start = position - self.stride
            end = position + _PASSAGE_CHARS + self.stride
            if spans and start <= spans[-1][1]:
                start = spans.pop()[0]
            spans.append((start, end))
        return spans


def _powers_of(base: int) -> np.ndarray:  # (CHUNK_CHARS,)
    """base, base**2, base**3 and so on, modulo 2**64."""
    return np.full(CHUNK_CHARS, base, np.uint64).cumprod()


def _is_among(values: np.ndarray | np.uint64, ordered: np.ndarray) -> np.ndarray | np.bool_:
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values, "left")


def divide(chunk: Chunk, spans: Spans) -> Iterator[tuple[bool, Chunk]]:
    """Yields (whether the part lies in a span, part) for a chunk. The text after a cut begins a new document."""
    if not spans:
        yield False, chunk
        return
    cuts = [edge for span in spans for edge in span]
    clamped = [min(max(cut, 0), len(chunk.text)) for cut in cuts]
    edges = [0, *clamped, len(chunk.text)]

    # The parts between the edges lie outside a span and inside one, in turn.
    for index, (start, end) in enumerate(zip(edges, edges[1:], strict=False)):
        if start < end:
            is_in_span = index % 2 == 1
            starts_document = start > 0 or chunk.first or 0 in cuts
            yield is_in_span, chunk._replace(text=chunk.text[start:end], first=starts_document)


@dataclass
class Splitter:
    """Decides whether each part of the input is training text, validation text, or a copy to leave out."""

    hold_out: HoldOut = field(default_factory=HoldOut)
    copies: Copies | None = None  # It finds copies of the validation text, whether that was given or held out.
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

        # For recall_fraction, a long chunk gives its middle, and a short one is chosen whole by its hash.
        length = round(self.recall_fraction * len(chunk.text))
        if length >= _MIN_PIECE_CHARS and not chunk.turns:
            start = (len(chunk.text) - length) // 2
            yield "val", chunk._replace(text=chunk.text[start : start + length], first=True)
        elif document.identity < self.recall_fraction * 2**64:
            yield "val", chunk._replace(first=True)


def with_documents(chunks: Iterable[Chunk], document: Document, offset: int) -> Iterator[tuple[Chunk, Document, int]]:
    """Yields each chunk with its document and its offset in that document.

    The arguments `document` and `offset` matter only if the chunks begin in the middle of a document.
    """
    for chunk in chunks:
        if chunk.first:
            document = Document.of(chunk)
            offset = 0
        yield chunk, document, offset
        offset += len(chunk.text)


def held_out_text(chunks: Iterable[Chunk], hold_out: HoldOut, chars: int) -> Iterator[Chunk]:
    """Yields the held-out parts of the first `chars` characters."""
    for chunk, document, offset in with_documents(chunks, Document(0, 0), 0):
        for use, part in Splitter(hold_out).parts(chunk, document, offset):
            if use == "val":
                yield part
        chars -= len(chunk.text)
        if chars <= 0:
            return


@dataclass
class _DocumentSize:
    document: Document
    domain: str
    can_be_cut: bool  # A conversation cannot.
    chars: int = 0


class Survey:
    """A first pass over the input. It measures the documents, and samples text to train the tokenizer on."""

    def __init__(self, chunks: Iterable[Chunk], sample_chars: int, limit: float, sure_to_use: float, alphabet: bool):
        """It stops after `limit` characters. Only the first `sure_to_use` count toward the sizes of documents."""
        self.alphabet: set[str] = set()
        self.chars = 0
        self.documents = 0
        self.complete = True
        self._domain_chars: Counter[str] = Counter()  # It counts only the characters that are sure to be used.
        self._listed: list[_DocumentSize] = []
        # The sample is a heap of (priority, position in the input, document, offset in the document, text).
        self._sample: list[tuple[int, int, Document, int, str]] = []
        self._sampled_chars = 0

        for chunk in chunks:
            if chunk.first:
                entry = _DocumentSize(Document.of(chunk), chunk.domain, can_be_cut=not chunk.turns)
                offset = 0
                self.documents += 1
            usable_chars = int(min(len(chunk.text), sure_to_use - self.chars))
            if usable_chars > 0:
                self._measure(chunk, entry, usable_chars)
            if alphabet:
                self.alphabet.update(chunk.text)
            self._add_to_sample(chunk, entry.document, offset, sample_chars)

            offset += len(chunk.text)
            self.chars += len(chunk.text)
            if self.chars >= limit:
                self.complete = False
                break

    def _measure(self, chunk: Chunk, entry: _DocumentSize, chars: int) -> None:
        """Add `chars` to the sizes of the chunk's document and of its domain."""
        # The first documents are all listed. A later one is listed only if it is long or its domain is rare.
        is_early = self.documents <= _LISTED
        is_rare = self._domain_chars[chunk.domain] < _RARE_DOMAIN_CHARS
        is_long = chars > CHUNK_CHARS / 2 - 1
        if chunk.first and (is_early or is_rare or is_long):
            self._listed.append(entry)
        entry.chars += chars
        self._domain_chars[chunk.domain] += chars
        check_domain_count(len(self._domain_chars))

    def _add_to_sample(self, chunk: Chunk, document: Document, offset: int, sample_chars: int) -> None:
        """Reservoir sampling: keep about `sample_chars` characters of the chunks that have the highest hashes."""
        chunk_hash = document.identity if chunk.first else _hash_of(chunk.text)
        priority = chunk_hash % 2**32
        heapq.heappush(self._sample, (priority, self.chars, document, offset, chunk.text))
        self._sampled_chars += len(chunk.text)
        # The chunk with the lowest priority is dropped while the others hold enough text.
        while self._sampled_chars - len(self._sample[0][-1]) > sample_chars:
            dropped_text = heapq.heappop(self._sample)[-1]
            self._sampled_chars -= len(dropped_text)

    def hold_out(self, fraction: float | None) -> HoldOut:
        """Hold out about `fraction` of each domain. A short document is held out whole, and a long one gives a part.

        With a given fraction that part is the end, as in nanoGPT. By default it is several pieces from across the
        document, because the end of a book is often a licence or an index.
        """
        takes_pieces = fraction is None
        if fraction is None:
            fraction = max(DEFAULT_FRACTION, min(0.1, _DEFAULT_VAL_CHARS / self.chars))
        greetings = self._common_openings()

        # If every document is listed, the short ones are chosen by their sizes. Otherwise a threshold on the hash does.
        is_all_listed = self.complete and sum(entry.chars for entry in self._listed) == self.chars
        threshold = 0 if is_all_listed else int(fraction * 2**64)

        chosen: list[int] = []
        pieces: dict[str, Spans] = {}
        for domain in self._domain_chars:
            long_sizes, short_sizes = self._sizes_by_group(domain, fraction, greetings)
            pieces |= _choose_parts(long_sizes, fraction, takes_pieces)
            wanted_chars = math.ceil(fraction * short_sizes.total()) if is_all_listed else 0
            groups = _choose_whole_documents(short_sizes, wanted_chars)
            # A domain that would have no validation text gives one group, provided that another remains for training.
            if not groups and not long_sizes and len(short_sizes) > 1:
                groups = [min(short_sizes)]
            chosen += groups
        return HoldOut(threshold, chosen, pieces, greetings, cuts_between_words=takes_pieces)

    def _common_openings(self) -> list[int]:
        """The hashes of openings such as "Hello", with which over a twentieth of the conversations begin."""
        documents = {entry.document for entry in self._listed}
        counts = Counter(document.opening for document in documents)
        max_count = max(2, counts.total() / 20)
        return [opening for opening, count in counts.items() if count > max_count]

    def _sizes_by_group(
        self, domain: str, fraction: float, greetings: list[int]
    ) -> tuple[dict[int, int], Counter[int]]:
        """The sizes of a domain's long documents and of its short ones, in characters, by group hash."""
        domain_chars = self._domain_chars[domain]
        max_short_chars = min(max(2 * fraction * domain_chars, 2 * _MIN_VAL_CHARS), domain_chars / 2)
        group_hash = HoldOut(greetings=greetings).group_hash
        long_sizes: dict[int, int] = {}
        short_sizes: Counter[int] = Counter()
        for entry in self._listed:
            if entry.domain != domain:
                continue
            if entry.can_be_cut and entry.chars > max_short_chars:
                long_sizes[group_hash(entry.document)] = entry.chars
            else:
                short_sizes[group_hash(entry.document)] += entry.chars
        return long_sizes, short_sizes

    def recall_fraction(self) -> float:
        """The share of the training text that serves as validation if nothing is held out."""
        return min(1.0, _RECALL_CHARS / self.chars)

    def training_sample(self, splitter: Splitter) -> list[str]:
        """The sampled text, without the validation text and its copies."""
        texts = []
        for _, _, document, offset, text in sorted(self._sample):
            for use, part in splitter.parts(Chunk(text, True), document, offset):
                if use == "train":
                    texts.append(part.text)
        return texts


def _choose_parts(sizes: dict[int, int], fraction: float, takes_pieces: bool) -> dict[str, Spans]:
    """The ranges to hold out of each long document. `sizes` has their lengths, by group hash."""
    spans: dict[str, Spans] = {}
    wanted_chars = math.ceil(fraction * sum(sizes.values()))
    for group, size in sorted(sizes.items()):
        # A document gives its fraction, or enough for a steady loss. It gives no more than is still wanted, nor all.
        chars = max(math.ceil(fraction * size), min(_MIN_VAL_CHARS, size // 2))
        chars = min(chars, max(2, wanted_chars), size - 1)
        if wanted_chars <= 0:
            spans[str(group)] = []
        elif takes_pieces:
            min_chars = min(_MIN_PIECE_CHARS, size // 10)
            spans[str(group)] = _spread_pieces(max(chars, min_chars), size)
        else:
            spans[str(group)] = [(size - chars, size)]
        wanted_chars -= chars
    return spans


def _choose_whole_documents(sizes: Counter[int], wanted_chars: int) -> list[int]:
    """The hashes of groups that hold about `wanted_chars` characters in all. At least one group is left to train on."""
    groups: list[int] = []
    for group, size in sorted(sizes.items()):
        # A group is taken unless it would move the total further from what is wanted.
        if size <= 2 * wanted_chars and len(groups) < len(sizes) - 1:
            groups.append(group)
            wanted_chars -= size
    return groups


def _spread_pieces(chars: int, size: int) -> Spans:
    """Evenly spaced ranges that hold `chars` characters in all, out of a document of `size` characters."""
    count = max(1, min(_MAX_PIECES, chars // _MIN_PIECE_CHARS))
    length = chars // count
    centres = [(2 * index + 1) * size // (2 * count) for index in range(count)]
    starts = [centre - length // 2 for centre in centres]
    return [(start, start + length) for start in starts]


def check_domain_count(count: int) -> None:
    if count > MAX_DOMAINS:
        raise UserError(
            f"--domain_field has over {MAX_DOMAINS} different values. Name a field with a few, such as a topic."
        )
