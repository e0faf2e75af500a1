"""Records from JSON Lines, and from JSON of any size, whatever they are wrapped in."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import cast

from parts.errors import UserError
from parts.text.conversations import turn_list
from parts.text.fields import (
    BULK,
    BrokenRecord,
    Record,
    lies_under,
    names_text,
    note_once,
    plain,
    text_weight,
    value_at,
)
from parts.text.files import InputFile
from parts.text.json_scanner import LONG, Scanner
from parts.text.records import Records, check_length, lines_of

_HELD_CHARS = 2**22  # a longer list is read an item at a time


def json_lines(file: InputFile) -> Records:
    for number, line in enumerate(lines_of(file), 1):
        line = line.lstrip("\ufeff")  # left by joining files
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            value = BrokenRecord(f"invalid JSON ({getattr(error, 'msg', error)})")
        for record in value if isinstance(value, list) and not turn_list(value) else [value]:
            yield f"line {number}", record


def json_values(file: InputFile, asked: list[str]) -> Records:
    """The items of an array, the records that an object wraps, or values one after another."""
    with file.open_text() as stream:
        scanner, count = Scanner(stream, file.path), 0
        while start := scanner.peek():
            line, count = scanner.line, count + 1
            if start == "[":
                for _ in scanner.entries("]"):
                    position, item = f"line {scanner.line}", scanner.value()
                    is_batch = isinstance(item, list) and _holds_records(item) and not turn_list(item)
                    for record in cast(list, item) if is_batch else [item]:
                        yield position, record
                continue
            scanner.held, scanner.streamed = 0, ""
            value = yield from _stream_long_list(scanner, asked, "")
            if scanner.streamed:
                continue
            records = _unwrap(value, asked, file.path, alone=count == 1 and not scanner.peek())
            for number, record in enumerate(records, 1):
                yield (f"line {line}" if record is value else f"record {number} from line {line} on"), record


def _unwrap(value: object, asked: list[str], path: Path, alone: bool) -> list:
    """The records within one value: {"data": [...]}, a table as pandas writes it, or else the value itself."""
    if not isinstance(value, dict) or not value:
        return [value]
    if alone and (rows := _table_rows(value)):
        return rows
    if any(map(turn_list, value.values())):
        return [value]
    if named := [key for key in value if _within(asked, key)]:
        return _named_records(value, named, asked, path) if alone else [value]
    if any(names_text(key) and not (isinstance(inner, list) and _holds_records(inner)) for key, inner in value.items()):
        return [value]
    weights = {key: text_weight(inner) + len(str(inner)) / 1000 for key, inner in value.items()}
    training = _training_splits(value)
    heaviest = max(training or weights, key=lambda key: weights[key])
    inner = value[heaviest]
    if not training and weights[heaviest] < BULK * sum(weights[k] for k in value if isinstance(value[k], list | dict)):
        return [value]
    if isinstance(inner, list) and _holds_records(inner):
        records = inner
    elif isinstance(inner, list) and alone:
        records = [{heaviest: item} for item in inner]
    elif len(records := _unwrap(inner, asked, path, alone)) == 1:
        return [value]
    _mention_left_out({key: value[key] for key in value if key != heaviest}, path)
    return records


def _training_splits(members: Record) -> list[str]:
    """It is the one to read, even if the test split beside it is larger."""
    lists = [key for key, member in members.items() if isinstance(member, list | dict)]
    return [key for key in lists if plain(key) == "train" and text_weight(members[key])]


def _within(asked: list[str], key: str) -> list[str]:
    """The rest of each path that begins with `key`."""
    return [name.partition(".")[2] for name in asked if plain(name.partition(".")[0]) == plain(key)]


def _named_records(value: Record, keys: list[str], asked: list[str], path: Path) -> list:
    """--text_field leads into these keys, so each record stays under its key."""
    records = []
    for key in keys:
        inner = value[key]
        if names_text(key) and not (isinstance(inner, list) and _holds_records(inner)):
            return [value]
        items = inner if isinstance(inner, list) else _unwrap(inner, _within(asked, key), path, alone=True)
        if len(items) == 1:
            return [value]
        records += [{key: item} for item in items]
    return records


def _holds_records(items: list) -> bool:
    return any(isinstance(item, dict) for item in items[:10])


def _table_rows(table: dict) -> list:
    """The rows of a table that is stored by columns, or as a map from ids to rows. Empty if it is not one."""
    members = list(table.values())
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):  # pandas' "split"
        names = list(map(str, table["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in table["data"]]
    if all(isinstance(m, list) and len(m) == len(members[0]) and not _holds_records(m) for m in members):
        return [dict(zip(table, row, strict=True)) for row in zip(*members, strict=True)]
    are_alike = all(isinstance(member, dict) and member.keys() == members[0].keys() for member in members)
    if are_alike and _are_ids(members[0]) and not _are_ids(table):
        return [{name: column[key] for name, column in table.items()} for key in members[0]]
    kinds = {type(member) for member in members}
    if kinds == {str} and sum(text_weight(member) == len(member) for member in members) < BULK * len(members):
        return []  # one record, with many fields that are not prose
    if kinds == {list} and _are_ids(table):  # such as each author's poems
        return [item for member in members for item in ([member] if turn_list(member) else member)]
    return members if kinds in ({dict}, {str}) and _are_ids(table) else []


def _are_ids(keys: dict) -> bool:
    """As opposed to the names of fields, which are few and are not numbers."""
    return (len(keys) >= 10 or all(map(str.isdigit, keys))) and not any(map(names_text, keys))


def _mention_left_out(members: Record, path: Path) -> None:
    for key, member in members.items():
        if len(str(member)) > 1000:
            note_once(f"{path}: what is under {key} is not read. --text_field={key}.FIELD would choose it")


def _stream_long_list(scanner: Scanner, asked: list[str], trail: str) -> Generator[tuple[str, object], None, object]:
    """Reads one value. Yields the items of a list in it that is too long to hold, and returns the rest."""
    start = scanner.peek()
    if (value := scanner.value(_HELD_CHARS if start in "[{" else 0)) is not LONG:
        check_length(scanner.held, scanner.path, scanner.line)
        return value
    if start == "{":
        members: Record = {}
        is_record = False
        for _ in scanner.entries("}"):
            key = str(scanner.value())
            scanner.expect(":")
            is_record |= names_text(key) and scanner.peek() == '"'
            if is_record:
                members[key] = scanner.value()
            else:
                members[key] = yield from _stream_long_list(scanner, asked, f"{trail}.{key}" if trail else key)
        for path in (f"{trail}.{key}".lstrip(".") for key in _training_splits(members)):
            if scanner.streamed and not lies_under(scanner.streamed, path) and not _is_asked(scanner.streamed, asked):
                raise _two_lists(scanner, path)
        if scanner.streamed:
            _mention_left_out(members, scanner.path)
        return members
    held, is_named = scanner.held, _is_asked(trail, asked)
    for number, _ in enumerate(scanner.entries("]")):
        position, item = f"line {scanner.line}", scanner.value()
        if number == 0:
            is_wanted = not asked or is_named or value_at(item, asked[0]) is not None
            if is_wanted and scanner.streamed:
                raise _two_lists(scanner, trail)
            scanner.streamed = trail if is_wanted else scanner.streamed
        if is_wanted:
            yield position, item if isinstance(item, dict) and not is_named else {trail: item}
    scanner.held = held
    return None


def _is_asked(path: str, asked: list[str]) -> bool:
    return any(lies_under(name, path) for name in asked)


def _two_lists(scanner: Scanner, other: str) -> UserError:
    return UserError(
        f"{scanner.path} has lists under both {scanner.streamed} and {other}. "
        f"Choose one, as with --text_field={other} or {other}.FIELD, or save the records as JSON Lines."
    )
