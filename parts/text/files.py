"""Finding input files, telling their format, and opening them whatever their compression."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from parts.errors import UserError, note

UNDECODABLE = "\udcff"  # stands in for bytes that do not decode, so that readers can tell in which line they were
codecs.register_error("wrenlm.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

DATASET_FILE = re.compile(
    r"(train|val)_\d{5,}\.(bin|replies)|tokenizer\.model|(meta|characters|lengthmax|huggingface|numbers)\.json"
)
_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= {".jsonlines": "jsonl", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_TWO_JSON_LINES = re.compile(r"[{\[][^\n]*[}\]]\s*\n\s*[{\[]")
_JSON_RECORD = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MOST_NAMED = 50


@dataclass
class InputFile:
    path: Path
    format: str  # text, json, jsonl, csv, tsv, parquet, arrow; or binary, which cannot be read
    encoding: str

    def open_text(self) -> IO[str]:
        """Every line end reads as a newline."""
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, "wrenlm.mark")


def standard_library() -> list[InputFile]:
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - left_out)
        paths += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return [InputFile(path, "text", "utf-8-sig") for path in paths]


def find_files(
    pattern: str, format: str, encoding: str, out_dir: Path | None, skipped: Counter[str]
) -> list[InputFile]:
    """A file, or in a fixed order the files of a folder or a glob. Those left out are named, and counted."""

    def skip(path: Path, reason: str) -> None:
        skipped[reason] += 1
        if skipped[reason] <= _MOST_NAMED:
            note(f"skipping {path} ({reason})")
        if skipped[reason] == _MOST_NAMED + 1:
            note(f"skipping more {reason}, which the summary counts")

    path = Path(pattern).expanduser()
    if path.is_file():
        if (file := _examine(path, format, encoding)).format == "binary":
            raise UserError(
                f"{path} is not text, JSON, CSV, TSV, Parquet or Arrow. If it is text, name its --encoding."
            )
        return [file]
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file, and the input is read more than once. Save it to a file.")
    waiting = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not waiting:
        raise UserError(f"there is no file or folder {pattern}. Check the path; a Hub dataset is hf:OWNER/NAME.")
    paths, visited = set(), set()
    while waiting:
        path = waiting.pop()
        if not path.is_dir():
            paths.add(path)
        elif path.resolve() not in visited:  # links may form a loop
            visited.add(path.resolve())
            extras = _extras_of_saved_dataset(path)
            for entry in sorted(path.iterdir()):
                if entry.name.startswith("."):
                    skip(entry, "hidden files or folders")
                elif entry in extras:
                    skip(entry, "other parts of a saved dataset")
                else:
                    waiting.append(entry)
    files = []
    for path in sorted(paths, key=lambda path: path.parts):
        if out_dir and DATASET_FILE.fullmatch(path.name) and path.parent.resolve() == out_dir.resolve():
            continue
        if (file := _examine(path, format, encoding)).format == "binary":
            skip(path, "binary files")
        else:
            files.append(file)
    if not files:
        raise UserError(f"{pattern} holds no text files.")
    return files


def _extras_of_saved_dataset(folder: Path) -> set[Path]:
    """In a folder that `datasets` wrote: its notes, its caches, and the splits that are not for training."""
    if (folder / "dataset_dict.json").is_file():
        splits = [entry for entry in sorted(folder.iterdir()) if entry.is_dir()]
        if len(splits) > 1 and folder / "train" not in splits:
            raise UserError(f"{folder} has no train split. Give one of these instead: {', '.join(map(str, splits))}")
        return set(folder.iterdir()) - ({folder / "train"} if len(splits) > 1 else set(splits))
    if (folder / "dataset_info.json").is_file() and (data := set(folder.glob("*.arrow"))):
        data = set(folder.glob("*-train*.arrow")) or data
        return set(folder.iterdir()) - data | set(folder.glob("cache-*.arrow"))
    return set()


def _examine(path: Path, format: str, encoding: str) -> InputFile:
    refuse_lfs_pointer(path)
    try:
        with open_bytes(path) as stream:
            head = stream.read(4096)
        marked = json.detect_encoding(head)
        if not encoding or marked in ("utf-8-sig", "utf-16", "utf-32"):  # a byte-order mark outranks --encoding
            encoding = marked
        file = InputFile(path, format_by_name(path) if format == "auto" else format, encoding)
        if file.format == "text" and head.startswith((b"PAR1\x15", b"ARROW1\0\0")):
            file.format = "parquet" if head.startswith(b"PAR1") else "arrow"
        if file.format in ("parquet", "arrow"):
            return file
        text = codecs.getincrementaldecoder(encoding)("wrenlm.mark").decode(head)
        if file.format == "text" and ("\0\0" in text or (b"\0" in head and UNDECODABLE in text)):
            file.format = "binary"
        elif text.lstrip().startswith(("{", "[")) and (file.format in ("json", "jsonl") or format == "auto"):
            file.format = _json_format(file)
        return file
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {path}: {error}") from None


def _json_format(file: InputFile) -> str:
    """Files are often named for the one kind of JSON and hold the other, or have no telling name at all."""
    with file.open_text() as stream:
        head = stream.read(2**20).lstrip()
    has_lines = _TWO_JSON_LINES.match(head)
    if file.format in ("json", "jsonl"):
        return "jsonl" if has_lines or (file.format == "jsonl" and head.startswith("{")) else "json"
    if file.format == "text" and _JSON_RECORD.match(head):
        if has_lines:
            return "jsonl"
        if not _plain_suffix(file.path)[1:].isalpha():
            return "json"
    return file.format


def _plain_suffix(path: Path) -> str:
    return Path(path.stem if is_compressed(path) else path.name).suffix.lower()


def format_by_name(path: Path) -> str:
    return _FORMATS.get(_plain_suffix(path), "text")


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(40) == b"version https://git-lfs.github.com/spec/":
            raise UserError(
                f"{path}: this is a Git LFS pointer, not the file itself. "
                "Get the file by running this in its repository: git lfs install && git lfs pull"
            )


def hash_files(prefix: str, paths: list[Path]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for path in paths:
        digest.update(f"{path.stat().st_size} ".encode())
        with open(path, "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()[:32]


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def open_bytes(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow  # comes with datasets

        return io.BufferedReader(pyarrow.input_stream(str(path), "zstd"))
    module = {".gz": gzip, ".gzip": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix, io)
    return cast(IO[bytes], module.open(path, "rb"))
