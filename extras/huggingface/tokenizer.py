"""Tokenizers of Hugging Face models."""

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from parts.errors import UserError, import_optional
from parts.tokenizer import SPACE_MARK, Tokenizer

if TYPE_CHECKING:
    import tokenizers

# Byte-level BPE writes each byte as a visible character. A visible byte stands for itself, and the other bytes get
# the characters from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE}
BYTE_LETTERS |= {byte: chr(256 + n) for n, byte in enumerate(_INVISIBLE)}
_LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


class HuggingFaceTokenizer(Tokenizer):
    """The blob is JSON: a BPE tokenizer.json under "definition", with "boundary_id", "end_id" and "imported"."""

    kind = "huggingface"

    def __init__(self, blob: bytes) -> None:
        wrapped = json.loads(blob)
        super().__init__(blob, wrapped.get("imported"))
        self.definition = wrapped["definition"]
        self.boundary_id = wrapped["boundary_id"]
        if not self.end_ids and wrapped["end_id"] is not None:
            self.end_ids = [wrapped["end_id"]]

        model = self.definition["model"]
        self.byte_level = "ByteLevel" in json.dumps(self.definition["decoder"])
        if model.get("type", "BPE") != "BPE" or not (self.byte_level or model.get("byte_fallback")):
            raise UserError("a Hugging Face tokenizer must be a byte-level BPE or a BPE with byte fallback.")

        # Collect the special tokens, and a regex for each one that absorbs the whitespace beside it.
        added = self.definition.get("added_tokens") or []
        self.special_ids = {token["content"]: token["id"] for token in added if token["special"]}
        self.space_stripping_patterns = []
        for token in added:
            left = r"\s*" if token.get("lstrip") else ""
            right = r"\s*" if token.get("rstrip") else ""
            if token["special"] and (left or right):
                self.space_stripping_patterns.append(left + re.escape(token["content"]) + right)

        # Find the bytes of each id. Special tokens and unused ids have none.
        pieces = {token["id"]: b"" if token["special"] else token["content"].encode() for token in added}
        pieces |= {index: self._piece(text) for text, index in model["vocab"].items() if index not in pieces}
        self.pieces = [pieces.get(index, b"") for index in range(max(pieces) + 1)]

        # If "a" comes back longer, the tokenizer puts a space in front of each document.
        self.dummy_prefix = not self.byte_level and len(self.decode(self.encode("a"))) > 1

    def _piece(self, text: str) -> bytes:
        if self.byte_level:
            return bytes(_LETTER_BYTES[letter] for letter in text)
        if len(text) == 6 and text.startswith("<0x"):  # Byte fallback writes a byte as, for example, <0x0A>.
            return bytes.fromhex(text[3:5])
        return text.replace(SPACE_MARK, " ").encode()

    @cached_property
    def _encoder(self) -> "tokenizers.Tokenizer":
        library = import_optional("tokenizers", "this model's tokenizer")
        encoder = library.Tokenizer.from_str(json.dumps(self.definition))
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True  # A "<s>" in a text is encoded as three ordinary characters.
        return encoder

    def encode_documents(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        if self.dummy_prefix and not starts_document:
            # To avoid the dummy prefix, put a newline first and drop its ids. It never merges with the text after it.
            return self.encode("\n" + text)[len(self.encode("\n")) :]
        return np.array(self._encoder.encode(text, add_special_tokens=False).ids, np.int32)
