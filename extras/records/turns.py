"""A record's turns, in their many spellings, and the marks that say whether a reply is to be learnt."""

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
_SYSTEMS = names("system system_prompt system_message system_instruction")

# A mark is a field that says whether to learn something. No other field is obeyed, whatever its name suggests.
RECORD_MARKS = names("label weight")
TURN_MARKS = RECORD_MARKS + names("loss loss_weight")
_NEGATIVE = re.compile(r"0|0\.0|-[\d.]+|no|bad|wrong|rejected|negative|incorrect|undesirable|(thumbs.?)?down")
_END_MARK = re.compile(r"(\s*(</s>|<eos>|<end_of_turn>|<[|\uff5c][^<>\s]*(end|eot|eos)[^<>\s]*>))+\s*\Z", re.I)
Content = str | list["Said"] | None  # what is read of a record


class Said(NamedTuple):
    role: str
    text: str
    learnt: bool = True


class SeveralReplies(BrokenRecord):
    """A list stands where one reply should."""


def says_to_learn(name: str, value: object) -> bool | None:
    """What the mark with this name says, or None if its value has no certain meaning."""
    word = str(value).strip().lower()
    if name == "label":  # A label may also be a class, such as "sport". Those that sound negative are unclear.
        return None if _NEGATIVE.fullmatch(word) else word != "false"
    if word in ("true", "yes", "1", "1.0"):
        return True
    if word in ("false", "no", "0", "0.0"):
        return False
    return None


def _is_learnt(turn: Record) -> bool:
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
    if "role" in turn and "content" in turn:  # the usual spelling, without the search
        return turn["role"], turn["content"]
    members = {name_of(key): value for key, value in turn.items() if value is not None}
    role = next((members[key] for key in _ROLE_KEYS if key in members), None)
    return role, next((members[key] for key in _CONTENT_KEYS if key in members), None)


def role_of(turn: object) -> str | None:
    return _ROLES.get(name_of(str(_role_and_content(turn)[0])))


def turn_list(value: object) -> list:
    """`value` as a list of turns; empty if it is none. It may be one turn alone, or be stored by columns."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    items = value if isinstance(value, list) else [value]
    return items if any(_role_and_content(item)[1] is not None and role_of(item) for item in items) else []


def content_of(record: Record, fields: Fields) -> Content:
    """The text, or the conversation as far as there is something to learn: nothing, if all its replies are bad."""
    if fields.text:
        texts = [as_text(value) for path in fields.text if not is_empty(value := value_at(record, path))]
        return "\n\n".join(texts) or None
    turns = _all_turns(record, fields)
    if len(turns) > 1 and turns[0].role == turns[1].role == "system":  # given both as a field and as a turn
        turns[:2] = [Said("system", "\n\n".join(dict.fromkeys(turn.text for turn in turns[:2])))]
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    if not replies:
        raise BrokenRecord("the conversation has no reply")
    if all(turn.role != "user" for turn in turns[: replies[-1]]):
        raise BrokenRecord("the conversation has no prompt")
    for index in replies:
        if not without_end_mark("assistant", turns[index].text).strip():
            raise BrokenRecord(f"turn {index + 1} is an empty reply")
    return turns[: max((index + 1 for index in replies if turns[index].learnt), default=0)]


def _all_turns(record: Record, fields: Fields) -> list[Said]:
    turns: list[Said] = []
    for key, value in record.items():
        if name_of(key) in _SYSTEMS and key not in fields.paths and not is_empty(value):
            turns.insert(0, Said("system", as_text(value)))
        elif name_of(key) == "history" and key not in fields.paths and not is_empty(value):
            turns += _read_turns(turn_list(value), []) or _alternating(value, key)
    if fields.prompt == fields.reply:
        return turns + _alternating(value_at(record, fields.prompt[0]), fields.prompt[0])
    if (outer := shared_parent(fields)) and isinstance(exchanges := value_at(record, outer), list):
        inner = Fields([], _inside(outer, fields.prompt), _inside(outer, fields.reply))
        for exchange in (item for item in exchanges if isinstance(item, dict)):
            learnt = _is_learnt({key: value for key, value in exchange.items() if key not in inner.paths})
            turns += [turn._replace(learnt=learnt) for turn in _all_turns(exchange, inner)]
        return turns
    turns = _continued(turns, record, "user", fields.prompt, fields.reply)
    replies = [path for path in fields.reply if not any(path.startswith(f"{outer}.") for outer in fields.prompt)]
    return _continued(turns, record, "assistant", replies, [])


def _continued(turns: list[Said], record: Record, role: str, paths: list[str], reply_paths: list[str]) -> list[Said]:
    """Fields that follow each other make one turn of `role`. A list of turns brings its own roles."""
    texts: list = []
    for path in paths:
        value = value_at(record, path)
        if listed := turn_list(value):
            turns = turns + [Said(role, _joined(texts))] if texts else turns
            texts, more = [], _read_turns(listed, _inside(path, reply_paths))
            turns = more if turns == more[: len(turns)] else turns + more  # the list may repeat the prompt
        elif role == "assistant" and isinstance(value, list) and (replies := several_at(record, path)):
            if len(replies) > 1:
                raise SeveralReplies(f"{path} holds several replies")
            texts += replies
        elif not is_empty(value):
            texts.append(value)
    return turns + [Said(role, _joined(texts))] if texts else turns


def _inside(outer: str, paths: list[str]) -> list[str]:
    return [path.removeprefix(f"{outer}.") for path in paths if path.startswith(f"{outer}.")]


def _read_turns(items: list, further_fields: list[str]) -> list[Said]:
    """`further_fields` of a reply, such as its reasoning, go before its content."""
    turns = []
    for number, item in enumerate(items, 1):
        given, content = _role_and_content(item)
        if not (role := _ROLES.get(name_of(str(given)))):
            raise BrokenRecord(f"turn {number} has the role {given!r:.50}, which is not system, user or assistant")
        if item.get("tool_calls") or item.get("function_call") or str(content).startswith("<image>"):
            raise BrokenRecord(f"turn {number} calls a tool or shows an image, and only text is read")
        further = [value for path in further_fields if role == "assistant" and (value := value_at(item, path))]
        try:
            text = _joined([*further, content])
        except BrokenRecord:
            raise BrokenRecord(f"turn {number} has no content, or content that is not text") from None
        turns.append(Said(role, text, role != "assistant" or _is_learnt(item)))
    return turns


def _alternating(value: object, path: str) -> list[Said]:
    """From [prompt, reply, prompt, ...] or [[prompt, reply], ...]."""
    if not isinstance(value, list) or any(isinstance(item, list) and len(item) != 2 for item in value):
        raise BrokenRecord(f"its {path} is not a list of prompts and replies")
    texts = [text for item in value for text in (item if isinstance(item, list) else [item])]
    return [Said(("user", "assistant")[number % 2], _joined([text])) for number, text in enumerate(texts)]


def _joined(values: list) -> str:
    return "\n\n".join([as_text(value, numbers_too=True) for value in values])


def shared_parent(fields: Fields) -> str:
    """As dialog is of dialog.question and dialog.answer. If it is a list, each item is an exchange."""
    parents = {
        path.partition(".")[0] if "." in path and re.search(r"\.\D", path) else ""
        for path in fields.prompt + fields.reply
    }
    return parents.pop() if len(parents) == 1 else ""


def holder_of(path: str, fields: Fields) -> str:
    """The field that `fields` read, and that `path` is or lies within; or else nothing."""
    is_preamble = {*_SYSTEMS, "history"} & {name_of(path), name_of(path.partition(".")[0])}
    if path in fields.paths or (fields.prompt and is_preamble):
        return path
    for field in [*fields.paths, shared_parent(fields)]:
        field = re.sub(r"\.\d+", "", field.lower())
        if field and f"{path.lower()}.".startswith(f"{field}."):
            return path[: len(field)]
    return ""


def several_at(record: Record, path: str) -> list[str]:
    """The different strings of a list, such as a good reply and a bad one."""
    value = value_at(record, path)
    return list(dict.fromkeys(value)) if isinstance(value, list) and set(map(type, value)) == {str} else []


def without_end_mark(role: str, text: str) -> str:
    """A reply that was formatted for another trainer may spell out its end token. The template writes the real one."""
    found = _END_MARK.search(text, max(0, len(text) - 100)) if role == "assistant" and ">" in text[-100:] else None
    return text[: found.start()] if found and "<s>" not in text else text


def conversation_chunk(said: list[Said], skipped: Counter[str]) -> Chunk:
    """The conversation as the reader passes it on. `skipped` counts what is dropped from it, or not scored."""
    turns = []
    for role, text, _ in said:
        without_mark = without_end_mark(role, text)
        skipped["end marks spelt out after replies"] += without_mark != text
        turns.append((role, cleaned(without_mark)))
    learnt = tuple(turn.learnt for turn in said if turn.role == "assistant")
    skipped["replies marked as not to be learnt, which are seen and not scored"] += learnt.count(False)
    whole_text = "\n".join(f"{role}\n{text}" for role, text in turns)
    return Chunk(whole_text, True, turns=tuple(turns), learnt=() if all(learnt) else learnt)
