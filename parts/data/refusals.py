"""Data and settings from which no run can be made."""

from typing import Protocol

from parts.data.shards import Source, Tokens
from parts.errors import UserError
from parts.protocols import DataSettings


class LaidOut(Protocol):
    """As batches.Data has them."""

    cfg: DataSettings
    sources: list[Source]
    train: list[Tokens]
    val: list[Tokens]
    windows: list[int]
    shares: list[float]
    rows_per_step: int
    stride: int
    holds_conversations: bool


def refuse_unusable(data: LaidOut, processes: int) -> None:
    if data.rows_per_step < processes:
        raise UserError(
            f"{processes} processes cannot share the {data.rows_per_step} rows of a step. "
            "Raise --batch_size or --gradient_accumulation_steps, or use fewer processes."
        )
    if data.holds_conversations and data.stride != data.cfg.block_size:
        raise UserError("a window of conversations starts where a conversation does. Leave out --stride.")
    for source, tokens, windows, share in zip(data.sources, data.train, data.windows, data.shares, strict=True):
        if share and not windows:
            way_out = "Raise --block_size" if tokens.holds_conversations else "Add text, lower --block_size"
            raise UserError(
                f"{source.name} has {tokens.describe()}, and a window needs at least {data.cfg.block_size + 1} tokens. "
                f"{way_out}, or give it no weight."
            )
    if not any(share and tokens.targets for tokens, share in zip(data.val, data.shares, strict=True)):
        raise UserError(
            "no source with a weight has validation text, or a validation conversation that fits --block_size. "
            "Prepare the data again with a larger --val_fraction."
        )
