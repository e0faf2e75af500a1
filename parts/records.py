"""Records: the lines of a JSON Lines file, their fields by dotted path, and the text of a simple record."""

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
Records = Iterator[tuple[str, object]]  # each record's position, such as "line 3", and the record or a BrokenRecord
MAX_RECORD_CHARS = 2**25
NOT_UTF8 = "undecodable bytes, so it is not UTF-8"

# Fields with these names describe a text, and are not part of it.
TAG = re.compile(r"(?i)(\b|_)(id|title|name|author|url|link|path|date|time|tag|keyword|category|topic|license)s?$|^$")
NOT_FOR_TRAINING = re.compile(r"(^|\.)meta(data)?($|\.)|rejected", re.I)

brief = reprlib.Repr()  # brief.repr shows a record in a message.
brief.maxstring, brief.maxdict, brief.maxlist = 70, 20, 4


class BrokenRecord(Exception):
    """Says why one record cannot be read. The records after it still can."""


class Fields(NamedTuple):
    """Paths, as the three flags give them: of a text, or else of a conversation."""

    text: list[str] = []
    prompt: list[str] = []  # any of these and of `reply` may hold a list of turns
    reply: list[str] = []

    @property
    def paths(self) -> list[str]:
        return self.text + self.prompt + self.reply


def value_at(value: object, path: str) -> object:
    """What a path such as article.text or answers.0 leads to, in any letter case. Through a list it leads to a list."""
    if isinstance(value, dict) and path in value:
        return value[path]
    before, _, last = path.rpartition(".")
    if before and last.isdecimal() and isinstance(items := value_at(value, before), list):
        return items[int(last)] if int(last) < len(items) else None
    if isinstance(value, list):
        return [found for item in value if (found := value_at(item, path)) is not None] or None
    if not isinstance(value, dict):
        return None
    wanted = path.strip().lower()
    for key, inner in value.items():
        name = str(key).strip().lower()
        if name == wanted:
            return inner
        if wanted.startswith(name + "."):
            return value_at(inner, wanted[len(name) + 1 :])
    return None


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each value that is not empty, with its path. A list of numbers is one value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        for item in value:
            yield from leaves(item, path)
    elif not is_empty(value):
        yield path, value


def is_empty(value: object) -> bool:
    return (not value and value != 0) or value != value  # pandas writes NaN for a missing value


def split_field(samples: list[Record]) -> str:
    """The field that says train, validation or test, if there is one."""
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
    """Up to 200, from which the layout is told; fewer if they are long."""
    head: list = []
    chars = 0
    while len(head) < 200 and chars < 2**22 and (item := next(items, None)):
        head.append(item)
        chars += len(str(item))
    return head


def lines_of(file: InputFile) -> Iterator[str]:
    with file.open_text() as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise too_long(file.path, number)
            yield line


def json_lines(file: InputFile) -> Records:
    for number, line in enumerate(lines_of(file), 1):
        line = line.lstrip("\ufeff")  # left by joining files
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            value = BrokenRecord(f"invalid JSON ({getattr(error, 'msg', 'nested too deeply, or too long a number')})")
        yield f"line {number}", value


def simple_text(record: Record, asked: Fields, labels: list[str]) -> str | None:
    """The text of a record that needs no judgement. Any other record gives None, and extras/records reads it.

    A simple record has a string in `text` and otherwise only short tags, or has strings where --text_field says.
    `labels` are the fields that name its domain and its split.
    """
    paths = asked.text or ["text"]
    texts = [value_at(record, path) for path in paths]
    if asked.prompt or not all(isinstance(text, str | None) for text in texts):
        return None
    for path, value in leaves(record):
        if path in paths or path in labels:
            continue
        if asked.text:
            may_say_to_skip = path.rpartition(".")[2].lower() in ("label", "weight")
            may_be_asked_for = "," in path  # The flag was split at its commas.
            is_harmless = not may_say_to_skip and not may_be_asked_for
        else:
            is_short = len(str(value)) < 300 and not str(value).rstrip().endswith(("?", "\uff1f"))
            is_harmless = bool(NOT_FOR_TRAINING.search(path) or (TAG.search(path) and is_short))
        if not is_harmless:
            return None
    return "\n\n".join(str(text) for text in texts if text)


def cleaned(text: str) -> str:
    """The text with every line end as a newline. It must be valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BrokenRecord(NOT_UTF8 if UNDECODABLE in text else "half of a surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
