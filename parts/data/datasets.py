"""Finding a dataset by its name, and opening it."""

import json
from pathlib import Path

from parts.data.shards import FORMAT, Source, Tokens
from parts.errors import UserError
from parts.tokenizers.base import FILE_NAMES, Tokenizer
from parts.tokenizers.loading import load_tokenizer


def find_dataset(name: str) -> Path | None:
    """A name under data/, or a path."""
    folders = [Path(name).expanduser()] + [Path("data") / name] * (not name.startswith("."))
    found = [folder for folder in folders if (folder / "meta.json").is_file() or (folder / "train.bin").is_file()]
    if len({folder.resolve() for folder in found}) > 1:
        raise UserError(f"the dataset {name} could be ./{name} or data/{name}. Write one of those.")
    return found[0] if found else None


def open_dataset(name: str) -> tuple[Tokenizer, list[Source]]:
    """The sources of a dataset, or with NAME:DOMAIN just that one."""
    if (folder := find_dataset(name)) is None:
        dataset, _, domain = name.rpartition(":")
        if not dataset or not find_dataset(dataset):
            raise UserError(f"there is no dataset {name}. Prepare it with: {_prepare_command(name)}")
        tokenizer, sources = open_dataset(dataset)
        if not (chosen := [source for source in sources if source.domain == domain]):
            raise UserError(f"{dataset} has no domain {domain}. It has: {', '.join(s.name for s in sources)}")
        return tokenizer, chosen
    if not (folder / "meta.json").is_file():
        from parts.data.nanogpt import open_nanogpt

        return open_nanogpt(name, folder)
    try:
        return _open_prepared(name, folder)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / 'meta.json'} is damaged ({error!r}). Prepare it again with --overwrite.") from None


def _open_prepared(name: str, folder: Path) -> tuple[Tokenizer, list[Source]]:
    meta = json.loads((folder / "meta.json").read_bytes())
    if meta["format"] > FORMAT:
        raise UserError(f"{folder} has format {meta['format']}, newer than this code's {FORMAT}. Update wrenlm.")
    tokenizer = load_tokenizer(meta["tokenizer"], (folder / FILE_NAMES[meta["tokenizer"]]).read_bytes())
    if tokenizer.fingerprint != meta["fingerprints"]["tokenizer"]:
        raise UserError(f"the tokenizer in {folder} is not the one that made its shards. Restore it, or prepare again.")
    paths: dict[tuple[str, str], list[Path]] = {}
    for shard in meta["shards"]:
        path = folder / Path(shard["file"]).name
        if not path.is_file() or path.stat().st_size != 2 * shard["tokens"]:
            fault = f"has {path.stat().st_size} bytes, not {2 * shard['tokens']}" if path.is_file() else "is missing"
            raise UserError(f"the shard {path} {fault}. Copy it again, or prepare the dataset again with --overwrite.")
        paths.setdefault((shard["domain"], shard["split"]), []).append(path)
    sources = []
    for domain, entry in meta["domains"].items():
        train, val = (Tokens(paths.get((domain, split), []), tokenizer) for split in ("train", "val"))
        sizes = {split: entry[split]["bytes"] for split in ("train", "val")}
        sources.append(Source(name, domain, train, val, sizes, entry["fingerprint"]))
    return tokenizer, sources


def _prepare_command(name: str) -> str:
    if (Path(__file__).parents[2] / "config" / "data" / f"{name}.py").is_file():
        return f"python prepare.py config/data/{name}.py"
    if name == "stdlib":
        return "python prepare.py"
    return f"python prepare.py --input=YOUR_TEXT --out_dir={name if Path(name).name != name else f'data/{name}'}"
