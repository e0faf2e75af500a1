"""Finding input files, telling what each is, and opening them whatever their compression."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, cast

from parts.errors import UserError, note

UNDECODABLE = "\udcff"  # stands in for bytes that do not decode, so that readers can tell in which line they were
codecs.register_error("wrenlm.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
COMPRESSIONS = {".gz": gzip, ".gzip": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": None, ".zstd": None}
_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= {".jsonlines": "jsonl", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_CONTAINER = rb"PK\x03\x04|\xd0\xcf\x11\xe0"  # zip, and that of the older Office files
_UNREADABLE = [  # how a file begins, how its name ends, and what it then is
    (rb"\s*%PDF-", "", "a PDF: extract its text, as with pdftotext"),
    (_CONTAINER, r"\.(xls.?|ods|numbers)", "a spreadsheet: save it as CSV"),
    (_CONTAINER + rb"|\{\\rtf", r"\.(docx?|odt|epub|pptx?|pages|rtf)", "a formatted document: save it as plain text"),
    (rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x1f\x8b\x08|(?s:.{257})ustar[\0 ]", "", "an archive: unpack it"),
    (rb"SQLite format 3\0", "", "a database: export its table as CSV"),
]
# A name counts only if it says nothing else: LICENSE.md is a licence, and "licence to dream.txt" is a song.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying)(\.\w+)?|citation\.cff|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow", re.I
)
_PROJECT_JSON = re.compile(r"(package(-lock)?|[jt]sconfig(\.\w+)?|composer)\.json")  # These hold no records.
_CODE = re.compile(r"(?i).*\.(py|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|rs|go|java|kt|scala|cs|swift|rb|php|lua|jl|r|sh|toml)")
_SHARD_NUMBER = r"([-_.]\d+([-_]of[-_]\d+)?(-[0-9a-f]{16})?)?"  # as in test-00000-of-00001
_TWO_JSON_LINES = re.compile(r"[{\[][^\n]*[}\]]\s*\n\s*[{\[]")
_JSON_RECORD = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MOST_NAMED = 20
MAX_JSON_BYTES = 10**9  # a JSON document is held in memory, where it takes several times its size
note_once = cache(note)  # an input is read more than once


@dataclass
class InputFile:
    path: Path
    format: str  # text, json, jsonl, csv, tsv, parquet or arrow
    encoding: str
    split: str = ""  # train, val or test, if it was found in a folder of such files

    def open_text(self) -> IO[str]:
        """Every line end reads as a newline."""
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, "wrenlm.mark")


class _Unreadable(UserError):
    """A file of a kind that is not read. In a folder it is skipped."""


def find_files(pattern: str, format: str, encoding: str, omit: Container, skipped: Counter) -> list[InputFile]:
    """A file, or the files of a folder or a glob in a fixed order. Those that are left out are named and counted."""

    def skip(path: Path, kind: str, reason: str = "") -> None:
        skipped[kind] += 1
        if skipped[kind] <= _MOST_NAMED:
            note(f"skipping {reason or f'{path} ({kind})'}")

    path = Path(pattern).expanduser()
    if path.is_file():
        return [_examine(path, format, encoding)]
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file, and the input is read more than once. Save it to a file.")
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise UserError(f"there is no file or folder {pattern}. Check the path; a Hub dataset is hf:OWNER/NAME.")
    paths = [path for path in _files_within(matches, skip) if path.resolve() not in omit]

    beside_the_data = {path for path in paths if _ABOUT_THE_DATA.fullmatch(path.name)}
    if format != "text":
        beside_the_data |= {path for path in paths if _PROJECT_JSON.fullmatch(path.name)}
    if beside_the_data == set(paths):  # Then they are the data.
        beside_the_data.clear()
    files = []
    for path in paths:
        if path in beside_the_data:
            skip(path, "notes, licences and scripts beside the data")
            continue
        try:
            files.append(_examine(path, format, encoding))
        except _Unreadable as error:
            skip(path, "files that are not text", str(error))
    if not files:
        raise UserError(f"{pattern} holds no text files.")

    # Scripts beside records are not the data. But source code may also come with a few records of its own.
    scripts = [file for file in files if _CODE.fullmatch(file.path.name)]
    records = [file for file in files if file.format != "text" and not _CODE.fullmatch(file.path.name)]
    if records and scripts:
        if sum(file.path.stat().st_size for file in scripts) > sum(file.path.stat().st_size for file in records):
            raise UserError(
                f"{pattern} holds both source code, such as {scripts[0].path}, and records, such as {records[0].path}. "
                "Choose one kind with a glob, or add --format=text to learn all the files as they are."
            )
        for file in scripts:
            skip(file.path, "notes, licences and scripts beside the data")
        files = [file for file in files if not _CODE.fullmatch(file.path.name)]
    _mark_splits(files, pattern)
    return files


def _files_within(paths: list[Path], skip: Callable[[Path, str], None]) -> list[Path]:
    """These files and all files within these folders, sorted, without the hidden ones."""
    files = set()
    visited = set()  # Links between folders may form a loop.
    waiting = list(paths)
    while waiting:
        path = waiting.pop()
        if not path.is_dir():
            files.add(path)
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            for entry in sorted(path.iterdir()):
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    skip(entry, "hidden files or folders")
                else:
                    waiting.append(entry)
    return sorted(files, key=lambda path: path.parts)


@lru_cache(1000)
def split_named(name: str) -> str:
    """The split that any word of the name stands for: "train", "val" or "test"; or else "" for none."""
    return next((_SPLITS[word] for word in re.split("[^a-z]+", name.lower()) if word in _SPLITS), "")


def _mark_splits(files: list[InputFile], pattern: str) -> None:
    """A file belongs to a split if its own name, or the name of a folder above it, says so."""
    root = os.path.commonpath([file.path.absolute().parent for file in files])
    # test.py is source code, and no split.
    paths = [
        file.path.absolute().relative_to(root) if not _CODE.fullmatch(file.path.name) else Path() for file in files
    ]
    split_of = _splits_by_name({part for path in paths for part in [path, *path.parents] if part.name})
    splits = [next((split_of[part] for part in [*path.parents[::-1], path] if part in split_of), "") for path in paths]
    if set(splits) == {"val", "test"}:
        raise UserError(f"{pattern} has a validation split and a test split, but none to train on. Name one of them.")
    if len(set(splits)) > 1:  # A single split by itself is what the user asked for.
        for file, split in zip(files, splits, strict=True):
            file.split = split


def _splits_by_name(paths: set[Path]) -> dict[Path, str]:
    """A name is a split if it says nothing else, or if it differs from a sibling's only in that word.

    So test.txt is one, and so is wiki.test.txt beside wiki.train.txt. "blood test.md" is not.
    """
    found = {}
    siblings: dict[tuple, dict[Path, str]] = defaultdict(dict)  # by folder, and by the rest of the name
    for path in paths:
        name = path.name.lower()
        for word in re.finditer("[a-z]+", name):
            if split := _SPLITS.get(word[0]):
                before, after = name[: word.start()], name[word.end() :]
                if not before and re.fullmatch(_SHARD_NUMBER, after.removesuffix(_all_suffixes(path))):
                    found[path] = split
                siblings[path.parent, re.sub(r"\d+", "", f"{before}*{after}")][path] = split
    for splits in siblings.values():
        if len(set(splits.values())) > 1:
            found |= splits
    return found


def _all_suffixes(path: Path) -> str:
    """The file's type and its compression, as in ".jsonl.gz"."""
    return _plain_suffix(path) + (path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else "")


def would_be_garbled(file: InputFile) -> bool:
    """Whether the file is valid UTF-8 with more than ASCII in it, but is about to be read in another encoding."""
    if file.format in ("parquet", "arrow", "hf") or codecs.lookup(file.encoding).name.startswith("utf"):
        return False
    is_ascii = True
    try:
        with io.TextIOWrapper(open_bytes(file.path), "utf-8") as stream:
            while block := stream.read(2**20):
                is_ascii = is_ascii and block.isascii()
    except UnicodeDecodeError:
        return False
    return not is_ascii


def _examine(path: Path, format: str, encoding: str) -> InputFile:
    refuse_lfs_pointer(path)
    try:
        with open_bytes(path) as stream:
            head = stream.read(4096)
        marked = json.detect_encoding(head)
        if not encoding or marked in ("utf-8-sig", "utf-16", "utf-32"):  # a byte-order mark outranks --encoding
            encoding = marked
        file = InputFile(path, format_by_name(path) if format == "auto" else format, encoding)
        with file.open_text() as text_stream:
            text = text_stream.read(4096)
            text += text_stream.read(2**20) if text.lstrip().startswith(("{", "[")) else ""
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {path}: {error}") from None
    for start, suffix, kind in _UNREADABLE:
        if re.match(start, head) and re.match(suffix, path.suffix.lower()):
            raise _Unreadable(f"{path}: this is {kind}.")
    if format == "auto" and head.startswith((b"PAR1\x15", b"ARROW1\0\0")):
        file.format = "parquet" if head.startswith(b"PAR1") else "arrow"
    if file.format == "text" and ("\0\0" in text or (b"\0" in head and UNDECODABLE in text)):
        raise _Unreadable(f"{path}: this is not text, JSON, CSV, Parquet or Arrow. If it is text, name its --encoding.")
    # Files are often named for the one kind of JSON and hold the other, or have no telling name at all.
    has_lines = _TWO_JSON_LINES.match(text := text.lstrip())
    if file.format == "json" or (file.format == "jsonl" and text.startswith("[")):
        file.format = "jsonl" if has_lines else "json"
    elif (format, file.format) == ("auto", "text") and _JSON_RECORD.match(text):
        file.format = "jsonl" if has_lines else "text" if _plain_suffix(path)[1:].isalpha() else "json"
    if file.format == "json":
        check_json_size(path.stat().st_size, path)
    return file


def check_json_size(size: int, path: Path) -> None:
    if size > MAX_JSON_BYTES:
        raise UserError(
            f"{path} is one JSON document of over {MAX_JSON_BYTES // 10**6:,} MB, too much to hold. Save it as JSON "
            "Lines, which may have any size: jq -cn --stream 'fromstream(1|truncate_stream(inputs))' FILE"
        )


def _plain_suffix(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()


def format_by_name(path: Path) -> str:
    return _FORMATS.get(_plain_suffix(path), "text")


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(40) == b"version https://git-lfs.github.com/spec/":
            raise UserError(
                f"{path}: this is a Git LFS pointer, not the file itself. "
                "Get the file by running this in its repository: git lfs install && git lfs pull"
            )


def open_bytes(path: Path) -> IO[bytes]:
    if module := COMPRESSIONS.get(path.suffix.lower(), io):
        return cast(IO[bytes], module.open(path, "rb"))
    import pyarrow  # comes with datasets

    return io.BufferedReader(pyarrow.input_stream(str(path), "zstd"))
