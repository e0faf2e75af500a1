"""Which fields of a record are read, and accounting for the rest: a tag is named, and prose stops the command."""

import ast
import json
import re
import reprlib
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NoReturn

from parts.errors import UserError
from parts.text import conversations
from parts.text.conversations import Said, role_of, several_at, turn_list
from parts.text.fields import BrokenRecord, Fields, Record, has_words, is_prose, leaves, name_of, names, value_at
from parts.text.files import note_once, split_named

# The known layouts of an exchange: a prompt's names, and a reply's. Earlier rows and names are preferred.
_PROMPTS = names("instruction prompt question query problem input user human context")
_REPLIES = names("chosen output completion response solution answer answer_key target reply assistant bot")
_PAIRS = [(_PROMPTS, _REPLIES), (names("source src"), names("target tgt")), (names("q"), names("a"))]
SIDES = _PROMPTS + _REPLIES
TEXTS = names("text content raw_content document story")
_TURN_LISTS = names("messages conversation dialog dialogue chat turns utterances prompt chosen")
_DETAILS = names("input context passage question choices options")  # these follow the prompt
# What a name says about a field that is left over.
_NEVER_TAGS = names("instruction prompt question query answer response output completion solution")
_TAG = re.compile(r"(?i)(\b|_)(id|title|name|author|url|link|path|date|time|tag|keyword|category|topic|license)s?$|^$")
_NOT_FOR_TRAINING = re.compile(r"(^|\.)meta(data)?($|\.)|rejected", re.I)
_OPTIONS = re.compile("option|choice|alternative|candidate|distractor")
_MEDIA = re.compile(r"(image|img|picture|photo|audio|video)(id|url|path|file)?")
_MEDIA_FILE = re.compile(r"(?is).{1,200}\.(jpe?g|png|gif|webp|wav|mp3|flac|mp4)")

Content = str | list[Said] | None

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxdict, _brief.maxlist = 70, 20, 4


class Layout:
    """How a file's records are read. It is chosen from the first of them, and each one is then accounted for."""

    def __init__(self, samples: list[Record], where: str, asked: Fields, labels: list[str]) -> None:
        """`labels` are the fields for domain and split, which the reader uses."""
        self.is_asked, self.labels = any(asked), labels
        self.encoded = [key for key in samples[0] if _holds_json([sample.get(key) for sample in samples])]
        self.samples = [self._decoded(sample) for sample in samples]
        self.values = _values_by_path(self.samples)
        self.unused: list[str] = []
        asked = Fields(*([",".join(paths)] if ",".join(paths) in samples[0] and paths else paths for paths in asked))
        for paths in (*asked, labels[:1]):
            if any(paths) and not any(map(self._at, paths)):
                raise UserError(f"{where} has no field {paths[0]}. Its fields are {', '.join(self.values):.1000}")
        if any(map(self._turns_at, asked.text)):
            asked = Fields(prompt=asked.text)
        known = self._conversation()
        if known and len(asked.paths) == 1 and all(path.startswith(f"{asked.paths[0]}.") for path in known.paths):
            asked = known  # a list of exchanges was named
        self.fields = asked if self.is_asked else known or self._text(where)
        self.content = {path for path in self.values if self._holds_content(path)}
        self.switches = {p for p, v in self.values.items() if {str(x).lower() for x in v} == {"true", "false"}}
        self._holder = lru_cache(1000)(partial(conversations.holder_of, fields=self.fields))

    def _decoded(self, record: Record) -> Record:
        return record | {key: _parsed(record[key]) for key in self.encoded if key in record} if self.encoded else record

    def _at(self, path: str) -> list:
        return [value for sample in self.samples if (value := value_at(sample, path)) is not None]

    def _turns_at(self, path: str) -> list[list]:
        return list(filter(None, map(turn_list, self._at(path))))

    def _within(self, path: str) -> list[str]:
        """The texts of an object, as in {"text": [...], "label": [...]} or {"A": ..., "B": ...}."""
        inner = [other for other in self.values if other.startswith(f"{path}.") and not self._turns_at(path)]
        return [f"{path}.text"] if f"{path}.text" in inner else inner or [path]

    def _conversation(self) -> Fields | None:
        """A list of turns, or a row of _PAIRS."""
        paths = dict.fromkeys(".".join(path.split(".")[:depth]) for depth in (1, 2, 3) for path in self.values)

        def called(wanted: list[str], parent: str = "") -> list[str]:
            return [p for name in wanted for p in paths if name_of(p) == name and p.rpartition(".")[0] == parent]

        others = [p for p in paths if name_of(p) not in ("history", "rejected")]
        lists = [p for p in called(_TURN_LISTS) if self._turns_at(p)]
        if lists := lists or [p for p in others if any(map(_has_both_roles, self._turns_at(p)))]:
            is_answered = any(role_of(turns[-1]) == "assistant" for turns in self._turns_at(lists[0]))
            return Fields(prompt=lists[:1], reply=[] if is_answered else called(_REPLIES)[:1])
        for parent in dict.fromkeys(path.rpartition(".")[0] for path in paths):
            for prompts, replies in _PAIRS:
                prompt, reply = called(prompts, parent)[:1], called(replies, parent)[:1]
                if prompt and reply and not all(re.fullmatch(r"[a-z_]+\d+", str(v)) for v in self._at(prompt[0])):
                    wanted = dict.fromkeys(prompt + called(_DETAILS, parent))
                    return Fields([], [inner for p in wanted for inner in self._within(p)], self._within(reply[0]))
        return None

    def _text(self, where: str) -> Fields:
        """A field called text or the like, or else the only one that could be the text."""
        values = {p: v for p, v in self.values.items() if p not in self.labels}
        strings = [path for path in values if any(isinstance(value, str) for value in values[path])]
        worded = [path for path in strings if any(map(has_words, values[path]))]
        prose = [p for p in strings if _are_questions(values[p]) or any(_is_loose_prose(p, v) for v in values[p])]
        named = [p for name in TEXTS for p in strings if name_of(p) == name and "." not in p]
        untagged = [path for path in values if not _TAG.search(path)]
        candidates = [path for path in named if path in worded or not prose][:1] or prose
        candidates = candidates or [p for p in worded if p in untagged] or worded or strings * (len(values) == 1)
        if len(candidates) != 1:
            self._refuse(where, self.samples[0], "cannot tell which fields to read", _ways_to_read(candidates))
        path, alone = candidates[0], Fields(text=candidates)
        lists = [v for v in self._at(path) if isinstance(v, list) and v[1:] and f"{path}.text" not in values]
        others = [other for other in untagged if other != path and name_of(other) not in ("problem", "label")]
        if _has_both_roles(self.samples):
            fault, choices = 'each record is a single turn. Save a conversation as {"messages": [TURN, ...]}', [alone]
        elif lists and (name_of(path.split(".")[0]) in _TURN_LISTS or _alternate(lists)):
            fault, choices = f"{path} may list turns, or the lines of a text", [Fields([], [path], [path]), alone]
        elif any(len(v) > 5 for v in lists) and not prose and " " not in "".join(map(str, values[path])):
            fault, choices = f"{path} holds single words, which would be read a word a line", [alone]
        elif others and (name_of(path) in SIDES or _are_questions(values[path])):
            sides = [*others, path] if name_of(path) in _REPLIES else [path, *others]
            fault, choices = f"{path} seems to be one side of a conversation", _ways_to_read(sides)
        else:
            return alone
        self._refuse(where, self.samples[0], fault, choices)

    def read(self, record: Record, where: str) -> Content:
        """The record's text or turns. It has no turns if it is marked as not to be learnt."""
        record, fields = self._decoded(record), self.fields
        if fields.reply and not self.is_asked:  # the first records may have had no input or context
            late = [key for key in record if name_of(key) in _DETAILS and isinstance(record[key], str | list)]
            fields = fields._replace(prompt=list(dict.fromkeys(fields.prompt + late)))
        try:
            content = _content(record, fields)
        except conversations.SeveralReplies as error:
            self._refuse(where, record, str(error), [fields])
        said = [turn.text for turn in content] if isinstance(content, list) else [content or ""]
        left: dict[str, None] = {}
        named = len(self.unused)
        for path, value in leaves(record):
            name, holder = name_of(path), self._holder(path)
            if path in (holder, *self.labels, *fields.prompt) or (holder and name in conversations.TURN_KEYS):
                continue
            if fields.prompt and _is_media(name, value):
                raise BrokenRecord(f"it comes with an image or a recording, in {path}, and only text is read")
            if (verdict := holder or self._says_to_learn(path, value)) is None:  # a turn's own marks go with it
                fault = f"{path} is {_brief.repr(value)}, which may say whether to learn it"
                self._refuse(where, record, fault, [fields], (path, value))
            if verdict is False:
                return []
            is_content = path in self.content or _is_loose_prose(path, value)
            if not self.is_asked and is_content and not _repeats(value, said):
                left[path] = None
            elif len(self.unused) < 30 and path not in self.unused and name not in conversations.ORDERS:
                self.unused.append(path)
        if left:
            fault = f"{', '.join(fields.paths)} would be read, and {', '.join(left)} would be left out"
            self._refuse(where, record, fault, _ways_to_add(list(left), fields, record))
        if self.unused[named:]:
            note_once(f"not used: {', '.join(self.unused[named:])}")
        return content

    def _says_to_learn(self, path: str, value: object) -> bool | None:
        name, verdict = name_of(path), conversations.says_to_learn(path, value)
        if name in conversations.MARKS and self.fields.prompt:
            return (name == "rejected" and "chosen" in self.fields.paths) or verdict
        if name in conversations.ORDERS and verdict is not None:
            return verdict
        # A text's label is its class, unless it is false. Naming the fields settles any of these doubts.
        is_doubtful = verdict is False or name in conversations.ORDERS or conversations.is_order(path, value)
        return None if not self.is_asked and (is_doubtful or (self.fields.prompt and path in self.switches)) else True

    def _holds_content(self, path: str) -> bool:
        """Whether a field is more than a tag, however short its values: a question, or options such as A, B and C."""
        values, name = self.values[path], name_of(path)
        if _NOT_FOR_TRAINING.search(path) or _TAG.search(path):
            return _are_questions(values) and not _NOT_FOR_TRAINING.search(path)
        if self.fields.text:
            return name in _NEVER_TAGS
        is_in_series = any(path[:-1] + chr(abs(ord(path[-1]) + step)) in self.values for step in (-1, 1))
        is_varied = len(set(filter(has_words, values))) > max(4, len(values) / 5) and name not in _REPLIES
        return is_in_series or is_varied or bool(_OPTIONS.search(name))

    def _refuse(self, where: str, record: Record, fault: str, choices: list[Fields], mark: tuple = ()) -> NoReturn:
        """Show the record, a command for each choice that can read it, and a function to start from."""
        working = [choice for choice in (_working(record, choice) for choice in choices) if choice]
        command = ["python", *(word for word in sys.argv if not re.match("--(text|prompt|reply).field=", word))]
        lines = [f"{where}: {fault}. The record:", f"  {_brief.repr(record):.1500}"]
        if working and not (mark and self.fields.prompt and name_of(mark[0]) in conversations.MARKS):
            lines.append("Say what to read, with one of these:")
            flags = ([f"--{k}_field={','.join(v)}" for k, v in choice._asdict().items() if v] for choice in working)
            lines += dict.fromkeys(f"  {shlex.join(command + each)}" for each in flags)
        lines.append("A function can say anything else. Start from this, and add its file to the command:")
        lines.append("def read(record):")
        if mark:
            lines += [
                f"    if record{_source(record, mark[0])} == {mark[1]!r:.100}:",
                "        return None",
            ]
        lines.append(f"    return {_returned(record, working[0]) if working else 'str(record)'}")
        raise UserError("\n".join(lines))


def _values_by_path(records: list[Record]) -> dict[str, list]:
    values: dict[str, list] = {}
    for path, value in leaves(records):
        values.setdefault(path, []).append(value)
    return values


def split_field(samples: list[Record]) -> str:
    """The field that says train, validation or test, if there is one."""
    for path, values in _values_by_path(samples).items():
        if {"train"} & set(map(str, values)) and all(" " not in str(v) and split_named(str(v)) for v in values):
            return path
    return "split"


def read_with(read: Callable, record: Record, where: str) -> Content:
    """The user's own function, in place of a layout."""
    try:
        result = read(record)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        fault = f"read() fails at {frame.filename}, line {frame.lineno}, with {type(error).__name__}: {error}"
        raise UserError(f"{where}: {fault}. The record is {_brief.repr(record):.1000}") from None
    if result is None or isinstance(result, str):
        return result
    if not turn_list(result):
        wanted = "a text, None, or a list of turns such as {'role': 'user', 'content': 'Hi'}"
        raise UserError(f"{where}: read() must return {wanted}, and not {_brief.repr(result):.300}")
    return conversations.turns_of({"turns": result}, Fields(prompt=["turns"]))


def _content(record: Record, fields: Fields) -> Content:
    return fields.text_of(record) if fields.text else conversations.turns_of(record, fields)


def _parsed(cell: object) -> object:
    """A table's cell holds a list as JSON, or as Python writes it."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _holds_json(cells: list) -> bool:
    """Whether a column's strings spell out turns, exchanges or lists of prose. Any other JSON is text to be learnt."""

    def is_structure(cell: str) -> bool:
        if (value := _parsed(cell)) is not cell and re.match(r"[\[{]+'", cell):  # as pandas writes what it holds
            return True
        has_sides = any(name_of(path) in SIDES or (not path and is_prose(leaf)) for path, leaf in leaves(value))
        inner = value.values() if isinstance(value, dict) else []
        return any(map(turn_list, [value, *inner])) or (isinstance(value, list) and has_sides)

    strings = [cell for cell in cells if isinstance(cell, str) and cell not in ("", "[]")]
    return 2 * sum(is_structure(cell) for cell in strings) > len(strings)


def _is_loose_prose(path: str, value: object) -> bool:
    """Prose that its name does not excuse, as it does a title."""
    return is_prose(value) and not _NOT_FOR_TRAINING.search(path) and not (_TAG.search(path) and len(str(value)) < 300)


def _is_media(name: str, value: object) -> bool:
    return bool(_MEDIA.fullmatch(name) or isinstance(value, bytes) or _MEDIA_FILE.fullmatch(str(value)))


def _repeats(value: object, said: list[str]) -> bool:
    """Whether a field is a part of what is read, or a whole conversation written out in a template."""
    text, parts = str(value).strip(), [part.strip() for each in said for part in each.split("\n\n")]
    return is_prose(value) and (text in "\n\n".join(said) or (len(said) > 1 and all(part in text for part in parts)))


def _has_both_roles(turns: list) -> bool:
    return {"user", "assistant"} <= set(map(role_of, turns))


def _are_questions(texts: list) -> bool:
    return 2 * sum(str(text).rstrip().endswith(("?", "\uff1f")) for text in texts) > len(texts)


def _alternate(lists: list[list]) -> bool:
    """Whether every other item asks, or is much shorter than the next. The lines of a poem are alike."""
    firsts, seconds = ([str(item) for items in lists for item in items[start::2]] for start in (0, 1))
    is_uneven = 2 * sum(map(len, firsts)) / len(firsts) < sum(map(len, seconds)) / len(seconds)
    return is_uneven or (_are_questions(firsts) and not _are_questions(seconds))


def _ways_to_read(paths: list[str]) -> list[Fields]:
    sides = [(paths[:-1], paths[-1:]), (paths[:1], paths[1:]), (paths[1:], paths[:1])] if paths[1:] else []
    return [Fields([], *pair) for pair in sides] + [Fields(text) for text in [paths, *([p] for p in paths[:3])] if text]


def _ways_to_add(left: list[str], fields: Fields, record: Record) -> list[Fields]:
    """With the fields that are `left` in the prompt, in the reply, or nowhere."""
    if fields.text:
        in_order = dict.fromkeys(path for path, _ in leaves(record) if path in fields.text + left)
        return [*_ways_to_read(list(in_order)), fields]
    has_turns = turn_list(value_at(record, fields.prompt[0]))
    in_prompt = fields._replace(prompt=left + fields.prompt if has_turns else fields.prompt + left)
    is_in_turns = has_turns and conversations.holder_of(left[0], fields)
    return [*([] if is_in_turns else [in_prompt]), fields._replace(reply=left + fields.reply), fields]


def _working(record: Record, fields: Fields) -> Fields | None:
    """`fields` if they can read the record, or else the first items of their lists, if those can."""
    firsts = Fields(*([path + ".0" * bool(several_at(record, path)) for path in paths] for paths in fields))
    for choice in (fields, firsts):
        with suppress(BrokenRecord):
            return choice if _content(record, choice) else None
    return None


def _source(value: object, path: str) -> str:
    """Python that fetches `path` from a record, and takes the first item of any list on the way."""
    key, _, rest = path.partition(".")
    if isinstance(value, list) and path:
        return "[0]" + _source(value[0], path)
    return f"[{key!r}]" + _source(value.get(key), rest) if isinstance(value, dict) and path else ""


def _returned(record: Record, fields: Fields) -> str:
    if not fields.reply or turn_list(value_at(record, fields.prompt[-1])):
        return "record" + _source(record, (fields.text or fields.prompt)[-1])
    prompt, reply = _source(record, fields.prompt[0]), _source(record, fields.reply[-1])
    prompt, reply = (f"{prompt}[0]", f"{reply}[1]") if prompt == reply else (prompt, reply)
    return f"[{{'role': 'user', 'content': record{prompt}}}, {{'role': 'assistant', 'content': record{reply}}}]"
