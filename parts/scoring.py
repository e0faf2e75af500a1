"""Evaluation: which tokens of a text are scored, and the means over them.

By default, every run on a dataset is scored on the same validation tokens, whatever its batch size, context length,
seed or number of ranks. That is what makes the val_loss of two runs comparable.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from model import IGNORE, Output
from parts.batches import Batch, Data
from parts.conversations import Conversations
from parts.distributed import World
from parts.errors import UserError
from parts.shards import Tokens, spread_evenly

VAL_TOKENS = 2**16  # in the default sample of a validation split
TRAIN_TOKENS = 2**13  # train_loss only shows whether the model memorises, so fewer are enough.
_PASSAGE = 512  # The sample consists of passages of this many tokens.


def evaluation_batches(data: Data, split: str, rows: int | None) -> Iterator[Batch]:
    """This rank's batches of a split. `rows` is how many in all: 0 for all, and None for the default sample."""
    length = data.cfg.block_size
    for index, tokens in enumerate(_texts_of(data, split, rows)):
        passages = None
        if rows:
            max_rows = math.ceil(rows / len(data.sources))
        elif split == "val":
            max_rows = 0
            if rows is None and not tokens.holds_conversations:
                passages = _sampled_passages(tokens, _sample_size(data))
        elif rows is None:
            max_rows = math.ceil(TRAIN_TOKENS / len(data.sources) / length)
        else:  # As many rows as the validation split has.
            max_rows = data.val[index].targets // length + 1
        try:
            yield from text_batches(tokens, length, length, max_rows, data.eval_batch_rows, data.world, index, passages)
        except (UserError, OSError) as error:
            # The caller checks data.error before each batch, and then stops all ranks together.
            data.error = error
            yield Batch.without_targets(length)


def _sample_size(data: Data) -> int:
    """The validation tokens of each source."""
    return max(VAL_TOKENS // len(data.sources), TRAIN_TOKENS)


def _sampled_passages(tokens: Tokens, size: int) -> np.ndarray | None:
    """The numbers of the passages that make up about `size` tokens; None if the text is no longer than that."""
    if tokens.targets <= size:
        return None
    return spread_evenly(size // _PASSAGE, tokens.targets // _PASSAGE)


def _texts_of(data: Data, split: str, rows: int | None) -> list[Tokens]:
    texts = []
    for source in data.sources:
        tokens = source.val if split == "val" else source.train
        if split == "val" and rows is None and isinstance(tokens, Conversations):
            tokens = tokens.sample(_sample_size(data))  # Conversations are sampled whole, and not by passages.
        texts.append(tokens.in_windows(data.cfg.block_size, packed=False))
    return texts


def validation_fingerprint(data: Data, rows: int | None) -> str:
    """Equal for two runs if their val_loss comes from the same text, even with different tokenizers."""
    parts = []
    for source, laid_out, share in zip(data.sources, data.val, data.mixture.shares, strict=True):
        tokens = source.val
        if not share or not tokens.targets:
            continue
        first_ids = tokens.read(np.zeros(1, np.int64), min(tokens.targets + 1, 2000))[0]
        part = [data.tokenizer.decode(first_ids.tolist())[:200], round(tokens.bytes), round(share, 2)]
        # Where only a part of the text is scored, that part depends on the tokens, and perhaps on the rows.
        if rows is None and tokens.targets > _sample_size(data):
            part += [data.tokenizer.fingerprint, _sample_size(data)]
        elif rows and math.ceil(rows / len(data.sources)) * data.cfg.block_size < laid_out.targets:
            part += [data.tokenizer.fingerprint, rows, data.cfg.block_size]
        parts.append(part)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def text_batches(
    tokens: Tokens,
    length: int,
    stride: int,
    max_rows: int,
    batch_size: int,
    world: World,
    source: int = 0,
    passages: np.ndarray | None = None,
) -> Iterator[Batch]:
    """This rank's batches of a text: all its rows, or `max_rows` evenly spaced ones. Each token is scored once.

    With `passages`, only their tokens are scored. Each has the context that it would have if all were scored.
    """
    if not tokens.targets:
        return
    length = min(length, tokens.targets)
    stride = min(stride, length)
    available = math.ceil((tokens.targets - length) / stride) + 1
    count = min(available, max_rows or available)
    if passages is None:
        starts = np.arange(count) * available // count * stride
    else:
        positions = passages[:, None] * _PASSAGE + np.arange(_PASSAGE)
        starts = np.unique(positions // stride) * stride

    rows_per_round = batch_size * world.size
    for first in range(0, len(starts), rows_per_round):
        my_starts = starts[first : first + rows_per_round][world.rank :: world.size]
        if len(my_starts):
            batch = Batch.of(tokens.read(my_starts, length + 1), np.full_like(my_starts, source))
            # Where rows overlap, the beginning of a row has been scored in the row before.
            batch.targets[np.flatnonzero(my_starts), : length - stride] = IGNORE
            if passages is not None:
                passage_of_target = (my_starts[:, None] + np.arange(length)) // _PASSAGE
                batch.targets[torch.from_numpy(~np.isin(passage_of_target, passages))] = IGNORE
        else:  # With FSDP, every rank must take part in every pass.
            batch = Batch.without_targets(length)
        yield batch.to(world.device)


class Scores:
    """Adds up the outputs of batches, to give means over tokens and not over batches."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._sums: dict[tuple[int, str], float] = defaultdict(float)  # by source and metric

    def add(self, output: Output, batch: Batch) -> None:
        """All rows of the batch must come from one source."""
        count = int((batch.targets != IGNORE).sum())
        if not count:
            return
        source = int(batch.sources[0])
        self._sums[source, "tokens"] += count
        self._sums[source, "accuracy"] += round(output.accuracy.item() * count)
        for name, mean in {"loss": output.loss, **output.terms}.items():
            self._sums[source, name] += mean.item() * count

    def by_source(self) -> dict[int, dict[str, float]]:
        """For each source, the mean of each metric over all ranks, and the number of "tokens" that were scored."""
        totals: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for sums in self.world.gather(dict(self._sums)):
            for (source, name), value in sums.items():
                totals[source][name] += value
        means = {}
        for source, sums_of_source in sorted(totals.items()):
            count = sums_of_source.pop("tokens")
            means[source] = {name: value / count for name, value in sums_of_source.items()} | {"tokens": count}
        return means

    def of_split(self, split: str, data: Data, rows: int | None) -> dict[str, float]:
        """The metrics as they are logged, such as val_loss. Each source counts by its share of the training mix."""
        texts = _texts_of(data, split, rows)
        by_source = self.by_source()
        total_share = sum(data.mixture.shares[source] for source in by_source)
        metrics = {}
        mixed: dict[str, float] = defaultdict(float)
        for source, means in by_source.items():
            del means["tokens"]
            means["bytes_per_token"] = texts[source].bytes / texts[source].scored
            for name, mean in means.items():
                mixed[name] += mean * (data.mixture.shares[source] / total_share)
            if split == "val" and len(data.sources) > 1:
                metrics[f"val_loss/{data.sources[source].name}"] = means["loss"]
        mixed["bits_per_byte"] = mixed["loss"] / math.log(2) / mixed.pop("bytes_per_token")
        return metrics | {f"{split}_{name}": value for name, value in mixed.items()}
