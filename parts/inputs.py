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
from collections import Counter
from collections.abc import Container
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
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying)([-_.].*)?|citation\.cff|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow", re.I
)
_CODE = re.compile(r"(?i).*\.(py|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|rs|go|java|kt|scala|cs|swift|rb|php|lua|jl|r|sh)")
_PROJECT_FILES = {"package.json", "pyproject.toml", "setup.py", "Cargo.toml", "go.mod", "pom.xml", "CMakeLists.txt"}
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
    """A file, or in a fixed order the files of a folder or a glob. Those left out are named, and counted."""

    def skip(path: Path, kind: str, reason: str = "") -> None:
        skipped[kind] += 1
        if skipped[kind] <= _MOST_NAMED:
            note(f"skipping {reason or f'{path} ({kind})'}")

    path = Path(pattern).expanduser()
    if path.is_file():
        return [_examine(path, format, encoding)]
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file, and the input is read more than once. Save it to a file.")
    waiting = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not waiting:
        raise UserError(f"there is no file or folder {pattern}. Check the path; a Hub dataset is hf:OWNER/NAME.")
    paths, visited = set(), set()
    while waiting:
        if not (path := waiting.pop()).is_dir():
            paths |= set() if path.resolve() in omit else {path}
        elif path.resolve() not in visited:  # links may form a loop
            visited.add(path.resolve())
            for entry in sorted(path.iterdir()):
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    skip(entry, "hidden files or folders")
                else:
                    waiting.append(entry)
    is_checkout = format in ("auto", "text") and _is_checkout(paths)
    has_records = format == "auto" and any(format_by_name(path) != "text" for path in paths)
    extras = {p for p in paths if _ABOUT_THE_DATA.fullmatch(p.name) or (has_records and _CODE.fullmatch(p.name))}
    files = []
    for path in sorted(paths, key=lambda path: path.parts):
        if path in extras and extras != paths and not is_checkout:
            skip(path, "notes, licences and scripts beside the data")
            continue
        try:
            files.append(_examine(path, "text" if is_checkout else format, encoding))
        except _Unreadable as error:
            skip(path, "files that are not text", str(error))
    if not files:
        raise UserError(f"{pattern} holds no text files.")
    if not is_checkout:
        _mark_splits(files, pattern)
    return files


def _is_checkout(paths: set[Path]) -> bool:
    """As opposed to a folder of data, with the script that made it."""
    code = [path.stat().st_size for path in paths if _CODE.fullmatch(path.name)]
    data = [path.stat().st_size for path in paths if format_by_name(path) != "text" or path.suffix == ".txt"]
    is_project = any(path.name in _PROJECT_FILES for path in paths)
    return bool(code) and (is_project or sum(code) > sum(data) or len(code) > 2 * len(data))


@lru_cache(1000)
def split_named(name: str, between_words: str = r"[^a-z]+") -> str:
    return next((_SPLITS[word] for word in re.split(between_words, name.lower()) if word in _SPLITS), "")


def _mark_splits(files: list[InputFile], pattern: str) -> None:
    """Beside a train file any word of a name counts, as in wiki.test.txt. Otherwise a whole name must, as in test/."""
    root = os.path.commonpath([file.path.absolute().parent for file in files])
    names = [str(file.path.absolute().relative_to(root)) for file in files]
    if "train" not in (splits := list(map(split_named, names))):
        splits = [split_named(name, r"[\\/.]|[-_]\d") for name in names]
    if set(splits) == {"val", "test"}:
        raise UserError(f"{pattern} has a validation split and a test split, but none to train on. Name one of them.")
    for file, split in zip(files, splits, strict=True):
        file.split = split if len(set(splits)) > 1 else ""  # a split by itself is what was asked for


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
