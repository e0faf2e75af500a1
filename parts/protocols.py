"""The groups of train.py's settings that the parts read, as types. No part may import train.py itself."""

from typing import Protocol


class DataSettings(Protocol):
    """What a batch holds."""

    dataset: dict | str
    curriculum: list
    tokenizer: str
    text_field: str
    init_from: str
    block_size: int
    stride: int
    batch_size: int
    gradient_accumulation_steps: int
    max_iters: int
    epochs: float
    eval_iters: int
    seed: int


class Schedule(Protocol):
    max_iters: int
    eval_interval: int
    patience: int
