"""Opening the data that a run's settings name."""

from parts.data.batches import Data, DataSettings
from parts.data.datasets import open_dataset
from parts.files import Checkpoint
from parts.processes import World


def open_data(cfg: DataSettings, world: World, saved: Checkpoint | None = None) -> Data:
    if isinstance(cfg.dataset, str) and not (cfg.dataset.startswith("hf:") or cfg.tokenizer or cfg.text_field):
        return Data(*open_dataset(cfg.dataset), cfg, world)
    from parts.data.blends import open_blend

    return open_blend(cfg, world, saved)
