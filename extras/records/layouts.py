"""Which fields of a record are read, and accounting for the rest: a tag is named, and prose stops the command."""

import re
from functools import lru_cache
from typing import Literal

from extras.records import offers
from extras.records.fields import has_words, is_prose, name_of, names
from extras.records.turns import (
    RECORD_MARKS,
    TURN_KEYS,
    TURN_MARKS,
    Content,
    SeveralReplies,
    content_of,
    holder_of,
    role_of,
    says_to_learn,
    shared_parent,
    turn_list,
)
from parts.errors import UserError
from parts.inputs import note_once
from parts.records import NOT_FOR_TRAINING, TAG, BrokenRecord, Fields, Record, brief, leaves, value_at, values_by_path

# The known layouts. Earlier rows and names are preferred.
_PROMPTS = names("instruction prompt question query problem input user human context")
_REPLIES = names("chosen output completion response solution answer answer_key target reply assistant bot")
_EXCHANGES = [(_PROMPTS, _REPLIES), (names("source src"), names("target tgt")), (names("q"), names("a"))]
_DETAILS = names("input context passage question choices options")  # these follow the prompt
_TURN_LISTS = names("messages conversation dialog dialogue chat turns utterances prompt chosen")
TEXTS = names("text content raw_content document story")
SIDES = _PROMPTS + _REPLIES

# What a name says about a field that is left over.
_NEVER_TAGS = names("instruction prompt question query answer response output completion solution")
_OPTIONS = re.compile("option|choice|alternative|candidate|distractor")
_MEDIA = re.compile(r"(image|img|picture|photo|audio|video)(id|url|path|file)?")
# And what a value says.
_MEDIA_FILES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".wav", ".mp3", ".flac", ".mp4")
_ID = re.compile(r"[a-z_]+\d+")
_SWITCHES = [{"true", "false"}, {"yes", "no"}, {"1", "0"}, {"1.0", "0.0"}, {"1", "-1"}]
_MOST_SAMPLES = 300  # the first records, and later ones that bring a new field


class Layout:
    """How a file's records are read. It is chosen from the first of them, and each one is then accounted for."""

    def __init__(self, samples: list[Record], where: str, asked: Fields, labels: list[str]) -> None:
        """`labels` are the fields for domain and split, which the reader uses."""
        self.samples, self.values = samples, values_by_path(samples)
        self.is_asked, self.labels = any(asked), labels
        a_path = re.compile("".join(f"{re.escape(path)}|" for path in self.values if "," in path) + "[^,]+")
        asked = Fields(*(a_path.findall(",".join(paths)) for paths in asked))  # a column's name may have commas
        for paths in asked:
            if any(paths) and not any(map(self._at, paths)):
                raise UserError(f"{where} has no field {paths[0]}. Its fields are {', '.join(self.values):.1000}")
        known = self._conversation()
        if known and asked.paths == [shared_parent(known)]:  # a list of exchanges was named
            asked = known
        elif any(map(self._turns_at, asked.text)):
            asked = Fields(prompt=asked.text)
        self.fields = asked if self.is_asked else known or self._text(where)
        self._use_of = lru_cache(1000)(self._find_use_of)
        self.unused: list[str] = []

    def _at(self, path: str) -> list:
        return [value for sample in self.samples if (value := value_at(sample, path)) is not None]

    def _turns_at(self, path: str) -> list[list]:
        return list(filter(None, map(turn_list, self._at(path))))

    def _conversation(self) -> Fields | None:
        """A list of turns, or else a row of _EXCHANGES."""
        paths = dict.fromkeys(".".join(path.split(".")[:depth]) for depth in (1, 2, 3) for path in self.values)

        def called(wanted: list[str], parent: str = "") -> list[str]:
            """Of an object such as {"text": [...], "label": [...]}, its text is meant."""
            found = [p for name in wanted for p in paths if name_of(p) == name and p.rpartition(".")[0] == parent]
            found = [p if p in self.values or self._turns_at(p) else f"{p}.text" for p in found]
            return [path for path in found if self._at(path)]

        by_name = [path for path in called(_TURN_LISTS) if self._turns_at(path)]
        by_roles = [path for path in paths if any(map(_has_both_roles, self._turns_at(path)))]
        if lists := [path for path in by_name + by_roles if name_of(path) not in ("history", "rejected")]:
            is_answered = any(role_of(turns[-1]) == "assistant" for turns in self._turns_at(lists[0]))
            return Fields(prompt=lists[:1], reply=[] if is_answered else called(_REPLIES)[:1])
        for parent in dict.fromkeys(path.rpartition(".")[0] for path in paths):
            for prompt_names, reply_names in _EXCHANGES:
                prompts, replies = called(prompt_names, parent), called(reply_names, parent)
                if prompts and replies and not all(_ID.fullmatch(str(value)) for value in self._at(prompts[0])):
                    details = [path for path in called(_DETAILS, parent) if self._at(path) != self._at(prompts[0])]
                    return Fields([], prompts[:1] + details, replies[:1])
        return None

    def _text(self, where: str) -> Fields:
        """A field called text or the like, or else the only one that could be the text."""
        paths = [path for path in self.values if path not in self.labels and not NOT_FOR_TRAINING.search(path)]
        untagged = [path for path in paths if not TAG.search(path)]
        strings = [path for path in paths if str in map(type, self.values[path])]
        worded = [path for path in strings if any(map(has_words, self.values[path]))]
        prose = [path for path in strings if any(_is_prose(path, value) for value in self.values[path])]
        named = [path for name in TEXTS for path in strings if name_of(path) == name and "." not in path]
        named = [path for path in named if path in worded or not prose]  # {"content": "text/html"} is no text
        # Where no field is called text, only one with prose in it is clearly the text. A label is not, as it repeats.
        most_varied = max((len(set(map(str, self.values[path]))) for path in worded), default=0)
        prose = [path for path in prose if 2 * len(set(map(str, self.values[path]))) >= most_varied or prose[1:]]
        candidates = named[:1] or prose or worded or paths
        if len(candidates) != 1 or candidates[0] not in strings:
            fault, choices = "cannot tell which fields to read", offers.ways_to_read(candidates)
            raise offers.refusal(f"{where}: {fault}", self.samples[0], choices)
        path, text = candidates[0], Fields(text=candidates)
        lists = [value for value in self._at(path) if isinstance(value, list) and len(value) > 1]
        is_listed = lists and f"{path}.text" not in paths  # those are the parts of one line
        others = [other for other in untagged if other != path]
        if _has_both_roles(self.samples):
            fault, choices = 'each record is a single turn. Save a conversation as {"messages": [TURN, ...]}', [text]
        elif is_listed and (name_of(path.split(".")[0]) in _TURN_LISTS or path not in prose or _alternate(lists)):
            fault, choices = f"{path} may list turns, single words or lines", [Fields([], [path], [path]), text]
        elif others and (name_of(path) in SIDES or _are_questions(self.values[path])):
            sides = [*others, path] if name_of(path) in _REPLIES else [path, *others]
            fault, choices = f"{path} seems to be one side of a conversation", offers.ways_to_read(sides)
        else:
            return text
        raise offers.refusal(f"{where}: {fault}", self.samples[0], choices)

    def read(self, record: Record, where: str) -> Content:
        """The record's text or turns. It has no turns if it is marked as not to be learnt."""
        found = list(leaves(record))
        if (new := [path for path, _ in found if path not in self.values]) and len(self.samples) < _MOST_SAMPLES:
            self.samples.append(record)
            self.values = values_by_path(self.samples)
            if self.fields.reply and not self.is_asked and set(map(name_of, new)) & set(_DETAILS):
                self.fields = self._conversation() or self.fields  # the first records had no input or context
        try:
            content = content_of(record, self.fields)
        except SeveralReplies as error:
            raise offers.refusal(f"{where}: {error}", record, [self.fields]) from None
        left, named = [], len(self.unused)
        for path, value in found:
            if (use := self._use_of(path)) == "read":
                continue
            if self.fields.prompt and _is_media(path, value):
                raise BrokenRecord(f"it comes with an image or a recording, in {path}, and only text is read")
            if not self._is_learnt(record, path, value, where):
                return []
            if not self.is_asked and (use == "content" or _is_prose(path, value)) and not _repeats(value, content):
                left.append(path)
            elif path not in self.unused and len(self.unused) < 30 and not self._is_obeyed(path):
                self.unused.append(path)
        if left := list(dict.fromkeys(left)):
            fault = f"{', '.join(self.fields.paths)} would be read, and {', '.join(left)} would be left out"
            raise offers.refusal(f"{where}: {fault}", record, offers.ways_to_add(left, self.fields, record))
        if self.unused[named:]:
            note_once(f"not used: {', '.join(self.unused[named:])}")
        return content

    def _is_obeyed(self, path: str) -> bool:
        if holder_of(path, self.fields):
            return name_of(path) in TURN_MARKS
        return name_of(path) == "weight" and "." not in path

    def _find_use_of(self, path: str) -> Literal["read", "content", "switch", "other"]:
        """Content is more than a tag, however short its values: a question, or options such as A, B and C."""
        name, values, holder = name_of(path), self.values.get(path, []), holder_of(path, self.fields)
        if path in (holder, *self.labels) or (holder and name in TURN_KEYS):
            return "read"
        if NOT_FOR_TRAINING.search(path) or TAG.search(path):
            return "content" if _are_questions(values) and not NOT_FOR_TRAINING.search(path) else "other"
        if self.fields.text:
            return "content" if name in _NEVER_TAGS else "other"
        is_in_series = any(path[:-1] + chr(abs(ord(path[-1]) + step)) in self.values for step in (-1, 1))
        is_varied = len(set(filter(has_words, values))) > max(4, len(values) / 5) and name not in _REPLIES
        if is_in_series or is_varied or _OPTIONS.search(name):
            return "content"
        return "switch" if {str(value).lower() for value in values} in _SWITCHES else "other"

    def _is_learnt(self, record: Record, path: str, value: object, where: str) -> bool:
        """Obey a record's mark if its meaning is certain. Stop at a mark or a switch that may mean "do not learn"."""
        name = name_of(path)
        # A turn's marks are read with the turn, and a rejected reply may well be "Yes".
        if holder_of(path, self.fields) or (name == "rejected" and "chosen" in self.fields.paths):
            return True
        is_mark = name in RECORD_MARKS and "." not in path
        verdict = says_to_learn(name, value) if is_mark else None
        is_about_reply = is_mark and bool(self.fields.prompt)
        if verdict or (verdict is False and (is_about_reply or name == "weight")):
            return verdict
        if is_mark:  # A text's label of 0 is its class.
            is_unclear = is_about_reply or name == "weight" or verdict is False
        else:
            is_unclear = self._use_of(path) == "switch"
        if not is_unclear or (self.is_asked and not is_about_reply):  # Naming the fields settles a lesser doubt.
            return True
        fault = f"{where}: {path} is {brief.repr(value)}, which may say whether to learn it"
        raise offers.refusal(fault, record, [self.fields], (path, value), flags=not is_about_reply)


def _is_prose(path: str, value: object) -> bool:
    """Prose that its name does not excuse, as it does a title of up to 300 characters."""
    return is_prose(value) and not (NOT_FOR_TRAINING.search(path) or (TAG.search(path) and len(str(value)) < 300))


def _is_media(path: str, value: object) -> bool:
    is_file = isinstance(value, str) and len(value) < 200 and value.lower().endswith(_MEDIA_FILES)
    return is_file or isinstance(value, bytes) or bool(_MEDIA.fullmatch(name_of(path)))


def _repeats(value: object, content: Content) -> bool:
    """Whether a field is a part of what is read, or a whole conversation written out in a template."""
    text = str(value).strip()
    whole = "\n\n".join(turn.text for turn in content) if isinstance(content, list) else content or ""
    is_written_out = isinstance(content, list) and all(part.strip() in text for part in whole.split("\n\n"))
    return is_prose(value) and (text in whole or is_written_out)


def _has_both_roles(turns: list) -> bool:
    return {"user", "assistant"} <= set(map(role_of, turns))


def _are_questions(texts: list) -> bool:
    return 2 * sum(str(text).rstrip().endswith(("?", "\uff1f")) for text in texts) > len(texts)


def _alternate(lists: list[list]) -> bool:
    """Whether every other item asks, or is much shorter than the next. The lines of a poem are alike."""
    firsts = [str(item) for items in lists for item in items[0::2]]
    seconds = [str(item) for items in lists for item in items[1::2]]
    is_uneven = 2 * len("".join(firsts)) / len(firsts) < len("".join(seconds)) / len(seconds)
    return is_uneven or (_are_questions(firsts) and not _are_questions(seconds))
