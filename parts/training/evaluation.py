"""Scoring a model on fixed windows: loss, accuracy and bits per byte, as means over tokens."""

import math

import numpy as np
import torch

from model import IGNORE, Transformer
from parts.data.batches import Batch, Data
from parts.data.shards import Tokens
from parts.processes import World


class _Interrupted(Exception):
    pass


@torch.no_grad()
def score_tokens(
    model: Transformer, tokens: Tokens, most_windows: int, batch_size: int, world: World, stop: object = False
) -> np.ndarray:
    """Summed loss, correct guesses and targets over windows that never overlap: all, or that many evenly spread."""
    length = max(1, min(model.config.block_size, tokens.targets))
    available = math.ceil(tokens.targets / length)
    count = min(available, most_windows or available)
    starts = np.arange(count) * available // max(1, count) * length
    scores = [torch.zeros(3, device=world.device)]
    for first in range(0, count, batch_size * world.size):
        if world.any(bool(stop)):
            raise _Interrupted
        if len(mine := starts[first : first + batch_size * world.size][world.rank :: world.size]):
            batch = Batch.of(tokens.read(mine, length + 1), np.zeros_like(mine)).to(world.device)
            output, targets = model(batch.tokens, batch.targets), (batch.targets != IGNORE).sum()
            scores.append(torch.stack([output.loss * targets, (output.accuracy * targets).round(), targets]))
    return np.sum(world.gather(torch.stack(scores).cpu().double().sum(0).tolist()), axis=0)


def evaluate(model: Transformer, data: Data, rows: int, stop: object) -> dict[str, float]:
    """Both splits' metrics; or none, if asked to `stop` on the way."""
    model.eval()
    try:
        return _evaluate_split(model, data, "val", rows, stop) | _evaluate_split(model, data, "train", rows, stop)
    except _Interrupted:
        return {}
    finally:
        model.train()


def _evaluate_split(model: Transformer, data: Data, split: str, rows: int, stop: object) -> dict[str, float]:
    """Each source gets equally many windows, and weighs in by its share of the run."""
    means, weights, metrics = [], [], {}
    for source, share in zip(data.sources, data.mixture.overall_shares(), strict=True):
        tokens, all_of_val = getattr(source, split), source.val.targets // data.cfg.block_size + 1
        windows = math.ceil(rows / len(data.sources)) or all_of_val
        loss, correct, count = score_tokens(model, tokens, windows, data.cfg.batch_size, data.world, stop).tolist()
        if count:
            means.append([loss / count, correct / count, source.bytes[split] / tokens.targets])
            weights.append(share)
            if split == "val" and len(data.sources) > 1:
                metrics[f"val_loss/{source.name}"] = loss / count
    loss, accuracy, bytes_per_token = np.average(means, axis=0, weights=weights).tolist()
    bits = loss / math.log(2) / bytes_per_token
    return {f"{split}_loss": loss, f"{split}_accuracy": accuracy, f"{split}_bits_per_byte": bits} | metrics


def is_healthy(model: Transformer, data: Data, autocast: torch.autocast) -> bool:
    """Whether these weights give a finite loss and finite gradients, in a plain pass without side effects."""
    model.eval()
    with autocast:
        objective = model(*data.example(1)).objective
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [g for g in torch.autograd.grad(objective, weights, allow_unused=True) if g is not None]
    return not data.world.any(not torch.nn.utils.get_total_norm([objective, *weights, *gradients]).isfinite())
