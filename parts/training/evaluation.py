"""Scoring a model on fixed windows: loss, accuracy and bits per byte, as means over tokens."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.amp import GradScaler

from model import IGNORE, Score, Transformer
from parts.data.batches import Batch, Data
from parts.data.shards import Tokens
from parts.errors import UserError
from parts.processes import World
from parts.training.progress import StopRequest


def score_in_chunks(model: Transformer, batch_size: int, scaler: GradScaler | None = None) -> Score | None:
    """A `score` for model(...), if the logits of such a batch would take much memory, or on a CPU much of the time."""
    config, on_cpu = model.config, model.embedding.weight.is_cpu
    width = getattr(model.head, "scored_width", config.vocab_size) if on_cpu else config.vocab_size
    tokens, rows = batch_size * config.block_size, max(256, (2**23 if on_cpu else 2**27) // width)
    head_is_slow = on_cpu and config.vocab_size > 8 * config.n_layer * config.n_embd
    if tokens <= (rows // 8 if head_is_slow else rows):
        return None
    from parts.training.chunks import ScoreInChunks

    return ScoreInChunks(model, math.ceil(tokens / max(1, tokens // rows)), scaler)  # equal chunks, none left small


@torch.no_grad()
def score_tokens(
    model: Transformer,
    tokens: Tokens,
    most_windows: int,
    batch_size: int,
    world: World,
    stop: StopRequest | None = None,
    length: int = 0,
    stride: int = 0,
    on_progress: Callable[[int], object] = lambda targets: None,
) -> np.ndarray:
    """The summed loss, correct guesses and targets of all windows, or of that many evenly spread.

    Windows are `length` long and `stride` apart, by default the model's context. Where they overlap, a token counts
    in the first that holds it. A conversation has a window to itself.
    """
    length = length or model.config.block_size
    tokens = tokens.in_windows(length, packed=False)
    length = max(1, min(length, tokens.targets))
    stride = min(stride or length, length)
    available = math.ceil((tokens.targets - length) / stride) + 1 if tokens.targets else 0
    count = min(available, most_windows or available)
    starts = np.arange(count) * available // max(1, count) * stride
    score, sums = score_in_chunks(model, batch_size), [torch.zeros(3, device=world.device)]
    for first in range(0, count, batch_size * world.size):
        mine = starts[first : first + batch_size * world.size][world.rank :: world.size]
        batch = Batch.without_targets(length)  # every process of a sharded model must take part in every pass
        try:
            batch = Batch.of(tokens.read(mine, length + 1), np.zeros_like(mine)) if len(mine) else batch
            batch.targets[np.flatnonzero(mine), : length - stride] = IGNORE
        except (UserError, OSError) as error:
            if stop is None:
                raise
            stop.fail(error)
        if world.any(bool(stop)):
            raise InterruptedError
        targets, batch = int((batch.targets != IGNORE).sum()), batch.to(world.device)
        output = model(batch.tokens, batch.targets, score=score)
        sums.append(torch.stack([output.loss * targets, (output.accuracy * targets).round(), sums[0][0] + targets]))
        on_progress(targets)
    return np.sum(world.gather(torch.stack(sums).cpu().double().sum(0).tolist()), axis=0)


def evaluate(model: Transformer, data: Data, rows: int, stop: StopRequest) -> dict[str, float]:
    """Both splits' metrics; or none, if asked to `stop` on the way."""
    model.eval()
    try:
        return _evaluate_split(model, data, "val", rows, stop) | _evaluate_split(model, data, "train", rows, stop)
    except InterruptedError:
        return {}
    finally:
        model.train()


def _evaluate_split(model: Transformer, data: Data, split: str, rows: int, stop: StopRequest) -> dict[str, float]:
    """Each source gets equally many windows, and weighs in by its share of the run."""
    means, weights, metrics = [], [], {}
    for source, val, share in zip(data.sources, data.val, data.shares, strict=True):
        tokens = val if split == "val" else source.train.in_windows(data.cfg.block_size, packed=False)
        all_of_val = val.targets // data.cfg.block_size + 1
        windows = math.ceil(rows / len(data.sources)) or all_of_val
        loss, correct, count = score_tokens(model, tokens, windows, data.cfg.batch_size, data.world, stop).tolist()
        if count:
            means.append([loss / count, correct / count, tokens.bytes / tokens.scored])
            weights.append(share)
            if split == "val" and len(data.sources) > 1:
                metrics[f"val_loss/{source.name}"] = loss / count
    loss, accuracy, bytes_per_token = np.average(means, axis=0, weights=weights).tolist()
    bits = loss / math.log(2) / bytes_per_token
    return {f"{split}_loss": loss, f"{split}_accuracy": accuracy, f"{split}_bits_per_byte": bits} | metrics
