"""Tokenizers: text to ids and back."""

import codecs
import hashlib
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TypedDict

import numpy as np

MAX_VOCAB = 65536  # of a tokenizer trained here, so that its shards hold uint16
SPACE_MARK = "\u2581"  # how sentencepiece writes a space
_ESCAPE = "\ud800"  # before a special token's name, keeps it text. As half a surrogate pair, it is in no valid text.


class Imported(TypedDict, total=False):
    """What a Hugging Face model's other files say about its tokenizer. It is kept inside the blob."""

    end_ids: list[int]
    pad_id: int | None
    start_id: int
    chat_template: str | None
    prefix_rule: str  # which text after a special token gets the dummy prefix; see Tokenizer.encode_stretch


class Usage(TypedDict):
    """How a model is prompted. That follows from its training, so a checkpoint keeps it and a dataset does not."""

    chat_template: str | None  # None for a model that only continues text
    tuned_to_chat: bool  # whether it was taught the template here
    begins_with_boundary: bool


class TokenizerState(TypedDict):
    kind: str
    blob: bytes
    usage: Usage


class Tokenizer:
    kind: str
    boundary_id: int | None  # stands before each document
    pieces: list[bytes]  # the UTF-8 that each id stands for; empty for special ids
    special_ids: dict[str, int]  # by their names, such as "</s>"
    dummy_prefix = False  # whether a document is encoded as if it began with a space
    swallows: list[str] = []  # a pattern for each special token that takes in the spaces beside it
    # Its model's Usage, which load_tokenizer sets.
    chat_template: str | None = None
    tuned_to_chat = False

    def __init__(self, blob: bytes, imported: Imported | None = None) -> None:
        self.blob = blob
        self.imported: Imported = imported or {}
        self.end_ids = self.imported.get("end_ids", [])  # each ends a text or a reply; the first is the usual one
        self.pad_id = self.imported.get("pad_id")
        self.prefix_rule = self.imported.get("prefix_rule", "each")

    def state(self) -> TokenizerState:
        """As a checkpoint keeps it."""
        usage = Usage(
            chat_template=self.chat_template,
            tuned_to_chat=self.tuned_to_chat,
            begins_with_boundary=self.begins_with_boundary,
        )
        return {"kind": self.kind, "blob": self.blob, "usage": usage}

    def encode(self, text: str, starts_document: bool = True, special_tokens: bool = False) -> np.ndarray:
        """The ids of `text`, without a boundary. "</s>" is four characters, unless `special_tokens` is set."""
        if not special_tokens:
            return self.encode_text(text, starts_document)
        ids = []
        for index, part in enumerate(self.split_at_special_tokens(self.swallow_spaces(text))):
            if index % 2:
                ids.append(self.special_ids[part])
            else:
                ids += self.encode_stretch(part, starts_document, after_special=index > 0)
        return np.array(ids, np.int32)

    def encode_documents(self, texts: list[str]) -> list[np.ndarray]:
        """Many at once, which a kind may do on several cores."""
        return [self.encode(text) for text in texts]

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        raise NotImplementedError

    def encode_stretch(self, text: str, starts_document: bool, after_special: bool) -> list[int]:
        """The ids of a text between special tokens. Where there is a dummy prefix, `prefix_rule` says who gets it.

        "each": every stretch, as in llama.cpp and for the tokenizers trained here. transformers has two rules, which
        both pass over a stretch that begins with a space: "always", and "first" for the start of the document alone.
        """
        text = text.replace(_ESCAPE, "")
        if not text:
            return []
        prefixed = self.prefix_rule != "first" if after_special else starts_document
        if self.prefix_rule != "each" and text.startswith(" "):
            prefixed = False
        return self.encode_text(text, prefixed).tolist()

    def split_at_special_tokens(self, text: str) -> list[str]:
        """Text, a special token's name, text, and so on, ending in text. Any of the texts may be empty."""
        return re.split(f"(?<!{_ESCAPE})({self._any_special_name})", text)

    def escape(self, text: str) -> str:
        return re.sub(f"(?={self._any_special_name})", _ESCAPE, text)

    def swallow_spaces(self, text: str) -> str:
        for pattern in self.swallows:
            text = re.sub(f"(?<!{_ESCAPE}){pattern}", lambda found: found[0].strip(), text)
        return text

    @cached_property
    def _any_special_name(self) -> str:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return "|".join(map(re.escape, longest_first)) or "(?!)"  # which matches nothing

    def decode(self, ids: Iterable[int]) -> str:
        ids = list(ids)
        starts_document = [True, *(token == self.boundary_id for token in ids)]
        return b"".join(map(self.piece, ids, starts_document)).decode(errors="replace")

    def piece(self, token: int, starts_document: bool) -> bytes:
        return self.pieces[token].removeprefix(b" " if starts_document and self.dummy_prefix else b"")

    @cached_property
    def begins_with_boundary(self) -> bool:
        """Whether a prompt does, in sample.py, the tasks and every export. Unless a Usage says no, as documents do."""
        return self.boundary_id is not None

    @cached_property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def end_id(self) -> int | None:
        return self.end_ids[0] if self.end_ids else None

    @property
    def start_id(self) -> int | None:
        """What Hugging Face's files call the bos token: the boundary, unless it opens each turn of a chat."""
        return self.imported.get("start_id", self.boundary_id)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever else their files hold."""
        return hashlib.sha256(repr((self.pieces, self.dummy_prefix)).encode()).hexdigest()[:32]


class Decoder:
    """Decodes id by id, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, starts_document: bool = True) -> None:
        self.tokenizer, self.starts_document = tokenizer, starts_document
        self.pending = b""

    def push(self, token: int, skip: int = 0) -> str:
        """The text that `token` adds, without its first `skip` bytes."""
        piece = self.tokenizer.piece(token, self.starts_document and not skip)[skip:]
        self.starts_document = token == self.tokenizer.boundary_id
        text, used = codecs.utf_8_decode(self.pending + piece, "replace", False)
        self.pending = (self.pending + piece)[used:]
        return text

    def flush(self) -> str:
        text, self.pending = self.pending.decode(errors="replace"), b""
        return text
