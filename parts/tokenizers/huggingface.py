"""Tokenizers of Hugging Face models, and fetching such a model's files."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from parts.errors import UserError, import_extra
from parts.tokenizers.base import SPACE_MARK, Tokenizer

# Byte-level BPE writes each byte as a visible character: itself where it is one, else the next from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE}
BYTE_LETTERS |= {byte: chr(256 + n) for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class HuggingFaceTokenizer(Tokenizer):
    """The blob is JSON: a BPE tokenizer.json under "definition", with "boundary_id" and "end_id"."""

    kind = "huggingface"

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        wrapped = json.loads(blob)
        self.definition, self.boundary_id, self.end_id = (
            wrapped["definition"],
            wrapped["boundary_id"],
            wrapped["end_id"],
        )
        model, added = self.definition["model"], self.definition.get("added_tokens") or []
        self.byte_level = "ByteLevel" in json.dumps(self.definition["decoder"])
        if model.get("type", "BPE") != "BPE" or not (self.byte_level or model.get("byte_fallback")):
            raise UserError("of Hugging Face's tokenizers, only byte-level BPE and BPE with byte fallback are read.")
        letters = {letter: byte for byte, letter in BYTE_LETTERS.items()}
        pieces = {token["id"]: b"" if token["special"] else token["content"].encode() for token in added}
        for text, index in model["vocab"].items():
            if index in pieces:
                continue
            if self.byte_level:
                pieces[index] = bytes(letters[letter] for letter in text)
            else:
                is_byte = len(text) == 6 and text.startswith("<0x")
                pieces[index] = bytes.fromhex(text[3:5]) if is_byte else text.replace(SPACE_MARK, " ").encode()
        self.pieces = [pieces.get(index, b"") for index in range(max(pieces) + 1)]
        self.dummy_prefix = not self.byte_level and len(self.decode(self.encode("a"))) > 1

    @cached_property
    def _encoder(self) -> Any:
        encoder = import_extra("tokenizers", "this model's tokenizer").Tokenizer.from_str(json.dumps(self.definition))
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True  # in a text, "<s>" is three characters
        return encoder

    def encode(self, text: str, starts_document: bool = True) -> np.ndarray:
        if self.dummy_prefix and not starts_document:  # a newline takes the prefix, and merges with nothing after it
            return self.encode("\n" + text)[len(self.encode("\n")) :]
        return np.array(self._encoder.encode(text, add_special_tokens=False).ids, np.int32)
