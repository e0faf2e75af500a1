"""Opening a prepared dataset, and reading windows of tokens from its shards."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError
from parts.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer

FORMAT = 1
PAST_THE_END = -100  # fills a last, short window; the model ignores it as a target


class Tokens:
    """Shards laid end to end. The boundary that would end the last document is read as if it were stored."""

    def __init__(self, shards: list[Path] | list[np.ndarray], tokenizer: Tokenizer) -> None:
        self.shards: list[Path | np.ndarray] = list(shards)
        self.vocab_size = tokenizer.vocab_size
        if shards and tokenizer.boundary_id is not None:
            self.shards.append(np.array([tokenizer.boundary_id], np.uint16))
        self.edges = np.cumsum([0, *(s.stat().st_size // 2 if isinstance(s, Path) else len(s) for s in self.shards)])
        self.targets = max(0, int(self.edges[-1]) - 1)  # every token but the first is predicted

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(len(starts), length) ids."""
        rows = np.full((len(starts), length), PAST_THE_END, np.int64)
        first, last = (np.searchsorted(self.edges, at, "right") - 1 for at in (starts, starts + length - 1))
        touching: dict[int, list[int]] = {}
        for row, (low, high) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            for index in range(low, min(high + 1, len(self.shards))):
                touching.setdefault(index, []).append(row)
        for index, members in touching.items():
            shard = self._map(index)
            for row, start in zip(members, (starts[members] - self.edges[index]).tolist(), strict=True):
                part, at = shard[max(start, 0) : start + length], max(-start, 0)
                rows[row, at : at + len(part)] = part
        if rows.max(initial=0) >= self.vocab_size:
            row, column = np.argwhere(rows >= self.vocab_size)[0]
            shard_path = self.shards[np.searchsorted(self.edges, starts[row] + column, "right") - 1]
            raise UserError(
                f"{shard_path} holds id {rows[row, column]}, outside the vocabulary of {self.vocab_size}. "
                "The shard is damaged or from another tokenizer: prepare the dataset again with --overwrite."
            )
        return rows

    def _map(self, index: int) -> np.ndarray:
        shard = self.shards[index]
        if isinstance(shard, np.ndarray):
            return shard
        with open(shard, "rb", buffering=0) as file:  # mapped anew each time, or every page read would stay resident
            if file.seek(0, 2) != 2 * (self.edges[index + 1] - self.edges[index]):
                raise UserError(f"{shard} changed while in use. Restore it, then run the same command again.")
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "<u2")


@dataclass
class Source:
    """What a blend draws from: a dataset, or one domain of it."""

    dataset: str
    domain: str
    train: Tokens
    val: Tokens
    bytes: dict[str, float]  # of each split's documents, in UTF-8
    fingerprint: str  # of the content, wherever it is kept

    @property
    def name(self) -> str:
        return f"{self.dataset}:{self.domain}" if self.domain else self.dataset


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
        from parts.nanogpt import open_nanogpt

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
    if (Path(__file__).parents[1] / "config" / "data" / f"{name}.py").is_file():
        return f"python prepare.py config/data/{name}.py"
    if name == "stdlib":
        return "python prepare.py"
    return f"python prepare.py --input=YOUR_TEXT --out_dir={name if Path(name).name != name else f'data/{name}'}"
