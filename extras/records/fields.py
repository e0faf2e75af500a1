"""What the name and the value of a field say about it."""

import json
import re
from functools import lru_cache

from parts.records import BrokenRecord


@lru_cache(4096)
def name_of(path: str) -> str:
    """The last name in a path, in one spelling for Answers, answer and ANSWER, or system_prompt and systemPrompt."""
    return re.sub(r"[\s_-]", "", str(path).rpartition(".")[2].lower()).removesuffix("s")


def names(words: str) -> list[str]:
    return [name_of(word) for word in words.split()]


_SPACELESS = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, where two characters count as a word
_WORD = re.compile(f"[{_SPACELESS}]{{1,2}}|[^\\s{_SPACELESS}]+")
_SHORT_WORD = re.compile(r"[!->@-~]{1,49}")  # of ASCII, without a question mark


def as_text(value: object, numbers_too: bool = False) -> str:
    """A list of strings is lines. One with objects such as {"type": "text", "text": "Hi"} is parts of a line."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and numbers_too:
        return json.dumps(value)
    if isinstance(value, list):
        between = "" if any(isinstance(item, dict) for item in value) else "\n"
        return between.join(as_text(item, numbers_too) for item in value if item is not None)
    if isinstance(value, dict):
        for key in ("text", "parts", "value", "content") if value.get("type") == "text" else ("text", "parts"):
            if value.get(key) is not None:
                return as_text(value[key])
    raise BrokenRecord(f"the text is of type {type(value).__name__}, not a string")


def has_words(value: object) -> bool:
    """As opposed to a number, an id or a link."""
    if not isinstance(value, str) or not any(map(str.isalpha, value)):
        return False
    return " " in value.strip() or not value.isascii() or not re.search(r"[/\d]", value)


def is_prose(value: object) -> bool:
    """As opposed to an id, a date, a link, a name or a short tag."""
    if not isinstance(value, str) or _SHORT_WORD.fullmatch(value):
        return False
    value = value.strip()
    words = [word for word in _WORD.findall(value[:300]) if word[0].isalpha()]
    is_sentence = value.endswith(("?", "\uff1f")) or (len(words) >= 3 and value.endswith((".", "!", "\u3002")))
    return is_sentence or len(words) >= 12 or sum(not word[0].isupper() for word in words) >= 4
