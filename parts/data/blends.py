"""Opening anything but one prepared dataset: a blend, a domain, streams, or other programs' tokens."""

import shlex

from parts.data.batches import Data
from parts.data.datasets import open_dataset
from parts.errors import UserError, note
from parts.files import Checkpoint
from parts.processes import World
from parts.protocols import DataSettings
from parts.tokenizers.loading import tokenizers_match


def open_blend(cfg: DataSettings, world: World, saved: Checkpoint | None) -> Data:
    names = [str(name) for name in cfg.dataset] if isinstance(cfg.dataset, dict) else [cfg.dataset]
    if not names:
        raise UserError("dataset is empty. Name one, or map several to weights.")
    if any(name.startswith("hf:") for name in names):
        from parts.data.streams import StreamedData

        return StreamedData(names, cfg, world, saved)
    if cfg.text_field:
        note("warning: --text_field has no effect on a prepared dataset. Give it to prepare.py")
    given = None
    if cfg.tokenizer:
        from parts.checkpoint import tokenizer_of_run

        given = tokenizer_of_run(cfg.tokenizer, saved)
    opened = [open_dataset(name, given) for name in names]
    if given and not any(tokenizer is given for tokenizer, _ in opened):
        raise UserError(
            "--tokenizer is for hf: streams and for other programs' tokens. "
            "A prepared dataset has its own: give it to prepare.py."
        )
    for name, (tokenizer, _) in zip(names, opened, strict=True):
        if not tokenizers_match(tokenizer, opened[0][0]):
            flag = shlex.quote(f"--tokenizer={names[0]}")
            raise UserError(f"{name} and {names[0]} have different tokenizers. Prepare {name} with {flag}")
    by_name = {source.name: source for _, sources in opened for source in sources}  # a domain may be named twice
    return Data(opened[0][0], list(by_name.values()), cfg, world)
