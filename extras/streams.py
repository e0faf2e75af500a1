"""Training straight from hf: sources. Unlike shards, a stream has a read position, which each rank keeps and saves."""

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

_BLOCK_TOKENS = 2**17  # Documents are shuffled within blocks of this size. A resume rebuilds the current block.
_BATCH_CHARS = 2**18  # This much text is tokenized at once.
_GOLDEN_RATIO = 0.6180339887498949  # Its multiples, modulo 1, spread evenly, however few are taken.


class _FileSlice(NamedTuple):
    """The documents of a file whose key, a number from 0 to 1, lies in [low, high). See _Stream._document_key."""

    file: int
    low: float = 0
    high: float = 1


def _documents(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Groups chunks by their document."""
    return (list(group) for _, group in itertools.groupby(chunks, key=lambda chunk: chunk.bookmark[:2]))


def _encoded(documents: Iterable[list[Chunk]], tokenizer: Tokenizer) -> Iterator[tuple[list[Chunk], np.ndarray]]:
    """Yields each document with its tokens, which start with the boundary token."""
    documents = iter(documents)
    dtype = token_type(tokenizer.vocab_size)
    boundary = np.array([] if tokenizer.boundary_id is None else [tokenizer.boundary_id], dtype)
    while True:
        # Collect a batch of documents.
        batch = []
        chars = 0
        while chars < _BATCH_CHARS:
            document = next(documents, None)
            if not document:
                break
            batch.append(document)
            chars += sum(len(chunk.text) for chunk in document)
        if not batch:
            return

        # The first chunks are tokenized in one call. Only a long document has further chunks.
        first_chunks = tokenizer.encode_documents([document[0].text for document in batch])
        for document, first_ids in zip(batch, first_chunks, strict=True):
            rest = [tokenizer.encode(chunk.text, starts_document=False) for chunk in document[1:]]
            yield document, np.concatenate([boundary, first_ids, *rest]).astype(dtype)


class _Stream:
    """One rank's share of one source, as an endless sequence of tokens."""

    def __init__(self, name: str, tokenizer: Tokenizer, settings: Values, world: World, commit: str = "") -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.world = world
        self.seed = settings["seed"]
        self.block_size = settings["block_size"]
        self.reader = Reader(name, Reading(settings["text_field"]), "train", commit)
        self.commit = self.reader.hub.commit if self.reader.hub else ""
        self.held_out: set[int] = set()

    def hold_out(self, wanted_tokens: int) -> "StreamSource":
        """Holds out every tenth of the first documents for validation. The others are a sample of the training text."""
        tokens: dict[str, list[np.ndarray]] = {"train": [], "val": []}
        counts = {"train": 0, "val": 0}  # in tokens
        sizes = {"train": 0.0, "val": 0.0}  # in bytes

        # Read until both splits have enough tokens. A copy of a held-out document is held out too.
        files = (_encoded(_documents(self.reader.chunks_of_file(file)), self.tokenizer) for file in self.reader.parts)
        for number, (document, ids) in enumerate(itertools.chain.from_iterable(files)):
            if document[0].turns:
                raise UserError(f"{self.name} holds conversations, which are not streamed. Give it to prepare.py.")
            identity = Document.of(document[0]).identity
            if number % 10 == 0:
                self.held_out.add(identity)
            split = "val" if identity in self.held_out else "train"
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
        """Moves to [epoch, file slice, document, offset]. The first three locate a block, and the offset is in it."""
        self._blocks = self._read_blocks(*place[:3])
        self._block_start = place[:3]
        self._offset = place[3]
        self._block: np.ndarray = np.zeros(0, np.int64)

    @property
    def place(self) -> list[int]:
        return [*self._block_start, self._offset]

    def row(self, length: int) -> np.ndarray:
        """The next `length` tokens. The last of them also begins the next row."""
        row = np.zeros(0, np.int64)
        while len(row) < length:
            if self._offset >= len(self._block):
                self._offset -= len(self._block)
                self._block_start, self._block = next(self._blocks)
            part = self._block[self._offset : self._offset + length - len(row)]
            row = np.concatenate([row, part])
            self._offset += len(part)
        self._offset -= 1
        return row

    def _file_slices(self, epoch: int) -> list[_FileSlice]:
        """What this rank reads in an epoch, in order. All ranks shuffle the files in the same way."""
        rank = self.world.rank
        world_size = self.world.size
        file_count = len(self.reader.parts)
        files = random.Random(f"{self.seed} {epoch}").sample(range(file_count), file_count)

        # With fewer files than ranks, each rank reads a part of every file.
        if file_count < world_size:
            return [_FileSlice(file, rank / world_size, (rank + 1) / world_size) for file in files]
        if world_size == 1 or not self.reader.hub:
            return [_FileSlice(file) for file in files]

        # Otherwise the files are laid end to end, and each rank takes an equal range of their bytes.
        sizes = self.reader.hub.file_sizes
        rank_start = sum(sizes) * rank // world_size
        rank_end = sum(sizes) * (rank + 1) // world_size
        slices = []
        file_start = 0
        for file in files:
            file_end = file_start + sizes[file]
            if file_start < rank_end and rank_start < file_end:
                low = (rank_start - file_start) / sizes[file]
                high = (rank_end - file_start) / sizes[file]
                slices.append(_FileSlice(file, low, high))
            file_start = file_end
        return slices

    def _document_key(self, number: int) -> float:
        """Maps a document's number in its file to [0, 1), which decides the rank that gets the document."""
        if len(self.reader.parts) < self.world.size:  # All ranks read every file, and take its documents in turn.
            return (number % self.world.size + 0.5) / self.world.size
        return number * _GOLDEN_RATIO % 1

    def _read_blocks(self, first_epoch: int, first_slice: int, start: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields ([epoch, file slice, document], tokens) for each shuffled block, from document `start` on."""
        for epoch in itertools.count(first_epoch):
            # The note appears only at powers of two, so that a tiny source does not flood the log.
            if epoch > first_epoch and epoch.bit_count() == 1:
                note(f"{self.name} has run out and starts again: this is pass {epoch + 1} over it")

            found_text = bool(first_slice or start)  # An epoch that is resumed midway has had text already.
            slices = self._file_slices(epoch)
            for index in range(first_slice, len(slices)):
                for block_start, documents in self._blocks_of(slices[index], start):
                    random.Random(f"{self.seed} {epoch} {index} {block_start}").shuffle(documents)
                    yield [epoch, index, block_start], np.concatenate(documents)
                    found_text = True
                start = 0
            if not found_text:
                raise UserError(
                    f"{self.name} has no usable text for process {self.world.rank} of {self.world.size}. "
                    "Use fewer processes."
                )
            first_slice = 0

    def _blocks_of(self, part: _FileSlice, start: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yields (start, tokens of each document) for each block. Reading from that `start` rebuilds the block."""
        # Keep the documents that belong to this rank and are not held out.
        documents = _documents(self.reader.chunks_of_file(part.file, start))
        in_slice = (each for each in documents if part.low <= self._document_key(each[0].bookmark[1]) < part.high)
        for_training = (each for each in in_slice if Document.of(each[0]).identity not in self.held_out)

        block = []
        block_tokens = 0
        for document, ids in _encoded(for_training, self.tokenizer):
            block.append(ids)
            block_tokens += len(ids)
            if block_tokens >= _BLOCK_TOKENS:
                yield start, block
                block = []
                block_tokens = 0
                start = document[0].bookmark[1] + 1
        if block:
            yield start, block


@dataclass(kw_only=True)
class StreamSource(Source):
    """A streamed source. Its `train` is only a sample of the training text."""

    stream: _Stream
    val_tokens: int


class StreamedCorpus(Corpus):
    is_streamed = True

    def data_loader(self, cfg: BatchSettings, saved: Checkpoint | None) -> Data:
        return StreamedData(self, cfg, saved)


def open_streams(
    names: list[str], tokenizer: Tokenizer | None, settings: Values, world: World, saved: Checkpoint | None
) -> StreamedCorpus:
    prepared = [name for name in names if not name.startswith("hf:")]
    if prepared:
        raise UserError(f"a blend is all streams or all prepared datasets, and {prepared[0]} is not an hf: stream.")
    if settings["epochs"] or settings["stride"]:
        raise UserError("a stream has no known length, so it takes neither epochs nor stride. Use --max_iters.")
    if not tokenizer:
        raise UserError("streams need a --tokenizer: a .model file, a dataset, a run or a Hugging Face name.")

    # Choose how many tokens each source holds out. A resumed run keeps its validation text.
    stored = saved["data"] if saved else {}
    if settings["eval_iters"] is None:
        val_tokens = VAL_TOKENS // len(names)
    else:
        val_tokens = settings["eval_iters"] * settings["batch_size"] * settings["block_size"] // len(names)
        if val_tokens == 0:
            val_tokens = 100_000
    val_tokens = stored.get("val_tokens", max(val_tokens, settings["block_size"] + 1))

    # All ranks open each dataset at the commit that rank 0 found. A resumed run keeps its commits.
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
        world = corpus.world
        streamed = [source for source in corpus.sources if isinstance(source, StreamSource)]
        self.streams = [source.stream for source in streamed]
        self.val_tokens = streamed[0].val_tokens

        # Each rank has a position in each stream, so `places` is (ranks, sources, 4). See _Stream.seek.
        stored = saved["data"] if saved else {}
        places = stored.get("places")
        if not places:
            beginning = [[0, 0, 0, 0]] * len(corpus.sources)
            places = [beginning] * world.size

        # Saved positions do not fit another number of ranks, so each source then moves on to a new epoch.
        if len(places) != world.size:
            note(
                f"the streams were shared by {len(places)} processes and now by {world.size}: each source begins "
                "a new pass, with its files in a new order, so some documents may be seen again"
            )
            next_epochs = []
            for source_places in zip(*places, strict=True):
                latest_epoch = max(place[0] for place in source_places)
                next_epochs.append([latest_epoch + 1, 0, 0, 0])
            places = [next_epochs] * world.size

        for stream, place in zip(self.streams, places[world.rank], strict=False):
            stream.seek(place)
        # The positions are kept by step, because prefetching reads ahead of the step that gets saved.
        first_step = saved["step"] if saved else 0
        self.places = {first_step: places[world.rank]}

    def rank_offset(self, step: int) -> int:
        """A rank reads only its own share of a source, so all ranks must take turns at each source's rows.

        An offset that grows by one at each step could line up with the period of the weights. Multiples of the golden
        ratio have no period.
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
