"""A tokenizer as it is kept, in its dataset and in every checkpoint. Training passes it on without opening it."""

import zlib
from typing import TypedDict

FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
    "numbers": "numbers.json",
}


class TokenizerState(TypedDict):
    kind: str
    blob: bytes


class StoredTokenizer:
    def __init__(self, kind: str, blob: bytes, vocab_size: int, boundary_id: int | None) -> None:
        self.kind, self.blob, self.vocab_size = kind, blob, vocab_size
        self.boundary_id = boundary_id  # stands before each document

    def state(self) -> TokenizerState:
        return {"kind": self.kind, "blob": self.blob}

    def checksum(self) -> str:
        return f"{zlib.crc32(f'{self.kind} {self.vocab_size} {self.boundary_id}'.encode() + self.blob):08x}"
