"""Batches. Those of step N are a pure function of the seed, N and the data, so there is no loader state to save."""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from model import IGNORE
from parts.data.shards import Source, unscored
from parts.errors import UserError
from parts.processes import World
from parts.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from parts.protocols import DataSettings

_BLOCK = 4096  # places of an epoch's order worked out at once
_STEPS_AHEAD = 4


class Batch(NamedTuple):
    tokens: torch.Tensor  # (B, T)
    targets: torch.Tensor  # (B, T) the tokens, shifted by one
    sources: torch.Tensor  # (B,)

    @classmethod
    def of(cls, windows: np.ndarray, sources: np.ndarray, pin: bool = False) -> "Batch":
        tokens = np.where(windows < 0, unscored(windows), windows)[:, :-1].copy()
        targets = np.where(windows < 0, IGNORE, windows)[:, 1:].copy()
        arrays = (tokens, targets, sources.copy())
        return cls(*(torch.from_numpy(a).pin_memory() if pin else torch.from_numpy(a) for a in arrays))

    @classmethod
    def without_targets(cls, length: int) -> "Batch":
        """One row that counts for nothing."""
        return cls.of(np.full((1, length + 1), IGNORE), np.zeros(1, np.int64))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


@lru_cache(512)
def _shuffled(size: int, key: str, block: int) -> np.ndarray:
    """One block of a permutation of range(size). A Feistel cipher gives any part of it in constant memory."""
    side = math.isqrt(size - 1) + 1
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    values = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, size), dtype=np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():  # the cipher permutes side * side numbers: encipher again what lands beyond size
        left, right = np.divmod(values[outside], np.uint64(side))
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, (left + (mixed >> np.uint64(32))) % np.uint64(side)
        values[outside] = left * np.uint64(side) + right
        outside = values >= size
    return values.astype(np.int64)


class Data:
    """The sources of a run, and the batches that one process takes from them."""

    def __init__(self, tokenizer: Tokenizer, sources: list[Source], cfg: "DataSettings", world: World) -> None:
        self.tokenizer, self.sources, self.cfg, self.world = tokenizer, sources, cfg, world
        self.rows_per_step = cfg.batch_size * cfg.gradient_accumulation_steps
        self.tokens_per_step = self.rows_per_step * cfg.block_size
        self.rows_per_pass = cfg.batch_size  # more on a GPU with room to spare
        self.equal_passes = False  # in all processes, as a sharded model needs
        self.stride = cfg.stride or cfg.block_size
        self.train = [source.train.in_windows(cfg.block_size, packed=True) for source in sources]
        self.val = [source.val.in_windows(cfg.block_size, packed=False) for source in sources]
        self.holds_conversations = any(tokens.holds_conversations for tokens in self.train)
        self.windows = [max(0, (tokens.targets - cfg.block_size) // self.stride + 1) for tokens in self.train]
        self.total_steps = math.ceil(cfg.epochs * sum(self.windows) / self.rows_per_step) or cfg.max_iters
        self.mixture, self.shares = None, [1.0]  # each source's share of the whole run
        if len(sources) > 1 or cfg.curriculum or isinstance(cfg.dataset, dict):
            from parts.data.mixture import Mixture, read_stages

            stages = read_stages(cfg.dataset, cfg.curriculum, sources, self.windows)
            self.mixture = Mixture(*stages, self.rows_per_step, self.total_steps)
            self.shares = self.mixture.overall_shares()
        if world.size > 1 or self.holds_conversations or not all([*self.windows, *(val.targets for val in self.val)]):
            from parts.data.refusals import refuse_unusable

            refuse_unusable(self, world.size)

    def rows_before(self, step: int) -> list[int]:
        """How many rows each source has given before `step`."""
        return self.mixture.rows_before(step) if self.mixture else [step * self.rows_per_step]

    def draw(self, source: int, first: int, end: int, mine: np.ndarray) -> np.ndarray:
        """Of the rows that `source` gives between its `first` and `end`, those marked as `mine`."""
        size, windows = self.windows[source], []
        while first < end:
            epoch, place = divmod(first, size)
            order = _shuffled(size, f"{self.cfg.seed} {source} {epoch}", place // _BLOCK)
            windows.append(order[place % _BLOCK :][: end - first])
            first += len(windows[-1])
        return self.train[source].read(np.concatenate(windows)[mine] * self.stride, self.cfg.block_size + 1)

    def micro_batches(self, step: int) -> list[Batch]:
        """This process's rows of `step`: every world.size-th one, so any number of processes sees the same rows."""
        before, after = self.rows_before(step), self.rows_before(step + 1)
        origins = np.repeat(np.arange(len(before)), np.subtract(after, before))
        mine = np.arange(self.rows_per_step) % self.world.size == self.world.rank
        drawn = [self.draw(i, before[i], after[i], mine[origins == i]) for i in sorted(set(origins[mine].tolist()))]
        rows = np.concatenate(drawn)
        size, pin = self.rows_per_pass, self.world.device.type == "cuda"
        batches = [Batch.of(rows[i : i + size], origins[mine][i : i + size], pin) for i in range(0, len(rows), size)]
        if self.equal_passes and len(batches) < math.ceil(self.rows_per_step / self.world.size / size):
            batches.append(Batch.without_targets(self.cfg.block_size))
        return batches

    def steps(self, first: int, end: float, on_failure: Callable[[Exception], None]) -> Iterator[list[Batch]]:
        """The micro-batches of each step from `first` to `end`, read ahead by a thread and moved to the device.

        If a step cannot be read, `on_failure` hears of it one step early, while the run can still save and stop.
        """
        reader = ThreadPoolExecutor(1, initializer=self.world.select_device)
        coming = deque(reader.submit(self.micro_batches, first + i) for i in range(_STEPS_AHEAD))
        try:
            for step in itertools.count(first):
                batches = coming.popleft().result()
                if step + 1 < end and isinstance(error := coming[0].exception(), UserError | OSError):
                    on_failure(error)
                coming.append(reader.submit(self.micro_batches, step + _STEPS_AHEAD))
                yield [batch.to(self.world.device) for batch in batches]
        finally:
            reader.shutdown(wait=False, cancel_futures=True)

    def example(self, rows: int) -> Batch:
        """A batch for trials, the same each time, which uses up nothing."""
        return Batch(*(tensor.repeat_interleave(rows, 0) for tensor in self._first_row)).to(self.world.device)

    @cached_property
    def _first_row(self) -> Batch:
        """Read once, so that a run whose data has gone can still check its weights and save them."""
        source = int(np.argmax(self.windows))
        window = self.train[source].read(np.zeros(1, np.int64), self.cfg.block_size + 1)
        return Batch.of(window, np.full(1, source))

    def describe(self) -> list[str]:
        rows = self.rows_before(self.total_steps)
        return [
            f"{source.name}: {tokens.describe()}, {count / max(1, windows):.3g} epochs"
            for source, tokens, count, windows in zip(self.sources, self.train, rows, self.windows, strict=True)
        ]

    def advice(self) -> list[str]:
        """On data that is too little for the run."""
        lines, rows = [], self.rows_before(self.total_steps)
        repeats = max(
            count * self.cfg.block_size / max(1, tokens.targets) for tokens, count in zip(self.train, rows, strict=True)
        )
        if repeats > 10:
            lines.append(
                f"the text is seen {repeats:.0f} times and may be memorised: add text or --dropout, or train less"
            )
        held_out, windows = sum(t.scored for t in self.val), sum(t.targets for t in self.val) / self.cfg.block_size
        scored = round(held_out * min(1, (self.cfg.eval_iters * self.cfg.batch_size or windows) / windows))
        if scored < 2000:
            way_out = "raise --eval_iters" if scored < held_out else "prepare with a larger --val_fraction"
            lines.append(f"val_loss rests on about {scored:,} tokens and is noisy: {way_out}")
        return lines

    def state(self, step: int) -> dict[str, object]:
        """What a checkpoint needs to tell whether the data is still the same."""
        mix = self.mixture.state() if self.mixture else [[1.0], [["1"]]]  # one stage, with one share
        fingerprints = [source.fingerprint for source in self.sources]
        return {"sources": fingerprints, "mix": mix, "conversations": self.holds_conversations}
