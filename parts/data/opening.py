"""Opening the data that a run's settings name: prepared datasets, or streams."""

from parts.checkpoint_file import Checkpoint
from parts.data.batches import Data, DataSettings
from parts.data.datasets import open_dataset
from parts.errors import UserError
from parts.processes import World


def open_data(cfg: DataSettings, world: World, saved: Checkpoint | None = None) -> Data:
    names = [str(name) for name in cfg.dataset] if isinstance(cfg.dataset, dict) else [cfg.dataset]
    if not names:
        raise UserError("dataset is empty. Name one, or map several to weights.")
    if any(name.startswith("hf:") for name in names):
        from parts.data.streams import StreamedData

        return StreamedData(names, cfg, world, saved)
    if cfg.tokenizer:
        raise UserError("--tokenizer is for hf: streams. A prepared dataset has its own: give it to prepare.py.")
    opened = [open_dataset(name) for name in names]
    for name, (tokenizer, _) in zip(names, opened, strict=True):
        if not tokenizer.matches(opened[0][0]):
            raise UserError(
                f"{name} and {names[0]} have different tokenizers. Prepare {name} with --tokenizer={names[0]}"
            )
    return Data(opened[0][0], list({s.name: s for _, sources in opened for s in sources}.values()), cfg, world)
