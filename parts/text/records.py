"""Records from JSON Lines, JSON, CSV, TSV and Parquet."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

from parts.errors import UserError
from parts.text.fields import names_text
from parts.text.files import format_of, is_compressed, open_bytes, open_text

MAX_RECORD_CHARS = 2**25
_SPACE = re.compile(r"\s*")


class Broken(str):
    """Takes the place of a record that could not be read, and says why."""


Records = Iterator[tuple[str, Any]]  # each record's position, such as "line 3", and the record


def read_records(path: Path, encoding: str) -> Records:
    kind = format_of(path)
    if kind == "parquet":
        yield from _parquet(path)
        return
    with open_text(path, encoding) as file:
        head = file.read(2**20).lstrip()
    with open_text(path, encoding) as file:
        if kind in ("csv", "tsv"):
            yield from _table(_lines(file, path), "\t,;|" if kind == "tsv" else ",;\t|", path)
        elif not head.startswith("[") and (kind == "jsonl" or re.match(r"\{[^\n]*\}\s*\n\s*\{", head)):
            yield from _json_lines(_lines(file, path))
        else:
            yield from _json_values(file, path)


def _too_long(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a record is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Check for an unclosed quote, split the record, or save it as plain text, which has no limit."
    )


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(path, number)
        yield line


def _json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff")  # left by joining files
        try:
            yield f"line {number}", json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            yield f"line {number}", Broken(f"invalid JSON ({getattr(error, 'msg', error)})")


def _json_values(file: IO[str], path: Path) -> Records:
    """The items of a JSON array, or values one after another, with only one of them in memory at a time."""
    text, at, line, in_array, wants_comma = "", 0, 1, False, False
    decode = json.JSONDecoder().raw_decode

    def read_more() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_RECORD_CHARS:
            raise _too_long(path, line)
        more = file.read(min(max(2**20, len(text) - at), MAX_RECORD_CHARS + 1 - (len(text) - at)))
        text, at = text[at:] + more, 0
        return bool(more)

    def invalid(reason: str, at_line: int) -> UserError:
        return UserError(
            f"{path}, line {at_line}: invalid JSON ({reason}). What follows cannot be read: repair the file."
        )

    while at < len(text) or read_more():
        if text[at].isspace():
            end = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        elif text[at] == ("]" if in_array else "["):
            end, in_array, wants_comma = at + 1, not in_array, False
        elif wants_comma:
            if text[at] != ",":
                raise invalid("a comma is missing", line)
            end, wants_comma = at + 1, False
        else:
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                error_line = line + text.count("\n", at, error.pos)
                if (error.msg.startswith("Unterminated") or error.pos > len(text) - 16) and read_more():
                    continue
                raise invalid(error.msg, error_line) from None
            yield from ((f"line {line}", record) for record in ([value] if in_array else _unwrapped(value)))
            wants_comma = in_array
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise invalid("the array never ends", line)


def _unwrapped(value: Any) -> list[Any]:
    """The records of a file such as {"data": [...]}."""
    if isinstance(value, dict) and not any(map(names_text, value)):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            return lists[0]
    return [value]


def _table(lines: Iterator[str], delimiters: str, path: Path) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    skipped, first = next(((n, line) for n, line in enumerate(lines) if line.strip(delimiters + " \n")), (0, ""))
    if hint := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's
        delimiters, first, skipped = hint[1], next(lines, ""), skipped + 1
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = max(delimiters, key=unquoted.count)
    # With a single column nothing delimits, and a comma is part of the text.
    rows = csv.reader(chain([first], lines), delimiter=delimiter if delimiter in unquoted else "\uffff", strict=True)
    header: list[str] = []
    while True:
        line = skipped + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(path, line) from None
            yield f"line {line}", Broken("invalid CSV (a stray or unclosed quote, or the first line is not the header)")
            continue
        if not header:
            header = [name + " (again)" * (name in row[:i]) for i, name in enumerate(row)]
        elif not "".join(row).strip():
            yield f"line {line}", None
        elif "".join(row[len(header) :]).strip() or "".join(header[len(row) :]).strip():
            yield f"line {line}", Broken(f"{len(row)} fields, where the header has {len(header)}")
        else:
            yield f"line {line}", dict(zip(header, row, strict=False))


def _parquet(path: Path) -> Records:
    import pyarrow.parquet  # comes with datasets

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if is_compressed(path):  # Parquet is read from its end
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(64, use_threads=False) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
