"""The refusal of a record whose meaning is in doubt. It offers commands, and a read() to start from."""

import re
import sys
from contextlib import suppress

from extras.records.turns import content_of, holder_of, several_at, turn_list
from parts.errors import UserError, quoted
from parts.records import BrokenRecord, Fields, Record, brief, leaves, value_at


def ways_to_read(paths: list[str]) -> list[Fields]:
    """As an exchange, as one text, or each alone."""
    sides = [(paths[:-1], paths[-1:]), (paths[:1], paths[1:]), (paths[1:], paths[:1])] if paths[1:] else []
    return [Fields([], *pair) for pair in sides] + [Fields(paths)] + [Fields([path]) for path in paths[:3]]


def ways_to_add(left: list[str], fields: Fields, record: Record) -> list[Fields]:
    """With the fields that are `left` in the prompt, in the reply, or nowhere."""
    if fields.text:
        in_order = dict.fromkeys(path for path, _ in leaves(record) if path in fields.text + left)
        return [*ways_to_read(list(in_order)), fields]
    ways = [fields._replace(reply=left + fields.reply), fields]
    if not turn_list(value_at(record, fields.prompt[0])):
        return [fields._replace(prompt=fields.prompt + left), *ways]
    return ways if holder_of(left[0], fields) else [fields._replace(prompt=left + fields.prompt), *ways]


def refusal(fault: str, record: Record, choices: list[Fields], mark: tuple = (), flags: bool = True) -> UserError:
    """Only those of the `choices` are offered that can read the record. A `mark` is a path, and the value to drop."""
    working = list(filter(None, (_working(record, choice) for choice in choices)))
    lines = [f"{fault}. The record:", f"  {brief.repr(record):.1500}"]
    if working and flags:
        lines += ["Say what to read, with one of these:", *dict.fromkeys(map(_command, working))]
    lines.append("A function can say anything else. Start from this, and add its file to the command:")
    lines += ["from parts.records import value_at", "def read(record):"]
    if mark:
        lines += [f"    if {_code(record, mark[0])} == {mark[1]!r:.100}:", "        return None"]
    lines.append(f"    return {_returned(record, working[0]) if working else 'str(record)'}")
    return UserError("\n".join(lines))


def _working(record: Record, fields: Fields) -> Fields | None:
    """`fields` if they can read the record, or else the first items of their lists, if those can."""
    first = {path: f"{path}.0" if several_at(record, path) else path for path in fields.paths}
    for choice in (fields, Fields(*([first[path] for path in paths] for paths in fields))):
        with suppress(BrokenRecord):
            return choice if content_of(record, choice) else None
    return None


def _command(fields: Fields) -> str:
    kept = [word for word in sys.argv if not re.match("--(text|prompt|reply).field=", word)]
    flags = [f"--{kind}_field={','.join(paths)}" for kind, paths in fields._asdict().items() if paths]
    return "  " + quoted("python", *kept, *flags)


def _code(record: Record, path: str) -> str:
    return f"record.get({path!r})" if path in record else f"value_at(record, {path!r})"


def _returned(record: Record, fields: Fields) -> str:
    prompt = ", ".join(_code(record, path) for path in fields.prompt)
    reply = ", ".join(_code(record, path) for path in fields.reply)
    if not reply or turn_list(value_at(record, fields.prompt[-1])):
        return _code(record, (fields.text or fields.prompt)[-1])
    if prompt == reply:
        return f"[{{'role': ('user', 'assistant')[n % 2], 'content': text}} for n, text in enumerate({prompt})]"
    return f"[{{'role': 'user', 'content': [{prompt}]}}, {{'role': 'assistant', 'content': [{reply}]}}]"
