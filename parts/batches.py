"""The data loader. The rows of step N follow from the seed, N and the data, so it has no state to save."""

import hashlib
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch

from model import IGNORE
from parts.distributed import World
from parts.errors import UserError
from parts.files import Checkpoint
from parts.mixture import Mixture
from parts.shards import GOLDEN_RATIO, Source, Tokens, unscored
from parts.tokenizer import Tokenizer

_SHUFFLE_BLOCK = 4096  # An epoch's order is computed in blocks of this many rows.
_PREFETCHED_STEPS = 4


class BatchSettings(Protocol):
    """The settings of train.py that the batches depend on."""

    dataset: dict | str
    curriculum: list
    block_size: int
    stride: int
    shift_windows: bool
    batch_size: int
    gradient_accumulation_steps: int
    max_iters: int
    seed: int


class Batch(NamedTuple):
    tokens: torch.Tensor  # (B, T)
    targets: torch.Tensor  # (B, T) the tokens, shifted by one
    sources: torch.Tensor  # (B,)

    @classmethod
    def of(cls, windows: np.ndarray, sources: np.ndarray, pin: bool = False) -> "Batch":
        """From `windows` (B, T + 1), in which an id that must not be scored is negative."""
        tokens = np.where(windows < 0, unscored(windows), windows)[:, :-1].copy()
        targets = np.where(windows < 0, IGNORE, windows)[:, 1:].copy()
        tensors = [torch.from_numpy(array) for array in (tokens, targets, sources.copy())]
        if pin:
            tensors = [tensor.pin_memory() for tensor in tensors]
        return cls(*tensors)

    @classmethod
    def without_targets(cls, length: int) -> "Batch":
        """One row of padding, for a rank that has no rows left but must take part in a pass."""
        return cls.of(np.full((1, length + 1), IGNORE), np.zeros(1, np.int64))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


@lru_cache(512)
def _shuffled(size: int, key: str, block: int) -> np.ndarray:
    """One block of a random permutation of range(size). A Feistel cipher computes it without storing the rest."""
    side = math.isqrt(size - 1) + 1
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    values = np.arange(block * _SHUFFLE_BLOCK, min((block + 1) * _SHUFFLE_BLOCK, size), dtype=np.uint64)
    # The cipher permutes side * side numbers. A result of `size` or more is enciphered again until it is in range.
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = np.divmod(values[outside], np.uint64(side))
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, (left + (mixed >> np.uint64(32))) % np.uint64(side)
        values[outside] = left * np.uint64(side) + right
        outside = values >= size
    return values.astype(np.int64)


def count_windows(tokens: Tokens, block_size: int, stride: int) -> int:
    """The number of rows in one epoch over a training split."""
    targets = tokens.in_windows(block_size, packed=True).targets
    return max(0, (targets - block_size) // (stride or block_size) + 1)


@dataclass
class Corpus:
    """The opened datasets of a run, before the batch size and the context length are known."""

    tokenizer: Tokenizer
    sources: list[Source]
    world: World
    is_streamed = False  # If so, each source's `train` is only a sample of an endless text.

    def data_loader(self, cfg: BatchSettings, saved: Checkpoint | None) -> "Data":
        return Data(self, cfg)


class Data:
    """Gives one rank its micro-batches. To change which rows are trained on, edit `draw`."""

    def __init__(self, corpus: Corpus, cfg: BatchSettings) -> None:
        self.tokenizer = corpus.tokenizer
        self.sources = corpus.sources
        self.world = corpus.world
        self.cfg = cfg
        self.rows_per_step = cfg.batch_size * cfg.gradient_accumulation_steps
        self.tokens_per_step = self.rows_per_step * cfg.block_size
        self.rows_per_rank = math.ceil(self.rows_per_step / self.world.size)
        # memory.fit_micro_batches may change these two.
        self.micro_batch_rows = cfg.batch_size
        self.eval_batch_rows = cfg.batch_size

        # Each of these lists has an entry for each source.
        self.train = [source.train.in_windows(cfg.block_size, packed=True) for source in self.sources]
        self.val = [source.val.in_windows(cfg.block_size, packed=False) for source in self.sources]
        self.windows = [count_windows(source.train, cfg.block_size, cfg.stride) for source in self.sources]
        self.holds_conversations = any(tokens.holds_conversations for tokens in self.train)
        self.mixture = Mixture(cfg.dataset, cfg.curriculum, self.sources, self.windows)
        self._refuse_unusable()

        self.error: Exception | None = None  # A failed read waits here, so that the run can save before it stops.
        self.seconds_waited = 0.0  # for batches that the prefetching thread had not read in time
        self._reader = ThreadPoolExecutor(1, initializer=self.world.select_device)
        self._prefetched: dict[int, Future[list[Batch]]] = {}

    def _refuse_unusable(self) -> None:
        if self.holds_conversations and self.cfg.stride not in (0, self.cfg.block_size):
            raise UserError("rows of conversations cannot overlap. Leave out --stride.")
        for source, windows, share in zip(self.sources, self.windows, self.mixture.shares, strict=True):
            if share and not windows:
                raise UserError(
                    f"{source.name} has {source.train.targets:,} training tokens, and one row needs at least "
                    f"{self.cfg.block_size + 1}. Add text, lower --block_size, or give it no weight."
                )
        if not any(share and tokens.targets for tokens, share in zip(self.val, self.mixture.shares, strict=True)):
            raise UserError("no source with a weight has validation text. Prepare it with a larger --val_fraction.")

    def batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches for `step`, on its device. A thread prefetches the next steps."""
        started = time.monotonic()
        self._prefetched = {
            ahead: self._prefetched.get(ahead) or self._reader.submit(self.read_step, ahead)
            for ahead in range(step, step + _PREFETCHED_STEPS)
        }
        batches = self._prefetched[step].result()
        # Find out now whether the next step can be read, while the ranks can still agree to stop after this one.
        if step + 1 < self.cfg.max_iters:
            error = self._prefetched[step + 1].exception()
            if isinstance(error, UserError | OSError):
                self.error = error
        self.seconds_waited += time.monotonic() - started
        return [batch.to(self.world.device) for batch in batches]

    def loss_weights(self, batches: list[Batch]) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight of each micro-batch's mean loss, and the number of targets that all ranks have in this step."""
        counts = torch.stack([(batch.targets != IGNORE).sum() for batch in batches])
        total = self.world.sum(counts.sum())
        # DDP divides the gradients by the number of ranks, so that factor is put back.
        return counts / total.clamp(min=1) * self.world.size, total

    def read_step(self, step: int) -> list[Batch]:
        """The ranks take the step's rows in turn, so any number of ranks trains on the same rows."""
        before = self.rows_before(step)
        after = self.rows_before(step + 1)
        sources = np.repeat(np.arange(len(before)), np.subtract(after, before))  # (rows_per_step,)
        is_mine = (np.arange(self.rows_per_step) + self.rank_offset(step)) % self.world.size == self.world.rank
        my_sources = sources[is_mine]
        drawn = [self.draw(i, before[i], after[i], is_mine[sources == i]) for i in sorted(set(my_sources.tolist()))]
        rows = np.concatenate(drawn) if drawn else np.zeros(0)

        # Every rank must make the same number of passes, so one that runs out of rows gets padding.
        batches = []
        for start in range(0, self.rows_per_rank, self.micro_batch_rows):
            end = start + self.micro_batch_rows
            if start < len(rows):
                batches.append(Batch.of(rows[start:end], my_sources[start:end], pin=self.world.device.type == "cuda"))
            else:
                batches.append(Batch.without_targets(self.cfg.block_size))
        return batches

    def rank_offset(self, step: int) -> int:
        """Shifts which rank gets which row. Only streams need that, since any rank can read any row of a shard."""
        return 0

    def rows_before(self, step: int) -> list[int]:
        """How many rows each source has given before `step`."""
        return self.mixture.rows_before(step, self.cfg.max_iters, self.rows_per_step)

    def draw(self, source: int, first: int, end: int, is_mine: np.ndarray) -> np.ndarray:
        """This rank's part of a source's rows number `first` to `end`, as (rows, block_size + 1) token ids."""
        rows_per_epoch = self.windows[source]
        stride = self.cfg.stride or self.cfg.block_size
        starts = []
        while first < end:
            # Each epoch visits every row once, in an order of its own.
            epoch, index = divmod(first, rows_per_epoch)
            order = _shuffled(rows_per_epoch, f"{self.cfg.seed} {source} {epoch}", index // _SHUFFLE_BLOCK)
            rows = order[index % _SHUFFLE_BLOCK :][: end - first]
            shift = 0
            if self.cfg.shift_windows and not self.train[source].holds_conversations:
                shift = int(epoch * GOLDEN_RATIO % 1 * stride)
            starts.append(rows * stride + shift)
            first += len(rows)
        return self.train[source].read(np.concatenate(starts)[is_mine], self.cfg.block_size + 1)

    def example(self, rows: int) -> Batch:
        """A batch for checks and warm-ups: copies of the first training row."""
        return Batch(*(tensor.repeat_interleave(rows, 0) for tensor in self._first_row)).to(self.world.device)

    @cached_property
    def _first_row(self) -> Batch:
        """It is read only once, so that a run whose data has gone can still check its weights and save them."""
        source = int(np.argmax(self.windows))
        window = self.train[source].read(np.zeros(1, np.int64), self.cfg.block_size + 1)
        return Batch.of(window, np.full(1, source))

    def describe(self) -> list[str]:
        """A line for each source: its size, and how many epochs the run makes over it."""
        rows = self.rows_before(self.cfg.max_iters)
        lines = []
        for source, tokens, count, windows in zip(self.sources, self.train, rows, self.windows, strict=True):
            lines.append(f"{source.name}: {tokens.describe()}, {count / max(1, windows):.3g} epochs")
        return lines

    def state(self, step: int) -> dict[str, object]:
        """What a checkpoint stores, so that a resume can tell whether the data is the same."""
        fingerprints = [source.fingerprint for source in self.sources]
        return {"sources": fingerprints, "mix": self.mixture.state(), "conversations": self.holds_conversations}
