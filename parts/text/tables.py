"""Records from CSV and TSV: finding the header and the delimiter, and telling quoting from quotation marks."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal, NamedTuple

from parts.errors import UserError
from parts.text import records
from parts.text.documents import excerpt
from parts.text.fields import BrokenRecord, names_text, note_once, plain
from parts.text.files import InputFile

_NO_DELIMITER = "\uffff"  # with a single column, a comma is part of the text
_USUAL_NAMES = {"id", "index", "name", "names", "word", "words", "title", "body", "label", "sentence", "smiles"}
_USUAL_NAMES |= {"prompt", "question", "instruction", "messages", "review", "comment", "lyrics", "line", "url"}


class _Start(NamedTuple):
    """The table as it would be if it began at this line."""

    line: int
    delimiter: str
    cells: list[str]
    below: list[list[str]]


def table_records(file: InputFile, header_line: int | None, quotes: bool | None) -> records.Records:
    csv.field_size_limit(records.MAX_RECORD_CHARS)
    lines = records.lines_of(file)
    head = list(islice(lines, header_line or 0))
    for line in islice(lines, 200):
        head.append(line)
        if sum(map(len, head)) > 2**22:
            break
    starts = _possible_starts(head, file, header_line or 1, quotes)
    if not (first := next(starts, None)):
        return
    start = _find_header([first, *islice(starts, 9)], file) if header_line is None else first
    rows = _rows(chain(head[start.line - 1 :], lines), start.line, start.delimiter, quotes, file)
    if header_line == 0:
        header = [str(number + 1) for number in range(len(start.cells))]
    else:
        header = [name + " (again)" * (name in start.cells[:index]) for index, name in enumerate(start.cells)]
        next(rows)
    is_tabbed = start.delimiter == "\t" or (file.format == "tsv" and start.delimiter == _NO_DELIMITER)
    for number, row in rows:
        if quotes is None and is_tabbed and (row is None or _swallows_rows(row)):
            raise UserError(
                f"{file.path}, line {number}: a quotation mark seems to be part of the text, and not quoting. "
                "--quotes=false keeps every such mark as text; if the file does quote its fields, say --quotes=true."
            )
        record: object
        if row is None:
            record = BrokenRecord("invalid CSV (a stray or unclosed quote; if quotes are text, say --quotes=false)")
        elif not "".join(row).strip():
            record = None
        elif "".join(row[len(header) :]).strip() or "".join(header[len(row) :]).strip():
            record = BrokenRecord(f"{len(row)} fields, where the header has {len(header)}")
        else:
            record = dict(zip(header, row, strict=False))
        yield f"line {number}", record


def _rows(
    lines: Iterable[str], first_line: int, delimiter: str, quotes: bool | None, file: InputFile
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's line number, and its cells; None where its quoting is broken."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, strict=True, quoting=quoting)
    while True:
        number = first_line + reader.line_num
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                records.check_length(records.MAX_RECORD_CHARS + 1, file.path, number)
            yield number, None


def _swallows_rows(row: list[str]) -> bool:
    """Whether a quoted cell runs over several lines, each of which would be a whole row."""
    if len(row) == 1 or not any("\n" in cell for cell in row):
        return False
    lines = [line.split("\t") for line in "\t".join(row).split("\n")]
    if not any("\t" in cell for cell in row) or len({len(line) for line in lines}) > 1:
        return False
    return all(line[0] and line[0].isdigit() == row[0].isdigit() for line in lines)


def _possible_starts(head: list[str], file: InputFile, first_line: int, quotes: bool | None) -> Iterator[_Start]:
    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
    for number, line in enumerate(head, 1):
        if hint := re.fullmatch(r'"?sep=(.)"?\n', line):  # Excel's
            delimiters = hint[1]
        elif number >= first_line and line.strip(delimiters + ' "\n'):
            unquoted = re.sub(r'"[^"]*("|$)', "", line) if quotes is not False else line
            delimiter = max(delimiters, key=unquoted.count)
            if "\t" in unquoted and file.format == "tsv":  # its text may have any number of commas
                delimiter = "\t"
            elif delimiter not in unquoted:
                delimiter = _NO_DELIMITER
            cells, *below = (row for _, row in _rows(head[number - 1 :], number, delimiter, quotes, file))
            cells = cells or line.rstrip("\n").split(delimiter)
            yield _Start(number, delimiter, cells, [row for row in below if row and "".join(row).strip()])


def _find_header(starts: list[_Start], file: InputFile) -> _Start:
    """Titles and notes may stand above it."""
    first = starts[0]
    table = next(filter(_fits_the_rows_below, starts), first)
    candidates = [start for start in starts if any(map(names_text, _names(start))) and all(map(_is_name, start.cells))]
    candidates.append(table)
    if _names(first) or len(" ".join(first.cells).split()) == 1:  # then commas in the text made it look like a title
        candidates.append(first)
    if start := next(filter(_is_header, candidates), None):
        if start is not first:
            note_once(f"{file.path}: the header is line {start.line}, and what stands above it is not read")
        return start
    raise UserError(
        f"{file.path}: the header is missing. Line {table.line}, {excerpt(' '.join(table.cells), 50)}, seems to be "
        "a row and not a header. --header_line=0 reads a table without one; "
        f"if that line does name the columns, say --header_line={table.line}"
    )


def _fits_the_rows_below(start: _Start) -> bool:
    """A title fills only the first cell, or has another number of cells than the table."""
    widths = Counter(map(len, start.below)).most_common(1)
    return bool(widths) and widths[0][0] == len(start.cells) and bool("".join(start.cells[1:]).strip())


def _names(start: _Start) -> list[str]:
    """The cells that are well-known names of columns, and not labels that recur further down."""
    return [
        cell
        for index, cell in enumerate(start.cells)
        if (names_text(cell) or plain(cell) in _USUAL_NAMES)
        and all(row[index : index + 1] != [cell] for row in start.below)
    ]


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= 3 and len(cell) <= 40


def _is_header(start: _Start) -> bool:
    """Whether it has a well-known name, or a short cell of another kind than the column beneath."""
    if _names(start) and (all(map(_is_name, start.cells)) or not any(cell.isdigit() for cell in start.cells)):
        return True
    if start.cells[0] == "" and all(map(_is_name, start.cells)):  # pandas leaves its index unnamed
        return True
    unlike = []
    for index, cell in enumerate(start.cells):
        kinds = [_kind(row[index]) for row in start.below if index < len(row) and row[index].strip()]
        unlike.append(_is_name(cell) and bool(cell.strip()) and kinds.count(_kind(cell)) <= len(kinds) / 20)
    if all(map(_is_name, start.cells)):
        return any(unlike) and not any(cell.strip().isdigit() for cell in start.cells[:1])
    return 2 * sum(unlike) >= len(unlike)


def _kind(cell: str) -> tuple[bool, ...]:
    cell = cell.strip()
    length = (_is_name(cell), len(cell) > 15, " " in cell)
    return *length, cell.isascii(), cell[:1].isupper(), cell[:1].isdigit(), cell[-1:].isalnum()
