"""Training straight from hf: sources. Unlike shards, a stream has a place, which each process keeps and saves."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from parts.data.batches import Batch, Data
from parts.data.encoding import encode_chunk
from parts.data.shards import Source, Tokens
from parts.data.tokenizer_sources import existing_tokenizer
from parts.errors import UserError, note
from parts.processes import World
from parts.text.documents import Chunk, content_hash
from parts.text.reading import Reader, Reading
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer

_BLOCK_TOKENS = 2**17  # documents are shuffled within blocks of this size, which a resume can rebuild


def _documents(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    return (list(group) for _, group in itertools.groupby(chunks, key=lambda chunk: chunk.bookmark[:2]))


def _encode(document: list[Chunk], tokenizer: Tokenizer) -> np.ndarray:
    return np.concatenate([encode_chunk(tokenizer, chunk.text, chunk.first) for chunk in document])


class _Stream:
    """One process's share of one source, as an endless run of tokens."""

    def __init__(self, name: str, tokenizer: Tokenizer, cfg: Any, world: World) -> None:
        self.name, self.tokenizer, self.cfg, self.world = name, tokenizer, cfg, world
        self.reader = Reader(name, Reading(cfg.text_field))
        self.held_out: set[int] = set()

    def hold_out(self, wanted_tokens: int) -> Source:
        """Every tenth of the first documents is validation. Some of the others stand for the training split."""
        tokens: dict[str, list[np.ndarray]] = {"train": [], "val": []}
        counts, sizes = {"train": 0, "val": 0}, {"train": 0.0, "val": 0.0}
        for number, document in enumerate(_documents(self.reader.chunks())):
            if number % 10 == 0:
                self.held_out.add(content_hash(document[0].text))
            split = "val" if content_hash(document[0].text) in self.held_out else "train"
            if counts[split] <= wanted_tokens:
                tokens[split].append(_encode(document, self.tokenizer))
                counts[split] += len(tokens[split][-1])
                sizes[split] += sum(len(chunk.text.encode()) for chunk in document)
            if min(counts.values()) > wanted_tokens:
                break
        if counts["train"] <= self.cfg.block_size:
            raise UserError(
                f"{self.name} has {counts['train']} tokens of usable training text, and block_size needs "
                f"{self.cfg.block_size + 1}. Check its subset and --text_field, or leave it out."
            )
        train, val = (Tokens([np.concatenate(tokens[split])], self.tokenizer) for split in ("train", "val"))
        return Source(self.name, "", train, val, sizes, f"{self.reader.file_count} {sum(self.held_out) % 2**64:x}")

    def seek(self, place: list[int]) -> None:
        """A place is the epoch, file and document at which a block begins, and an offset into that block."""
        self._blocks = self._read_blocks(*place[:3])
        self._start, self._block, self._offset = place[:3], np.zeros(0, np.uint16), place[3]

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
            row, self._offset = np.concatenate([row, part]), self._offset + len(part)
        self._offset -= 1
        return row

    def _read_blocks(self, first_epoch: int, position: int, start: int) -> Iterator[tuple[list[int], np.ndarray]]:
        rank, size, count = self.world.rank, self.world.size, self.reader.file_count
        by_file = count >= size  # otherwise all read the same files, and take turns with the documents
        for epoch in itertools.count(first_epoch):
            files = random.Random(f"{self.cfg.seed} {epoch}").sample(range(count), count)
            files, found = files[rank::size] if by_file else files, bool(position or start)
            for index in range(position, len(files)):
                block, block_tokens = [], 0
                for document in itertools.chain(_documents(self.reader.chunks_of_file(files[index], start)), [[]]):
                    number = document[0].bookmark[1] if document else 0
                    is_mine = document and (by_file or number % size == rank)
                    if is_mine and content_hash(document[0].text) not in self.held_out:
                        block.append(_encode(document, self.tokenizer))
                        block_tokens += len(block[-1])
                    if block and (block_tokens >= _BLOCK_TOKENS or not document):
                        random.Random(f"{self.cfg.seed} {epoch} {index} {start}").shuffle(block)
                        yield [epoch, index, start], np.concatenate(block)
                        block, block_tokens, start, found = [], 0, number + 1, True
                start = 0
            if not found:
                raise UserError(f"{self.name} has no usable text for process {rank} of {size}. Use fewer.")
            position = 0


class StreamedData(Data):
    def __init__(self, names: list[str], cfg: Any, world: World, saved: dict[str, Any] | None) -> None:
        if prepared := [name for name in names if not name.startswith("hf:")]:
            raise UserError(f"a blend is all streams or all prepared datasets, and {prepared[0]} is no hf: stream.")
        if cfg.epochs or cfg.stride:
            raise UserError("a stream has no known length, so it takes neither epochs nor stride. Use --max_iters.")
        if saved and saved["settings"]["tokenizer"] == cfg.tokenizer:
            tokenizer = load_tokenizer(**saved["tokenizer"])
        elif cfg.tokenizer or cfg.init_from != "scratch":
            tokenizer = existing_tokenizer(cfg.tokenizer or cfg.init_from)
        else:
            raise UserError("streams need a --tokenizer: a .model file, a dataset, a run or a Hugging Face name.")
        stored = saved["data"] if saved else {}
        wanted = cfg.eval_iters * cfg.batch_size * cfg.block_size // len(names) or 100_000
        self.val_tokens = stored.get("val_tokens", max(wanted, cfg.block_size + 1))
        self.streams = [_Stream(name, tokenizer, cfg, world) for name in names]
        super().__init__(tokenizer, [stream.hold_out(self.val_tokens) for stream in self.streams], cfg, world)

        everyone = stored.get("places") or [[[0, 0, 0, 0]] * len(names)] * world.size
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

    def draw(self, source: int, first: int, end: int, mine: np.ndarray) -> np.ndarray:
        return np.stack([self.streams[source].row(self.cfg.block_size + 1) for _ in range(mine.sum())])

    def micro_batches(self, step: int) -> list[Batch]:
        batches = super().micro_batches(step)
        self.places[step + 1] = [stream.place for stream in self.streams]
        self.places.pop(step - 100, None)
        return batches

    def describe(self) -> list[str]:
        shares = zip(self.sources, self.mixture.overall_shares(), strict=True)
        return [f"{source.name}: streamed, {share:.0%} of the tokens" for source, share in shares]

    def advice(self) -> list[str]:
        return []  # a stream's length is not known

    def state(self, step: int) -> dict[str, Any]:
        return super().state(step) | {"val_tokens": self.val_tokens, "places": self.world.gather(self.places[step])}
