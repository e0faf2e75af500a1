"""Encoding a text in which names such as "<|im_end|>" mean the special tokens."""

import re
from typing import Protocol

import numpy as np

ESCAPE = "\ud800"  # before a name, keeps it text. As half a surrogate pair, it is in no valid text.


class HasSpecialTokens(Protocol):
    special_ids: dict[str, int]
    swallows: list[str]
    prefix_rule: str

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray: ...


def _any_name(tokenizer: HasSpecialTokens) -> str:
    longest_first = sorted(tokenizer.special_ids, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"  # which matches nothing


def escape(tokenizer: HasSpecialTokens, text: str) -> str:
    return re.sub(f"(?={_any_name(tokenizer)})", ESCAPE, text)


def swallow_spaces(tokenizer: HasSpecialTokens, text: str) -> str:
    for pattern in tokenizer.swallows:
        text = re.sub(f"(?<!{ESCAPE}){pattern}", lambda found: found[0].strip(), text)
    return text


def split(tokenizer: HasSpecialTokens, text: str) -> list[str]:
    """Text, a special token's name, text, and so on, ending in text. Any of the texts may be empty."""
    return re.split(f"(?<!{ESCAPE})({_any_name(tokenizer)})", text)


def encode_between(tokenizer: HasSpecialTokens, text: str, starts_document: bool, after_special: bool) -> list[int]:
    """The ids of a stretch without special tokens. Where there is a dummy prefix, `prefix_rule` says who gets it.

    "each": every stretch, as in llama.cpp and for the tokenizers trained here. transformers has two rules, which
    both pass over a stretch that begins with a space: "always", and "first" for the start of the document alone.
    """
    text = text.replace(ESCAPE, "")
    if not text:
        return []
    prefixed = tokenizer.prefix_rule != "first" if after_special else starts_document
    if tokenizer.prefix_rule != "each" and text.startswith(" "):
        prefixed = False
    return tokenizer.encode_text(text, prefixed).tolist()


def encode_with_special_tokens(tokenizer: HasSpecialTokens, text: str, starts_document: bool) -> np.ndarray:
    ids = []
    for index, part in enumerate(split(tokenizer, swallow_spaces(tokenizer, text))):
        if index % 2:
            ids.append(tokenizer.special_ids[part])
        else:
            ids += encode_between(tokenizer, part, starts_document, after_special=index > 0)
    return np.array(ids, np.int32)
