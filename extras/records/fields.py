"""Helpers that classify a record's field by its name or its value."""

import json
import re
from functools import lru_cache

from parts.records import BrokenRecord


@lru_cache(4096)
def name_of(path: str) -> str:
    """The last name in a dotted path, normalised: Answers matches ANSWER, and system_prompt matches systemPrompt."""
    last_name = str(path).rpartition(".")[2].lower()
    return re.sub(r"[\s_-]", "", last_name).removesuffix("s")


def names(words: str) -> list[str]:
    return [name_of(word) for word in words.split()]


_SPACELESS = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, where two characters count as a word
_WORD = re.compile(f"[{_SPACELESS}]{{1,2}}|[^\\s{_SPACELESS}]+")
_SHORT_WORD = re.compile(r"[!->@-~]{1,49}")  # one ASCII word without a question mark


def as_text(value: object, numbers_too: bool = False) -> str:
    """The value as a string. A list of strings becomes lines. Parts such as {"text": "Hi"} are joined directly."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and numbers_too:
        return json.dumps(value)
    if isinstance(value, list):
        separator = "" if any(isinstance(item, dict) for item in value) else "\n"
        return separator.join(as_text(item, numbers_too) for item in value if item is not None)
    if isinstance(value, dict):
        keys = ("text", "parts", "value", "content") if value.get("type") == "text" else ("text", "parts")
        for key in keys:
            if value.get(key) is not None:
                return as_text(value[key])
    raise BrokenRecord(f"the text is of type {type(value).__name__}, not a string")


def has_words(value: object) -> bool:
    """Whether the value contains words. A number, an id or a link does not."""
    if not isinstance(value, str) or not any(map(str.isalpha, value)):
        return False
    return " " in value.strip() or not value.isascii() or not re.search(r"[/\d]", value)


def is_prose(value: object) -> bool:
    """Whether the value is running text. An id, a date, a link, a name or a short tag is not."""
    if not isinstance(value, str) or _SHORT_WORD.fullmatch(value):
        return False
    value = value.strip()
    words = [word for word in _WORD.findall(value[:300]) if word[0].isalpha()]
    is_question = value.endswith(("?", "\uff1f"))
    is_statement = len(words) >= 3 and value.endswith((".", "!", "\u3002"))
    if is_question or is_statement or len(words) >= 12:
        return True
    # Most words of a name or a title are capitalised.
    return sum(not word[0].isupper() for word in words) >= 4
