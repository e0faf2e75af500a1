"""Evaluation: which rows of a text are scored, and the means over their tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from model import IGNORE, Output
from parts.batches import Batch, Data
from parts.distributed import World
from parts.errors import UserError
from parts.shards import Tokens


def evaluation_batches(data: Data, split: str, rows: int) -> Iterator[Batch]:
    """This rank's batches of `rows` rows in all, shared equally between the sources. 0 rows is all of validation."""
    length = data.cfg.block_size
    for index, tokens in enumerate(_texts_of(data, split)):
        count = math.ceil(rows / len(data.sources))
        if not count:  # The training split is sampled to the size of the validation split.
            count = data.val[index].targets // length + 1
        try:
            yield from text_batches(tokens, length, length, count, data.eval_batch_rows, data.world, index)
        except (UserError, OSError) as error:
            # The caller checks data.error before each batch, and then stops all ranks together.
            data.error = error
            yield Batch.without_targets(length)


def _texts_of(data: Data, split: str) -> list[Tokens]:
    if split == "val":
        return data.val
    return [source.train.in_windows(data.cfg.block_size, packed=False) for source in data.sources]


def text_batches(
    tokens: Tokens, length: int, stride: int, max_rows: int, batch_size: int, world: World, source: int = 0
) -> Iterator[Batch]:
    """This rank's batches of a text: all its rows, or `max_rows` evenly spaced ones. Each token is scored once."""
    if not tokens.targets:
        return
    length = min(length, tokens.targets)
    stride = min(stride, length)
    available = math.ceil((tokens.targets - length) / stride) + 1
    count = min(available, max_rows or available)
    starts = np.arange(count) * available // count * stride

    rows_per_round = batch_size * world.size
    for first in range(0, count, rows_per_round):
        my_starts = starts[first : first + rows_per_round][world.rank :: world.size]
        if len(my_starts):
            batch = Batch.of(tokens.read(my_starts, length + 1), np.full_like(my_starts, source))
            # Where rows overlap, the beginning of a row has been scored in the row before.
            batch.targets[np.flatnonzero(my_starts), : length - stride] = IGNORE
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

    def of_split(self, split: str, data: Data) -> dict[str, float]:
        """The metrics as they are logged, such as val_loss. Each source counts by its share of the training mix."""
        texts = _texts_of(data, split)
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
