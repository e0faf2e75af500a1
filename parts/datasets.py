"""Opening a dataset by any of its names: a prepared folder, one domain of it, or another program's tokens."""

import json
import zlib
from pathlib import Path

from parts.conversations import open_conversations
from parts.errors import UserError, command, quoted
from parts.shards import Shard, Source, Tokens, token_type
from parts.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer, tokenizers_match

FORMAT = 2  # of datasets
_CHECKED_TOKENS = 200_000_000  # two full shards
_REMEDY = "Copy it again, or prepare the dataset again with --overwrite."


def open_blend(names: list[str], given: Tokenizer | None = None) -> tuple[Tokenizer, list[Source]]:
    """The sources of several datasets, which must share a tokenizer."""
    opened = [open_dataset(name, given) for name in names]
    if given and not any(tokenizer is given for tokenizer, _ in opened):
        raise UserError(
            "--tokenizer is for hf: streams and for other programs' tokens. "
            "A prepared dataset has its own: give it to prepare.py."
        )
    for name, (tokenizer, _) in zip(names, opened, strict=True):
        if not tokenizers_match(tokenizer, opened[0][0]):
            flag = quoted(f"--tokenizer={names[0]}")
            raise UserError(f"{name} and {names[0]} have different tokenizers. Prepare {name} with {flag}")
    by_name = {source.name: source for _, sources in opened for source in sources}  # a domain may be named twice
    return opened[0][0], list(by_name.values())


def open_dataset(name: str, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, list[Source]]:
    """A dataset's sources, or with NAME:DOMAIN just that one. `tokenizer` is for tokens that other programs wrote."""
    folder = find_dataset(name)
    if folder and (folder / "meta.json").is_file():
        try:
            return _open_prepared(name, folder)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder / 'meta.json'} is damaged ({error!r}). {_REMEDY}") from None
    dataset, _, domain = name.rpartition(":")
    if not folder and dataset and find_dataset(dataset):
        tokenizer, sources = open_dataset(dataset, tokenizer)
        if not (chosen := [source for source in sources if source.domain == domain]):
            raise UserError(f"{dataset} has no domain {domain}. It has: {', '.join(s.name for s in sources)}")
        return tokenizer, chosen
    for candidate in [folder] if folder else [Path(name).expanduser(), Path("data") / name]:
        if any(candidate.glob("*.bin")):
            from extras.nanogpt.token_folders import open_token_folder

            return open_token_folder(name, candidate, tokenizer)
    raise UserError(f"there is no dataset {name}. Prepare it with: {_prepare_command(name)}")


def _prepare_command(name: str) -> str:
    if (Path(__file__).parents[1] / "config" / "data" / f"{name}.py").is_file():
        return command("prepare", f"config/data/{name}.py")
    if name == "stdlib":
        return command("prepare")
    out_dir = f"data/{name}" if Path(name).name == name else name
    return command("prepare", "--input=YOUR_TEXT", f"--out_dir={out_dir}")


def find_dataset(name: str) -> Path | None:
    """A name under data/, or a path."""
    folders = [Path(name).expanduser()]
    if not name.startswith("."):
        folders.append(Path("data") / name)
    found = [folder for folder in folders if (folder / "meta.json").is_file() or (folder / "train.bin").is_file()]
    if len({folder.resolve() for folder in found}) > 1:
        raise UserError(f"the dataset {name} could be ./{name} or data/{name}. Write one of those.")
    return found[0] if found else None


def _open_prepared(name: str, folder: Path) -> tuple[Tokenizer, list[Source]]:
    description = (folder / "meta.json").read_bytes()
    meta = json.loads(description)
    if meta["format"] > FORMAT:
        raise UserError(f"{folder} has format {meta['format']}, newer than this code's {FORMAT}. Update wrenlm.")
    blob = (folder / FILE_NAMES[meta["tokenizer"]]).read_bytes()
    tokenizer = load_tokenizer(meta["tokenizer"], blob)
    if tokenizer.fingerprint != meta["fingerprints"]["tokenizer"]:
        raise UserError(f"the tokenizer in {folder} is not the one that made its shards. Restore it, or prepare again.")
    dtype = token_type(tokenizer.vocab_size)
    shards: dict[tuple[str, str], list[Shard]] = {}
    checksums: dict[Shard, int] = {}
    for entry in meta["shards"]:
        path, size = folder / Path(entry["file"]).name, dtype.itemsize * entry["tokens"]
        if not path.is_file():
            raise UserError(f"the shard {path} is missing. {_REMEDY}")
        shard = Shard(path, dtype)
        if shard.size != size:
            raise UserError(f"the shard {path} has {shard.size} bytes, not {size}. {_REMEDY}")
        shards.setdefault((entry["domain"], entry["split"]), []).append(shard)
        if "crc32" in entry:
            checksums[shard] = entry["crc32"]
    if (folder / "meta.json").read_bytes() != description:
        raise UserError(f"{folder} was replaced while it was being opened. Run the same command again.")
    _check_newest(checksums, tokenizer.vocab_size)

    def open_split(domain: str, split: str) -> Tokens:
        if meta.get("replies"):
            return open_conversations(shards.get((domain, split), []), tokenizer, meta["replies"])
        return Tokens(shards.get((domain, split), []), tokenizer, meta["domains"][domain][split]["bytes"])

    sources = []
    for domain, about in meta["domains"].items():
        source = Source(name, domain, open_split(domain, "train"), open_split(domain, "val"), about["fingerprint"])
        source.begins = about.get("begins")
        source.val_is_training_text = meta.get("val_is_training_text", False)
        sources.append(source)
    return tokenizer, sources


def _check_newest(checksums: dict[Shard, int], vocab_size: int) -> None:
    """All of a small dataset. Of a large one the shards written last, since one that was altered is among those."""
    allowance = _CHECKED_TOKENS
    for shard in sorted(checksums, key=lambda shard: shard.modified, reverse=True):
        allowance -= len(shard)
        if allowance < 0:
            break
        checksum = 0
        for start in range(0, len(shard), 2**22):
            checksum = zlib.crc32(shard.map()[start : start + 2**22].data, checksum)
        if checksum != checksums[shard]:
            highest = shard.map().max()
            fault = f"id {highest} is outside the vocabulary" if highest >= vocab_size else "its checksum differs"
            raise UserError(f"the shard {shard.path} is damaged: {fault}. {_REMEDY}")
