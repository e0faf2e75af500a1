"""Batches. Those of step N are a pure function of the seed, N and the data, so there is no loader state to save."""

import hashlib
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from model import IGNORE
from parts.data.mixture import Mixture
from parts.data.shards import Source, Tokens, unscored
from parts.distributed import World
from parts.errors import UserError
from parts.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from train import Settings

_BLOCK = 4096  # places of an epoch's order worked out at once
_STEPS_AHEAD = 4
_GOLDEN_RATIO = 0.618  # the fractions of its multiples lie far apart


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


def count_windows(tokens: Tokens, cfg: "Settings") -> int:
    """The rows in one epoch over a training split."""
    targets = tokens.in_windows(cfg.block_size, packed=True).targets
    return max(0, (targets - cfg.block_size) // (cfg.stride or cfg.block_size) + 1)


class Data:
    """The sources of a run, and the batches that one process takes from them."""

    def __init__(self, tokenizer: Tokenizer, sources: list[Source], cfg: "Settings", world: World) -> None:
        self.tokenizer, self.sources, self.cfg, self.world = tokenizer, sources, cfg, world
        self.rows_per_step = cfg.batch_size * cfg.gradient_accumulation_steps
        self.tokens_per_step = self.rows_per_step * cfg.block_size
        self.rows_per_pass = cfg.batch_size  # on a GPU, as many as fit
        self.train = [source.train.in_windows(cfg.block_size, packed=True) for source in sources]
        self.val = [source.val.in_windows(cfg.block_size, packed=False) for source in sources]
        self.holds_conversations = any(tokens.holds_conversations for tokens in self.train)
        self.windows = [count_windows(source.train, cfg) for source in sources]
        self.mixture = Mixture(cfg.dataset, cfg.curriculum, sources, self.windows)
        self._refuse_unusable()
        self.error: Exception | None = None  # why the next step cannot be read, known while the run can still save
        self.seconds_waited = 0.0  # for steps that had not been read in time
        self._reader = ThreadPoolExecutor(1, initializer=world.select_device)
        self._coming: dict[int, Future[list[Batch]]] = {}

    def _refuse_unusable(self) -> None:
        if self.holds_conversations and self.cfg.stride not in (0, self.cfg.block_size):
            raise UserError("a window of conversations starts where a conversation does. Leave out --stride.")
        for source, windows, share in zip(self.sources, self.windows, self.mixture.shares, strict=True):
            if share and not windows:
                raise UserError(
                    f"{source.name} has {source.train.targets:,} training tokens, and a window needs at least "
                    f"{self.cfg.block_size + 1}. Add text, lower --block_size, or give it no weight."
                )
        if not any(share and tokens.targets for tokens, share in zip(self.val, self.mixture.shares, strict=True)):
            raise UserError("no source with a weight has validation text. Prepare it with a larger --val_fraction.")

    def batches(self, step: int) -> list[Batch]:
        """This process's passes of `step`, on the device. A thread reads the following steps meanwhile."""
        began = time.monotonic()
        self._coming = {
            ahead: self._coming.get(ahead) or self._reader.submit(self.read_step, ahead)
            for ahead in range(step, step + _STEPS_AHEAD)
        }
        batches = self._coming[step].result()
        if step + 1 < self.cfg.max_iters and isinstance(
            error := self._coming[step + 1].exception(), UserError | OSError
        ):
            self.error = error
        self.seconds_waited += time.monotonic() - began
        return [batch.to(self.world.device) for batch in batches]

    def shares(self, batches: list[Batch]) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight of each pass, such that the processes' mean is a mean over the step's targets; and their count."""
        counts = torch.stack([(batch.targets != IGNORE).sum() for batch in batches])
        scored = self.world.sum(counts.sum())
        return counts / scored.clamp(min=1) * self.world.size, scored

    def read_step(self, step: int) -> list[Batch]:
        """Each process takes every world.size-th row, so any number of them sees the same rows."""
        before, after = self.rows_before(step), self.rows_before(step + 1)
        origins = np.repeat(np.arange(len(before)), np.subtract(after, before))
        mine = (np.arange(self.rows_per_step) + self.rotation(step)) % self.world.size == self.world.rank
        drawn = [self.draw(i, before[i], after[i], mine[origins == i]) for i in sorted(set(origins[mine].tolist()))]
        rows, origins, size = np.concatenate(drawn) if drawn else np.zeros(0), origins[mine], self.rows_per_pass
        pin, batches = self.world.device.type == "cuda", []
        for i in range(0, math.ceil(self.rows_per_step / self.world.size), size):  # equally many in every process
            batch = Batch.of(rows[i : i + size], origins[i : i + size], pin) if i < len(rows) else None
            batches.append(batch or Batch.without_targets(self.cfg.block_size))
        return batches

    def rotation(self, step: int) -> int:
        """By how many processes the dealing of the rows is turned. Any process can read any row of a shard."""
        return 0

    def rows_before(self, step: int) -> list[int]:
        """How many rows each source has given before `step`."""
        return self.mixture.rows_before(step, self.cfg.max_iters, self.rows_per_step)

    def draw(self, source: int, first: int, end: int, mine: np.ndarray) -> np.ndarray:
        """Of the rows that `source` gives between its `first` and `end`, those marked as `mine`."""
        size, stride, starts = self.windows[source], self.cfg.stride or self.cfg.block_size, []
        shifts = self.cfg.shift_windows and not self.train[source].holds_conversations
        while first < end:
            epoch, place = divmod(first, size)
            order = _shuffled(size, f"{self.cfg.seed} {source} {epoch}", place // _BLOCK)
            shift = int(epoch * _GOLDEN_RATIO % 1 * stride) if shifts else 0
            starts.append(order[place % _BLOCK :][: end - first] * stride + shift)
            first += len(starts[-1])
        return self.train[source].read(np.concatenate(starts)[mine], self.cfg.block_size + 1)

    def example(self, rows: int) -> Batch:
        """A batch for checks and trials, the same each time, which uses up nothing."""
        return Batch(*(tensor.repeat_interleave(rows, 0) for tensor in self._first_row)).to(self.world.device)

    @cached_property
    def _first_row(self) -> Batch:
        """Read once, so that a run whose data has gone can still check its weights and save them."""
        source = int(np.argmax(self.windows))
        window = self.train[source].read(np.zeros(1, np.int64), self.cfg.block_size + 1)
        return Batch.of(window, np.full(1, source))

    def describe(self) -> list[str]:
        """Each source, and advice on data that is too little for the run."""
        cfg, rows, lines = self.cfg, self.rows_before(self.cfg.max_iters), []
        for source, tokens, count, windows in zip(self.sources, self.train, rows, self.windows, strict=True):
            lines.append(f"{source.name}: {tokens.describe()}, {count / max(1, windows):.3g} epochs")
            if (repeats := count * cfg.block_size / max(1, tokens.targets)) > 10:
                lines.append(
                    f"it is seen {repeats:.0f} times and may be memorised: add text or --dropout, or train less"
                )
        held_out, windows_held = sum(t.scored for t in self.val), sum(t.targets for t in self.val) / cfg.block_size
        scored = round(held_out * min(1, (cfg.eval_iters * cfg.batch_size or windows_held) / windows_held))
        if scored < 2000:
            way_out = "raise --eval_iters" if scored < held_out else "prepare with a larger --val_fraction"
            lines.append(f"val_loss rests on about {scored:,} tokens and is noisy: {way_out}")
        return lines

    def state(self, step: int) -> dict[str, object]:
        """What a checkpoint needs to tell whether the data is still the same."""
        fingerprints = [source.fingerprint for source in self.sources]
        return {"sources": fingerprints, "mix": self.mixture.state(), "conversations": self.holds_conversations}
