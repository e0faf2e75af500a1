"""Chooses which fields of a record to read. An unused tag gets a note, and unused prose stops the command."""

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
    enclosing_field,
    role_of,
    says_to_learn,
    shared_parent,
    turn_list,
)
from parts.errors import UserError
from parts.inputs import note_once
from parts.records import NOT_FOR_TRAINING, TAG, BrokenRecord, Fields, Record, brief, leaves, value_at, values_by_path

# These are the field names of the known layouts. Earlier entries are preferred.
_PROMPTS = names("instruction prompt question query problem input user human context")
_REPLIES = names("chosen output completion response solution answer answer_key target reply assistant bot")
_EXCHANGES = [(_PROMPTS, _REPLIES), (names("source src"), names("target tgt")), (names("q"), names("a"))]
_DETAILS = names("input context passage question choices options")  # These are appended to the prompt.
_TURN_LISTS = names("messages conversation dialog dialogue chat turns utterances prompt chosen")
TEXTS = names("text content raw_content document story")
PROMPTS_AND_REPLIES = _PROMPTS + _REPLIES

# These classify an unread field by its name.
_NEVER_TAGS = names("instruction prompt question query answer response output completion solution")
_OPTIONS = re.compile("option|choice|alternative|candidate|distractor")
_MEDIA = re.compile(r"(image|img|picture|photo|audio|video)(id|url|path|file)?")
# These classify a field by its values.
_MEDIA_FILES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".wav", ".mp3", ".flac", ".mp4")
_ID = re.compile(r"[a-z_]+\d+")
_BOOLEAN_VALUES = [{"true", "false"}, {"yes", "no"}, {"1", "0"}, {"1.0", "0.0"}, {"1", "-1"}]
_MAX_SAMPLES = 300  # The samples are the first records, and any later record that has a new field.


class Layout:
    """How a file's records are read. The first records decide the fields, and every record is checked against them."""

    def __init__(self, samples: list[Record], where: str, asked: Fields, labels: list[str]) -> None:
        """`asked` holds the fields that the user named. `labels` are the fields that give the domain and the split."""
        self.samples = samples
        self.values = values_by_path(samples)
        self.is_asked = any(asked)
        self.labels = labels

        # The flags were split at commas, but a column's name may contain one. Split again, and keep such names whole.
        names_with_commas = "".join(f"{re.escape(path)}|" for path in self.values if "," in path)
        path_pattern = re.compile(names_with_commas + "[^,]+")
        asked = Fields(*(path_pattern.findall(",".join(paths)) for paths in asked))
        for paths in asked:
            if any(paths) and not any(map(self._values_at, paths)):
                raise UserError(f"{where} has no field {paths[0]}. Its fields are {', '.join(self.values):.1000}")

        # The user's fields come first, then a known layout of a conversation, then a text.
        conversation = self._find_conversation()
        if conversation and asked.paths == [shared_parent(conversation)]:  # The user named a list of exchanges.
            asked = conversation
        elif any(map(self._turns_at, asked.text)):  # --text_field names a list of turns.
            asked = Fields(prompt=asked.text)
        if self.is_asked:
            self.fields = asked
        else:
            self.fields = conversation or self._find_text(where)

        self._kind_of = lru_cache(1000)(self._classify)
        self.unused: list[str] = []

    def _values_at(self, path: str) -> list:
        values = [value_at(sample, path) for sample in self.samples]
        return [value for value in values if value is not None]

    def _turns_at(self, path: str) -> list[list]:
        """The list of turns at `path`, from each sample that has one."""
        return list(filter(None, map(turn_list, self._values_at(path))))

    def _find_conversation(self) -> Fields | None:
        """The fields of a conversation, if the samples have a list of turns, or a prompt and a reply."""
        # The paths down to three levels are searched, shallowest first.
        paths = dict.fromkeys(".".join(path.split(".")[:depth]) for depth in (1, 2, 3) for path in self.values)

        def paths_named(wanted: list[str], parent: str = "") -> list[str]:
            """The fields directly inside `parent` that have one of the `wanted` names, in that order."""
            found = []
            for name in wanted:
                for path in paths:
                    if name_of(path) == name and path.rpartition(".")[0] == parent:
                        # An object such as {"text": [...], "label": [...]} stands for its text.
                        is_object = path not in self.values and not self._turns_at(path)
                        found.append(f"{path}.text" if is_object else path)
            return [path for path in found if self._values_at(path)]

        # Look for a list of turns. If none ends with a reply, the reply may be in a field of its own.
        by_name = [path for path in paths_named(_TURN_LISTS) if self._turns_at(path)]
        by_roles = [path for path in paths if any(map(_has_both_roles, self._turns_at(path)))]
        lists = [path for path in by_name + by_roles if name_of(path) not in ("history", "rejected")]
        if lists:
            is_answered = any(role_of(turns[-1]) == "assistant" for turns in self._turns_at(lists[0]))
            reply = [] if is_answered else paths_named(_REPLIES)[:1]
            return Fields(prompt=lists[:1], reply=reply)

        # Look for a prompt and a reply that have the same parent.
        for parent in dict.fromkeys(path.rpartition(".")[0] for path in paths):
            for prompt_names, reply_names in _EXCHANGES:
                prompts = paths_named(prompt_names, parent)
                replies = paths_named(reply_names, parent)
                if not prompts or not replies:
                    continue
                prompt_values = self._values_at(prompts[0])
                if all(_ID.fullmatch(str(value)) for value in prompt_values):  # Ids such as user12 are not prompts.
                    continue
                details = [path for path in paths_named(_DETAILS, parent) if self._values_at(path) != prompt_values]
                return Fields(prompt=prompts[:1] + details, reply=replies[:1])
        return None

    def _find_text(self, where: str) -> Fields:
        """The text is a field with a name such as `text`, or else the only field that could be the text."""
        # Narrow the fields down to strings, to strings with words, and to prose.
        paths = [path for path in self.values if path not in self.labels and not NOT_FOR_TRAINING.search(path)]
        strings = [path for path in paths if str in map(type, self.values[path])]
        with_words = [path for path in strings if any(map(has_words, self.values[path]))]
        prose = [path for path in strings if any(_is_training_prose(path, value) for value in self.values[path])]
        named = [path for name in TEXTS for path in strings if name_of(path) == name and "." not in path]
        if prose:  # A name is not enough: {"content": "text/html"} is not the text.
            named = [path for path in named if path in with_words]

        # If the only field with prose repeats itself much more than another field does, it is a label.
        most_distinct = max(map(self._count_distinct, with_words), default=0)
        if len(prose) == 1 and 2 * self._count_distinct(prose[0]) < most_distinct:
            prose = []

        # The best of these lists that is not empty must hold exactly one field.
        candidates = named[:1] or prose or with_words or paths
        if len(candidates) != 1 or candidates[0] not in strings:
            choices = offers.ways_to_read(candidates)
            raise offers.refusal(f"{where}: cannot tell which fields to read", self.samples[0], choices)
        path = candidates[0]
        text = Fields(text=candidates)

        # Refuse a field that may be a conversation, or a part of one. A list with PATH.text holds parts of one line.
        lists = [value for value in self._values_at(path) if isinstance(value, list) and len(value) > 1]
        is_list = bool(lists) and f"{path}.text" not in paths
        has_name_of_turns = name_of(path.split(".")[0]) in _TURN_LISTS
        others = [other for other in paths if other != path and not TAG.search(other)]
        if _has_both_roles(self.samples):
            fault = 'each record is a single turn. Save a conversation as {"messages": [TURN, ...]}'
            choices = [text]
        elif is_list and (has_name_of_turns or path not in prose or _look_like_dialogue(lists)):
            fault = f"{path} may list turns, single words or lines"
            choices = [Fields(prompt=[path], reply=[path]), text]
        elif others and (name_of(path) in PROMPTS_AND_REPLIES or _are_questions(self.values[path])):
            fault = f"{path} seems to be one side of a conversation"
            prompt_first = [*others, path] if name_of(path) in _REPLIES else [path, *others]
            choices = offers.ways_to_read(prompt_first)
        else:
            return text
        raise offers.refusal(f"{where}: {fault}", self.samples[0], choices)

    def _count_distinct(self, path: str) -> int:
        return len(set(map(str, self.values[path])))

    def read(self, record: Record, where: str) -> Content:
        """The record's text or turns. The result is [] if a mark says not to train on the record."""
        # A record with a new field becomes a sample. It may have an input or a context, which the first ones lacked.
        found = list(leaves(record))
        new_paths = [path for path, _ in found if path not in self.values]
        if new_paths and len(self.samples) < _MAX_SAMPLES:
            self.samples.append(record)
            self.values = values_by_path(self.samples)
            has_new_details = any(name_of(path) in _DETAILS for path in new_paths)
            if self.fields.reply and not self.is_asked and has_new_details:
                self.fields = self._find_conversation() or self.fields

        try:
            content = content_of(record, self.fields)
        except SeveralReplies as error:
            raise offers.refusal(f"{where}: {error}", record, [self.fields]) from None

        # Check each field that was not read.
        left_out = []
        already_noted = len(self.unused)
        for path, value in found:
            kind = self._kind_of(path)
            if kind == "read":
                continue
            if self.fields.prompt and _is_media(path, value):
                raise BrokenRecord(f"it comes with an image or a recording, in {path}, and only text is read")
            if not self._is_learnt(record, path, value, where):
                return []
            may_be_needed = not self.is_asked and (kind == "content" or _is_training_prose(path, value))
            if may_be_needed and not _duplicates_content(value, content):
                left_out.append(path)
            elif path not in self.unused and len(self.unused) < 30 and not self._is_obeyed(path):
                self.unused.append(path)

        # A field that may belong in the training text stops the command. Any other unused field gets a note.
        if left_out:
            left_out = list(dict.fromkeys(left_out))
            fault = f"{', '.join(self.fields.paths)} would be read, and {', '.join(left_out)} would be left out"
            raise offers.refusal(f"{where}: {fault}", record, offers.ways_to_add(left_out, self.fields, record))
        newly_unused = self.unused[already_noted:]
        if newly_unused:
            note_once(f"not used: {', '.join(newly_unused)}")
        return content

    def _is_obeyed(self, path: str) -> bool:
        """Whether the field is a mark that takes effect, and so must not be reported as unused."""
        if enclosing_field(path, self.fields):
            return name_of(path) in TURN_MARKS
        return name_of(path) == "weight" and "." not in path

    def _classify(self, path: str) -> Literal["read", "content", "boolean", "other"]:
        """A field is "content" if it may belong in the training text even when short, as a question or options do."""
        name = name_of(path)
        values = self.values.get(path, [])
        enclosing = enclosing_field(path, self.fields)
        if path == enclosing or path in self.labels or (enclosing and name in TURN_KEYS):
            return "read"
        if NOT_FOR_TRAINING.search(path):
            return "other"
        if TAG.search(path):
            return "content" if _are_questions(values) else "other"
        if self.fields.text:
            return "content" if name in _NEVER_TAGS else "other"

        # Beside a conversation, a series of fields such as A, B and C is content. So is a field of varied words.
        neighbours = [path[:-1] + chr(abs(ord(path[-1]) + step)) for step in (-1, 1)]
        is_in_series = any(neighbour in self.values for neighbour in neighbours)
        distinct_texts = set(filter(has_words, values))
        is_varied = len(distinct_texts) > max(4, len(values) / 5) and name not in _REPLIES
        if is_in_series or is_varied or _OPTIONS.search(name):
            return "content"
        spellings = {str(value).lower() for value in values}
        return "boolean" if spellings in _BOOLEAN_VALUES else "other"

    def _is_learnt(self, record: Record, path: str, value: object, where: str) -> bool:
        """Whether this field allows training on the record. If it might forbid that, the user is asked to decide."""
        name = name_of(path)
        # A turn's marks are read with the turn. Beside "chosen", "rejected" is a reply, even if it is just "Yes".
        if enclosing_field(path, self.fields) or (name == "rejected" and "chosen" in self.fields.paths):
            return True

        # A mark is obeyed if its meaning is certain.
        is_mark = name in RECORD_MARKS and "." not in path
        verdict = says_to_learn(name, value) if is_mark else None
        is_about_reply = is_mark and bool(self.fields.prompt)
        if verdict:
            return True
        if verdict is False and (is_about_reply or name == "weight"):
            return False

        # Other marks and booleans are unclear. The exception is a plain text's label such as 0, which is its class.
        if is_mark:
            is_unclear = is_about_reply or name == "weight" or verdict is False
        else:
            is_unclear = self._kind_of(path) == "boolean"
        if not is_unclear:
            return True

        # If the user named the fields, only an unclear mark on a reply still stops the command.
        if self.is_asked and not is_about_reply:
            return True
        fault = f"{where}: {path} is {brief.repr(value)}, which may say whether to learn it"
        raise offers.refusal(fault, record, [self.fields], (path, value), flags=not is_about_reply)


def _is_training_prose(path: str, value: object) -> bool:
    """Whether the value is prose that may be meant for training. Metadata is not, nor is a short tag, like a title."""
    if not is_prose(value) or NOT_FOR_TRAINING.search(path):
        return False
    is_short_tag = TAG.search(path) and len(str(value)) < 300
    return not is_short_tag


def _is_media(path: str, value: object) -> bool:
    is_file = isinstance(value, str) and len(value) < 200 and value.lower().endswith(_MEDIA_FILES)
    return is_file or isinstance(value, bytes) or bool(_MEDIA.fullmatch(name_of(path)))


def _duplicates_content(value: object, content: Content) -> bool:
    """Whether the value repeats a part of `content`, or is the whole conversation written out in a chat template."""
    if not is_prose(value):
        return False
    text = str(value).strip()
    if not isinstance(content, list):
        return text in (content or "")
    whole = "\n\n".join(turn.text for turn in content)
    is_written_out = all(part.strip() in text for part in whole.split("\n\n"))
    return text in whole or is_written_out


def _has_both_roles(turns: list) -> bool:
    return {"user", "assistant"} <= set(map(role_of, turns))


def _are_questions(texts: list) -> bool:
    """Whether most of the texts end with a question mark."""
    questions = sum(str(text).rstrip().endswith(("?", "\uff1f")) for text in texts)
    return 2 * questions > len(texts)


def _look_like_dialogue(lists: list[list]) -> bool:
    """Whether every other item is a question, or is much shorter than the next. The lines of a poem are all alike."""
    prompts = [str(item) for items in lists for item in items[0::2]]
    replies = [str(item) for items in lists for item in items[1::2]]
    mean_prompt_length = len("".join(prompts)) / len(prompts)
    mean_reply_length = len("".join(replies)) / len(replies)
    if 2 * mean_prompt_length < mean_reply_length:
        return True
    return _are_questions(prompts) and not _are_questions(replies)
