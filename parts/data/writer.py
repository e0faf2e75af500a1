"""Building a dataset in a hidden folder, which can be taken up again, and moving it into place once it is whole."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import IO, Any

import numpy as np

from parts.data.shards import FORMAT
from parts.data.survey import check_domain_count
from parts.errors import UserError
from parts.files import replacing
from parts.text.documents import Chunk
from parts.text.files import DATASET_FILE
from parts.tokenizers.base import FILE_NAMES, Tokenizer
from parts.tokenizers.loading import load_tokenizer

_SPLITS = ("train", "val")


class ShardWriter:
    """Each split of each domain has shards of its own. `state` is all that continuing needs."""

    def __init__(self, out_dir: Path, recipe: str, shard_tokens: int, overwrite: bool) -> None:
        self.out_dir, self.folder, self.shard_tokens = out_dir, out_dir / ".partial", shard_tokens
        self.files: dict[tuple[str, str], tuple[IO[bytes], dict[str, Any]]] = {}
        self.finished_a_shard = False
        try:
            self.state: dict[str, Any] = json.loads((self.folder / "state.json").read_bytes())
        except (OSError, ValueError):
            self.state = {}
        taken = sorted(f.name for f in out_dir.iterdir() if DATASET_FILE.fullmatch(f.name) or f.name == "train.bin")
        if taken and not overwrite and "meta" not in self.state:
            raise UserError(
                f"{out_dir} already holds a dataset ({taken[0]}), made from other text or settings. "
                "Choose another --out_dir, or replace it with --overwrite."
            )
        if self.state.get("recipe") != recipe:
            if self.state and not overwrite:
                raise UserError(
                    f"{out_dir} holds an unfinished dataset, from other text or settings. "
                    "Run its own command again to finish it, or discard it with --overwrite."
                )
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            self.state = {"recipe": recipe, "shards": [], "domains": {}, "train_tokens": 0}

    def begin(self, tokenizer: Tokenizer) -> None:
        with replacing(self.folder / FILE_NAMES[tokenizer.kind]) as file:
            file.write(tokenizer.blob)
        self.state["tokenizer"] = tokenizer.kind

    def resume(self) -> Tokenizer:
        for shard in self.state["shards"]:
            os.truncate(self.folder / shard["file"], 2 * shard["tokens"])
            if shard["tokens"] < self.shard_tokens:
                self.files[shard["split"], shard["domain"]] = open(self.folder / shard["file"], "ab"), shard  # noqa: SIM115
        return load_tokenizer(self.state["tokenizer"], (self.folder / FILE_NAMES[self.state["tokenizer"]]).read_bytes())

    def add(self, split: str, chunk: Chunk, tokens: bytes) -> None:
        domains, key = self.state["domains"], (split, chunk.domain)
        if chunk.domain not in domains:
            domains[chunk.domain] = {name: {"documents": 0, "tokens": 0, "bytes": 0} for name in _SPLITS}
            check_domain_count(len(domains))
        counts = domains[chunk.domain][split]
        counts["documents"] += chunk.first
        counts["tokens"] += len(tokens) // 2
        counts["bytes"] += len(chunk.text.encode())
        self.state["train_tokens"] += len(tokens) // 2 if split == "train" else 0
        while tokens:
            if key not in self.files:
                number = sum(shard["split"] == split for shard in self.state["shards"])
                shard = {"file": f"{split}_{number:05d}.bin", "split": split, "domain": chunk.domain, "tokens": 0}
                self.state["shards"].append(shard)
                self.files[key] = open(self.folder / str(shard["file"]), "wb"), shard  # noqa: SIM115
            file, entry = self.files[key]
            room = 2 * (self.shard_tokens - entry["tokens"])
            entry["tokens"] += file.write(tokens[:room]) // 2
            tokens = tokens[room:]
            if entry["tokens"] == self.shard_tokens:
                _sync(file)
                self.files.pop(key)[0].close()
                self.finished_a_shard = True

    def save_state(self) -> None:
        for file, _ in self.files.values():
            _sync(file)
        with replacing(self.folder / "state.json") as file:
            file.write(json.dumps(self.state).encode())
        self.finished_a_shard = False

    def totals(self, split: str) -> dict[str, int]:
        domains = self.state["domains"].values()
        return {key: sum(domain[split][key] for domain in domains) for key in ("documents", "tokens", "bytes")}

    def seal(self, tokenizer: Tokenizer) -> None:
        """Work out meta.json."""
        self.save_state()
        for file, _ in self.files.values():
            file.close()
        self.files = {}
        domains = dict(sorted(self.state["domains"].items()))
        digests = {(name, split): hashlib.sha256() for name in domains for split in _SPLITS}
        used = np.zeros(tokenizer.vocab_size, bool)
        for shard in self.state["shards"]:
            with open(self.folder / shard["file"], "rb") as file:
                while block := file.read(2**22):
                    digests[shard["domain"], shard["split"]].update(block)
                    used[np.frombuffer(block, "<u2")] = True
        for name, domain in domains.items():
            domain["fingerprint"] = "".join(digests[name, split].hexdigest()[:16] for split in _SPLITS)
        self.state["meta"] = {
            "format": FORMAT,
            "dtype": "uint16",
            "tokenizer": tokenizer.kind,
            "vocab_size": tokenizer.vocab_size,
            "vocab_used": int(used.sum()),
            "boundary_id": tokenizer.boundary_id,
            "splits": {split: self.totals(split) for split in _SPLITS},
            "domains": domains,
            "shards": self.state["shards"],
            "fingerprints": {"tokenizer": tokenizer.fingerprint, "recipe": self.state["recipe"]},
        }
        self.save_state()

    def publish(self) -> dict[str, Any]:
        """Replace the earlier dataset, if any. After a kill half-way, running this again completes it."""
        meta = self.state["meta"]
        names = {shard["file"] for shard in meta["shards"]} | {FILE_NAMES[meta["tokenizer"]]}
        (self.out_dir / "meta.json").unlink(missing_ok=True)
        for old in self.out_dir.iterdir():
            if DATASET_FILE.fullmatch(old.name) and old.name not in names:
                old.unlink()
        for name in names:
            if (self.folder / name).exists():
                os.replace(self.folder / name, self.out_dir / name)
        with replacing(self.out_dir / "meta.json") as file:
            file.write(json.dumps(meta, indent=1).encode() + b"\n")
        shutil.rmtree(self.folder)
        return meta

    def close(self) -> None:
        if not (self.folder / "state.json").exists():  # nothing to go on from
            shutil.rmtree(self.folder, ignore_errors=True)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
