"""Reads the records of a JSON Lines file, finds their fields by dotted path, and takes the text of a simple record."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from parts.errors import UserError
from parts.inputs import UNDECODABLE, InputFile, split_named

Record = dict[str, object]
Records = Iterator[tuple[str, object]]  # Each item is a position, such as "line 3", and a record or a BrokenRecord.
MAX_RECORD_CHARS = 2**25
NOT_UTF8 = "undecodable bytes, so it is not UTF-8"

# Fields with these names describe a text, and are not part of it.
TAG = re.compile(r"(?i)(\b|_)(id|title|name|author|url|link|path|date|time|tag|keyword|category|topic|license)s?$|^$")
NOT_FOR_TRAINING = re.compile(r"(^|\.)meta(data)?($|\.)|rejected", re.I)

brief = reprlib.Repr()  # brief.repr shows a record in a message.
brief.maxstring = 70
brief.maxdict = 20
brief.maxlist = 4


class BrokenRecord(Exception):
    """Says why one record cannot be read. The records after it still can."""


class Fields(NamedTuple):
    """The paths that --text_field gives for a text, or that --prompt_field and --reply_field give for a chat."""

    text: list[str] = []
    prompt: list[str] = []  # Any prompt field or reply field may hold a list of turns.
    reply: list[str] = []

    @property
    def paths(self) -> list[str]:
        return self.text + self.prompt + self.reply


def value_at(value: object, path: str) -> object:
    """The value at a dotted path such as article.text or answers.0, or None. Letter case is ignored."""
    if isinstance(value, dict) and path in value:
        return value[path]

    # A number at the end of the path is an index into a list.
    parent, _, last = path.rpartition(".")
    if parent and last.isdecimal():
        items = value_at(value, parent)
        if isinstance(items, list):
            return items[int(last)] if int(last) < len(items) else None

    # A path through a list gives a list, with the value from each item that has one.
    if isinstance(value, list):
        values = [value_at(item, path) for item in value]
        return [found for found in values if found is not None] or None
    if not isinstance(value, dict):
        return None

    # A key may match the whole path, or the start of it.
    wanted = path.strip().lower()
    for key, inner in value.items():
        name = str(key).strip().lower()
        if name == wanted:
            return inner
        if wanted.startswith(name + "."):
            return value_at(inner, wanted[len(name) + 1 :])
    return None


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yields (dotted path, value) for each nested value that is not empty. A list of numbers counts as one value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        for item in value:
            yield from leaves(item, path)
    elif not is_empty(value):
        yield path, value


def is_empty(value: object) -> bool:
    # pandas writes NaN for a missing value, and only NaN differs from itself.
    return (not value and value != 0) or value != value


def split_field(samples: list[Record]) -> str:
    """The field whose values name splits, such as train and test. If the samples have none, it is "split"."""
    for path, values in values_by_path(samples).items():
        if "train" in values and all(" " not in str(value) and split_named(str(value)) for value in values):
            return path
    return "split"


def values_by_path(records: list[Record]) -> dict[str, list]:
    values: dict[str, list] = {}
    for path, value in leaves(records):
        values.setdefault(path, []).append(value)
    return values


def too_long(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a record is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Check for an unclosed quote, or save the data as JSON Lines or as plain text."
    )


def first_few(items: Iterator) -> list:
    """Take the first 200 records, or fewer if they are long. The layout of a file is detected from them."""
    head: list = []
    chars = 0
    while len(head) < 200 and chars < 2**22:
        item = next(items, None)
        if not item:
            break
        head.append(item)
        chars += len(str(item))
    return head


def lines_of(file: InputFile) -> Iterator[str]:
    with file.open_text() as stream:
        read_line = partial(stream.readline, MAX_RECORD_CHARS + 1)  # The limit keeps an endless line out of memory.
        for number, line in enumerate(iter(read_line, ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise too_long(file.path, number)
            yield line


def json_lines(file: InputFile) -> Records:
    for number, line in enumerate(lines_of(file), 1):
        line = line.lstrip("\ufeff")  # Concatenating files leaves their byte-order marks at the starts of lines.
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply, or too long a number")
            value = BrokenRecord(f"invalid JSON ({reason})")
        yield f"line {number}", value


def simple_text(record: Record, asked: Fields, labels: list[str]) -> str | None:
    """The text of a simple record. Any other record gives None, and extras/records works out how to read it.

    A simple record has a string in `text` and otherwise only short tags, or has strings where --text_field says.
    `labels` are the fields that name its domain and its split.
    """
    paths = asked.text or ["text"]
    texts = [value_at(record, path) for path in paths]
    if asked.prompt or not all(isinstance(text, str | None) for text in texts):
        return None

    # The record is simple only if every other field can safely be ignored.
    for path, value in leaves(record):
        if path in paths or path in labels:
            continue
        if asked.text:
            may_say_to_skip = path.rpartition(".")[2].lower() in ("label", "weight")
            may_be_asked_for = "," in path  # --text_field is split at its commas, but may have meant this one name.
            can_be_ignored = not may_say_to_skip and not may_be_asked_for
        else:
            content = str(value)
            is_short_statement = len(content) < 300 and not content.rstrip().endswith(("?", "\uff1f"))
            can_be_ignored = bool(NOT_FOR_TRAINING.search(path) or (TAG.search(path) and is_short_statement))
        if not can_be_ignored:
            return None
    return "\n\n".join(str(text) for text in texts if text)


def cleaned(text: str) -> str:
    """Turn every line end into a newline. Text that is not valid Unicode raises BrokenRecord."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BrokenRecord(NOT_UTF8 if UNDECODABLE in text else "half of a surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
