"""Writes a dataset into a hidden folder, where an interrupted run can resume, and moves it into place when done."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from parts.datasets import FORMAT
from parts.documents import Bookmark, Chunk
from parts.encoding import Encoded
from parts.errors import UserError
from parts.files import replacing
from parts.holdout import check_domain_count
from parts.shards import token_type
from parts.tokenizer import FILE_NAMES, Tokenizer, load_tokenizer

SPLITS = ("train", "val")
UNFINISHED = ".partial"
DATASET_FILE = re.compile(
    r"(train|val)_\d{5,}\.(bin|replies)|tokenizer\.model|(meta|characters|lengthmax|huggingface|numbers)\.json"
)
_REPLY_ROW_BYTES = 4 * 8  # A row of a .replies file holds four int64 values.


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
    replies: int  # In a dataset of conversations, this counts the rows of the .replies file beside the shard.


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
    read: dict[str, list[dict]]
    versions: dict[str, str]
    replies: dict[str, int]  # the checksum of each .replies file
    val_is_training_text: bool  # It is true with --val_fraction=0.


class Place(TypedDict):
    """A position in the input from which reading can resume."""

    bookmark: Bookmark | None
    chars: int  # the number of characters before this position
    document: list[int]  # the hashes of the document that this position lies in
    offset: int  # the number of that document's characters before this position
    copies: list[int]  # the number of copies of validation text left out so far, and their total length


class State(TypedDict, total=False):
    """Everything that a resume needs. The keys are added in this order as the work goes on."""

    format: int
    fingerprints: dict[str, str]  # hashes of the command's settings and of its whole recipe
    versions: dict[str, str]  # the commit of each hf: input
    shards: list[ShardEntry]
    domains: dict[str, Domain]
    train_tokens: int
    tokenizer: str
    read: dict[str, list[dict]]  # how the files of --input and of --val_input were read
    hold_out: dict  # the fields of a HoldOut, or nothing if validation text is given
    recall_fraction: float
    surveyed_chars: int
    with_validation: list[int]  # the input's files that hold a validation split
    chars: int | None
    place: Place
    meta: Meta


def unfinished_state(out_dir: Path) -> State:
    try:
        return json.loads((out_dir / UNFINISHED / "state.json").read_bytes())
    except (OSError, ValueError):
        return {}


class ShardWriter:
    """Appends tokens to shard files. Each split of each domain has its own shards."""

    def __init__(self, out_dir: Path, state: State, shard_tokens: int, folder_name: str = UNFINISHED) -> None:
        """`state` is either new or the saved state of an interrupted run."""
        self.out_dir = out_dir
        self.folder = out_dir / folder_name
        self.state = state
        self.shard_tokens = shard_tokens
        # These two hold the open files and their shards' entries, by (split, domain).
        self.files: dict[tuple[str, str], tuple[IO[bytes], ShardEntry]] = {}
        self.reply_files: dict[tuple[str, str], tuple[IO[bytes], ShardEntry]] = {}
        self.finished_a_shard = False
        if "place" not in state:  # There is nothing to resume from.
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()

    def begin(self, tokenizer: Tokenizer) -> None:
        with replacing(self.folder / FILE_NAMES[tokenizer.kind]) as file:
            file.write(tokenizer.blob)
        self.state["tokenizer"] = tokenizer.kind

    def tokenizer(self) -> Tokenizer:
        kind = self.state["tokenizer"]
        return load_tokenizer(kind, (self.folder / FILE_NAMES[kind]).read_bytes())

    def resume(self) -> Tokenizer:
        """Truncate each file to its length in the saved state, and reopen those that are not full."""
        tokenizer = self.tokenizer()
        for shard in self.state["shards"]:
            key = (shard["split"], shard["domain"])
            path = self.folder / shard["file"]
            os.truncate(path, shard["tokens"] * token_type(tokenizer.vocab_size).itemsize)
            if "replies" in shard:
                replies_path = path.with_suffix(".replies")
                os.truncate(replies_path, shard["replies"] * _REPLY_ROW_BYTES)
                self.reply_files[key] = open(replies_path, "ab"), shard  # noqa: SIM115
            if shard["tokens"] < self.shard_tokens:
                self.files[key] = open(path, "ab"), shard  # noqa: SIM115
        return tokenizer

    def add(self, split: str, chunk: Chunk, encoded: Encoded) -> None:
        """Append one tokenized chunk to the shards of its split and domain."""
        key = (split, chunk.domain)
        tokens = encoded.tokens
        domains = self.state["domains"]
        if chunk.domain not in domains:
            zeros = Counts(documents=0, tokens=0, bytes=0)
            domains[chunk.domain] = Domain(train=zeros.copy(), val=zeros.copy(), fingerprint="")
            check_domain_count(len(domains))

        # The replies are listed before the counts grow, because they need the position at which the chunk starts.
        counts = _counts(domains[chunk.domain], split)
        if encoded.replies:
            self._add_replies(key, counts["tokens"], encoded)
        counts["documents"] += chunk.first
        counts["tokens"] += len(tokens)
        counts["bytes"] += len(chunk.text.encode())
        if split == "train":
            self.state["train_tokens"] += len(tokens)

        # The tokens fill the open shard, and the rest go into a new one.
        while len(tokens):
            file, shard = self.files.get(key) or self._start_shard(*key)
            room = self.shard_tokens - shard["tokens"]
            part = tokens[:room]
            tokens = tokens[room:]
            file.write(part.data)
            shard["tokens"] += len(part)
            if shard["tokens"] == self.shard_tokens:
                _sync(file)
                file.close()
                del self.files[key]
                self.finished_a_shard = True

    def _add_replies(self, key: tuple[str, str], start: int, encoded: Encoded) -> None:
        """One file lists all the replies of a split and domain. It lies beside their first shard."""
        if key not in self.reply_files:
            _, shard = self._start_shard(*key)
            shard["replies"] = 0
            path = (self.folder / shard["file"]).with_suffix(".replies")
            self.reply_files[key] = open(path, "wb"), shard  # noqa: SIM115
        file, shard = self.reply_files[key]
        file.write(np.array([(start, *reply) for reply in encoded.replies], "<i8").data)
        shard["replies"] += len(encoded.replies)

    def _start_shard(self, split: str, domain: str) -> tuple[IO[bytes], ShardEntry]:
        number = sum(shard["split"] == split for shard in self.state["shards"])
        shard = ShardEntry(file=f"{split}_{number:05d}.bin", split=split, domain=domain, tokens=0)
        self.state["shards"].append(shard)
        self.files[split, domain] = open(self.folder / shard["file"], "wb"), shard  # noqa: SIM115
        return self.files[split, domain]

    def _open_files(self) -> list[IO[bytes]]:
        return [file for file, _ in [*self.files.values(), *self.reply_files.values()]]

    def save_state(self) -> None:
        # The tokens must reach the disk before the state that counts them.
        for file in self._open_files():
            _sync(file)
        with replacing(self.folder / "state.json") as file:
            file.write(json.dumps(self.state).encode())
        self.finished_a_shard = False

    def totals(self, split: str) -> Counts:
        parts = [_counts(domain, split) for domain in self.state["domains"].values()]
        return Counts(
            documents=sum(part["documents"] for part in parts),
            tokens=sum(part["tokens"] for part in parts),
            bytes=sum(part["bytes"] for part in parts),
        )

    def seal(self, tokenizer: Tokenizer) -> None:
        """Close the shards, compute the content of meta.json, and save it in the state."""
        for file in self._open_files():
            _sync(file)
            file.close()
        self.files = {}
        self.reply_files = {}

        # One pass over the shards gives their checksums, and shows which ids occur.
        dtype = token_type(tokenizer.vocab_size)
        used = np.zeros(tokenizer.vocab_size, bool)  # (V,)
        for shard in self.state["shards"]:
            shard["crc32"] = 0
            for block in _blocks_of(self.folder / shard["file"]):
                shard["crc32"] = zlib.crc32(block, shard["crc32"])
                used[np.frombuffer(block, dtype)] = True

        # Each domain gets a hash of its shards, and an excerpt of its training text.
        domains = dict(sorted(self.state["domains"].items()))
        for name, domain in domains.items():
            domain["fingerprint"] = _fingerprint_of(self.folder, self.state["shards"], name)
            domain["begins"] = tokenizer.decode(self._first_ids(name, dtype))

        reply_lists = [name for shard in self.state["shards"] for name in _files_of(shard)[1:]]
        self.state["meta"] = {
            "format": FORMAT,
            "dtype": dtype.name,
            "tokenizer": tokenizer.kind,
            "vocab_size": tokenizer.vocab_size,
            "vocab_used": int(used.sum()),
            "boundary_id": tokenizer.boundary_id,
            "splits": {split: self.totals(split) for split in SPLITS},
            "domains": domains,
            "shards": self.state["shards"],
            "fingerprints": {"tokenizer": tokenizer.fingerprint} | self.state["fingerprints"],
            "read": self.state["read"],
            "versions": self.state["versions"],
            "replies": {name: zlib.crc32((self.folder / name).read_bytes()) for name in reply_lists},
            "val_is_training_text": self.state["recall_fraction"] > 0,
        }
        self.save_state()

    def _first_ids(self, domain: str, dtype: np.dtype) -> list[int]:
        shards = [shard for shard in self.state["shards"] if shard["domain"] == domain and shard["split"] == "train"]
        if not shards:
            return []
        return np.fromfile(self.folder / shards[0]["file"], dtype, count=60).tolist()

    def publish(self) -> Meta:
        """Move the dataset into place, over any earlier one. If this is interrupted, a second call completes it."""
        meta = self.state["meta"]
        names = {name for shard in meta["shards"] for name in _files_of(shard)} | {FILE_NAMES[meta["tokenizer"]]}

        # meta.json is deleted first and written last, so that a half-replaced folder never looks like a dataset.
        (self.out_dir / "meta.json").unlink(missing_ok=True)
        for old in self.out_dir.iterdir():
            if DATASET_FILE.fullmatch(old.name) and old.name not in names:
                old.unlink()
        for name in names:
            if (self.folder / name).exists():
                os.replace(self.folder / name, self.out_dir / name)
        write_meta(self.out_dir, meta)
        shutil.rmtree(self.folder)
        return meta

    def close(self) -> None:
        """Close the files and delete the hidden folder, unless a later command can resume from it."""
        for file in self._open_files():
            file.close()
        can_resume = self.folder.name == UNFINISHED and (self.folder / "state.json").exists()
        if not can_resume:
            shutil.rmtree(self.folder, ignore_errors=True)


def write_meta(out_dir: Path, meta: Meta) -> None:
    with replacing(out_dir / "meta.json") as file:
        file.write(json.dumps(meta, indent=1).encode() + b"\n")


def _counts(domain: Domain, split: str) -> Counts:
    return domain["train"] if split == "train" else domain["val"]


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def check_content(folder: Path, meta: Meta) -> None:
    """Read every shard of a finished dataset, and compare its hash with the one in meta.json."""
    for name, domain in meta["domains"].items():
        if _fingerprint_of(folder, meta["shards"], name) != domain["fingerprint"]:
            raise UserError(f"a shard in {folder} is damaged: its checksum differs. Prepare it again with --overwrite.")


def _fingerprint_of(folder: Path, shards: list[ShardEntry], domain: str) -> str:
    """A hash of the domain's training shards, followed by a hash of its validation shards."""
    digests = {split: hashlib.sha256() for split in SPLITS}
    for shard in shards:
        if shard["domain"] == domain:
            for name in _files_of(shard):
                for block in _blocks_of(folder / name):
                    digests[shard["split"]].update(block)
    return "".join(digest.hexdigest()[:16] for digest in digests.values())


def hash_files(prefix: str, paths: list[Path]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for path in paths:
        digest.update(f"{path.stat().st_size} ".encode())
        for block in _blocks_of(path):
            digest.update(block)
    return digest.hexdigest()[:32]


def _files_of(shard: ShardEntry) -> list[str]:
    """The name of the shard's file, and then that of its .replies file if it has one."""
    names = [shard["file"]]
    if "replies" in shard:
        names.append(shard["file"].replace(".bin", ".replies"))
    return names


def _blocks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(2**22):
            yield block
