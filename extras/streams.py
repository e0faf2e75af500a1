"""Training straight from hf: sources. Unlike shards, a stream has a place, which each process keeps and saves."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from configurator import Values
from parts.batches import Batch, BatchSettings, Corpus, Data
from parts.distributed import World
from parts.documents import Chunk
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.holdout import Document
from parts.scoring import VAL_TOKENS
from parts.shards import Source, Tokens, token_type
from parts.text import Reader, Reading
from parts.tokenizer import Tokenizer

_BLOCK_TOKENS = 2**17  # documents are shuffled within blocks of this size, which a resume can rebuild
_BATCH_CHARS = 2**18  # are encoded at once
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly over 0 to 1, however few are taken


class _Share(NamedTuple):
    """Of a file, the documents whose lot, a number from 0 to 1, lies in this range."""

    file: int
    low: float = 0
    high: float = 1


def _documents(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    return (list(group) for _, group in itertools.groupby(chunks, key=lambda chunk: chunk.bookmark[:2]))


def _encoded(documents: Iterable[list[Chunk]], tokenizer: Tokenizer) -> Iterator[tuple[list[Chunk], np.ndarray]]:
    """Each document with its tokens, the boundary first."""
    documents, dtype = iter(documents), token_type(tokenizer.vocab_size)
    boundary = np.array([] if tokenizer.boundary_id is None else [tokenizer.boundary_id], dtype)
    while True:
        batch, chars = [], 0
        while chars < _BATCH_CHARS and (document := next(documents, None)):
            batch.append(document)
            chars += sum(len(chunk.text) for chunk in document)
        if not batch:
            return
        for document, start in zip(batch, tokenizer.encode_documents([each[0].text for each in batch]), strict=True):
            rest = [tokenizer.encode(chunk.text, starts_document=False) for chunk in document[1:]]
            yield document, np.concatenate([boundary, start, *rest]).astype(dtype)


class _Stream:
    """One process's share of one source, as an endless run of tokens."""

    def __init__(self, name: str, tokenizer: Tokenizer, settings: Values, world: World, commit: str = "") -> None:
        self.name, self.tokenizer, self.world = name, tokenizer, world
        self.seed, self.block_size = settings["seed"], settings["block_size"]
        self.reader = Reader(name, Reading(settings["text_field"]), "train", commit)
        self.commit = self.reader.hub.commit if self.reader.hub else ""
        self.held_out: set[int] = set()

    def hold_out(self, wanted_tokens: int) -> "StreamSource":
        """Every tenth of the first documents is validation. Some of the others stand for the training split."""
        tokens: dict[str, list[np.ndarray]] = {"train": [], "val": []}
        counts, sizes = {"train": 0, "val": 0}, {"train": 0.0, "val": 0.0}
        files = (_encoded(_documents(self.reader.chunks_of_file(file)), self.tokenizer) for file in self.reader.parts)
        for number, (document, ids) in enumerate(itertools.chain.from_iterable(files)):
            if document[0].turns:
                raise UserError(f"{self.name} holds conversations, which are not streamed. Give it to prepare.py.")
            if number % 10 == 0:
                self.held_out.add(Document.of(document[0]).identity)
            split = "val" if Document.of(document[0]).identity in self.held_out else "train"
            if counts[split] <= wanted_tokens:
                tokens[split].append(ids)
                counts[split] += len(ids)
                sizes[split] += sum(len(chunk.text.encode()) for chunk in document)
            if min(counts.values()) > wanted_tokens:
                break
        if counts["train"] <= self.block_size:
            raise UserError(
                f"{self.name} has {counts['train']} tokens of usable training text, and block_size needs "
                f"{self.block_size + 1}. Check its subset and --text_field, or leave it out."
            )
        train = Tokens([np.concatenate(tokens["train"])], self.tokenizer, sizes["train"])
        val = Tokens([np.concatenate(tokens["val"])], self.tokenizer, sizes["val"])
        fingerprint = f"{len(self.reader.parts)} {sum(self.held_out) % 2**64:x}"
        return StreamSource(self.name, "", train, val, fingerprint, stream=self, val_tokens=wanted_tokens)

    def seek(self, place: list[int]) -> None:
        """A place is the epoch, share and document at which a block begins, and an offset into that block."""
        self._blocks = self._read_blocks(*place[:3])
        self._start, self._offset = place[:3], place[3]
        self._block: np.ndarray = np.zeros(0, np.int64)

    @property
    def place(self) -> list[int]:
        return [*self._start, self._offset]

    def row(self, length: int) -> np.ndarray:
        """The next `length` tokens. The last of them also begins the next row."""
        row = np.zeros(0, np.int64)
        while len(row) < length:
            if self._offset >= len(self._block):
                self._offset -= len(self._block)
                self._start, self._block = next(self._blocks)
            part = self._block[self._offset : self._offset + length - len(row)]
            row = np.concatenate([row, part])
            self._offset += len(part)
        self._offset -= 1
        return row

    def _shares(self, epoch: int) -> list[_Share]:
        """The files are shuffled and laid end to end, and each process takes an equal stretch of their bytes."""
        rank, size, count = self.world.rank, self.world.size, len(self.reader.parts)
        files = random.Random(f"{self.seed} {epoch}").sample(range(count), count)
        if count < size:
            return [_Share(file, rank / size, (rank + 1) / size) for file in files]
        if size == 1 or not self.reader.hub:
            return [_Share(file) for file in files]
        sizes = self.reader.hub.file_sizes
        my_start, my_end = sum(sizes) * rank // size, sum(sizes) * (rank + 1) // size
        shares, start = [], 0
        for file in files:
            if start < my_end and my_start < start + sizes[file]:
                shares.append(_Share(file, (my_start - start) / sizes[file], (my_end - start) / sizes[file]))
            start += sizes[file]
        return shares

    def _lot(self, number: int) -> float:
        if len(self.reader.parts) < self.world.size:  # all read every file, and take turns
            return (number % self.world.size + 0.5) / self.world.size
        return number * _GOLDEN_RATIO % 1

    def _read_blocks(self, first_epoch: int, position: int, start: int) -> Iterator[tuple[list[int], np.ndarray]]:
        for epoch in itertools.count(first_epoch):
            if epoch > first_epoch and epoch.bit_count() == 1:  # ever more seldom, for a source that is tiny
                note(f"{self.name} has run out and starts again: this is pass {epoch + 1} over it")
            found = bool(position or start)
            for index, share in list(enumerate(self._shares(epoch)))[position:]:
                for block_start, documents in self._blocks_of(share, start):
                    random.Random(f"{self.seed} {epoch} {index} {block_start}").shuffle(documents)
                    yield [epoch, index, block_start], np.concatenate(documents)
                    found = True
                start = 0
            if not found:
                world = self.world
                raise UserError(f"{self.name} has no usable text for process {world.rank} of {world.size}. Use fewer.")
            position = 0

    def _blocks_of(self, share: _Share, start: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each block's documents, with the number of the document from which reading gives it again."""
        documents = _documents(self.reader.chunks_of_file(share.file, start))
        mine = (each for each in documents if share.low <= self._lot(each[0].bookmark[1]) < share.high)
        for_training = (each for each in mine if Document.of(each[0]).identity not in self.held_out)
        block, block_tokens = [], 0
        for document, ids in _encoded(for_training, self.tokenizer):
            block.append(ids)
            block_tokens += len(ids)
            if block_tokens >= _BLOCK_TOKENS:
                yield start, block
                block, block_tokens, start = [], 0, document[0].bookmark[1] + 1
        if block:
            yield start, block


@dataclass(kw_only=True)
class StreamSource(Source):
    """Its `train` is only a sample."""

    stream: _Stream
    val_tokens: int


class StreamedCorpus(Corpus):
    is_streamed = True

    def data_loader(self, cfg: BatchSettings, saved: Checkpoint | None) -> Data:
        return StreamedData(self, cfg, saved)


def open_streams(
    names: list[str], tokenizer: Tokenizer | None, settings: Values, world: World, saved: Checkpoint | None
) -> StreamedCorpus:
    if prepared := [name for name in names if not name.startswith("hf:")]:
        raise UserError(f"a blend is all streams or all prepared datasets, and {prepared[0]} is no hf: stream.")
    if settings["epochs"] or settings["stride"]:
        raise UserError("a stream has no known length, so it takes neither epochs nor stride. Use --max_iters.")
    if not tokenizer:
        raise UserError("streams need a --tokenizer: a .model file, a dataset, a run or a Hugging Face name.")

    # A resumed run keeps its validation text, and the commit of each dataset.
    stored = saved["data"] if saved else {}
    if settings["eval_iters"] is None:
        val_tokens = VAL_TOKENS // len(names)
    else:
        val_tokens = settings["eval_iters"] * settings["batch_size"] * settings["block_size"] // len(names) or 100_000
    val_tokens = stored.get("val_tokens", max(val_tokens, settings["block_size"] + 1))
    sources: list[Source] = []
    for name in names:
        stream = _Stream(name, tokenizer, settings, world, stored.get("commits", {}).get(name, ""))
        commit = world.gather(stream.commit)[0]
        if commit != stream.commit:  # The dataset was updated while the ranks were starting.
            stream = _Stream(name, tokenizer, settings, world, commit)
        sources.append(stream.hold_out(val_tokens))
    return StreamedCorpus(tokenizer, sources, world)


class StreamedData(Data):
    def __init__(self, corpus: Corpus, cfg: BatchSettings, saved: Checkpoint | None) -> None:
        super().__init__(corpus, cfg)
        sources, world = corpus.sources, corpus.world
        streamed = [source for source in sources if isinstance(source, StreamSource)]
        self.streams, self.val_tokens = [source.stream for source in streamed], streamed[0].val_tokens
        stored = saved["data"] if saved else {}
        everyone = stored.get("places") or [[[0, 0, 0, 0]] * len(sources)] * world.size
        if len(everyone) != world.size:
            note(
                f"the streams were shared by {len(everyone)} processes and now by {world.size}: each source begins "
                "a new pass, with its files in a new order, so some documents may be seen again"
            )
            fresh = [[max(place[0] for place in column) + 1, 0, 0, 0] for column in zip(*everyone, strict=True)]
            everyone = [fresh] * world.size
        for stream, place in zip(self.streams, everyone[world.rank], strict=False):
            stream.seek(place)
        self.places = {saved["step"] if saved else 0: everyone[world.rank]}  # by step, since reading runs ahead

    def rank_offset(self, step: int) -> int:
        """A process reads only its own share of a source, so all must take turns at each source's rows.

        Turning by one at each step could fall in with the period of the weights. The golden ratio has none.
        """
        return int(step * _GOLDEN_RATIO % 1 * self.world.size)

    def draw(self, source: int, first: int, end: int, is_mine: np.ndarray) -> np.ndarray:
        return np.stack([self.streams[source].row(self.cfg.block_size + 1) for _ in range(is_mine.sum())])

    def read_step(self, step: int) -> list[Batch]:
        batches = super().read_step(step)
        self.places[step + 1] = [stream.place for stream in self.streams]
        self.places.pop(step - 100, None)
        return batches

    def describe(self) -> list[str]:
        lines = []
        for stream, share in zip(self.streams, self.mixture.shares, strict=True):
            version = f" at commit {stream.commit}" if stream.commit else ""
            lines.append(f"{stream.name}: streamed{version}, {share:.0%} of the tokens")
        return lines

    def state(self, step: int) -> dict[str, object]:
        return super().state(step) | {
            "val_tokens": self.val_tokens,
            "commits": {stream.name: stream.commit for stream in self.streams},
            "places": self.world.gather(self.places[step]),
        }
