"""Tokenizers: text to ids and back. Each is one blob of bytes, kept in its dataset and in every checkpoint."""

import codecs
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

MAX_VOCAB = 65536  # shards hold uint16
FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
}
SPACE_MARK = "\u2581"  # how sentencepiece writes a space


class Tokenizer:
    kind: str
    pieces: list[bytes]  # the UTF-8 that each id stands for; empty for special ids
    boundary_id: int | None  # stands before each document
    end_id: int | None = None  # ends a document in models trained elsewhere
    dummy_prefix = False  # whether a document is encoded as if it began with a space

    def __init__(self, blob: bytes) -> None:
        self.blob = blob

    def encode(self, text: str, starts_document: bool = True) -> np.ndarray:
        """The ids of `text`, without a boundary."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        decoder = Decoder(self)
        return "".join(map(decoder.push, ids)) + decoder.flush()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever else their files hold."""
        return hashlib.sha256(repr((self.pieces, self.dummy_prefix)).encode()).hexdigest()[:32]

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "blob": self.blob}


class Decoder:
    """Decodes id by id, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, starts_document: bool = True) -> None:
        self.tokenizer, self.starts_document = tokenizer, starts_document
        self.pending = b""

    def push(self, token: int) -> str:
        piece = self.tokenizer.pieces[token]
        if self.starts_document and self.tokenizer.dummy_prefix:
            piece = piece.removeprefix(b" ")
        self.starts_document = token == self.tokenizer.boundary_id
        text, used = codecs.utf_8_decode(self.pending + piece, "replace", False)
        self.pending = (self.pending + piece)[used:]
        return text

    def flush(self) -> str:
        text, self.pending = self.pending.decode(errors="replace"), b""
        return text
