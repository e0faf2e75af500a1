"""Finding input files, and opening them as text whatever their compression, encoding and line ends."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import sysconfig
from collections import Counter
from pathlib import Path
from typing import IO, Any

from parts.errors import UserError

UNDECODABLE = "\udcff"  # stands in for bytes that do not decode, so that readers can tell in which line they were
codecs.register_error("wrenlm.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # ahead of UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
DATASET_FILE = re.compile(r"(train|val)_\d{5,}\.bin|tokenizer\.model|(meta|characters|lengthmax|huggingface)\.json")


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
    paths = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - left_out)
        paths += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return paths


def find_files(pattern: str, skipped: Counter[str], encoding: str, out_dir: Path | None = None) -> list[Path]:
    """A file, or in a fixed order the files of a folder or a glob, less hidden and binary ones and `out_dir`'s own."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file, and the input is read more than once. Save it to a file.")
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise UserError(
            f"there is no file or folder {pattern}. Check the path; a Hub dataset is written hf:OWNER/NAME."
        )
    hidden: list[Path] = []
    files, visited = set(), set()
    while matches:
        match = matches.pop()
        if not match.is_dir():
            files.add(match)
        elif match.resolve() not in visited:  # links may form a loop
            visited.add(match.resolve())
            for entry in sorted(match.iterdir()):
                (hidden if entry.name.startswith(".") else matches).append(entry)
    own_folder = out_dir and out_dir.resolve()
    files = {f for f in files if not (DATASET_FILE.fullmatch(f.name) and f.parent.resolve() == own_folder)}
    readable = [f for f in sorted(files, key=lambda f: f.parts) if format_of(f) != "text" or _encoding_of(f, encoding)]
    skipped["hidden files or folders"] += len(hidden)
    skipped["binary files"] += len(files) - len(readable)
    if not readable:
        raise UserError(f"{pattern} holds no text files.")
    return readable


def format_of(path: Path) -> str:
    name = Path(path.stem if path.suffix.lower() in _COMPRESSIONS else path.name)
    formats = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
    return (formats | {".parquet": "parquet", ".pq": "parquet"}).get(name.suffix.lower(), "text")


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(40) == b"version https://git-lfs.github.com/spec/":
            raise UserError(
                f"{path}: this is a Git LFS pointer, not the file itself. "
                "Get the file by running this in its repository: git lfs install && git lfs pull"
            )


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def open_bytes(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow  # comes with datasets

        return io.BufferedReader(pyarrow.CompressedInputStream(open(path, "rb"), "zstd"))  # noqa: SIM115
    openers: dict[str, Any] = {".gz": gzip.open, ".gzip": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


def _encoding_of(path: Path, given: str) -> str | None:
    """A byte-order mark outranks the encoding given. None if the file is not text."""
    try:
        with open_bytes(path) as file:
            head = file.read(4096)
    except Exception as error:
        raise UserError(f"cannot read {path}: {error}") from None
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if given or not (even or odd):
        return (given or "utf-8") if "\0\0" not in head.decode(given or "utf-8", "replace") else None
    if max(even, odd) > max(len(head) / 4, 20 * min(even, odd)):  # Latin letters in UTF-16
        return "utf-16-le" if odd > even else "utf-16-be"
    controls = sum(byte < 9 or 13 < byte < 27 for byte in head)
    return "utf-8" if controls < max(3, len(head) / 100) else None


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every line end reads as a newline."""
    if not (found := _encoding_of(path, encoding)):
        raise UserError(f"{path} is not text, JSON, CSV, TSV or Parquet. If it is text, name its --encoding.")
    return io.TextIOWrapper(open_bytes(path), found, "wrenlm.mark")
