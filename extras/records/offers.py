"""The error for a record that can be read in several ways. It offers commands to try, and a read() to start from."""

import re
import sys
from contextlib import suppress

from extras.records.turns import content_of, distinct_strings_at, enclosing_field, turn_list
from parts.errors import UserError, quoted
from parts.records import BrokenRecord, Fields, Record, brief, leaves, value_at


def ways_to_read(paths: list[str]) -> list[Fields]:
    """The fields can be read as a prompt and a reply, together as one text, or each alone."""
    ways = []
    if len(paths) > 1:
        ways.append(Fields(prompt=paths[:-1], reply=paths[-1:]))
        ways.append(Fields(prompt=paths[:1], reply=paths[1:]))
        ways.append(Fields(prompt=paths[1:], reply=paths[:1]))
    ways.append(Fields(text=paths))
    ways += [Fields(text=[path]) for path in paths[:3]]
    return ways


def ways_to_add(left_out: list[str], fields: Fields, record: Record) -> list[Fields]:
    """The fields in `left_out` can join the text, the prompt or the reply, or they can stay out."""
    if fields.text:
        in_order = dict.fromkeys(path for path, _ in leaves(record) if path in fields.text + left_out)
        return [*ways_to_read(list(in_order)), fields]

    ways = [fields._replace(reply=left_out + fields.reply), fields]
    if not turn_list(value_at(record, fields.prompt[0])):
        return [fields._replace(prompt=fields.prompt + left_out), *ways]
    # The prompt is a list of turns. Only a field from outside that list can go before it.
    if enclosing_field(left_out[0], fields):
        return ways
    return [fields._replace(prompt=left_out + fields.prompt), *ways]


def refusal(fault: str, record: Record, choices: list[Fields], mark: tuple = (), flags: bool = True) -> UserError:
    """The error shows the record, a command for each of the `choices` that can read it, and a read() function.

    `mark` is a path and a value: the function drops the records that have it. Without `flags`, no command is offered.
    """
    attempts = [_working_fields(record, choice) for choice in choices]
    working = [fields for fields in attempts if fields]
    lines = [f"{fault}. The record:", f"  {brief.repr(record):.1500}"]
    if working and flags:
        lines.append("Say what to read, with one of these:")
        lines.extend(dict.fromkeys(map(_command, working)))

    lines.append("A function can read it in any other way. Start from this, and add its file to the command:")
    lines += ["from parts.records import value_at", "def read(record):"]
    if mark:
        path, value = mark
        lines += [f"    if {_lookup_code(record, path)} == {value!r:.100}:", "        return None"]
    result = _result_code(record, working[0]) if working else "str(record)"
    lines.append(f"    return {result}")
    return UserError("\n".join(lines))


def _working_fields(record: Record, fields: Fields) -> Fields | None:
    """`fields` if they can read the record. Otherwise the first item of each list of strings is tried in its place."""
    first_item = {path: f"{path}.0" if distinct_strings_at(record, path) else path for path in fields.paths}
    with_first_items = Fields(*([first_item[path] for path in paths] for paths in fields))
    for choice in (fields, with_first_items):
        with suppress(BrokenRecord):
            return choice if content_of(record, choice) else None
    return None


def _command(fields: Fields) -> str:
    """The user's own command, with the flags that select these fields."""
    kept = [word for word in sys.argv if not re.match("--(text|prompt|reply).field=", word)]
    flags = [f"--{kind}_field={','.join(paths)}" for kind, paths in fields._asdict().items() if paths]
    return "  " + quoted("python", *kept, *flags)


def _lookup_code(record: Record, path: str) -> str:
    return f"record.get({path!r})" if path in record else f"value_at(record, {path!r})"


def _result_code(record: Record, fields: Fields) -> str:
    """The expression that the offered read() returns."""
    prompt = ", ".join(_lookup_code(record, path) for path in fields.prompt)
    reply = ", ".join(_lookup_code(record, path) for path in fields.reply)
    if not reply or turn_list(value_at(record, fields.prompt[-1])):
        paths = fields.text or fields.prompt
        return _lookup_code(record, paths[-1])
    if prompt == reply:  # One list holds prompts and replies in turn.
        return f"[{{'role': ('user', 'assistant')[n % 2], 'content': text}} for n, text in enumerate({prompt})]"
    return f"[{{'role': 'user', 'content': [{prompt}]}}, {{'role': 'assistant', 'content': [{reply}]}}]"
