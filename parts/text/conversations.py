"""Recognising records that are conversations, and reading their turns."""

import ast
import json
from contextlib import suppress

from parts.errors import UserError
from parts.text.documents import Turn
from parts.text.fields import BrokenRecord, Fields, Record, as_text, plain, value_at

_ROLES = dict.fromkeys(("system", "developer"), "system")
_ROLES |= dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
# The names of fields, in the order in which they are preferred.
_TURN_LISTS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_PROMPTS = ("instruction", "prompt", "question", "query", "input", "user", "human")
_DETAILS = ("input", "context")  # follow the prompt, in the same turn
_REPLIES = ("output", "completion", "response", "answer", "assistant")


def _first_of(turn: Record, keys: tuple[str, ...]) -> object:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _has_known_role(turn: Record) -> bool:
    return plain(_first_of(turn, _ROLE_KEYS)) in _ROLES


def _is_turn(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    if item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"}:
        return True
    return _has_known_role(item) and _first_of(item, _CONTENT_KEYS) is not None


def turn_list(value: object) -> list | None:
    """`value` as a list of turns, if it is one. A table's cell holds it as text, and Parquet may hold it by columns."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return turn_list(parse(value))
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value if isinstance(value, list) and 2 * sum(map(_is_turn, value)) >= max(1, len(value)) else None


def _turn_lists(record: Record, prefix: str = "") -> list[str]:
    paths = []
    for key, value in record.items():
        turns = [turn for turn in turn_list(value) or [] if isinstance(turn, dict)]
        if turns and (plain(key) in _TURN_LISTS or any(map(_has_known_role, turns))):
            paths.append(f"{prefix}{key}")
        elif isinstance(value, dict):
            paths += _turn_lists(value, f"{prefix}{key}.")
    return paths


def conversation_fields(records: list[Record], fields: Fields, asked: list[str]) -> list[str]:
    """The fields that make up each record's conversation, in order; none if the records are not conversations."""

    def first_present(names: tuple[str, ...]) -> list[str]:
        return [path for name in names for path in fields.strings if plain(path) == name and fields.sizes[path]][:1]

    lists = list(dict.fromkeys(path for record in records for path in _turn_lists(record)))
    if asked:
        return asked if set(map(plain, asked)) & set(map(plain, lists)) else []
    system, prompt, reply = first_present(_SYSTEMS), first_present(_PROMPTS), first_present(_REPLIES)
    if usual := [path for name in _TURN_LISTS for path in lists if plain(path) == name]:
        return system + usual[:1]
    if {"prompt", "completion"} <= set(lists):
        return ["prompt", "completion"]
    if len(lists) > 1:
        raise UserError(
            f"the records of {fields.source} hold several conversations ({', '.join(lists)}). "
            "Name one with --text_field, or several to join, with commas between."
        )
    if lists:
        return system + lists + (reply if lists[0] in _PROMPTS else [])
    if all(len(record) <= 3 and _is_turn(record) and _has_known_role(record) for record in records):
        raise UserError(
            f'each record of {fields.source} is a single turn. Save a conversation as {{"messages": [TURN, ...]}}, '
            "or read the turns as plain documents by naming their --text_field."
        )
    if not (prompt and reply) or _has_other_text(records, fields, reply[0]):
        return []
    history = ["history"] if any(isinstance(record.get("history"), list) for record in records) else []
    details = [path for name in _DETAILS for path in fields.strings if plain(path) == name and path not in prompt]
    return system + history + prompt + details + reply


def _has_other_text(records: list[Record], fields: Fields, reply: str) -> bool:
    """Whether a field called text is a document of its own, and not the same exchange written out."""
    name = fields.named_text()
    if name is None or not fields.sizes[name]:
        return False
    repeats = [str(value_at(r, reply)).strip() in str(value_at(r, name)) for r in records]
    return sum(repeats) < len(repeats) / 2 or fields.sizes[name] > 10 * fields.sizes[reply] + 500 * len(records)


def read_turns(record: Record, paths: list[str]) -> tuple[Turn, ...]:
    """The conversation up to its last reply."""
    turns: list[Turn] = []
    prompt: list[str] = []
    for path in paths:
        name, value = plain(path), value_at(record, path)
        if value is None or value == "" or value == []:
            continue
        if listed := turn_list(value):
            turns += [("user", "\n\n".join(prompt))] if prompt else []
            prompt = []
            turns += [_read_turn(item, number) for number, item in enumerate(listed, 1)]
        elif name == "history":
            if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
                raise BrokenRecord("its history is not a list of [prompt, reply] pairs")
            for question, answer in value:
                turns += [("user", as_text(question)), ("assistant", as_text(answer))]
        elif name in _SYSTEMS:
            turns.append(("system", as_text(value)))
        elif name in _PROMPTS + _DETAILS:
            prompt.append(as_text(value))
        elif name in _TURN_LISTS:
            raise BrokenRecord(f"its {path} is not a list of turns, each with a role and a content")
        else:
            turns += [("user", "\n\n".join(prompt))] if prompt else []
            prompt = []
            turns.append(("assistant", as_text(value)))
    if len(turns) > 1 and turns[0][0] == turns[1][0] == "system":  # given both as a field and as a turn
        del turns[0]
    while turns and turns[-1][0] != "assistant":
        turns.pop()
    if not turns:
        raise BrokenRecord("the conversation has no reply")
    if all(role != "user" for role, _ in turns):
        raise BrokenRecord("the conversation has no prompt")
    for number, (role, said) in enumerate(turns, 1):
        if role == "assistant" and not said.strip():
            raise BrokenRecord(f"turn {number} is an empty reply")
    return tuple(turns)


def _read_turn(item: object, number: int) -> Turn:
    role = _first_of(item, _ROLE_KEYS) if isinstance(item, dict) else None
    if not isinstance(item, dict) or role is None:
        raise BrokenRecord(f"turn {number} has no role")
    if plain(role) not in _ROLES:
        raise BrokenRecord(f"turn {number} has the role {role!r}, which is not system, user or assistant")
    if item.get("tool_calls"):
        raise BrokenRecord(f"turn {number} calls a tool, and only text is read")
    try:
        return _ROLES[plain(role)], as_text(_first_of(item, _CONTENT_KEYS))
    except BrokenRecord:
        raise BrokenRecord(f"turn {number} has no content, or content that is not text") from None
