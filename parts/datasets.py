"""Opening a dataset by any of its names: a prepared folder, one domain of it, or another program's tokens."""

import json
import zlib
from pathlib import Path

from parts.conversations import open_conversations
from parts.errors import UserError, command, quoted
from parts.shards import Shard, Source, Tokens, token_type
from parts.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer, tokenizers_match

FORMAT = 2  # This is the version of a prepared dataset's layout on disk.
_CHECKED_TOKENS = 200_000_000  # Opening a dataset verifies at most this many tokens, which is two full shards.
_REMEDY = "Copy it again, or prepare the dataset again with --overwrite."


def open_blend(names: list[str], given: Tokenizer | None = None) -> tuple[Tokenizer, list[Source]]:
    """The sources of several datasets, which must share a tokenizer."""
    opened = [open_dataset(name, given) for name in names]
    if given and not any(tokenizer is given for tokenizer, _ in opened):
        raise UserError(
            "--tokenizer is for hf: streams and for other programs' tokens. "
            "A prepared dataset has its own: give it to prepare.py."
        )

    first_tokenizer = opened[0][0]
    for name, (tokenizer, _) in zip(names, opened, strict=True):
        if not tokenizers_match(tokenizer, first_tokenizer):
            flag = quoted(f"--tokenizer={names[0]}")
            raise UserError(f"{name} and {names[0]} have different tokenizers. Prepare {name} with {flag}")

    # A domain that is named twice counts once.
    by_name = {source.name: source for _, sources in opened for source in sources}
    return first_tokenizer, list(by_name.values())


def open_dataset(name: str, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, list[Source]]:
    """Opens all sources of a dataset, or one with NAME:DOMAIN. `tokenizer` is for tokens that other programs wrote."""
    folder = find_dataset(name)

    # The name may be a folder that prepare.py wrote.
    if folder and (folder / "meta.json").is_file():
        try:
            return _open_prepared(name, folder)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder / 'meta.json'} is damaged ({error!r}). {_REMEDY}") from None

    # It may be one domain of a dataset.
    dataset, _, domain = name.rpartition(":")
    if not folder and dataset and find_dataset(dataset):
        tokenizer, sources = open_dataset(dataset, tokenizer)
        chosen = [source for source in sources if source.domain == domain]
        if not chosen:
            raise UserError(f"{dataset} has no domain {domain}. It has: {', '.join(s.name for s in sources)}")
        return tokenizer, chosen

    # It may be a folder of .bin files from another program, such as nanoGPT.
    candidates = [folder] if folder else [Path(name).expanduser(), Path("data") / name]
    for candidate in candidates:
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
    """The folder of a dataset, or None. `name` is a path, or a name under data/."""
    folders = [Path(name).expanduser()]
    if not name.startswith("."):
        folders.append(Path("data") / name)
    found = [folder for folder in folders if (folder / "meta.json").is_file() or (folder / "train.bin").is_file()]
    if len({folder.resolve() for folder in found}) > 1:
        raise UserError(f"the dataset {name} could be ./{name} or data/{name}. Write one of those.")
    return found[0] if found else None


def _open_prepared(name: str, folder: Path) -> tuple[Tokenizer, list[Source]]:
    meta_bytes = (folder / "meta.json").read_bytes()
    meta = json.loads(meta_bytes)
    if meta["format"] > FORMAT:
        raise UserError(f"{folder} has format {meta['format']}, newer than this code's {FORMAT}. Update wrenlm.")

    # Load the tokenizer.
    blob = (folder / FILE_NAMES[meta["tokenizer"]]).read_bytes()
    tokenizer = load_tokenizer(meta["tokenizer"], blob)
    if tokenizer.fingerprint != meta["fingerprints"]["tokenizer"]:
        raise UserError(f"the tokenizer in {folder} is not the one that made its shards. Restore it, or prepare again.")

    # Open the shards, grouped by (domain, split), and check them against meta.json.
    dtype = token_type(tokenizer.vocab_size)
    shards: dict[tuple[str, str], list[Shard]] = {}
    checksums: dict[Shard, int] = {}
    for entry in meta["shards"]:
        path = folder / Path(entry["file"]).name
        expected_size = dtype.itemsize * entry["tokens"]
        if not path.is_file():
            raise UserError(f"the shard {path} is missing. {_REMEDY}")
        shard = Shard(path, dtype)
        if shard.size != expected_size:
            raise UserError(f"the shard {path} has {shard.size} bytes, not {expected_size}. {_REMEDY}")
        shards.setdefault((entry["domain"], entry["split"]), []).append(shard)
        if "crc32" in entry:
            checksums[shard] = entry["crc32"]
    if (folder / "meta.json").read_bytes() != meta_bytes:
        raise UserError(f"{folder} was replaced while it was being opened. Run the same command again.")
    _verify_checksums(checksums, tokenizer.vocab_size)

    def open_split(domain: str, split: str) -> Tokens:
        split_shards = shards.get((domain, split), [])
        if meta.get("replies"):
            return open_conversations(split_shards, tokenizer, meta["replies"])
        return Tokens(split_shards, tokenizer, meta["domains"][domain][split]["bytes"])

    # Each domain becomes one source.
    sources = []
    for domain, info in meta["domains"].items():
        source = Source(name, domain, open_split(domain, "train"), open_split(domain, "val"), info["fingerprint"])
        source.begins = info.get("begins")
        source.val_is_training_text = meta.get("val_is_training_text", False)
        sources.append(source)
    return tokenizer, sources


def _verify_checksums(checksums: dict[Shard, int], vocab_size: int) -> None:
    """Verifies all shards of a small dataset, and the newest of a large one, since altering a shard makes it newer."""
    tokens_left = _CHECKED_TOKENS
    for shard in sorted(checksums, key=lambda shard: shard.modified, reverse=True):
        tokens_left -= len(shard)
        if tokens_left < 0:
            break
        checksum = 0
        for start in range(0, len(shard), 2**22):
            checksum = zlib.crc32(shard.map()[start : start + 2**22].data, checksum)
        if checksum != checksums[shard]:
            highest = shard.map().max()
            fault = f"id {highest} is outside the vocabulary" if highest >= vocab_size else "its checksum differs"
            raise UserError(f"the shard {shard.path} is damaged: {fault}. {_REMEDY}")
