"""Reads the records of a JSON, CSV, TSV, Parquet or Arrow file."""

import ast
import csv
import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from extras.records.fields import has_words, is_prose, name_of, names
from extras.records.layouts import PROMPTS_AND_REPLIES, TEXTS
from extras.records.turns import turn_list
from parts import inputs
from parts.documents import excerpt
from parts.errors import UserError
from parts.inputs import InputFile, note_once, split_named
from parts.records import MAX_RECORD_CHARS, BrokenRecord, Records, first_few, leaves, lines_of, too_long

_SPACE = re.compile(r"\s*")
_NO_DELIMITER = "\uffff"  # In a table with a single column, a comma is part of the text.
_COLUMN_NAMES = TEXTS + PROMPTS_AND_REPLIES
_COLUMN_NAMES += names("id index name word title body label sentence smiles messages review comment lyrics")


def with_parsed_cells(found: Records) -> Records:
    """Parse the columns whose strings hold conversations, or lists that pandas wrote. Other JSON stays as text."""
    # In the first records, each cell votes for or against parsing its column.
    head = first_few(found)
    votes: Counter[str] = Counter()
    for _, record in head:
        if not isinstance(record, dict):
            continue
        for key, cell in record.items():
            if isinstance(cell, str) and cell not in ("", "[]"):
                votes[key] += 1 if _should_parse(cell) else -1
    keys = {key for key, count in votes.items() if count > 0}

    for position, record in chain(head, found):
        if keys and isinstance(record, dict):
            record |= {key: _parse_cell(record[key]) for key in keys & record.keys()}
        yield position, record


def _should_parse(cell: str) -> bool:
    value = _parse_cell(cell)
    is_python_literal = value is not cell and re.match(r"[\[{]+'", cell)
    has_exchanges = isinstance(value, list) and any(name_of(path) in PROMPTS_AND_REPLIES for path, _ in leaves(value))
    return bool(is_python_literal or has_exchanges or turn_list(value))


def _parse_cell(cell: object) -> object:
    """The list or dict that a cell spells out as JSON or as a Python literal. Any other cell is returned unchanged."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def records_of(file: InputFile, asked: list[str], header_line: int | None, quotes: bool | None) -> Records:
    if file.format in ("csv", "tsv"):
        return table_records(file, header_line, quotes)
    if file.format == "json":
        return json_document(file, asked)
    return columnar_records(file)


def records_in_list(items: list) -> Iterator[object]:
    """A list in place of a record is a batch of records, the turns of a conversation, or the lines of a text."""
    for item in _unbatched([items]):
        if isinstance(item, list):
            key = "messages" if turn_list(item) else "text"
            yield {key: item}
        else:
            yield item


def json_document(file: InputFile, asked: list[str]) -> Records:
    """The records inside the file's JSON value. If the file has several values in a row, those are the records."""
    with file.open_text() as stream:
        text = stream.read(inputs.MAX_JSON_BYTES + 1)
    inputs.check_json_size(len(text), file.path)  # A compressed file's size is only known now.

    values = []
    position = 0
    decoder = json.JSONDecoder()
    try:
        while True:
            space = _SPACE.match(text, position)
            if not space or space.end() >= len(text):
                break
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file.path}, line {error.lineno}: invalid JSON ({error.msg}). Repair it, or read it with --format=text."
        ) from None
    del text, space  # This frees the text, which the match also refers to.

    document = values[0] if len(values) == 1 else values
    for number, record in enumerate(_unwrap(document, asked, file.path), 1):
        yield f"record {number}", record


def _unbatched(items: list) -> Iterator[object]:
    """The items, with each list of records among them flattened. A list of turns stays whole."""
    for item in items:
        is_batch = isinstance(item, list) and any(isinstance(inner, dict) for inner in item) and not turn_list(item)
        if is_batch:
            yield from item
        else:
            yield item


def _unwrap(value: object, asked: list[str], path: Path) -> list:
    """The records in a list, {"data": [...]}, {"train": [...], "test": [...]}, a pandas table, or a single record."""
    if isinstance(value, list):
        return list(_unbatched(value))
    if not isinstance(value, dict):
        return [value]

    # A dict with a text or with turns is itself a record.
    nested = {key: member for key, member in value.items() if isinstance(member, list | dict)}
    has_text = any(name_of(key) in TEXTS + PROMPTS_AND_REPLIES and is_prose(member) for key, member in value.items())
    if has_text or any(turn_list(member) for member in nested.values()):
        return [value]

    # If the keys name splits, each record gets its key as the field "split".
    asked_keys = [key for key in nested if any(name.lower().startswith(f"{key.lower()}.") for name in asked)]
    if not asked_keys and len(nested) > 1 and all(map(split_named, nested)):
        with_splits = []
        for split, member in nested.items():
            for item in _unwrap(member, asked, path):
                as_record = item if isinstance(item, dict) else {"text": item}
                with_splits.append(as_record | {"split": split})
        return with_splits

    rows = _table_rows(value)
    if rows:
        return rows

    # Otherwise the records may be under one key: the one that the user named, or the only one with prose or words.
    with_words = [key for key in nested if any(has_words(leaf) for _, leaf in leaves(nested[key]))]
    keys = asked_keys
    if not keys:
        with_prose = [key for key in with_words if any(is_prose(leaf) for _, leaf in leaves(nested[key]))]
        keys = with_prose or with_words
    if len(keys) != 1:
        return [value]
    records_key = keys[0]
    asked_inside = [name.partition(".")[2] for name in asked]
    records = _unwrap(nested[records_key], asked_inside, path)
    if len(records) < 2:
        return [value]

    others = [key for key in value if key != records_key]
    if others:
        note_once(f"{path}: the records are under {records_key}. Not used: {', '.join(others):.300}")
    # A record stays under its key if the user's paths start with that key, or if it is not a dict.
    return [record if isinstance(record, dict) and not asked_keys else {records_key: record} for record in records]


def _table_rows(table: dict) -> list:
    """The rows of a table that is stored by columns, or as a map from ids to rows. Any other dict gives []."""
    members = list(table.values())
    types = set(map(type, members))

    # {"columns": [...], "data": [ROW, ...]} is what pandas writes with orient="split".
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):
        columns = list(map(str, table["columns"]))
        return [dict(zip(columns, row, strict=False)) if isinstance(row, list) else row for row in table["data"]]

    # {ID: ROW} or {ID: [ROW, ...]}
    if len(types) == 1 and _are_ids(table):
        rows: list = []
        for member in members:
            is_batch = isinstance(member, list) and not turn_list(member)
            rows += member if is_batch else [member]
        return rows

    # {COLUMN: [CELL, ...]}
    are_equal_lists = types == {list} and len(set(map(len, members))) == 1
    if are_equal_lists and not all(isinstance(cell, dict) for cell in members[0]):
        return [dict(zip(table, row, strict=True)) for row in zip(*members, strict=True)]

    # {COLUMN: {ID: CELL}}
    if types == {dict} and _are_ids(members[0]) and all(column.keys() == members[0].keys() for column in members):
        return [{name: column[key] for name, column in table.items()} for key in members[0]]
    return []


def _are_ids(keys: dict) -> bool:
    """Whether the keys are the ids of rows. The names of fields are few, and are not numbers."""
    are_many_or_numbers = len(keys) >= 10 or all(map(str.isdigit, keys))
    return are_many_or_numbers and not any(name_of(key) in _COLUMN_NAMES for key in keys)


def columnar_records(file: InputFile) -> Records:
    """The rows of a Parquet or Arrow file."""
    import pyarrow.parquet  # It is installed with datasets.

    with ExitStack() as stack:
        # These formats are read from their end, so a compressed file is unpacked first.
        stream = stack.enter_context(inputs.open_bytes(file.path))
        if file.path.suffix.lower() in inputs.COMPRESSIONS:
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked

        # Arrow has a file format, which starts with these bytes, and a streaming format.
        stream.seek(0)
        is_arrow_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if file.format == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(64, use_threads=False)
        elif is_arrow_file:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)

        # Only 64 rows at a time become Python objects.
        slices = (batch.slice(first, 64) for batch in batches for first in range(0, len(batch), 64))
        rows = chain.from_iterable(part.to_pylist() for part in slices)
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row


def table_records(file: InputFile, header_line: int | None, quotes: bool | None) -> Records:
    """The rows of a CSV or TSV file. A `header_line` of 0 means that there is no header, and None means to find it."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = lines_of(file)
    head = [*islice(lines, header_line or 0), *first_few(lines)]
    first, delimiter = _find_start(head, file, header_line, quotes)

    header: list[str] = []
    for number, row in _rows(chain(head[first - 1 :], lines), first, delimiter, quotes, file):
        if quotes is None and file.format == "tsv" and (row is None or _swallows_rows(row)):
            raise UserError(
                f"{file.path}, line {number}: a quotation mark seems to be part of the text, and not quoting. "
                "--quotes=false keeps every such mark as text; if the file does quote its fields, say --quotes=true."
            )

        # The first row is the header. In a table without one, the columns are named 1, 2, 3 and so on.
        if row and not header and header_line != 0:
            for name in map(str.strip, row):
                while name in header:  # Columns of the same name would overwrite each other.
                    name += " (again)"
                header.append(name)
            continue
        if row and not header:
            header = [str(index + 1) for index in range(len(row))]

        # A row may differ from the header in length only by blank cells or unnamed columns.
        record: object
        if row is None:
            record = BrokenRecord("invalid CSV (a stray or unclosed quote; if quotes are text, say --quotes=false)")
        elif not "".join(row).strip():
            record = None
        elif "".join(row[len(header) :]).strip() or "".join(header[len(row) :]):
            record = BrokenRecord(f"{len(row)} fields, where the header has {len(header)}")
        else:
            record = dict(zip(header, row, strict=False))
        yield f"line {number}", record


def _rows(
    lines: Iterable[str], first_line: int, delimiter: str, quotes: bool | None, file: InputFile
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row's line number and cells. The cells are None if the row's quoting is broken."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, quotechar=None if quotes is False else '"')
    while True:
        number = first_line + reader.line_num
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(file.path, number) from None
            yield number, None


def _swallows_rows(row: list[str]) -> bool:
    """Whether a quoted cell runs over several lines, each of which would be a whole row."""
    lines = [line.split("\t") for line in "\t".join(row).split("\n")]
    is_table = len(lines) > 1 and len(row) > 1 and all(len(line) == len(row) for line in lines)
    return is_table and all(line[0] and line[0].isdigit() == row[0].isdigit() for line in lines)


class _Row(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def _find_start(head: list[str], file: InputFile, header_line: int | None, quotes: bool | None) -> tuple[int, str]:
    """The line at which the table begins, below any titles, and the delimiter that this line uses."""
    has_excel_hint = re.match(r'"?sep=."?\n', "".join(head[:1]))  # Excel may write a first line such as sep=;
    top_line = 2 if has_excel_hint else 1
    first = header_line or top_line

    def rows_from(line: int, delimiter: str) -> list[list[str]]:
        return [row for _, row in _rows(head[line - 1 :], line, delimiter, quotes, file) if row]

    def delimiter_of(line: int) -> str:
        """The first delimiter that splits this row. The comma is tried last, because names may contain one."""
        for delimiter in "\t;|,":
            _, row = next(_rows(head[line - 1 :], line, delimiter, quotes, file), (line, None))
            if not row or len(row) == 1:
                continue
            if header_line != 0:
                return delimiter
            # Without a header, the delimiter may just be part of the first row's text. So most rows must agree.
            widths = [len(other) for other in rows_from(line, delimiter)]
            if 2 * widths.count(len(row)) > len(widths):
                return delimiter
        return _NO_DELIMITER

    # Any of the first five rows may be the header or a title, so each is split by its own delimiter.
    candidates: list[_Row] = []
    line = first
    while line <= len(head) and len(candidates) < 5:
        delimiter = delimiter_of(line)
        rows = _rows(head[line - 1 :], line, delimiter, quotes, file)
        _, cells = next(rows)
        if cells and any(cells):
            candidates.append(_Row(line, delimiter, cells))
        line, _ = next(rows, (len(head) + 1, None))
    if not candidates:
        return first, _NO_DELIMITER
    if header_line is not None:
        return first, candidates[0].delimiter

    # The header is the first row with a usual column name, or else the first that has text beyond its first cell.
    # A line without any delimiter may be the header of a single column, so it is not skipped as a title.
    named = [row for row in candidates if _looks_like_header(row.cells)]
    not_titles = [row for row in candidates if len(row.cells) == 1 or any(row.cells[1:])]
    line, delimiter, cells = (named or not_titles or candidates)[0]

    # A header without a usual name must look unlike data, and must have data below it.
    if not named:
        # pandas leaves the index column unnamed, and may name the next one 0.
        cells_to_check = cells if cells[0] else [cell for cell in cells if cell != "0"]
        has_data = any(map(_looks_like_data, cells_to_check))
        rows_below = rows_from(line, delimiter)[1:]
        has_data_below = any(_looks_like_data(cell) for row in rows_below for cell in row)
        later = [row for row in candidates if row.line > line]
        may_be_title = len(cells) == 1 and bool(later) and all(len(row.cells) > 1 for row in later)
        if may_be_title or has_data or not has_data_below:
            raise UserError(
                f"{file.path}: the header is missing or unclear. Line {line}, {excerpt(' '.join(cells), 50)}, may be "
                f"a title or a row, and not a header. If it is the header, add --header_line={line}; or give the "
                "header's line, or --header_line=0 for a table without one."
            )

    if line > first:
        note_once(f"{file.path}: the header is line {line}, and the lines above it are not read")
    return line, delimiter


def _looks_like_data(cell: str) -> bool:
    return is_prose(cell) or cell.isdigit()


def _looks_like_header(cells: list[str]) -> bool:
    """Whether a cell has a usual column name, and no cell is a number or prose. A question may name a column."""
    if not any("." not in cell and name_of(cell) in _COLUMN_NAMES for cell in cells):
        return False
    return not any(cell.strip().isdigit() or (is_prose(cell) and cell[-1] != "?") for cell in cells)
