"""Recognising records that are conversations, and reading their turns."""

import ast
import json
from contextlib import suppress

from parts.errors import UserError
from parts.text.documents import Turn
from parts.text.fields import BrokenRecord, Fields, Record, as_text, plain, value_at

_ROLES = dict.fromkeys(("system", "developer"), "system")
_ROLES |= dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")
# The names of fields, in the order in which they are preferred.
_TURN_LISTS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction.parts.text")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human", "context")
_DETAILS = ("input", "context", "passage", "question", "choices", "choices.text", "options")  # these follow the prompt
_REPLIES = ("output", "completion", "response", "solution", "answer", "targets", "assistant")


def _first_of(turn: Record, keys: tuple[str, ...]) -> object:
    members = {plain(key): value for key, value in turn.items()}
    return next((members[key] for key in keys if members.get(key) is not None), None)


def _has_known_role(turn: Record) -> bool:
    return plain(_first_of(turn, _ROLE_KEYS)) in _ROLES


def _has_usual_keys(turn: Record) -> bool:
    return turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"}


def _is_turn(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return _has_usual_keys(item) or (_has_known_role(item) and _first_of(item, _CONTENT_KEYS) is not None)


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
        roles = {_ROLES.get(plain(_first_of(turn, _ROLE_KEYS))) for turn in turns}
        is_usual = any(_has_usual_keys(turn) and _has_known_role(turn) for turn in turns)
        if turns and (plain(key) in _TURN_LISTS or is_usual or roles >= {"user", "assistant"}):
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
        lists = usual[:1]
    elif lists == ["history"] and prompt and reply:  # it leads up to them
        lists = []
    if {"prompt", "completion"} <= set(lists):
        return ["prompt", "completion"]
    if len(lists) > 1:
        raise UserError(
            f"the records of {fields.source} hold several conversations ({', '.join(lists)}). "
            "Name one with --text_field, or several to join, with commas between."
        )
    if lists:
        return system + lists + (reply if all(_awaits_reply(value_at(r, lists[0])) for r in records) else [])
    if all(len(record) <= 3 and _has_usual_keys(record) and _has_known_role(record) for record in records):
        raise UserError(
            f'each record of {fields.source} is a single turn. Save a conversation as {{"messages": [TURN, ...]}}, '
            "or read the turns as plain documents by naming their --text_field."
        )
    if not (prompt and reply) or _holds_ids(fields, prompt[0]) or _has_other_text(records, fields, reply[0]):
        return []
    history = ["history"] if any(isinstance(record.get("history"), list) for record in records) else []
    details = [path for name in _DETAILS for path in fields.strings if plain(path) == name and path not in prompt]
    return system + history + prompt + details + reply


def _holds_ids(fields: Fields, path: str) -> bool:
    """Such as a problem called p001, beside its solution."""
    return not fields.weights[path] and all(name.replace("-", "_").isidentifier() for name in fields.strings[path])


def _awaits_reply(value: object) -> bool:
    turns = [turn for turn in turn_list(value) or [] if isinstance(turn, dict)]
    return not turns or _ROLES.get(plain(_first_of(turns[-1], _ROLE_KEYS))) != "assistant"


def refuse_unknown_layout(path: str, records: list[Record], fields: Fields) -> None:
    """A field that seems to be the text may be one side of a conversation, or all of it without the roles."""
    names = plain(path).split(".")
    is_turns = names[0] in _TURN_LISTS and any(isinstance(value_at(record, names[0]), list) for record in records)
    has_prompt = any(plain(other).split(".")[-1] in _PROMPTS and weight for other, weight in fields.weights.items())
    is_reply = names[-1] in (*_REPLIES, "chosen") or names[0] in ("answers", "responses")
    if is_turns or (has_prompt and is_reply):
        raise UserError(
            f"{fields.source} seems to hold conversations, in none of the layouts of docs/data.md. "
            f"Save it in one of those, or read plain text with --text_field. {fields.listing()}"
        )


def _has_other_text(records: list[Record], fields: Fields, reply: str) -> bool:
    """Whether a field called text is a document of its own, and not the same exchange written out."""
    name = fields.named_text()
    if name is None or not fields.sizes[name]:
        return False
    repeats = [str(value_at(r, reply)).strip() in str(value_at(r, name)) for r in records]
    return sum(repeats) < len(repeats) / 2 or fields.sizes[name] > 10 * fields.sizes[reply] + 500 * len(records)


def _with_rare_fields(record: Record, paths: list[str]) -> list[str]:
    """The first records, from which `paths` were chosen, may have had no system prompt or no input."""
    others = [key for key, value in record.items() if key not in paths and isinstance(value, str | list)]
    system = [key for key in others if plain(key) in _SYSTEMS]
    is_pair = plain(paths[-1]) in _REPLIES and not any(turn_list(value_at(record, path)) for path in paths)
    details = [key for key in others if is_pair and plain(key) in ("input", "context")]
    return system + paths[:-1] + details + paths[-1:]


def read_turns(record: Record, paths: list[str]) -> tuple[Turn, ...]:
    """The conversation up to its last reply."""
    turns: list[Turn] = []
    prompt: list[str] = []
    for path in _with_rare_fields(record, paths):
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
            if as_text(value) not in prompt:  # some sets hold it under two names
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
    if item.get("weight") == 0 and _ROLES[plain(role)] == "assistant":
        raise BrokenRecord(f"turn {number} has a weight of 0, but every reply would be learnt")
    try:
        return _ROLES[plain(role)], as_text(_first_of(item, _CONTENT_KEYS))
    except BrokenRecord:
        raise BrokenRecord(f"turn {number} has no content, or content that is not text") from None
