"""A first look at a corpus: how to hold out validation text, and a sample for training the tokenizer."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from parts.errors import UserError
from parts.text.documents import Chunk

_FEW_DOCUMENTS = 20
_MAX_DOMAINS = 100


@dataclass
class HoldOut:
    """Which text is validation. Equal documents have equal hashes, so they always fall on the same side."""

    below: int = 0  # documents whose hash is below this
    also: list[int] = field(default_factory=list)  # and those with these hashes
    tail: list[int] = field(default_factory=lambda: [0, 0])  # or this range of the corpus's characters

    def takes(self, document_hash: int) -> bool:
        return document_hash < self.below or document_hash in self.also

    def cut(self, chunk: Chunk, offset: int) -> Iterator[tuple[str, Chunk]]:
        """The parts of the chunk at `offset`, each with its split. Text after a cut begins a new document."""
        if not any(self.tail):
            yield "train", chunk
            return
        start, end = (min(max(edge - offset, 0), len(chunk.text)) for edge in self.tail)
        for split, low, high in (("train", 0, start), ("val", start, end), ("train", end, len(chunk.text))):
            if low < high:
                first = (chunk.first and low == 0) or offset + low in self.tail
                yield split, chunk._replace(text=chunk.text[low:high], first=first)


class Survey:
    def __init__(self, sample_chars: int, wants_alphabet: bool) -> None:
        self.sample_chars, self.wants_alphabet = sample_chars, wants_alphabet
        self.alphabet: set[str] = set()
        self.chars = self.documents = 0
        self.complete = False
        self._sample: list[tuple[int, int, int, str]] = []  # a heap of (lottery number, offset, document hash, text)

    def read(self, chunks: Iterable[Chunk], val_fraction: float, limit: float, sure_to_use: float) -> HoldOut:
        """Look at `limit` characters at most, and find some validation text within the first `sure_to_use`."""
        sizes: dict[int, int] = {}  # of the first distinct documents
        lowest: dict[str, list[int]] = {}  # each domain's two lowest hashes
        document = sampled = 0
        can_be_cut = True
        for chunk in chunks:
            digest = chunk.identity()
            if chunk.first:
                document, can_be_cut = digest, not chunk.turns
                self.documents += 1
            if self.chars < sure_to_use:
                lowest[chunk.domain] = sorted({*lowest.get(chunk.domain, ()), document})[:2]
                if len(sizes) < 10_000:
                    sizes[document] = sizes.get(document, 0) + len(chunk.text)
            check_domain_count(len(lowest))
            if self.wants_alphabet:
                self.alphabet.update(chunk.text)
            heapq.heappush(self._sample, (digest % 2**32, self.chars, document, chunk.text))
            sampled += len(chunk.text)
            self.chars += len(chunk.text)
            while sampled - len(self._sample[0][3]) > self.sample_chars:
                sampled -= len(heapq.heappop(self._sample)[3])
            if self.chars >= limit:
                break
        else:
            self.complete = True
        if not self.chars:
            raise UserError("the input holds no text: all its documents are blank or were skipped.")
        if not val_fraction:
            return HoldOut()
        # Every domain with a document to spare gives at least one.
        by_hash = HoldOut(int(val_fraction * 2**64), [pair[0] for pair in lowest.values() if len(pair) == 2])
        share = sum(size for digest, size in sizes.items() if by_hash.takes(digest)) / sum(sizes.values())
        has_enough_documents = len(sizes) >= _FEW_DOCUMENTS and share < min(1, max(0.25, 2 * val_fraction))
        if has_enough_documents or len(lowest) > 1 or not can_be_cut:
            return by_hash
        end = int(min(self.chars, sure_to_use))
        return HoldOut(tail=[max(1, end - max(2, math.ceil(end * val_fraction))), end])

    def training_sample(self, hold_out: HoldOut, excluded: set[int]) -> list[str]:
        sample = []
        for _, offset, document, text in sorted(self._sample):
            if not hold_out.takes(document) and document not in excluded:
                sample += [part.text for split, part in hold_out.cut(Chunk(text, True), offset) if split == "train"]
        return sample


def check_domain_count(count: int) -> None:
    if count > _MAX_DOMAINS:
        raise UserError(
            f"--domain_field has over {_MAX_DOMAINS} different values. Name a field with a few, such as a topic."
        )
