"""Opening a dataset by any of its names: a prepared folder, one domain of it, or another program's tokens."""

import shlex
from pathlib import Path

from parts.data.prepared import find_dataset, open_prepared
from parts.data.shards import Source
from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import opened


def open_dataset(name: str, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, list[Source]]:
    """A dataset's sources, or with NAME:DOMAIN just that one. `tokenizer` is for tokens that other programs wrote."""
    folder = find_dataset(name)
    if folder and (folder / "meta.json").is_file():
        stored, sources = open_prepared(name, folder)
        return opened(stored), sources
    dataset, _, domain = name.rpartition(":")
    if not folder and dataset and find_dataset(dataset):
        tokenizer, sources = open_dataset(dataset, tokenizer)
        if not (chosen := [source for source in sources if source.domain == domain]):
            raise UserError(f"{dataset} has no domain {domain}. It has: {', '.join(s.name for s in sources)}")
        return tokenizer, chosen
    for candidate in [folder] if folder else [Path(name).expanduser(), Path("data") / name]:
        if any(candidate.glob("*.bin")):
            from parts.data.token_folders import open_token_folder

            return open_token_folder(name, candidate, tokenizer)
    raise UserError(f"there is no dataset {name}. Prepare it with: {_prepare_command(name)}")


def _prepare_command(name: str) -> str:
    if (Path(__file__).parents[2] / "config" / "data" / f"{name}.py").is_file():
        return f"python prepare.py config/data/{name}.py"
    if name == "stdlib":
        return "python prepare.py"
    out_dir = f"data/{name}" if Path(name).name == name else name
    return f"python prepare.py --input=YOUR_TEXT --out_dir={shlex.quote(out_dir)}"
