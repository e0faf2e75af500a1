"""The records of a file: JSON whatever it is wrapped in, CSV, TSV, Parquet and Arrow."""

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

from extras.records.fields import has_words, is_prose, name_of, names
from extras.records.layouts import SIDES, TEXTS
from extras.records.turns import turn_list
from parts import inputs
from parts.documents import excerpt
from parts.errors import UserError
from parts.inputs import InputFile, note_once, split_named
from parts.records import MAX_RECORD_CHARS, BrokenRecord, Records, first_few, leaves, lines_of, too_long

_SPACE = re.compile(r"\s*")
_NO_DELIMITER = "\uffff"  # with a single column, a comma is part of the text
_COLUMNS = TEXTS + SIDES + names("id index name word title body label sentence smiles messages review comment lyrics")


def with_parsed_cells(found: Records) -> Records:
    """Parses the columns that mostly spell out turns, exchanges, or what pandas held. Other JSON is text to learn."""
    head, votes = first_few(found), Counter[str]()
    for key, cell in chain.from_iterable(record.items() for _, record in head if isinstance(record, dict)):
        if isinstance(cell, str) and cell not in ("", "[]"):
            value = _parsed(cell)
            is_python = value is not cell and re.match(r"[\[{]+'", cell)
            has_sides = isinstance(value, list) and any(name_of(path) in SIDES for path, _ in leaves(value))
            votes[key] += 1 if is_python or has_sides or turn_list(value) else -1
    keys = set(+votes)
    for position, record in chain(head, found):
        if keys and isinstance(record, dict):
            record |= {key: _parsed(record[key]) for key in keys & record.keys()}
        yield position, record


def _parsed(cell: object) -> object:
    """A table's cell holds a list as JSON, or as Python writes it."""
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
    """Where a record should be, a list is a batch of records, a conversation's turns, or a text's lines."""
    for item in _unbatched([items]):
        if isinstance(item, list):
            yield {"messages" if turn_list(item) else "text": item}
        else:
            yield item


def json_document(file: InputFile, asked: list[str]) -> Records:
    """The records within the file's one value, or its values if there are several."""
    with file.open_text() as stream:
        text = stream.read(inputs.MAX_JSON_BYTES + 1)
    inputs.check_json_size(len(text), file.path)  # a compressed file shows its size only now
    values, at, decode = [], 0, json.JSONDecoder().raw_decode
    try:
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            value, at = decode(text, space.end())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file.path}, line {error.lineno}: invalid JSON ({error.msg}). Repair it, or read it with --format=text."
        ) from None
    del text, space
    records = _unwrap(values[0] if len(values) == 1 else values, asked, file.path)
    yield from ((f"record {number}", record) for number, record in enumerate(records, 1))


def _unbatched(items: list) -> Iterator[object]:
    for item in items:
        is_batch = isinstance(item, list) and any(isinstance(inner, dict) for inner in item) and not turn_list(item)
        yield from item if is_batch else [item]


def _unwrap(value: object, asked: list[str], path: Path) -> list:
    """From a list, {"data": [...]}, {"train": [...], "test": [...]}, a table as pandas writes it, or one record."""
    if not isinstance(value, dict):
        return list(_unbatched(value)) if isinstance(value, list) else [value]
    inner = {key: member for key, member in value.items() if isinstance(member, list | dict)}
    is_record = any(name_of(key) in TEXTS + SIDES and is_prose(member) for key, member in value.items())
    if is_record or any(turn_list(member) for member in inner.values()):
        return [value]
    named = [key for key in inner if any(name.lower().startswith(f"{key.lower()}.") for name in asked)]
    if not named and len(inner) > 1 and all(map(split_named, inner)):
        records = [(key, record) for key in inner for record in _unwrap(inner[key], asked, path)]
        return [(record if isinstance(record, dict) else {"text": record}) | {"split": key} for key, record in records]
    if rows := _table_rows(value):
        return rows
    worded = [key for key in inner if any(has_words(leaf) for _, leaf in leaves(inner[key]))]
    keys = named or [key for key in worded if any(is_prose(leaf) for _, leaf in leaves(inner[key]))] or worded
    if len(keys) != 1 or len(records := _unwrap(inner[keys[0]], [name.partition(".")[2] for name in asked], path)) < 2:
        return [value]
    if others := [key for key in value if key != keys[0]]:
        note_once(f"{path}: the records are under {keys[0]}. Not used: {', '.join(others):.300}")
    return [record if isinstance(record, dict) and not named else {keys[0]: record} for record in records]


def _table_rows(table: dict) -> list:
    """The rows of a table that is stored by columns, or as a map from ids to rows. Empty if it is not one."""
    members, kinds = list(table.values()), set(map(type, table.values()))
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):  # pandas' "split"
        columns = list(map(str, table["columns"]))
        return [dict(zip(columns, row, strict=False)) if isinstance(row, list) else row for row in table["data"]]
    if len(kinds) == 1 and _are_ids(table):
        return [item for m in members for item in (m if isinstance(m, list) and not turn_list(m) else [m])]
    if kinds == {list} and len(set(map(len, members))) == 1 and not all(isinstance(v, dict) for v in members[0]):
        return [dict(zip(table, row, strict=True)) for row in zip(*members, strict=True)]
    if kinds == {dict} and _are_ids(members[0]) and all(column.keys() == members[0].keys() for column in members):
        return [{name: column[key] for name, column in table.items()} for key in members[0]]
    return []


def _are_ids(keys: dict) -> bool:
    """As opposed to the names of fields, which are few and are not numbers."""
    return (len(keys) >= 10 or all(map(str.isdigit, keys))) and not any(name_of(key) in _COLUMNS for key in keys)


def columnar_records(file: InputFile) -> Records:
    import pyarrow.parquet  # comes with datasets

    with ExitStack() as stack:
        stream = stack.enter_context(inputs.open_bytes(file.path))
        if file.path.suffix.lower() in inputs.COMPRESSIONS:  # these formats are read from their end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        stream.seek(0)
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if file.format == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(64, use_threads=False)
        elif has_footer:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        parts = (batch.slice(first, 64) for batch in batches for first in range(0, len(batch), 64))
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            yield f"row {number}", row


def table_records(file: InputFile, header_line: int | None, quotes: bool | None) -> Records:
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
        record: object
        if row and not header and header_line != 0:
            header = [name.strip() + " (again)" * (name in row[:index]) for index, name in enumerate(row)]
            continue
        header = header or [str(index + 1) for index in range(len(row or ()))]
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
    """Each row's line number, and its cells; None where its quoting is broken."""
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
    is_table = len(lines) > 1 and {len(line) for line in lines} == {len(row)} != {1}
    return is_table and all(line[0] and line[0].isdigit() == row[0].isdigit() for line in lines)


def _find_start(head: list[str], file: InputFile, header_line: int | None, quotes: bool | None) -> tuple[int, str]:
    """The line at which the table begins, below any titles, and its delimiter. That line decides the delimiter."""
    has_excels_hint = bool(re.match(r'"?sep=."?\n', "".join(head[:1])))
    first = header_line or 1 + has_excels_hint

    def rows_from(line: int, delimiter: str) -> list[list[str]]:
        return [row for _, row in _rows(head[line - 1 :], line, delimiter, quotes, file) if row]

    def delimiter_of(line: int) -> str:
        """The first that splits the row at this line. A comma comes last, since it also occurs within names."""
        for delimiter in "\t;|,":
            _, row = next(_rows(head[line - 1 :], line, delimiter, quotes, file), (line, None))
            if not row or len(row) == 1:
                continue
            # Without a header, the first row may only have a comma in its text. So most rows must agree with it.
            widths = [len(each) for each in rows_from(line, delimiter)] if header_line == 0 else [len(row)]
            if 2 * widths.count(len(row)) > len(widths):
                return delimiter
        return _NO_DELIMITER

    # The first few rows, each split in its own way. Any of them may be a title.
    candidates: list[tuple[int, str, list[str]]] = []
    line = first
    while line <= len(head) and len(candidates) < 5:
        delimiter = delimiter_of(line)
        rows = _rows(head[line - 1 :], line, delimiter, quotes, file)
        _, cells = next(rows)
        if cells and any(cells):
            candidates.append((line, delimiter, cells))
        line, _ = next(rows, (len(head) + 1, None))
    if not candidates:
        return first, _NO_DELIMITER
    if header_line is not None:
        return first, candidates[0][1]

    # The header is the first row with a usual name of a column; or else the first that fills more than one cell.
    # A line without any delimiter may be the header of a single column, so it is not taken for a title.
    named = [each for each in candidates if _names_columns(each[2])]
    untitled = [each for each in candidates if len(each[2]) == 1 or any(each[2][1:])]
    line, delimiter, cells = (named or untitled or candidates)[0]
    if not named:
        below = rows_from(line, delimiter)[1:]
        is_short = not any(is_prose(cell) or cell.isdigit() for cell in cells if cell != "0" or cells[0])
        has_data_below = any(is_prose(cell) or cell.isdigit() for row in below for cell in row)
        later = [(number, row) for number, _, row in candidates if number > line]
        may_be_title = len(cells) == 1 and later and all(len(row) > 1 for _, row in later)
        if may_be_title or not (is_short and has_data_below):
            raise UserError(
                f"{file.path}: the header is missing or unclear. Line {line}, {excerpt(' '.join(cells), 50)}, may be "
                f"a title or a row, and not a header. If it is the header, add --header_line={line}; or give the "
                "header's line, or --header_line=0 for a table without one."
            )
    if line > first:
        note_once(f"{file.path}: the header is line {line}, and what stands above it is not read")
    return line, delimiter


def _names_columns(cells: list[str]) -> bool:
    is_named = any("." not in cell and name_of(cell) in _COLUMNS for cell in cells)
    return is_named and not any(cell.strip().isdigit() or (is_prose(cell) and cell[-1] != "?") for cell in cells)
