"""Finds the input files, detects the format, encoding and split of each, and opens them with any compression."""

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

UNDECODABLE = "\udcff"  # It replaces bytes that do not decode, so that a reader can tell which line they were in.
codecs.register_error("wrenlm.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
COMPRESSIONS = {".gz": gzip, ".gzip": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": None, ".zstd": None}
_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= {".jsonlines": "jsonl", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_CONTAINER = rb"PK\x03\x04|\xd0\xcf\x11\xe0"  # Zip files and older Office files begin with these bytes.
_UNREADABLE = [  # Each entry is (pattern of the first bytes, pattern of the suffix, what to tell the user).
    (rb"\s*%PDF-", "", "a PDF: extract its text, as with pdftotext"),
    (_CONTAINER, r"\.(xls.?|ods|numbers)", "a spreadsheet: save it as CSV"),
    (_CONTAINER + rb"|\{\\rtf", r"\.(docx?|odt|epub|pptx?|pages|rtf)", "a formatted document: save it as plain text"),
    (rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x1f\x8b\x08|(?s:.{257})ustar[\0 ]", "", "an archive: unpack it"),
    (rb"SQLite format 3\0", "", "a database: export its table as CSV"),
]
# These files describe a dataset. The whole name must match: LICENSE.md is a licence, "licence to dream.txt" a song.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying)(\.\w+)?|citation\.cff|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow", re.I
)
_PROJECT_JSON = re.compile(r"(package(-lock)?|[jt]sconfig(\.\w+)?|composer)\.json")  # These hold no records.
_CODE = re.compile(r"(?i).*\.(py|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|rs|go|java|kt|scala|cs|swift|rb|php|lua|jl|r|sh|toml)")
_SHARD_NUMBER = r"([-_.]\d+([-_]of[-_]\d+)?(-[0-9a-f]{16})?)?"  # as in test-00000-of-00001
_TWO_JSON_LINES = re.compile(r"[{\[][^\n]*[}\]]\s*\n\s*[{\[]")
_JSON_RECORD = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MAX_SKIP_NOTES = 20  # For each reason to skip a file, only this many files are named.
MAX_JSON_BYTES = 10**9  # A JSON document is held in memory, where it takes several times its size.
note_once = cache(note)  # The input is read more than once, and its notes should not repeat.


@dataclass
class InputFile:
    path: Path
    format: str  # text, json, jsonl, csv, tsv, parquet or arrow
    encoding: str
    split: str = ""  # It is train, val or test if the input's files are named after their splits.

    def open_text(self) -> IO[str]:
        """Open the file as text, in which every kind of line end becomes a newline."""
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, "wrenlm.mark")


class _Unreadable(UserError):
    """The file is of a kind that cannot be read, such as a PDF. Within a folder, such a file is skipped."""


def find_files(pattern: str, format: str, encoding: str, omit: Container, skipped: Counter) -> list[InputFile]:
    """The files that `pattern` names, in a fixed order. Skipped files get a note, and are counted in `skipped`."""

    def skip(path: Path, kind: str, reason: str = "") -> None:
        skipped[kind] += 1
        if skipped[kind] <= _MAX_SKIP_NOTES:
            description = reason or f"{path} ({kind})"
            note(f"skipping {description}")

    # The pattern may name a file, a folder or a glob.
    path = Path(pattern).expanduser()
    if path.is_file():
        return [_examine(path, format, encoding)]
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file, and the input is read more than once. Save it to a file.")
    if path.is_dir():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise UserError(f"there is no file or folder {pattern}. Check the path; a Hub dataset is hf:OWNER/NAME.")
    paths = [path for path in _files_within(matches, skip) if path.resolve() not in omit]

    # Files such as a README are skipped, and so are files that are not text.
    beside_the_data = {path for path in paths if _ABOUT_THE_DATA.fullmatch(path.name)}
    if format != "text":
        beside_the_data |= {path for path in paths if _PROJECT_JSON.fullmatch(path.name)}
    if beside_the_data == set(paths):  # If there is nothing else, these files are the data.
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

    # Scripts beside records are skipped. But if the scripts are larger, they may be the data, so the user must choose.
    scripts = [file for file in files if _CODE.fullmatch(file.path.name)]
    records = [file for file in files if file.format != "text" and not _CODE.fullmatch(file.path.name)]
    if records and scripts:
        script_bytes = sum(file.path.stat().st_size for file in scripts)
        record_bytes = sum(file.path.stat().st_size for file in records)
        if script_bytes > record_bytes:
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
    """The split that a word of the name stands for: "train", "val" or "test". It is "" if no word does."""
    for word in re.split("[^a-z]+", name.lower()):
        if word in _SPLITS:
            return _SPLITS[word]
    return ""


def _mark_splits(files: list[InputFile], pattern: str) -> None:
    """A file belongs to a split if its own name, or the name of a folder above it, says so."""
    root = os.path.commonpath([file.path.absolute().parent for file in files])
    paths = []
    for file in files:
        if _CODE.fullmatch(file.path.name):  # test.py is source code and not a split, so it gets an empty path.
            paths.append(Path())
        else:
            paths.append(file.path.absolute().relative_to(root))
    files_and_folders = {part for path in paths for part in [path, *path.parents] if part.name}
    split_of = _splits_by_name(files_and_folders)

    # The outermost name that is a split decides.
    splits = []
    for path in paths:
        named = [split_of[part] for part in [*path.parents[::-1], path] if part in split_of]
        splits.append(named[0] if named else "")

    if set(splits) == {"val", "test"}:
        raise UserError(f"{pattern} has a validation split and a test split, but none to train on. Name one of them.")
    if len(set(splits)) > 1:  # If all files have the same split, the user asked for it, so it is not marked.
        for file, split in zip(files, splits, strict=True):
            file.split = split


def _splits_by_name(paths: set[Path]) -> dict[Path, str]:
    """A name is a split if it is only a split's word, or if it differs from a sibling's name only in that word.

    So test.txt is a split, and so is wiki.test.txt beside wiki.train.txt. "blood test.md" is not.
    """
    found = {}
    siblings: dict[tuple, dict[Path, str]] = defaultdict(dict)  # The key is (folder, the rest of the name).
    for path in paths:
        name = path.name.lower()
        for word in re.finditer("[a-z]+", name):
            split = _SPLITS.get(word[0])
            if not split:
                continue
            before = name[: word.start()]
            after = name[word.end() :]
            if not before and re.fullmatch(_SHARD_NUMBER, after.removesuffix(_all_suffixes(path))):
                found[path] = split
            rest_of_name = re.sub(r"\d+", "", f"{before}*{after}")
            siblings[path.parent, rest_of_name][path] = split

    # Siblings count as splits only if they name at least two different ones.
    for splits in siblings.values():
        if len(set(splits.values())) > 1:
            found |= splits
    return found


def _all_suffixes(path: Path) -> str:
    """The file's type and its compression, as in ".jsonl.gz"."""
    compression = path.suffix.lower() if path.suffix.lower() in COMPRESSIONS else ""
    return _plain_suffix(path) + compression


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
    """Detect the file's encoding and format from its name and its first bytes."""
    refuse_lfs_pointer(path)

    # Read the start of the file, both as bytes and as text.
    try:
        with open_bytes(path) as stream:
            head = stream.read(4096)
        detected = json.detect_encoding(head)
        has_byte_order_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
        if not encoding or has_byte_order_mark:  # A byte-order mark overrides --encoding.
            encoding = detected
        file = InputFile(path, format_by_name(path) if format == "auto" else format, encoding)
        with file.open_text() as text_stream:
            text = text_stream.read(4096)
            if text.lstrip().startswith(("{", "[")):  # It may be JSON Lines with a long first line.
                text += text_stream.read(2**20)
    except Exception as error:  # Each decompressor raises its own kinds of error.
        raise UserError(f"cannot read {path}: {error}") from None

    # Binary files are recognised by their first bytes. Only Parquet and Arrow can be read.
    for magic_bytes, suffix, kind in _UNREADABLE:
        if re.match(magic_bytes, head) and re.match(suffix, path.suffix.lower()):
            raise _Unreadable(f"{path}: this is {kind}.")
    if format == "auto" and head.startswith((b"PAR1\x15", b"ARROW1\0\0")):
        file.format = "parquet" if head.startswith(b"PAR1") else "arrow"
    looks_binary = "\0\0" in text or (b"\0" in head and UNDECODABLE in text)
    if file.format == "text" and looks_binary:
        raise _Unreadable(f"{path}: this is not text, JSON, CSV, Parquet or Arrow. If it is text, name its --encoding.")

    # The content decides between JSON and JSON Lines, because the suffix is often the wrong one, or missing.
    text = text.lstrip()
    has_lines = _TWO_JSON_LINES.match(text)
    if file.format == "json" or (file.format == "jsonl" and text.startswith("[")):
        file.format = "jsonl" if has_lines else "json"
    elif format == "auto" and file.format == "text" and _JSON_RECORD.match(text):
        if has_lines:
            file.format = "jsonl"
        elif not _plain_suffix(path)[1:].isalpha():  # A file with a suffix such as .txt stays text.
            file.format = "json"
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
    """The file's type without its compression: ".jsonl" for train.jsonl.gz."""
    name = path.stem if path.suffix.lower() in COMPRESSIONS else path.name
    return Path(name).suffix.lower()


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
    module = COMPRESSIONS.get(path.suffix.lower(), io)
    if module:
        return cast(IO[bytes], module.open(path, "rb"))

    import pyarrow  # It reads zstd, and is installed with the datasets package.

    return io.BufferedReader(pyarrow.input_stream(str(path), "zstd"))
