"""What a dataset's meta.json says, and checking the files against it."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from parts.errors import UserError
from parts.text.reading import Layout

SPLITS = ("train", "val")


class Counts(TypedDict):
    documents: int
    tokens: int
    bytes: int


class Domain(TypedDict, total=False):
    train: Counts
    val: Counts
    fingerprint: str
    begins: str


class ShardEntry(TypedDict, total=False):
    file: str
    split: str
    domain: str
    tokens: int
    crc32: int
    replies: int  # rows of the .replies file beside it, in a dataset of conversations


class Meta(TypedDict):
    """meta.json, as docs/formats.md describes it."""

    format: int
    dtype: str
    tokenizer: str
    vocab_size: int
    vocab_used: int
    boundary_id: int | None
    splits: dict[str, Counts]
    domains: dict[str, Domain]
    shards: list[ShardEntry]
    fingerprints: dict[str, str]
    read: dict[str, list[Layout]]
    versions: dict[str, str]
    replies: dict[str, int]  # the checksum of each .replies file


def check_content(folder: Path, meta: Meta) -> None:
    """Read every shard of a finished dataset, and compare it with what was written."""
    for name, domain in meta["domains"].items():
        if fingerprint_of(folder, meta["shards"], name) != domain["fingerprint"]:
            raise UserError(f"a shard in {folder} is damaged: its checksum differs. Prepare it again with --overwrite.")


def fingerprint_of(folder: Path, shards: list[ShardEntry], domain: str) -> str:
    digests = {split: hashlib.sha256() for split in SPLITS}
    for shard in shards:
        if shard["domain"] == domain:
            for name in files_of(shard):
                for block in blocks_of(folder / name):
                    digests[shard["split"]].update(block)
    return "".join(digest.hexdigest()[:16] for digest in digests.values())


def files_of(shard: ShardEntry) -> list[str]:
    return [shard["file"], shard["file"].replace(".bin", ".replies")] if "replies" in shard else [shard["file"]]


def blocks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(2**22):
            yield block
