"""Scoring a model on fixed windows of text, as means over their tokens."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from model import IGNORE, Output, Transformer
from parts.data.batches import Batch, Data
from parts.data.shards import Tokens
from parts.distributed import World
from parts.errors import UserError
from parts.training.progress import StopRequest

Forward = Callable[[torch.nn.Module, Batch], Output]  # train.py's forward_batch, with its settings


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def evaluate(model: Transformer, forward: Forward, data: Data, rows: int, stop: StopRequest) -> dict[str, float]:
    """Both splits' metrics; or none, if asked to `stop` on the way. A source weighs in by its share of the run."""
    metrics, length = {}, data.cfg.block_size
    for split in ("val", "train"):
        means, weights = [], []
        for index, (source, val, share) in enumerate(zip(data.sources, data.val, data.mixture.shares, strict=True)):
            tokens = val if split == "val" else source.train.in_windows(length, packed=False)
            windows = math.ceil(rows / len(data.sources)) or val.targets // length + 1
            batches = windows_of(tokens, length, length, windows, data.rows_per_pass, data.world, stop, index)
            try:
                scores, count = score_batches(model, forward, batches, data.world)
            except InterruptedError:
                return {}
            if count:
                means.append(scores | {"bytes_per_token": tokens.bytes / tokens.scored})
                weights.append(share)
                if split == "val" and len(data.sources) > 1:
                    metrics[f"val_loss/{source.name}"] = scores["loss"]
        mean = {name: float(np.average([each.get(name, 0) for each in means], weights=weights)) for name in means[0]}
        mean["bits_per_byte"] = mean["loss"] / math.log(2) / mean.pop("bytes_per_token")
        metrics |= {f"{split}_{name}": value for name, value in mean.items()}
    return metrics


def windows_of(
    tokens: Tokens,
    length: int,
    stride: int,
    most: int,
    batch_size: int,
    world: World,
    stop: StopRequest | None = None,
    source: int = 0,
) -> Iterator[Batch]:
    """This process's share of all the windows, or of the `most` that are evenly spread, until all agree to `stop`.

    Where windows overlap, a token counts in the first that holds it.
    """
    length = max(1, min(length, tokens.targets))
    stride = min(stride, length)
    available = math.ceil((tokens.targets - length) / stride) + 1 if tokens.targets else 0
    count = min(available, most or available)
    starts = np.arange(count) * available // max(1, count) * stride
    for first in range(0, count, batch_size * world.size):
        mine = starts[first : first + batch_size * world.size][world.rank :: world.size]
        batch = Batch.without_targets(length)  # every process of a sharded model must take part in every pass
        try:
            batch = Batch.of(tokens.read(mine, length + 1), np.full_like(mine, source)) if len(mine) else batch
            batch.targets[np.flatnonzero(mine), : length - stride] = IGNORE
        except (UserError, OSError) as error:
            if stop is None:
                raise
            stop.error = error
        if stop and world.any(stop.is_asked):
            stop.is_agreed = True
            raise InterruptedError
        yield batch


@torch.no_grad()
def score_batches(
    model: Transformer, forward: Forward, batches: Iterable[Batch], world: World
) -> tuple[dict[str, float], int]:
    """The mean loss, accuracy and terms over the targets of all processes, and how many targets there were."""
    sums, count = defaultdict(list), 0
    for batch in batches:
        with evaluating(model):
            output = forward(model, batch.to(world.device))
        if targets := int((batch.targets != IGNORE).sum()):
            count += targets
            sums["accuracy"].append((output.accuracy * targets).round())
            for name, mean in {"loss": output.loss, **output.terms}.items():
                sums[name].append(mean.float() * targets)
    count = sum(world.gather(count))
    totals = world.gather({name: torch.stack(parts).cpu().double().sum().item() for name, parts in sums.items()})
    return {name: sum(each.get(name, 0) for each in totals) / count for names in totals for name in names}, count
