"""Reads the turns of a conversation from a record, and the fields that say whether to train on a reply."""

import re
from collections import Counter
from typing import NamedTuple

from extras.records.fields import as_text, name_of, names
from parts.documents import Chunk
from parts.records import BrokenRecord, Fields, Record, cleaned, is_empty, value_at

_ROLES = dict.fromkeys(names("system developer"), "system")
_ROLES |= dict.fromkeys(names("user human prompter customer"), "user")
_ROLES |= dict.fromkeys(names("assistant gpt chatgpt bot model ai agent"), "assistant")
_ROLE_KEYS = names("role from speaker sender author type")
_CONTENT_KEYS = names("content value text message parts")
TURN_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS}
_SYSTEM_FIELDS = names("system system_prompt system_message system_instruction")

# A mark is a field that says whether to train on a record or a turn. Only fields with these names are obeyed.
RECORD_MARKS = names("label weight")
TURN_MARKS = RECORD_MARKS + names("loss loss_weight")
_NEGATIVE = re.compile(r"0|0\.0|-[\d.]+|no|bad|wrong|rejected|negative|incorrect|undesirable|(thumbs.?)?down")
_END_MARK = re.compile(r"(\s*(</s>|<eos>|<end_of_turn>|<[|\uff5c][^<>\s]*(end|eot|eos)[^<>\s]*>))+\s*\Z", re.I)
Content = str | list["Turn"] | None  # A record is read as a text or as a list of turns.


class Turn(NamedTuple):
    role: str
    text: str
    learnt: bool = True  # If false, the model sees the reply, but the loss leaves it out.


class SeveralReplies(BrokenRecord):
    """A field that should hold one reply holds a list of them."""


def says_to_learn(name: str, value: object) -> bool | None:
    """Whether the mark with this name says to train on its record or turn. None means that its value is unclear."""
    word = str(value).strip().lower()
    if name == "label":  # A label may also be a class, such as "sport". Those that sound negative are unclear.
        return None if _NEGATIVE.fullmatch(word) else word != "false"
    if word in ("true", "yes", "1", "1.0"):
        return True
    if word in ("false", "no", "0", "0.0"):
        return False
    return None


def _is_learnt(turn: Record) -> bool:
    """A turn is trained on unless one of its marks says not to."""
    is_learnt = True
    for key, value in turn.items():
        if name_of(key) in TURN_MARKS and not is_empty(value):
            verdict = says_to_learn(name_of(key), value)
            if verdict is None:
                raise BrokenRecord(
                    f"a reply has the {key} {value!r:.50}, and only true or false, or 1 or 0, is understood"
                )
            is_learnt = is_learnt and verdict
    return is_learnt


def _role_and_content(turn: object) -> tuple[object, object]:
    if not isinstance(turn, dict):
        return None, None
    if "role" in turn and "content" in turn:  # The usual keys need no search.
        return turn["role"], turn["content"]
    members = {name_of(key): value for key, value in turn.items() if value is not None}
    role = next((members[key] for key in _ROLE_KEYS if key in members), None)
    content = next((members[key] for key in _CONTENT_KEYS if key in members), None)
    return role, content


def role_of(turn: object) -> str | None:
    """The turn's role as system, user or assistant, or None if it has no known role."""
    role, _ = _role_and_content(turn)
    return _ROLES.get(name_of(str(role)))


def turn_list(value: object) -> list:
    """`value` as a list of turns, or [] if it has none. It may also be a single turn, or a dict of columns."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    items = value if isinstance(value, list) else [value]
    for item in items:
        _, content = _role_and_content(item)
        if content is not None and role_of(item):
            return items
    return []


def content_of(record: Record, fields: Fields) -> Content:
    """The record's text, or its turns up to the last reply to train on. If there is no such reply, the result is []."""
    if fields.text:
        values = [value_at(record, path) for path in fields.text]
        texts = [as_text(value) for value in values if not is_empty(value)]
        return "\n\n".join(texts) or None

    # A system prompt may be given both as a field and as a turn. The two become one turn.
    turns = _all_turns(record, fields)
    if len(turns) > 1 and turns[0].role == turns[1].role == "system":
        distinct_texts = dict.fromkeys(turn.text for turn in turns[:2])
        turns[:2] = [Turn("system", "\n\n".join(distinct_texts))]

    # A conversation needs a prompt and a reply, and no reply may be empty.
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    if not replies:
        raise BrokenRecord("the conversation has no reply")
    if all(turn.role != "user" for turn in turns[: replies[-1]]):
        raise BrokenRecord("the conversation has no prompt")
    for index in replies:
        if not without_end_mark("assistant", turns[index].text).strip():
            raise BrokenRecord(f"turn {index + 1} is an empty reply")

    end = max((index + 1 for index in replies if turns[index].learnt), default=0)
    return turns[:end]


def _all_turns(record: Record, fields: Fields) -> list[Turn]:
    # A system prompt and a history come first, even though `fields` does not name them.
    turns: list[Turn] = []
    for key, value in record.items():
        if name_of(key) in _SYSTEM_FIELDS and key not in fields.paths and not is_empty(value):
            turns.insert(0, Turn("system", as_text(value)))
        elif name_of(key) == "history" and key not in fields.paths and not is_empty(value):
            turns += _read_turns(turn_list(value), []) or _alternating_turns(value, key)

    # A field that is named as both the prompt and the reply holds them in turn.
    if fields.prompt == fields.reply:
        path = fields.prompt[0]
        return turns + _alternating_turns(value_at(record, path), path)

    # In a list such as [{"question": ..., "answer": ...}, ...], each item is read as a record.
    parent = shared_parent(fields)
    exchanges = value_at(record, parent) if parent else None
    if isinstance(exchanges, list):
        inner = Fields(prompt=_relative_paths(parent, fields.prompt), reply=_relative_paths(parent, fields.reply))
        for exchange in exchanges:
            if isinstance(exchange, dict):
                other_fields = {key: value for key, value in exchange.items() if key not in inner.paths}
                learnt = _is_learnt(other_fields)
                turns += [turn._replace(learnt=learnt) for turn in _all_turns(exchange, inner)]
        return turns

    # Otherwise the reply follows the prompt. A reply field inside the prompt's list of turns is read with that list.
    turns = _add_turns(turns, record, "user", fields.prompt, fields.reply)
    replies = [path for path in fields.reply if not any(path.startswith(f"{prompt}.") for prompt in fields.prompt)]
    return _add_turns(turns, record, "assistant", replies, [])


def _add_turns(turns: list[Turn], record: Record, role: str, paths: list[str], reply_paths: list[str]) -> list[Turn]:
    """`turns`, followed by the fields at `paths`. Consecutive texts make one turn of `role`."""
    texts: list = []
    for path in paths:
        value = value_at(record, path)

        # A list of turns has its own roles, so it ends the turn that was being collected.
        items = turn_list(value)
        if items:
            if texts:
                turns = turns + [Turn(role, _joined(texts))]
                texts = []
            new_turns = _read_turns(items, _relative_paths(path, reply_paths))
            repeats_prompt = turns == new_turns[: len(turns)]
            turns = new_turns if repeats_prompt else turns + new_turns
            continue

        is_reply_list = role == "assistant" and isinstance(value, list)
        replies = distinct_strings_at(record, path) if is_reply_list else []
        if len(replies) > 1:
            raise SeveralReplies(f"{path} holds several replies")
        if replies:
            texts += replies
        elif not is_empty(value):
            texts.append(value)

    if texts:
        turns = turns + [Turn(role, _joined(texts))]
    return turns


def _relative_paths(parent: str, paths: list[str]) -> list[str]:
    """The `paths` that lie inside `parent`, with that prefix removed."""
    return [path.removeprefix(f"{parent}.") for path in paths if path.startswith(f"{parent}.")]


def _read_turns(items: list, extra_fields: list[str]) -> list[Turn]:
    """Read a list of turns. The `extra_fields` of a reply, such as its reasoning, go before its content."""
    turns = []
    for number, item in enumerate(items, 1):
        given, content = _role_and_content(item)
        role = _ROLES.get(name_of(str(given)))
        if not role:
            raise BrokenRecord(f"turn {number} has the role {given!r:.50}, which is not system, user or assistant")
        if item.get("tool_calls") or item.get("function_call") or str(content).startswith("<image>"):
            raise BrokenRecord(f"turn {number} calls a tool or shows an image, and only text is read")

        is_reply = role == "assistant"
        extra_values = [value_at(item, path) for path in extra_fields] if is_reply else []
        try:
            text = _joined([*filter(None, extra_values), content])
        except BrokenRecord:
            raise BrokenRecord(f"turn {number} has no content, or content that is not text") from None
        learnt = _is_learnt(item) if is_reply else True
        turns.append(Turn(role, text, learnt))
    return turns


def _alternating_turns(value: object, path: str) -> list[Turn]:
    """Read turns from [prompt, reply, prompt, ...] or [[prompt, reply], ...]."""
    if not isinstance(value, list) or any(isinstance(item, list) and len(item) != 2 for item in value):
        raise BrokenRecord(f"its {path} is not a list of prompts and replies")
    texts: list = []
    for item in value:
        texts += item if isinstance(item, list) else [item]
    roles = ("user", "assistant")
    return [Turn(roles[number % 2], _joined([text])) for number, text in enumerate(texts)]


def _joined(values: list) -> str:
    return "\n\n".join([as_text(value, numbers_too=True) for value in values])


def shared_parent(fields: Fields) -> str:
    """The field that holds both prompt and reply, such as dialog for dialog.question and dialog.answer, if any."""
    parents = set()
    for path in fields.prompt + fields.reply:
        is_nested = "." in path and re.search(r"\.\D", path)  # An index, as in answers.0, does not count.
        parents.add(path.partition(".")[0] if is_nested else "")
    return parents.pop() if len(parents) == 1 else ""


def enclosing_field(path: str, fields: Fields) -> str:
    """The field that is read and that equals or contains `path`, or "" if there is none."""
    names_in_path = {name_of(path), name_of(path.partition(".")[0])}
    is_system_or_history = bool(names_in_path & {*_SYSTEM_FIELDS, "history"})
    if path in fields.paths or (fields.prompt and is_system_or_history):
        return path
    for field in [*fields.paths, shared_parent(fields)]:
        field = re.sub(r"\.\d+", "", field.lower())  # `path` has no list indices.
        if field and f"{path.lower()}.".startswith(f"{field}."):
            return path[: len(field)]
    return ""


def distinct_strings_at(record: Record, path: str) -> list[str]:
    """The different strings of the list at `path`, such as a good reply and a bad one. Other values give []."""
    value = value_at(record, path)
    if isinstance(value, list) and set(map(type, value)) == {str}:
        return list(dict.fromkeys(value))
    return []


def without_end_mark(role: str, text: str) -> str:
    """Remove an end token, such as </s>, that a reply spells out for another trainer. Our template adds its own."""
    if role != "assistant" or ">" not in text[-100:]:
        return text
    found = _END_MARK.search(text, max(0, len(text) - 100))
    if found and "<s>" not in text:
        return text[: found.start()]
    return text


def conversation_chunk(conversation: list[Turn], skipped: Counter[str]) -> Chunk:
    """The conversation as a Chunk for the reader. `skipped` counts what is removed from it, or is not scored."""
    turns = []
    for role, text, _ in conversation:
        without_mark = without_end_mark(role, text)
        skipped["end marks spelt out after replies"] += without_mark != text
        turns.append((role, cleaned(without_mark)))

    learnt = tuple(turn.learnt for turn in conversation if turn.role == "assistant")
    skipped["replies marked as not to be learnt, which are seen and not scored"] += learnt.count(False)
    whole_text = "\n".join(f"{role}\n{text}" for role, text in turns)
    return Chunk(whole_text, True, turns=tuple(turns), learnt=() if all(learnt) else learnt)
